"""Rows in immutable files. A block is a few thousand sorted rows: their keys, then their values.

A file has no header and no index. Its writer returns a `Block` that describes each byte range.
"""

from __future__ import annotations

import os
import pickle
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from archiver.errors import TableError, storage_errors
from archiver.runtime.gc_pause import gc_paused
from archiver.storage import locate
from archiver.storage.base import Buffer, Location, Sink, shown_url
from archiver.storage.local import LocalStorage
from archiver.tables.encoding import columns, shipping
from archiver.tables.encoding import keys as key_bytes
from archiver.tables.encoding.merging import Batch
from archiver.tables.encoding.values import (
    BATCH_BYTES,
    BATCH_ROWS,
    PROTOCOL,
    dumps_apart,
    estimate_bytes,
)

ENCODED, PICKLED = "encoded", "pickled"
"""The forms of keys: their encodings concatenated, or a pickled list if that is faster to read."""
COLUMNS, PLAIN, ROWS = "columns", "plain", "rows"
"""The forms of values, besides `PICKLED`, which is one pickle of their list.

`COLUMNS` is the format of `columns.py`. `PLAIN` is like `PICKLED`, but names no class or function.
`ROWS` is a pickled list that holds a separate pickle for each value.
"""

_shown = lru_cache(maxsize=256)(shown_url)
_REMOTE_READ_BYTES = 2 << 20
_LARGEST_BLOCK_BYTES = 8 * BATCH_BYTES


class Block(NamedTuple):
    """Named tables store these fields, in this order."""

    file: str
    """A path or a URL."""
    offset: int
    key_size: int
    value_size: int
    rows: int
    key_form: str
    value_form: str
    digest: int
    first: bytes
    last: bytes

    @property
    def size(self) -> int:
        return self.key_size + self.value_size


Run = list[Block]
"""A sorted run: blocks in key order, whose ranges of keys do not overlap."""


def location(url: str) -> Location:
    """Return the back end for a file, with one client for each folder and process."""
    folder, _, name = url.rpartition("/")
    found = _folder(folder, os.getpid())
    return Location(found.storage, found.child(name))


@lru_cache(maxsize=32)
def _folder(url: str, process: int) -> Location:
    return (
        locate(url, durable=False) if "://" in url else Location(LocalStorage(durable=False), url)
    )


def size_of(runs: Iterable[Run]) -> int:
    return sum(block.size for run in runs for block in run)


