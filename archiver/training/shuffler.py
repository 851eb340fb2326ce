"""`Shuffler`: put records of bytes in an order that depends only on their keys and a salt."""

from __future__ import annotations

import heapq
import os
from array import array
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa

from archiver.arguments import whole_number
from archiver.errors import DuplicatedKeysError, UsageError, shown, storage_errors
from archiver.names import public
from archiver.storage import locate
from archiver.storage.local import LocalStorage
from archiver.training import hashing
from archiver.training.sorting import LEAST_BLOCK_BYTES, RepeatedHashError, Sorter

_BUCKETS = 1000
_RECORD_OVERHEAD_BYTES = 24
"""A hash and an offset."""
_SCHEMA = pa.schema([("hash", hashing.HASH), ("data", pa.large_binary())])


@public("archiver.training")
class Shuffler:
    """Shuffles records of bytes in a repeatable order, even if they do not fit in memory.

    Add all records, and then iterate. They come in the order of the MD5 of the salt and the key.
    Use it in a `with` block, or call `close` when you are done.

    Args:
        dirpath: A local folder for the records that exceed the limit. It is made if it is missing.
        hash_salt: Text or bytes. A different salt gives a different order.
        memory_limit: In bytes. It counts the data, 24 bytes for each record, and the memory for
            sorting.

    Raises:
        UsageError: `dirpath` is not local, or `hash_salt` or `memory_limit` is not valid.
        StorageError: The folder cannot be made.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str],
        hash_salt: str | bytes,
        *,
        memory_limit: int = 1 << 30,
    ) -> None:
        self._salted = hashing.salted(hash_salt)
        limit = whole_number("memory_limit", memory_limit)
        self._folder = _local_folder(dirpath)
        self._sorter = Sorter(_SCHEMA, self._folder, limit, eager=False)
        self._first_flush_bytes = min(limit // 8, LEAST_BLOCK_BYTES)
        self._counts = np.zeros(_BUCKETS, np.int64)
        self._flushed_size = 0
        self._adding, self._closed = True, False
        self._begin_buffers()

    @property
    def size(self) -> int:
        """The total size of the records' data, in bytes."""
        return self._flushed_size + len(self._data)

    @property
    def bucket_lengths(self) -> list[int]:
        """The number of records in each of 1,000 buckets, as `get_bucket_number` assigns them.

        While all records fit in memory there is only one bucket, so this is `[count]`.
        """
        waiting = hashing.bucket_counts(hashing.hash_array(self._hashes[:]), _BUCKETS)
        counts = (self._counts + waiting).tolist()
        return counts if self._sorter.spilled else [sum(counts)]

    def add(self, key: int | str | bytes, data: bytes) -> None:
        """Add a record.

        Args:
            key: An int, a str or bytes that no other record has. `3`, `"3"` and `b"3"` are the same
                key.
            data: The record.

        Raises:
            UsageError: The key or the data has another type, iteration has begun, or the shuffler
                is closed.
            StorageError: The records cannot be written to the folder.
        """
        if not self._adding:
            self._check_open()
            raise UsageError(
                f"{self._folder}: a record cannot be added once iteration has begun. Add them all "
                "first, or use a new Shuffler."
            )
        if not isinstance(data, bytes):
            raise UsageError(
                f"{self._folder}: the data of the key {shown(key)} is a {type(data).__name__}. "
                "Encode it as bytes."
            )
        md5 = self._salted.copy()
        md5.update(b"%d" % key if type(key) is int else hashing.key_bytes(key))
        self._data += data
        self._hashes += md5.digest()
        self._ends.append(len(self._data))
        self._room -= len(data) + _RECORD_OVERHEAD_BYTES
        if self._room < 0:
            self._flush()

    def __iter__(self) -> Iterator[bytes]:
        """Iterate over the records' data in shuffled order. You can iterate more than once.

        Raises:
            DuplicatedKeysError: Two records have the same key. They are its `item1` and `item2`.
            UsageError: The shuffler is closed.
            StorageError: The files in the folder cannot be written or read.
        """
        self._check_open()
        self._adding = False
        self._flush()
        return chain.from_iterable(self._runs())

    def close(self) -> None:
        """Free the memory and the disk space. The end of a `with` block calls this."""
        self._adding, self._closed = False, True
        self._sorter.close()

    def __enter__(self) -> Shuffler:
        """Return the shuffler, which is closed at the end of the block."""
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _runs(self) -> Iterator[Iterator[bytes]]:
        self._check_open()
        try:
            for rows in self._sorter:
                yield from hashing.byte_strings(rows.column(1))
                self._check_open()
        except RepeatedHashError as repeat:
            # By their data, so that not even the error depends on the order of adding.
            records = chain.from_iterable(hashing.byte_strings(repeat.rows.column(1)))
            first, second = heapq.nsmallest(2, records)
            yield iter([first])
            raise DuplicatedKeysError(
                f"{self._folder}: the records {shown(second[:80])} and {shown(first[:80])} have "
                "the same key. Give each record a key of its own.",
                second,
                first,
            ) from None

    def _begin_buffers(self) -> None:
        self._hashes, self._data, self._ends = bytearray(), bytearray(), array("q", [0])
        self._room = LEAST_BLOCK_BYTES if self._sorter.spilled else self._first_flush_bytes

    def _flush(self) -> None:
        if not self._hashes:
            return
        hashes, size = hashing.hash_array(self._hashes), len(self._data)
        buffers = [None, pa.py_buffer(self._ends), pa.py_buffer(self._data)]
        data = pa.Array.from_buffers(pa.large_binary(), len(hashes), buffers)
        self._counts += hashing.bucket_counts(hashes, _BUCKETS)
        self._flushed_size += size
        self._begin_buffers()
        rows = pa.RecordBatch.from_arrays([hashes, data], schema=_SCHEMA)
        self._sorter.add(rows, size + len(rows) * _RECORD_OVERHEAD_BYTES)

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError(f"{self._folder}: this Shuffler has been closed. Use a new one.")


def _local_folder(path: str | os.PathLike[str]) -> str:
    location = locate(path)
    if not isinstance(location.storage, LocalStorage):
        raise UsageError(
            f"{location.url}: a Shuffler keeps its temporary files on a local disk. Pass a local "
            "folder as dirpath."
        )
    with storage_errors(location.url, "make the folder"):
        os.makedirs(location.path, exist_ok=True)
    return location.path
