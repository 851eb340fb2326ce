"""Find the table to scan, check the columns, rows and filters, and read its batches."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import pyarrow as pa

from archiver.checks import malformed, require
from archiver.codecs.core import registry, table
from archiver.codecs.frames import scanning
from archiver.codecs.frames.reading import Dictionaries, FrameStore
from archiver.codecs.frames.writing import KIND, column_name
from archiver.container.read.reader import Read
from archiver.errors import SelectionError, UsageError, printable, shown
from archiver.pickling.load.contents import Contents
from archiver.tree import selection
from archiver.tree.node import Node, naming_damage

SPELLED = {b"archiver": b"repr"}
"""The metadata of a `Table`'s column that has no Arrow type, and so only describes its cells."""
_MOST_SHOWN = 8


def scan(
    root: Node, select: Any, columns: Any, rows: slice | None, filters: Any = None
) -> pa.RecordBatchReader:
    return scan_table(find_table(root, select), columns, rows, filters)


def find_table(root: Node, select: Any) -> Node:
    with _failures(root.contents):
        node = selection.select(root, select)
    if not has_rows(node):
        raise _not_a_frame(root, node)
    return node


def scan_table(
    node: Node, columns: Any = None, rows: slice | None = None, filters: Any = None
) -> pa.RecordBatchReader:
    batches = scan_node(node, columns, rows, filters)
    assert batches is not None
    if names := spelled(batches.schema):
        warnings.warn(
            f"{node.where}: Arrow has no single type for {_some(names)}, so the scan gives each "
            "cell's repr, which may be cut short. Load the Table for the cells themselves.",
            stacklevel=4,
        )
    return batches


def spelled(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if field.metadata == SPELLED]


def has_rows(node: Node) -> bool:
    store = node.store()
    is_not_rows = node.view.get("library") == "dask" and node.columns is None  # A bag or a scalar.
    return store is not None and store.kind in (KIND, *table.ROW_READERS) and not is_not_rows


def scan_node(
    node: Node, columns: Any, rows: slice | None, filters: Any = None
) -> pa.RecordBatchReader | None:
    """Return None if the node has no rows."""
    contents, where, store = node.contents, node.where, node.store()
    if store is None or not has_rows(node):
        return None
    if store.kind == KIND:
        frame = Scan(contents, node.view["store"], where, columns)
        wanted = _rows(frame.frame.rows, rows, where)
        batches = frame.batches(wanted) if filters is None else frame.matching(wanted, filters)
        return pa.RecordBatchReader.from_batches(frame.schema, batches)
    with _failures(contents):
        stored = registry.row_reader(store.kind)(contents, store, node.trusted)
        names, wanted = list(stored.names), _rows(stored.count, rows, where)
        numbers = _columns(names, [], columns, where)
        if filters is None:
            return stored.batches(numbers, wanted)
        untyped = pa.schema([(name, pa.null()) for name in names])
        condition, named = _condition(filters, untyped, where)
        reader = stored.batches([*numbers, *named], wanted)
    if described := spelled(pa.schema([*reader.schema][len(numbers) :])):
        raise UsageError(
            f"{where}: Arrow has no single type for {_some(described)}, so a filter cannot compare "
            "its cells. Load the Table, and use its `filter`."
        )
    schema = pa.schema([*reader.schema][: len(numbers)])
    apply = _filtering(condition, schema, [*reader.schema][len(numbers) :], names, [], where)
    return pa.RecordBatchReader.from_batches(schema, apply(reader))


def _condition(filters: Any, schema: pa.Schema, where: str) -> tuple[Any, list[int]]:
    """Return a filter as an expression, with the columns that it needs."""
    from archiver.codecs.frames.filters import columns_in, expression_of

    condition = expression_of(filters, schema, where)
    return condition, columns_in(condition, schema.names)


def _filtering(
    condition: Any,
    schema: pa.Schema,
    named: list[pa.Field],
    names: list[str],
    objects: list[str],
    where: str,
) -> Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]:
    """Check a condition now, and return a function that applies it to batches."""
    from archiver.codecs.frames.filters import Filter, MissingColumnError

    try:
        checked = Filter(condition, named, where)
    except MissingColumnError as error:
        _columns(names, objects, error.args, where)
        raise
    return lambda batches: filter(len, (checked.apply(batch, schema) for batch in batches))


