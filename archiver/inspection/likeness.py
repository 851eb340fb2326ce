"""A quick test of whether two small values of inert graphs are the same."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from archiver.pickling.parse.graph import ATOMS, CONTAINERS, Call, Symbol, is_flat
from archiver.tree.work import Work

_MOST_NESTED, _MOST_INNER_ITEMS = 12, 200
"""A failed test is repeated at each level below, so it must not go far."""
_LONG_TEXT_BITS = 10


def same_atom(a: Any, b: Any) -> bool:
    """Unlike `==`, this tells 0.0 from -0.0 and 1 from True, and takes a NaN for itself."""
    if type(a) is not type(b):
        return False
    return a == b if type(a) is not float or (a == b and a) else repr(a) == repr(b)


def plainly_same(a: Any, b: Any, work: Work, classes: Container[tuple[int, int]] = ()) -> bool:
    """Whether two values are surely the same. False leaves the question open.

    Args:
        a: A node of the old graph.
        b: A node of the new graph.
        work: Counts the steps.
        classes: The ids of pairs of class definitions that are known to be the same.
    """
    if type(a) in ATOMS:
        work.skim(1 + text_steps(a))
        return same_atom(a, b)
    pending = [(a, b)]
    for number in range(_MOST_NESTED):
        a, b = pending.pop()
        if type(a) is not type(b):
            return False
        if type(a) is Symbol:
            is_named = a.definition is None and b.definition is None and not a.takes_id
            if a.name != b.name or not (is_named or (id(a), id(b)) in classes):
                return False
        else:
            if number and type(a) in CONTAINERS and len(a) + len(b) > _MOST_INNER_ITEMS:
                return False
            before, after = _parts(a), _parts(b)
            if before is None or after is None:
                return False
            work.skim(4 + len(before) + len(after))
            if len(before) != len(after) or (
                len(before) > _MOST_INNER_ITEMS and not is_flat(before)
            ):
                return False
            for x, y in zip(before, after):
                if type(x) not in ATOMS:
                    pending.append((x, y))
                elif not same_atom(x, y):
                    return False
                elif steps := text_steps(x):
                    work.skim(steps)
        if not pending:
            return True
    return False


def text_steps(atom: Any) -> int:
    """Return the extra steps that it takes to compare a long string."""
    return len(atom) >> _LONG_TEXT_BITS if type(atom) in (str, bytes, bytearray) else 0


def _parts(node: Any) -> Any:
    """Return all that a node is made of, or None for one that this test leaves open."""
    if type(node) in (list, tuple):
        return node
    if type(node) is dict:
        return [*node, *node.values()]
    if type(node) is set and not node:
        return ()
    if type(node) is not Call or type(node.callee) is not Symbol:
        return None
    states = [part for pair in node.states for part in pair]
    return [node.callee, node.args, node.kwargs, node.items, node.pairs, *states]
