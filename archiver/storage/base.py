"""The interface that every storage back end implements.

It asks only for what both S3 and HDFS offer: files are written once, front to back, and read
in ranges; one call puts a file in place atomically; folders, locks and syncs are optional.

A missing file is `FileNotFoundError`, and other failures are `OSError`s. A back end may raise an
`ArchiveError` instead, where it can name a better remedy. Every method may be called from several
threads at once, except as `Sink` says.
"""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, NamedTuple

from archiver.errors import (
    AccessError,
    ArchiveChangedError,
    ConflictError,
    StorageError,
    UsageError,
    printable,
)

Buffer = bytes | bytearray | memoryview
"""Flat bytes: `len()` is the size."""

Job = Callable[[], object]


class WholeFile(NamedTuple):
    """The whole content of a small file, read without any cache."""

    data: bytes
    revision: str | None = None
    """Identifies this version of the file, on a back end with conditional writes."""


class AbandonedUpload(NamedTuple):
    """An unfinished upload. Its age is the only sign of whether its writer has died."""

    name: str
    """The path that it would have become."""
    started: datetime
    abort: Job


class Access(NamedTuple):
    """Who may use a file or a folder."""

    mode: int
    owner: int | str
    group: int | str
    acl: bytes | None = None
    """Its POSIX access control list, as Linux stores it."""

    def without_group(self) -> Access:
        """Return the rights for a file of another group, under which nobody gains any."""
        common = 0 if self.acl else (self.mode >> 3) & self.mode & 0o7
        return self._replace(mode=self.mode & 0o700 | common << 3 | common, acl=None)


class DeniedError(AccessError):
    """Access was denied, which may just mean that the file is missing.

    S3 answers "not found" only to callers who have permission to list the bucket.
    """


class ColdStorageError(StorageError):
    """The file is there, in a storage class such as Glacier from which it cannot be read."""


class Source(ABC):
    """One file, open for reading. If the file is replaced, reads never mix the two versions."""

    revision: str | None = None
    """Identifies the version being read. Set by the first read, if the back end knows it."""

    @abstractmethod
    def size(self) -> int:
        """Return the file's length in bytes."""

    @abstractmethod
    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers, in turn, from one range. Raise EOFError if the file ends first."""

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(offset, [memoryview(data)])
        return data

    def tail(self, size: int) -> bytearray:
        """Return the last `size` bytes, or all of a shorter file.

        A remote back end does this in one request, and learns the file's length from the reply.
        """
        length = self.size()
        return self.read(max(0, length - size), min(size, length))

    def map(self, offset: int, size: int) -> memoryview:
        """Memory-map a range, copy-on-write. The mapping stays valid after `close`.

        Available only if `Storage.maps` is true.
        """
        raise NotImplementedError

    def can_stay_open(self) -> bool:
        """Whether the process can spare what this source holds, such as a file descriptor."""
        return True

    def close(self) -> None:  # noqa: B027
        """Release what the source holds."""


class Sink(ABC):
    """One file, being written. Calls come one at a time, but not always from one thread."""

    patches = False
    """Whether `patch` works."""
    revision: str | None = None
    """After `finish`, identifies the file's version for `Storage.copy`, if the back end copies."""
    in_doubt = False
    """After a failed `finish`: whether the write may still complete, and cannot be cancelled."""

    def preallocate(self, size: int) -> None:  # noqa: B027
        """Announce that about `size` more bytes will be appended. Only a hint."""

    def resume(self, name: str) -> None:  # noqa: B027
        """Before the first append: go on with an unfinished upload that has the same beginning.

        `name` is the same for all writers of these bytes. Only a hint.
        """

    @abstractmethod
    def append(self, buffers: Sequence[Buffer]) -> Job | None:
        """Add bytes to the end of the file.

        Slow work that need not happen in order, such as an upload, may be returned as a job.
        The caller runs jobs in parallel, and waits for all of them before it calls `finish`
        or `abort`. The sink may keep the buffers until then, so the caller must not change them.
        """

    def write(self, *buffers: Buffer) -> None:
        """Call `append`, and run the job that it returns, if any, on this thread."""
        if job := self.append(buffers):
            job()

    def write_whole(self, data: Buffer) -> None:
        """Write `data` as the whole file and finish it. Abort if that fails."""
        try:
            self.write(data)
            self.finish()
        except BaseException:
            with suppress(OSError):
                self.abort()
            raise

    def skip(self, size: int) -> Callable[[int, Buffer], None]:
        """Leave a gap at the end of the file. Only where `Storage.writes_anywhere` is set.

        Return a function that writes bytes at an offset in the gap. It may run beside other calls.
        """
        raise NotImplementedError

    def patch(self, offset: int, data: bytes) -> None:
        """Overwrite bytes that were already appended."""
        raise NotImplementedError

    @abstractmethod
    def finish(self) -> None:
        """Complete the file."""

    @abstractmethod
    def abort(self) -> None:
        """Give up, also after a failed `finish`. The caller deletes any file that is left."""


