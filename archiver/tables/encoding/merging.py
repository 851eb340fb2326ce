"""Sort, align and merge rows, a batch at a time.

Keys here are canonical. Where Python can compare two keys, it gives the same order as their encoded
bytes, and is much faster. So each function compares the keys directly, and encodes them only if
they are of mixed types.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, compress, islice
from operator import itemgetter, lt, ne
from typing import Any

from archiver.runtime.gc_pause import gc_paused
from archiver.tables.encoding.keys import encode

Batch = tuple[list[Any], list[Any]]
"""Keys, and their values. A stream is a series of batches whose keys strictly increase."""
Combine = Callable[[Any, Any, Any], Any]
"""`combine(key, earlier, later)` returns the value to keep when two rows have the same key."""


def is_less(a: Any, b: Any) -> bool:
    try:
        return a < b
    except TypeError:
        return encode(a) < encode(b)


def is_rising(keys: list[Any]) -> bool:
    try:
        return all(map(lt, keys, islice(keys, 1, None)))
    except TypeError:
        return is_rising(list(map(encode, keys)))


def gather(items: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    if len(positions) < 2:
        return [items[position] for position in positions]
    return list(itemgetter(*positions)(items))


def sort(keys: list[Any], values: list[Any], combine: Combine | None = None) -> Batch:
    """Return rows in key order, with each key once. By default its last value wins."""
    if is_rising(keys):
        return keys, values
    try:
        order = sorted(range(len(keys)), key=keys.__getitem__)
    except TypeError:
        order = sorted(range(len(keys)), key=list(map(encode, keys)).__getitem__)
    keys, values = gather(keys, order), gather(values, order)
    is_last = [*map(ne, keys, islice(keys, 1, None)), True]
    if all(is_last):
        return keys, values
    if combine:
        for at, last in enumerate(is_last):
            if not last:
                values[at + 1] = combine(keys[at], values[at], values[at + 1])
    return list(compress(keys, is_last)), list(compress(values, is_last))


class Cursor:
    """A read position in a stream of batches."""

    def __init__(self, stream: Iterable[Batch]) -> None:
        self._stream = iter(stream)
        self.keys: list[Any] = []
        self.values: list[Any] = []

    def has_more(self) -> bool:
        while not self.keys:
            if (batch := next(self._stream, None)) is None:
                return False
            self.keys, self.values = batch
        return True

    def take_through(self, bound: Any) -> Batch:
        """Remove and return the current batch's rows up to and including a key."""
        keys, values = self.keys, self.values
        try:
            count = bisect_right(keys, bound)
        except TypeError:
            count = bisect_right(keys, encode(bound), key=encode)
        self.keys, self.values = keys[count:], values[count:]
        return (keys, values) if count == len(keys) else (keys[:count], values[:count])


def aligned(streams: Iterable[Iterable[Batch]]) -> Iterator[list[Batch]]:
    """Yield lists with one batch from each stream, all cut at the same key. Some may be empty."""
    cursors = list(map(Cursor, streams))
    while lasts := [cursor.keys[-1] for cursor in cursors if cursor.has_more()]:
        try:
            bound = min(lasts)
        except TypeError:
            bound = min(lasts, key=encode)
        yield [cursor.take_through(bound) for cursor in cursors]


def merge(streams: Iterable[Iterable[Batch]], combine: Combine | None = None) -> Iterator[Batch]:
    """Merge sorted streams into one.

    Where keys collide, the later stream's value wins, unless `combine` is given. It then gets the
    values in the order of their streams.
    """
    for batches in aligned(streams):
        keys: list[Any] = []
        values: list[Any] = []
        for more_keys, more_values in batches:
            keys += more_keys
            values += more_values
        yield sort(keys, values, combine)


def pairs_in_order(streams: Iterable[Iterable[Batch]]) -> Iterator[tuple[Any, Any]]:
    """Return, in key order, the pairs of streams that have no key in common."""
    return chain.from_iterable(map(_sorted_pairs, aligned(streams)))


@gc_paused()
def _sorted_pairs(batches: list[Batch]) -> list[tuple[Any, Any]]:
    pairs: list[tuple[Any, Any]] = []
    for batch in batches:
        pairs += zip(*batch)
    try:
        pairs.sort(key=itemgetter(0))
    except TypeError:
        pairs.sort(key=lambda pair: encode(pair[0]))
    return pairs
