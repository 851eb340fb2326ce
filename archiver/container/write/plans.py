"""What a codec hands to the container: a plan for each store that is to be written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from archiver.container.format.chunk_codec import EncodedChunk
from archiver.container.format.records import CHUNK_BYTES
from archiver.storage.base import Buffer
from archiver.storage.system import new_buffer

_UNLOCKED_COPY_BYTES = 256 << 10


class Piece(NamedTuple):
    """One chunk that is yet to be written."""

    size: int
    """Exact for a buffer. For a function, an estimate that is used to share out the work."""
    data: Buffer | EncodedChunk | Callable[[], Buffer | EncodedChunk]
    """The bytes, or a function that makes them. It may be called twice, on any thread."""
    width: int = 0
    """The size of each number, if grouping their bytes by significance helps compression."""
    is_private: bool = False
    """Whether `data` is memory that only this dump can change."""
    starts_part: bool = False
    """Whether a store that is divided should be cut before this piece."""

    def produce(self) -> Buffer | EncodedChunk:
        return self.data() if callable(self.data) else self.data

    def frozen(self) -> Buffer | EncodedChunk:
        """Return bytes that cannot change between their digest and their write.

        The memory may be an array that another thread is changing, so it is copied.
        """
        data = self.produce()
        if self.is_private or isinstance(data, bytes | EncodedChunk):
            return data
        if len(data) < _UNLOCKED_COPY_BYTES:
            return bytes(data)
        if type(memoryview(data).obj) is bytes:
            return data
        import numpy as np

        copy = new_buffer(len(data))
        np.asarray(copy)[:] = np.frombuffer(data, np.uint8)  # NumPy copies without the GIL.
        return copy


class StorePlan(NamedTuple):
    """One store that is yet to be written."""

    kind: str
    meta: Mapping[str, Any]
    """JSON. The codec may complete it while `pieces` is consumed."""
    size: int | None
    """About the sum of the pieces, or None for a stream of unknown length."""
    pieces: Iterable[Piece]
    """Consumed once, on the thread that called `dump`."""
    exact: bool = False
    """Whether `size` is exact, and every piece but the last is a multiple of ALIGNMENT."""
    divisible: bool = False
    """Whether the store is never memory-mapped, and so may be split over several parts."""
    parts: Sequence[Sequence[Piece]] = ()
    """In place of `size` and `pieces`, for a store whose codec chooses where its parts end.

    These pieces read files when they are written, so a background save does not copy them.
    """

    @property
    def expected_bytes(self) -> int:
        return self.size or sum(piece.size for part in self.parts for piece in part)


def cut(data: Buffer, width: int = 0, *, is_private: bool = False) -> Iterator[Piece]:
    """Cut a buffer into pieces, without copying."""
    view = memoryview(data)
    for start in range(0, len(view), CHUNK_BYTES):
        piece = view[start : start + CHUNK_BYTES]
        yield Piece(len(piece), piece, width, is_private)
