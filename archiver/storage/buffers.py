"""Divide a caller's buffers among requests, without copying them."""

from __future__ import annotations

import io
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from archiver.runtime.threads import run_all
from archiver.storage.base import Buffer, Source

_LEAST_REQUEST_BYTES = 3 << 19


class Backlog:
    """Bytes that were appended and are not sent yet."""

    def __init__(self) -> None:
        self.size = 0
        self._views: deque[memoryview] = deque()

    def add(self, buffers: Sequence[Buffer]) -> None:
        self._views.extend(memoryview(buffer) for buffer in buffers if len(buffer))
        self.size += sum(map(len, buffers))

    def take(self, size: int) -> list[memoryview]:
        """Remove the first `size` bytes, and return them."""
        taken = []
        self.size -= size
        while size:
            view = self._views.popleft()
            if len(view) > size:
                self._views.appendleft(view[size:])
                view = view[:size]
            taken.append(view)
            size -= len(view)
        return taken

    def clear(self) -> None:
        self.take(self.size)


def read_split(source: Source, offset: int, buffers: Sequence[memoryview], requests: int) -> None:
    """Do what `Source.read_into` does, in up to so many requests at once."""
    if requests == 1 or (size := sum(map(len, buffers))) < 2 * _LEAST_REQUEST_BYTES:
        source.read_into(offset, buffers)
        return
    rest, step = Backlog(), -(-size // min(requests, size // _LEAST_REQUEST_BYTES))
    rest.add(buffers)
    jobs = (
        partial(source.read_into, start, rest.take(min(step, rest.size)))
        for start in range(offset, offset + size, step)
    )
    run_all(jobs, requests)


class BuffersFile(io.RawIOBase):
    """Buffers as one seekable file, for an HTTP client to send."""

    def __init__(self, views: Sequence[memoryview]) -> None:
        self._views = views
        self._starts = [0, *accumulate(map(len, views))]
        self._position = 0

    def __len__(self) -> int:
        return self._starts[-1]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self))[whence]
        return self._position

    def read(self, size: int | None = -1) -> Any:
        """Return a view where one buffer has all the bytes, which saves a copy."""
        end = len(self) if size is None or size < 0 else min(len(self), self._position + size)
        index = bisect_right(self._starts, self._position) - 1
        found = []
        while self._position < end:
            start = self._starts[index]
            found.append(self._views[index][self._position - start : end - start])
            self._position += len(found[-1])
            index += 1
        return found[0] if len(found) == 1 else b"".join(found)

    def close(self) -> None:
        self._views = ()  # Reference cycles in the HTTP client may keep this object alive.
        super().close()