class Scan:
    """Some columns of a frame store, of which any rows can be read, by one thread at a time."""

    def __init__(self, contents: Contents, store: int, where: str, columns: Any) -> None:
        self._contents, self._reader = contents, contents.require_reader("be scanned")
        self._where = where
        self._dictionaries: Dictionaries = {}
        with _failures(contents):
            self.frame = frame = FrameStore(self._reader.manifest.stores[store])
            self.objects = objects = frame.meta.get("objects", [])
            require(all(type(name) is str for name in objects), "bad column names")
            self._numbers = _columns(frame.schema.names, objects, columns, where)
            self._mixed = mixed = set(frame.meta.get("mixed", ()))
            self._numbers = [number for number in self._numbers if number not in mixed]
            fields = [frame.schema.field(number) for number in self._numbers]
            self.schema = pa.schema(fields, frame.schema.metadata)
        if objects and columns is None:
            what = "Python objects" + ", or whose type differs between partitions" * bool(mixed)
            warnings.warn(
                f"{where}: the scan leaves out columns of {what}: {_some(objects)}. Load the "
                "frame to get them, or name the columns that you want.",
                stacklevel=6,
            )

    def batches(
        self, rows: range, skipped: Collection[int] = (), more: Collection[int] = ()
    ) -> Iterator[pa.RecordBatch]:
        """Yield the rows but for the `skipped` partitions, with `more` columns after the others."""
        fields = map(self.frame.schema.field, more)
        schema = pa.schema([*self.schema, *fields]) if more else self.schema
        numbers = [*self._numbers, *more]
        with _failures(self._contents):
            yield from scanning.batches(
                self.frame, schema, numbers, rows, self._read, self._dictionaries, skipped
            )

    def matching(self, rows: range, filters: Any) -> Iterator[pa.RecordBatch]:
        """Check a filter now, and return those of the rows that match it."""
        stored, where = self.frame.schema, self._where
        whole = [number for number in range(len(stored)) if number not in self._mixed]
        schema = pa.schema(map(stored.field, whole))
        condition, positions = _condition(filters, schema, where)
        named = [whole[position] for position in positions]
        fields = [*map(stored.field, named)]
        apply = _filtering(condition, self.schema, fields, schema.names, self.objects, where)
        return apply(self.batches(rows, self.skipped(condition, dict.fromkeys(named, True)), named))

    def skipped(self, condition: Any, columns: dict[int, bool]) -> set[int]:
        from archiver.codecs.frames.skipping import skipped

        with _failures(self._contents):
            return skipped(self.frame, condition, columns)

    def _read(self, reads: Iterable[Read]) -> None:
        self._contents.check_open()
        self._reader.read(reads)


@contextmanager
def _failures(contents: Contents) -> Iterator[None]:
    with naming_damage(contents), malformed(contents.url, "a frame store"):
        yield


def _not_a_frame(root: Node, node: Node) -> UsageError:
    manifest, where = root.contents.manifest, node.where
    assert manifest is not None
    frames = {
        number
        for number, store in enumerate(manifest.stores)
        if store.kind in (KIND, *table.ROW_READERS)
    }
    places = root.places_of(frames)
    remedy = f"There are tables in {_some(places, str)}." if places else "This archive has none."
    kind = printable(node.type)
    return UsageError(f"{where} is a {kind}, and not a table. Select a table. {remedy}")


def _columns(names: list[str], objects: list[str], wanted: Any, where: str) -> list[int]:
    if wanted is None:
        return list(range(len(names)))
    if isinstance(wanted, str | bytes) or not isinstance(wanted, Iterable):
        wanted = [wanted]
    by_name: dict[str, list[int]] = {}
    for number, name in enumerate(names):
        by_name.setdefault(name, []).append(number)
    numbers = []
    for label in wanted:
        name = column_name(label)
        if name in objects:
            raise SelectionError(
                f"{where}: the column {shown(label)} holds Python objects, or values of several "
                "types, which Arrow cannot hold. Load the frame to get it, or leave it out."
            )
        if name not in by_name:
            nearest = selection.nearest(name, [*names, *objects])
            raise SelectionError(f"{where} has no column {shown(label)}. {nearest}")
        numbers += by_name[name]
    return numbers


def _rows(count: int, rows: Any, where: str) -> range:
    if rows is None:
        return range(count)
    try:
        if isinstance(rows, slice) and (wanted := range(count)[rows]).step > 0:
            return wanted
    except (TypeError, ValueError):
        pass
    raise UsageError(
        f"{where}: rows={shown(rows)} is not a slice of row numbers that runs "
        "forwards. Use one such as slice(1000, 2000)."
    )


def _some(names: list[str], show: Any = repr) -> str:
    listed = ", ".join(printable(show(name), 80) for name in islice(names, _MOST_SHOWN))
    return listed + (f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else "")
