"""Measure how deeply tuples nest.

CPython hashes a tuple or a slice recursively with no depth check, so a deep enough one crashes the
process. A pickle can build one without recursion: as a flat list, in which each tuple holds the
previous tuple.
"""

from __future__ import annotations

import gc
import pickle
import re
import sys
from itertools import compress, repeat
from operator import itemgetter
from typing import Any

from archiver import limits

TUPLE_OPCODES = pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3 + pickle.TUPLE
NESTS = (tuple, slice)
_LEVELS_PER_REFERENCE = 40
_SHALLOW_LEVELS = 6
SLOW_HASH_ITEMS = 1 << 20


class TooDeepError(Exception):
    """Tuples nest too deeply. The caller, who knows the path, reports `limits.TUPLE_DEPTH`."""


class Nesting:
    def __init__(self, most: int | None = None) -> None:
        self._most = most or limits.TUPLE_DEPTH.most
        self._depths: dict[int, int] = {}
        self._sizes: dict[int, int] = {}
        """How many items a hash of each nested tuple would visit."""
        self._nested: list[Any] = []  # Keeps them alive, so that no id is used twice.

    def add(self, value: Any) -> Any:
        """Measure and return a tuple or a slice. Add the tuples and slices inside it first."""
        depth = size = 0
        is_slice = type(value) is slice
        for item in (value.start, value.stop, value.step) if is_slice else tuple.__iter__(value):
            if issubclass(type(item), NESTS):
                depth = max(depth, self._depths.get(id(item), 1))
                size += self._sizes.get(id(item)) or (len(item) if type(item) is tuple else 3)
        if depth:
            if depth >= self._most:
                raise TooDeepError
            self._depths[id(value)] = depth + 1
            self._sizes[id(value)] = min(size + (3 if is_slice else len(value)), sys.maxsize)
            self._nested.append(value)
        return value

    def depth(self, value: Any) -> int:
        return self._depths.get(id(value), 1)

    def is_slow_to_hash(self, value: Any) -> bool:
        return self._sizes.get(id(value), 0) > SLOW_HASH_ITEMS

    def replace(self, value: tuple[Any, ...], cheaper: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return a tuple that stands for a measured one, and give it the same depth."""
        self._depths[id(cheaper)] = self._depths[id(value)]
        self._nested.append(cheaper)
        return cheaper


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
    """
    most = limits.TUPLE_DEPTH.most
    if sys.getrecursionlimit() < most:
        highest_byte = min(len(stream) >> 25, 255)  # An entry takes at least two bytes.
        reference = rb"(?s)%b...[\0-\x%02x]" % (pickle.LONG_BINGET, highest_byte)
        if len(set(re.findall(reference, stream))) * _LEVELS_PER_REFERENCE < most:
            return False
    return sum(stream.count(bytes([code]) + pickle.MEMOIZE) for code in TUPLE_OPCODES) >= most
