"""Read the arrays of a foreign file on a server with many requests in flight."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from archiver.container.format.records import CHUNK_BYTES
from archiver.pickling.formats.raw_data import RawData
from archiver.runtime.threads import run_all
from archiver.storage.base import Job, Storage

_REQUEST_BYTES = 2 << 20
"""Small enough that `read_split` does not split it again."""


class _Batch(threading.local):
    jobs: list[Job] | None = None


class Filler:
    """Only for a format that has no checksums, and runs no code that could look at an array."""

    def __init__(self, storage: Storage | None) -> None:
        self._storage = storage if storage and storage.remote else None
        self._batch = _Batch()

    def fill(self, data: RawData, buffer: memoryview, *, now: bool = False) -> None:
        """Read the data into the buffer. Inside `batch`, it waits for the end unless `now`."""
        if self._storage is None:
            data.fill(buffer)
            return
        step = _REQUEST_BYTES if self._storage.requests_per_thread > 1 else CHUNK_BYTES
        starts = range(0, data.size(), step)
        jobs: list[Job] = [partial(data.read_into, at, [buffer[at : at + step]]) for at in starts]
        if now or self._batch.jobs is None:
            self._run(jobs)
        else:
            self._batch.jobs += jobs

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Collect this thread's reads, and run them together at the end of the block."""
        jobs: list[Job] = []
        outer, self._batch.jobs = self._batch.jobs, jobs
        try:
            yield
        finally:
            self._batch.jobs = outer
        self._run(jobs)

    def _run(self, jobs: list[Job]) -> None:
        if storage := self._storage:
            run_all(jobs, storage.threads * storage.requests_per_thread)
