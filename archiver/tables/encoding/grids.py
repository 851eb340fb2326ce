"""A fast path for the shuffle, which holds rows in NumPy arrays (a "grid").

It applies when keys are short text or ints, and values are in columns. Sorting Python objects is
slower, because it spends most of its time waiting for memory. Both paths write the same blocks.
Other rows raise `NotGridable`, and the caller falls back to objects.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from archiver.tables.encoding import blocks, columns
from archiver.tables.encoding.blocks import Block, BlockWriter, Run
from archiver.tables.encoding.values import BATCH_BYTES, BATCH_ROWS

_WIDEST_TEXT = 128
_NUMBER_KEY_BYTES = 10
_MERGED_BYTES = 2 << 20
"""How many bytes `merge` reads before it sorts them."""


class NotGridable(Exception):
    """The rows cannot be held in a grid."""


class Grid(NamedTuple):
    keys: Any
    """The encoded keys. Text, here and in `cells`, is padded with at least one zero byte."""
    cells: list[Any]
    """An array for each column of numbers or text."""
    layout: tuple[bytes, ...]
    """The keys' tag byte, then the type codes that `columns.parts` yields for the values."""

    @property
    def row_bytes(self) -> int:
        return sum(array.itemsize for array in (self.keys, *self.cells))

    def take(self, rows: Any) -> Grid:
        return Grid(self.keys[rows], [array[rows] for array in self.cells], self.layout)


def grid_of(keys: bytes | None, values: bytes | None, rows: int) -> Grid:
    """Make a grid from the output of `keys.encode_bulk` and of `columns.encode`."""
    if keys is None or values is None:
        raise NotGridable
    layout, cells = [keys[:1]], []
    for code, data in columns.parts(values, rows):
        layout.append(code)
        if code == columns.TEXT:
            cells.append(_padded(data + b"\0"))
        elif code in columns.NUMBERS:
            cells.append(np.frombuffer(data, columns.NUMBERS[code]))
    array = _padded(keys) if keys[:1] == b"0" else np.frombuffer(keys, f"S{_NUMBER_KEY_BYTES}")
    return Grid(array, cells, tuple(layout))


def _padded(text: bytes) -> Any:
    flat = np.frombuffer(text, np.uint8)
    sizes = np.diff(np.flatnonzero(flat == 0), prepend=-1)
    if (width := int(sizes.max())) > _WIDEST_TEXT:
        raise NotGridable
    if len(flat) < width * len(sizes):
        padded = np.zeros((len(sizes), width), np.uint8)
        padded[np.arange(width) < sizes[:, None]] = flat
        flat = padded.ravel()
    return flat.view(f"S{width}")


def _byte_matrix(array: Any) -> Any:
    return array.view(np.uint8).reshape(len(array), -1)


def _unpadded(array: Any) -> bytes:
    matrix = _byte_matrix(array)
    kept = matrix != 0
    kept[:, -1] = True
    return matrix[kept].tobytes()


def concatenate(grids: Sequence[Grid]) -> Grid:
    if any(grid.layout != grids[0].layout for grid in grids):
        raise NotGridable
    cells = [np.concatenate(arrays) for arrays in zip(*(grid.cells for grid in grids))]
    return Grid(np.concatenate([grid.keys for grid in grids]), cells, grids[0].layout)


def winners(keys: Any, *ranks: Any) -> Any:
    """Return the index of one row for each distinct key, in key order.

    Among rows with the same key, the row with the highest `ranks` wins. In a tie, the last wins.
    """
    matrix = _byte_matrix(keys)
    sampled = matrix[:: len(keys) // 64 + 1]
    varying = np.flatnonzero((sampled != sampled[0]).any(axis=0))[:8]
    hint = np.zeros((len(keys), 8), np.uint8)
    hint[:, : len(varying)] = matrix[:, varying]
    order = np.argsort(hint.view(">u8").ravel().astype(np.uint64))
    # Fast: the keys are nearly sorted by now.
    order = order[np.argsort(keys[order], kind="stable")]
    in_order = keys[order]
    is_last = np.append(in_order[1:] != in_order[:-1], True)
    if is_last.all():
        return order
    groups = np.cumsum(is_last) - is_last
    return order[np.lexsort((order, *(rank[order] for rank in reversed(ranks)), groups))][is_last]


def write(writer: BlockWriter, grid: Grid) -> Iterator[Block]:
    """Write a grid whose keys are sorted and distinct."""
    if not (count := len(grid.keys)):
        return
    pieces = max(-(-count // BATCH_ROWS), -(-count * grid.row_bytes // BATCH_BYTES))
    step = -(-count // pieces)
    for start in range(0, count, step):
        keys, cells, (tag, *layout) = grid.take(slice(start, start + step))
        pack = _unpadded if tag == b"0" else np.ndarray.tobytes
        data = (_unpadded(a)[:-1] if a.dtype.kind == "S" else a.tobytes() for a in cells)
        values, ends = columns.assemble(layout, data), (pack(keys[:1]), pack(keys[-1:]))
        yield writer.add_bytes(len(keys), ends, pack(keys), blocks.ENCODED, values, blocks.COLUMNS)


def merge(writer: BlockWriter, runs: list[Run], *, by_origin: bool) -> Run:
    """Merge runs. Of two rows with the same key, the row from the later run wins.

    With `by_origin`, the winner is chosen as in `tasks.merge_by_origin`.
    """
    if any(b.key_form != blocks.ENCODED or b.value_form != blocks.COLUMNS for r in runs for b in r):
        raise NotGridable
    readers = [blocks.read_bytes(run) for run in runs]
    turns = sorted((block.first, number) for number, run in enumerate(runs) for block in run)
    merged: Run = []
    waiting: list[Grid] = []
    size = 0
    for turn, (_, number) in enumerate(turns, 1):
        block, keys, values = next(readers[number])
        waiting.append(grid_of(bytes(keys), bytes(values), block.rows))
        waiting[-1].cells.append(np.full(block.rows, number, np.int32))
        size += max(block.size, block.rows * waiting[-1].row_bytes)
        if size < _MERGED_BYTES and turn < len(turns):
            continue
        grid = concatenate(waiting)
        # Keys below the next block's first key are final: no unread block can hold them.
        is_ready = grid.keys < (turns[turn][0] if turn < len(turns) else b"\xff")
        waiting, size = [grid.take(~is_ready)], 0
        if is_ready.any():
            merged += write(writer, _deduplicated(grid.take(is_ready), by_origin))
    return merged


def _deduplicated(grid: Grid, by_origin: bool) -> Grid:
    keys, (*cells, run_numbers), layout = grid
    ranks = [run_numbers]
    if by_origin:
        if layout[2] not in (columns.TEXT, *columns.NUMBERS):
            raise NotGridable
        ranks, layout = [cells.pop(0), run_numbers], (layout[0], *layout[3:])
    return Grid(keys, cells, layout).take(winners(keys, *ranks))
