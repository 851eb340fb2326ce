"""A caller's binary file object, or bytes in memory, as a source or a sink."""

from __future__ import annotations

import io
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

from archiver.errors import UsageError
from archiver.storage.base import Buffer, Sink, Source

_PIECE_BYTES = 1 << 20
_SPOOL_BYTES = 32 << 20


def describe(file: Any) -> str:
    name = getattr(file, "name", None)
    return name if isinstance(name, str) else f"<{type(file).__name__}>"


def _seekable(file: Any) -> bool:
    return hasattr(file, "seekable") and bool(file.seekable())


def _check_usable(file: Any, method: str, streaming_class: str) -> None:
    name = describe(file)
    able = getattr(file, "readable" if method == "read" else "writable", None)
    if getattr(file, "closed", False):
        raise UsageError(f"{name}: the file is closed. Pass an open file, or its path.")
    if isinstance(file, io.TextIOBase) or not hasattr(file, method) or (able and not able()):
        raise UsageError(f"{name}: cannot {method} bytes here. Open it with mode '{method[0]}b'.")
    if _seekable(file) and file.tell():
        raise UsageError(
            f"{name}: the file is at byte {file.tell()}, but an archive is a whole file. "
            f"Seek to its start; for several objects in one file, use archiver.{streaming_class}."
        )


class FileObjectSink(Sink):
    def __init__(self, file: IO[bytes], *, owned: bool = False) -> None:
        _check_usable(file, "write", "Pickler")
        self._file = file
        self._owned = owned

    def append(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            rest = memoryview(buffer)
            while rest:
                # Classes from `io` never keep the buffer. Others may, so they get a copy.
                keeps = type(self._file).__module__ != "_io"
                piece = rest[:_PIECE_BYTES].tobytes() if keeps else rest
                count: int | None = self._file.write(piece)
                if count == 0 or (count is None and isinstance(self._file, io.RawIOBase)):
                    raise OSError("the file accepted no bytes, and may be in non-blocking mode")
                rest = rest[len(piece) if count is None else count :]

    def finish(self) -> None:
        # Some seekable files cannot be truncated, such as a device or a compressor.
        with suppress(AttributeError, OSError, NotImplementedError):
            self._file.truncate()  # Or readers would find the index of an older, longer zip.
        if hasattr(self._file, "flush"):
            self._file.flush()
        self.abort()

    def abort(self) -> None:
        if self._owned:
            self._file.close()


class FileObjectSource(Source):
    def __init__(self, file: IO[bytes]) -> None:
        _check_usable(file, "read", "Unpickler")
        self._spooled = not _seekable(file)
        self._file = _spool(file) if self._spooled else file
        self._file.seek(0, io.SEEK_END)
        self._size = self._file.tell()
        self._seeking = threading.Lock()

    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._seeking:
            self._file.seek(offset)
            for buffer in buffers:
                fill(self._file, buffer)

    def close(self) -> None:
        if self._spooled:
            self._file.close()


class MemorySource(Source):
    def __init__(self, data: Buffer) -> None:
        self._data = memoryview(data).cast("B")

    def size(self) -> int:
        return len(self._data)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            end = offset + len(buffer)
            if end > len(self._data):
                raise EOFError
            buffer[:] = self._data[offset:end]
            offset = end


def fill(file: Any, buffer: memoryview) -> None:
    """Read from a file object until the buffer is full. Raise EOFError if it ends first."""
    while buffer:
        if hasattr(file, "readinto"):
            count = file.readinto(buffer)
        else:
            data = file.read(min(len(buffer), _PIECE_BYTES))
            buffer[: (count := len(data))] = data
        if not count:
            raise EOFError
        buffer = buffer[count:]


def _spool(file: IO[bytes]) -> IO[bytes]:
    """Copy a pipe to a temporary file. Reading a zip needs seeks, as its index is at the end."""
    import shutil
    import tempfile

    kept = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
    shutil.copyfileobj(file, kept, _PIECE_BYTES)
    return kept
