"""A named table on a local disk, with one LMDB environment for each partition.

The table's lock is held for every write, and at the start of every read of several partitions.
`get` takes no lock, and checks the stamp instead: a small file that all processes map into memory.
Any change that takes more than one transaction first writes a new stamp. If `get` finds that the
stamp has changed, it retries with the lock.
"""

from __future__ import annotations

import json
import mmap
import os
import re
import shutil
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

import lmdb
from xxhash import xxh3_64_intdigest

from archiver.tables.backends import lmdb_writing
from archiver.tables.backends.environments import (
    LMDB_LOCK,
    LONGEST_KEY,
    Environment,
    Reader,
    can_read_at_once,
    environment,
    original_row,
    stored_key,
    stored_row,
)
from archiver.tables.backends.lmdb_writing import DISK, failures, partition_path
from archiver.tables.backends.named import FORMAT, NamedRows, damaged, parse_record
from archiver.tables.backends.rows import MAX_PARTITIONS
from archiver.tables.encoding import blocks, shipping, values
from archiver.tables.encoding.keys import decode_all, encode, partition_of
from archiver.tables.encoding.merging import Batch
from archiver.tables.execution.engine import Engine
from archiver.tables.filesystem.locks import FileLock
from archiver.tables.filesystem.scratch import Snapshot

RECORD = "table.json"
_LOCK, _STAMP, _STAGED = "lock", "stamp", "table.json.new"
_STAMP_BYTES = 8
_GENERATION = re.compile(r"rows-[0-9a-f]{16}")


class _State(NamedTuple):
    partitions: list[Environment]
    stamp: Any
    known_stamp: bytes
    record: dict[str, Any]
    stamp_file: os.stat_result | None


_UNKNOWN = _State([], b"", b"?", {}, None)


