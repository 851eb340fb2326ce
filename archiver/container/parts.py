"""Turn store plans into parts: hash, compress and write their chunks on threads.

Each job prepares its chunks alone, then waits for its turn to append them. So hashing and
compression overlap with I/O, and a file is still written from front to back.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from archiver.container import compression, digests
from archiver.container.base import Target
from archiver.container.progress import Meter
from archiver.container.stores import (
    ALIGNMENT,
    CHUNK_BYTES,
    MAX_CHUNK_BYTES,
    OWN_PART_BYTES,
    Chunk,
    Packed,
    Piece,
    Store,
    StorePlan,
)
from archiver.container.workers import run_all
from archiver.storage.base import Buffer, Job, Sink

_SHARED_PART_BYTES = 16 << 20
_PARTS_AT_ONCE = 4
_PADDING = bytes(ALIGNMENT)

_Batch = list[tuple[list[Chunk], Piece]]
"""Pieces for one job, each with the list that gets its record."""


class _Part:
    def __init__(self, name: str, size: int | None) -> None:
        self.name, self.expected_size = name, size
        self.sink: Sink | None = None
        self.length = 0


class _Step(NamedTuple):
    """How far a job has come. The next job of the same file waits on these."""

    appended: threading.Event
    ended: threading.Event


class PartWriter:
    def __init__(self, target: Target, algorithm: str, level: int | None, meter: Meter) -> None:
        self.parts: dict[str, int] = {}
        """The size of each finished part."""
        self._target, self._level, self._meter = target, level, meter
        self._digest = digests.ALGORITHMS[algorithm]
        self._open: set[Sink] = set()
        self._failed = False
        self._count = 0
        self._small: _Batch = []
        self._small_size = self._small_copied = 0
        self._zip_step: _Step | None = None

    def write(self, plans: Iterable[StorePlan], stream: StorePlan | None = None) -> list[Store]:
        """Write stores. On return, nothing refers to their buffers.

        The last small stores wait, as copies, for more to share their part. With `stream`, which
        is the last thing to be written, they go too, and the records of all stores are complete.
        """
        planned = [(plan, Store(plan.kind, plan.meta, [])) for plan in plans]
        if stream:
            planned.append((stream, Store(stream.kind, stream.meta, [])))
        size = sum(plan.size or 0 for plan, _ in planned)
        self._meter.expect(size)
        self._target.expect(size)
        run_all(self._jobs(planned, stream), self._target.threads)
        for index in range(self._small_copied, len(self._small)):
            chunks, piece = self._small[index]
            packed = self._prepare(piece)
            kept = packed._replace(stored=bytes(packed.stored))
            self._small[index] = chunks, piece._replace(data=kept)
        self._small_copied = len(self._small)
        self._target.release()
        return [store for _, store in planned]

    def abort(self) -> None:
        while self._open:
            with suppress(OSError):
                self._open.pop().abort()

    def _jobs(
        self, planned: list[tuple[StorePlan, Store]], stream: StorePlan | None
    ) -> Iterator[Job]:
        sized, unsized = [], []
        for plan, store in planned:
            chunks: list[Chunk] = store.chunks  # type: ignore[assignment]
            if plan is stream:
                unsized.append(self._own_part(plan, chunks, "pickle_archive"))
            elif plan.size is None:
                unsized.append(self._own_part(plan, chunks))
            elif plan.size >= OWN_PART_BYTES:
                sized.append(self._own_part(plan, chunks))
            else:
                self._small += [(chunks, piece) for piece in plan.pieces]
                self._small_size += plan.size
                if self._small_size >= _SHARED_PART_BYTES:
                    yield from self._shared_part()
        if stream:
            yield from self._shared_part()
        # Writes to one file take turns, so neighbouring jobs should be for different files.
        yield from _interleave(sized, _PARTS_AT_ONCE if self._target.concurrent else 1)
        yield from _interleave(unsized, 1)

    def _shared_part(self) -> Iterator[Job]:
        pieces, self._small = self._small, []
        self._small_size = self._small_copied = 0
        return self._part_jobs(_batches(pieces), None, None)

    def _own_part(self, plan: StorePlan, chunks: list[Chunk], name: str = "") -> Iterator[Job]:
        def pieces() -> Iterator[tuple[list[Chunk], Piece]]:
            for piece in plan.pieces:
                if plan.size is None:
                    self._meter.expect(piece.size)
                yield chunks, piece

        size = plan.size if plan.exact and self._level is None else None
        return self._part_jobs(_batches(pieces()), name, size)

    def _part_jobs(
        self, batches: Iterator[_Batch], name: str | None, size: int | None
    ) -> Iterator[Job]:
        batch = next(batches, None)
        self._count += bool(batch)
        part = _Part(f"{self._target.write_id}/{name or f'{self._count - 1}.bin'}", size)
        before = None
        while batch:
            following = next(batches, None)
            step = _Step(threading.Event(), threading.Event())
            if not self._target.concurrent:
                before, self._zip_step = self._zip_step, step
            yield partial(self._run, part, batch, before, step, last=not following)
            before, batch = step, following

    def _run(
        self, part: _Part, batch: _Batch, before: _Step | None, step: _Step, last: bool
    ) -> None:
        try:
            prepared = [self._prepare(piece) for _, piece in batch]
            if before:
                before.appended.wait()
            if self._failed:
                return
            job = self._append(part, batch, prepared)
            if last and not self._target.concurrent:  # The zip's next member may now begin.
                self._finish(part)
            step.appended.set()
            if job:
                job()
            if before and self._target.concurrent:
                before.ended.wait()
            if last and self._target.concurrent and not self._failed:
                self._finish(part)
            expected = sum(piece.size for _, piece in batch)
            self._meter.advance(sum(each.size for each in prepared), expected)
        except BaseException:
            self._failed = True
            raise
        finally:
            step.appended.set()
            step.ended.set()

    def _prepare(self, piece: Piece) -> Packed:
        data = piece.data() if callable(piece.data) else piece.data
        if isinstance(data, Packed):
            if data.compression or self._level is None:
                return data
            digest = data.digest
            data = data.stored
        else:
            digest = self._digest(data)
        if len(data) > MAX_CHUNK_BYTES:
            raise ValueError(f"a codec made a chunk of {len(data)} bytes, which none could read")
        if self._level is None:
            return Packed(len(data), digest, data, None)
        return Packed(len(data), digest, *compression.compress(data, piece.width, self._level))

    def _append(self, part: _Part, batch: _Batch, prepared: list[Packed]) -> Job | None:
        if part.sink is None:
            part.sink = self._target.create(part.name, part.expected_size)
            self._open.add(part.sink)
        buffers: list[Buffer] = []
        offset = part.length
        for (chunks, piece), (size, digest, stored, method) in zip(batch, prepared):
            if padding := -offset % ALIGNMENT:
                buffers.append(_PADDING[:padding])
                offset += padding
            chunks.append(Chunk(size, digest, piece.width, part.name, offset, len(stored), method))
            buffers.append(stored)
            offset += len(stored)
        part.length = offset
        return part.sink.append(buffers)

    def _finish(self, part: _Part) -> None:
        assert part.sink is not None
        part.sink.finish()
        self._open.remove(part.sink)
        self.parts[part.name] = part.length


def _batches(pieces: Iterable[tuple[list[Chunk], Piece]]) -> Iterator[_Batch]:
    """Group small pieces, so that a job is worth the trip to a thread."""
    batch: _Batch = []
    size = 0
    for entry in pieces:
        batch.append(entry)
        size += entry[1].size
        if size >= CHUNK_BYTES // 2:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _interleave(queues: list[Iterator[Job]], width: int) -> Iterator[Job]:
    waiting = deque(queues)
    active: deque[Iterator[Job]] = deque()
    while waiting or active:
        queue = waiting.popleft() if waiting and len(active) < width else active.popleft()
        if job := next(queue, None):
            active.append(queue)
            yield job
