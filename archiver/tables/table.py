"""`Table`: rows of a key and a value, in partitions, and the operators on them."""

from __future__ import annotations

import functools
import numbers
import operator
import secrets
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from archiver.arguments import whole_number
from archiver.errors import ArchiveError, ArgumentTypeError, UsageError, shown
from archiver.names import public
from archiver.tables.backends.named import table_folder
from archiver.tables.backends.rows import ABSENT, MAX_PARTITIONS, Rows
from archiver.tables.catalog import Catalog
from archiver.tables.encoding import frames, merging
from archiver.tables.execution import tasks
from archiver.tables.filesystem.scratch import Snapshot

if TYPE_CHECKING:
    import pandas

Pair = tuple[Any, Any]
Pairs = Iterator[Pair]


def checked_partitions(value: Any) -> int:
    if (count := whole_number("the number of partitions", value, 1)) > MAX_PARTITIONS:
        raise UsageError(f"a table has {MAX_PARTITIONS} partitions at most, not {shown(count)}.")
    return count


def _function(func: Any) -> Any:
    if not callable(func):
        raise ArgumentTypeError(f"expected a function, not {shown(func)}.")
    return func


@public("archiver.tables")
class Table:
    """Rows of a key and a value, in partitions. Get a table from a `Session`.

    Each operator runs immediately, and returns a new, temporary table.
    """

    def __init__(self, catalog: Catalog, rows: Rows) -> None:
        self._catalog, self._engine, self._rows = catalog, catalog.engine, rows

    @property
    def name(self) -> str:
        return self._rows.name

    @property
    def namespace(self) -> str:
        return self._rows.namespace

    @property
    def partitions(self) -> int:
        return self._rows.partitions()

    def count(self) -> int:
        return self._rows.count()

    def destroy(self) -> None:
        """Remove the table and its files. Doing so again does nothing."""
        self._engine.check_open()
        self._rows.destroy()

    # Rows

    def put(self, k: Any, v: Any) -> None:
        self._rows.put(k, v)

    def put_all(self, pairs: Iterable[Pair]) -> None:
        """Store every pair, or raise and store none."""
        with self._engine.job():
            self._rows.put_all(self._engine.stage(pairs, self.partitions, has_keys=True))

    def get(self, k: Any, default: Any = None) -> Any:
        return self._rows.get(k, default)

    def delete(self, k: Any) -> Any:
        """Remove a row, and return its value, or None if there was none."""
        return self._rows.delete(k)

    def collect(self) -> Pairs:
        """Stream the pairs in key order, as they are now. The table may change meanwhile."""
        return merging.pairs_in_order(self._rows.streams())

    def take(self, n: int) -> list[Pair]:
        """Return the first `n` pairs in key order."""
        count = whole_number("n", n, 1)
        return list(islice(self.collect(), min(count, 1 << 62)))

    def to_pandas(self) -> pandas.DataFrame:
        """Return a DataFrame indexed by key.

        If all values are dicts, their entries are the columns. Otherwise the one column is "value".
        """
        return frames.to_pandas(self.collect())

    # Operators

    def _each(self, task: Any, *shared: Any, other: Any = ABSENT) -> Table:
        sources = [self._rows.snapshot()]
        if other is not ABSENT:
            if not isinstance(other, Table):
                raise ArgumentTypeError(f"expected another Table, not {shown(other)}.")
            if self._engine.is_cluster and other._engine.root != self._engine.root:
                raise UsageError(
                    "the other table is not under this session's root, where the workers look. "
                    "Bring it over with session.parallelize(other, include_key=True)."
                )
            sources.append(sources[0] if other._rows is self._rows else other._rows.snapshot())
        return self._temporary_table(self._engine.each(task, sources, *shared))

    def _shuffled(self, *stages: Any) -> Table:
        return self._temporary_table(self._engine.shuffle(self._rows.snapshot(), *stages))

    def _temporary_table(self, snapshot: Snapshot) -> Table:
        return Table(self._catalog, self._catalog.temporary(snapshot))

    def map(self, func: Callable[[Any, Any], Pair]) -> Table:
        """Replace each row by the (key, value) pair that `func(k, v)` returns.

        If several rows get the same new key, the row with the greatest old key wins.
        """
        return self._shuffled((tasks.map_rows, _function(func)), (tasks.merge_by_origin,))

    def flat_map(self, func: Callable[[Any, Any], Iterable[Pair]]) -> Table:
        """Replace each row by the pairs that `func(k, v)` returns or yields.

        If a new key is repeated, the winner is chosen as in `map`.
        """
        return self._shuffled((tasks.flat_map_rows, _function(func)), (tasks.merge_by_origin,))

    def map_values(self, func: Callable[[Any], Any]) -> Table:
        """Replace each value by `func(v)`."""
        return self._each(tasks.map_values, _function(func))

    def filter(self, func: Callable[[Any, Any], Any]) -> Table:
        """Keep the rows for which `func(k, v)` is true."""
        return self._each(tasks.filter_rows, _function(func))

    def map_partitions(
        self, func: Callable[[Pairs], Iterable[Pair]], preserves_partitioning: bool = False
    ) -> Table:
        """Replace each partition by the (key, value) pairs that `func(pairs)` yields.

        If a key is yielded more than once, the last pair from the last partition wins.
        `preserves_partitioning` has no effect: rows that stay in their partition are never moved.
        """
        return self._shuffled((tasks.map_partition, _function(func), False))

    def map_partitions_with_index(
        self, func: Callable[[int, Pairs], Iterable[Pair]], preserves_partitioning: bool = False
    ) -> Table:
        """Like `map_partitions`, with `func(index, pairs)`."""
        return self._shuffled((tasks.map_partition, _function(func), True))

    def apply_partitions(self, func: Callable[[Pairs], Any]) -> Table:
        """Return a row for each non-empty partition: its last key, and `func(pairs)`."""
        return self._each(tasks.apply_partition, _function(func))

    def glom(self) -> Table:
        """Return a row for each non-empty partition: its last key, and the list of its pairs."""
        return self.apply_partitions(list)

    def map_reduce_partitions(
        self, mapper: Callable[[Pairs], Iterable[Pair]], reducer: Callable[[Any, Any], Any]
    ) -> Table:
        """Map each partition to the pairs that `mapper(pairs)` yields, then reduce by key.

        `reducer(a, b)` combines two values that have the same new key.
        """
        spill = tasks.map_and_reduce, _function(mapper), _function(reducer)
        return self._shuffled(spill, (tasks.merge_reducing, reducer))

    def reduce(self, func: Callable[[Any, Any], Any]) -> Any:
        """Fold all values with `func(a, b)`, partition by partition. None for an empty table."""
        folded = self._engine.fold(self._rows.snapshot(), _function(func))
        return functools.reduce(func, folded) if folded else None

    def join(self, other: Table, func: Callable[[Any, Any], Any]) -> Table:
        """Return `func(ours, theirs)` for each key that both tables have."""
        return self._each(tasks.join, _function(func), other=other)

    def union(self, other: Table, func: Callable[[Any, Any], Any] | None = None) -> Table:
        """Return the rows of both. A shared key gets `func(ours, theirs)`, by default ours."""
        return self._each(tasks.union, None if func is None else _function(func), other=other)

    def subtract_by_key(self, other: Table) -> Table:
        """Return the rows whose keys the other table lacks."""
        return self._each(tasks.subtract, other=other)

    def sample(self, fraction: float, seed: int | None = None) -> Table:
        """Keep each row with probability `fraction`. The same seed keeps the same rows."""
        if not isinstance(fraction, numbers.Real) or not 0 <= float(fraction) <= 1:
            raise UsageError(f"fraction must be a number from 0 to 1, not {shown(fraction)}.")
        if not isinstance(seed, numbers.Integral | None):
            raise ArgumentTypeError(f"seed must be an int or None, not {shown(seed)}.")
        number = secrets.randbits(64) if seed is None else operator.index(seed)
        return self._each(tasks.sample, float(fraction), number)

    def save_as(
        self, name: str, namespace: str, partition: int | None = None, need_cleanup: bool = False
    ) -> Table:
        """Return a named copy. It atomically replaces any table of that name."""
        table_folder(self._engine.root, name, namespace)  # Refuses a bad name before the work.
        count = self.partitions if partition is None else checked_partitions(partition)
        with self._engine.job():
            snapshot = self._engine.repartition(self._rows.snapshot(), count)
            rows = self._catalog.write(name, namespace, snapshot, need_cleanup, replace=True)
        assert rows is not None
        return Table(self._catalog, rows)

    # FATE's names
    mapValues = map_values
    flatMap = flat_map
    applyPartitions = apply_partitions
    mapPartitions = map_partitions
    mapPartitionsWithIndex = map_partitions_with_index
    mapReducePartitions = map_reduce_partitions
    subtractByKey = subtract_by_key

    def __len__(self) -> int:
        return self.count()

    def __contains__(self, key: Any) -> bool:
        return self._rows.get(key, ABSENT) is not ABSENT

    def __iter__(self) -> Pairs:
        return self.collect()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Table cannot be pickled, be a value, or be used in a worker. Save it with "
            "archiver.dump, and combine two with join"
        )

    def __repr__(self) -> str:
        try:
            state = f"{self.count():,} rows in {self.partitions} partitions"
        except ArchiveError:
            state = "its session has stopped" if self._engine.stopped else "destroyed or damaged"
        return f"<Table {self.name!r} in {self.namespace!r}: {state}>"
