"""Read some columns and rows of a frame store, a few partitions at a time."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial

import pyarrow as pa

from archiver.codecs.frames.reading import Dictionaries, Fetch, FrameStore
from archiver.container.read.reader import Read

_AHEAD_BYTES = 32 << 20


def batches(
    frame: FrameStore,
    schema: pa.Schema,
    columns: Sequence[int],
    rows: range,
    read: Callable[[Iterable[Read]], None],
    known: Dictionaries,
    skipped: Container[int] = (),
) -> Iterator[pa.RecordBatch]:
    """Yield a batch for each partition that has some of the rows, which must step forwards.

    `known` keeps the dictionaries that were used last, so that a later call need not read them.
    The `skipped` partitions are not read.
    """
    kinds = dict(zip(columns, schema.types))
    marked = set(frame.meta.get("marked", ()))
    for group in _groups(frame, kinds, rows, skipped):
        fetch = Fetch(frame, known)
        cells: dict[tuple[int, int], pa.Array] = {}
        for partition in group:
            for column, kind in kinds.items():
                keep = partial(cells.__setitem__, (partition, column))
                fetch.array(partition, column, kind, keep, marked=column in marked)
        read(fetch.reads())
        known.clear()
        known.update(fetch.dictionaries)
        for partition in group:
            arrays = {column: cells.pop((partition, column)) for column in kinds}
            wanted = _within(rows, frame.rows_of(partition))
            if columns:
                taken = [_take(arrays[column], wanted) for column in columns]
                yield pa.RecordBatch.from_arrays(taken, schema=schema)
            else:
                yield rows_without_columns(len(wanted))


def _take(array: pa.Array, rows: range) -> pa.Array:
    try:
        return array[rows.start : rows.stop : rows.step]
    except pa.ArrowNotImplementedError:  # Arrow cannot step through views and runs.
        return pa.concat_arrays([array.slice(row, 1) for row in rows])


def rows_without_columns(count: int) -> pa.RecordBatch:
    nothing = pa.Array.from_buffers(pa.null(), count, [None])
    return pa.RecordBatch.from_arrays([nothing], [""]).select([])


def _within(rows: range, partition: slice) -> range:
    """Return the wanted rows of a partition, counted from its start."""
    inside = rows[bisect_left(rows, partition.start) : bisect_left(rows, partition.stop)]
    return range(inside.start - partition.start, inside.stop - partition.start, inside.step)


def _groups(
    frame: FrameStore, columns: Iterable[int], rows: range, skipped: Container[int]
) -> Iterator[list[int]]:
    """Group partitions, so that threads have work. Groups start small, for a reader that stops."""
    if not rows:
        return
    first, last = (bisect_right(frame.row_starts, row) - 1 for row in (rows[0], rows[-1]))
    group: list[int] = []
    size, most = 0, 1
    for partition in range(first, last + 1):
        if partition in skipped or not _within(rows, frame.rows_of(partition)):
            continue
        more = sum(sum(frame.cells[partition][column][2:]) for column in columns)
        if len(group) == most or (group and size + more > _AHEAD_BYTES):
            yield group
            group, size, most = [], 0, 2 * len(group)
        group.append(partition)
        size += more
    yield group
