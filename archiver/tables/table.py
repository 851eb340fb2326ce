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


def checked_partitions(value: Any, name: str = "partition") -> int:
    if (count := whole_number(f"{name}=, the number of partitions,", value, 1)) > MAX_PARTITIONS:
        raise UsageError(
            f"{name}={shown(count)} is too many. A table has at most {MAX_PARTITIONS:,} partitions."
        )
    return count


def _function(func: Any, name: str = "func") -> Any:
    if not callable(func):
        raise ArgumentTypeError(f"{name} must be a function, not {shown(func)}.")
    return func


@public("archiver.tables")
class Table:
    """Rows of a key and a value, stored in partitions on disk. Get a table from a `Session`.

    A key is None, a number, a `str`, `bytes`, a `date`, a `datetime`, a `UUID`, or a tuple of
    these. A value is anything that cloudpickle can pickle.

    The operators, such as `map` and `join`, run immediately in the session's workers. Each returns
    a new, temporary table with the same number of partitions. If your function raises an exception,
    the operator raises that same exception.

    FATE's names also work: `mapValues`, `flatMap`, `applyPartitions`, `mapPartitions`,
    `mapPartitionsWithIndex`, `mapReducePartitions` and `subtractByKey`.

    Raises:
        TableError: From any method, if the session has stopped or a worker has died.
        MissingTableError: From any method but `destroy`, if the table has been destroyed.
        StorageError: From any method, if the disk or the server fails.
    """

    def __init__(self, catalog: Catalog, rows: Rows) -> None:
        self._catalog, self._engine, self._rows = catalog, catalog.engine, rows

    @property
    def name(self) -> str:
        """The table's name. An unnamed table has a random one."""
        return self._rows.name

    @property
    def namespace(self) -> str:
        """The namespace of the name. For an unnamed table, this is the session's id."""
        return self._rows.namespace

    @property
    def partitions(self) -> int:
        """The number of partitions."""
        return self._rows.partitions()

    def count(self) -> int:
        """Count the rows, as `len(table)` does.

        Returns:
            The number of rows.

        Raises:
            TableError: The table has been destroyed, or its session has stopped.
        """
        return self._rows.count()

    def destroy(self) -> None:
        """Remove the table and its files. A second call does nothing.

        Raises:
            TableError: The session has stopped.
        """
        self._engine.check_open()
        self._rows.destroy()

    # Rows

    def put(self, k: Any, v: Any) -> None:
        """Store one row. It replaces any row that has the same key.

        Args:
            k: The key.
            v: The value.

        Raises:
            ArgumentTypeError: The key is NaN, or of a type that cannot be a key.
            UnpicklableError: The value cannot be pickled.
            TableError: The table has been destroyed, or its session has stopped.
        """
        self._rows.put(k, v)

    def put_all(self, pairs: Iterable[Pair]) -> None:
        """Store many rows. If this raises an error, none of them is stored.

        Args:
            pairs: `(key, value)` pairs, or a mapping. If a key is repeated, its last value is kept.

        Raises:
            ArgumentTypeError: An item is not a pair, or a key is not valid.
            UnpicklableError: A value cannot be pickled.
            TableError: The table has been destroyed, or its session has stopped.
        """
        with self._engine.job():
            self._rows.put_all(self._engine.stage(pairs, self.partitions, has_keys=True))

    def get(self, k: Any, default: Any = None) -> Any:
        """Look up one row.

        Args:
            k: The key.
            default: What to return if no row has the key.

        Returns:
            A copy of the row's value, or `default`.

        Raises:
            ArgumentTypeError: The key is NaN, or of a type that cannot be a key.
            TableError: The table has been destroyed, or its session has stopped.
        """
        return self._rows.get(k, default)

    def delete(self, k: Any) -> Any:
        """Remove one row.

        Args:
            k: The key.

        Returns:
            The row's value, or None if no row had the key.

        Raises:
            ArgumentTypeError: The key is NaN, or of a type that cannot be a key.
            TableError: The table has been destroyed, or its session has stopped.
        """
        return self._rows.delete(k)

    def collect(self) -> Pairs:
        """Read all rows in key order, without holding them all in memory.

        Returns:
            An iterator of the `(key, value)` pairs as they were at this call. You may change the
            table while you iterate.

        Raises:
            TableError: The table has been destroyed, or its session has stopped.
        """
        return merging.pairs_in_order(self._rows.streams())

    def take(self, n: int) -> list[Pair]:
        """Read the first rows in key order.

        Args:
            n: The number of rows, at least 1.

        Returns:
            A list of up to `n` `(key, value)` pairs.

        Raises:
            UsageError: `n` is not a whole number of at least 1.
            TableError: The table has been destroyed, or its session has stopped.
        """
        count = whole_number("n", n, 1)
        return list(islice(self.collect(), min(count, 1 << 62)))

    def to_pandas(self) -> pandas.DataFrame:
        """Read all rows into a pandas DataFrame.

        Returns:
            A DataFrame whose index is the keys. If all values are dicts, their entries are the
            columns. Otherwise there is one column, named `value`.

        Raises:
            MissingLibraryError: pandas is not installed.
            TableError: The table has been destroyed, or its session has stopped.
        """
        return frames.to_pandas(self.collect())

    # Operators

    def _each(self, task: Any, *shared: Any, other: Any = ABSENT) -> Table:
        sources = [self._rows.snapshot()]
        if other is not ABSENT:
            if not isinstance(other, Table):
                raise ArgumentTypeError(f"other must be a Table, not {shown(other)}.")
            if self._engine.is_cluster and other._engine.root != self._engine.root:
                raise UsageError(
                    "the other table is not under this session's root, so the workers cannot read "
                    "it. Copy it with session.parallelize(other, include_key=True)."
                )
            sources.append(sources[0] if other._rows is self._rows else other._rows.snapshot())
        return self._temporary_table(self._engine.each(task, sources, *shared))

    def _shuffled(self, *stages: Any) -> Table:
        return self._temporary_table(self._engine.shuffle(self._rows.snapshot(), *stages))

    def _temporary_table(self, snapshot: Snapshot) -> Table:
        return Table(self._catalog, self._catalog.temporary(snapshot))

    def map(self, func: Callable[[Any, Any], Pair]) -> Table:
        """Replace each row by a new key and a new value.

        Args:
            func: `func(k, v)` returns a `(key, value)` pair. If several rows get the same new key,
                the row with the greatest old key wins.

        Returns:
            A new, temporary table.

        Raises:
            ArgumentTypeError: `func` is not callable, or does not give pairs with valid keys.
            UnpicklableError: `func`, or a value that it returns, cannot be pickled.
            TableError: A worker died, the table has been destroyed, or its session has stopped.
        """
        return self._shuffled((tasks.map_rows, _function(func)), (tasks.merge_by_origin,))

    def flat_map(self, func: Callable[[Any, Any], Iterable[Pair]]) -> Table:
        """Replace each row by any number of rows.

        Args:
            func: `func(k, v)` returns or yields `(key, value)` pairs. If a new key is repeated, the
                last pair from the row with the greatest old key wins.

        Returns:
            A new, temporary table.

        Raises:
            ArgumentTypeError: `func` is not callable, or does not give pairs with valid keys.
            UnpicklableError: `func`, or a value that it returns, cannot be pickled.
            TableError: A worker died, the table has been destroyed, or its session has stopped.
        """
        return self._shuffled((tasks.flat_map_rows, _function(func)), (tasks.merge_by_origin,))

    def map_values(self, func: Callable[[Any], Any]) -> Table:
        """Replace each value, and keep the keys.

        Args:
            func: `func(v)` returns the new value.

        Returns:
            A new, temporary table.

        Raises:
            ArgumentTypeError: `func` is not callable.
            UnpicklableError: `func`, or a value that it returns, cannot be pickled.
            TableError: A worker died, the table has been destroyed, or its session has stopped.
        """
        return self._each(tasks.map_values, _function(func))

    def filter(self, func: Callable[[Any, Any], Any]) -> Table:
        """Keep only some of the rows.

        Args:
            func: `func(k, v)` returns true for the rows to keep.

        Returns:
            A new, temporary table.

        Raises:
            ArgumentTypeError: `func` is not callable.
            UnpicklableError: `func`, or a value that it returns, cannot be pickled.
            TableError: A worker died, the table has been destroyed, or its session has stopped.
        """
        return self._each(tasks.filter_rows, _function(func))

    def map_partitions(
        self, func: Callable[[Pairs], Iterable[Pair]], preserves_partitioning: bool = False
    ) -> Table:
        """Replace the rows of each partition by any number of rows.

        Args:
            func: `func(pairs)` gets an iterator of a partition's pairs in key order, and returns or
                yields new pairs. If a key is repeated, the last pair from the last partition wins.
            preserves_partitioning: It has no effect, and exists for code that was written for FATE.
                Rows that stay in their partition are never moved.

        Returns:
            A new, temporary table.

        Raises:
            ArgumentTypeError: `func` is not callable, or does not give pairs with valid keys.
            UnpicklableError: `func`, or a value that it returns, cannot be pickled.
            TableError: A worker died, the table has been destroyed, or its session has stopped.
        """
        return self._shuffled((tasks.map_partition, _function(func), False))

    def map_partitions_with_index(
        self, func: Callable[[int, Pairs], Iterable[Pair]], preserves_partitioning: bool = False
    ) -> Table:
        """Like `map_partitions`, but the function also gets the partition's number.

        Args:
            func: `func(index, pairs)` returns or yields new pairs. The index counts from 0.
            preserves_partitioning: It has no effect, and exists for code that was written for FATE.
                Rows that stay in their partition are never moved.

        Returns:
            A new, temporary table.

        Raises:
            ArgumentTypeError: `func` is not callable, or does not give pairs with valid keys.
            UnpicklableError: `func`, or a value that it returns, cannot be pickled.
            TableError: A worker died, the table has been destroyed, or its session has stopped.
        """
        return self._shuffled((tasks.map_partition, _function(func), True))

    def apply_partitions(self, func: Callable[[Pairs], Any]) -> Table:
        """Compute one value from each partition.

        Args:
            func: `func(pairs)` gets an iterator of a partition's pairs in key order, and returns a
                value.

        Returns:
            A new, temporary table with one row for each partition that is not empty. The row's key
            is the partition's last key.

        Raises:
            ArgumentTypeError: `func` is not callable.
            UnpicklableError: `func`, or a value that it returns, cannot be pickled.
            TableError: A worker died, the table has been destroyed, or its session has stopped.
        """
        return self._each(tasks.apply_partition, _function(func))

    def glom(self) -> Table:
        """Gather the rows of each partition into a list.

        Returns:
            A new, temporary table with one row for each partition that is not empty. The row's key
            is the partition's last key, and its value is the list of the partition's pairs.

        Raises:
            TableError: A worker died, the table has been destroyed, or its session has stopped.
        """
        return self.apply_partitions(list)

    def map_reduce_partitions(
        self, mapper: Callable[[Pairs], Iterable[Pair]], reducer: Callable[[Any, Any], Any]
    ) -> Table:
        """Map each partition to new pairs, and then combine the values that have the same key.

        Args:
            mapper: `mapper(pairs)` gets an iterator of a partition's pairs in key order, and
                returns or yields new pairs.
            reducer: `reducer(a, b)` combines two values of one key. It should be associative and
                commutative.

        Returns:
            A new, temporary table with one row for each new key.

        Raises:
            ArgumentTypeError: A function is not callable, or `mapper` does not give pairs with
                valid keys.
            UnpicklableError: A function, or a value that it returns, cannot be pickled.
            TableError: A worker died, the table has been destroyed, or its session has stopped.
        """
        spill = tasks.map_and_reduce, _function(mapper, "mapper"), _function(reducer, "reducer")
        return self._shuffled(spill, (tasks.merge_reducing, reducer))

    def reduce(self, func: Callable[[Any, Any], Any]) -> Any:
        """Combine all values into one: first within each partition, and then across partitions.

        Args:
            func: `func(a, b)` combines two values. It should be associative and commutative. It
                also gets the values that are None.

        Returns:
            The combined value, or None if the table is empty.

        Raises:
            ArgumentTypeError: `func` is not callable.
            UnpicklableError: `func` cannot be pickled.
            TableError: A worker died, the table has been destroyed, or its session has stopped.
        """
        folded = self._engine.fold(self._rows.snapshot(), _function(func))
        return functools.reduce(func, folded) if folded else None

    def join(self, other: Table, func: Callable[[Any, Any], Any]) -> Table:
        """Combine the rows whose keys are in both tables.

        Args:
            other: Another table, with any number of partitions. It may be this table.
            func: `func(ours, theirs)` gets the two values of a key, and returns the new value.

        Returns:
            A new, temporary table.

        Raises:
            ArgumentTypeError: `other` is not a `Table`, or `func` is not callable.
            UsageError: The session runs on a cluster, and `other` is under a different root.
            UnpicklableError: `func`, or a value that it returns, cannot be pickled.
            TableError: A worker died, a table has been destroyed, or its session has stopped.
        """
        return self._each(tasks.join, _function(func), other=other)

    def union(self, other: Table, func: Callable[[Any, Any], Any] | None = None) -> Table:
        """Combine the rows whose keys are in either table.

        Args:
            other: Another table, with any number of partitions. It may be this table.
            func: `func(ours, theirs)` returns the value for a key that is in both tables. By
                default, this table's value is kept.

        Returns:
            A new, temporary table.

        Raises:
            ArgumentTypeError: `other` is not a `Table`, or `func` is not callable.
            UsageError: The session runs on a cluster, and `other` is under a different root.
            UnpicklableError: `func`, or a value that it returns, cannot be pickled.
            TableError: A worker died, a table has been destroyed, or its session has stopped.
        """
        return self._each(tasks.union, None if func is None else _function(func), other=other)

    def subtract_by_key(self, other: Table) -> Table:
        """Keep the rows whose keys are not in another table.

        Args:
            other: Another table, with any number of partitions. It may be this table.

        Returns:
            A new, temporary table.

        Raises:
            ArgumentTypeError: `other` is not a `Table`.
            UsageError: The session runs on a cluster, and `other` is under a different root.
            TableError: A worker died, a table has been destroyed, or its session has stopped.
        """
        return self._each(tasks.subtract, other=other)

    def sample(self, fraction: float, seed: int | None = None) -> Table:
        """Keep a random sample of the rows.

        Args:
            fraction: The probability that a row is kept, from 0 to 1.
            seed: The same seed keeps the same rows. By default, each call draws a new sample.

        Returns:
            A new, temporary table.

        Raises:
            UsageError: `fraction` is not a number from 0 to 1, or `seed` is not an int.
            TableError: A worker died, the table has been destroyed, or its session has stopped.
        """
        if not isinstance(fraction, numbers.Real) or not 0 <= float(fraction) <= 1:
            raise UsageError(f"fraction must be a number from 0 to 1, not {shown(fraction)}.")
        if not isinstance(seed, numbers.Integral | None):
            raise ArgumentTypeError(f"seed must be an int or None, not {shown(seed)}.")
        number = secrets.randbits(64) if seed is None else operator.index(seed)
        return self._each(tasks.sample, float(fraction), number)

    def save_as(
        self, name: str, namespace: str, partition: int | None = None, need_cleanup: bool = False
    ) -> Table:
        """Copy the table under a name, so that it outlives the session.

        The copy atomically replaces any table of that name.

        Args:
            name: The copy's name.
            namespace: The namespace of the name.
            partition: The copy's number of partitions. By default, the same as this table's.
            need_cleanup: Make the copy temporary. It is then destroyed when nothing refers to it,
                or when the session stops.

        Returns:
            The copy.

        Raises:
            UsageError: A name is empty or too long, or `partition` is not from 1 to 65,536.
            TableError: A worker died, the table has been destroyed, or its session has stopped.
        """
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
        """Return the number of rows.

        Raises:
            TableError: The table has been destroyed, or its session has stopped.
        """
        return self.count()

    def __contains__(self, key: Any) -> bool:
        """Test whether a row has the key.

        Args:
            key: The key.

        Returns:
            True if the table has such a row.

        Raises:
            ArgumentTypeError: The key is NaN, or of a type that cannot be a key.
            TableError: The table has been destroyed, or its session has stopped.
        """
        return self._rows.get(key, ABSENT) is not ABSENT

    def __iter__(self) -> Pairs:
        """Iterate over the `(key, value)` pairs in key order, as `collect` does.

        Raises:
            TableError: The table has been destroyed, or its session has stopped.
        """
        return self.collect()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Table cannot be pickled, so it cannot be a row's value or be used in an operator's "
            "function. Use archiver.dump to save a table, and join to combine two"
        )

    def __repr__(self) -> str:
        try:
            state = f"{self.count():,} rows in {self.partitions} partitions"
        except ArchiveError:
            state = "its session has stopped" if self._engine.stopped else "destroyed or damaged"
        return f"<Table {self.name!r} in {self.namespace!r}: {state}>"
