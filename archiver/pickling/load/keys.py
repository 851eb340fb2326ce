"""Bound the time that a load takes to hash and to compare the keys of its dicts and sets.

A tuple that holds another twice, 60 levels deep, has 2**60 items to hash. A frozenset remembers its
hash, so one of that shape is a cheap key until it meets another key with the same hash. Comparing
the two then visits all their items.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import repeat
from typing import Any, NamedTuple

from archiver import limits
from archiver.pickling.parse.nesting import SLOW_HASH_ITEMS, collisions

_NESTS = (tuple, frozenset, slice)
_SLOW_COMPARISON_ITEMS = 1 << 12


class _Cost(NamedTuple):
    hashing: int
    comparing: int
    key: Any
    """Keeps it alive, so that no id is used twice."""


class Keys:
    """The count of steps for one memo. Ordinary keys add nothing to it."""

    def __init__(self, url: str) -> None:
        self._url, self._steps = url, 0
        self._has_unmeasured = False
        self._costs: dict[int, _Cost] = {}
        self._slow: dict[tuple[int, int], dict[int, int]] = {}
        """By a container and a hash: the cost of comparing each slow key that has that hash."""

    def note(self, made: Any) -> None:
        """Call this with each frozenset that is built, and the result of each call with parts.

        Until one of those can be part of a key, the parser has already measured every key.
        """
        if isinstance(made, _NESTS):
            self._has_unmeasured = True

    def admit(self, key: Any, container: Any) -> None:
        """Call this before a key is put in a container. Raises past `limits.HASHED_ITEMS`."""
        if not self._has_unmeasured or not isinstance(key, _NESTS) or _is_flat(key):
            return
        hashing, comparing, _ = self._cost(key)
        if hashing > SLOW_HASH_ITEMS:
            self._spend(hashing)
        if comparing > max(hashing, _SLOW_COMPARISON_ITEMS):
            with suppress(TypeError):  # The container reports a key that cannot be hashed.
                rivals = self._slow.setdefault((id(container), hash(key)), {})
                others = (cost for rival, cost in rivals.items() if rival != id(key))
                self._spend(sum(max(cost, comparing) for cost in others))
                rivals[id(key)] = comparing

    def _spend(self, steps: int) -> None:
        self._steps += steps
        limits.HASHED_ITEMS.check(self._steps, self._url)

    def _cost(self, key: Any) -> _Cost:
        costs, pending = self._costs, [key]
        while pending:
            if id(value := pending[-1]) in costs:
                pending.pop()
                continue
            count, parts = _parts(value)
            inner = [part for part in parts if isinstance(part, _NESTS)]
            if unknown := [part for part in inner if id(part) not in costs]:
                pending += unknown
                continue
            hashing = comparing = count
            for part in inner:
                hashing += costs[id(part)].hashing
                comparing += costs[id(part)].comparing
            if isinstance(value, frozenset):
                hashing = 1
                comparing *= 1 + collisions(inner)
            costs[id(value)] = _Cost(min(hashing, sys.maxsize), min(comparing, sys.maxsize), value)
        return costs[id(key)]


def _is_flat(key: Any) -> bool:
    count, parts = _parts(key)
    return count < 9 and True not in map(isinstance, parts, repeat(_NESTS))


def _parts(value: Any) -> tuple[int, Iterable[Any]]:
    """Return the count of a value's items, and the items. No method of a subclass is called."""
    if type(value) is slice:
        return 3, (value.start, value.stop, value.step)
    base: Any = tuple if isinstance(value, tuple) else frozenset
    return base.__len__(value), base.__iter__(value)
