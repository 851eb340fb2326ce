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
from archiver.tables.execution.attempts import Order, Outcome, attempt, result_of

_GRACE_SECONDS = 1.0
"""How long the other tasks of a failed operator may go on, which spares new processes."""
_ORDERS_PER_WORKER = 2
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class Workers(Protocol):
    @property
    def count(self) -> int:
        """How many tasks run at once."""

    def run(self, orders: Sequence[Order]) -> list[Any]:
        """Return each task's result, or raise the first failure and give up on the rest."""

    def stop(self, *, waiting: bool) -> None:
        """Let go of the workers. Without `waiting`, a `run` in another thread fails."""


def run_here(orders: Sequence[Order]) -> list[Any]:
    return [result_of(attempt(order)) for order in orders]


class LocalWorkers:
    def __init__(self, count: int | None) -> None:
        import loky

        self.count: int = count or loky.cpu_count()
        self._pool: Any = None
        self._lock = threading.Lock()
        self._running: set[Future[Outcome]] = set()
        self._stopped = False

    def run(self, orders: Sequence[Order]) -> list[Any]:
        if multiprocessing.current_process().daemon:  # Such a process may not have children.
            return run_here(orders)
        futures: dict[Future[Outcome], int] = {}
        results: dict[int, Any] = {}
        pool = None
        try:
            # Few are handed over at a time, and none is cancelled: that would crash loky's manager
            # when the workers are killed.
            for number, order in enumerate(orders):
                if len(futures) >= _ORDERS_PER_WORKER * self.count:
                    self._gather(futures, results)
                pool = self._submit(order, number, futures, pool)
            while futures:
                self._gather(futures, results)
            return [results[number] for number in range(len(orders))]
        except _PoolBroke as broke:
            self._end(pool)
            if self._stopped:
                raise TableError("the session was killed while this operator ran.") from None
            raise TableError(
                "a worker process died, so the operator made no table. It may have crashed, or "
                "run out of memory: use more partitions or fewer workers. The session goes on "
                "with new workers."
            ) from broke.__cause__
        except BaseException:
            self._abandon(pool or self._pool, futures)
            raise
        finally:
            self._running.difference_update(futures)

    def _submit(
        self, order: Order, number: int, futures: dict[Future[Outcome], int], pool: Any
    ) -> Any:
        """Return the pool, which all of the futures are in."""
        import loky

        with self._lock:
            if pool is not None and (self._stopped or (futures and pool is not self._pool)):
                raise _PoolBroke
            if self._stopped:
                raise TableError("the session has stopped. Start a new one.")
            for is_last_try in (pool is not None or self._pool is None, True):
                self._pool = self._pool or loky.ProcessPoolExecutor(
                    self.count, initializer=_prepare, initargs=(os.getpid(),)
                )
                try:
                    future = self._pool.submit(_work, order, list(sys.path), _working_folder())
                    break
                except BrokenExecutor as error:  # A worker may have died with nothing to do.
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
        """No task may write after this returns."""
        if wait(futures, _GRACE_SECONDS).not_done:
            if self._running.issubset(futures):
                self._end(pool)
            else:
                wait(futures)

    def _end(self, pool: Any, *, kill: bool = True) -> None:
        with self._lock:
            if self._pool is pool:
                self._pool = None
        if pool:
            pool.shutdown(wait=True, kill_workers=kill)

    def stop(self, *, waiting: bool) -> None:
        with self._lock:
            self._stopped = True
        self._end(self._pool, kill=not waiting)


class _PoolBroke(Exception):
    pass


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""


def _prepare(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller decides what Ctrl-C ends.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if os.name == "posix":
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)


def _work(order: Order, module_path: list[str], folder: str) -> Outcome:
    """A function finds the modules and files that it would in the caller."""
    sys.path[:] = module_path
    with suppress(OSError):
        os.chdir(folder)
    return attempt(order)
