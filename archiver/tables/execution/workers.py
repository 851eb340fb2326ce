"""Run tasks in processes of this machine, which start on first use."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import suppress
from typing import Any, Protocol

from archiver.errors import TableError
from archiver.tables.execution.attempts import Outcome, TaskSpec, attempt, result_of

_GRACE_SECONDS = 1.0
"""How long to wait for a failed operator's other tasks, to avoid killing and restarting workers."""
_TASKS_PER_WORKER = 2
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class Workers(Protocol):
    @property
    def count(self) -> int:
        """How many tasks run at once."""

    def run(self, specs: Sequence[TaskSpec]) -> list[Any]:
        """Return each task's result, or raise the first failure and give up on the rest."""

    def stop(self, *, waiting: bool) -> None:
        """Release the workers. Without `waiting`, a `run` in another thread fails."""


def run_here(specs: Sequence[TaskSpec]) -> list[Any]:
    return [result_of(attempt(spec)) for spec in specs]


class LocalWorkers:
    def __init__(self, count: int | None) -> None:
        import loky

        self.count: int = count or loky.cpu_count()
        self._pool: Any = None
        self._lock = threading.Lock()
        self._running: set[Future[Outcome]] = set()
        self._stopped = False

    def run(self, specs: Sequence[TaskSpec]) -> list[Any]:
        if multiprocessing.current_process().daemon:  # Such a process may not have children.
            return run_here(specs)
        futures: dict[Future[Outcome], int] = {}
        results: dict[int, Any] = {}
        pool = None
        try:
            # Submit only a few tasks at a time, and never cancel one: a cancelled future
            # would crash loky's manager when the workers are killed.
            for number, spec in enumerate(specs):
                if len(futures) >= _TASKS_PER_WORKER * self.count:
                    self._gather(futures, results)
                pool = self._submit(spec, number, futures, pool)
            while futures:
                self._gather(futures, results)
            return [results[number] for number in range(len(specs))]
        except _PoolBroke as broke:
            self._shut_down(pool)
            if self._stopped:
                raise TableError("the session was killed while this operator ran.") from None
            raise TableError(
                "a worker process died, so the operator made no table. It may have crashed, or "
                "run out of memory: use more partitions or fewer workers. The session will start "
                "new workers."
            ) from broke.__cause__
        except BaseException:
            self._abandon(pool or self._pool, futures)
            raise
        finally:
            self._running.difference_update(futures)

    def _submit(
        self, spec: TaskSpec, number: int, futures: dict[Future[Outcome], int], pool: Any
    ) -> Any:
        """Submit a task, and return the pool. All of `futures` must belong to that pool."""
        import loky

        with self._lock:
            if pool is not None and (self._stopped or (futures and pool is not self._pool)):
                raise _PoolBroke
            if self._stopped:
                raise TableError("the session has stopped. Start a new one.")
            for is_last_try in (pool is not None or self._pool is None, True):
                self._pool = self._pool or loky.ProcessPoolExecutor(
                    self.count, initializer=_init_worker, initargs=(os.getpid(),)
                )
                try:
                    future = self._pool.submit(_work, spec, list(sys.path), _working_folder())
                    break
                except BrokenExecutor as error:  # A worker may have died while it was idle.
                    self._pool = None
                    if is_last_try:
                        raise _PoolBroke from error
            futures[future] = number
            self._running.add(future)
            return self._pool

    def _gather(self, futures: dict[Future[Outcome], int], results: dict[int, Any]) -> None:
        """Wait for a task to end, and move those that have ended to the results."""
        for future in wait(futures, return_when=FIRST_COMPLETED).done:
            if error := future.exception():  # A task itself never raises.
                raise _PoolBroke from error
            results[futures[future]] = result_of(future.result())
            self._running.discard(future)
            del futures[future]

    def _abandon(self, pool: Any, futures: dict[Future[Outcome], int]) -> None:
        """Wait for a failed operator's tasks, or kill them, so that none writes afterwards."""
        if wait(futures, _GRACE_SECONDS).not_done:
            if self._running.issubset(futures):
                self._shut_down(pool)
            else:
                wait(futures)

    def _shut_down(self, pool: Any, *, kill: bool = True) -> None:
        with self._lock:
            if self._pool is pool:
                self._pool = None
        if pool:
            pool.shutdown(wait=True, kill_workers=kill)

    def stop(self, *, waiting: bool) -> None:
        with self._lock:
            self._stopped = True
        self._shut_down(self._pool, kill=not waiting)


class _PoolBroke(Exception):
    pass


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""


def _init_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller decides what Ctrl-C ends.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if os.name == "posix":
        threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)


def _work(spec: TaskSpec, module_path: list[str], folder: str) -> Outcome:
    """Run a task with the caller's `sys.path` and working folder."""
    sys.path[:] = module_path
    with suppress(OSError):
        os.chdir(folder)
    return attempt(spec)
