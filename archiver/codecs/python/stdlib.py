"""The standard library's data types: their rules, and reducers where pickle's own will not do."""

from __future__ import annotations

import argparse
import array
import collections
import copyreg
import datetime
import decimal
import fractions
import os
import pathlib
import random
import re
import sys
import types
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, NoReturn

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule, check_attributes, expect, kind_rules, set_attributes
from archiver.codecs.core.saver import Saver

_PATHS: dict[str, type[pathlib.PurePath]] = {
    "Path": pathlib.Path,
    "PurePath": pathlib.PurePath,
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
    "PosixPath": pathlib.PurePosixPath if os.name == "nt" else pathlib.PosixPath,
    "WindowsPath": pathlib.WindowsPath if os.name == "nt" else pathlib.PureWindowsPath,
}
_LONG_TEXT = 1024
"""Any number of calls can share one text, so the copies of a longer one are counted."""
_PATH_BYTES_PER_CHARACTER = 32


def _reduce_path(path: pathlib.PurePath, saver: Saver) -> Any:
    # Python 3.13 pickles paths by a private module's name, which other versions lack.
    name = type(path).__name__
    return (kinds.path, (name, str(path))) if _PATHS.get(name) is type(path) else NotImplemented


def _reduce_zone(zone: zoneinfo.ZoneInfo, saver: Saver) -> Any:
    if type(zone) is not zoneinfo.ZoneInfo:
        return NotImplemented
    return kinds.zoneinfo, zone.__reduce__()[1]  # The key, and whether it came from the cache.


def _reduce_tuple(value: tuple[Any, ...], saver: Saver) -> Any:
    """Mark a named tuple as such, so that it can be listed and selected without its class."""
    fields = getattr(type(value), "_fields", None)
    if type(fields) is not tuple or type(value) in copyreg.dispatch_table:
        return NotImplemented
    reduced: Any = value.__reduce_ex__(4)
    make, args, *rest = reduced
    state = rest.pop(0) if rest else None
    plain = make is copyreg.__newobj__ and len(args) == len(value) + 1  # type: ignore[attr-defined]
    plain = plain and not any(rest) and not hasattr(value, "__setstate__")
    if (
        not plain
        or type(state) not in (dict, type(None))
        or any(a is not b for a, b in zip(args[1:], value))
    ):
        return NotImplemented
    return kinds.named_tuple, (type(value), fields, *value), state


def _named_tuple(loader: Loader, cls: Any, fields: Any, *items: Any) -> Any:
    require(issubclass(cls, tuple) and hasattr(cls, "_fields"), "not a named tuple")
    return cls.__new__(cls, *items)


def _method(loader: Loader, function: Any, owner: Any) -> types.MethodType:
    """No function is on the allow-list, so the caller has trusted any function that gets here."""
    require(not loader.restricted or type(function) is types.FunctionType, "not a function")
    return types.MethodType(function, owner)


def _zone(loader: Loader, key: Any, cached: Any = True) -> zoneinfo.ZoneInfo:
    make = zoneinfo.ZoneInfo if cached else zoneinfo.ZoneInfo.no_cache
    return make(expect(key, str))


def _main_class(loader: Loader, *args: Any) -> NoReturn:
    raise ValueError("the manifest does not say that the stream has classes of __main__")


def _typed(cls: Any, *accepted: Any, **options: Any) -> Rule:
    """Return a rule for a constructor, given the types that each argument may have.

    No argument is iterated unless it is a real container: `list(range(10**12))` is not data.
    """

    def build(loader: Loader, *args: Any) -> Any:
        if len(args) > len(accepted):
            raise ValueError(f"too many arguments for {cls.__name__}")
        if False in map(isinstance, args, accepted):
            raise ValueError(f"bad arguments for {cls.__name__}")
        return cls(*args)

    return Rule(build, cls, **options)


def _packed(cls: Any, *accepted: Any) -> Rule:
    """Like `_typed`, for a class that pickles as bytes. That call takes a fast path."""
    checked: Any = _typed(cls, bytes | str, *accepted).build

    def build(loader: Loader, data: Any, *rest: Any) -> Any:
        return cls(data) if type(data) is bytes and not rest else checked(loader, data, *rest)

    return Rule(build, cls)


def _attribute_holder(cls: Any) -> Rule:
    return Rule(lambda loader: cls.__new__(cls), cls, set_attributes)


def _binary(cls: type) -> Callable[..., Any]:
    def build(loader: Loader, data: Any = b"", encoding: Any = None) -> Any:
        if encoding is None:
            return cls(expect(data, bytes))
        require(encoding in ("latin1", "latin-1"), "only Latin-1 spells bytes in a pickle")
        return cls(expect(data, str), "latin-1")

    return build


def _singleton_type(loader: Loader, value: Any) -> type:
    require(value is None or value is ... or value is NotImplemented, "type() of an object")
    return type(value)


def _fraction(loader: Loader, *args: Any) -> fractions.Fraction:
    if len(args) == 1:  # Fraction("1e999999999") would take hours.
        require(re.fullmatch(r"-?\d+(/\d+)?", expect(args[0], str)), "bad fraction")
        return fractions.Fraction(args[0])
    return fractions.Fraction(*(expect(number, int) for number in args))


def _array(loader: Loader, cls: Any, typecode: Any, machine_format: Any, data: Any) -> Any:
    require(cls is array.array, "not an array")
    return array._array_reconstructor(cls, typecode, machine_format, data)  # type: ignore[attr-defined]


