"""Which memory an array occupies, so that arrays which share memory are filled in a safe order."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple


class Footprint(NamedTuple):
    """It is equal for tied arrays."""

    space: Hashable
    """What the address is relative to, such as a device. None is the host's memory."""
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    meaning: Hashable
    """The dtype, and whatever else decides which values the bytes stand for."""

    @classmethod
    def of_array(cls, array: Any) -> Footprint:
        address = array.__array_interface__["data"][0]
        return cls(None, address, array.shape, array.strides, array.itemsize, array.dtype)

    def bounds(self) -> tuple[int, int]:
        if not all(self.shape):
            return self.address, self.address
        reaches = [(count - 1) * step for count, step in zip(self.shape, self.strides)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + self.itemsize

    def repeats(self) -> bool:
        """Whether it is broadcast, or has too little memory for its items to have one each."""
        low, high = self.bounds()
        is_broadcast = any(n > 1 and not step for n, step in zip(self.shape, self.strides))
        return high > low and (is_broadcast or high - low < self.nbytes)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


def rounds(places: Sequence[Footprint]) -> list[list[int]]:
    """Group arrays, by index, so that those of a group can be written at the same time.

    Writing the groups in turn has the result of writing the arrays in turn. Of tied arrays, only
    the last is in a group.
    """
    spaces: dict[Hashable, list[tuple[int, int, int]]] = {}
    for place, number in {place: number for number, place in enumerate(places)}.items():
        spaces.setdefault(place.space, []).append((*place.bounds(), number))
    clusters: list[list[int]] = []
    for spans in spaces.values():
        end = None
        for low, high, number in sorted(spans):
            if end is None or low >= end:
                clusters.append([])
            clusters[-1].append(number)
            end = max(high, end or 0)
    groups: dict[int, list[int]] = {}
    for cluster in clusters:
        for turn, number in enumerate(sorted(cluster)):
            groups.setdefault(turn, []).append(number)
    return [sorted(group) for group in groups.values()]


class Coverage:
    """Tells whether filling some arrays also fills another, which shares their memory."""

    def __init__(self, filled: Iterable[Footprint]) -> None:
        self._filled = set(filled)
        spaces: dict[Hashable, list[tuple[int, int]]] = {}
        for place in self._filled:
            low, high = place.bounds()
            if high - low == place.nbytes:
                spaces.setdefault(place.space, []).append((low, high))
        self._spaces = {}
        for space, spans in spaces.items():
            lows, highs = zip(*sorted(spans))
            self._spaces[space] = lows, list(accumulate(highs, max))

    def __contains__(self, place: Footprint) -> bool:
        (low, high), (lows, highs) = place.bounds(), self._spaces.get(place.space, ((), []))
        before = bisect_right(lows, low)
        return low < high and (place in self._filled or (before > 0 and highs[before - 1] >= high))
