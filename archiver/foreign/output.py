"""Write an output file atomically: a failed write leaves the path as it was."""

from __future__ import annotations

import errno
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Any

from archiver.container.files import old_format
from archiver.container.files.atomic_file import AtomicFile
from archiver.container.files.directory import read_manifest
from archiver.container.files.opening import NewPath
from archiver.errors import PathInUseError, storage_errors
from archiver.storage import StorageOptions, is_device, is_file_object, locate
from archiver.storage.base import Location, Sink
from archiver.storage.fileobj import describe

_BUFFER_BYTES = 1 << 20

Output = AbstractContextManager[IO[bytes]]


class _SinkFile(io.RawIOBase):
    def __init__(self, sink: Sink | IO[bytes], name: str) -> None:
        self.sink: Sink | IO[bytes] | None = sink
        self.name, self._length = name, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._length

    def write(self, data: Any) -> int:
        kept = bytes(data)  # Copy it: the sink may keep a buffer that the caller reuses.
        if self.sink:
            self.sink.write(kept)
        self._length += len(kept)
        return len(kept)


def unused(path: str, storage_options: StorageOptions = None) -> NewPath:
    """Return the path as a `NewPath`, or raise if a file or an archive is there already.

    Other folders that are not empty pass this check: the dump itself refuses them.
    """
    location = locate(path, storage_options)
    with storage_errors(location.url, "look at the target"):
        kind = None if is_device(location) else location.storage.kind(location.path)
        if kind == "file" or (kind == "folder" and _holds_archive(location)):
            raise exists_error(location.url)
    return NewPath(path)


def _holds_archive(folder: Location) -> bool:
    """Whether a dump would replace an archive of ours, or one of GraphLab's `GLPickler`."""
    if read_manifest(folder):
        return True
    return old_format.has_version(folder) and bool(
        folder.storage.kind(folder.child(old_format.STREAM))
    )


def exists_error(url: str) -> PathInUseError:
    """Only the command refuses to replace a target, so the message names its flag."""
    return PathInUseError(f"{url} exists. Pass --force to replace it.")


def check_room(location: Location, size: int) -> None:
    """Refuse to begin a local file that the disk has no room for."""
    if "://" in location.url or is_device(location):
        return
    folder = os.path.abspath(location.path)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    with storage_errors(location.url, "write the file"):
        usage = shutil.disk_usage(folder)
        if usage.total and size > usage.free:  # Some mounts report no sizes.
            cause = f"it would take {size:,} bytes, and the disk has {usage.free:,} free"
            raise OSError(errno.ENOSPC, cause)


def replacing(target: Any, storage_options: StorageOptions = None) -> Output:
    """Open a path, a URL or a binary file object. Only the last can be left half-written."""
    if is_file_object(target):
        return _streaming(target, describe(target))
    return replacing_at(locate(target, storage_options), isinstance(target, NewPath))


@contextmanager
def _streaming(stream: IO[bytes], url: str) -> Iterator[IO[bytes]]:
    """Count the bytes, because a pipe cannot tell its position."""
    with storage_errors(url, "write the file"):
        with _buffered(stream, url) as file:
            yield file
        stream.flush()


@contextmanager
def _buffered(sink: Sink | IO[bytes], url: str) -> Iterator[IO[bytes]]:
    raw = _SinkFile(sink, url)
    with io.BufferedWriter(raw, _BUFFER_BYTES) as file:
        try:
            yield file
        except BaseException:
            raw.sink = None
            raise


@contextmanager
def replacing_at(location: Location, create_only: bool) -> Iterator[IO[bytes]]:
    storage, path = location
    with storage_errors(location.url, "write the file"):
        if is_device(location):
            with open(path, "wb") as device, _streaming(device, location.url) as file:
                yield file
            return
        if storage.kind(path) == "folder":
            raise PathInUseError(f"{location.url}: this is a folder. Name a file.")
        staging, sink = AtomicFile(location), None
        try:
            sink = staging.begin(create_only=create_only)
            with _buffered(sink, location.url) as file:
                yield file
            sink.finish()
            sink = None
            staging.sync()
        finally:
            with suppress(OSError):  # The first failure is the one to report.
                if sink:
                    sink.abort()
                staging.clear()
