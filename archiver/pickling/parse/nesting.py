"""Measure how deeply tuples nest, and how often tuples and frozensets repeat their parts.

CPython hashes a tuple or a slice recursively with no depth check, so a deep enough one crashes the
process. A pickle can build one without recursion: as a flat list, in which each tuple holds the
previous tuple. A frozenset remembers its hash, so it adds no depth, but comparing two visits all
that they hold.
"""

from __future__ import annotations

import gc
import pickle
import re
import sys
from collections.abc import Callable
from itertools import compress, islice, repeat
from operator import itemgetter
from typing import Any

from archiver import limits

TUPLE_OPCODES = pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3 + pickle.TUPLE
MEASURED_OPCODES = TUPLE_OPCODES + pickle.FROZENSET
MEASURED = frozenset({tuple, frozenset})
NESTS = (tuple, slice)
_LEVELS_PER_REFERENCE = 40
_SHALLOW_LEVELS = 6
SLOW_HASH_ITEMS = 1 << 20
_USUAL_ITEM_SIZE = 64
"""A long tuple or frozenset of items up to this size is large, but does not repeat itself."""


class TooDeepError(Exception):
    """Tuples nest too deeply. The caller, who knows the path, reports `limits.TUPLE_DEPTH`."""


class Nesting:
    def __init__(
        self, most: int | None = None, on_slow: Callable[[Any], Any] | None = None
    ) -> None:
        """`on_slow` returns what stands for a value that is too slow to hash or to compare."""
        self._most, self._on_slow = most or limits.TUPLE_DEPTH.most, on_slow
        self._depths: dict[int, int] = {}
        self._sizes: dict[int, int] = {}
        """How many items a hash or a comparison of each nested value would visit."""
        self._nested: list[Any] = []  # Keeps them alive, so that no id is used twice.

    def add(self, value: Any) -> Any:
        """Measure and return a tuple, a slice or a frozenset. Add those inside it first."""
        kind, sizes = type(value), self._sizes
        items: Any
        if kind is slice:
            items = value.start, value.stop, value.step
        else:
            items = value if kind is frozenset else tuple.__iter__(value)
        depth = count = below = 0
        for item in items:
            count += 1
            if issubclass(type(item), NESTS):
                if (inner := self._depths.get(id(item), 1)) > depth:
                    depth = inner
                below += sizes.get(id(item), len(item) if type(item) is tuple else 0)
            elif type(item) is frozenset:
                below += sizes.get(id(item), len(item))
        if not depth and not below:
            return value
        size = count + below
        if kind is frozenset:
            if not sizes.keys().isdisjoint(map(id, value)):
                size *= 1 + collisions([item for item in value if id(item) in sizes])
        elif depth >= self._most:
            raise TooDeepError
        if size > SLOW_HASH_ITEMS and size > _USUAL_ITEM_SIZE * count:
            value, size = self._on_slow(value) if self._on_slow else value, count
        self._depths[key := id(value)], sizes[key] = depth + 1, size
        self._nested.append(value)
        return value

    def size(self, value: Any) -> int:
        return self._sizes.get(id(value), 0)


def collisions(keys: list[Any]) -> int:
    """Return how many keys have the hash of another. A lookup compares with each of those."""
    return len(keys) - len(set(map(hash, keys))) if len(keys) > 1 else 0


def check_pickler(pickler: pickle.Pickler, stream: bytearray) -> None:
    """Raise TooDeepError if a pickler has written tuples that nest too deeply.

    Measuring them takes longer than writing them, so a quick test comes first.
    """
    if _may_be_too_deep(stream):
        memo, nesting = pickler.memo.copy().values(), Nesting()
        if _are_shallow(_nests_among(list(map(itemgetter(1), memo)))):
            return
        found = (entry for entry in memo if issubclass(type(entry[1]), NESTS))
        for _, value in sorted(found, key=itemgetter(0)):
            nesting.add(value)


def _nests_among(values: list[Any]) -> list[Any]:
    return list(compress(values, map(issubclass, map(type, values), repeat(NESTS))))


def _are_shallow(level: list[Any]) -> bool:
    """Whether tuples end within a few levels, as nearly all do. This takes no loop over them."""
    for _ in range(_SHALLOW_LEVELS):
        inner = _nests_among(gc.get_referents(*level))
        if not inner:
            return True
        level = list(dict(zip(map(id, inner), inner)).values())
    return False


def _may_be_too_deep(stream: bytearray) -> bool:
    """A quick test that can give false positives, because it counts bytes and not opcodes.

    A pickler can write deep tuples only by deep recursion, or with many references to its memo.
    Each of those must be put in a new tuple before the next can refer to that tuple.
    """
    most = limits.TUPLE_DEPTH.most
    if sys.getrecursionlimit() < most:
        highest_byte = min(len(stream) >> 25, 255)  # An entry takes at least two bytes.
        reference = rb"(?s)%b...[\0-\x%02x]" % (pickle.LONG_BINGET, highest_byte)
        link = rb"%b.*?(?:[%b]%b|\Z)" % (reference, TUPLE_OPCODES, pickle.MEMOIZE)
        fewest = most // _LEVELS_PER_REFERENCE
        if len(set(re.findall(reference, stream))) < fewest:
            return False
        if len([*islice(re.finditer(link, stream), fewest)]) < fewest:
            return False
    return sum(stream.count(bytes([code]) + pickle.MEMOIZE) for code in TUPLE_OPCODES) >= most
