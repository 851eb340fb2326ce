"""The interface between a Table and its backend, and the lookup of one row in a snapshot."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from operator import attrgetter
from typing import Any

from archiver.errors import MissingTableError, TableError, shown
from archiver.tables.encoding import blocks, shipping, values
from archiver.tables.encoding.blocks import Block
from archiver.tables.encoding.keys import canonical, encode, partition_of
from archiver.tables.encoding.merging import Batch
from archiver.tables.execution.engine import Engine
from archiver.tables.filesystem.scratch import Snapshot

MAX_PARTITIONS = 1 << 16
ABSENT: Any = object()
_CACHED_BLOCKS = 16


class Rows(ABC):
    """A table's backend. Each change is atomic, and every method is thread-safe."""

    def __init__(self, engine: Engine, name: str, namespace: str) -> None:
        self.engine, self.name, self.namespace = engine, name, namespace

    @abstractmethod
    def partitions(self) -> int: ...

    @abstractmethod
    def get(self, key: Any, default: Any) -> Any: ...

    @abstractmethod
    def put(self, key: Any, value: Any) -> None: ...

    @abstractmethod
    def put_all(self, new: Snapshot) -> None: ...

    @abstractmethod
    def delete(self, key: Any) -> Any:
        """Return the old value, or None."""

    @abstractmethod
    def snapshot(self) -> Snapshot: ...

    @abstractmethod
    def destroy(self) -> None:
        """Remove the table, if it is there."""

    def count(self) -> int:
        return self.snapshot().count

    def streams(self) -> list[Iterator[Batch]]:
        """Return each partition's rows as they are now, whatever happens to the table later."""
        snapshot = self.snapshot()
        return [_read_holding(run, snapshot) for run in snapshot.runs if run]

    def close(self) -> None:  # noqa: B027
        """Release resources. Called when the session stops."""

    def missing(self) -> TableError:
        return missing_error(self.engine, self.name, self.namespace)


def missing_error(engine: Engine, name: str, namespace: str) -> TableError:
    return MissingTableError(
        f"{blocks.location(f'{engine.root}/tables').url}: there is no table {shown(name)} in the "
        f"namespace {shown(namespace)}. It was never created, or has been destroyed."
    )


def _read_holding(run: blocks.Run, snapshot: Snapshot) -> Iterator[Batch]:
    """Read a run. The unused `snapshot` argument keeps the run's files from being deleted."""
    yield from blocks.read(run)


class RowFinder:
    """Looks keys up in snapshots, with a cache of the most recently used blocks."""

    def __init__(self) -> None:
        self._rows_of = lru_cache(_CACHED_BLOCKS)(_rows_of)

    def get(self, snapshot: Snapshot, key: Any, default: Any) -> Any:
        key = canonical(key)
        encoded = encode(key)
        run = snapshot.runs[partition_of(encoded, len(snapshot.runs))]
        at = bisect_left(run, encoded, key=attrgetter("last"))
        if at == len(run) or encoded < run[at].first:
            return default
        value = self._rows_of(run[at]).get(key, ABSENT)
        if value is ABSENT:
            return default
        return value if type(value) in values.ATOMS else shipping.loads(values.dumps(key, value))


def _rows_of(block: Block) -> dict[Any, Any]:
    return dict(zip(*next(blocks.read([block]))))
