"""Count how deeply C code could recurse over the objects of a load, to hash them or to free them.

There is one count for any mix of types. A tuple or a slice is one level, and any other value that a
rule makes of other values is ten. A *run* is such values directly inside one another.

CPython frees lists, dicts and instances with a bounded stack, but only every so many levels. So
they add nothing to the count and do not reset it, and only a short run between them is free.

The count works on real objects and needs no graph. Plain containers are not reported to it when
they are made. It looks inside them only if a library's value or a long run holds them.
"""

from __future__ import annotations

import gc
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from typing import Any

from archiver import limits
from archiver.pickling.parse.graph import ATOMS

_VALUE_LEVELS = 10
_LEVELS = {slice: 1, deque: _VALUE_LEVELS, defaultdict: _VALUE_LEVELS}
_SHORT_RUN = _VALUE_LEVELS if sys.version_info[:2] == (3, 13) else 200
"""Python 3.13 has up to 10,000 lists on the stack while it frees them, and other versions 50."""
_FREE_PER_INSTANCE = min(50, _SHORT_RUN)
"""No rule takes values out of an instance, so a few levels under each one need not be counted."""
_CONTAINERS = (list, tuple, dict, set, frozenset, deque, slice)


class Depth:
    """The count for one memo. Each method raises if the count passes `limits.DEPTH`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._runs: dict[int, int] = {}
        """The length of the run that each value starts."""
        self._depths: dict[int, int] = {}
        """The highest count at or under each value that has been looked into."""
        self.held: dict[int, Any] = {}
        """The containers that have been looked into. A cycle may add to them afterwards."""
        self._linked: dict[int, Any] = {}
        """The values whose runs are part of another value's count."""
        self._kept: list[Any] = []  # Keeps them alive, so that no id is used twice.
        self._holders: set[type] = set()
        self._deepest = 0
        self._late = 0
        """The levels that values gained after their owners were counted. Any path may have all."""

    def add_tuple(self, value: tuple[Any, ...]) -> tuple[Any, ...]:
        """Count and return a tuple. Only hashing recurses through one."""
        run = 0
        for item in tuple.__iter__(value):
            if type(item) not in ATOMS and type(item).__hash__ is not None:
                inner = self._runs.get(id(item)) or int(isinstance(item, tuple))
                if inner > run:
                    run = inner
        if run:
            self._runs[id(value)] = run + 1
            self._kept.append(value)
            if run >= self._deepest:
                self._check(run + 1)
        return value

    def add(self, value: Any, parts: Collection[Any]) -> None:
        """Count a value that a rule has made of `parts`, or has put them into."""
        kind = type(value)
        if kind in _LEVELS:
            self._add_link(value, gc.get_referents(value))
        elif isinstance(value, tuple):
            self.add_tuple(value)
        elif isinstance(value, _CONTAINERS):
            self.put(value, parts)
        elif kind not in ATOMS:
            self._add_opaque(_owner(value), parts)

    def add_plain(self, container: Any) -> None:
        """Note that a container holds only atoms and containers of atoms, and is complete."""
        self._depths[id(container)] = 0
        self._kept.append(container)

    def add_attributes(self, value: Any, attributes: dict[Any, Any]) -> None:
        """Count the attributes that an instance has got."""
        self._holders.add(type(value))
        if id(value) in self._linked:  # A cycle led to it before its type was known to hold any.
            self.held[id(value)] = value
        self.put(value, [attributes])

    def put(self, container: Any, items: Collection[Any]) -> None:
        """Count the new items of a container. A list or a dict matters only if it is in `held`."""
        if type(container) in _LEVELS:
            self._add_link(container, items)
        elif id(container) in self.held:
            depth = self._under(items)
            self._record(container, depth, is_late=depth > _SHORT_RUN)

    def _add_link(self, value: Any, items: Collection[Any]) -> None:
        if ATOMS.issuperset(map(type, items)):
            return
        items = [item for item in items if type(item) not in ATOMS]
        key, levels, run = id(value), _LEVELS[type(value)], 0
        for item in items:
            if type(value) is slice or not isinstance(item, tuple):
                run = max(run, self._hold(item))
        run += levels
        if (gain := run - self._runs.get(key, 0)) > 0:
            self._late += gain * (key in self._linked)
            self._runs[key] = run
            self._kept.append(value)
            self._check(run)
        if run > _SHORT_RUN or key in self._depths:
            depth = max(run, self._under(items) + levels * (run > _SHORT_RUN))
            self._record(value, depth, is_late=key in self.held and depth > _SHORT_RUN)

    def _add_opaque(self, value: Any, parts: Collection[Any]) -> None:
        """A library's value may hold any of its parts directly, even those that came in a list."""
        key = id(value)
        # What an instance of a Python class gains late is like the items of a list.
        is_late = key in self._linked and not type(value).__dictoffset__
        depth = _VALUE_LEVELS + self._under(parts)
        self._record(value, depth, is_late=is_late or (depth > _SHORT_RUN and key in self._linked))
        self._runs[key] = self._depths[key]

    def _hold(self, value: Any) -> int:
        """Return a value's run, and note that the count of its owner now depends on that."""
        key = id(value := _owner(value))
        self._linked[key] = value
        return self._runs.get(key, 0)

    def _record(self, value: Any, depth: int, *, is_late: bool) -> None:
        known = self._depths.get(id(value), 0)
        if depth > known:
            self._late += (depth - known) * is_late
            self._depths[id(value)] = depth
            self._kept.append(value)
            self._check(depth)

    def _check(self, depth: int) -> None:
        if depth > self._deepest:
            self._deepest = depth
        if self._deepest + self._late > limits.DEPTH.most:
            limits.DEPTH.check(self._deepest + self._late, self._url)

    def _under(self, parts: Collection[Any]) -> int:
        """Return the highest count among some values. No container is looked into twice."""
        depths = self._depths
        path: list[tuple[int, Iterator[Any], int]] = []
        on_path: dict[int, bool] = {}  # Whether a cycle has led back to each.
        key, items, depth = 0, iter(parts), 0
        while True:
            for item in items:
                if type(item) in ATOMS:
                    continue
                if not isinstance(item, _CONTAINERS) and type(item) not in self._holders:
                    found = self._hold(item)
                elif type(item) is tuple and len(item) < 9 and ATOMS.issuperset(map(type, item)):
                    continue
                else:
                    self.held[id(item)] = item
                    if (found := depths.get(id(item), -1)) < 0:
                        found = depths[id(item)] = self._runs.get(id(item), 0)
                        if not ATOMS.issuperset(map(type, inner := gc.get_referents(item))):
                            path.append((key, items, depth))
                            key, items, depth = id(item), iter(inner), found
                            on_path[key] = False
                            break
                    elif id(item) in on_path:
                        on_path[id(item)] = True
                if found > depth:
                    depth = found
            else:
                if not path:
                    return depth
                if on_path.pop(key) and depth > _SHORT_RUN:
                    self._late += depth
                if not isinstance(self.held[key], _CONTAINERS):
                    depth = max(depth - _FREE_PER_INSTANCE, 0)
                found = depths[key] = depth
                key, items, depth = path.pop()
                depth = max(depth, found)


def _owner(value: Any) -> Any:
    """Return the array that owns a view's items, since any view can fill them. Else the value."""
    numpy = sys.modules.get("numpy")
    if numpy and type(value) is numpy.ndarray and value.dtype.hasobject:
        while isinstance(value.base, numpy.ndarray):
            value = value.base
    return value
