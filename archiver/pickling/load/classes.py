"""Rebuild a class that was saved by value. These functions stand in for cloudpickle's.

Invariant: a class that is alive in this process is returned as it is. cloudpickle would reset its
attributes, and give its methods a frozen copy of their variables.
"""

from __future__ import annotations

import abc
import enum
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle

MAKERS = ("_make_skeleton_class", "_make_skeleton_enum")
FILL = "_class_setstate"
_HEAP_TYPE = 1 << 9

_filling = threading.RLock()
_empty: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
"""The classes that a load has made and none has filled, as when that load failed half way."""


def stand_in(found: Any) -> Any:
    """Return what a load calls in place of a trusted name's object: mostly, that object."""
    if type(found) is not types.FunctionType or "cloudpickle" not in str(found.__module__):
        return found
    if found.__name__ in MAKERS:
        return partial(_make, found)
    return fill if found.__name__ == FILL else found


def built_in_base(cls: type) -> type:
    return next(base for base in cls.__mro__ if not base.__flags__ & _HEAP_TYPE)


def is_importable(definition: Any) -> bool:
    """Whether cloudpickle saves a class or a function by name."""
    return cloudpickle.cloudpickle._should_pickle_by_reference(definition)


def is_empty(cls: type) -> bool:
    return id(cls) in _empty


def _make(original: Any, *arguments: Any) -> type:
    *definition, tracker_id, extra = arguments
    library = original.__globals__  # A library's private copy of cloudpickle has its own tracker.
    cls = library["_DYNAMIC_CLASS_TRACKER_BY_ID"].get(tracker_id)
    if cls is None:
        if original.__name__ == "_make_skeleton_class":
            cls = _new_class(*definition)
        else:
            cls = _new_enum(extra or {}, *definition)
        _empty[id(cls)] = cls
    return library["_lookup_class_or_track"](tracker_id, cls)


def fill(cls: type, state: tuple[dict[str, Any], dict[str, Any]]) -> type:
    """Give a class its attributes, if it is new."""
    with _filling:
        if is_empty(cls):
            overwrite(cls, state)
            del _empty[id(cls)]
    return cls


def overwrite(cls: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    attributes, of_members = state
    members = cls._member_map_ if isinstance(cls, enum.EnumMeta) else {}
    set_attribute = _from_library(type(cls).__mro__, "__setattr__")
    # Setting `__module__` deletes `__firstlineno__`, from Python 3.13.
    for name in sorted(attributes, key=lambda name: name != "__module__"):
        if name != "_abc_impl" and name not in members:
            set_attribute(cls, name, attributes[name])
    for subclass in attributes.get("_abc_impl") or ():
        abc.ABCMeta.register(cls, subclass)
    for name, own in of_members.get("member_attributes", {}).items():
        vars(members[name]).update(own)
    for value, name in of_members.get("other_values", ()):
        cls._value2member_map_.setdefault(value, members[name])


def _is_from_library(cls: type) -> bool:
    return is_importable(cls) and cls.__module__ != "__mp_main__"


def _from_library(mro: Iterable[type], name: str) -> Any:
    """Return the first definition of a hook that is not the script's own."""
    return next(vars(cls)[name] for cls in mro if name in vars(cls) and _is_from_library(cls))


def _script_defines(classes: Iterable[type], *names: str) -> bool:
    return any(name in vars(cls) and not _is_from_library(cls) for cls in classes for name in names)


def _new_class(metaclass: type, name: str, bases: Any, namespace: dict[str, Any]) -> type:
    """Make an empty class.

    The hooks of a class statement would see no body and no keywords. So the script's hooks are not
    run: what they did is in the saved attributes. A library's hooks are tried, since they may
    register the class with that library.
    """
    resolved = types.resolve_bases(bases)
    ancestors = [each for base in resolved for each in base.__mro__]
    has_own_hooks = _script_defines(ancestors, "__init_subclass__") or _script_defines(
        metaclass.__mro__, "__prepare__", "__new__", "__init__"
    )
    plain = (vars(type)["__new__"], vars(abc.ABCMeta)["__new__"])
    if not has_own_hooks or _from_library(metaclass.__mro__, "__new__") not in plain:
        with suppress(Exception):
            return types.new_class(
                name, bases, {"metaclass": metaclass}, lambda body: body.update(namespace)
            )
    original_bases = {} if resolved is bases else {"__orig_bases__": bases}
    cls = _without_hooks(metaclass, name, resolved, {**namespace, **original_bases})
    if has_own_hooks:
        with suppress(Exception):
            _from_library(cls.__mro__[1:], "__init_subclass__").__get__(None, cls)()
    return cls


class _Catcher:
    """`type.__new__` calls `__set_name__` on a finished class, just before `__init_subclass__`."""

    cls: type | None = None

    def __set_name__(self, cls: type, name: str) -> None:
        self.cls = cls
        raise LookupError


def _without_hooks(metaclass: Any, name: str, bases: Any, namespace: dict[str, Any]) -> type:
    catcher, attribute = _Catcher(), "_archiver_catcher"
    try:
        type.__new__(metaclass, name, bases, {attribute: catcher, **namespace})
    except Exception:
        if catcher.cls is None:
            raise
    assert catcher.cls is not None
    type.__delattr__(catcher.cls, attribute)
    if issubclass(metaclass, abc.ABCMeta):
        abc._abc_init(catcher.cls)  # type: ignore[attr-defined]
    return catcher.cls


def _new_enum(
    extra: dict[str, Any],
    bases: tuple[type, ...],
    name: str,
    qualified_name: str,
    values: dict[str, Any],
    module: str,
) -> type:
    metaclass = extra.get("metaclass", type(bases[-1]))
    body = _from_library(metaclass.__mro__, "__prepare__").__get__(None, metaclass)(name, bases)
    body["__module__"], body["__qualname__"] = module, qualified_name
    if members := extra.get("members"):
        body["__new__"], body["__init__"] = _member_maker(members), lambda *_: None
        values = {member[0]: number for number, member in enumerate(members)}
    for member_name, value in values.items():
        body[member_name] = value
    cls = _from_library(metaclass.__mro__, "__new__")(metaclass, name, bases, body)
    for temporary in ("__init__", "__new_member__") if members else ():
        if temporary in vars(cls):
            type.__delattr__(cls, temporary)
    return cls


def _member_maker(members: list[tuple[str, Any, tuple[Any, ...]]]) -> Callable[..., Any]:
    remaining = iter(members)

    def new_member(cls: type, *_: Any) -> Any:
        _name, value, data = next(remaining)
        member: Any = built_in_base(cls).__new__(cls, *data)
        vars(member)["_value_"] = value
        return member

    return new_member
