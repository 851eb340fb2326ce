"""Read a file over HTTP in ranges, straight into the caller's buffers."""

from __future__ import annotations

import http.client
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import urllib3

from archiver.errors import StorageError
from archiver.storage.base import Source, WholeFile, replaced_error
from archiver.storage.pacing import pace
from archiver.storage.retries import TransientError, no_answer

T = TypeVar("T")

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_PIECE_BYTES = 1 << 20
_SMALL_BUFFER_BYTES = 32 << 10
_MOST_WITHOUT_RANGES_BYTES = 64 << 20


class Body:
    """The body of a urllib3 response. A disconnect or a timeout raises `TransientError`."""

    def __init__(self, response: Any) -> None:
        self.headers = response.headers
        self._response = response
        # urllib3's own `readinto` reads into a new buffer, then copies.
        inner = getattr(response, "_fp", None)
        self._file = inner if isinstance(inner, http.client.HTTPResponse) else response
        pace(inner)

    def fill(self, buffers: Sequence[memoryview]) -> None:
        size = sum(map(len, buffers))
        with _connection_errors():
            if len(buffers) == 1 or size > _SMALL_BUFFER_BYTES * len(buffers):
                for buffer in buffers:
                    self._fill(buffer)
                return
            # Each socket read releases the GIL, which costs more than copying small buffers.
            piece = memoryview(bytearray(min(size, _PIECE_BYTES)))
            rest = piece[:0]
            for buffer in buffers:
                while (wanted := len(buffer)) > len(rest):
                    buffer[: len(rest)], buffer = rest, buffer[len(rest) :]
                    self._fill(rest := piece[:size])
                    size -= len(rest)
                buffer[:], rest = rest[:wanted], rest[wanted:]

    def _fill(self, buffer: memoryview) -> None:
        while buffer:
            if not (count := self._file.readinto(buffer)):
                raise TransientError("its reply was cut short")
            buffer = buffer[count:]

    def read(self, limit: int) -> bytes:
        """Read to the end, but no more than `limit` bytes."""
        length = self.headers.get("Content-Length", "")
        data = bytearray(min(int(length), limit) if length.isdecimal() else 0)
        self.fill([memoryview(data)])
        with _connection_errors():
            while not length.isdecimal() and len(data) < limit:
                if not (piece := self._file.read(min(_PIECE_BYTES, limit - len(data)))):
                    break
                data += piece
        return bytes(data)

    def close(self) -> None:
        if not self._file.isclosed():  # With bytes unread, the connection cannot be used again.
            self._response.close()
        self._response.release_conn()


@contextmanager
def _connection_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError) as error:
        raise no_answer(error) from None


class RangedSource(Source):
    """A file read with range requests. Each reply must match the first one's length and ETag."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._size: int | None = None

    @abstractmethod
    def get(self, span: str | None) -> Body:
        """Send one GET, with this Range header. Raise EOFError if the range is past the end."""

    @abstractmethod
    def retry(self, request: Callable[[], T]) -> T:
        """Run a request under the back end's retries."""

    def _fetch(self, span: str | None, consume: Callable[[Body], T]) -> T:
        def attempt() -> T:
            body = self.get(span)
            try:
                revision = body.headers.get("ETag") or body.headers.get("Last-Modified")
                if self.revision not in (None, revision):
                    raise replaced_error(self.url)
                self.revision = revision
                return consume(body)
            finally:
                body.close()

        try:
            return self.retry(attempt)
        except (FileNotFoundError, EOFError):
            if self._size is None:
                raise
            raise replaced_error(self.url) from None

    def _extent(self, body: Body) -> tuple[int, int]:
        """Return where the reply starts in the file, and the file's length."""
        if match := _CONTENT_RANGE.fullmatch(body.headers.get("Content-Range", "")):
            return int(match[1]), int(match[2])
        length = body.headers.get("Content-Length", "")
        # For an empty file, MinIO sends a range that ends at -1.
        is_whole = body.headers.get("Content-Range") in (None, "bytes 0--1/0")
        if length.isdecimal() and is_whole:
            return 0, int(length)
        raise self._no_ranges()

    def _no_ranges(self) -> StorageError:
        return StorageError(
            f"{self.url}: the server does not serve byte ranges. Download the archive, and load "
            "the copy."
        )

    def whole(self, limit: int) -> WholeFile:
        """Read the whole file, as `Storage.read` specifies."""
        data = self._fetch(None, lambda body: body.read(limit + 1))
        return WholeFile(data, self.revision)

    def size(self) -> int:
        if self._size is None:
            self.tail(1)
        assert self._size is not None
        return self._size

    def tail(self, size: int) -> bytearray:
        def consume(body: Body) -> tuple[int, bytearray | None]:
            start, length = self._extent(body)
            if start != max(0, length - size):  # Some servers do not support suffix ranges.
                return length, None
            data = bytearray(length - start)
            body.fill([memoryview(data)])
            return length, data

        try:
            self._size, data = self._fetch(f"bytes=-{size}", consume)
        except EOFError:
            self._size, data = 0, bytearray()
        return super().tail(size) if data is None else data

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        end = offset + sum(map(len, buffers))

        def consume(body: Body) -> None:
            start, length = self._extent(body)
            if self._size not in (None, length):
                raise replaced_error(self.url)
            if length < end:
                raise EOFError
            if start != offset:  # The server ignored the range, and sends the whole file.
                if start or length > _MOST_WITHOUT_RANGES_BYTES:
                    raise self._no_ranges()
                for skipped in range(0, offset, _PIECE_BYTES):
                    body.fill([memoryview(bytearray(min(_PIECE_BYTES, offset - skipped)))])
            body.fill(buffers)

        if self._size is not None and end > self._size:
            raise EOFError
        if end > offset:
            self._fetch(f"bytes={offset}-{end - 1}", consume)
