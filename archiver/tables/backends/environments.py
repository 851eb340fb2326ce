"""A wrapper for an LMDB environment that keeps to py-lmdb's rules.

A process opens each path at most once. No environment is open across a fork. The memory map grows
when it is full, or when another process has grown it. Closing an environment or growing its map
ends its open transactions, so each reader first copies its remaining rows to a temporary file.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import lmdb
from blake3 import blake3

from archiver.tables.encoding.values import BATCH_BYTES, BATCH_ROWS

LONGEST_KEY = 479
"""A longer key is cut to this length and followed by its hash, to fit LMDB's 511 bytes."""
SMALLEST_MAP_BYTES = 16 << 20
_MOST_OPEN = 48
"""The limit on open environments, at three descriptors each. Those with readers may exceed it."""
_MOST_READERS = 2048

_READ_ALL = """
import contextlib, lmdb, os, sys
with contextlib.suppress(ImportError):
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with lmdb.open(sys.argv[1], subdir=False, readonly=True) as environment:
    environment.copyfd(os.open(os.devnull, os.O_WRONLY), compact=True)  # Reads the free list too.
    with environment.begin() as transaction:
        for row in transaction.cursor():
            pass
"""

LMDB_LOCK = threading.RLock()
"""Hold this for every use of LMDB, but never while waiting for a file lock."""
_by_path: weakref.WeakValueDictionary[str, Environment] = weakref.WeakValueDictionary()
_open: weakref.WeakKeyDictionary[Environment, None] = weakref.WeakKeyDictionary()

_T = TypeVar("_T")
RawBatch = tuple[list[bytes], list[bytes]]
"""Encoded keys in order, and the pickle of each value."""


def stored_key(key: bytes) -> bytes:
    return key if len(key) <= LONGEST_KEY else key[:LONGEST_KEY] + blake3(key).digest()


def stored_row(key: bytes, value: bytes) -> tuple[bytes, bytes]:
    if len(key) <= LONGEST_KEY:
        return key, value
    return stored_key(key), b"".join((len(key).to_bytes(8, "little"), key, value))


def original_row(key: bytes, value: bytes) -> tuple[bytes, bytes]:
    """Undo `stored_row`."""
    if len(key) <= LONGEST_KEY:
        return key, value
    end = 8 + int.from_bytes(value[:8], "little")
    return value[8:end], value[end:]


def can_read_at_once(partitions: int) -> bool:
    """Whether opening all partitions would take at most half of the process's file descriptors."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit < 0 or 3 * partitions <= limit // 2


def environment(path: str) -> Environment:
    """Return this process's only `Environment` for a path, which must have its links resolved."""
    with LMDB_LOCK:
        return _by_path.get(path) or _by_path.setdefault(path, Environment(path))


class Environment:
    def __init__(self, path: str) -> None:
        self.path = path
        self.handle: Any = None
        self._readers: weakref.WeakSet[Reader] = weakref.WeakSet()

    def begin(self, *, write: bool = False) -> Any:
        """Return a transaction, which must end before `LMDB_LOCK` is released."""
        if self.handle is None:
            self._start()
        while True:
            try:
                return self.handle.begin(write=write)
            except lmdb.MapResizedError:
                self._grow()

    def _start(self) -> None:
        idle = [each for each in list(_open) if not each._readers]
        for each in idle[: max(len(_open) + 1 - _MOST_OPEN, 0)]:
            each.close()
        if not (size := os.path.getsize(self.path)):  # LMDB would start an empty table in it.
            raise lmdb.InvalidError(f"{self.path} is empty")
        size = _rounded(max(size, SMALLEST_MAP_BYTES))
        self.handle = lmdb.open(
            self.path, size, subdir=False, max_readers=_MOST_READERS, mode=0o666
        )
        _open[self] = None
        self.handle.reader_check()  # A killed reader would keep old pages in use for good.
        # Size the map by the pages in use, not by the file. On Windows the file is as large as the
        # map, so it would double each time it is opened.
        used = (self.handle.info()["last_pgno"] + 1) * self.handle.stat()["psize"]
        if os.path.getsize(self.path) < used and not self._lacks_only_free_pages():
            self.close()
            raise lmdb.InvalidError(f"{self.path} is cut short")
        if 2 * used > size:
            self.handle.set_mapsize(_rounded(2 * used))

    def _lacks_only_free_pages(self) -> bool:
        """LMDB maps its file, so reading a page that the file lacks kills the process.

        A whole file can also be short: LMDB does not write pages that it frees in the transaction
        that made them. Only a read of every row tells the two apart, so a child process tries that.
        """
        if os.path.getsize(self.path) % self.handle.stat()["psize"]:
            return False
        done = subprocess.run([sys.executable, "-c", _READ_ALL, self.path], capture_output=True)
        return not done.returncode

    def get(self, key: bytes) -> bytes | None:
        with LMDB_LOCK, self.begin() as transaction:
            value = transaction.get(stored := stored_key(key))
        return value and original_row(stored, value)[1]

    def write(self, change: Callable[[Any], _T]) -> _T:
        """Call `change(transaction)` and commit. If the map is full, make room and retry."""
        with LMDB_LOCK:
            while True:
                try:
                    with self.begin(write=True) as transaction:
                        return change(transaction)
                except lmdb.MapFullError:
                    if not self.handle.reader_check():
                        self._grow()

    def count(self) -> int:
        with LMDB_LOCK, self.begin() as transaction:
            return transaction.stat()["entries"]

    def reader(self) -> Reader:
        with LMDB_LOCK:
            reader = Reader(self, self.begin())
            self._readers.add(reader)
            return reader

    def _grow(self) -> None:
        self._detach_readers()
        size = max(self.handle.info()["map_size"], os.path.getsize(self.path))
        self.handle.set_mapsize(_rounded(2 * size))

    def _detach_readers(self) -> None:
        for reader in list(self._readers):
            reader.detach()
        self._readers.clear()

    def close(self) -> None:
        with LMDB_LOCK:
            self._detach_readers()
            handle, self.handle = self.handle, None
            _open.pop(self, None)
            if handle is not None:
                handle.close()

    def close_if_replaced(self) -> None:
        """Handle a file that is no longer at its path.

        Open readers can go on with the old file, but if a new file has taken the path, close.
        """
        if os.path.exists(self.path):
            self.close()


