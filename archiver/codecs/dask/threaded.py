"""Dask's threaded scheduler, made to work at exit and in a signal handler."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any

import dask.config
import dask.local
import dask.threaded
from dask.system import CPU_COUNT

from archiver.runtime import reentry
from archiver.runtime.exiting import is_exiting


def get(graph: Any, keys: list[Any]) -> Any:
    if reentry.depth.get() or is_exiting():
        return dask.local.get_sync(graph, keys)
    if dask.config.get("pool", None):
        return dask.threaded.get(graph, keys)
    pool = _Pool(dask.config.get("num_workers", None) or CPU_COUNT)
    try:
        return dask.threaded.get(graph, keys, pool=pool)
    finally:
        pool.shutdown(wait=False)


class _Pool(ThreadPoolExecutor):
    """Runs tasks on the calling thread if the interpreter begins to exit during the graph."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        unclaimed = [copy_context()]

        def run() -> None:
            try:
                context = unclaimed.pop()
            except IndexError:  # A pool that cannot start a thread raises, yet keeps the task.
                return
            try:
                future.set_result(context.run(function, *args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        with suppress(RuntimeError):
            super().submit(run)
            return future
        run()
        return future
