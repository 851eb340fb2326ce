"""Run tasks on a Dask cluster. Only block descriptions pass through Dask, never the rows."""

from __future__ import annotations

import queue
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from archiver.errors import ArgumentTypeError, MissingLibraryError, TableError, printable
from archiver.tables.execution.attempts import Outcome, TaskSpec, attempt, result_of

_POLL_SECONDS = 1.0
_TIMEOUT_SECONDS = 120.0
"""How long a cluster may have no workers. An adaptive one needs a while to start some."""


class ClusterWorkers:
    """The caller still owns the client. If a worker dies, Dask gives its tasks to another."""

    def __init__(self, client: Any) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise MissingLibraryError(
                "client= needs Dask. Install the package object-archiver[dask]."
            ) from error
        if not isinstance(client, Client) or client.asynchronous:
            raise ArgumentTypeError(
                f"client must be a synchronous dask.distributed.Client, not this "
                f"{type(client).__name__}."
            )
        self._client = client
        self._killed = False

    @property
    def count(self) -> int:
        return sum(self._client.nthreads().values())

    def run(self, specs: Sequence[TaskSpec]) -> list[Any]:
        futures: list[Any] = []
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            name = f"archiver-{specs[0].function.__name__}"
            wrapped = [_Opaque(spec) for spec in specs]
            futures = self._call(self._client.map, _work, wrapped, key=name, pure=False)
            for future in futures:
                future.add_done_callback(ended.put)
            results = {}
            for _ in futures:
                future = self._next_ended(ended)
                results[future.key] = result_of(self._call(future.result))
            return [results[future.key] for future in futures]
        except BaseException:
            with suppress(Exception):
                self._client.cancel(futures)
            raise

    def _next_ended(self, ended: queue.SimpleQueue[Any]) -> Any:
        last_seen = time.monotonic()
        while not self._killed:
            with suppress(queue.Empty):
                return ended.get(timeout=_POLL_SECONDS)
            if self._call(self._client.nthreads):
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > _TIMEOUT_SECONDS:
                raise TableError(
                    f"the cluster has had no workers for {_TIMEOUT_SECONDS:g} s, so the operator "
                    "made no table. Start some, and try again."
                )
        raise TableError("the session was killed while this operator ran.")

    def _call(self, call: Any, *args: Any, **options: Any) -> Any:
        try:
            return call(*args, **options)
        except Exception as error:  # A task itself never raises.
            raise TableError(
                f"a worker died, or the cluster failed, so the operator made no table: "
                f"{printable(repr(error), 400)}. See the workers' logs, and check that each has "
                "the package object-archiver."
            ) from error

    def stop(self, *, waiting: bool) -> None:
        self._killed = not waiting


class _Opaque:
    """Hides a `TaskSpec` from Dask, which would search a tuple's items for futures and tasks."""

    def __init__(self, spec: TaskSpec) -> None:
        self.spec = spec


def _work(wrapped: _Opaque) -> Outcome:
    return attempt(wrapped.spec)
