"""Read the buffer of an array store as a `Source`, for code that works on it piece by piece."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence

from archiver.container.format.records import Chunk
from archiver.container.read.reader import Read
from archiver.storage.base import Source


class StoreSource(Source):
    """`places` has each chunk with its offset in the buffer. Gaps between chunks read as zeros."""

    def __init__(
        self, places: Iterable[tuple[int, Chunk]], size: int, read: Callable[[list[Read]], None]
    ) -> None:
        self._places, self._size, self._read = list(places), size, read
        self._starts = [start for start, _ in self._places]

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
        self._read(reads)


def _part(chunk: Chunk, skip: int, target: memoryview) -> Read:
    def copy(data: memoryview) -> None:
        target[:] = data[skip : skip + len(target)]

    return Read(chunk, then=copy)
