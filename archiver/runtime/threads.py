"""A small thread pool for one batch of work.

`concurrent.futures` refuses work once the interpreter is exiting, but a dump from `atexit` must
still succeed. When this pool cannot start any thread, it runs the jobs on the calling thread.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from itertools import chain, islice

from archiver.storage.base import Job


def run_all(jobs: Iterable[Job], threads: int) -> None:
    """Run jobs, and raise the first failure. No job is still running on return.

    Jobs start in order, so a job may wait for an earlier job. `jobs` is consumed on the calling
    thread, only just ahead of the workers, which bounds the memory that waiting jobs hold.
    """
    rest = iter(jobs)
    head = list(islice(rest, 2))
    if len(head) < 2 or threads < 2:
        for job in chain(_drain(head), rest):
            job()
        return
    pool = _Pool(threads)
    try:
        for job in chain(_drain(head), rest):
            pool.submit(job)
    except BaseException as error:
        pool.fail(error)
    pool.join()


def _drain(jobs: list[Job]) -> Iterable[Job]:
    """Yield the jobs and remove them from the list, so that each is freed after it has run."""
    while jobs:
        yield jobs.pop(0)


class _Pool:
    def __init__(self, size: int) -> None:
        self._size = size
        self._threads: list[threading.Thread] = []
        self._waiting: deque[Job] = deque()
        self._changed = threading.Condition()
        self._running = 0
        self._closed = False
        self._failure: BaseException | None = None

    def submit(self, job: Job) -> None:
        if len(self._threads) < self._size:
            thread = threading.Thread(target=self._work, name="archiver", daemon=True)
            try:
                thread.start()
                self._threads.append(thread)
            except RuntimeError:
                self._size = len(self._threads)
        if not self._threads:
            job()
            return
        with self._changed:
            self._changed.wait_for(lambda: len(self._waiting) < 2)
            if self._failure:
                raise self._failure
            self._waiting.append(job)
            self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        with self._changed:
            if self._failure is None or isinstance(error, KeyboardInterrupt):
                self._failure = error
            self._waiting.clear()
            self._changed.notify_all()

    def join(self) -> None:
        try:
            self._wait_until_idle()
        # Ctrl-C: drop the queued jobs, and wait for the rest. A second Ctrl-C stops the wait.
        except BaseException as error:
            self.fail(error)
            self._wait_until_idle()
        for thread in self._threads:
            thread.join()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _wait_until_idle(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._waiting and not self._running)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            if not self._waiting:
                return False
            job = self._waiting.popleft()
            self._running += 1
            self._changed.notify_all()
        try:
            job()
        except BaseException as error:
            self.fail(error)
        with self._changed:
            self._running -= 1
            self._changed.notify_all()
        return True