def _c_data(loader: Loader, cls: Any, state: Any) -> Any:
    """No class of ctypes is on the allow-list, so the caller has trusted any that gets here."""
    module: Any = sys.modules.get("_ctypes")
    base: Any = module.Structure.__base__ if module else ()
    require(isinstance(cls, type) and issubclass(cls, base), "not a class of ctypes")
    attributes, data = expect(state, tuple)
    value = cls.__new__(cls)
    base.__reduce__(value)  # It raises for a class whose bytes hold a pointer.
    require(len(expect(data, bytes)) == module.sizeof(value), "bad size")
    check_attributes(loader, value, attributes)
    value.__setstate__(attributes, data)
    return value


def _uuid_state(loader: Loader, blank: uuid.UUID, state: Any) -> uuid.UUID:
    safety = uuid.SafeUUID(expect(state, dict).get("is_safe"))
    return uuid.UUID(int=expect(state["int"], int), is_safe=safety)


def _text_state(loader: Loader, text: collections.UserString, state: Any) -> Any:
    """Its hash is that of its data, so data that led back to it would be hashed without end."""
    data = expect(state, dict).get("data", "")
    require(isinstance(data, str) or not loader.restricted, "its data is not text")
    return set_attributes(loader, text, state)


def _random_state(loader: Loader, generator: random.Random, state: Any) -> random.Random:
    generator.setstate(expect(state, tuple))
    return generator


def _path_rule(cls: type[pathlib.PurePath]) -> Rule:
    return Rule(lambda loader, *parts: cls(*(_path_text(loader, part) for part in parts)), cls)


def _path_text(loader: Loader, text: Any) -> Any:
    if type(text) is not str or len(text) > _LONG_TEXT:
        loader.count_copy(_PATH_BYTES_PER_CHARACTER * len(expect(text, str)))
    return text


def _decimal(loader: Loader, text: Any = "0") -> decimal.Decimal:
    if type(text) is not str or len(text) > _LONG_TEXT:
        loader.count_copy(len(expect(text, str)))
    return decimal.Decimal(text)


_ZONE = datetime.tzinfo | None
_CONTAINER = (list, tuple)
_FACTORY = (Callable, type(None))

REDUCERS = {pathlib.PurePath: _reduce_path, zoneinfo.ZoneInfo: _reduce_zone, tuple: _reduce_tuple}

RULES = {
    **kind_rules(
        main_class=_main_class,
        method=_method,
        path=lambda loader, name, text: _PATHS[name](_path_text(loader, text)),
        zoneinfo=_zone,
    ),
    f"{kinds.PREFIX}named_tuple": Rule(_named_tuple, set_state=set_attributes),
    **{f"builtins.{c.__name__}": _typed(c, (int, float, str)) for c in (bool, float, int, str)},
    "builtins.dict": _typed(dict, (dict, *_CONTAINER), pairs=True),
    "builtins.list": _typed(list, _CONTAINER, items=True),
    "builtins.tuple": _typed(tuple, _CONTAINER),
    **{
        f"{module}.{name}": _path_rule(cls)
        for module in ("pathlib", "pathlib._local")
        for name, cls in _PATHS.items()
    },
    "_codecs.encode": Rule(_binary(bytes)),
    "_ctypes._unpickle": Rule(_c_data),
    "argparse.Namespace": _attribute_holder(argparse.Namespace),
    "array._array_reconstructor": Rule(_array),
    "array.array": _typed(array.array, str, list | bytes),
    "builtins.Ellipsis": Rule(value=...),
    "builtins.NotImplemented": Rule(value=NotImplemented),
    "builtins.bytearray": Rule(_binary(bytearray), bytearray),
    "builtins.bytes": Rule(_binary(bytes), bytes),
    "builtins.complex": _typed(complex, float, float),
    "builtins.frozenset": _typed(frozenset, (*_CONTAINER, frozenset)),
    "builtins.object": _typed(object),
    "builtins.range": _typed(range, int, int, int),
    "builtins.set": _typed(set, _CONTAINER),
    "builtins.slice": _typed(slice, object, object, object),
    "builtins.type": Rule(_singleton_type, type),
    "collections.ChainMap": _attribute_holder(collections.ChainMap),
    "collections.Counter": _typed(collections.Counter, dict),
    "collections.OrderedDict": _typed(
        collections.OrderedDict, list, set_state=set_attributes, pairs=True
    ),
    "collections.UserDict": _attribute_holder(collections.UserDict),
    "collections.UserList": _attribute_holder(collections.UserList),
    "collections.UserString": Rule(
        lambda loader, text="": collections.UserString(expect(text, str)),
        collections.UserString,
        _text_state,
    ),
    "collections.defaultdict": _typed(collections.defaultdict, _FACTORY, pairs=True),
    "collections.deque": _typed(collections.deque, _CONTAINER, int | None, items=True),
    "datetime.date": _packed(datetime.date),
    "datetime.datetime": _packed(datetime.datetime, _ZONE),
    "datetime.time": _packed(datetime.time, _ZONE),
    "datetime.timedelta": _typed(datetime.timedelta, int, int, int),
    "datetime.timezone": _typed(datetime.timezone, datetime.timedelta, str),
    "decimal.Decimal": Rule(_decimal, decimal.Decimal),
    "fractions.Fraction": Rule(_fraction, fractions.Fraction),
    "random.Random": _typed(random.Random, set_state=_random_state),
    "types.SimpleNamespace": _attribute_holder(types.SimpleNamespace),
    "uuid.UUID": Rule(lambda loader: uuid.UUID(int=0), uuid.UUID, _uuid_state),
    "zoneinfo.ZoneInfo": Rule(_zone, zoneinfo.ZoneInfo),
}
