"""Bulk writes to LMDB: into a new partition, or into a live table with an undo journal.

Invariant: while the journal exists, it has the old state of every row that has been changed.
Deleting the journal commits the write.
"""

from __future__ import annotations

import errno
import os
import pickle
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from typing import IO, Any

import lmdb
from xxhash import xxh3_64_intdigest

from archiver.errors import storage_errors
from archiver.storage import system
from archiver.storage.local import LocalStorage
from archiver.tables.backends.environments import (
    LONGEST_KEY,
    SMALLEST_MAP_BYTES,
    Environment,
    environment,
    stored_row,
)
from archiver.tables.backends.named import damaged
from archiver.tables.encoding import blocks, values
from archiver.tables.encoding.blocks import Run
from archiver.tables.encoding.keys import encode_each
from archiver.tables.execution.tasks import Task

JOURNAL = "journal"
_TRANSACTION_BYTES = 32 << 20
_ROW_BYTES = 150
_RECORD_BYTES = 8 << 20
_RECORD = struct.Struct("<QQ")
"""The header of a journal record: the size and the digest of the pickle that follows."""

DISK = LocalStorage()
_Rows = list[tuple[bytes, bytes]]


def partition_path(generation: str, number: int) -> str:
    return f"{generation}/{number}.mdb"


@contextmanager
def failures(folder: str, action: str) -> Iterator[None]:
    with storage_errors(folder, action):
        try:
            yield
        except (lmdb.CorruptedError, lmdb.InvalidError, lmdb.PageNotFoundError) as error:
            raise damaged(folder, error) from error
        except lmdb.DiskError as error:
            raise OSError(errno.ENOSPC, str(error)) from error
        except lmdb.Error as error:
            raise OSError(str(error)) from error


def _transactions(run: Run) -> Iterator[_Rows]:
    rows: _Rows = []
    size = 0
    for block, key_bytes, value_bytes in blocks.read_bytes(run):
        keys = blocks.load_keys(block, key_bytes)
        if block.value_form == blocks.ROWS:
            pickles = pickle.loads(value_bytes)
        elif block.value_form != blocks.PICKLED:
            plain = blocks.load_values(block, value_bytes)
            pickles = list(map(pickle.dumps, plain, repeat(values.PROTOCOL)))
        else:
            pickles = list(map(values.dumps, keys, blocks.load_values(block, value_bytes)))
        encoded = encode_each(keys)
        has_long_keys = max(map(len, encoded)) > LONGEST_KEY
        rows += map(stored_row, encoded, pickles) if has_long_keys else zip(encoded, pickles)
        size += block.key_size + sum(map(len, pickles)) + _ROW_BYTES * block.rows
        if size >= _TRANSACTION_BYTES:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def build(task: Task, run: Run, generation: str) -> None:
    """Make a partition's file, which no other process knows of yet."""
    path = partition_path(generation, task.partition)
    with failures(generation, "write the table"):
        lmdb.open(path, SMALLEST_MAP_BYTES, subdir=False, lock=False, mode=0o666).close()
        target = environment(path)
        try:
            for rows in _transactions(run):
                target.write(partial(_append, rows))
                target.close()  # Unmap, or the written pages count as this process's memory.
        finally:
            target.close()
        DISK.sync(path)


def _append(rows: _Rows, transaction: Any) -> None:
    # Append mode packs pages fully, but silently skips keys that are out of order. Long keys can
    # be, because they end in a hash.
    taken, added = transaction.cursor().putmulti(rows, append=True)
    if added != taken:
        transaction.cursor().putmulti(rows)


def put_all(generation: str, partitions: Sequence[Environment], runs: Sequence[Run]) -> None:
    """Write rows with a journal. After a failure, call `roll_back` before using the table."""
    path = f"{generation}/{JOURNAL}"
    with open(path, "xb") as journal:
        DISK.sync(generation)
        for number, run in enumerate(runs):
            for rows in _transactions(run):
                partitions[number].write(partial(_put_journaled, journal, number, rows))
    os.unlink(path)
    DISK.sync(generation)


def _put_journaled(journal: IO[bytes], number: int, rows: _Rows, transaction: Any) -> None:
    old, size = [], 0
    for count, (key, value) in enumerate(rows, 1):
        old.append((key, replaced := transaction.replace(key, value)))
        size += len(replaced or b"")
        # The old values may be much larger than the new ones, so they are written in pieces.
        if size >= _RECORD_BYTES or count == len(rows):
            record = pickle.dumps((number, old), values.PROTOCOL)
            journal.write(_RECORD.pack(len(record), xxh3_64_intdigest(record)))
            journal.write(record)
            old, size = [], 0
    journal.flush()
    system.full_sync(journal.fileno())


def roll_back(generation: str, partitions: Sequence[Environment]) -> None:
    """Undo an unfinished `put_all`, if there is one."""
    path = f"{generation}/{JOURNAL}"
    if not os.path.exists(path):
        return
    with open(path, "rb") as journal:
        while len(head := journal.read(_RECORD.size)) == _RECORD.size:
            size, digest = _RECORD.unpack(head)
            record = journal.read(min(size, os.path.getsize(path)))
            if xxh3_64_intdigest(record) != digest:
                break  # A partly written record: its transaction never committed.
            number, old = pickle.loads(record)
            partitions[number].write(partial(_restore, old))
    os.unlink(path)
    DISK.sync(generation)


def _restore(old: list[tuple[bytes, bytes | None]], transaction: Any) -> None:
    for key, value in old:
        if value is None:
            transaction.delete(key)
        elif transaction.get(key) != value:
            transaction.put(key, value)
