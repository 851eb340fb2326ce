"""Write an output file atomically: a failed write leaves the path as it was."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from archiver.container.files.atomic_file import AtomicFile
from archiver.container.files.directory import read_manifest
from archiver.container.files.opening import NewPath
from archiver.errors import PathInUseError, storage_errors
from archiver.storage import StorageOptions, is_device, locate
from archiver.storage.base import Sink

_BUFFER_BYTES = 1 << 20


class _SinkFile(io.RawIOBase):
    def __init__(self, sink: Sink, name: str) -> None:
        self.sink: Sink | None = sink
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

    Other folders that are not empty pass this check: the dump itself refuses them. Only the
    command calls this function, so the message names its flag.
    """
    location = locate(path, storage_options)
    with storage_errors(location.url, "look at the target"):
        kind = None if is_device(location) else location.storage.kind(location.path)
        if kind == "file" or (kind == "folder" and read_manifest(location)):
            raise PathInUseError(f"{location.url} exists. Pass --force to replace it.")
    return NewPath(path)


@contextmanager
def replacing(target: Any, storage_options: StorageOptions = None) -> Iterator[IO[bytes]]:
    storage, path = location = locate(target, storage_options)
    with storage_errors(location.url, "write the file"):
        if is_device(location):
            with open(path, "wb") as device:
                yield device
            return
        if storage.kind(path) == "folder":
            raise PathInUseError(f"{location.url}: this is a folder. Name a file.")
        staging, sink = AtomicFile(location), None
        try:
            sink = staging.begin(create_only=isinstance(target, NewPath))
            raw = _SinkFile(sink, location.url)
            with io.BufferedWriter(raw, _BUFFER_BYTES) as file:
                try:
                    yield file
                except BaseException:
                    raw.sink = None
                    raise
            sink.finish()
            sink = None
            staging.sync()
        finally:
            with suppress(OSError):  # The first failure is the one to report.
                if sink:
                    sink.abort()
                staging.clear()
