"""Split an index into the items to read, and what is then left for the array's library to do."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from archiver.codecs.arrays.tiles import Index, Picks
from archiver.errors import ArgumentTypeError, SelectionError, UsageError, shown

_TAKES = "It takes ints, slices, ..., None and one list of rows"


class Indexing(NamedTuple):
    wanted: list[Picks]
    flips: Index
    """Reverses the axes that a slice walks backwards. torch has no such slices."""
    rest: Index
    """Drops, adds and reorders axes. NumPy and torch differ in where a list's axis goes."""


def split(index: Any, shape: Sequence[int], where: str) -> Indexing:
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = sum(part is ... for part in parts)
    spare = len(shape) - sum(part is not None for part in parts) + ellipses
    if spare < 0 or ellipses > 1:
        fault = "has ... more than once" if ellipses > 1 else "has too many parts"
        raise SelectionError(f"{where} has {len(shape)} axes, and the index {fault}.")
    wanted: list[Picks] = []
    flips, rest = [], []
    for part in parts:
        if part is ...:
            wanted += map(range, shape[len(wanted) :][:spare])
            flips += [slice(None)] * spare
        elif part is not None:
            picks, step, part = _on_axis(part, shape[len(wanted)], len(wanted), where)
            wanted.append(picks)
            flips.append(slice(None, None, step))
        rest.append(part)
    if sum(type(picks) is not range for picks in wanted) > 1:
        raise ArgumentTypeError(f"{where}: the index has several lists. {_TAKES}.")
    return Indexing([*wanted, *map(range, shape[len(wanted) :])], (*flips, ...), tuple(rest))


def _on_axis(part: Any, count: int, axis: int, where: str) -> tuple[Picks, int, Any]:
    try:
        if isinstance(part, slice):
            picks = range(*part.indices(count))
            step = 1 if picks.step > 0 else -1
            return picks[::step], step, slice(None)
        if isinstance(part, bool):
            raise TypeError
        rows = np.asarray(part.cpu() if hasattr(part, "cpu") else part)
        if not rows.ndim and rows.dtype != bool:
            first = last = operator.index(part)
        elif rows.dtype == bool and rows.shape == (count,):
            rows, first, last = np.flatnonzero(rows), 0, -1
        elif rows.dtype.kind in "iu" or (not rows.size and rows.dtype != bool):
            first, last = (int(rows.min()), int(rows.max())) if rows.size else (0, -1)
        else:
            raise TypeError
    except (TypeError, ValueError) as error:
        kind = ArgumentTypeError if isinstance(error, TypeError) else UsageError
        raise kind(f"{where} cannot be indexed by {shown(part)}. {_TAKES}.") from None
    if first < -count or last >= count:
        raise SelectionError(
            f"{where} has {count} items on axis {axis}, and no item "
            f"{shown(first if first < -count else last)}. Use an index within that range."
        )
    if not rows.ndim:
        return range(first % count, first % count + 1), 1, 0
    unique, places = np.unique(rows.astype(np.int64) % max(count, 1), return_inverse=True)
    return unique, 1, places.reshape(rows.shape)
