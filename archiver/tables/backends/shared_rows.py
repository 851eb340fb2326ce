"""A named table for storage where LMDB is not safe.

The rows are in immutable files of blocks, and numbered JSON records list the blocks. The record
with the highest number is the current table. A writer commits by creating the record with the next
number, which only one writer can do. It then deletes the earlier record, and the files that the new
record no longer uses.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from archiver.errors import ArchiveChangedError, ConflictError, storage_errors
from archiver.storage.base import Location
from archiver.storage.local import LocalStorage
from archiver.tables.backends.named import FORMAT, NamedRows, damaged, parse_record
from archiver.tables.backends.rows import ABSENT, RowFinder
from archiver.tables.backends.temporary import changed
from archiver.tables.encoding import blocks, values
from archiver.tables.encoding.blocks import Block, BlockWriter, MissingRowsError, Run
from archiver.tables.encoding.keys import canonical
from archiver.tables.execution.engine import Engine
from archiver.tables.execution.tasks import Task
from archiver.tables.filesystem.scratch import Snapshot

_RECORD = re.compile(r"table-(\d{12})\.json")
_FILE = re.compile(r"[0-9a-f]{12}-\d+\.bin")
_LARGEST_RECORD_BYTES = 1 << 30
_REMEMBERED_COMMITS = 64


class _Version(NamedTuple):
    number: int
    runs: list[Run] | None
    """None if there is no table."""
    owner: str | None = None
    commits: tuple[str, ...] = ()
    """The ids of the most recent commits, oldest first. The last is this version's own."""


def _copy(task: Task, run: Run) -> Run:
    with BlockWriter(task.target) as writer:
        return [
            block._replace(file=writer.file, offset=writer.append(keys, pickled))
            for block, keys, pickled in blocks.read_bytes(run)
        ]


def _files(runs: Iterable[Run] | None) -> set[str]:
    return {block.file for run in runs or () for block in run}


def record_numbers(folder: Location, listed: Iterable[str] | None = None) -> list[int]:
    """Return the numbers of the records in a folder, in order.

    A listing is not atomic: during a commit it can miss both the old record and the new one. So if
    it shows no record, it is repeated until two listings agree. `listed` is a first listing, if the
    caller has just made one.
    """
    names = set(folder.storage.entries(folder.path) if listed is None else listed)
    while not (numbers := [int(match[1]) for match in map(_RECORD.fullmatch, names) if match]):
        earlier, names = names, set(folder.storage.entries(folder.path))
        if names == earlier:
            break
    return sorted(numbers)


