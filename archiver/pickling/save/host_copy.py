"""Copy the bulk of a state aside, so that training may change it while it is being written."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from archiver.container.format.records import ALIGNMENT, CHUNK_BYTES, Packed, Piece, StorePlan
from archiver.runtime.threads import run_all
from archiver.storage.base import Job, Storage


class HostCopy:
    """One buffer, used again for each capture: fresh pages would cost more than the copy."""

    def __init__(self) -> None:
        self._memory: Any = None

    def release(self) -> None:
        self._memory = None

    def capture(self, plans: list[StorePlan]) -> list[StorePlan]:
        """Return plans that own their bytes, until the next capture."""
        self._reserve(sum(plan.size + ALIGNMENT for plan in plans if plan.size))
        staged: list[list[Piece]] = [[] for _ in plans]
        run_all(self._jobs(plans, staged), Storage.threads)
        # A plan's size decides its part, so it stays as it was: `base=` then finds the same parts.
        return [plan._replace(pieces=pieces) for plan, pieces in zip(plans, staged)]

    def _reserve(self, size: int) -> None:
        import numpy as np

        if self._memory is not None and size <= len(self._memory) <= 2 * size + CHUNK_BYTES:
            return
        self._memory = None
        # The headroom spares a state that grows a little; untouched pages take no memory.
        pages = mmap.mmap(-1, size + size // 8 + CHUNK_BYTES // 2, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        self._memory = np.frombuffer(pages, np.uint8)

    def _jobs(self, plans: list[StorePlan], staged: list[list[Piece]]) -> Iterator[Job]:
        batch, offset, batch_start = [], 0, 0
        for plan, pieces in zip(plans, staged):
            offset += -offset % ALIGNMENT
            for piece in plan.pieces:
                batch.append((pieces, len(pieces), self._memory[offset : offset + piece.size]))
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
        data = piece.data() if callable(piece.data) else piece.data
        assert not isinstance(data, Packed)
        target = room[: len(data)] if len(data) <= len(room) else np.empty(len(data), np.uint8)
        target[:] = np.frombuffer(data, np.uint8)  # NumPy copies without the interpreter's lock.
        pieces[index] = piece._replace(data=target.data)
