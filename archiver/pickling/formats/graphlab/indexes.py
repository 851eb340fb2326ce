"""Parse a store's index files, which list its tables and locate their columns. No value is read."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from archiver.checks import require
from archiver.container.files.old_format import STORE_INDEX
from archiver.errors import CorruptArchiveError, UnsupportedVersionError
from archiver.pickling.formats.graphlab.cursor import Cursor
from archiver.pickling.formats.graphlab.files import Files, beside
from archiver.pickling.parse.python2 import text_or_bytes

OBJECTS = "objects.bin"
VERTEX_ID, SOURCE_ID, TARGET_ID = "__id", "__src_id", "__dst_id"

_MOST_NAME_BYTES = 256

Label = str | bytes


class Type(IntEnum):
    INT = 0
    FLOAT = 1
    STR = 2
    VECTOR = 3
    LIST = 4
    DICT = 5
    DATETIME = 6
    UNDEFINED = 7
    """The type of a missing value, and of a column with mixed types."""
    IMAGE = 8
    NDARRAY = 9


class Run(NamedTuple):
    """The rows of one column in one segment file."""

    file: str | None
    """None where a graph's partition lacks the column."""
    number: int
    """The column's number within the file."""
    rows: int
    type: Type
    ids: Column | None = None
    """For the source or target column of edges: the vertex ids, which its values index."""


class Column(NamedTuple):
    type: Type
    runs: tuple[Run, ...]

    @property
    def rows(self) -> int:
        return sum(run.rows for run in self.runs)


class Table(NamedTuple):
    rows: int
    columns: dict[Label, Column]
    is_array: bool = False

    def view(self) -> dict[str, Any]:
        """Return what an outline shows.

        Columns are shown with GraphLab's type names, because a dtype can depend on the values.
        """
        columns = [(field_name(label), c.type.name.lower()) for label, c in self.columns.items()]
        if self.is_array:
            return {"type": "pandas.Series", "shape": [self.rows], "dtype": columns[0][1]}
        return {"type": "pandas.DataFrame", "shape": [self.rows, len(columns)], "columns": columns}


def field_name(label: Label) -> str:
    """Return a column's name as text, which a name from Python 2 need not be."""
    return label if isinstance(label, str) else repr(label)


