"""Send rows to their partitions in bounded memory: spill sorted runs, then merge them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any

import numpy as np

from archiver.errors import ArgumentTypeError, shown
from archiver.tables.encoding import blocks, columns, grids, merging
from archiver.tables.encoding.blocks import BlockWriter, Run
from archiver.tables.encoding.grids import Grid, NotGridable
from archiver.tables.encoding.keys import (
    canonical_all,
    encode_bulk,
    encode_each,
    partitions_of,
    split_bulk,
)
from archiver.tables.encoding.merging import Batch, Combine
from archiver.tables.encoding.values import BATCH_ROWS, estimate_bytes

SPILL_BYTES = 160 << 20
MOST_RUNS = 48
"""How many runs are merged in one pass. Each has one block in memory."""
_ROW_BYTES = 160
_GRID_COPIES = 3
_INFLATION = 4
"""About how much larger objects are than their pickle."""

Spills = dict[int, list[Run]]
"""For each partition that got rows, its runs, oldest first."""


def unzip(pairs: list[Any]) -> Batch:
    """Return the canonical keys and the values of a user's pairs."""
    try:
        keys, values = [key for key, _ in pairs], [value for _, value in pairs]
    except (TypeError, ValueError):
        odd = (pair for pair in pairs if not isinstance(pair, tuple | list) or len(pair) != 2)
        raise ArgumentTypeError(
            f"expected a (key, value) pair, and got {shown(next(odd, None))}."
        ) from None
    return canonical_all(keys), values


class Spiller:
    """Buffers rows in any order, and writes them as sorted runs for each partition.

    If a key is repeated, its last value wins.
    """

    def __init__(self, writer: BlockWriter, partitions: int) -> None:
        self._writer, self._partitions = writer, partitions
        self._spills: Spills = {}
        self._fits_grid = True
        self._clear()

    def _clear(self) -> None:
        self._grids: list[Grid] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._targets: list[Any] = []
        self._size = self._rows = self._widest = 0

    def add(self, keys: list[Any], values: list[Any], *, in_memory: bool = False) -> None:
        """Add rows. With `in_memory`, the caller holds the objects anyway, so they cost little."""
        if self._fits_grid:
            try:
                self._add_grid(keys, values)
            except NotGridable:
                self._spill()
                self._fits_grid = False
        if not self._fits_grid:
            self._keys += keys
            self._values += values
            self._targets.append(partitions_of(encode_each(keys), self._partitions))
            self._size += _ROW_BYTES * len(keys)
            if not in_memory:
                self._size += _INFLATION * (estimate_bytes(keys) + estimate_bytes(values))
        if self._size >= SPILL_BYTES:
            self._spill()

    def _add_grid(self, keys: list[Any], values: list[Any]) -> None:
        if (bulk := encode_bulk(keys)) is None:
            raise NotGridable
        grid = grids.grid_of(bulk, columns.encode(values), len(keys))
        if self._grids and grid.layout != self._grids[0].layout:
            raise NotGridable
        widest = max(self._widest, grid.row_bytes)  # All rows will be padded to that.
        if _GRID_COPIES * widest * self._rows > SPILL_BYTES:
            self._spill()
        self._widest = max(self._widest, grid.row_bytes)
        self._grids.append(grid)
        self._targets.append(partitions_of(split_bulk(bulk), self._partitions))
        self._rows += len(keys)

    def finish(self) -> Spills:
        self._spill()
        return self._spills

    def _spill(self) -> None:
        if not self._targets:
            return
        targets, keys, values = np.concatenate(self._targets), self._keys, self._values
        grid = grids.concatenate(self._grids) if self._grids else None
        self._clear()
        order, counts = np.argsort(targets, kind="stable"), np.bincount(targets)
        ends = np.cumsum(counts)
        for partition in np.flatnonzero(counts).tolist():
            rows = order[ends[partition] - counts[partition] : ends[partition]]
            if grid:
                run = [*grids.write(self._writer, grid.take(rows[grids.winners(grid.keys[rows])]))]
            else:
                positions = rows.tolist()
                batch = merging.gather(keys, positions), merging.gather(values, positions)
                run = self._writer.write([merging.sort(*batch)])
            self._spills.setdefault(partition, []).append(run)


def spill_reduced(
    writer: BlockWriter, partitions: int, batches: Iterable[Batch], reducer: Any, set_key: Any
) -> Spills:
    """Like a `Spiller`, but reduce each key's values as they arrive, which keeps far fewer rows."""
    spiller, folded = Spiller(writer, partitions), {}  # type: ignore[var-annotated]

    def spill() -> None:
        keys, values = list(folded), list(folded.values())
        folded.clear()
        for start in range(0, len(keys), BATCH_ROWS):
            rows = slice(start, start + BATCH_ROWS)
            spiller.add(keys[rows], values[rows], in_memory=True)
        spiller.finish()

    taken, checked_at = 0, 0
    for keys, values in batches:
        try:
            for key, value in zip(keys, values):
                folded[key] = reducer(folded[key], value) if key in folded else value
        except BaseException:
            set_key(key)
            raise
        taken += _ROW_BYTES * len(keys) + _INFLATION * estimate_bytes(values)
        # A reduced value may or may not grow, so measure the size from time to time.
        if taken >= checked_at + SPILL_BYTES // 4:
            checked_at = taken
            size = estimate_bytes(list(folded)) + estimate_bytes(list(folded.values()))
            if _ROW_BYTES * len(folded) + _INFLATION * size >= SPILL_BYTES * 3 // 4:
                spill()
    spill()
    return spiller.finish()


def joined(runs: list[Run]) -> Run | None:
    """Concatenate runs whose ranges of keys do not overlap. Return None if they need a merge."""
    in_order = sorted(runs, key=lambda run: run[0].first)
    if any(a[-1].last >= b[0].first for a, b in pairwise(in_order)):
        return None
    return list(chain.from_iterable(in_order))


def merge_runs(
    target: str,
    runs: list[Run],
    combine: Combine | None = None,
    finish: Callable[[Batch], Batch] | None = None,
) -> Run:
    """Merge runs into a new file, in as many passes as memory needs."""
    while len(runs) > MOST_RUNS:
        groups = (runs[start : start + MOST_RUNS] for start in range(0, len(runs), MOST_RUNS))
        runs = [merge_runs(target, group, combine) for group in groups]
    stream = merging.merge(map(blocks.read, runs), combine)
    with BlockWriter(target) as writer:
        return writer.write(map(finish, stream) if finish else stream)


def merge_as_grids(target: str, runs: list[Run], *, by_origin: bool) -> Run | None:
    """Merge runs by the NumPy fast path. Return None if it does not apply."""
    with suppress(NotGridable), BlockWriter(target) as writer:
        if len(runs) <= MOST_RUNS:
            return grids.merge(writer, runs, by_origin=by_origin)
    return None
