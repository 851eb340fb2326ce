"""Cut a table into partitions of rows, and group their cells into the tiles that become parts.

A band is a run of partitions, and a tile is some adjacent columns of a band. `base=` reuses only
whole parts, so all cuts fall on multiples of powers of two. They then stay where they were when
rows are appended, and nearly always when a column grows or shrinks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from archiver.container.format.records import CHUNK_BYTES

PARTITION_ROWS = 1 << 18
PARTITION_BYTES = 32 << 20
TILE_BYTES = 12 << 20
"""Only a tile of one column may be larger."""
_MIN_CELL_BYTES = 32 << 10
"""A very wide frame's partitions may exceed `PARTITION_BYTES`, to keep its manifest small."""
_BAND_PARTITIONS = 4


class Column(NamedTuple):
    take: Callable[[int, int], Any]
    """Returns rows as an Arrow array, chunked or not, or as NumPy values of a fixed width."""
    weigh: int | Callable[[int, int], int]
    """The bytes of one row, or a function that estimates the bytes of a range of rows."""
    breaks: Sequence[int] = ()
    """Rows at which a partition must begin."""


class Rows(NamedTuple):
    """Columns that are in memory together: a whole frame, or one batch of a stream."""

    length: int
    columns: Sequence[Column]
    whole: bool = False
    """Whether they must be one partition."""


class Partition(NamedTuple):
    columns: Sequence[Column]
    start: int
    stop: int
    sizes: list[int]
    """The estimated size of each cell."""


Band = list[Partition]


def partition_bytes(columns: int, wanted: int | None = None) -> int:
    return max(wanted or PARTITION_BYTES, columns * _MIN_CELL_BYTES)


def round_down(count: float) -> int:
    """Return the largest power of two that is at most `count`, and at least 1."""
    return 1 << max(1, int(count)).bit_length() - 1


def size_of(partitions: Iterable[Partition]) -> int:
    return sum([sum(partition.sizes) for partition in partitions])


def partitions_of(rows: Rows) -> list[Partition]:
    if rows.whole or not rows.length or not rows.columns:
        return [_partition(rows, 0, rows.length)] if rows.length or rows.whole else []
    found, limit = [], partition_bytes(len(rows.columns))
    start, count = 0, PARTITION_ROWS
    for end in sorted({rows.length}.union(*[column.breaks for column in rows.columns])):
        first = start
        while start < end:
            tried = min(count, end - start)
            partition = _partition(rows, start, start + tried)
            fullness = max(sum(partition.sizes) / limit, max(partition.sizes) / CHUNK_BYTES)
            if fullness > 1 and tried > 1:
                count = round_down(tried / fullness)
                continue
            found.append(partition)
            start += tried
            if fullness <= 0.5 and (start == end or (start - first) % (2 * count) == 0):
                count = min(PARTITION_ROWS, 2 * count)
    return found


def _partition(rows: Rows, start: int, stop: int) -> Partition:
    sizes = [
        (stop - start) * weigh if isinstance(weigh, int) else weigh(start, stop)
        for _, weigh, _ in rows.columns
    ]
    return Partition(rows.columns, start, stop, sizes)


def bands_of(partitions: list[Partition]) -> Iterator[Band]:
    """Group the partitions of one `Rows`, about four at a time."""
    band: Band = []
    size = 0
    for partition in partitions:
        band.append(partition)
        size += sum(partition.sizes)
        fitting = (partition.stop - band[0].start) * partition_bytes(len(partition.sizes))
        step = _BAND_PARTITIONS * min(PARTITION_ROWS, round_down(fitting / max(1, size)))
        if partition.start // step < partition.stop // step:
            yield band
            band, size = [], 0
    if band:
        yield band


def tiles_of(band: Band) -> Iterable[range]:
    """Return the columns of each tile, from left to right."""
    if size_of(band) <= TILE_BYTES:
        return [range(len(band[0].sizes))]
    sizes = [sum(cells) for cells in zip(*(partition.sizes for partition in band))]

    def halved(start: int, stop: int) -> Iterator[range]:
        if stop - start <= 1 or sum(sizes[start:stop]) <= TILE_BYTES:
            yield range(start, stop)
        else:
            middle = start + round_down(stop - start - 1)
            yield from halved(start, middle)
            yield from halved(middle, stop)

    return halved(0, len(sizes))
