"""The base class for servers that have real folders, where a commit is one rename."""

from __future__ import annotations

import errno
from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

from archiver.errors import ArchiveChangedError, PathInUseError
from archiver.storage.base import (
    Access,
    Buffer,
    Job,
    Sink,
    Source,
    Storage,
    WholeFile,
    conflict_error,
    replaced_error,
    split,
)

_READ_ATTEMPTS = 20


class Status(NamedTuple):
    size: int | None
    """None for a folder."""
    revision: str
    """Changes when the file is replaced."""
    access: Access | None = None


class RenamingStorage(Storage):
    has_owners = False

    @abstractmethod
    def status(self, path: str) -> Status | None:
        """Return what is at the path, if anything."""

    @abstractmethod
    def read_range(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """Do what `Source.read_into` does, on whichever file is at the path now."""

    @abstractmethod
    def rename(self, source: str, target: str, *, overwrite: bool) -> None:
        """Move a file atomically. Without `overwrite`, raise FileExistsError if `target` exists."""

    @abstractmethod
    def make_folders(self, path: str) -> None:
        """Make a folder and its parents, unless they are there."""

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        status = self.status(path)
        return None if status is None else "folder" if status.size is None else "file"

    def access(self, path: str) -> Access | None:
        status = self.status(path) if self.has_owners else None
        return status.access if status else None

    def make_folder(self, path: str) -> list[str]:
        missing: list[str] = []
        folder = path
        while folder.strip("/") and self.status(folder) is None:
            missing.insert(0, folder)
            folder = split(folder)[0]
        self.make_folders(path)
        return missing

    def read(self, path: str, limit: int) -> WholeFile:
        attempts_left = _READ_ATTEMPTS
        while True:
            source = self.open(path)
            try:
                return WholeFile(bytes(source.read(0, min(source.size(), limit + 1))))
            except ArchiveChangedError:
                attempts_left -= 1
                if not attempts_left:
                    raise

    def open(self, path: str) -> Source:
        return _CheckedSource(self, path)

    def replace(
        self, path: str, staging: str, *, create_only: bool = False, revision: str | None = None
    ) -> Sink:
        def move() -> None:
            try:
                self.rename(staging, path, overwrite=not create_only)
            except FileExistsError:
                raise conflict_error(self.url(path)) from None

        return _StagedSink(self.create_with(staging, None, self.access(path)), move)


def no_overwrite_error(url: str, server: str) -> PathInUseError:
    return PathInUseError(
        f"{url}: {server} cannot replace a file in one step, so an overwrite could not be made "
        "safe. Dump to a new path."
    )


class _CheckedSource(Source):
    """After `size` has been called, each read checks that the file has not been replaced.

    An archive's parts are never replaced. Their readers do not call `size`, and skip the check.
    """

    def __init__(self, storage: RenamingStorage, path: str) -> None:
        self._storage, self._path = storage, path
        self._status: Status | None = None

    def size(self) -> int:
        status = self._status or self._storage.status(self._path)
        if status is None or status.size is None:
            raise FileNotFoundError(errno.ENOENT, "no such file")
        self._status = status
        return status.size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        try:
            if any(map(len, buffers)):
                self._storage.read_range(self._path, offset, buffers)
        except (OSError, EOFError):
            self._check()
            raise
        self._check()

    def _check(self) -> None:
        if self._status and (self._storage.status(self._path) or ())[:2] != self._status[:2]:
            raise replaced_error(self._storage.url(self._path)) from None


class _StagedSink(Sink):
    def __init__(self, sink: Sink, move: Job) -> None:
        self._sink, self._move = sink, move

    def append(self, buffers: Sequence[Buffer]) -> Job | None:
        return self._sink.append(buffers)

    def finish(self) -> None:
        self._sink.finish()
        self._move()

    def abort(self) -> None:
        self._sink.abort()
