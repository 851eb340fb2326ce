"""Put a Table in an archive, and load one into a session.

Blocks of built-in values are copied unchanged. Any other block is stored as a nested archive, so
it is saved as exactly as the rest of the object, and is loaded with the same trust.
"""

from __future__ import annotations

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from archiver import kinds
from archiver.checks import malformed, require
from archiver.codecs.core.loader import Incoming, Loader
from archiver.codecs.core.rules import kind_rules
from archiver.codecs.core.saver import Saver
from archiver.container.format.records import CHUNK_BYTES, Store, View
from archiver.container.read.reader import Read
from archiver.container.write.plans import Piece, StorePlan
from archiver.errors import storage_errors
from archiver.storage.base import Buffer
from archiver.tables.archive import store
from archiver.tables.catalog import Catalog
from archiver.tables.encoding import blocks, columns, values
from archiver.tables.encoding.blocks import Block, BlockWriter, Run
from archiver.tables.encoding.keys import encode_each
from archiver.tables.session import active_catalog
from archiver.tables.table import Table

_PIECE_BYTES = CHUNK_BYTES // 2
_SHARED_FORMS = (store.COLUMNS, store.PLAIN)
"""Forms of values that a store and a session's own files share."""


def _reduce(table: Table, saver: Saver) -> Any:
    engine, names = table._engine, set[str]()
    snapshot = table._rows.snapshot()
    with engine.job() as target:
        with BlockWriter(target) as writer:
            runs = [_storable(run, writer, saver, names) for run in snapshot.runs]
        stored = engine.scratch.snapshot(runs)
    saver.cleanup.callback(id, (table, snapshot, stored))  # Keeps the files until they are read.
    records = [[(b.rows, b.key_size, b.value_size, b.value_form) for b in run] for run in runs]
    meta: store.TableMeta = {"version": store.VERSION, "partitions": records}
    pieces = (piece for run in runs for piece in _pieces(run))
    number = saver.add_store(StorePlan(store.KIND, meta, blocks.size_of(runs), pieces))
    view: View = {"store": number, "shape": [stored.count], "partitions": len(runs)}
    return kinds.table, (saver.add_view({**view, "names": sorted(names)}),)


def _storable(run: Run, writer: BlockWriter, saver: Saver, names: set[str]) -> Run:
    """Return a run in the store's forms. Only `_pieces` may read the converted blocks."""
    to_convert = [
        b for b in run if b.key_form != blocks.ENCODED or b.value_form not in _SHARED_FORMS
    ]
    new = {}
    keys: Buffer
    data: Buffer
    for block, keys, data in blocks.read_bytes(to_convert):
        if block.key_form != blocks.ENCODED:
            keys = b"".join(encode_each(blocks.load_keys(block, keys)))
        if (form := block.value_form) not in _SHARED_FORMS:
            data, form = _stored_values(blocks.load_values(block, data), saver, names)
        ends = block.first, block.last
        new[block] = writer.add_bytes(block.rows, ends, keys, blocks.ENCODED, data, form)
    return [new.get(block, block) for block in run]


def _stored_values(rows: list[Any], saver: Saver, names: set[str]) -> tuple[bytes, str]:
    if data := columns.encode(rows):
        return data, store.COLUMNS
    if data := values.dumps_plain(rows):
        return data, store.PLAIN
    inner = saver.dump_nested(rows, "among its values")
    names.update(inner.names)
    saver.modules.update(inner.modules)
    return inner.data, store.ARCHIVE


def _pieces(run: Run) -> Iterator[Piece]:
    group: Run = []
    size = 0
    for block in run:
        if group and size + block.size > _PIECE_BYTES:
            yield Piece(size, partial(_joined, group))
            group, size = [], 0
        if block.size <= CHUNK_BYTES:
            group.append(block)
            size += block.size
            continue
        whole = memoryview(_joined([block]))
        for start in range(0, block.size, CHUNK_BYTES):
            yield Piece(len(part := whole[start : start + CHUNK_BYTES]), part)
    if group:
        yield Piece(size, partial(_joined, group))


def _joined(run: Run) -> bytes:
    return b"".join(part for _, *parts in blocks.read_bytes(run) for part in parts)


class _StagedTable:
    """A store's bytes in a temporary file: all pass their digests before any value is built."""

    def __init__(self, catalog: Catalog, partitions: list[store.Partition]) -> None:
        self.catalog, self.partitions = catalog, partitions
        self.table: Table | None = None
        scratch = catalog.engine.scratch
        self._folder = tempfile.gettempdir() if scratch.is_remote else scratch.folder
        with storage_errors(self._folder, "unpack a table"):
            self.file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self._lock = threading.Lock()

    def write(self, offset: int, data: memoryview) -> None:
        with self._lock, storage_errors(self._folder, "unpack a table"):
            self.file.seek(offset)
            self.file.write(data)

    def read(self, offset: int, size: int) -> bytes:
        with storage_errors(self._folder, "unpack a table"):
            self.file.seek(offset)
            return self.file.read(size)


def _open(found: Store, views: list[View], loader: Loader) -> Incoming:
    require(loader.load_nested, "a Table's value holds a Table")
    partitions = store.partitions_of(found, loader.url)
    staged, reads, offset = _StagedTable(active_catalog(), partitions), [], 0
    for chunk in found.chunks:
        reads.append(Read(chunk, then=partial(staged.write, offset)))
        offset += chunk.size
    return Incoming(staged, reads)


def _build(loader: Loader, number: Any) -> Table:
    staged: _StagedTable = loader.fetched(loader.view(number), store.KIND)
    if staged.table is None:
        catalog = staged.catalog
        with closing(staged.file), catalog.engine.job() as target:
            with BlockWriter(target) as writer:
                runs = [
                    [_add(writer, block, loader) for block in _checked(partition, staged, loader)]
                    for partition in staged.partitions
                ]
            snapshot = catalog.engine.scratch.snapshot(runs)
        staged.table = Table(catalog, catalog.temporary(snapshot))
    return staged.table


def _checked(
    partition: store.Partition, staged: _StagedTable, loader: Loader
) -> Iterable[store.StoredBlock]:
    with malformed(loader.url, "a table store"):
        yield from partition.blocks(staged.read)


def _add(writer: BlockWriter, block: store.StoredBlock, loader: Loader) -> Block:
    data, form = block.data, block.form
    if form == store.ARCHIVE:
        # Only what the trust check let us build is pickled again, so later reads need no check.
        assert loader.load_nested is not None
        built = loader.load_nested(data)
        with malformed(loader.url, "a table store"):
            data, is_plain = values.dumps_together(store.one_for_each(block.rows, built))
        form = blocks.PLAIN if is_plain else blocks.PICKLED
    if block.decoded_keys:
        return writer.add(block.decoded_keys, data, form)
    return writer.add_bytes(block.rows, block.ends, block.key_data, blocks.ENCODED, data, form)


REDUCERS = {Table: _reduce}
STORES = {store.KIND: _open}
RULES = kind_rules(table=_build)
