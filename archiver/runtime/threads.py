"""A small thread pool for one batch of work.

`concurrent.futures` refuses work once the interpreter is exiting, but a dump from `atexit` must
still succeed. When this pool cannot start any thread, it runs the jobs on the calling thread.

Invariant: the calling thread never holds a lock that the workers need. So neither Ctrl-C nor a
signal handler can block them.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from itertools import chain, islice
from queue import SimpleQueue

from archiver.errors import UsageError
from archiver.runtime import reentry
from archiver.runtime.latch import Latch

Job = Callable[[], object]

_WAITING_JOBS = 2


def run_all(jobs: Iterable[Job], threads: int) -> None:
    """Run jobs, and raise the first failure. No job is still running on return.

    Jobs start in order, so a job may wait for an earlier job. `jobs` is consumed on the calling
    thread, only just ahead of the workers, which bounds the memory that waiting jobs hold.
    """
    process, rest = os.getpid(), iter(jobs)
    head = list(islice(rest, 2))
    is_serial = len(head) < 2 or threads < 2 or reentry.depth.get()
    jobs = chain(_drain(head), rest)
    if is_serial:
        for job in jobs:
            _check_process(process)
            job()
        return
    pool = _Pool(threads)
    try:
        for job in jobs:
            _check_process(process)
            pool.submit(job)
        pool.join()
    except BaseException as error:  # After Ctrl-C, a second one stops this wait.
        pool.failures.append(error)
        if os.getpid() == process:
            pool.join()
        if not isinstance(error, Exception):
            pool.failures.insert(0, error)
    if pool.failures:
        try:
            raise pool.failures[0]
        finally:
            pool.failures.clear()  # The error's traceback refers to the pool.


def _drain(jobs: list[Job]) -> Iterator[Job]:
    """Yield the jobs and remove them from the list, so that each is freed after it has run."""
    while jobs:
        yield jobs.pop(0)


def _check_process(process: int) -> None:
    if os.getpid() != process:
        raise UsageError(
            "this process was forked in the middle of a dump or a load, which only its parent "
            "can finish. End the child with os._exit, or use multiprocessing."
        )


class _Pool:
    def __init__(self, size: int) -> None:
        self.failures: list[BaseException] = []
        """Once there is one, no more jobs start."""
        self._size, self._process = size, os.getpid()
        self._threads: list[threading.Thread] = []
        self._waiting: SimpleQueue[Job | None] = SimpleQueue()
        self._room: SimpleQueue[None] = SimpleQueue()
        for _ in range(_WAITING_JOBS):
            self._room.put(None)
        self._taking = threading.Lock()
        self._busy: set[Latch] = set()
        self._idle = Latch()

    def submit(self, job: Job) -> None:
        if len(self._threads) < self._size:
            work = copy_context().run
            thread = threading.Thread(target=work, args=[self._work], name="archiver", daemon=True)
            try:
                thread.start()
                self._threads.append(thread)
            except RuntimeError:
                self._size = len(self._threads)
        if not self._threads:
            job()
            return
        self._room.get()
        if self.failures:
            raise self.failures[0]
        self._waiting.put(job)

    def join(self) -> None:
        self._waiting.put(None)
        if self._threads:
            self._idle.wait()  # An interrupted `Thread.join` may take a running thread for ended.
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while os.getpid() == self._process and self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._taking:  # If one job is dropped, so is every later job, which may wait for it.
            job = self._waiting.get()
            if job is None:
                self._waiting.put(None)
                for running in list(self._busy):
                    running.wait()
                self._idle.set()
                return False
            self._room.put(None)
            if self.failures:
                return True
            self._busy.add(done := Latch())
        try:
            job()
        except BaseException as error:
            self.failures.append(error)
        self._busy.remove(done)
        done.set()
        return True
