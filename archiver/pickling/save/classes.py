"""Add to cloudpickle's definition of a class what it leaves out.

The additions go where cloudpickle ignores them: in its maker's `extra` argument, and in the second
half of the state. `pickling/load/classes.py` reads them. They are format: see `docs/format.md`.
"""

from __future__ import annotations

import enum
import types
from typing import Any

from archiver.pickling.load.classes import MAKERS, built_in_base
from archiver.pickling.parse.graph import IMMUTABLE

_SET_BY_ENUM = frozenset({"_name_", "_value_", "__objclass__", "_sort_order_", "_inverted_"})
_SET_BY_TYPE = frozenset({"__dict__", "__doc__", "__module__", "__weakref__"})


def is_definition(reduced: Any) -> bool:
    """Whether cloudpickle has reduced a class to its definition."""
    return type(reduced) is tuple and getattr(reduced[0], "__name__", "") in MAKERS


def completed(cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Take cloudpickle's definition of a class, and return one that rebuilds it exactly."""
    make, arguments, (attributes, _), *rest = reduced
    slots = [name for name, each in vars(cls).items() if _is_slot(cls, each)]
    for name in slots:  # cloudpickle goes by `__slots__`, and so misses a mangled `__name`.
        attributes.pop(name, None)
    if isinstance(cls, enum.EnumMeta):
        arguments = (*arguments[:-1], _enum_shape(cls))
        return make, arguments, (attributes, _enum_state(cls)), *rest
    namespace = arguments[3]
    namespace["__qualname__"] = cls.__qualname__
    # A base such as `typing.NamedTuple` is replaced by another, and sets the slots itself.
    if "__slots__" in vars(cls) and types.resolve_bases(arguments[2]) == cls.__bases__:
        special = [name for name in ("__dict__", "__weakref__") if name in vars(cls)]
        namespace["__slots__"] = (*slots, *(name for name in special if name not in namespace))
    attributes |= _taken_for_inherited(cls, {*attributes, *slots, *_SET_BY_TYPE})
    return make, arguments, (attributes, {}), *rest


def _is_slot(cls: type, member: Any) -> bool:
    return type(member) is types.MemberDescriptorType and member.__objclass__ is cls


def _taken_for_inherited(cls: type, known: set[str]) -> dict[str, Any]:
    """Return the attributes that cloudpickle drops because some base has the same value.

    An earlier base may have another value, and a base's `__init_subclass__` may set one.
    """
    found = {}
    for name, value in vars(cls).items():
        inherited = (vars(base)[name] for base in cls.__mro__[1:] if name in vars(base))
        if name not in known and (type(value) in IMMUTABLE or next(inherited, value) is not value):
            found[name] = value
    found.pop("_abc_impl", None)
    found.pop("__annotate_func__", None)
    return found


def _enum_shape(cls: Any) -> dict[str, Any]:
    """Describe each member and alias, so that a load need not call `__new__` or `__init__`."""
    shape: dict[str, Any] = {}
    if type(cls) is not type(cls.__bases__[-1]):
        shape["metaclass"] = type(cls)
    has_slots = any(_is_slot(each, slot) for each in cls.__mro__ for slot in vars(each).values())
    members = [(name, each._value_, _data(each)) for name, each in cls._member_map_.items()]
    if not has_slots and all(data is not None for _, _, data in members):
        shape["members"] = members
    return shape


def _data(member: Any) -> tuple[Any, ...] | None:
    """Return the arguments from which its built-in base makes a member, if they are known."""
    base: Any = built_in_base(type(member))
    if base in (int, float, complex, str, bytes, tuple):
        return base.__getnewargs__(member)
    if base is frozenset or base.__module__ in ("datetime", "decimal"):
        return base.__reduce__(member)[1]
    return () if base is object else None


def _enum_state(cls: Any) -> dict[str, Any]:
    members = cls._member_map_
    attributes = {
        name: {key: value for key, value in vars(member).items() if key not in _SET_BY_ENUM}
        for name, member in members.items()
        if member._name_ == name
    }
    other_values = [
        (value, member._name_)
        for value, member in cls._value2member_map_.items()
        if value is not member._value_ and member._name_ in members
    ]
    return {"member_attributes": attributes, "other_values": other_values}
