"""Turn store plans into parts: hash, compress and write their chunks on threads.

Each job prepares its chunks alone, then waits for its turn to append them. So hashing and
compression overlap with I/O, and a file is still written from front to back.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, count
from typing import NamedTuple

from archiver.container.files.base import ContainerWriter
from archiver.container.format import compression, digests
from archiver.container.format.records import (
    ALIGNMENT,
    CHUNK_BYTES,
    MAX_CHUNK_BYTES,
    Chunk,
    Packed,
    Piece,
    Store,
    StorePlan,
)
from archiver.container.write.part_plans import Entry, PartPlan, PartPlanner, batches
from archiver.container.write.reuse import Base
from archiver.runtime.progress import Meter
from archiver.runtime.threads import run_all
from archiver.storage.base import Buffer, Job, Sink

_PARTS_AT_ONCE = 4
_JOB_BYTES = CHUNK_BYTES // 2
"""Small pieces are grouped up to this, so that a job is worth the trip to a thread."""
_COMPRESSING_UPLOADS = 4
"""For the memory budget: each holds a chunk in three forms, and a request's body."""
_PADDING = bytes(ALIGNMENT)

_Batch = list[Entry]
"""The pieces for one job."""


class _Part:
    def __init__(self, name: str, size: int | None, estimate: int) -> None:
        self.name, self.expected_size, self.estimate = name, size, estimate
        self.sink: Sink | None = None
        self.length = 0


class _Step(NamedTuple):
    """How far a job has come. The next job of the same file waits on these."""

    appended: threading.Event
    ended: threading.Event


class PartWriter:
    def __init__(
        self,
        target: ContainerWriter,
        algorithm: str,
        level: int | None,
        meter: Meter,
        prefix: str = "",
    ) -> None:
        self.parts: dict[str, int] = {}
        """The size of each finished part."""
        self.revisions: dict[str, str] = {}
        self.base: Base | None = None
        self._target, self._level, self._meter = target, level, meter
        self._digest = digests.ALGORITHMS[algorithm]
        self._names = (f"{prefix}{number}.bin" for number in count())
        self._is_remote = target.location is not None and target.location.storage.remote
        self._drafter = PartPlanner(divides=target.concurrent and not self._is_remote)
        self._open: set[Sink] = set()
        self._failed = False
        self._zip_step: _Step | None = None

    def write(self, plans: Iterable[StorePlan], *, last: bool) -> list[Store]:
        """Write stores. On return, nothing refers to their buffers.

        Unless these are the `last`, a few small stores wait, as copies, for more to share their
        part, and their records are completed by a later call.
        """
        planned: list[tuple[StorePlan, list[Chunk]]] = [(plan, []) for plan in plans]
        size = sum(plan.size or 0 for plan, _ in planned)
        self._meter.expect(size)
        self._target.preallocate(size)
        waiting, copied = self._drafter.waiting, len(self._drafter.waiting)
        drafts = map(self._named, self._drafter.drafts(planned, last))
        if self.base:
            self._write_changed(drafts, self.base)
        else:
            self._write(drafts)
        self._drafter.join_shares()
        first = copied if waiting is self._drafter.waiting else 0
        self._drafter.waiting[first:] = map(self._copied, self._drafter.waiting[first:])
        self._target.release()
        return [Store(plan.kind, plan.meta, chunks) for plan, chunks in planned]

    def abort(self) -> None:
        while self._open:
            with suppress(OSError):
                self._open.pop().abort()

    def _named(self, draft: PartPlan) -> PartPlan:
        draft.name = f"{self._target.write_id}/{draft.name or next(self._names)}"
        return draft

    def _copied(self, entry: Entry) -> Entry:
        packed = self._prepare(entry[1])
        return entry[0], entry[1]._replace(data=packed._replace(stored=bytes(packed.stored)))

    def _write_changed(self, drafts: Iterable[PartPlan], base: Base) -> None:
        def reuse(draft: PartPlan) -> None:
            if draft.size is not None and (reused := base.reuse(draft, draft.name)):
                self.parts[draft.name], self.revisions[draft.name] = reused
                self._meter.advance(draft.size)

        def groups() -> Iterator[list[PartPlan]]:
            cheap = []
            for draft in drafts:
                if draft.keeps_pieces:
                    cheap.append(draft)
                else:  # Looking at it leaves a made chunk in memory, so these go one at a time.
                    yield [draft]
            yield cheap

        for group in groups():
            run_all((partial(reuse, draft) for draft in group), self._target.threads)
            self._write(draft for draft in group if draft.name not in self.parts)

    def _write(self, drafts: Iterable[PartPlan]) -> None:
        def jobs() -> Iterator[Job]:
            # Writes to one file take turns, so neighbouring jobs should be for different files.
            active: deque[Iterator[Job]] = deque()
            for draft in chain(drafts, [None]):
                overlaps = draft and (draft.exact or draft.is_share) and self._target.concurrent
                if draft:
                    active.append(self._part_jobs(draft))
                while len(active) >= (_PARTS_AT_ONCE if overlaps else 1):
                    if job := next(queue := active.popleft(), None):
                        active.append(queue)
                        yield job

        threads = self._target.threads
        if self._level is not None and self._is_remote:
            threads = min(threads, _COMPRESSING_UPLOADS)
        run_all(jobs(), threads)

    def _part_jobs(self, draft: PartPlan) -> Iterator[Job]:
        size = draft.size if draft.exact and self._level is None else None
        part = _Part(draft.name, size, draft.size or 0)
        rest = batches(draft.entries, _JOB_BYTES)
        batch, before = next(rest, None), None
        while batch:
            if draft.size is None:
                self._meter.expect(sum(piece.size for _, piece in batch))
            following = next(rest, None)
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
            buffers = self._target.prepare(_aligned(prepared))
            if before:
                before.appended.wait()
            if self._failed:
                return
            job = self._append(part, batch, prepared, buffers)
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

    def _append(
        self, part: _Part, batch: _Batch, prepared: list[Packed], buffers: Sequence[Buffer]
    ) -> Job | None:
        if part.sink is None:
            part.sink = self._target.create(part.name, part.expected_size)
            part.sink.preallocate(part.estimate)
            self._open.add(part.sink)
        if padding := -part.length % ALIGNMENT:
            part.sink.write(_PADDING[:padding])
        for (chunks, piece), (size, digest, stored, method) in zip(batch, prepared):
            offset = part.length + -part.length % ALIGNMENT
            chunks.append(Chunk(size, digest, piece.width, part.name, offset, len(stored), method))
            part.length = offset + len(stored)
        return part.sink.append(buffers)

    def _finish(self, part: _Part) -> None:
        assert part.sink is not None
        part.sink.finish()
        self._open.remove(part.sink)
        self.parts[part.name] = part.length
        if part.sink.revision:
            self.revisions[part.name] = part.sink.revision


def _aligned(prepared: list[Packed]) -> list[Buffer]:
    buffers: list[Buffer] = []
    for each in prepared:
        if buffers and (padding := -len(buffers[-1]) % ALIGNMENT):
            buffers.append(_PADDING[:padding])
        buffers.append(each.stored)
    return buffers
