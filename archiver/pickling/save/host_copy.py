"""Copy the arrays of a state to host memory, so that training can go on while they are written."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from archiver.container.format.chunk_codec import EncodedChunk
from archiver.container.format.records import ALIGNMENT, CHUNK_BYTES
from archiver.container.write.plans import Piece, StorePlan
from archiver.container.write.unordered import Plan
from archiver.runtime.threads import run_all
from archiver.storage.base import Job, Storage


class HostCopy:
    """One buffer that every capture reuses. Page faults on new memory cost more than the copy."""

    def __init__(self) -> None:
        self._memory: Any = None

    def __reduce__(self) -> tuple[type[HostCopy], tuple[()]]:
        """A copy starts with no buffer. The bytes in this one belong to an earlier save."""
        return HostCopy, ()

    def release(self) -> None:
        self._memory = None

    def capture(self, plans: list[Plan]) -> list[Plan]:
        """Return plans that read from this buffer. They are valid until the next capture."""
        memory = self._take(sum(plan.size + ALIGNMENT for plan in plans if plan.size))
        staged: list[list[Piece]] = [[] for _ in plans]
        run_all(_jobs(memory, plans, staged), Storage.threads)
        self._memory = memory  # Only now: after an interrupt, threads may still be copying into it.
        # A plan's size decides its part, so it stays as it was: `base=` then finds the same parts.
        return [
            plan._replace(pieces=pieces) if isinstance(plan, StorePlan) else plan
            for plan, pieces in zip(plans, staged)
        ]

    def _take(self, size: int) -> Any:
        import numpy as np

        memory, self._memory = self._memory, None
        if memory is not None and size <= len(memory) <= 2 * size + CHUNK_BYTES:
            return memory
        del memory
        # The headroom lets a state grow a little. Untouched pages take no memory.
        pages = mmap.mmap(-1, size + size // 8 + CHUNK_BYTES // 2, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(pages, np.uint8)


def _jobs(memory: Any, plans: list[Plan], staged: list[list[Piece]]) -> Iterator[Job]:
    batch, offset, batch_start = [], 0, 0
    for plan, pieces in zip(plans, staged):
        offset += -offset % ALIGNMENT
        for piece in plan.pieces if isinstance(plan, StorePlan) else ():
            batch.append((pieces, len(pieces), memory[offset : offset + piece.size]))
            pieces.append(piece)
            offset += piece.size
            if offset - batch_start >= CHUNK_BYTES:
                yield partial(_copy, batch)
                batch, batch_start = [], offset
    yield partial(_copy, batch)


def _copy(batch: list[tuple[list[Piece], int, Any]]) -> None:
    import numpy as np

    for pieces, index, room in batch:
        piece = pieces[index]
        data = piece.produce()
        assert not isinstance(data, EncodedChunk)
        target = room[: len(data)] if len(data) <= len(room) else np.empty(len(data), np.uint8)
        target[:] = np.frombuffer(data, np.uint8)  # NumPy copies without the interpreter's lock.
        pieces[index] = piece._replace(data=target.data, is_private=True)
