"""Stand-in classes, which a sealed load gives the stream so that it never holds a real class."""

from __future__ import annotations

import enum
import inspect
import sys
import weakref
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

from archiver.pickling.load.classes import built_in_base
from archiver.pickling.parse.recording import irregular

set_class: Callable[[Any, type], None] = vars(object)["__class__"].__set__
"""Like assigning to `__class__`, but no `__setattr__` sees it."""

_BATCH = 256
_INSTANCE_HOOKS = ("__setstate__", "__getattr__", "__del__")
_MEMBER_HOOKS = frozenset(
    {"__hash__", "__eq__", "__bool__", "__call__", "__getattr__", "__getattribute__"}
    | {"__del__", "__len__", "__setitem__", "add", "append", "extend"}
    | {"__class__", "__divmod__", "__index__", "__mul__", "__rmul__"}
)


class StandIns:
    """Makes stand-ins, and finds out whether any has become a part of the result."""

    def __init__(self) -> None:
        self._made: list[type] = []
        self.add()  # The stream never sees this one, so its count of references is the baseline.

    def add(
        self,
        call: Callable[..., Any] = irregular,
        new: Callable[..., Any] = irregular,
        **members: Any,
    ) -> type:
        """Return a class that runs `call(*args)` for REDUCE, and `new(cls, *args)` for NEWOBJ."""
        of_class = {"__call__": staticmethod(call), "__setstate__": irregular}
        members |= {"__new__": staticmethod(new), "__setattr__": irregular}
        self._made.append(type("StandIn", (type,), of_class)("StandIn", (), members))
        return self._made[-1]

    def add_with_blanks(self, is_hashable: bool) -> tuple[type, list[Any]]:
        """Return a class for NEWOBJ, and a list that will hold all of its instances.

        The instances are made in batches, so that NEWOBJ is only a call of `next(supply, cls)`.
        """
        blanks: list[Any] = []

        def batch() -> list[Any]:
            more = [*map(object.__new__, [cls()] * min(len(blanks) + 1, _BATCH))]
            blanks.extend(more)
            return more

        supply = chain.from_iterable(iter(batch, None))
        members: dict[str, Any] = {} if is_hashable else {"__hash__": None}
        cls: Any = weakref.ref(self.add(new=partial(next, supply), **members))
        return cls(), blanks

    def are_unused(self) -> bool:
        """Whether nothing else refers to a stand-in. Each instance refers to its class."""
        counts = set(map(sys.getrefcount, self._made))
        again = self._made[:1]  # Some builds of Python do not count the references to a class.
        return len(counts) == 1 and counts != set(map(sys.getrefcount, again))

    def close(self) -> None:
        """Drop what the stand-ins refer to. They are classes, which only the collector frees."""
        for stand_in in self._made:
            del type(stand_in).__call__, stand_in.__new__


def are_unshared(values: list[Any]) -> bool:
    """Whether the list is all that refers to each of its values."""
    (baseline,) = map(sys.getrefcount, [object()])
    return {baseline}.issuperset(map(sys.getrefcount, values))


class _Plain:
    pass


def is_plain_class(cls: Any) -> bool:
    """Whether pickle makes an instance by filling its `__dict__`, and runs none of its code."""
    new: Any = cls.__new__ if isinstance(cls, type) else None
    if new is not object.__new__ or inspect.isabstract(cls):
        return False
    own = [vars(base) for base in cls.__mro__[:-1]]
    if any(name in each for each in own for name in (*_INSTANCE_HOOKS, "__getattribute__")):
        return False
    if not all(inspect.isgetsetdescriptor(each["__dict__"]) for each in own if "__dict__" in each):
        return False
    try:
        set_class(_Plain(), cls)
    except TypeError:  # It has slots, or a base that is written in C.
        return False
    return True


def hashes_by_identity(cls: Any) -> bool:
    return cls.__hash__ is object.__hash__ and cls.__eq__ is object.__eq__


def is_plain_enum(cls: Any) -> bool:
    """Whether no opcode can run code of the class's own on one of its members."""
    is_enum = type(cls) is enum.EnumMeta and built_in_base(cls) in (object, int, str)
    if not is_enum or not _has_no_hooks(cls):
        return False
    return all(_MEMBER_HOOKS.isdisjoint(vars(each)) for each in cls._value2member_map_.values())


def is_plain_named_tuple(cls: Any) -> bool:
    """Whether `tuple` can make an instance, and no opcode can run code of the class's own on it."""
    if type(cls) is not type or not issubclass(cls, tuple) or not _has_no_hooks(cls):
        return False
    return str(getattr(cls.__new__, "__module__", "")).startswith("namedtuple_")


def _has_no_hooks(cls: type) -> bool:
    own = (base for base in cls.__mro__ if base.__module__ not in ("enum", "builtins"))
    return all(_MEMBER_HOOKS.isdisjoint(vars(base)) for base in own)
