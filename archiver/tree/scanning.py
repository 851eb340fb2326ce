"""Find the frame store that a scan means, and check what is asked of it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import pyarrow as pa

from archiver.checks import malformed, require
from archiver.codecs.core import registry, table
from archiver.codecs.frames import scanning
from archiver.codecs.frames.reading import Dictionaries, FrameStore
from archiver.codecs.frames.writing import KIND, column_name
from archiver.container.format.records import Store
from archiver.container.read.reader import DamagedChunksError, Read
from archiver.errors import SelectionError, UsageError, printable, shown
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.loading import Loading, LoadOptions
from archiver.pickling.load.trust import Trusted
from archiver.pickling.parse.graph import persistent_id
from archiver.pickling.save.places import key_label
from archiver.tree import containers as selection
from archiver.tree.outline import Outline, places_of

SPELLED = {b"archiver": b"repr"}
"""The metadata of a `Table`'s column that has no Arrow type, and so only describes its cells."""
_MOST_SHOWN = 8


def scan(contents: Contents, select: Any, columns: Any, rows: slice | None) -> pa.RecordBatchReader:
    root, node, where = selected(contents, select)
    if (batches := scan_node(contents, node, where, columns, rows)) is None:
        raise _not_a_frame(contents, root, node, where)
    if names := spelled(batches.schema):
        warnings.warn(
            f"{where}: Arrow has no one type for {_some(names)}, so the scan gives each cell's "
            "repr, which may be cut short. Load the Table for the cells themselves.",
            stacklevel=3,
        )
    return batches


def spelled(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if field.metadata == SPELLED]


def selected(contents: Contents, select: Any) -> tuple[Any, Any, str]:
    """Return the first dump's root, the node that `select` names, and its place for messages."""
    contents.require_reader("be scanned")
    url = contents.url
    where = f"{url}: {''.join(map(key_label, selection.as_path(select))) or 'the object'}"
    with _failures(contents), closing(Loading(contents, LoadOptions())) as loading:
        root, _ = next(contents.graphs(), (None, None))
        return root, selection.follow(root, select, url, loading.build), where


def scan_node(
    contents: Contents,
    node: Any,
    where: str,
    columns: Any,
    rows: slice | None,
    trusted: Trusted = (),
) -> pa.RecordBatchReader | None:
    """Return None if the node has no rows. Only a `Table`'s values have a use for `trusted`."""
    number, store = store_of(contents, node)
    if store is not None and store.kind in table.ROW_READERS:
        with _failures(contents):
            stored = registry.row_reader(store.kind)(contents, store, trusted)
            numbers = _columns(list(stored.names), [], columns, where)
            return stored.batches(numbers, _rows(stored.count, rows, where))
    if store is None or store.kind != KIND:
        return None
    frame = Scan(contents, number, where, columns)
    wanted = _rows(frame.frame.rows, rows, where)
    return pa.RecordBatchReader.from_batches(frame.schema, frame.batches(wanted))


def store_of(contents: Contents, node: Any) -> tuple[int, Store | None]:
    """Return the number of a node's store, and the store, if it has one."""
    manifest = contents.require_reader("be scanned").manifest
    with _failures(contents):
        view = (
            manifest.content.views[persistent_id(node)] if persistent_id(node) is not None else {}
        )
        return (view["store"], manifest.stores[view["store"]]) if "store" in view else (-1, None)


class Scan:
    """Some columns of a frame store, of which any rows can be read, by one thread at a time."""

    def __init__(self, contents: Contents, store: int, where: str, columns: Any) -> None:
        self._contents, self._reader = contents, contents.require_reader("be scanned")
        self._dictionaries: Dictionaries = {}
        with _failures(contents):
            self.frame = frame = FrameStore(self._reader.manifest.stores[store])
            self.objects = objects = frame.meta.get("objects", [])
            require(all(type(name) is str for name in objects), "bad column names")
            self._numbers = _columns(frame.schema.names, objects, columns, where)
            fields = [frame.schema.field(number) for number in self._numbers]
            self.schema = pa.schema(fields, frame.schema.metadata)
        if objects and columns is None:
            warnings.warn(
                f"{where}: the scan leaves out columns of Python objects: {_some(objects)}. Load "
                "the frame to get them, or name the columns that you want.",
                stacklevel=5,
            )

    def batches(self, rows: range) -> Iterator[pa.RecordBatch]:
        with _failures(self._contents):
            yield from scanning.batches(
                self.frame, self.schema, self._numbers, rows, self._read, self._dictionaries
            )

    def _read(self, reads: Iterable[Read]) -> None:
        self._contents.check_open()
        self._reader.read(reads)


@contextmanager
def _failures(contents: Contents) -> Iterator[None]:
    try:
        with malformed(contents.url, "a frame store"):
            yield
    except DamagedChunksError as error:
        raise contents.damage_error([error.cause], error.chunks) from None


def _not_a_frame(contents: Contents, root: Any, node: Any, where: str) -> UsageError:
    manifest = contents.manifest
    assert manifest is not None
    frames = {
        number
        for number, store in enumerate(manifest.stores)
        if store.kind in (KIND, *table.ROW_READERS)
    }
    places = places_of(Outline(root, manifest, contents.url), frames)
    remedy = f"There are tables in {_some(places, str)}." if places else "This archive has none."
    kind = printable(Outline(node, manifest, contents.url).type)
    return UsageError(f"{where} is a {kind}, and scan takes the way to a table. {remedy}")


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
                f"{where}: the column {shown(label)} holds Python objects, which Arrow cannot. "
                "Load the frame to get it, or leave it out."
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