class BlockWriter:
    """Writes one file. Its name is `target` and a random suffix, so retries never collide."""

    def __init__(self, target: str) -> None:
        self.file = f"{target}-{secrets.randbits(63)}.bin"
        self._url = _shown(self.file)
        self._sink: Sink | None = None
        self._length = 0

    def write(self, stream: Iterable[Batch]) -> Run:
        run: Run = []
        keys: list[Any] = []
        values: list[Any] = []
        size = 0
        for more_keys, more_values in stream:
            if not more_keys:
                continue
            keys += more_keys
            values += more_values
            size += estimate_bytes(more_values) + estimate_bytes(more_keys)
            if 2 * len(keys) >= BATCH_ROWS or 2 * size >= BATCH_BYTES:
                run += self._cut(keys, values, size)
                keys, values, size = [], [], 0
        return [*run, *self._cut(keys, values, size)] if keys else run

    def _cut(self, keys: list[Any], values: list[Any], size: int) -> Iterator[Block]:
        count = max(-(-len(keys) // BATCH_ROWS), -(-size // BATCH_BYTES))
        step = -(-len(keys) // count)
        for start in range(0, len(keys), step):
            some_keys, some_values = keys[start : start + step], values[start : start + step]
            data, form = columns.encode(some_values), COLUMNS
            if data is None:
                data, is_plain = dumps_apart(some_keys, some_values)
                form = PLAIN if is_plain else PICKLED
            if (found := len(data)) > _LARGEST_BLOCK_BYTES and len(some_keys) > 1:
                del data  # The size was estimated from a sample, which missed some large values.
                yield from self._cut(some_keys, some_values, found)
            else:
                yield self.add(some_keys, data, form)

    def add(self, keys: list[Any], values: Buffer, value_form: str) -> Block:
        """Append a block whose values are pickled already."""
        bulk = key_bytes.encode_bulk(keys)
        ends = key_bytes.encode(keys[0]), key_bytes.encode(keys[-1])
        data, key_form = (bulk, ENCODED) if bulk else (pickle.dumps(keys, PROTOCOL), PICKLED)
        return self.add_bytes(len(keys), ends, data, key_form, values, value_form)

    def add_bytes(
        self,
        rows: int,
        ends: tuple[bytes, bytes],
        keys: Buffer,
        key_form: str,
        values: Buffer,
        value_form: str,
    ) -> Block:
        offset = self.append(keys, values)
        forms, digest = (key_form, value_form), _digest(keys, values)
        return Block(self.file, offset, len(keys), len(values), rows, *forms, digest, *ends)

    def append(self, *buffers: Buffer) -> int:
        """Write buffers to the file, and return the offset of the first."""
        with storage_errors(self._url, "write a table's rows"):
            if self._sink is None:
                storage, path = location(self.file)
                self._sink = storage.create(path, None)
            self._sink.write(*buffers)
        offset, self._length = self._length, self._length + sum(map(len, buffers))
        return offset

    def __enter__(self) -> BlockWriter:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        sink = self._sink
        try:
            if sink and kind is None:
                with storage_errors(self._url, "write a table's rows"):
                    sink.finish()
                sink = None
        finally:
            if sink:
                with suppress(OSError):
                    sink.abort()


class MissingRowsError(TableError):
    """A file of rows is gone."""


def _digest(keys: Buffer, values: Buffer) -> int:
    return xxh3_64_intdigest(values, xxh3_64_intdigest(keys))


def read_bytes(run: Sequence[Block]) -> Iterator[tuple[Block, memoryview, memoryview]]:
    """Yield each block with its keys' and its values' bytes. No file stays open in between."""
    for group in _neighbours(run):
        start, url = group[0].offset, _shown(group[0].file)
        storage, path = location(group[0].file)
        with storage_errors(url, "read a table's rows"):
            try:
                with closing(storage.open(path)) as source:
                    data = memoryview(source.read(start, size_of([group])))
            except (FileNotFoundError, EOFError):
                raise MissingRowsError(
                    f"{url}: a file of the table is missing or cut short. If another process has "
                    "changed the table, try again. Otherwise, check that the table's session is "
                    "still running, and that all workers can reach the same root."
                ) from None
        for block in group:
            middle = block.offset - start + block.key_size
            keys, values = data[block.offset - start : middle], data[middle:][: block.value_size]
            if _digest(keys, values) != block.digest:
                raise TableError(
                    f"{url}: the rows at byte {block.offset} are damaged. Make the table again."
                )
            yield block, keys, values


def _neighbours(run: Sequence[Block]) -> Iterator[Run]:
    """Group the blocks that one request to a server can fetch."""
    group: Run = []
    for block in run:
        if group and not (
            "://" in block.file
            and (block.file, block.offset) == (group[-1].file, group[-1].offset + group[-1].size)
            and block.offset + block.size - group[0].offset <= _REMOTE_READ_BYTES
        ):
            yield group
            group = []
        group.append(block)
    if group:
        yield group


def load_keys(block: Block, data: Buffer) -> list[Any]:
    return key_bytes.decode_all(bytes(data)) if block.key_form == ENCODED else pickle.loads(data)


@gc_paused()
def load_values(block: Block, data: Buffer) -> list[Any]:
    if block.value_form == COLUMNS:
        return columns.decode(bytes(data), block.rows)
    values = shipping.loads(bytes(data)) if block.value_form == PICKLED else pickle.loads(data)
    return shipping.loads_each(values) if block.value_form == ROWS else values


def read(run: Sequence[Block]) -> Iterator[Batch]:
    for block, keys, values in read_bytes(run):
        yield load_keys(block, keys), load_values(block, values)


def read_keys(run: Sequence[Block]) -> Iterator[Batch]:
    """Like `read`, with the keys in place of the values."""
    for block, data, _ in read_bytes(run):
        keys = load_keys(block, data)
        yield keys, keys
