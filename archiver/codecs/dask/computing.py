"""Run the graph of a dump on a cluster, and report a graph that fails."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from archiver.errors import ArchiveError, UnpicklableError, printable

Results = Generator[tuple[int, Any], None, None]
"""The index of each key of a graph, with its result."""


@contextmanager
def failures(url: str, labels: list[str], plural: str) -> Iterator[None]:
    """Turn a task's exception into an `UnpicklableError` that names what was being computed."""
    try:
        yield
    except (ArchiveError, MemoryError):
        raise
    except Exception as error:
        what = labels[0] if len(labels) == 1 else f"one of {len(labels)} {plural}"
        raise UnpicklableError(
            f"{url}: cannot save {what}, because computing it failed: "
            f"{printable(repr(error), 400)}. Fix the computation, and dump it again."
        ) from error


def client_of(get: Any) -> Any:
    """Return the `distributed.Client` that a scheduler's `get` belongs to, or None."""
    client = getattr(get, "__self__", None)
    return client if hasattr(client, "gather") else None


def run_on_cluster(client: Any, graph: Any, keys: list[Any]) -> Results:
    """Yield results one at a time as they finish, and release each on the cluster."""
    from distributed import as_completed, rejoin, secede

    pending = dict(enumerate(client.get(graph, keys, sync=False)))
    numbers = {future.key: number for number, future in pending.items()}
    with ExitStack() as stack:
        # If this dump runs as a task, it must leave the worker's thread pool, or the tasks of its
        # blocks might never get a thread.
        with suppress(ValueError, KeyError, AttributeError):  # Not a task, or already seceded.
            secede()
            stack.callback(rejoin)
        try:
            for future in as_completed(list(pending.values()), loop=client.loop):
                yield numbers[future.key], future.result()
                pending.pop(numbers[future.key]).release()
        finally:
            if pending:
                client.cancel(list(pending.values()))
