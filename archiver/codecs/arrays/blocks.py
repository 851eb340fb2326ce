"""The store of an array that is cut into a grid of blocks. Reading it needs only NumPy.

A block is stored as its items in row-major order. If raw bytes cannot hold a block, as with strings
or a masked array, the block is *nested*: it is stored as a zip archive of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, product
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np

from archiver.checks import require, require_version
from archiver.codecs.arrays.tiles import Tiled, Writer, ask, c_strides, end_to_end, raw_dtype
from archiver.container.format.records import Chunk, Store, View
from archiver.container.read.gather import Gather
from archiver.container.read.reader import Read
from archiver.container.read.store_source import StoreSource
from archiver.runtime.progress import Meter
from archiver.storage.base import Source

KIND = "blocks"
VERSION = 1

_WINDOW_BYTES = 96 << 20
_WINDOW_THREADS = 4


class GridMeta(TypedDict):
    """The metadata of a "blocks" store. `docs/format.md` defines its keys."""

    version: int
    grid: Sequence[Sequence[int]]
    counts: list[int]
    nested: list[int]


class Block(NamedTuple):
    position: tuple[int, ...]
    shape: tuple[int, ...]
    chunks: Sequence[Chunk]
    nested: bool

    @property
    def nbytes(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


class Grid(NamedTuple):
    sizes: tuple[tuple[int, ...], ...]
    """For each axis, the length of each block."""
    blocks: list[Block]
    """In row-major order."""

    def meta(self) -> GridMeta:
        return {
            "version": VERSION,
            "grid": self.sizes,
            "counts": [len(block.chunks) for block in self.blocks],
            "nested": [number for number, block in enumerate(self.blocks) if block.nested],
        }


def positions(sizes: Sequence[Sequence[Any]]) -> Iterator[tuple[int, ...]]:
    return product(*(range(len(axis)) for axis in sizes))


def grid_of(store: Store, view: View, dtype: np.dtype[Any], url: str) -> Grid:
    """Return a store's blocks, having checked that they tile the array and fill the chunks."""
    require(store.kind == KIND, f"the store is not of kind {KIND}")
    meta = cast(GridMeta, store.meta)
    require_version(meta["version"], VERSION, url, "an array's store of blocks")
    sizes, counts = tuple(map(tuple, meta["grid"])), meta["counts"]
    numbers = (number for each in (*sizes, counts) for number in each)
    require(all(type(n) is int and 0 <= n < 2**63 for n in numbers), "bad block sizes")
    require(all(sizes) and [*map(sum, sizes)] == view["shape"], "the blocks do not tile the array")
    require(math.prod(map(len, sizes)) == len(counts), "the grid has the wrong number of blocks")
    require(sum(counts) == len(store.chunks), "the blocks have the wrong number of chunks")
    nested, blocks, start = set(meta["nested"]), [], 0
    for number, (position, shape) in enumerate(zip(positions(sizes), product(*sizes))):
        block = Block(
            position, shape, store.chunks[start : start + counts[number]], number in nested
        )
        if not block.nested:
            require(not dtype.hasobject, "objects cannot be made of raw bytes")
            require(block.nbytes == math.prod(shape) * dtype.itemsize, "a block has the wrong size")
        blocks.append(block)
        start += counts[number]
    return Grid(sizes, blocks)


def bytes_of(array: Any) -> memoryview:
    """Return the memory of an array that is contiguous."""
    return array.reshape(-1).view(np.uint8).data if array.nbytes else memoryview(bytearray())


def block_source(block: Block, read: Callable[[list[Read]], None]) -> Source:
    starts = accumulate((chunk.size for chunk in block.chunks), initial=0)
    return StoreSource(zip(starts, block.chunks), block.nbytes, read)


def tiles_of(grid: Grid, source: Source, itemsize: int) -> Tiled:
    """Describe a grid that has no nested block. `source` has all the chunks of its store."""
    corners = product(*(list(accumulate(axis[:-1], initial=0)) for axis in grid.sizes))
    return end_to_end(list(zip(corners, product(*grid.sizes))), source, itemsize)


class RowMajorSource(Source):
    """The bytes of an array of several tiles in row-major order, for sequential reads.

    A range of rows may touch every tile, so this assembles a large window of the array at a time.
    """

    def __init__(self, array: Tiled, shape: Sequence[int]) -> None:
        self.array, self._shape = array, shape
        self._start, self._window = 0, np.empty(0, np.uint8)

    def size(self) -> int:
        return math.prod(self._shape) * self.array.itemsize

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if offset + sum(map(len, buffers)) > self.size():
            raise EOFError
        for buffer in buffers:
            while buffer:
                if not 0 <= offset - self._start < len(self._window):
                    self._move_to(offset // self.array.itemsize)
                found = self._window.data[offset - self._start :][: len(buffer)]
                buffer[: len(found)] = found
                buffer, offset = buffer[len(found) :], offset + len(found)
                del found

    def _move_to(self, item: int) -> None:
        self._window = np.empty(0, np.uint8)
        box, itemsize, gather = self._box_around(item), self.array.itemsize, Gather()
        window = np.empty([*map(len, box)], raw_dtype(itemsize))
        ask(gather, self.array, box, Writer(window.__setitem__, window), direct=True)
        gather.run(_WINDOW_THREADS, Meter())
        self._start = sum(a.start * step for a, step in zip(box, c_strides(self._shape, itemsize)))
        self._window = window.reshape(-1).view(np.uint8)

    def _box_around(self, item: int) -> list[range]:
        """Return a box from an item on that is contiguous in the array, and so in each tile."""
        box: list[range] = []
        for axis, count in enumerate(self._shape):
            row = math.prod(self._shape[axis + 1 :])
            index, item = divmod(item, row)
            if rows := _WINDOW_BYTES // (row * self.array.itemsize):
                limit = min(index + rows, count)
                edges = (tile.corner[axis] + tile.shape[axis] for tile in self.array.tiles)
                stop = max((edge for edge in edges if index < edge <= limit), default=limit)
                return [*box, range(index, stop), *map(range, self._shape[axis + 1 :])]
            box.append(range(index, index + 1))
        return box
