"""`Session`: the workers, the temporary files and the named tables under one root."""

from __future__ import annotations

import multiprocessing.util
import os
import threading
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import count
from operator import itemgetter
from typing import Any

from archiver.arguments import whole_number
from archiver.errors import UsageError, shown
from archiver.names import public
from archiver.storage.base import shown_url
from archiver.tables.catalog import Catalog
from archiver.tables.encoding import frames
from archiver.tables.execution.cluster import ClusterWorkers
from archiver.tables.execution.engine import Engine
from archiver.tables.execution.workers import LocalWorkers
from archiver.tables.filesystem import roots
from archiver.tables.table import Table, checked_partitions

_BEFORE_QUEUES_CLOSE = 100
"""The priority of our exit handler, so that it runs before multiprocessing closes its queues."""

_running: list[Catalog] = []
"""The catalogs of the sessions that have not stopped, oldest first."""
_entered: list[tuple[int, Catalog]] = []
"""The thread id and the catalog of each open `with Session()` block, outermost first."""
_chosen: ContextVar[Catalog | None] = ContextVar("chosen", default=None)
_default: list[Catalog] = []
_default_lock = threading.Lock()


@public("archiver.tables")
class Session:
    """Makes tables and runs their operators. Use it in a `with` block, or call `stop`.

    Args:
        session_id: The namespace of the unnamed tables. By default, a random one.
        max_workers: How many processes to use. By default, one for each core.
        root: The folder or URL of all tables. By default `$ARCHIVER_HOME`, or else the user's
            data folder.
        client: A `dask.distributed.Client` to run on. All its workers must reach `root`.
    """

    def __init__(
        self,
        session_id: str | None = None,
        max_workers: int | None = None,
        *,
        root: str | os.PathLike[str] | None = None,
        client: Any = None,
    ) -> None:
        self._catalog = _start(session_id, max_workers, root, client)
        _running.append(self._catalog)

    @property
    def session_id(self) -> str:
        return self._catalog.session_id

    def parallelize(
        self, data: Iterable[Any], partition: int | None = None, include_key: bool = False
    ) -> Table:
        """Return a temporary table of the rows in `data`.

        Args:
            data: The values, which get the keys 0, 1, 2, ...
            partition: The number of partitions. By default, one for each worker.
            include_key: If true, `data` is (key, value) pairs or a mapping instead. If a key is
                repeated, its last value is kept, with a warning.
        """
        remedy = "Make the keys differ, or leave out include_key= to number the pairs."
        return self._table_of(data, partition, has_keys=include_key, remedy=remedy)

    def from_frame(self, frame: Any, key: Any) -> Table:
        """Return a temporary table of the rows of a pandas or Arrow table.

        Args:
            frame: The table to read. Each row's value is a dict of the columns other than `key`.
            key: The name of the key column, or a list of names for keys that are tuples. If a key
                is repeated, its last row is kept, with a warning.
        """
        remedy = f"Add columns to key={shown(key)} until it is unique, or drop the duplicates."
        return self._table_of(frames.pairs_of(frame, key), None, has_keys=True, remedy=remedy)

    def _table_of(self, data: Any, partition: int | None, *, has_keys: bool, remedy: str) -> Table:
        engine, numbers = self._catalog.engine, count()
        partitions = max(engine.workers.count, 1) if partition is None else partition
        # `stage` needs to see these types as they are. Other rows are counted as they pass.
        is_sized = type(data) in (list, tuple) or isinstance(data, Mapping)
        if has_keys and not is_sized and isinstance(data, Iterable):
            data = map(itemgetter(0), zip(data, numbers))
        snapshot = engine.stage(data, checked_partitions(partitions), has_keys=has_keys)
        table = Table(self._catalog, self._catalog.temporary(snapshot))
        given = len(data) if is_sized else next(numbers)
        if has_keys and (kept := table.count()) < given:
            warnings.warn(
                f"the table has only {kept:,} of the {given:,} rows, because it keeps only the "
                f"last row of each duplicate key. {remedy}",
                stacklevel=3,
            )
        return table

    def create_table(
        self,
        name: str,
        namespace: str,
        partitions: int,
        need_cleanup: bool = False,
        error_if_exist: bool = False,
    ) -> Table:
        """Create an empty named table, or return the existing table of that name.

        Args:
            name: The table's name.
            namespace: The namespace that holds the name.
            partitions: The number of partitions. An existing table keeps the number that it has.
            need_cleanup: Make the table temporary, even if it exists already. It is then destroyed
                when nothing refers to it, or when the session stops.
            error_if_exist: Raise a `RuntimeError` if the table exists.
        """
        count = checked_partitions(partitions)
        rows = self._catalog.create(name, namespace, count, need_cleanup, error_if_exist)
        return Table(self._catalog, rows)

    def load(self, name: str, namespace: str) -> Table:
        """Return the table of that name, or raise a `RuntimeError`."""
        return Table(self._catalog, self._catalog.load(name, namespace))

    def cleanup(self, name: str, namespace: str) -> None:
        """Destroy the tables of a namespace whose names match a glob."""
        self._catalog.cleanup(name, namespace)

    def stop(self) -> None:
        """Wait for operators that are running, end the workers, and remove temporary tables."""
        _stop(self._catalog, waiting=True)

    def kill(self) -> None:
        """Like `stop`, but operators that are running fail."""
        _stop(self._catalog, waiting=False)

    def __enter__(self) -> Session:
        self._catalog.engine.check_open()
        _entered.append((threading.get_ident(), self._catalog))
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __reduce__(self) -> Any:
        raise TypeError("a Session cannot be pickled. Start one in the other process")

    def __repr__(self) -> str:
        engine = self._catalog.engine
        state = ", stopped" if engine.stopped else ""
        return f"<Session {self.session_id!r} at {shown_url(engine.root)}{state}>"


