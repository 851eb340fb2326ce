"""Read the buffer of an array store as a `Source`, for code that works on it piece by piece."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from archiver.checks import require
from archiver.container.format.records import Chunk
from archiver.container.read.reader import Read
from archiver.storage.base import Source


class StoreSource(Source):
    """`places` has each chunk with its offset in the buffer. Gaps between chunks read as zeros."""

    def __init__(
        self, places: Iterable[tuple[int, Chunk]], size: int, read: Callable[[list[Read]], None]
    ) -> None:
        self._places = [place for place in places if place[1].size]
        self._starts = [start for start, _ in self._places]
        self._size, self.read_chunks = size, read

    @cached_property
    def chunks(self) -> list[Chunk]:
        return [chunk for _, chunk in self._places]

    @cached_property
    def stored_size(self) -> int:
        """The size without the gaps."""
        return sum(chunk.size for chunk in self.chunks)

    def through(self, read: Callable[[list[Read]], None]) -> StoreSource:
        """Return the same bytes, fetched by another function."""
        return StoreSource(self._places, self._size, read)

    def chunk_at(self, offset: int) -> tuple[int, Chunk]:
        """Return the chunk that holds a byte, after its offset. Use this under `malformed`."""
        start, chunk = self._places[bisect_right(self._starts, offset) - 1]
        require(start <= offset < start + chunk.size, "an array lies outside its chunks")
        return start, chunk

    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            self._fill(offset, buffer)
            offset += len(buffer)

    def _fill(self, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        first = max(bisect_right(self._starts, offset) - 1, 0)
        reads, covered = [], 0
        for start, chunk in self._places[first : bisect_right(self._starts, end - 1)]:
            low, high = max(start, offset), min(start + chunk.size, end)
            if low < high:
                target = buffer[low - offset : high - offset]
                whole = len(target) == chunk.size
                reads.append(Read(chunk, target) if whole else _part(chunk, low - start, target))
                covered += len(target)
        if covered < len(buffer):
            buffer[:] = bytes(len(buffer))
        self.read_chunks(reads)


def _part(chunk: Chunk, skip: int, target: memoryview) -> Read:
    def copy(data: memoryview) -> None:
        target[:] = data[skip : skip + len(target)]

    return Read(chunk, then=copy)