def _rounded(size: int) -> int:
    return size + -size % (64 << 10)


class Reader:
    """Iterates over a partition's rows as they were when the reader was created."""

    def __init__(self, source: Environment, transaction: Any) -> None:
        self.version = source.path, transaction.id()
        self._source = source
        self._batches = _batches(transaction)

    def __iter__(self) -> Reader:
        return self

    def __next__(self) -> RawBatch:
        with LMDB_LOCK:
            return next(self._batches)

    def detach(self) -> None:
        """Copy the unread rows to a temporary file, so that the transaction can end."""
        rest, self._batches = self._batches, _failing_batches()
        self._batches = _spooled(rest, os.path.dirname(self._source.path))


def _failing_batches() -> Iterator[RawBatch]:
    raise OSError("the rows that were being read could not be set aside for a write")
    yield


def _spooled(batches: Iterable[RawBatch], folder: str) -> Iterator[RawBatch]:
    file = tempfile.TemporaryFile(dir=folder if os.path.isdir(folder) else None)  # noqa: SIM115
    sizes = [file.write(pickle.dumps(batch)) for batch in batches]
    file.flush()

    def read() -> Iterator[RawBatch]:
        offset = 0
        for size in sizes:
            if hasattr(os, "pread"):  # A forked child shares the file's position.
                data = b""
                while len(data) < size:
                    data += os.pread(file.fileno(), size - len(data), offset + len(data))
            else:
                file.seek(offset)
                data = file.read(size)
            offset += size
            yield pickle.loads(data)

    rest = read()
    weakref.finalize(rest, file.close)
    return rest


def _batches(transaction: Any) -> Iterator[RawBatch]:
    with transaction:
        rows, step, has_long_keys = iter(transaction.cursor()), 1, False
        while batch := list(islice(rows, step)):
            keys, values = [key for key, _ in batch], [value for _, value in batch]
            if not has_long_keys and max(map(len, keys)) > LONGEST_KEY:
                cursor, has_long_keys = transaction.cursor(), True
                cursor.set_key(keys[0])
                rows = _original_rows(transaction, cursor)
                continue
            size = sum(map(len, keys)) + sum(map(len, values))
            step = max(1, min(BATCH_BYTES * len(batch) // size, 16 * step, BATCH_ROWS))
            yield keys, values


def _original_rows(transaction: Any, rows: Iterable[tuple[bytes, bytes]]) -> Iterator[Any]:
    """Yield the original rows in key order. LMDB orders long keys with the same prefix by hash."""
    tied: list[bytes] = []

    def in_order() -> Iterator[tuple[bytes, bytes]]:
        for stored in map(stored_key, sorted(tied)):
            yield original_row(stored, transaction.get(stored))
        tied.clear()

    for key, value in rows:
        if tied and key[:LONGEST_KEY] != tied[0][:LONGEST_KEY]:
            yield from in_order()
        if len(key) > LONGEST_KEY:
            tied.append(original_row(key, value)[0])
        else:
            yield key, value
    yield from in_order()


def _close_all() -> None:
    LMDB_LOCK.acquire()
    for each in list(_open):
        each.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_all, after_in_parent=LMDB_LOCK.release, after_in_child=LMDB_LOCK.release
    )