class Storage(ABC):
    """Files under paths that are joined with `/`."""

    threads = min(8, max(4, os.cpu_count() or 1))
    """How many transfers to run at once. Each may hold about 24 MiB of the memory budget."""
    requests_per_thread = 1
    """How many reads to keep in flight for each of `threads`, within the same memory."""
    remote = True
    """Whether each call costs a network round trip. If so, callers skip optional checks."""
    stages = True
    """Whether `replace` writes to its staging path first."""
    maps = False
    """Whether `Source.map` works."""
    writes_anywhere = False
    """Whether sinks can `skip`. It may become true in `prepare_replace`."""
    piece_bytes = 16 << 20
    """A larger file is uploaded in pieces, on a back end that has `abandoned_uploads`."""
    deletes_at_once = 1
    """How many paths `delete_all` takes."""
    lock_scope: str | None = None
    """Two processes have the same value only if they can see each other's locks."""
    shared = True
    """Whether other processes can see these files."""
    reopen: Callable[[], Storage] | None = None
    """Creates this back end again. It is pickled instead of the back end's open connections."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (self.reopen, ()) if self.reopen else super().__reduce_ex__(protocol)

    @abstractmethod
    def url(self, path: str) -> str:
        """Return the path as messages show it: with no secret and no query string."""

    @abstractmethod
    def kind(self, path: str) -> Literal["file", "folder"] | None:
        """Say what is at the path, if anything."""

    @abstractmethod
    def entries(self, folder: str) -> dict[str, int | None]:
        """Return the folder's direct children: a size for each file, None for each folder.

        A missing folder is empty. Raise unless the disk or the server itself has said so: a
        caller may take an empty folder as the sign to start a job from nothing.
        """

    @abstractmethod
    def read(self, path: str, limit: int) -> WholeFile:
        """Read a whole file, bypassing any cache. Stop after `limit + 1` bytes."""

    @abstractmethod
    def open(self, path: str) -> Source:
        """Open a file. A remote back end may not report a missing file until the first read."""

    @abstractmethod
    def create(self, path: str, size: int | None) -> Sink:
        """Begin a new file. `size` is its exact length, if that is known."""

    def create_with(self, path: str, size: int | None, access: Access | None) -> Sink:
        """Like `create`, but the file has this access before it has any data."""
        sink = self.create(path, size)
        self._set_access_or_abort(sink, path, access)
        return sink

    def _set_access_or_abort(self, sink: Sink, path: str, access: Access | None) -> None:
        try:
            self.set_access(path, access)
        except BaseException:
            sink.abort()
            raise

    def access(self, path: str) -> Access | None:
        """Return who may use a path. None if it is missing, or the back end has no owners."""
        return None

    def set_access(self, path: str, access: Access | None) -> None:
        """Give a new file or folder the access of the one that it replaces, or else less."""
        if access is None:
            return
        try:
            self._set_owner(path, access.owner, access.group)
        except PermissionError:  # Only a superuser may give a file away.
            try:
                self._set_owner(path, None, access.group)
            except PermissionError:
                access = access.without_group()
        self._set_mode(path, access)

    def _set_owner(self, path: str, owner: Any, group: Any) -> None:
        raise NotImplementedError

    def _set_mode(self, path: str, access: Access) -> None:
        raise NotImplementedError

    @abstractmethod
    def replace(
        self, path: str, staging: str, *, create_only: bool = False, revision: str | None = None
    ) -> Sink:
        """Begin a file that `finish` puts at `path` atomically.

        `staging` is an unused path in a folder that exists. `finish` raises ConflictError if
        `create_only` is set and the path is taken, or if the file there is not at `revision`.
        The new file has the access of the file that it replaces.
        """

    @abstractmethod
    def delete(self, path: str) -> None:
        """Delete a file, if it is there."""

    def delete_current(self, path: str, is_current: Callable[[], bool]) -> None:
        """Delete a file whose path another writer may reuse as soon as it is free.

        A request whose reply was lost is sent again only if `is_current` says that the file is
        still the same. Where the server has conditions, a late request deletes nothing newer.
        """
        self.delete(path)

    def delete_all(self, paths: Sequence[str]) -> None:
        """Delete files of one folder."""
        for path in paths:
            self.delete(path)

    def is_link(self, path: str) -> bool:
        """Whether the path is a symbolic link. Callers must not delete the link's target."""
        return not self.remote and os.path.islink(path)

    def copies_from(self, other: Storage) -> bool:
        """Whether `copy` is worth trying with a source on that back end."""
        return False

    def copy(self, source: Location, path: str, size: int, revision: str | None) -> str | None:
        """Make a new file from `source`, which has `size` bytes, without reading it.

        A server copies the file. A disk makes a hard link, so damage to one file affects both.
        Return the new file's revision. Return None, with nothing made, if it cannot be done, or if
        the source is missing or no longer at `revision`: the caller then writes the bytes itself.
        """
        return None

    def copy_over(self, source: Location, path: str, size: int, revision: str | None) -> bool:
        """Do what `copy` does, at a path that may be taken, and that later writers may replace."""
        return False

    def revision_of(self, content: Iterable[Sequence[Buffer]], size: int) -> str | None:
        """Return the revision that a file with this content has, if its content decides that."""
        return None

    def abandoned_uploads(self, path: str) -> list[AbandonedUpload]:
        """Return the unfinished uploads to `path`, and to all paths under it."""
        return []

    def prepare_replace(self, path: str, folder: str) -> None:  # noqa: B027
        """Raise now if `replace` could not put a file at `path`, staged in the empty `folder`."""

    def make_folder(self, path: str) -> list[str]:
        """Make a folder and its parents. Return those that were missing, outermost first."""
        return []

    def remove_folder(self, path: str) -> None:  # noqa: B027
        """Remove a folder if it is there and empty."""

    def lock(self, folder: str) -> Job | None:
        """Lock a folder until the returned function is called, or the process dies.

        Raise BlockingIOError if someone holds the lock. Return None if there are no locks.
        """
        return None

    def sync(self, path: str, *, flush: bool = True) -> None:  # noqa: B027
        """Make a finished file, or a folder's entries, survive a power cut.

        With `flush=False` they may stay in the drive's cache until the next sync that flushes. On
        macOS a flush is slow, and covers the whole drive.
        """


