"""See the files inside a `Folder`: find, list, show, compare and check them."""

from __future__ import annotations

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from heapq import merge
from itertools import groupby, islice
from typing import Any, NamedTuple

from archiver.checks import reading
from archiver.codecs.folders.index import EXECUTABLE, FILE, FOLDER, LINK, ROOT, Entry, parent_of
from archiver.codecs.folders.stored import StoredFiles
from archiver.container.format.records import Chunk
from archiver.errors import SelectionError, shown
from archiver.runtime.progress import Meter
from archiver.tree.node import Node
from archiver.tree.selection import nearest

_TYPES = {FILE: "file", EXECUTABLE: "file", FOLDER: "folder", LINK: "link"}
_FOLD = 40, 20
"""Past how many entries a folder is folded, and how many are then shown."""
_TEXT_BYTES = 64 << 10
_BINARY_BYTES = 256


class Inside(NamedTuple):
    """A `Folder`, or one file, folder or link in it."""

    owner: Node
    files: StoredFiles
    entry: Entry = ROOT

    def at(self, entry: Entry) -> Inside:
        return self._replace(entry=entry)

    @property
    def place(self) -> str:
        name = self.entry.name
        return f"{self.owner.place}[{name!r}]" if name else self.owner.place

    @property
    def where(self) -> str:
        return self.owner.at(None, self.place[len(self.owner.place) :]).where

    @property
    def last_name(self) -> str:
        return self.entry.name[len(parent_of(self.entry.name)) :]

    def find(self, keys: Sequence[str]) -> Inside:
        """Follow names, or paths with `/`. Follow a link only to reach what is below it."""
        here = self
        for step in (step for key in keys for step in key.split("/") if step not in ("", ".")):
            folder = here.files.resolve(here.entry)
            if folder is None or folder.kind != FOLDER:
                raise SelectionError(
                    f"{here.where} is not a folder, so it has no {shown(step)}. Each key goes one "
                    "level deeper, so name one file or folder at a time."
                )
            name = folder.name + step
            if (entry := here.files.get(name) or here.files.get(f"{name}/")) is None:
                names = (here.at(each).last_name for each in here.files.children(folder.name))
                raise SelectionError(f"{here.where} has no {shown(step)}. {nearest(step, names)}")
            here = here.at(entry)
        return here

    def describe(self) -> dict[str, Any]:
        entry = self.entry
        found: dict[str, Any] = {"place": self.place, "type": self.owner.type}
        if entry.name:
            found |= {"type": _TYPES[entry.kind], "mtime_ns": entry.mtime_ns}
        if entry.kind == LINK:
            return found | {"target": entry.target}
        if entry.is_file:
            return found | {"nbytes": entry.size, "executable": entry.kind == EXECUTABLE}
        totals = self.files.totals(entry.name)
        return found | {"files": totals.files, "nbytes": totals.nbytes}

    def tree(self, depth: int, fold: bool) -> dict[str, Any]:
        """A folder's "omitted" counts entries at any depth, which takes no reading of the index."""
        found, name = self.describe(), self.entry.name
        if self.entry.kind != FOLDER:
            return found
        limit, kept = _FOLD
        listed = (
            list(islice(self.files.children(name), limit + 1 if fold else None)) if depth else []
        )
        listed = listed[:kept] if fold and len(listed) > limit else listed
        found["members"] = [
            {"key": child.last_name, **child.tree(depth - 1, fold)}
            for child in map(self.at, listed)
        ]
        inner = (each.name for each in listed if each.kind == FOLDER)
        counts = [sum(self.files.totals(folder)[:3]) for folder in (name, *inner)]
        return found | {"omitted": counts[0] - sum(counts[1:]) - len(listed)}

    def summary(self, rows: int) -> dict[str, Any]:
        """Return a folder's members, a Parquet file's first rows, or the start of another file."""
        entry = self.files.resolve(self.entry)
        if entry is None or not entry.is_file:
            return self.at(entry or self.entry).tree(1, fold=True)
        found = self.at(entry).describe() | {"place": self.place}
        start = self.files.read(entry.offset, entry.offset + min(entry.size, _TEXT_BYTES))
        if start.startswith(b"PAR1") and entry.name.lower().endswith((".parquet", ".pq")):
            return found | _first_rows(self.at(entry), rows)
        try:
            text = codecs.getincrementaldecoder("utf-8-sig")().decode(
                start, len(start) == entry.size
            )
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            return found | {
                "repr": f"{start[:_BINARY_BYTES]!r}{'...' * (entry.size > _BINARY_BYTES)}"
            }
        lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
        return found | {
            "lines": lines[:rows],
            "whole": len(lines) <= rows and len(start) == entry.size,
        }

    def changes(self, new: Inside, meter: Meter) -> Iterator[dict[str, Any]]:
        """Compare by name. Times do not count, and a folder is listed only if it is empty."""

        def named(side: int, here: Inside) -> Iterator[tuple[str, int, Entry]]:
            return ((entry.name, side, entry) for entry in here.files.below())

        for _, group in groupby(merge(named(0, self), named(1, new)), key=lambda each: each[0]):
            sides = {("old", "new")[side]: (self, new)[side].at(entry) for _, side, entry in group}
            one, *others = sides.values()
            found: dict[str, Any] = {"change": "added" if "new" in sides else "removed"}
            if others:
                a, b = one.entry, others[0].entry
                has_same_bytes = _same_bytes(one, others[0], meter)
                if has_same_bytes and (a.kind, a.target) == (b.kind, b.target):
                    continue
                found = {"change": "changed"}
                if has_same_bytes and a.is_file and b.is_file:
                    found["executable"] = b.kind == EXECUTABLE
            elif one.entry.kind == FOLDER and any(one.files.totals(one.entry.name)):
                continue
            described = {name: side.describe() for name, side in sides.items()}
            places = [side.pop("place") for side in described.values()]
            yield found | {"place": places[0], **described}

    def survey(self, faults: Collection[Chunk]) -> Iterator[tuple[str, bool]]:
        """Yield `(place, is_damaged)` for each damaged file, and each outermost whole entry."""
        files = self.files
        if any(chunk in faults for chunk in files.index_chunks):
            yield self.place, True
            return
        bad = [number for number, chunk in enumerate(files.data) if chunk in faults]
        pending = [files.children("")]
        while pending:
            if (entry := next(pending[-1], None)) is None:
                pending.pop()
                continue
            size = files.totals(entry.name).nbytes if entry.kind == FOLDER else entry.size
            first = bisect_left(bad, bisect_right(files.starts, entry.offset) - 1)
            is_hit = (
                size > 0 and first < len(bad) and files.starts[bad[first]] < entry.offset + size
            )
            if is_hit and entry.kind == FOLDER:
                pending.append(files.children(entry.name))
            else:
                yield self.at(entry).place, is_hit


