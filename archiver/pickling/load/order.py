"""The order in which a whole load meets the nodes of a stream, for a load of only a part.

A cycle must be entered where the pickler entered it. From elsewhere, an object could be hashed, or
be shown to a `__setstate__`, before it has its own state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from archiver.pickling.parse.graph import ATOMS, Symbol, references

_Ranked = dict[int, tuple[int, Any]]
"""By its id, each node's place in a walk, and the node."""


class Order:
    def __init__(self, by_name: Callable[[Symbol], bool]) -> None:
        """`by_name` says which symbols' definitions are not built."""
        self._by_name = by_name
        self._roots: list[Any] = []
        self._ranked: _Ranked = {}
        self._ranks = count()

    def add(self, root: Any) -> None:
        """Add the next dump. It is walked only if a node that is built leads to a cycle."""
        self._roots.append(root)

    def before(self, node: Any) -> list[Any]:
        """Return what to build before a node: nothing, unless it leads to a cycle."""
        inside: _Ranked = {}
        if not self._walk([node], inside):
            return []
        self._walk(self._roots, self._ranked)
        self._roots = []
        found = sorted(self._ranked[key] for key in inside if key in self._ranked)
        # One list, so that one build makes them all: a profile checks its objects when it ends.
        return [[*(each for _, each in found if type(each) is not Symbol), node]]

    def _walk(self, roots: list[Any], seen: _Ranked) -> bool:
        """Add nodes to `seen`, each before those that it holds. Return whether there is a cycle."""
        path: list[tuple[int, Iterator[Any]]] = [(0, iter(roots))]
        on_path, has_cycle = {0}, False
        while path:
            for node in path[-1][1]:
                if type(node) in ATOMS or (type(node) is Symbol and self._by_name(node)):
                    continue
                has_cycle = has_cycle or id(node) in on_path
                if id(node) not in seen:
                    seen[id(node)] = next(self._ranks), node
                    on_path.add(id(node))
                    path.append((id(node), iter(references(node))))
                    break
            else:
                on_path.remove(path.pop()[0])
        return has_cycle
