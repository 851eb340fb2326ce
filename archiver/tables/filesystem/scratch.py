"""A session's folder of temporary files, and the lease that shows that the session is alive.

A lease is a file on the caller's machine, which the session keeps locked. A process that can lock
it knows that the session is dead, and cleans up after it. Each line of the file names a table in
which the session may have left files.
"""

from __future__ import annotations

import json
import os
import shutil
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from xxhash import xxh3_64_hexdigest

from archiver.container.files.write_ids import new_write_id, remove_write
from archiver.container.format.manifest import WRITE_ID
from archiver.errors import ArchiveError, storage_errors
from archiver.storage.base import shown_url
from archiver.tables.encoding.blocks import Run, location
from archiver.tables.filesystem import roots
from archiver.tables.filesystem.locks import FileLock

Forget = Callable[[str, str, str], None]
"""`forget(session, name, namespace)` removes what an ended session left in a named table."""


class _Hold:
    """A reference to a file. The file is not deleted while this object is alive."""

    def __init__(self) -> None:
        self.to_delete = False


class Snapshot:
    """A table's rows at one moment. Its files are not deleted while the snapshot is alive."""

    def __init__(self, runs: list[Run], holds: Iterable[object] = ()) -> None:
        self.runs, self._holds = runs, list(holds)
        self.count = sum(block.rows for run in runs for block in run)


class Scratch:
    def __init__(self, root: str, on_disk: bool) -> None:
        self._parent, self.id = f"{root}/temporary", new_write_id()
        self.folder = f"{self._parent}/{self.id}"
        self.is_remote = "://" in root
        self._leases = self._parent
        if not on_disk:
            key = xxh3_64_hexdigest(os.fsencode(root))
            self._leases = os.path.join(roots.user_folder(), "leases", key)
        self._process = os.getpid()
        self._holds: weakref.WeakValueDictionary[str, _Hold] = weakref.WeakValueDictionary()
        self._cleanups: deque[Callable[[], object]] = deque()
        self._recorded: set[tuple[str, str]] = set()
        with storage_errors(shown_url(root), "start a session"):
            os.makedirs(self._leases, exist_ok=True)
            self._lease = FileLock(f"{self._leases}/{self.id}.lease")
            try:
                storage, path = location(self.folder)
                storage.make_folder(path)
            except BaseException:
                self._lease.close()
                raise

    def record_table(self, name: str, namespace: str) -> None:
        """Add a named table to the lease. Call this before writing anything to that table."""
        if (name, namespace) not in self._recorded:
            with storage_errors(self._leases, "record a table"):
                os.write(self._lease.fd, json.dumps([name, namespace]).encode() + b"\n")
            self._recorded.add((name, namespace))

    def snapshot(self, runs: list[Run]) -> Snapshot:
        """Return a snapshot of runs. A file in this folder is deleted with its last snapshot."""
        return Snapshot(runs, map(self._hold, {block.file for run in runs for block in run}))

    def _hold(self, file: str) -> _Hold:
        if (hold := self._holds.get(file)) is None:
            hold = self._holds[file] = _Hold()
            if file.startswith(self.folder):
                self.discard(file)
        return hold

    def discard(self, file: str) -> None:
        """Delete a file once no snapshot of this session needs it."""
        if (hold := self._holds.get(file)) is None:
            _delete(file)
        elif not hold.to_delete:
            hold.to_delete = True
            self.when_dropped(hold, partial(_delete, file))

    def when_dropped(self, obj: object, cleanup: Callable[[], object]) -> None:
        weakref.finalize(obj, self._add_cleanup, cleanup).atexit = False

    def _add_cleanup(self, cleanup: Callable[[], object]) -> None:
        self._cleanups.append(cleanup)
        # The garbage collector calls this, maybe in the middle of a call to the storage client. So
        # remote cleanups wait for the next `run_cleanups`.
        if not self.is_remote:
            self.run_cleanups()

    def run_cleanups(self) -> None:
        for _ in range(len(self._cleanups) if os.getpid() == self._process else 0):
            with suppress(IndexError, OSError, ArchiveError):  # `close` tries again.
                cleanup = self._cleanups.popleft()
                try:
                    cleanup()
                except BlockingIOError:
                    self._cleanups.append(cleanup)

    @contextmanager
    def job(self) -> Iterator[str]:
        """Yield a path prefix for new files. On exit, delete those that no snapshot holds."""
        self.run_cleanups()
        prefix = os.urandom(6).hex()
        try:
            yield f"{self.folder}/{prefix}"
        finally:
            storage, path = location(self.folder)
            with suppress(OSError, ArchiveError):
                for name, size in storage.entries(path).items():
                    if name.startswith(prefix) and size is None:
                        shutil.rmtree(f"{self.folder}/{name}", ignore_errors=True)
                    elif name.startswith(prefix) and f"{self.folder}/{name}" not in self._holds:
                        storage.delete(f"{path}/{name}")

    def sweep(self, forget: Forget) -> None:
        """Remove what dead sessions left. After a failure, the next session tries again."""
        for name in os.listdir(self._leases):
            session = name.removesuffix(".lease")
            if session not in (name, self.id) and WRITE_ID.fullmatch(session):
                with suppress(OSError, ArchiveError):
                    lease = FileLock(f"{self._leases}/{name}", wait=False)
                    self._remove(session, lease, forget)

    def close(self, forget: Forget) -> None:
        with suppress(OSError, ArchiveError):  # The lease then stays, for the next session.
            self.run_cleanups()
            self._remove(self.id, self._lease, forget)

    def _remove(self, session: str, lease: FileLock, forget: Forget) -> None:
        with closing(lease):
            os.lseek(lease.fd, 0, os.SEEK_SET)
            for line in os.read(lease.fd, os.fstat(lease.fd).st_size).splitlines():
                with suppress(ValueError):  # The last line may be cut short.
                    forget(session, *json.loads(line))
            if self.is_remote:
                remove_write(location(self._parent), session)
            else:
                with suppress(FileNotFoundError):
                    shutil.rmtree(f"{self._parent}/{session}")
        with suppress(FileNotFoundError):
            os.unlink(f"{self._leases}/{session}.lease")


def _delete(file: str) -> None:
    storage, path = location(file)
    storage.delete(path)
