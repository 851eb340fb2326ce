"""Turn store plans into parts: hash, compress and write their chunks on threads.

Each job prepares its chunks alone, then waits for its turn to append them. So hashing and
compression overlap with I/O, and a file is still written from front to back.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, count, groupby
from operator import attrgetter
from typing import NamedTuple

from archiver.container.files.base import PartDestination
from archiver.container.format.chunk_codec import ChunkCodec, EncodedChunk
from archiver.container.format.records import (
    ALIGNMENT,
    CHUNK_BYTES,
    MAX_CHUNK_BYTES,
    OWN_PART_BYTES,
    Chunk,
    Store,
)
from archiver.container.write.part_plans import Entry, PartPlan, PartPlanner, batches
from archiver.container.write.plans import StorePlan
from archiver.container.write.reuse import Base
from archiver.runtime.latch import Latch
from archiver.runtime.progress import Meter
from archiver.runtime.threads import run_all
from archiver.storage.base import Buffer, Job, Sink

_PARTS_AT_ONCE = 4
_JOB_BYTES = CHUNK_BYTES // 2
"""Small pieces are grouped up to this, so that a job is worth the trip to a thread."""
_TINY_BYTES = 256 << 10
"""A zip with no more than this is written in less time than it takes to start a thread."""
_COMPRESSING_UPLOADS = 4
"""For the memory budget: each holds a chunk in three forms, and a request's body."""
_PADDING = bytes(ALIGNMENT)
_HOW_HELD = attrgetter("keeps_pieces", "is_share")

_Batch = list[Entry]
"""The pieces for one job."""


class _Part:
    def __init__(self, name: str, size: int | None, estimate: int) -> None:
        self.name, self.expected_size, self.estimate = name, size, estimate
        self.sink: Sink | None = None
        self.length = 0


class _Step(NamedTuple):
    """How far a job has come. The next job of the same file waits on these."""

    appended: Latch
    ended: Latch


