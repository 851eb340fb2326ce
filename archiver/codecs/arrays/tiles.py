"""Work out which stored bytes hold some of an array's items, whatever the array's layout."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from archiver.container.read.gather import Gather, piece_at
from archiver.storage.base import Source

Picks = Any
"""The rising indices that are wanted of one axis: a range, or on one axis at most an array."""
Index = tuple[Any, ...]


class Tile(NamedTuple):
    """A box of an array, and where its items lie. Strides and the offset are in bytes."""

    corner: Sequence[int]
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


class Tiled(NamedTuple):
    """Where all the items of an array lie. Most arrays are one tile, and sharded ones several."""

    source: Source
    tiles: Sequence[Tile]
    itemsize: int


class Writer(NamedTuple):
    """Puts stored items in the memory of an array."""

    put: Callable[[Index, Any], object]
    """Takes a place in that array, and a NumPy array of `raw_dtype`."""
    raw: Any = None
    """That memory as an array of `raw_dtype`, if the items go there unchanged."""


class _Axis(NamedTuple):
    picks: Picks
    """Counted from the tile's corner."""
    stride: int
    at: int
    """The place of the first pick in the result."""

    @property
    def step(self) -> int:
        """The distance in bytes between neighbours. For an array of picks, the least possible."""
        step = self.picks.step if type(self.picks) is range else 1
        return self.stride * step if len(self.picks) > 1 else 0

    def narrowed(self, start: int, count: int) -> _Axis:
        return _Axis(self.picks[start : start + count], self.stride, self.at + start)


def raw_dtype(itemsize: int) -> str:
    """Return a dtype that holds the bytes of an item, and gives them no meaning."""
    return f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}"


def c_strides(shape: Sequence[int], itemsize: int) -> list[int]:
    strides = [itemsize]
    for count in shape[:0:-1]:
        strides.append(strides[-1] * max(count, 1))
    return strides[::-1] if shape else []


def end_to_end(
    boxes: Sequence[tuple[Sequence[int], Sequence[int]]], source: Source, itemsize: int
) -> Tiled:
    """Describe boxes, as corners and shapes, that follow each other, each in row-major order."""
    tiles, offset = [], 0
    for corner, shape in boxes:
        tiles.append(Tile(corner, shape, c_strides(shape, itemsize), offset))
        offset += math.prod(shape) * itemsize
    return Tiled(source, tiles, itemsize)


def ask(
    gather: Gather, array: Tiled, wanted: Sequence[Picks], writer: Writer, direct: bool
) -> None:
    """Have `gather` hand the wanted items to a writer, whose array has just that many.

    With `direct`, bytes may be read into the writer's memory before they are verified.
    """
    direct = direct and writer.raw is not None
    for tile in array.tiles if array.itemsize else ():
        axes = []
        for picks, start, count, stride in zip(wanted, *tile[:3], strict=True):
            first = bisect_left(picks, start)
            if not len(inside := picks[first : bisect_left(picks, start + count)]):
                break
            if type(inside) is range:
                inside = range(inside.start - start, inside.stop - start, inside.step)
            axes.append(_Axis(inside if type(inside) is range else inside - start, stride, first))
        else:
            for part, low, high in _parts(array, tile, axes, _order(axes, array.itemsize)):
                index = (*(slice(each.at, each.at + len(each.picks)) for each in part), ...)
                put = partial(_put, writer, index, part, array.itemsize)
                into = _same_bytes(writer.raw[index], part) if direct else None
                gather.add(array.source, low, high, put, into)


def _reach(axis: _Axis) -> int:
    return int(axis.picks[-1] - axis.picks[0]) * abs(axis.stride)


def _bounds(tile: Tile, axes: list[_Axis], itemsize: int) -> tuple[int, int]:
    low = tile.offset + sum(int(a.picks[-1 if a.stride < 0 else 0]) * a.stride for a in axes)
    return low, low + sum(map(_reach, axes)) + itemsize


def _order(axes: list[_Axis], itemsize: int) -> list[int]:
    """Return the axes along which to cut, outermost first.

    Rows that overlap, as those of a sliding window do, are not cut. Any number of them could cross
    the end of one chunk, so the work would not be in proportion to the stored bytes.
    """
    order = sorted((n for n, a in enumerate(axes) if a.step), key=lambda n: abs(axes[n].step))
    reach = itemsize
    for number in order:
        if abs(axes[number].step) < reach:
            return []
        reach += _reach(axes[number])
    return order[::-1]


def _parts(
    array: Tiled, tile: Tile, axes: list[_Axis], order: list[int]
) -> Iterator[tuple[list[_Axis], int, int]]:
    """Cut a box into boxes that each lie in one chunk, where that can be done. Add their bounds."""
    low, high = _bounds(tile, axes, array.itemsize)
    if not order or high <= piece_at(array.source, low)[1]:
        yield axes, low, high
        return
    number, done = order[0], 0
    before, axis, after = axes[:number], axes[number], axes[number + 1 :]
    while done < len(axis.picks):
        low, high = _bounds(tile, [*before, axis.narrowed(done, 1), *after], array.itemsize)
        start, stop, _ = piece_at(array.source, low)
        room = 0 if high > stop else stop - high if axis.stride > 0 else low - start
        count = bisect_right(axis.picks, int(axis.picks[done]) + room // abs(axis.stride)) - done
        yield from _parts(array, tile, [*before, axis.narrowed(done, count), *after], order[1:])
        done += count


def _same_bytes(target: Any, axes: list[_Axis]) -> memoryview | None:
    """Return the target's memory, if its bytes are in the same order as the stored ones."""
    for axis, stride in zip(axes, target.strides):
        if len(axis.picks) > 1 and (type(axis.picks) is not range or axis.step != stride):
            return None
    return target.reshape(-1).view(np.uint8).data if target.flags.c_contiguous else None


def _put(writer: Writer, index: Index, axes: list[_Axis], itemsize: int, data: memoryview) -> None:
    shape, rows = [len(axis.picks) for axis in axes], None
    for number, (picks, _, _) in enumerate(axes):
        if type(picks) is not range:
            shape[number] = int(picks[-1] - picks[0]) + 1
            rows = (*[slice(None)] * number, picks - picks[0])
    first = sum(_reach(axis) for axis in axes if axis.stride < 0)
    items = np.ndarray(shape, raw_dtype(itemsize), data, first, [axis.step for axis in axes])
    writer.put(index, items if rows is None else items[rows])
