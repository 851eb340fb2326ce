"""The inert graph that `parser` makes of a pickle stream.

Every name in the stream is a `Symbol`, and every call a `Call` that only records its arguments,
items and state. Trust checks, `select` and outlines all work on this graph, and `builder` turns it
into objects.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any

from archiver import kinds
from archiver.codecs.core import table
from archiver.codecs.core.rules import Rule
from archiver.container.format.records import View
from archiver.storage.base import Source

IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})
ATOMS = IMMUTABLE | {bytearray}
"""The types that hold no other object."""
CONTAINERS = frozenset({dict, list, tuple, set, frozenset})

_MOST_STATES = 100
"""A pickler gives an object one state. Each further one copies those before it."""

MAIN_CLASS = f"{kinds.PREFIX}main_class"
NAMED_TUPLE = f"{kinds.PREFIX}named_tuple"


class SuppliedView(View, total=False):
    """What a manifest's view would say of a value in a file that has no manifest."""

    source: Source
    """The value's bytes, in place of a store."""
    batches: Callable[[int | None], Any]
    """Returns an Arrow reader of that many of a table's rows, or of all its rows for None."""


class Supplied:
    """The callee of a value that a foreign file keeps outside its pickle. No stream can name it."""

    def __init__(self, rule: Rule, describe: Callable[[], SuppliedView] = SuppliedView) -> None:
        self.rule, self._describe = rule, describe

    @cached_property
    def view(self) -> SuppliedView:
        """It is made on first use, so that one damaged value does not hide the others."""
        return self._describe()


class Call:
    """An object that the stream makes by calling something, and what it then does to it."""

    __slots__ = ("__weakref__", "args", "callee", "items", "kwargs", "pairs", "states")

    def __init__(self, callee: Any, args: tuple[Any, ...], kwargs: Any = None) -> None:
        self.callee, self.args = callee, args
        self.kwargs: dict[str, Any] | None = kwargs
        """None for a plain call; else the call is `callee.__new__(callee, *args, **kwargs)`."""
        self.items: list[Any] | None = None
        self.pairs: list[tuple[Any, Any]] | None = None
        self.states: tuple[tuple[Any, Any], ...] = ()
        """Each state with the function that sets it, or with None for BUILD."""

    @property
    def name(self) -> str | None:
        """The dotted name of what is called, if it has one."""
        return self.callee.name if type(self.callee) is Symbol else None

    def __call__(self, *args: Any) -> Call:
        call = Call(self, args)
        if len(args) == 2 and type(self.callee) is Symbol:  # Such as a function saved by value.
            self.callee.note_setter(call)
        return call

    def __setstate__(self, state: Any) -> None:
        if self.states:
            self.add_state(None, state)
        else:
            self.states = ((None, state),)

    def add_state(self, setter: Any, state: Any) -> None:
        if len(self.states) >= _MOST_STATES:
            raise ValueError(f"it sets the state of one object more than {_MOST_STATES} times")
        self.states += ((setter, state),)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.pairs is None:
            self.pairs = []
        self.pairs.append((key, value))

    def extend(self, items: Iterable[Any]) -> None:
        if self.items is None:
            self.items = []
        self.items += items

    def append(self, item: Any) -> None:
        self.extend((item,))


class Symbol(type):
    """A name in the stream, or a class that the stream defines. A class of `__main__` is both."""

    name: str | None
    module: str
    definition: Call | None
    on_call: Callable[[Symbol, tuple[Any, ...]], Any]
    note_setter: Callable[[Call], None]
    in_plain_file: bool
    takes_id: bool
    """Whether it is a kind whose first argument is a persistent id."""

    def __call__(cls, *args: Any) -> Any:
        return cls.on_call(cls, args)


def is_flat(container: Any) -> bool:
    """Whether a container holds only atoms, and so is already the real thing."""
    if type(container) is dict and not ATOMS.issuperset(map(type, container.values())):
        return False
    return ATOMS.issuperset(map(type, container))


def references(node: Any) -> Iterable[Any]:
    """Return all that a node refers to directly, in the order in which it is built."""
    if type(node) is Symbol:
        return () if node.definition is None else (node.definition,)
    if type(node) is Call:
        extras = chain.from_iterable((*(node.pairs or ()), *node.states))
        return (node.callee, *node.args, node.kwargs, *(node.items or ()), *extras)
    if type(node) is dict:
        return chain.from_iterable(node.items())
    return node if type(node) in CONTAINERS else ()


def reachable(
    root: Any,
    by_name: Callable[[Symbol], bool] = lambda _: False,
    spend: Callable[[int], None] | None = None,
) -> Iterator[Any]:
    """Yield each call and symbol under a node once, skipping definitions as `by_name` says.

    `spend` is told of the steps that this takes.
    """
    seen = set()
    pending = [root]
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if spend:
            is_call = type(node) is Call
            parts = (node.args, node.items, node.pairs, node.states) if is_call else (node,)
            spend(2 + sum(len(part) for part in parts if type(part) in CONTAINERS) // 4)
        if type(node) in (Call, Symbol):
            yield node
        if type(node) is not Symbol or not by_name(node):
            pending += [child for child in references(node) if type(child) not in ATOMS]


def persistent_id(node: Any) -> Any:
    """Return the persistent id in a call of one of our kinds, or None."""
    info = table.kind_info(node.name) if type(node) is Call else None
    return node.args[0] if info and info.view and node.args else None