class PartWriter:
    def __init__(
        self,
        destination: PartDestination,
        codec: ChunkCodec,
        meter: Meter,
        prefix: str = "",
    ) -> None:
        self.parts: dict[str, int] = {}
        """The size of each finished part."""
        self.revisions: dict[str, str] = {}
        self.base: Base | None = None
        self.destination, self.codec, self.meter = destination, codec, meter
        self._names = (f"{prefix}{number}.bin" for number in count())
        self._is_remote = destination.location is not None and destination.location.storage.remote
        self._storage = destination.location.storage if destination.location else None
        self._planner = PartPlanner()
        self._open: set[Sink] = set()
        self._failed = False
        self._zip_step: _Step | None = None

    def write(self, plans: Iterable[StorePlan], *, last: bool) -> list[Store]:
        """Write stores. On return, nothing refers to their buffers.

        Unless these are the `last`, small stores that do not yet fill a part are copied and held
        back. A later call writes them, and completes their records.
        """
        planned: list[tuple[StorePlan, list[Chunk]]] = [(plan, []) for plan in plans]
        size = sum(plan.expected_bytes for plan, _ in planned)
        self.meter.expect(size)
        self.destination.preallocate(size)
        waiting, copied = self._planner.waiting, len(self._planner.waiting)
        part_plans = map(self._named, self._planner.plan_parts(planned, last))
        if self.base:
            self._write_changed(part_plans, self.base)
        else:
            is_tiny = size <= _TINY_BYTES and all(plan.size is not None for plan, _ in planned)
            self._write(part_plans, is_serial=is_tiny and not self.destination.concurrent)
        self._planner.join_shares()
        first = copied if waiting is self._planner.waiting else 0
        self._planner.waiting[first:] = map(self._copied, self._planner.waiting[first:])
        return [Store(plan.kind, plan.meta, chunks) for plan, chunks in planned]

    def write_planned(self, part_plans: list[PartPlan]) -> None:
        """Write parts that the caller has planned itself."""
        self.destination.preallocate(sum(plan.size or 0 for plan in part_plans))
        self._write(map(self._named, part_plans))

    def abort(self) -> None:
        while self._open:
            with suppress(OSError):
                self._open.pop().abort()

    def _named(self, plan: PartPlan) -> PartPlan:
        plan.name = f"{self.destination.write_id}/{plan.name or next(self._names)}"
        if plan.is_streamed:
            self.meter.expect(plan.size or 0)
        return plan

    def _copied(self, entry: Entry) -> Entry:
        records, piece = entry
        return records, piece._replace(data=self.codec.encode(piece.frozen(), piece.width))

    def _write_changed(self, part_plans: Iterable[PartPlan], base: Base) -> None:
        def reuse(plan: PartPlan) -> None:
            if plan.size is not None and (reused := base.reuse(plan, plan.name)):
                self.parts[plan.name], self.revisions[plan.name] = reused
                self.meter.advance(plan.size)

        def reuse_or_write(share: PartPlan) -> None:
            share.entries, share.keeps_pieces = [*map(_frozen, share.entries)], True
            reuse(share)
            for job in () if share.name in self.parts else self._part_jobs(share):
                job()

        def write(group: list[PartPlan]) -> None:
            run_all((partial(reuse, plan) for plan in group), self.destination.threads)
            self._write(plan for plan in group if plan.name not in self.parts)

        cheap: list[PartPlan] = []
        for (is_cheap, is_share), plans in groupby(part_plans, _HOW_HELD):
            if is_cheap:
                cheap += plans
            elif is_share:  # Each is in memory, so only a few may wait.
                run_all((partial(reuse_or_write, plan) for plan in plans), self._threads())
            else:  # Comparing one keeps a chunk in memory, so these go one at a time.
                for plan in plans:
                    write([plan])
        write(cheap)

    def _write(self, part_plans: Iterable[PartPlan], *, is_serial: bool = False) -> None:
        def jobs() -> Iterator[Job]:
            # Writes to one file take turns, so neighbouring jobs should be for different files.
            active: deque[Iterator[Job]] = deque()
            for plan in chain(part_plans, [None]):
                overlaps = plan and self._overlaps(plan)
                if plan:
                    active.append(self._part_jobs(plan))
                while len(active) >= (_PARTS_AT_ONCE if overlaps else 1):
                    if job := next(queue := active.popleft(), None):
                        active.append(queue)
                        yield job

        run_all(jobs(), 1 if is_serial else self._threads())

    def _overlaps(self, plan: PartPlan) -> bool:
        """Whether to begin more parts beside this one. A stream or an upload lacks the memory."""
        can_wait = plan.keeps_pieces or not (plan.is_streamed or self._is_remote)
        return self.destination.concurrent and (plan.exact or (plan.is_share and can_wait))

    def _threads(self) -> int:
        if self.codec.level is not None and self._is_remote:
            return min(self.destination.threads, _COMPRESSING_UPLOADS)
        return self.destination.threads

    def _part_jobs(self, plan: PartPlan) -> Iterator[Job]:
        size = plan.size if plan.exact and self.codec.level is None else None
        part = _Part(plan.name, size, plan.size or 0)
        rest = batches(plan.entries, _JOB_BYTES, lambda entry: entry[1].size)
        batch, before = next(rest, None), None
        while batch:
            if plan.size is None:
                self.meter.expect(sum(piece.size for _, piece in batch))
            following = next(rest, None)
            step = _Step(Latch(), Latch())
            if not self.destination.concurrent:
                before, self._zip_step = self._zip_step, step
            yield partial(self._run, part, batch, before, step, last=not following)
            before, batch = step, following

    def _run(
        self, part: _Part, batch: _Batch, before: _Step | None, step: _Step, last: bool
    ) -> None:
        try:
            if (live := self._writable_in_place(batch)) is not None:
                prepared = [EncodedChunk(len(live), "", live, None)]
            else:
                prepared = [self.codec.encode(piece.frozen(), piece.width) for _, piece in batch]
            buffers = self.destination.prepare(_aligned(prepared))
            if before:
                before.appended.wait()
            if self._failed:
                return
            sink = self._place(part, batch, prepared)
            job = sink.append(buffers) if live is None else self._fill_later(sink, batch, live)
            if last and not self.destination.concurrent:  # The zip's next member may now begin.
                self._finish(part)
            step.appended.set()
            if job:
                job()
            if before and self.destination.concurrent:
                before.ended.wait()
            if last and self.destination.concurrent and not self._failed:
                self._finish(part)
            expected = sum(piece.size for _, piece in batch)
            self.meter.advance(sum(each.size for each in prepared), expected)
        except BaseException:
            self._failed = True
            raise
        finally:
            step.appended.set()
            step.ended.set()

    def _writable_in_place(self, batch: _Batch) -> memoryview | None:
        """Return the batch's memory, if it is one large chunk that can go straight to a disk."""
        (_, piece), *others = batch
        can_skip = self.destination.concurrent and self._storage and self._storage.writes_anywhere
        if others or not can_skip or self.codec.level is not None or piece.is_private:
            return None
        data = piece.data
        if not isinstance(data, memoryview) or type(data.obj) is bytes:
            return None
        return data if OWN_PART_BYTES <= len(data) <= MAX_CHUNK_BYTES else None

    def _fill_later(self, sink: Sink, batch: _Batch, data: memoryview) -> Job:
        """Leave room for a chunk. The job writes it, and puts its digest in its record."""
        chunks, write = batch[0][0], sink.skip(len(data))
        index = len(chunks) - 1

        def fill() -> None:
            digest, secret = self.codec.encode_through(data, write)
            chunks[index] = chunks[index]._replace(digest=digest, secret=secret)

        return fill

    def _place(self, part: _Part, batch: _Batch, prepared: list[EncodedChunk]) -> Sink:
        """Record where the chunks go. Return the part's sink, which is ready for them."""
        if part.sink is None:
            part.sink = self.destination.create(part.name, part.expected_size)
            part.sink.preallocate(part.estimate)
            self._open.add(part.sink)
        if padding := -part.length % ALIGNMENT:
            part.sink.write(_PADDING[:padding])
        for (chunks, piece), (size, digest, stored, method, secret) in zip(batch, prepared):
            offset = part.length + -part.length % ALIGNMENT
            place = part.name, offset, len(stored)
            chunks.append(Chunk(size, digest, piece.width, *place, method, secret))
            part.length = offset + len(stored)
        return part.sink

    def _finish(self, part: _Part) -> None:
        assert part.sink is not None
        part.sink.finish()
        self._open.remove(part.sink)
        self.parts[part.name] = part.length
        if part.sink.revision:
            self.revisions[part.name] = part.sink.revision


def _frozen(entry: Entry) -> Entry:
    records, piece = entry
    return records, piece._replace(data=piece.frozen(), is_private=True)


def _aligned(prepared: list[EncodedChunk]) -> list[Buffer]:
    buffers: list[Buffer] = []
    for each in prepared:
        if buffers and (padding := -len(buffers[-1]) % ALIGNMENT):
            buffers.append(_PADDING[:padding])
        buffers.append(each.stored)
    return buffers