def _start(session_id: Any, max_workers: Any, root: Any, client: Any) -> Catalog:
    session_id = uuid.uuid4().hex if session_id is None else session_id
    roots.escape(session_id, "namespace, and so session_id,")
    if max_workers is not None:
        max_workers = whole_number("max_workers", max_workers, 1)
    workers = LocalWorkers(max_workers) if client is None else ClusterWorkers(client)
    if client is not None and root is None and not os.environ.get("ARCHIVER_HOME"):
        raise UsageError(
            "client= needs a root that all workers reach. Pass an S3 or HDFS URL, or a shared "
            "folder, as root=."
        )
    engine = Engine(roots.resolve(roots.default_root() if root is None else root), workers)
    catalog = Catalog(engine, session_id)
    _stop_all_at_exit(os.getpid())
    engine.scratch.sweep(catalog.forget)
    return catalog


def _stop(catalog: Catalog, *, waiting: bool) -> None:
    for entry in [entry for entry in _entered if entry[1] is catalog]:
        _entered.remove(entry)
    if catalog in _running:
        _running.remove(catalog)
    catalog.stop(waiting=waiting)


@contextmanager
def loading_into(session: Session) -> Iterator[None]:
    """Load tables into `session` while this thread is in the block. The session is not stopped."""
    token = _chosen.set(session._catalog)
    try:
        yield
    finally:
        _chosen.reset(token)


def active_catalog() -> Catalog:
    """Return the catalog of the session that a loaded table should go to.

    That is the first of these that exists: the session given to `loading_into`, the innermost
    `with` block of this thread, that of any thread, the newest running session, a default session.
    """
    if (chosen := _chosen.get()) is not None:
        chosen.engine.check_open()
        return chosen
    own = [catalog for thread, catalog in _entered if thread == threading.get_ident()]
    if found := own or [catalog for _, catalog in _entered] or _running[:]:
        return found[-1]
    with _default_lock:
        root = roots.resolve(roots.default_root())
        if not _default or _default[-1].engine.root != root:
            _default.append(_start(None, None, root, None))
        return _default[-1]


@cache
def _stop_all_at_exit(process: int) -> None:
    """Register the exit handler, once for each process id.

    `atexit` would not do: a child of multiprocessing skips it, and would then wait for our workers.
    """
    multiprocessing.util.Finalize(None, _stop_all, exitpriority=_BEFORE_QUEUES_CLOSE)


def _stop_all() -> None:
    for catalog in [*_running, *_default]:
        _stop(catalog, waiting=False)


def _forget_all() -> None:
    """Forget the parent's sessions after a fork.

    The child has none of their workers, and must not remove their files.
    """
    global _default_lock
    _default_lock = threading.Lock()
    for sessions in (_running, _entered, _default):
        sessions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