class LmdbRows(NamedRows):
    def __init__(self, engine: Engine, name: str, namespace: str) -> None:
        super().__init__(engine, name, namespace)
        self._state = _UNKNOWN
        self._copies: dict[int, tuple[Any, Snapshot]] = {}
        """A cache for `snapshot`: the LMDB version and the latest copy of each partition."""

    # The lock

    def _lock(self, *, wait: bool = True, create: bool = False) -> FileLock | None:
        """Take the table's lock. Return None if the table has no folder."""
        while True:
            try:
                for folder in DISK.make_folder(self.folder) if create else ():
                    DISK.sync(os.path.dirname(folder))
                return FileLock(f"{self.folder}/{_LOCK}", wait=wait)
            except FileNotFoundError:  # It may have been destroyed just now.
                if not create:
                    return None

    @contextmanager
    def _locked_state(self, lock: FileLock) -> Iterator[_State | None]:
        """Yield the table's state, or None if there is no table. Release `lock` afterwards."""
        with closing(lock):
            state = self._state
            if state.stamp_file and not self._is_in_place(state):
                self.close()
                for partition in state.partitions:
                    partition.close_if_replaced()
                state = _UNKNOWN
            yield state if state.stamp[:] == state.known_stamp else self._refresh()

    def _is_in_place(self, state: _State) -> bool:
        """Whether the stamp file that we mapped is still at its path.

        The stamp does not change when someone removes the folder, or restores it from a copy.
        """
        assert state.stamp_file
        try:
            found = os.stat(f"{self.folder}/{state.record['generation']}/{_STAMP}")
        except FileNotFoundError:
            return False
        return os.path.samestat(found, state.stamp_file)

    @contextmanager
    def _locked_table(self) -> Iterator[_State]:
        self.engine.check_open()
        with failures(self.folder, "use the table"):
            if lock := self._lock():
                with self._locked_state(lock) as state:
                    if state:
                        yield state
                        return
        raise self.missing()

    def _refresh(self) -> _State | None:
        """Read the table's state from disk, and clean up after any writer that was killed."""
        earlier, self._state = self._state, _UNKNOWN
        try:
            with open(f"{self.folder}/{RECORD}", "rb") as file:
                record = parse_record(file.read(), self.folder)
        except FileNotFoundError:
            return None
        count, name = record.get("partitions"), str(record.get("generation"))
        if type(count) is not int or not 0 < count <= MAX_PARTITIONS:
            raise damaged(self.folder, f"{RECORD} has no count of partitions")
        if not _GENERATION.fullmatch(name) or not os.path.isdir(f"{self.folder}/{name}"):
            raise damaged(self.folder, "the folder of its rows is missing")
        generation = f"{self.folder}/{name}"
        partitions = [environment(partition_path(generation, number)) for number in range(count)]
        del earlier  # Until here it kept the environments open.
        lmdb_writing.roll_back(generation, partitions)
        self._remove_generations(but=name)
        with open(f"{generation}/{_STAMP}", "a+b") as file:
            file.truncate(_STAMP_BYTES)
            stamp = mmap.mmap(file.fileno(), _STAMP_BYTES)
            self._state = _State(partitions, stamp, stamp[:], record, os.fstat(file.fileno()))
        return self._state

    def _remove_generations(self, but: str = "") -> None:
        for name in os.listdir(self.folder):
            if _GENERATION.fullmatch(name) and name != but:
                shutil.rmtree(f"{self.folder}/{name}", ignore_errors=True)

    def _commit(self, state: _State | None, record: dict[str, Any]) -> None:
        with open(f"{self.folder}/{_STAGED}", "w", encoding="ascii") as file:
            json.dump(record, file)
        DISK.sync(f"{self.folder}/{_STAGED}")
        if state:
            _restamp(state)
        os.replace(f"{self.folder}/{_STAGED}", f"{self.folder}/{RECORD}")
        DISK.sync(self.folder)
        self._refresh()

    # One row

    def get(self, key: Any, default: Any) -> Any:
        encoded = encode(key)
        partitions, stamp, known_stamp, _, _ = self._state
        is_known = False
        if partitions and len(encoded) <= LONGEST_KEY:
            with LMDB_LOCK:
                handle = partitions[xxh3_64_intdigest(encoded) % len(partitions)].handle
                try:
                    if handle is not None:
                        data = handle.begin().get(encoded)
                        is_known = stamp[:] == known_stamp
                except lmdb.Error:
                    pass
        if not is_known:
            with self._locked_table() as state:
                data = _partition(state, encoded).get(encoded)
        return default if data is None else shipping.loads(data)

    def put(self, key: Any, value: Any) -> None:
        encoded = encode(key)
        row = stored_row(encoded, values.dumps(key, value))
        with self._locked_table() as state:
            _partition(state, encoded).write(lambda transaction: transaction.put(*row))

    def delete(self, key: Any) -> Any:
        encoded = encode(key)
        stored = stored_key(encoded)
        with self._locked_table() as state:
            old = _partition(state, encoded).write(lambda transaction: transaction.pop(stored))
        return None if old is None else shipping.loads(original_row(stored, old)[1])

    # All rows

    def partitions(self) -> int:
        with self._locked_table() as state:
            return len(state.partitions)

    def count(self) -> int:
        with self._locked_table() as state:
            return sum(partition.count() for partition in state.partitions)

    def put_all(self, new: Snapshot) -> None:
        while True:
            with self._locked_table() as state:
                if len(state.partitions) == len(new.runs):
                    generation = f"{self.folder}/{state.record['generation']}"
                    _restamp(state)
                    try:
                        return lmdb_writing.put_all(generation, state.partitions, new.runs)
                    except BaseException:
                        # If this fails, the next user rolls back.
                        with suppress(OSError, lmdb.Error):
                            self._refresh()
                        raise
            # The table was replaced by one with another number of partitions.
            new = self.engine.repartition(new, len(state.partitions))

    def _readers(self) -> Generator[Reader, None, None]:
        """Yield a reader for each partition. All of them see the table at the same moment.

        If there are too many to open at once, the lock is held until the last has been read.
        """
        with self._locked_table() as state:
            readers = (partition.reader() for partition in state.partitions)
            if not can_read_at_once(len(state.partitions)):
                yield from readers
            rest = list(readers)
        yield from rest

    def streams(self) -> list[Iterator[Batch]]:
        with self._locked_table() as state:
            if can_read_at_once(len(state.partitions)):
                return [self._stream(partition.reader()) for partition in state.partitions]
        return super().streams()

    def _raw_batches(self, reader: Reader) -> Iterator[Any]:
        with failures(self.folder, "read the table"):
            yield from reader

    def _stream(self, reader: Reader) -> Iterator[Batch]:
        for keys, pickles in self._raw_batches(reader):
            yield decode_all(b"".join(keys)), shipping.loads_each(pickles)

    def snapshot(self) -> Snapshot:
        """Copy the changed partitions into blocks, so that workers never conflict with a writer."""
        copies = {}
        with self.engine.job() as target, closing(self._readers()) as readers:
            for number, reader in enumerate(readers):
                version, copy = self._copies.get(number, (None, None))
                if copy is None or version != reader.version:
                    with blocks.BlockWriter(target) as writer:
                        run = [_add_raw(writer, *batch) for batch in self._raw_batches(reader)]
                    copy = self.engine.scratch.snapshot([run])
                copies[number] = reader.version, copy
        self._copies = copies
        held = [copy for _, copy in copies.values()]
        return Snapshot([copy.runs[0] for copy in held], held)

    # The table itself

    def write(self, rows: Snapshot, owner: str | None, *, replace: bool) -> bool:
        engine, name = self.engine, f"rows-{os.urandom(8).hex()}"
        with engine.job() as staged, failures(self.folder, "write the table"):
            os.mkdir(staged)
            inputs = {number: (run,) for number, run in enumerate(rows.runs)}
            here = not engine.on_disk or engine.is_small(rows.runs)
            engine.run(lmdb_writing.build, staged, inputs, staged, here=here)
            DISK.sync(staged)
            lock = self._lock(create=True)
            assert lock is not None
            with self._locked_state(lock) as state:
                if state and not replace:
                    return False
                os.rename(staged, f"{self.folder}/{name}")
                DISK.sync(self.folder)
                record = {"format": FORMAT, "partitions": len(rows.runs), "generation": name}
                self._commit(state, {**record, "owner": owner})
        return True

    def set_owner(self, owner: str) -> None:
        with self._locked_table() as state:
            self._commit(state, {**state.record, "owner": owner})

    def forget(self, session: str, *, wait: bool = True) -> None:
        if lock := self._lock(wait=wait):
            with failures(self.folder, "destroy the table"), self._locked_state(lock) as state:
                if state is None or state.record.get("owner") == session:
                    self._remove(state)

    def destroy(self) -> None:
        with failures(self.folder, "destroy the table"):
            if lock := self._lock():
                with self._locked_state(lock) as state:
                    self._remove(state)

    def _remove(self, state: _State | None) -> None:
        self.close()
        if state:
            _restamp(state)
            os.unlink(f"{self.folder}/{RECORD}")
            DISK.sync(self.folder)
        with suppress(OSError):
            self._remove_generations()
            for name in (_STAGED, _LOCK):
                DISK.delete(f"{self.folder}/{name}")
            os.rmdir(self.folder)
            os.rmdir(os.path.dirname(self.folder))

    def close(self) -> None:
        self._state, self._copies = _UNKNOWN, {}


def _restamp(state: _State) -> None:
    state.stamp[:] = os.urandom(_STAMP_BYTES)


def _partition(state: _State, encoded: bytes) -> Environment:
    return state.partitions[partition_of(encoded, len(state.partitions))]


def _add_raw(writer: blocks.BlockWriter, keys: list[bytes], pickles: list[bytes]) -> blocks.Block:
    data, _ = values.dumps_apart(keys, pickles)
    ends = keys[0], keys[-1]
    return writer.add_bytes(len(keys), ends, b"".join(keys), blocks.ENCODED, data, blocks.ROWS)