class SharedRows(NamedRows):
    def __init__(self, engine: Engine, name: str, namespace: str) -> None:
        super().__init__(engine, name, namespace)
        self._finder = RowFinder()
        self._target = f"{self.folder}/{_prefix(engine.scratch.id)}"

    @property
    def _place(self) -> Location:
        if self.engine.scratch.is_remote:
            return blocks.location(self.folder)
        return Location(LocalStorage(), self.folder)

    def _record_path(self, number: int) -> str:
        return self._place.child(f"table-{number:012}.json")

    def _read(self, number: int) -> _Version | None:
        try:
            data = self._place.storage.read(self._record_path(number), _LARGEST_RECORD_BYTES).data
        except (FileNotFoundError, ArchiveChangedError):
            return None
        record = parse_record(data, self._place.url)
        try:
            runs = record["partitions"] and [[*map(self._block, r)] for r in record["partitions"]]
            return _Version(number, runs, record["owner"], tuple(record["commits"]))
        except (ValueError, TypeError, KeyError) as error:
            raise damaged(self._place.url, error) from error

    def _block(self, fields: list[Any]) -> Block:
        name, *middle, first, last = fields
        if not _FILE.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a file of rows")
        return Block._make([f"{self.folder}/{name}", *middle, *map(bytes.fromhex, (first, last))])

    def _latest(self) -> _Version:
        with storage_errors(self._place.url, "read the table"):
            while numbers := record_numbers(self._place):
                if version := self._read(numbers[-1]):
                    return version
        return _Version(0, None)

    def _pinned(self, version: _Version) -> Snapshot:
        self.engine.check_open()
        if version.runs is None:
            raise self.missing()
        return self.engine.scratch.snapshot(version.runs)

    def _change(self, change: Callable[[_Version], _Version | None]) -> bool:
        """Commit `change(latest version)`, and retry if another writer commits first.

        Return False, with nothing committed, if `change` returns None.
        """
        self.engine.scratch.record_table(self.name, self.namespace)
        while True:
            old = self._latest()
            try:
                new = change(old)
            except MissingRowsError:
                if self._latest().commits == old.commits:
                    raise
                continue
            if new is None:
                return False
            with storage_errors(self._place.url, "write the table"):
                if self._commit(old, new):
                    return True

    def _commit(self, old: _Version, new: _Version) -> bool:
        (storage, path), number, commit = self._place, old.number + 1, os.urandom(8).hex()
        record = {
            "format": FORMAT,
            "owner": new.owner,
            "commits": [*old.commits[-_REMEMBERED_COMMITS:], commit],
            "partitions": [[*map(_fields, run)] for run in new.runs] if new.runs else None,
        }
        for file in _files(new.runs) - _files(old.runs):
            storage.sync(f"{path}/{file.rpartition('/')[2]}")
        staging = f"{path}/{_prefix(self.engine.scratch.id)}-{int(commit, 16)}.bin"
        storage.make_folder(path)
        sink = storage.replace(self._record_path(number), staging, create_only=True)
        try:
            sink.write_whole(json.dumps(record).encode())
        except ConflictError:
            storage.delete(staging)
            return False
        storage.sync(path)
        if not self._is_valid_commit(old, commit):
            storage.delete(self._record_path(number))
            return False
        for earlier in record_numbers(self._place):
            if earlier < number:
                storage.delete(self._record_path(earlier))
        for file in _files(old.runs) - _files(new.runs):
            self.engine.scratch.discard(file)
        if new.runs is None:
            storage.delete(self._record_path(number))
            storage.remove_folder(path)
        return True

    def _is_valid_commit(self, old: _Version, commit: str) -> bool:
        """Whether the record that we just created is part of the table's history.

        Creating it is no proof: a slow writer can get a number whose record other writers have
        already created and deleted.
        """
        base = self._read(old.number) if old.number else old
        latest = self._latest()
        if latest.commits[-1:] == (commit,):
            return base is not None and base.commits == old.commits
        return commit in latest.commits

    def _remove_unused(self, session: str) -> None:
        """Delete a session's files that the table does not use. The session must not be writing."""
        storage, path = self._place
        names = [name for name in storage.entries(path) if name.startswith(_prefix(session))]
        used = _files(self._latest().runs)
        for name in names:
            if _FILE.fullmatch(name) and f"{self.folder}/{name}" not in used:
                storage.delete(f"{path}/{name}")
        storage.remove_folder(path)

    def partitions(self) -> int:
        return len(self.snapshot().runs)

    def snapshot(self) -> Snapshot:
        return self._pinned(self._latest())

    def get(self, key: Any, default: Any) -> Any:
        while True:
            version = self._latest()
            try:
                return self._finder.get(self._pinned(version), key, default)
            except MissingRowsError:
                if self._latest().commits == version.commits:
                    raise

    def _patched(self, old: _Version, key: Any, data: bytes | None) -> _Version:
        return old._replace(runs=changed(self._target, self._pinned(old), {canonical(key): data}))

    def put(self, key: Any, value: Any) -> None:
        data = values.dumps(key, value)
        self._change(lambda old: self._patched(old, key, data))

    def delete(self, key: Any) -> Any:
        found = []

        def change(old: _Version) -> _Version | None:
            found.append(self._finder.get(self._pinned(old), key, ABSENT))
            return None if found[-1] is ABSENT else self._patched(old, key, None)

        return found[-1] if self._change(change) else None

    def put_all(self, new: Snapshot) -> None:
        def change(old: _Version) -> _Version:
            base = self._pinned(old)
            rows = self.engine.repartition(new, len(base.runs))
            return old._replace(runs=self.engine.put_rows(self._target, base, rows))

        self._change(change)

    def write(self, rows: Snapshot, owner: str | None, *, replace: bool) -> bool:
        self.engine.scratch.record_table(self.name, self.namespace)
        with storage_errors(self._place.url, "write the table"):
            self._place.storage.make_folder(self._place.path)
        inputs = {number: (run,) for number, run in enumerate(rows.runs) if run}
        made = self.engine.run(_copy, self._target, inputs, here=self.engine.is_small(rows.runs))
        new = _Version(0, [made.get(number, []) for number in range(len(rows.runs))], owner)
        return self._change(lambda old: new if replace or old.runs is None else None)

    def set_owner(self, owner: str) -> None:
        self._change(lambda old: old._replace(runs=self._pinned(old).runs, owner=owner))

    def forget(self, session: str, *, wait: bool = True) -> None:
        self._change(lambda old: _Version(0, None) if old.runs and old.owner == session else None)
        if wait:  # Otherwise the session is still running, and may be writing in another thread.
            with suppress(FileNotFoundError):
                self._remove_unused(session)

    def destroy(self) -> None:
        self._change(lambda old: _Version(0, None) if old.number else None)


def _prefix(session: str) -> str:
    return session[-12:]


def _fields(block: Block) -> list[Any]:
    return [block.file.rpartition("/")[2], *block[1:-2], block.first.hex(), block.last.hex()]