def opened(value: Node) -> Inside:
    """Open a value that is a `Folder`."""
    reader, store = value.contents.require_reader("be read"), value.store()
    assert store is not None
    return Inside(value, StoredFiles(store, reader, reader.container.threads))


def _first_rows(here: Inside, rows: int) -> dict[str, Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from archiver.codecs.folders.folder import folder_of
    from archiver.inspection import tables

    with reading(here.where, "Parquet"), folder_of(here.files).open(here.entry.name) as file:
        parquet = pq.ParquetFile(file, buffer_size=_TEXT_BYTES, pre_buffer=False)
        schema, batches = parquet.schema_arrow, list[pa.RecordBatch]()
        for batch in parquet.iter_batches(rows, use_threads=False) if rows else ():
            batch.validate(full=True)
            batches.append(batch)
            if sum(map(len, batches)) >= rows:
                break
        head = pa.Table.from_batches(batches, schema).slice(0, rows)
        shape = parquet.metadata.num_rows, len(schema)
        return {"shape": shape} | tables.first_rows(head.to_reader(), here.where)


def _same_bytes(old: Inside, new: Inside, meter: Meter) -> bool:
    """Read only the stretches that are not at the same place of chunks with the same digest."""
    size, done = old.entry.size, 0
    if size != new.entry.size:
        return False
    while done < size:
        starts = [side.entry.offset + done for side in (old, new)]
        (a, skip_a), (b, skip_b) = map(_chunk_at, (old.files, new.files), starts)
        step = min(a.size - skip_a, b.size - skip_b, size - done)
        if (a.digest, skip_a) != (b.digest, skip_b):
            meter.expect(step)
            before, after = (x.files.read(at, at + step) for x, at in zip((old, new), starts))
            meter.advance(step)
            if before != after:
                return False
        done += step
    return True


def _chunk_at(files: StoredFiles, offset: int) -> tuple[Chunk, int]:
    number = bisect_right(files.starts, offset) - 1
    return files.data[number], offset - files.starts[number]