class Store:
    """One folder that `save` wrote. Its files are read when they are first needed."""

    def __init__(self, files: Files, folder: str) -> None:
        self.files, self.folder = files, folder
        self._index = posixpath.join(folder, STORE_INDEX)
        self._objects = posixpath.join(folder, OBJECTS)
        self._groups: dict[str, list[Column]] = {}
        self._segments: dict[str, list[str]] = {}

    @cached_property
    def _ini(self) -> dict[str, dict[str, bytes]]:
        with self.files.parsing(self._index):
            return _parse_ini(self.files.read_index(self._index))

    @property
    def contents(self) -> str:
        with self.files.parsing(self._index):
            return self._ini["metadata"]["contents"].strip().decode()

    @cached_property
    def _prefixes(self) -> list[str]:
        with self.files.parsing(self._index):
            names = _listed(self._ini["prefixes"], int(self._ini["archive"]["num_prefixes"]))
            return [beside(self._index, name.strip().decode()) for name in names[2:]]

    def _take(self, contents: str, count: int) -> list[str]:
        with self.files.parsing(self._index):
            require(self.contents == contents, f"it holds {self.contents!r}, not {contents!r}")
            require(count <= len(self._prefixes), f"it lists fewer than {count} tables")
        return self._prefixes[:count]

    @cached_property
    def frame(self) -> Table:
        return self._frame(self._take("sframe", 1)[0])

    @cached_property
    def array(self) -> Table:
        """An SArray, as a table of one column."""
        name = f"{self._take('sarray', 1)[0]}.sidx"
        with self.files.parsing(name):
            column = self._group(name)[0]
        return Table(column.rows, {"values": column}, is_array=True)

    @cached_property
    def graph(self) -> dict[str, Table]:
        with self.files.parsing(self._objects):
            cursor = Cursor(self.files.read_index(self._objects))
            require(cursor.take(8) == b"GLSGRAPH", "it is not a graph's")
            count, _, groups, vertex_count, edge_count = (cursor.u64() for _ in range(5))
            require(groups == 1 and count, f"it has {groups} groups of {count} partitions")
            frames = [self._frame(name) for name in self._take("graph", count + count * count)]
            ids = [_column_of(frame, VERTEX_ID) for frame in frames[:count]]
            edges = [
                _with_ids(frame, {SOURCE_ID: ids[number // count], TARGET_ID: ids[number % count]})
                for number, frame in enumerate(frames[count:])
            ]
            tables = {"vertices": _stacked(frames[:count]), "edges": _stacked(edges)}
            found = [table.rows for table in tables.values()]
            require(found == [vertex_count, edge_count], "its tables have other numbers of rows")
        return tables

    def model_name(self) -> str:
        with self.files.open(self._objects) as source:
            cursor = Cursor(bytes(source.read(0, min(source.size(), _MOST_NAME_BYTES))))
        if re.match(rb"(TC|GL)MODEL.", cursor.data):
            cursor.skip(8)
        with suppress(ValueError):
            return cursor.text().decode()
        return ""

    def check_model(self, present: Mapping[str, int]) -> None:
        """Refuse a model that lacks a file which its own indexes name."""
        for name in (self._objects, *self._table_files(present, lenient=False)):
            if name not in present:
                raise self.files.damaged(name, "is missing")

    def named_files(self) -> list[str]:
        """Return the existing files that the readable indexes name. An index follows its files."""
        present = self.files.walk(self.folder)
        names: list[str] = []
        with suppress(CorruptArchiveError):
            names += self._table_files(present, lenient=True)
            names += [self._objects, self._index]
        return [name for name in dict.fromkeys(names) if name in present]

    def _table_files(self, present: Mapping[str, int], *, lenient: bool) -> Iterator[str]:
        forgiven = (CorruptArchiveError, UnsupportedVersionError) if lenient else ()
        for prefix in self._prefixes:
            frame, group = f"{prefix}.frame_idx", f"{prefix}.sidx"
            groups = [group] if group in present else []
            with suppress(*forgiven):
                if frame in present:
                    groups += [name for name, _ in self._frame_index(frame)[1].values()]
            for name in dict.fromkeys(groups):
                with suppress(*forgiven):
                    self._group(name)
                    yield from self._segments[name]
                yield name
            yield from (name for name in (frame, prefix) if name in present)

    def _frame_index(self, name: str) -> tuple[int, dict[Label, tuple[str, int]]]:
        with self.files.parsing(name):
            ini = _parse_ini(self.files.read_index(name))
            rows, count = int(ini["sframe"]["nrows"]), int(ini["sframe"]["num_columns"])
            written = _listed(ini.get("column_names", {}), count)
            labels = [label.strip(b" \t\r") for label in written]  # As the old reader did.
            labels = labels if len(set(labels)) == count else written
            require(len(set(labels)) == count, "two columns have one name")
            files = [file.strip().decode() for file in _listed(ini.get("column_files", {}), count)]
            places = [_with_number(name, file, 0) for file in files]
            return rows if count else 0, dict(zip(map(text_or_bytes, labels), places))

    def _frame(self, prefix: str) -> Table:
        name = f"{prefix}.frame_idx"
        rows, places = self._frame_index(name)
        with self.files.parsing(name):
            columns = {label: self._group(file)[number] for label, (file, number) in places.items()}
            for label, column in columns.items():
                require(column.rows == rows, f"{label!r} has {column.rows} rows, not {rows}")
        return Table(rows, columns)

    def _group(self, name: str) -> list[Column]:
        if name not in self._groups:
            with self.files.parsing(name):
                self._groups[name] = self._parse_group(name)
        return self._groups[name]

    def _parse_group(self, name: str) -> list[Column]:
        data = self.files.read_index(name)
        if re.match(rb"\s*\[sarray\]", data):
            raise UnsupportedVersionError(
                f"{self.files.url}: {name!r} is in version 1 of the SFrame format, and archiver "
                "reads version 2. Load it with the old library, and save it again."
            )
        index = json.loads(data.decode(errors="replace"), strict=False)
        require(int(index["sarray"]["version"]) == 2, "its version is unknown")
        count = int(index["sarray"]["num_segments"])
        segments = _listed(index.get("segment_files") or {}, count)
        self._segments[name] = [_with_number(name, segment, 0)[0] for segment in segments]
        columns = []
        for number, column in enumerate(index["columns"]):
            kind = Type(int(column["metadata"]["__type__"]))
            sizes = [int(size) for size in _listed(column.get("segment_sizes") or {}, count)]
            require(all(size >= 0 for size in sizes), "a segment has a negative size")
            places = (_with_number(name, segment, number) for segment in segments)
            runs = (Run(*place, size, kind) for place, size in zip(places, sizes) if size)
            columns.append(Column(kind, tuple(runs)))
        return columns


def _parse_ini(data: bytes) -> dict[str, dict[str, bytes]]:
    """Parse an INI file. configparser cannot: a value may hold any byte except a line feed."""
    sections: dict[str, dict[str, bytes]] = {}
    section: dict[str, bytes] = {}
    *lines, rest = data.split(b"\n")
    require(not rest, "it is cut short")
    for line in lines:
        if line.startswith(b"["):
            section = sections.setdefault(line.strip()[1:-1].decode(), {})
        elif line.strip():
            key, equals, value = line.partition(b"=")
            require(equals, "a line is not of the form key=value")
            section[key.strip().decode()] = value
    return sections


def _listed(entries: Mapping[str, Any], count: int) -> list[Any]:
    """Return a list that was written as a mapping from its positions."""
    require(len(entries) == count, f"a list has {len(entries)} entries, not {count}")
    by_position = {int(key): value for key, value in entries.items()}
    return [by_position[position] for position in range(count)]


def _with_number(index: str, entry: str, default: int) -> tuple[str, int]:
    """Split `file:column`."""
    match = re.fullmatch(r"(.*):([0-9]+)", entry)
    return (beside(index, match[1]), int(match[2])) if match else (beside(index, entry), default)


def _column_of(frame: Table, label: str) -> Column:
    require(label in frame.columns or not frame.rows, f"a partition has no column {label}")
    return frame.columns.get(label, Column(Type.UNDEFINED, ()))


def _with_ids(edges: Table, ends: Mapping[str, Column]) -> Table:
    columns = dict(edges.columns)
    for label, ids in ends.items():
        runs = _column_of(edges, label).runs
        require(all(run.type is Type.INT for run in runs), f"{label} is not a row number")
        columns[label] = Column(ids.type, tuple(run._replace(ids=ids) for run in runs))
    return Table(edges.rows, columns)


def _stacked(frames: Sequence[Table]) -> Table:
    columns = {}
    for label in dict.fromkeys(label for frame in frames for label in frame.columns):
        parts = [frame.columns[label] for frame in frames if label in frame.columns]
        types = {part.type for part in parts if part.runs} or {parts[0].type}
        runs: list[Run] = []
        for frame in frames:
            absent = Column(Type.UNDEFINED, (Run(None, 0, frame.rows, Type.UNDEFINED),))
            runs += frame.columns.get(label, absent).runs
        columns[label] = Column(types.pop() if len(types) == 1 else Type.UNDEFINED, tuple(runs))
    return Table(sum(frame.rows for frame in frames), columns)
