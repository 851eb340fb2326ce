"""What the containers ask of a back end.

The contract is the least that S3 and HDFS offer: files are written once, front to back, and read
in ranges; one call puts a file in place atomically; folders, locks and syncs are optional.

A missing file is `FileNotFoundError`, and other failures are `OSError`s. A back end may raise an
`ArchiveError` instead, where it can name a better remedy. Every method may be called from several
threads at once, except as `Sink` says.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

Buffer = bytes | bytearray | memoryview
"""Flat bytes: `len()` is the size."""

Job = Callable[[], object]


class Snapshot(NamedTuple):
    """A small file, read whole and fresh."""

    data: bytes
    revision: str | None = None
    """Names this state of the file, on a back end with conditional writes."""


class Source(ABC):
    """One file, open for reading. It never mixes two states of a file that is replaced."""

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
        """Map a range copy-on-write. It outlives the source. Only where `Storage.maps` is set."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Release what the source holds."""


class Sink(ABC):
    """One file, being written. Calls come one at a time, but not always from one thread."""

    patches = False
    """Whether `patch` works."""

    @abstractmethod
    def append(self, buffers: Sequence[Buffer]) -> Job | None:
        """Add bytes to the end of the file.

        Slow work that need not happen in order, such as an upload, may be returned as a job.
        The caller runs jobs side by side, and all have ended before `release`, `finish` or
        `abort` is called. The sink may keep the buffers until one of those three.
        """

    def release(self) -> None:  # noqa: B027
        """Stop referring to the caller's buffers, which are about to change."""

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
    remote = True
    """Whether a call costs a round trip, so that calls which only check something are left out."""
    stages = True
    """Whether `replace` writes to its staging path first."""
    maps = False
    """Whether sources can be mapped."""
    lock_scope: str | None = None
    """Is equal for two processes only if each sees the locks of the other."""

    @abstractmethod
    def url(self, path: str) -> str:
        """Return the path as messages show it: with no secret and no query string."""

    @abstractmethod
    def kind(self, path: str) -> Literal["file", "folder"] | None:
        """Say what is at the path, if anything."""

    @abstractmethod
    def entries(self, folder: str) -> dict[str, int | None]:
        """Return the folder's direct children: a size for each file, None for each folder.

        A missing folder is empty.
        """

    @abstractmethod
    def read(self, path: str, limit: int) -> Snapshot:
        """Read a whole file, past any cache. Of a file over `limit` bytes, read `limit + 1`."""

    @abstractmethod
    def open(self, path: str) -> Source:
        """Open a file. A remote back end may wait for the first read to find that it is missing."""

    @abstractmethod
    def create(self, path: str, size: int | None) -> Sink:
        """Begin a new file. `size` is its exact length, if that is known."""

    @abstractmethod
    def replace(
        self, path: str, staging: str, *, create_only: bool = False, revision: str | None = None
    ) -> Sink:
        """Begin a file that `finish` puts at `path` in one step, or not at all.

        `staging` is an unused path in a folder that exists. `finish` raises ConflictError if
        `create_only` is set and the path is taken, or if the file there is not at `revision`.
        """

    @abstractmethod
    def delete(self, path: str) -> None:
        """Delete a file, if it is there."""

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

    def sync(self, path: str) -> None:  # noqa: B027
        """Make a finished file, or a folder's entries, survive a power cut."""


class Location(NamedTuple):
    storage: Storage
    path: str

    @property
    def url(self) -> str:
        return self.storage.url(self.path)

    def child(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}"


def split(path: str) -> tuple[str, str]:
    """Return a path's folder and its last name."""
    folder, slash, name = path.rpartition("/")
    return folder or slash, name
