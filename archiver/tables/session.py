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
    """Makes tables, and runs their operators in worker processes or on a Dask cluster.

    Use it in a `with` block, or call `stop` when you are done.

    Args:
        session_id: The namespace of the tables that have no name. By default, a random one.
        max_workers: The number of worker processes, which start on first use. By default, one for
            each core. It has no effect with `client`.
        root: The folder or URL that holds all tables. By default `$ARCHIVER_HOME`, or else the
            folder `archiver` in the user's data folder.
        client: A `dask.distributed.Client` to run on. All its workers must be able to reach `root`.

    Raises:
        UsageError: An argument is not valid, or `client` is given with no root.
        MissingLibraryError: `client` is given, and Dask is not installed.
        StorageError: The root cannot be reached.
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
        """The namespace of this session's unnamed tables."""
        return self._catalog.session_id

    def parallelize(
        self, data: Iterable[Any], partition: int | None = None, include_key: bool = False
    ) -> Table:
        """Make a temporary table from an iterable.

        Args:
            data: The values, which get the keys 0, 1, 2, and so on.
            partition: The number of partitions. By default, one for each worker.
            include_key: If true, `data` is a mapping or holds `(key, value)` pairs instead. If a
                key is repeated, its last value is kept, with a warning.

        Returns:
            The new table.

        Raises:
            ArgumentTypeError: `data` is not iterable, an item is not a pair, or a key is not valid.
            UsageError: `partition` is not a whole number from 1 to 65,536.
            UnpicklableError: A value cannot be pickled.
            TableError: The session has stopped.
        """
        remedy = "Make the keys differ, or leave out include_key= to number the pairs."
        return self._table_of(data, partition, has_keys=include_key, remedy=remedy)

    def from_frame(self, frame: Any, key: Any) -> Table:
        """Make a temporary table from the rows of a pandas DataFrame or an Arrow table.

        Args:
            frame: The DataFrame, or any object that exports an Arrow stream.
            key: The name of the key column, or a list of names for keys that are tuples. If a key
                is repeated, its last row is kept, with a warning.

        Returns:
            A table in which each value is a dict of the row's other columns.

        Raises:
            SelectionError: The frame has no such column.
            ArgumentTypeError: `frame` is not a table, or a key is not valid.
            UsageError: `key` is an empty list, or two columns have the same name.
            TableError: The session has stopped.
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
        """Create an empty named table, or open the table that already has the name.

        Args:
            name: The table's name.
            namespace: The namespace of the name.
            partitions: The number of partitions. An existing table keeps the number that it has.
            need_cleanup: Make the table temporary, even if it exists already. It is then destroyed
                when nothing refers to it, or when the session stops.
            error_if_exist: Raise an error if the table exists.

        Returns:
            The new or the existing table.

        Raises:
            TableError: The table exists and `error_if_exist` is true, or the session has stopped.
            UsageError: A name is empty or too long, or `partitions` is not from 1 to 65,536.
        """
        count = checked_partitions(partitions, "partitions")
        rows = self._catalog.create(name, namespace, count, need_cleanup, error_if_exist)
        return Table(self._catalog, rows)

    def load(self, name: str, namespace: str) -> Table:
        """Open a named table.

        Args:
            name: The table's name.
            namespace: The namespace of the name.

        Returns:
            The table.

        Raises:
            MissingTableError: There is no such table. This is also a `RuntimeError`.
            CorruptTableError: The table's files are damaged.
            UnsupportedVersionError: The table was written in a format that needs a newer archiver.
            TableError: The session has stopped.
        """
        return Table(self._catalog, self._catalog.load(name, namespace))

    def cleanup(self, name: str, namespace: str) -> None:
        """Destroy every table of a namespace whose name matches a pattern.

        Args:
            name: A glob pattern, such as `"run-*"`.
            namespace: The namespace. This is not a pattern.

        Raises:
            UsageError: `name` or `namespace` is not a string.
            TableError: The session has stopped.
        """
        self._catalog.cleanup(name, namespace)

    def stop(self) -> None:
        """Wait for running operators, end the workers, and remove the temporary tables.

        The end of a `with` block calls this. A second call does nothing.
        """
        _stop(self._catalog, waiting=True)

    def kill(self) -> None:
        """Like `stop`, but do not wait. Operators that are running raise `TableError`."""
        _stop(self._catalog, waiting=False)

    def __enter__(self) -> Session:
        """Return the session. Tables that are loaded from an archive in the block belong to it.

        Raises:
            TableError: The session has stopped.
        """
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
    roots.escape(session_id, "session_id")
    if max_workers is not None:
        max_workers = whole_number("max_workers", max_workers, 1)
    workers = LocalWorkers(max_workers) if client is None else ClusterWorkers(client)
    if client is not None and root is None and not os.environ.get("ARCHIVER_HOME"):
        raise UsageError(
            "client= needs a root that all workers can reach. Pass an S3 or HDFS URL, or a shared "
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
