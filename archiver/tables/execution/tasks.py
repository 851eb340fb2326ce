"""What a worker does to one partition. A task only reads and creates files, so it is safe to retry.

Users' functions are called from Python loops, never by `map`, which would mistake a `StopIteration`
that they raise for the end of the rows.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress
from operator import length_hint
from typing import Any

from archiver.errors import ArgumentTypeError, shown
from archiver.tables.encoding import blocks, merging
from archiver.tables.encoding.blocks import BlockWriter, Run
from archiver.tables.encoding.keys import decode, encode
from archiver.tables.encoding.merging import Batch, Cursor
from archiver.tables.encoding.values import Batcher
from archiver.tables.execution import shuffle
from archiver.tables.execution.shuffle import Spiller, Spills, unzip

Func = Callable[..., Any]
DELETED: Any = object()
"""In a stream of changes, the value that marks a row as deleted."""


class Task:
    """One attempt at a task. It tracks the current key for error messages, at no cost per row."""

    def __init__(self, partition: int, target: str) -> None:
        self.partition, self.target = partition, target
        self._keys: list[Any] = []
        self._rest: Iterator[Any] = iter(())
        self._batcher = Batcher()

    def place(self) -> str:
        """Describe the current partition and key, for an error message."""
        taken = len(self._keys) - length_hint(self._rest)
        at_key = f" at the key {shown(self._keys[taken - 1])}" if taken else ""
        return f"in partition {self.partition}{at_key}"

    def track(self, keys: list[Any], column: list[Any]) -> Iterator[Any]:
        """Iterate over `column`, which has an item for each key. `place` reads the position."""
        self._keys, self._rest = keys, iter(column)
        return self._rest

    def set_key(self, *key: Any) -> None:
        """Set the key that an error will name. With no argument, it will name none."""
        self._keys, self._rest = list(key), iter(())

    def pairs(self, run: Run) -> Iterator[tuple[Any, Any]]:
        return chain.from_iterable(zip(self.track(k, k), v) for k, v in self._read(run))

    def _read(self, run: Run) -> Iterator[Batch]:
        yield from blocks.read(run)
        self.set_key()

    def batched(self, keys: list[Any], results: Iterator[Any]) -> Iterator[Batch]:
        """Batch lazily computed values together with their keys."""
        start = 0
        for values in self._batcher.batches(results):
            yield keys[start : start + len(values)], values
            start += len(values)

    def write(self, stream: Iterable[Batch]) -> Run:
        with BlockWriter(self.target) as writer:
            return writer.write(stream)

    def spill(self, batches: Iterable[Batch], partitions: int) -> Spills:
        with BlockWriter(self.target) as writer:
            spiller = Spiller(writer, partitions)
            for batch in batches:
                spiller.add(*batch)
            return spiller.finish()


# Rows stay in their partition


def map_values(task: Task, run: Run, func: Func) -> Run:
    return task.write(
        batch
        for keys, values in blocks.read(run)
        for batch in task.batched(keys, (func(value) for value in task.track(keys, values)))
    )


def _kept(batch: Batch, marks: list[Any]) -> Batch:
    return list(compress(batch[0], marks)), list(compress(batch[1], marks))


def filter_rows(task: Task, run: Run, func: Func) -> Run:
    def kept(keys: list[Any], values: list[Any]) -> Batch:
        pairs = zip(task.track(keys, keys), values)
        return _kept((keys, values), [1 if func(key, value) else 0 for key, value in pairs])

    return task.write(kept(*batch) for batch in blocks.read(run))


def sample(task: Task, run: Run, fraction: float, seed: int) -> Run:
    draw = random.Random(f"{seed:x}/{task.partition}").random
    return task.write(
        _kept(batch, [draw() < fraction for _ in batch[0]]) for batch in blocks.read(run)
    )


def apply_partition(task: Task, run: Run, func: Func) -> Run:
    return task.write([([decode(run[-1].last)], [func(task.pairs(run))])]) if run else []


def fold(task: Task, run: Run, func: Func) -> list[Any]:
    """Return the result in a list, which is empty for no rows."""
    values = chain.from_iterable(task.track(*batch) for batch in blocks.read(run))
    for result in values:
        for value in values:
            result = func(result, value)
        return [result]
    return []


def join(task: Task, left: Run, right: Run, func: Func) -> Run:
    def batches() -> Iterator[Batch]:
        for (keys, values), (others, theirs) in merging.aligned(map(blocks.read, (left, right))):
            if keys != others:
                by_key = dict(zip(others, theirs))
                keys, values = _kept((keys, values), list(map(by_key.__contains__, keys)))
                theirs = list(map(by_key.__getitem__, keys))
            both = zip(task.track(keys, values), theirs)
            yield from task.batched(keys, (func(a, b) for a, b in both))

    return task.write(batches()) if left and right else []


def _tracking_key(task: Task, func: Func) -> merging.Combine:
    def combine(key: Any, earlier: Any, later: Any) -> Any:
        try:
            return func(earlier, later)
        except BaseException:
            task.set_key(key)
            raise

    return combine


def union(task: Task, left: Run, right: Run, func: Func | None) -> Run:
    if func is None:
        return merge_last(task, [right, left])
    return shuffle.merge_runs(task.target, [left, right], _tracking_key(task, func))


def subtract(task: Task, left: Run, right: Run) -> Run:
    def batches() -> Iterator[Batch]:
        for batch, (others, _) in merging.aligned([blocks.read(left), blocks.read_keys(right)]):
            gone = set(others)
            yield _kept(batch, [key not in gone for key in batch[0]])

    return task.write(batches()) if left else []


def put_rows(task: Task, run: Run, changes: Run) -> Run:
    return patch(task.target, run, blocks.read(changes))


def patch(target: str, run: Run, changes: Iterable[Batch]) -> Run:
    """Return a run with some rows put or `DELETED`. Blocks with no change are reused."""
    cursor = Cursor(changes)

    def reaches(last: bytes | None) -> bool:
        return cursor.has_more() and (last is None or encode(cursor.keys[0]) <= last)

    def through(last: bytes | None) -> Iterator[Batch]:
        while reaches(last):
            yield cursor.take_through(cursor.keys[-1] if last is None else decode(last))

    result: Run = []
    with BlockWriter(target) as writer:
        for at in range(max(len(run), 1)):
            old, last = run[at : at + 1], run[at].last if at + 1 < len(run) else None
            if reaches(last):
                merged = merging.merge([blocks.read(old), through(last)])
                old = writer.write(_kept(b, [v is not DELETED for v in b[1]]) for b in merged)
            result += old
    return result


# Rows move: the first half of a shuffle


def repartition(task: Task, run: Run, partitions: int) -> Spills:
    return task.spill(blocks.read(run), partitions)


def map_rows(task: Task, run: Run, partitions: int, func: Func) -> Spills:
    """Map rows, and store each new value with its old key, for `merge_by_origin`."""

    def batches() -> Iterator[Batch]:
        for keys, values in blocks.read(run):
            results = (func(key, value) for key, value in zip(task.track(keys, keys), values))
            for origins, pairs in task.batched(keys, results):
                new_keys, new_values = unzip(pairs)
                yield new_keys, list(zip(origins, new_values))

    return task.spill(batches(), partitions)


def flat_map_rows(task: Task, run: Run, partitions: int, func: Func) -> Spills:
    def batches() -> Iterator[Batch]:
        results = ((k, pair) for k, v in task.pairs(run) for pair in _iterate(func(k, v)))
        for traced in Batcher().batches(results):
            new_keys, new_values = unzip([pair for _, pair in traced])
            yield new_keys, list(zip([origin for origin, _ in traced], new_values))

    return task.spill(batches(), partitions)


def _iterate(pairs: Any, remedy: str = "To drop a row, return an empty list.") -> Iterator[Any]:
    try:
        return iter(pairs)
    except TypeError:
        raise ArgumentTypeError(
            f"the function must return or yield (key, value) pairs, but returned {shown(pairs)}. "
            f"{remedy}"
        ) from None


def _batches_of(pairs: Any) -> Iterator[Batch]:
    remedy = "To compute one value from each partition, use apply_partitions."
    rows = _iterate(pairs.items() if isinstance(pairs, dict) else pairs, remedy)
    return map(unzip, Batcher().batches(rows))


def map_partition(task: Task, run: Run, partitions: int, func: Func, with_index: bool) -> Spills:
    pairs = func(task.partition, task.pairs(run)) if with_index else func(task.pairs(run))
    return task.spill(_batches_of(pairs), partitions)


def map_and_reduce(task: Task, run: Run, partitions: int, mapper: Func, reducer: Func) -> Spills:
    with BlockWriter(task.target) as writer:
        batches = _batches_of(mapper(task.pairs(run)))
        return shuffle.spill_reduced(writer, partitions, batches, reducer, task.set_key)


# The second half of a shuffle


def merge_last(task: Task, runs: list[Run]) -> Run:
    quick = shuffle.merge_as_grids(task.target, runs, by_origin=False)
    return quick or shuffle.merge_runs(task.target, runs)


def merge_reducing(task: Task, runs: list[Run], reducer: Func) -> Run:
    return shuffle.merge_runs(task.target, runs, _tracking_key(task, reducer))


def merge_by_origin(task: Task, runs: list[Run]) -> Run:
    """The value from the greatest old key wins, however the old table was partitioned."""
    return shuffle.merge_as_grids(task.target, runs, by_origin=True) or shuffle.merge_runs(
        task.target,
        runs,
        lambda key, earlier, later: earlier if merging.is_less(later[0], earlier[0]) else later,
        lambda batch: (batch[0], [value for _, value in batch[1]]),
    )
