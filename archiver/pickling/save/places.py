"""Name the place of an object that cannot be saved: `['model'].head.lock`.

The C pickler keeps no trail, so after a failure the object is walked again, by the same reducers.
"""

from __future__ import annotations

import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any

from archiver import kinds
from archiver.errors import printable
from archiver.pickling.parse.graph import ATOMS

_MOST_STEPS = 20_000_000
_MODULE_MEMBERS = ("_modules", "_parameters", "_buffers")

_Children = Iterator[tuple[str, Any]]


def find_failure(root: Any, reduce: Callable[[Any], Any]) -> tuple[str, type] | None:
    """Return the place and the type of the first object that `reduce` refuses."""
    seen: dict[int, Any] = {}
    trail: list[tuple[str, _Children]] = [("", iter([("", root)]))]
    while trail and len(seen) < _MOST_STEPS:
        child = next(trail[-1][1], None)
        if child is None:
            trail.pop()
            continue
        label, obj = child
        if type(obj) in ATOMS or id(obj) in seen:
            continue
        seen[id(obj)] = obj
        try:
            trail.append((label, iter(list(_children(obj, reduce)))))
        except Exception:
            return "".join(step for step, _ in trail) + label, type(obj)
    return None


def key_label(key: Any) -> str:
    return f"[{printable(repr(key), 60)}]"


def _entries(pairs: Any) -> _Children:
    for key, value in pairs:
        yield ".<key>", key
        if type(value) not in ATOMS:
            yield key_label(key), value


def _items(items: Any, prefix: str = "") -> _Children:
    return ((f"{prefix}[{i}]", item) for i, item in enumerate(items) if type(item) not in ATOMS)


def _children(obj: Any, reduce: Callable[[Any], Any]) -> _Children:
    if type(obj) is dict:
        yield from _entries(obj.items())
    elif type(obj) in (list, tuple):
        yield from _items(obj)
    elif type(obj) in (set, frozenset):
        yield from ((".<member>", member) for member in obj)
    elif (reduced := reduce(obj)) is NotImplemented or isinstance(reduced, str):
        pickle.dumps(obj)  # It goes by name, which fails if the name leads elsewhere.
    else:
        yield from _reduced_children(obj, *reduced)


def _reduced_children(
    obj: Any,
    make: Any,
    args: Any,
    state: Any = None,
    items: Any = None,
    pairs: Any = None,
    setter: Any = None,
) -> _Children:
    if isinstance(obj, types.FunctionType):
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or ()):
            yield f".<closure {name}>", cell
    if make is kinds.named_tuple:
        yield from ((f".{field}", item) for field, item in zip(args[1], args[2:]))
    yield ".__class__", make
    for arg in args:
        yield ".__class__" if arg is type(obj) else "", arg
    yield from _items(items or ())
    yield from _entries(pairs or ())
    if setter is kinds.numpy_fill:
        yield from _items(state[0], ".flat")
        return
    if setter is kinds.torch_attributes:
        state = tuple(state.values())
    for part in state if type(state) is tuple else (state,):
        if type(part) is dict and all(type(name) is str for name in part):
            yield from _attributes(part)
        else:
            yield ".<state>", part


def _attributes(state: dict[str, Any]) -> _Children:
    for name, value in state.items():
        if name in _MODULE_MEMBERS and isinstance(value, dict):  # How a torch module holds them.
            yield from ((f".{printable(key)}", member) for key, member in value.items())
        else:
            yield f".{printable(name)}", value
