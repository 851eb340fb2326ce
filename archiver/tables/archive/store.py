"""The store of kind "table", as `docs/format.md` specifies it, and every check of one.

Invariant: a block that `Partition.blocks` yields has valid keys, in order and in their partition,
and one value for each key. These checks import nothing and call nothing that the store names.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple, TypedDict, cast

from archiver.checks import require, require_version
from archiver.container.format.records import Store
from archiver.errors import ArchiveError
from archiver.pickling.parse.parser import Parser
from archiver.runtime.gc_pause import gc_paused
from archiver.storage.base import Buffer
from archiver.tables.backends.rows import MAX_PARTITIONS
from archiver.tables.encoding import columns
from archiver.tables.encoding import keys as key_bytes
from archiver.tables.encoding.merging import is_rising

KIND = "table"
VERSION = 1
COLUMNS, PLAIN, ARCHIVE = "columns", "plain", "archive"
"""The values are in columns, or their list is a pickle that names nothing, or a zip archive."""
MAX_BLOCK_ROWS = 1 << 16


class TableMeta(TypedDict):
    version: int
    partitions: list[list[tuple[int, int, int, str]]]
    """For each partition, the fields of each block's `Record`."""


class Record(NamedTuple):
    """One block, as the store's metadata lists it."""

    rows: int
    key_size: int
    value_size: int
    form: str


class StoredBlock(NamedTuple):
    rows: int
    ends: tuple[bytes, bytes]
    """Its first and last key."""
    key_data: bytes
    decoded_keys: list[Any] | None
    form: str
    data: bytes
    decoded_values: list[Any] | None
    """`decoded_keys` and `decoded_values` are None unless checking the block decoded them."""

    def keys(self) -> list[Any]:
        return self.decoded_keys or key_bytes.decode_all(self.key_data)

    def values(self) -> list[Any] | None:
        """Return the values, or None if they are in a nested archive."""
        return columns.decode(self.data, self.rows) if self.form == COLUMNS else self.decoded_values


class Partition(NamedTuple):
    number: int
    of: int
    offset: int
    records: list[Record]

    def blocks(self, read: Callable[[int, int], Buffer]) -> Iterator[StoredBlock]:
        """`read(offset, size)` returns bytes of the store. Use this under `malformed`."""
        offset, last = self.offset, b""
        for rows, key_size, value_size, form in self.records:
            data = memoryview(read(offset, key_size + value_size))
            offset += len(data)
            key_data, stored = bytes(data[:key_size]), bytes(data[key_size:])
            encoded, keys = key_bytes.split(key_data)
            require(len(encoded) == rows, "a block has the wrong number of keys")
            require(last < encoded[0] and is_rising(encoded), "keys are repeated or out of order")
            places = key_bytes.partitions_of(encoded, self.of)
            require((places == self.number).all(), "a key is in the wrong partition")
            if form == COLUMNS:
                columns.check(stored, rows)
            plain = one_for_each(rows, _plain(stored)) if form == PLAIN else None
            last = encoded[-1]
            yield StoredBlock(rows, (encoded[0], last), key_data, keys, form, stored, plain)


def partitions_of(store: Store, url: str) -> list[Partition]:
    """Check a store's metadata, and return its partitions. Use this under `malformed`."""
    meta = cast(TableMeta, store.meta)
    require_version(meta["version"], VERSION, url, "a Table's store")
    listed = meta["partitions"]
    require(type(listed) is list and 0 < len(listed) <= MAX_PARTITIONS, "bad partitions")
    partitions, offset = [], 0
    for number, blocks in enumerate(listed):
        require(type(blocks) is list, "bad partitions")
        records = list(map(Record._make, blocks))
        partitions.append(Partition(number, len(listed), offset, records))
        for record in records:
            require(all(type(count) is int and count > 0 for count in record[:3]), "a bad block")
            require(record.rows <= MAX_BLOCK_ROWS, "a block has too many rows")
            require(
                record.form in (COLUMNS, PLAIN, ARCHIVE), "a block's values are of no known form"
            )
            offset += record.key_size + record.value_size
    require(offset == store.nbytes, "the blocks do not add up to the store")
    return partitions


def one_for_each(rows: int, values: Any) -> list[Any]:
    is_right = type(values) is list and len(values) == rows
    require(is_right, "a block's values are not a list with one for each key")
    return values


@gc_paused()
def _plain(data: bytes) -> Any:
    """Parse a pickle, and check that it names nothing, so that any unpickler may read it later."""
    file = io.BytesIO(data)
    with closing(Parser(file)) as parser:
        try:
            values = parser.parse()
        except ArchiveError:
            raise
        except Exception as error:  # MemoryError too: a damaged length can ask for any amount.
            raise ValueError(f"a block's values are not a pickle ({error!r})") from error
    require(not parser.has_symbols, "a block of plain values names a class or a function")
    require(file.tell() == len(data), "bytes follow a block's values")
    return values
