"""The rows of an unnamed table: a snapshot, and later changes that are buffered in memory."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Mapping
from typing import Any

from archiver.tables.backends.rows import ABSENT, RowFinder, Rows
from archiver.tables.encoding import merging, shipping, values
from archiver.tables.encoding.blocks import Run
from archiver.tables.encoding.keys import canonical, encode, partition_of
from archiver.tables.execution import tasks
from archiver.tables.execution.engine import Engine
from archiver.tables.filesystem.scratch import Snapshot

_MAX_BUFFERED_BYTES = 32 << 20
_CHANGE_OVERHEAD_BYTES = 200

Changes = Mapping[Any, bytes | None]
"""The pickle of each canonical key's new value, or None for a deleted row."""


def changed(target: str, snapshot: Snapshot, changes: Changes) -> list[Run]:
    """Return the snapshot's runs with the changes applied. New blocks are written to `target`."""
    runs = list(snapshot.runs)
    by_partition: dict[int, list[Any]] = {}
    for key in changes:
        by_partition.setdefault(partition_of(encode(key), len(runs)), []).append(key)
    for number, keys in by_partition.items():
        pickles = map(changes.__getitem__, keys)
        new = [tasks.DELETED if data is None else shipping.loads(data) for data in pickles]
        runs[number] = tasks.patch(target, runs[number], [merging.sort(keys, new)])
    return runs


class TemporaryRows(Rows):
    def __init__(self, engine: Engine, namespace: str, snapshot: Snapshot) -> None:
        super().__init__(engine, uuid.uuid4().hex, namespace)
        self._snapshot: Snapshot | None = snapshot
        self._partitions = len(snapshot.runs)
        self._changes: dict[Any, bytes | None] = {}
        self._buffered_bytes = 0
        self._finder, self._lock = RowFinder(), threading.RLock()

    @property
    def is_destroyed(self) -> bool:
        return self._snapshot is None

    def _base(self) -> Snapshot:
        self.engine.check_open()
        if self._snapshot is None:
            raise self.missing()
        return self._snapshot

    def partitions(self) -> int:
        return self._partitions

    def get(self, key: Any, default: Any) -> Any:
        key = canonical(key)
        with self._lock:
            base, data = self._base(), self._changes.get(key, ABSENT)
        if data is ABSENT:
            return self._finder.get(base, key, default)
        return default if data is None else shipping.loads(data)

    def put(self, key: Any, value: Any) -> None:
        self._change(canonical(key), values.dumps(key, value))

    def delete(self, key: Any) -> Any:
        with self._lock:
            if (old := self.get(key, ABSENT)) is ABSENT:
                return None
            self._change(canonical(key), None)
            return old

    def _change(self, key: Any, data: bytes | None) -> None:
        with self._lock:
            self._base()
            if self._buffered_bytes >= _MAX_BUFFERED_BYTES:
                self.snapshot()
            self._changes[key] = data
            self._buffered_bytes += _CHANGE_OVERHEAD_BYTES + len(data or b"")

    def put_all(self, new: Snapshot) -> None:
        with self._lock, self.engine.job() as target:
            if (old := self.snapshot()).count:
                new = self.engine.scratch.snapshot(self.engine.put_rows(target, old, new))
            self._snapshot = new

    def snapshot(self) -> Snapshot:
        with self._lock:
            if self._changes:
                with self.engine.job() as target:
                    runs = changed(target, self._base(), self._changes)
                    self._snapshot = self.engine.scratch.snapshot(runs)
                self._changes, self._buffered_bytes = {}, 0
            return self._base()

    def destroy(self) -> None:
        with self._lock:
            self._snapshot, self._changes, self._finder = None, {}, RowFinder()
        self.engine.scratch.run_cleanups()