class Location(NamedTuple):
    storage: Storage
    path: str

    @property
    def url(self) -> str:
        return self.storage.url(self.path)

    def child(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}"


def shown_url(url: str) -> str:
    """Return a URL as messages show it: with no credentials and no query string."""
    # A password may contain a slash, so `user:` before the first slash also starts credentials.
    bare = re.sub(r"(?<=://)([^/]*@|[^/:]*:(?!\d*(/|$)).*@)", "", url, count=1)
    return printable(bare.partition("?")[0], 2000)


def check_option_names(options: Mapping[str, Any], known: Collection[str], url: str) -> None:
    if unknown := sorted(str(name) for name in options if name not in known):
        raise UsageError(
            f"{url}: storage_options has no key {printable(', '.join(map(repr, unknown)))} for "
            f"this kind of URL. The valid keys are {', '.join(known)}."
        )


def conflict_error(url: str) -> ConflictError:
    return ConflictError(
        f"{url}: another writer committed first. Load its archive, or use another path."
    )


def replaced_error(url: str) -> ArchiveChangedError:
    return ArchiveChangedError(
        f"{url}: the archive was replaced or removed while it was being read. Open it again."
    )


def split(path: str) -> tuple[str, str]:
    """Return a path's folder and its last component."""
    folder, slash, name = path.rpartition("/")
    return folder or slash, name
