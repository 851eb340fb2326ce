"""Choose how each object is pickled: by a codec, by value, by name, or by its own `__reduce__`."""

from __future__ import annotations

import copyreg
import dataclasses
import io
import pickle
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import cloudpickle

from archiver import kinds
from archiver.codecs.core import registry, table
from archiver.names import is_in_main, is_private, module_of, use_public_name
from archiver.pickling.load.classes import is_importable
from archiver.pickling.save import classes

Reduce = Callable[[Any], Any]
Reductions = dict[int, tuple[Any, Any]]
"""By its id, each object that a trial has reduced, and the result. So `__reduce__` runs once."""

NEW_OBJECT = (copyreg.__newobj__, copyreg.__newobj_ex__)  # type: ignore[attr-defined]


class ReducingPickler(cloudpickle.Pickler):
    """The base of the pickler that writes the stream, and of the one that tries a definition."""

    def __init__(self, file: Any, protocol: int, reductions: Reductions) -> None:
        super().__init__(file, protocol)
        self._reductions = reductions
        self._reducers: dict[type, Reduce] = {}

    def reducer_override(self, obj: Any) -> Any:
        reducer = self._reducers.get(type(obj))
        if reducer is None:
            reducer = self._reducers[type(obj)] = self._choose_reducer(type(obj))
        return reducer(obj)

    def _by_codec(self, cls: type, codec: registry.Reducer, fallback: Reduce) -> Reduce:
        """Return the reducer for a class that has a codec."""
        raise NotImplementedError

    def _can_define(self, definition: Any) -> bool:
        """Whether to save a class or a function by value, where there is a choice."""
        raise NotImplementedError

    def _note_name(self, module: str, name: str) -> None:
        """Called for each object that is saved by name."""
        raise NotImplementedError

    def _choose_reducer(self, cls: type) -> Reduce:
        if issubclass(cls, type) or cls is types.FunctionType:
            return self._reduce_definition
        if cls is types.MethodType:
            return self._reduce_method
        if cls is io.TextIOWrapper and cls not in copyreg.dispatch_table:
            return _reduce_text_file
        if cls is type(dataclasses.MISSING):
            return self._ordinary(_reduce_missing)
        reducers = copyreg.dispatch_table if cls is io.TextIOWrapper else self.dispatch_table
        fallback = self._ordinary(reducers.get(cls))
        of_class = copyreg.dispatch_table.get(type(cls))
        if of_class and not is_in_main(cls) and not isinstance(of_class(cls), str):
            fallback = partial(_without_new_object, fallback)
        package = str(cls.__module__).partition(".")[0]
        codec = registry.reducer(cls)
        names_itself = codec is None and cls.__reduce__ is object.__reduce__
        if names_itself and is_private(module_of(cls), cls.__qualname__):
            return _refuse_our_own
        if codec is None or (
            cls in copyreg.dispatch_table and package not in table.REDUCER_MODULES
        ):
            return fallback
        return self._by_codec(cls, codec, fallback)

    def _ordinary(self, registered: Reduce | None) -> Reduce:
        """Return the reducer that does what pickle would. It runs for most objects."""
        reductions, protocol = self._reductions, self.proto

        def reduce(obj: Any) -> Any:
            if reductions and id(obj) in reductions:
                reduced = with_items(reductions[id(obj)][1], iter)
            else:
                reduced = registered(obj) if registered else obj.__reduce_ex__(protocol)
            if isinstance(reduced, str):
                self._record(obj, reduced)
            return reduced

        return reduce

    def _reduce_definition(self, obj: Any) -> Any:
        in_main = is_in_main(obj)
        registered = copyreg.dispatch_table.get(type(obj)) if isinstance(obj, type) else None
        if registered and not in_main:
            return self._ordinary(registered)(obj)
        if in_main and not self._can_define(obj):
            self._record(obj, obj.__qualname__)
            return obj.__qualname__
        # cloudpickle takes SimpleNamespace for one of the interpreter's types that have no name,
        # and fails on a class that cannot be hashed.
        by_name = obj is types.SimpleNamespace or (type(obj).__hash__ is None and not in_main)
        reduced: Any = NotImplemented if by_name else super().reducer_override(obj)
        if reduced is NotImplemented:
            use_public_name(obj, self)
            self._record(obj, obj.__qualname__)
        return classes.completed(obj, reduced) if classes.is_definition(reduced) else reduced

    def _reduce_method(self, method: Any) -> Any:
        owner, function = method.__self__, method.__func__
        name = getattr(function, "__name__", "")
        # The function of a classmethod has no name of its own to go by.
        by_name = isinstance(owner, type) and (
            is_importable(owner) or (is_in_main(owner) and not self._can_define(owner))
        )
        if not by_name and type(function) is types.FunctionType:
            has_name = is_importable(function) or is_in_main(function)
            by_name = not has_name and not self._can_define(function)
        if by_name and getattr(owner, name, None) == method:
            return getattr, (owner, name)
        return kinds.method, (function, owner)

    def _record(self, obj: Any, name: str) -> None:
        module = pickle.whichmodule(obj, name)  # type: ignore[attr-defined]
        if is_private(module, name):
            _refuse_our_own(obj)
        self._note_name(module, name)


def with_items(reduced: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert the two iterators that a reducer may return, of a list's items and of a dict's."""
    if type(reduced) is not tuple or len(reduced) < 4:
        return reduced
    items = (None if each is None else convert(each) for each in reduced[3:5])
    return *reduced[:3], *items, *reduced[5:]


def _without_new_object(reduce: Reduce, obj: Any) -> Any:
    """Avoid the opcode NEWOBJ. The parser cannot know that a metaclass's reducer gives a class."""
    reduced = reduce(obj)
    if type(reduced) is tuple and reduced[0] in NEW_OBJECT:
        return partial(reduced[0]), *reduced[1:]
    return reduced


def _refuse_our_own(obj: Any) -> NoReturn:
    """Such an object may also hold credentials, or a signing key."""
    raise TypeError("it is an internal object of archiver, which a later release may not have")


def _reduce_text_file(file: Any) -> Any:
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name):
            return getattr, (sys, name)
    # cloudpickle would quietly turn it into a StringIO.
    raise TypeError("an open file cannot be saved")


def _reduce_missing(obj: Any) -> Any:
    """`dataclasses` knows MISSING by its identity. cloudpickle and release 1.0.0 load copies."""
    return "MISSING" if obj is dataclasses.MISSING else obj.__reduce_ex__(2)
