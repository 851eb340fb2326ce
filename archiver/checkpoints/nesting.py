"""Walk the dicts, lists and tuples of a state, and name the place of each value in them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from enum import Enum
from typing import Any

from archiver.errors import UnpicklableError, printable
from archiver.pickling.parse.graph import ATOMS

_MOST_ATOMS = 100
"""A longer container of nothing but numbers and text is taken as one value, which is faster."""

Change = Callable[[Any, str], Any]
"""Takes a value and its place, such as `['model']['bias']`, and returns what takes that place."""


def is_stateful(value: Any) -> bool:
    """Whether a value is like a torch module or optimizer, which gives and takes its state."""
    return all(callable(getattr(type(value), n, None)) for n in ("state_dict", "load_state_dict"))


def members(value: Any) -> dict[Any, Any] | None:
    """Return a container's values by key or index. Return None for any other value."""
    if isinstance(value, dict):
        if not all(isinstance(key, str | int | tuple | Enum) for key in value):
            return None  # Another key may not look the same in every process.
    elif not (type(value) in (list, tuple) or _is_named_tuple(value)):
        return None
    values = value.values() if isinstance(value, dict) else value
    if len(value) > _MOST_ATOMS and set(map(type, values)) <= ATOMS:
        return None
    return value if isinstance(value, dict) else dict(enumerate(value))


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def like_tuple(old: Any, items: Any) -> Any:
    """Return a tuple or a named tuple of the same type as `old`."""
    return old._make(items) if _is_named_tuple(old) else tuple(items)


def replaced(root: Any, change: Change, place: str = "", *, in_place: bool = False) -> Any:
    """Apply `change` to `root`, and then to all that is inside the result.

    A container is entered only at its first place. If one of its values is replaced, the container
    is copied, unless `in_place`.

    Raises:
        UnpicklableError: A container that must be copied holds itself.
    """
    return _Walk(change, in_place).visit(root, place)


class _Walk:
    """A class, since a nested function that calls itself is a cycle that keeps the state alive."""

    def __init__(self, change: Change, in_place: bool) -> None:
        self._change, self._in_place = change, in_place
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._met_again: set[int] = set()

    def visit(self, old: Any, place: str) -> Any:
        value = self._change(old, place)
        if id(value) in self._seen:
            self._met_again.add(id(value))
            return self._seen[id(value)][1]
        if not (inner := members(value)):
            return value
        self._seen[id(value)] = value, value
        new = {key: self.visit(each, f"{place}[{key!r}]") for key, each in inner.items()}
        if not (new := {key: each for key, each in new.items() if each is not inner[key]}):
            return value
        if id(value) in self._met_again and not self._in_place:
            raise UnpicklableError(
                f"ranks cannot save the {type(value).__name__} at {printable(place) or 'the top'}, "
                "because it holds itself. Take that reference out of the state."
            )
        if isinstance(value, tuple):
            result = like_tuple(value, {**inner, **new}.values())
        else:
            result = value if self._in_place else copy.copy(value)
            for key, each in new.items():
                result[key] = each
        self._seen[id(value)] = value, result
        return result
