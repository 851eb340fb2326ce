"""Wrap a `Source` in a seekable file object, for the parsers that need a file."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

from archiver.container.format.records import ALIGNMENT
from archiver.storage.base import Source
from archiver.storage.buffers import read_split

_TAIL_BYTES = 66 << 10
"""Enough to hold a zip's end record, and the whole index of most zips that archiver writes."""


class SourceFile(io.RawIOBase):
    """Closing this closes the source. The file's tail, where a zip keeps its index, is cached."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._owner: SourceFile | None = None
        self.tail = source.tail(_TAIL_BYTES)
        self.size = source.size()
        self.requests = 1
        """Into how many parallel requests a large read is split."""
        self._position = 0

    def reopened(self) -> SourceFile:
        """Return a second handle, at position 0. Closing it leaves this file open."""
        twin = SourceFile.__new__(SourceFile)
        vars(twin).update(vars(self), _position=0, _owner=self)
        return twin

    @property
    def original(self) -> SourceFile:
        """The handle that owns the source."""
        return self if self._owner is None else self._owner.original

    def read_at(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Like `Source.read_into`. Safe from any thread."""
        if offset < 0 or offset + sum(map(len, buffers)) > self.size:
            raise EOFError("a read past the end of the file")
        start = offset - (self.size - len(self.tail))
        if start < 0:
            read_split(self.source, offset, buffers, self.requests)
            return
        for buffer in buffers:
            buffer[:] = memoryview(self.tail)[start : start + len(buffer)]
            start += len(buffer)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self.size - self._position)  # A parser may ask for any size at all.
        size = left if size is None or size < 0 else min(size, left)
        if left > len(self.tail):
            return super().read(size) or b""
        start = len(self.tail) - left
        self._position += size
        return bytes(self.tail[start : start + size])

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self.size - self._position)]
        if view:
            self.read_at(self._position, [view])
        self._position += len(view)
        return len(view)

    def close(self) -> None:
        if self._owner is None:
            self.source.close()
        super().close()


class Window(Source):
    """A byte range of a file. `map` needs a file offset that is a multiple of `alignment`."""

    def __init__(self, file: SourceFile, start: int, size: int, alignment: int = ALIGNMENT) -> None:
        self.file, self.start, self._size, self._alignment = file, start, size, alignment

    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if offset + sum(map(len, buffers)) > self._size:
            raise EOFError
        self.file.read_at(self.start + offset, buffers)

    def map(self, offset: int, size: int) -> memoryview:
        if offset + size > self._size:
            raise EOFError
        if (self.start + offset) % self._alignment:  # Zipped again by a tool that does not align.
            raise io.UnsupportedOperation
        return self.file.source.map(self.start + offset, size)
