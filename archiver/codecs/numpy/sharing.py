"""Find the NumPy arrays that share memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from archiver.codecs.arrays.strided import Interval, StridedView

_MAX_VIEWS_TO_COMPARE = 256
"""More overlapping views than this go in one store uncompared: larger on disk, but still exact."""
_MAX_WORK: Any = 10_000


def groups(views: Sequence[StridedView]) -> Iterator[list[StridedView]]:
    for cluster in _overlapping(views, [view.bounds() for view in views]):
        for candidates in _split_interleaved(cluster) if len(cluster) > 1 else [cluster]:
            if 1 < len(candidates) <= _MAX_VIEWS_TO_COMPARE:
                yield from _compare(candidates)
            else:
                yield candidates


def _overlapping(views: Sequence[StridedView], spans: list[Interval]) -> list[list[StridedView]]:
    """Group views whose spans overlap, directly or through others. Keep the order of the walk."""
    clusters: list[list[int]] = []
    reach = -1
    for index in sorted(range(len(views)), key=spans.__getitem__):
        if spans[index][0] >= reach:
            clusters.append([])
        clusters[-1].append(index)
        reach = max(reach, spans[index][1])
    return [[views[index] for index in cluster] for cluster in sorted(map(sorted, clusters))]


def _split_interleaved(views: list[StridedView]) -> list[list[StridedView]]:
    """Separate views that interleave, like a matrix's columns, by their offset within a row."""
    live = [[(n, abs(s)) for n, s in zip(view.shape, view.strides) if n > 1] for view in views]
    period = math.gcd(*(max((stride for _, stride in axes), default=0) for axes in live))
    if not period:
        return [views]
    lows = [view.bounds()[0] for view in views]
    origin, spans = min(lows), []
    for view, axes, low in zip(views, live, lows):
        start = (low - origin) % period
        stop = start + view.itemsize + sum((n - 1) * s for n, s in axes if s % period)
        if stop > period:
            return [views]
        spans.append((start, stop))
    return _overlapping(views, spans)


def _compare(views: list[StridedView]) -> list[list[StridedView]]:
    found: list[list[StridedView]] = []
    for view in views:
        apart, joined = [], []
        for group in found:
            if any(_share(view, other) for other in group):
                joined += group
            else:
                apart.append(group)
        found = [*apart, [*joined, view]]
    return found


def _share(first: StridedView, second: StridedView) -> bool:
    try:
        return bool(np.shares_memory(first.owner, second.owner, max_work=_MAX_WORK))
    except (np.exceptions.TooHardError, OverflowError):
        return True
