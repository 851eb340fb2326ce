"""The store of an array that is cut into a grid of blocks. Reading it needs only NumPy.

A block is stored as its items in row-major order. If raw bytes cannot hold a block, as with strings
or a masked array, the block is *nested*: it is stored as a zip archive of its own.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, product
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np

from archiver.checks import require, require_version
from archiver.container.format.records import Chunk, Store, View
from archiver.container.read.reader import Read
from archiver.container.read.store_source import StoreSource
from archiver.storage.base import Source

KIND = "blocks"
VERSION = 1

_WINDOW_BYTES = 96 << 20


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
    require(math.prod(map(len, sizes)) == len(counts), "the grid has another number of blocks")
    require(sum(counts) == len(store.chunks), "the blocks have another number of chunks")
    nested, blocks, start = set(meta["nested"]), [], 0
    for number, (position, shape) in enumerate(zip(positions(sizes), product(*sizes))):
        block = Block(
            position, shape, store.chunks[start : start + counts[number]], number in nested
        )
        if not block.nested:
            require(not dtype.hasobject, "objects cannot be made of raw bytes")
            require(block.nbytes == math.prod(shape) * dtype.itemsize, "a block has another size")
        blocks.append(block)
        start += counts[number]
    return Grid(sizes, blocks)


def bytes_of(array: Any) -> memoryview:
    """Return the memory of an array that is contiguous."""
    return array.reshape(-1).view(np.uint8).data if array.nbytes else memoryview(bytearray())


def block_source(block: Block, read: Callable[[list[Read]], None]) -> Source:
    starts = accumulate((chunk.size for chunk in block.chunks), initial=0)
    return StoreSource(zip(starts, block.chunks), block.nbytes, read)


class RowMajorSource(Source):
    """The whole array's bytes in row-major order, for sequential reads. No block may be nested.

    A range of rows may touch every block, so this assembles a large window of the array at a time.
    """

    def __init__(self, grid: Grid, itemsize: int, read: Callable[[list[Read]], None]) -> None:
        self._blocks = {block.position: block for block in grid.blocks}
        self._itemsize, self._read = itemsize, read
        self._edges = [list(accumulate(axis, initial=0)) for axis in grid.sizes]
        self._shape = [edges[-1] for edges in self._edges]
        self._start, self._window = 0, memoryview(b"")

    def size(self) -> int:
        return math.prod(self._shape) * self._itemsize

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if offset + sum(map(len, buffers)) > self.size():
            raise EOFError
        for buffer in buffers:
            while buffer:
                if not 0 <= offset - self._start < len(self._window):
                    self._move_to(offset // self._itemsize)
                found = self._window[offset - self._start :][: len(buffer)]
                buffer[: len(found)] = found
                buffer, offset = buffer[len(found) :], offset + len(found)
                del found

    def _move_to(self, item: int) -> None:
        self._window = memoryview(b"")
        box = self._box_around(item)
        window = np.empty([*(high - low for low, high in box), self._itemsize], np.uint8)
        spans = [
            range(bisect_right(edges, low) - 1, bisect_left(edges, high))
            for edges, (low, high) in zip(self._edges, box)
        ]
        for position in product(*spans):
            self._fill(window, box, self._blocks[position])
        self._start = _item_at([low for low, _ in box], self._shape) * self._itemsize
        self._window = bytes_of(window)

    def _box_around(self, item: int) -> list[tuple[int, int]]:
        """Return a box around an item that is contiguous in the array, and so in each block."""
        box: list[tuple[int, int]] = []
        for axis, edges in enumerate(self._edges):
            row = math.prod(self._shape[axis + 1 :])
            index, item = divmod(item, row)
            rows = _WINDOW_BYTES // (row * self._itemsize)
            if rows:
                limit = min(index + rows, edges[-1])
                edge = edges[bisect_right(edges, limit) - 1]
                rest = [(0, size) for size in self._shape[axis + 1 :]]
                return [*box, (index, edge if edge > index else limit), *rest]
            box.append((index, index + 1))
        return box

    def _fill(self, window: Any, box: list[tuple[int, int]], block: Block) -> None:
        corner = [edges[index] for edges, index in zip(self._edges, block.position)]
        lows = [max(low, start) for (low, _), start in zip(box, corner)]
        highs = [
            min(high, start + size) for (_, high), start, size in zip(box, corner, block.shape)
        ]
        target = window[tuple(slice(a - low, b - low) for a, b, (low, _) in zip(lows, highs, box))]
        if target.size:
            part = target if target.flags.c_contiguous else np.empty_like(target)
            skip = _item_at([low - start for low, start in zip(lows, corner)], block.shape)
            block_source(block, self._read).read_into(skip * self._itemsize, [bytes_of(part)])
            if part is not target:
                target[...] = part


def _item_at(index: Sequence[int], shape: Sequence[int]) -> int:
    return sum(count * math.prod(shape[axis + 1 :]) for axis, count in enumerate(index))
