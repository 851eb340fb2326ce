"""Read many byte ranges in parallel, through a pool of scratch buffers. Each chunk is read once.

Invariant: a range reaches its user only after its whole chunk has passed its digest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from archiver.container.format.records import CHUNK_BYTES, Chunk
from archiver.container.read.reader import Read
from archiver.container.read.store_source import StoreSource
from archiver.runtime.progress import Meter
from archiver.runtime.threads import run_all
from archiver.storage.base import Source
from archiver.storage.system import new_buffer

Use = Callable[[memoryview], object]
"""Gets the bytes of one range, on any thread. They are overwritten after it returns."""


class _Want(NamedTuple):
    low: int
    high: int
    use: Use
    into: memoryview | None


class _Piece(NamedTuple):
    """What is read in one go: a chunk of a store, or a stretch of a file that has no chunks."""

    source: Source
    chunk: Chunk | None
    start: int
    wants: list[_Want]

    def span(self) -> tuple[int, int]:
        if self.chunk:
            return self.start, self.start + self.chunk.size
        return min(want.low for want in self.wants), max(want.high for want in self.wants)


def piece_at(source: Source, offset: int) -> tuple[int, int, Chunk | None]:
    """Return the start and the end of the piece that holds a byte, and its chunk if it is one."""
    if isinstance(source, StoreSource):
        start, chunk = source.chunk_at(offset)
        return start, start + chunk.size, chunk
    start = offset - offset % CHUNK_BYTES
    return start, start + CHUNK_BYTES, None


class Gather:
    """Collects ranges, then reads them. All its stores must be of one archive."""

    def __init__(self) -> None:
        self.allocate: Callable[[int], memoryview] = new_buffer
        """Makes a scratch buffer."""
        self.in_caller = False
        """Whether every `Use` must run on the calling thread."""
        self._pieces: dict[tuple[int, int], _Piece] = {}
        self._last: list[Callable[[], object]] = []
        self._free: list[memoryview] = []

    def add(
        self, source: Source, low: int, high: int, use: Use, into: memoryview | None = None
    ) -> None:
        """Ask for a range.

        Args:
            into: Memory to which `use` would only copy the bytes. They may be read straight into
                it instead, before they are verified.
        """
        places = [piece_at(source, low)]
        while places[-1][1] < high:
            places.append(piece_at(source, places[-1][1]))
        if len(places) == 1:
            start, _, chunk = places[0]
            piece = self._pieces.setdefault((id(source), start), _Piece(source, chunk, start, []))
            piece.wants.append(_Want(low, high, use, into))
            return
        joined = new_buffer(high - low)
        for start, stop, _ in places:
            part = joined[max(start - low, 0) : stop - low]
            self.add(source, max(start, low), min(stop, high), partial(_copy, part), part)
        self._last.append(partial(use, joined))

    def run(
        self, threads: int, meter: Meter, read: Callable[[list[Read]], None] | None = None
    ) -> None:
        """Read it all. `read` takes the place of the stores' own function."""
        batches = list(self._batches())
        sizes = [sum(high - low for low, high in map(_Piece.span, each)) for each in batches]
        meter.expect(sum(sizes))
        room = max(sizes, default=0)

        def serve(batch: list[_Piece], size: int) -> None:
            try:
                scratch = self._free.pop()
            except IndexError:
                scratch = self.allocate(room)
            _serve(batch, scratch, read)
            self._free.append(scratch)
            meter.advance(size)

        run_all(
            (partial(serve, *each) for each in zip(batches, sizes)),
            1 if self.in_caller else threads,
        )
        run_all(self._last, 1)

    def _batches(self) -> Iterator[list[_Piece]]:
        """Put small chunks of one part together, so that they share a request."""
        yield from ([piece] for piece in self._pieces.values() if piece.chunk is None)
        chunks = [(piece.chunk, piece) for piece in self._pieces.values() if piece.chunk]
        batch: list[_Piece] = []
        part, size = "", 0
        for chunk, piece in sorted(chunks, key=lambda each: (each[0].part, each[0].offset)):
            if batch and (chunk.part != part or size + chunk.size > CHUNK_BYTES):
                yield batch
                batch, size = [], 0
            batch.append(piece)
            part, size = chunk.part, size + chunk.size
        if batch:
            yield batch


def _copy(target: memoryview, data: memoryview) -> None:
    target[:] = data


def _serve(
    batch: list[_Piece], scratch: memoryview, read: Callable[[list[Read]], None] | None
) -> None:
    reads, uses, used = [], [], 0
    for piece in batch:
        (low, high), first = piece.span(), piece.wants[0]
        if first.into is not None and len(piece.wants) == 1 and first[:2] == (low, high):
            data = first.into
        else:
            data, used = scratch[used : used + high - low], used + high - low
            uses += [(want.use, data[want.low - low : want.high - low]) for want in piece.wants]
        if piece.chunk:
            reads.append(Read(piece.chunk, data))
        else:
            piece.source.read_into(low, [data])
    if isinstance(source := batch[0].source, StoreSource):
        (read or source.read_chunks)(reads)
    for use, data in uses:
        use(data)
