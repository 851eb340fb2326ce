"""How codecs and the container speak of bulk data: plans to write, and records to read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from archiver.storage.base import Buffer

if TYPE_CHECKING:
    from archiver.container.write.unordered import UnorderedWriter

CHUNK_BYTES = 8 << 20
"""The size to aim for. The memory budget assumes it."""
MAX_CHUNK_BYTES = 32 << 20
"""The size past which a reader refuses a chunk."""
OWN_PART_BYTES = 1 << 20
"""A store of this size has a part of its own, and can be mapped."""
ALIGNMENT = 64


class Packed(NamedTuple):
    """A chunk's bytes as they are stored, with the size and digest of what they hold."""

    size: int
    digest: str
    stored: Buffer
    compression: str | None


class Piece(NamedTuple):
    """One chunk, to be written."""

    size: int
    """Exact for a buffer. For a function, near enough to share out the work."""
    data: Buffer | Packed | Callable[[], Buffer | Packed]
    """The bytes, or a function that makes them on a worker thread, as often as it is called."""
    width: int = 0
    """The size of each number, if grouping their bytes by significance helps compression."""


class StorePlan(NamedTuple):
    """One store, to be written."""

    kind: str
    meta: dict[str, Any]
    """JSON. It may be completed while `pieces` is consumed."""
    size: int | None
    """About the sum of the pieces, or None for a stream of unknown length."""
    pieces: Iterable[Piece]
    """Consumed once, on the thread that called `dump`."""
    exact: bool = False
    """Whether `size` is exact, and every piece but the last is a multiple of ALIGNMENT."""
    write: Callable[[UnorderedWriter], Sequence[Chunk]] | None = None
    """In place of pieces: writes the chunks in an order of its own, and returns their records."""
    divisible: bool = False
    """Whether it is never mapped, and so may lie in several parts."""


class Chunk(NamedTuple):
    """One written chunk: what it holds, then where it lies."""

    size: int
    digest: str
    width: int
    part: str
    offset: int
    stored_size: int
    compression: str | None


class Store(NamedTuple):
    """The bulk of one object, as the manifest records it."""

    kind: str
    meta: dict[str, Any]
    chunks: Sequence[Chunk]

    @property
    def nbytes(self) -> int:
        """The size of the data."""
        return sum(chunk.size for chunk in self.chunks)

    @property
    def stored_nbytes(self) -> int:
        """The size that the data takes in the archive, after compression."""
        return sum(chunk.stored_size for chunk in self.chunks)


class Read(NamedTuple):
    """One chunk, to be read."""

    chunk: Chunk
    into: memoryview | None = None
    """Where the bytes go. Without it they go to a fresh buffer."""
    then: Callable[[memoryview], object] | None = None
    """Gets the bytes once they have passed their digest, on a worker thread, in any order."""


def cut(data: Buffer, width: int = 0) -> Iterator[Piece]:
    """Cut a buffer into pieces, without copying."""
    view = memoryview(data)
    for start in range(0, len(view), CHUNK_BYTES):
        piece = view[start : start + CHUNK_BYTES]
        yield Piece(len(piece), piece, width)


def reads_into(chunks: Iterable[Chunk], buffer: memoryview) -> Iterator[Read]:
    """Undo `cut`: lay chunks end to end in a buffer of their total size."""
    start = 0
    for chunk in chunks:
        yield Read(chunk, buffer[start : start + chunk.size])
        start += chunk.size
