"""Find, make and remove a session's tables by name."""

from __future__ import annotations

import weakref
from fnmatch import fnmatchcase
from functools import partial
from typing import TypeVar

from archiver.errors import MissingTableError, TableError, UsageError, shown, storage_errors
from archiver.tables.backends import lmdb_rows, shared_rows
from archiver.tables.backends.named import NamedRows, namespace_folder, table_folder
from archiver.tables.backends.rows import Rows, missing_error
from archiver.tables.backends.temporary import TemporaryRows
from archiver.tables.encoding.blocks import location
from archiver.tables.execution.engine import Engine
from archiver.tables.filesystem import roots
from archiver.tables.filesystem.scratch import Snapshot

_R = TypeVar("_R", bound=Rows)


class Catalog:
    def __init__(self, engine: Engine, session_id: str) -> None:
        self.engine, self.session_id = engine, session_id
        self._live: weakref.WeakValueDictionary[tuple[str, str], Rows]
        self._live = weakref.WeakValueDictionary()

    def _register(self, rows: _R) -> _R:
        self._live[rows.name, rows.namespace] = rows
        return rows

    def temporary(self, snapshot: Snapshot) -> Rows:
        return self._register(TemporaryRows(self.engine, self.session_id, snapshot))

    def _entries(self, folder: str) -> dict[str, int | None]:
        place = location(folder)
        with storage_errors(place.url, "list the tables"):
            return place.storage.entries(place.path)

    def _layout(self, name: str, namespace: str) -> type[NamedRows] | None:
        """Return the backend class of the stored table, or None if there is no such table."""
        folder = table_folder(self.engine.root, name, namespace)
        if lmdb_rows.RECORD not in (entries := self._entries(folder)):
            with storage_errors((place := location(folder)).url, "list the tables"):
                numbers = shared_rows.record_numbers(place, entries)
            return shared_rows.SharedRows if numbers else None
        if not self.engine.on_disk and not roots.is_local_disk(folder):
            raise TableError(
                f"{location(folder).url}: the table is stored in LMDB, which is not safe on a "
                "network file system. Copy its folder to a root on a local disk, and open it there."
            )
        return lmdb_rows.LmdbRows

    def _new(self, name: str, namespace: str, layout: type[NamedRows] | None) -> NamedRows:
        default = lmdb_rows.LmdbRows if self.engine.on_disk else shared_rows.SharedRows
        return (layout or default)(self.engine, name, namespace)

    def _named(self, name: str, namespace: str, layout: type[NamedRows] | None) -> NamedRows:
        """Return the object that all handles of a table share, so we know when the last is gone."""
        rows, live = self._new(name, namespace, layout), self._live.get((name, namespace))
        return live if isinstance(live, type(rows)) else self._register(rows)

    def find(self, name: str, namespace: str) -> Rows | None:
        self.engine.check_open()
        layout, live = self._layout(name, namespace), self._live.get((name, namespace))
        if isinstance(live, TemporaryRows) and not live.is_destroyed:
            return live
        return self._named(name, namespace, layout) if layout else None

    def load(self, name: str, namespace: str) -> Rows:
        if (rows := self.find(name, namespace)) is None:
            raise missing_error(self.engine, name, namespace)
        rows.partitions()  # Raises now, not on first use, if the table cannot be opened.
        return rows

    def create(
        self, name: str, namespace: str, partitions: int, temporary: bool, must_be_new: bool
    ) -> Rows:
        empty = Snapshot([[] for _ in range(partitions)])
        while (rows := self.find(name, namespace)) is None or _is_gone(rows):
            if made := self.write(name, namespace, empty, temporary, replace=False):
                return made
        if must_be_new:
            raise TableError(
                f"{location(table_folder(self.engine.root, name, namespace)).url}: the table "
                f"{shown(name)} exists in the namespace {shown(namespace)}. Load it, destroy it, "
                "or use another name."
            )
        if temporary and isinstance(rows, NamedRows):
            rows.set_owner(self._own(rows))
        return rows

    def write(
        self, name: str, namespace: str, snapshot: Snapshot, temporary: bool, *, replace: bool
    ) -> Rows | None:
        with self.engine.job():
            rows = self._named(name, namespace, self._layout(name, namespace))
            owner = self._own(rows) if temporary else None
            return rows if rows.write(snapshot, owner, replace=replace) else None

    def _own(self, rows: NamedRows) -> str:
        """Arrange to destroy a table with its last handle or this session. Return the owner id."""
        scratch = self.engine.scratch
        scratch.record_table(rows.name, rows.namespace)
        scratch.when_dropped(rows, partial(self._drop, rows.name, rows.namespace))
        return scratch.id

    def _drop(self, name: str, namespace: str) -> None:
        if (name, namespace) not in self._live and not self.engine.stopped:
            rows = self._new(name, namespace, self._layout(name, namespace))
            rows.forget(self.engine.scratch.id, wait=False)

    def forget(self, session: str, name: str, namespace: str) -> None:
        self._new(name, namespace, self._layout(name, namespace)).forget(session)

    def cleanup(self, pattern: str, namespace: str) -> None:
        self.engine.check_open()
        if not isinstance(pattern, str):
            raise UsageError(f"name must be a glob such as 'run-*', not {shown(pattern)}.")
        entries = self._entries(namespace_folder(self.engine.root, namespace))
        names = {roots.unescape(folder) for folder, size in entries.items() if size is None}
        names |= {name for name, space in list(self._live) if space == namespace}
        for name in names:
            if fnmatchcase(name, pattern) and (rows := self.find(name, namespace)):
                rows.destroy()

    def stop(self, *, waiting: bool) -> None:
        try:
            self.engine.stop(self.forget, waiting=waiting)
        finally:
            for rows in list(self._live.values()):
                rows.close()


def _is_gone(rows: Rows) -> bool:
    """Whether a listed table is destroyed: just now, or by a process that was killed midway."""
    try:
        rows.partitions()
    except MissingTableError:
        return True
    return False
