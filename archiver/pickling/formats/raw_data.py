"""The bytes of one array in a foreign file."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from archiver.codecs.core.loader import Loader
from archiver.container.files.source_file import SourceFile, Window
from archiver.container.format.records import CHUNK_BYTES, OWN_PART_BYTES
from archiver.container.read.detached import FileRange
from archiver.errors import CorruptArchiveError, printable, storage_errors
from archiver.storage.base import Location, Source
from archiver.storage.system import new_buffer

_REMEDY = "Copy or download the file again, or restore it from a copy."


class RawData(Source):
    """Opens its source on first use, and turns its failures into errors that name the file.

    If there is a checksum, the read that completes a pass from front to back checks it.
    """

    def __init__(
        self, url: str, name: str, size: int, open: Callable[[], Source], crc: int | None = None
    ) -> None:
        self._url, self._name, self._size, self._open = url, printable(name, 80), size, open
        self._crc = crc
        self._summing = threading.Lock()
        self._sum = self._summed = 0

    @cached_property
    def _source(self) -> Source:
        return self._open()

    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._failures():
            self._source.read_into(offset, buffers)
        for buffer in buffers:
            self._check(offset, buffer)
            offset += len(buffer)

    def fill(self, buffer: memoryview, *, verify: bool = True) -> None:
        """Read all of it, in pieces that are still in the processor's cache for the checksum."""
        from zlib_ng.zlib_ng import crc32

        found = 0  # Its own sum, because several threads may each fill a buffer.
        for start in range(0, self._size, CHUNK_BYTES):
            piece = buffer[start : start + CHUNK_BYTES]
            with self._failures():
                self._source.read_into(start, [piece])
            found = crc32(piece, found) if verify and self._crc else 0
        if verify and self._size and self._crc not in (None, found):
            raise self._damaged()

    def check(self) -> None:
        """Read all of it, for the checksum alone."""
        from zlib_ng.zlib_ng import crc32

        if not (self._crc and self._size):
            return
        found, buffer = 0, new_buffer(min(self._size, CHUNK_BYTES))
        for start in range(0, self._size, CHUNK_BYTES):
            piece = buffer[: self._size - start]
            with self._failures():
                self._source.read_into(start, [piece])
            found = crc32(piece, found)
        if found != self._crc:
            raise self._damaged()

    def detached(self, files: Mapping[SourceFile, Location]) -> RawData | None:
        """Return a copy that outlives its open file, and can be pickled.

        Return None unless the bytes are a range of one of these files.
        """
        with self._failures():
            window = self._source
        if not isinstance(window, Window) or (file := window.file.original) not in files:
            return None
        place = FileRange(files[file], file, window.start, self._size)
        return RawData(self._url, self._name, self._size, partial(_same, place), self._crc)

    def __reduce__(self) -> Any:
        return RawData, (self._url, self._name, self._size, self._open, self._crc)

    def mapped(self, loader: Loader) -> memoryview | None:
        """Return a mapping, if the caller wants that and the file allows it."""
        if not loader.mmap or self._size < OWN_PART_BYTES:
            return None
        with self._failures():
            try:
                data = self._source.map(0, self._size)
            except (io.UnsupportedOperation, NotImplementedError):
                return None
        if loader.verify:
            self._check(0, data)
        return data

    def _check(self, offset: int, data: memoryview) -> None:
        if self._crc is None:
            return
        from zlib_ng.zlib_ng import crc32

        with self._summing:
            if offset not in (0, self._summed):
                return
            self._sum, self._summed = crc32(data, self._sum if offset else 0), offset + len(data)
            if self._summed == self._size and self._sum != self._crc:
                raise self._damaged()

    def cut_short(self) -> CorruptArchiveError:
        return CorruptArchiveError(
            f"{self._url}: the file ends in the middle of {self._name}. {_REMEDY}"
        )

    def _damaged(self) -> CorruptArchiveError:
        return CorruptArchiveError(
            f"{self._url}: {self._name} is damaged: it fails its checksum. {_REMEDY}"
        )

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            with storage_errors(self._url, "read the file"):
                yield
        except EOFError:
            raise self.cut_short() from None


def _same(source: Source) -> Source:
    return source
