"""Find out whether a class or a function can be saved by value, and then loaded elsewhere.

What the real pickler has written cannot be taken back, so the definition is first pickled with
no output. The trial calls no codec, since one may use up a stream, and it builds nothing.
"""

from __future__ import annotations

import enum
import inspect
import pickle
import sys
import types
from functools import partial
from typing import Any

from archiver.codecs.core import registry
from archiver.names import restore_names
from archiver.pickling.save.reducers import (
    NEW_OBJECT,
    Reduce,
    ReducingPickler,
    Reductions,
    with_items,
)


class Verdicts:
    """Remembers the trials of one stream."""

    def __init__(self, protocol: int) -> None:
        self._protocol = protocol
        self.reductions: Reductions = {}
        self._known: dict[int, tuple[Any, bool]] = {}  # Holds each object, to keep its id.

    def can_define(self, definition: Any) -> bool:
        if id(definition) not in self._known:
            try:
                trial = _Trial(self._protocol, self.reductions).run(definition)
                if trial.may_misplace_keys:
                    _TrialOfKeys(self._protocol, self.reductions).run(definition)
            except MemoryError:
                raise
            except Exception:
                self._known[id(definition)] = definition, False
            else:
                for each in (definition, *trial.defined):
                    self._known.setdefault(id(each), (each, True))
        return self._known[id(definition)][1]

    def clear(self) -> None:
        self._known.clear()


class _Nowhere:
    def write(self, data: Any) -> None:
        pass


class _End:
    """Follows a definition's state. From here on, a load has the whole class or function."""

    def __init__(self, definition: Any) -> None:
        self.definition = definition


class _Trial(ReducingPickler):
    def __init__(self, protocol: int, reductions: Reductions) -> None:
        super().__init__(_Nowhere(), protocol, reductions)
        self.defined: list[Any] = []
        self.may_misplace_keys = False
        self._unfinished: set[int] = set()

    def run(self, definition: Any) -> _Trial:
        try:
            pickle.Pickler.dump(self, definition)
        finally:
            restore_names(self)
            self.clear_memo()
            self._reducers.clear()
        return self

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is _End:
            self._unfinished.discard(id(obj.definition))
            return tuple, ()
        reduced = super().reducer_override(obj)
        if type(reduced) is not tuple:
            return reduced
        if type(obj) is not types.FunctionType and not issubclass(type(obj), type):
            self._check_instance(obj, *reduced)
        elif len(reduced) > 2:
            _check_definition(obj)
            self.defined.append(obj)
            self._unfinished.add(id(obj))
            return *reduced[:2], (reduced[2], _End(obj)), *reduced[3:]
        return reduced

    def _ordinary(self, registered: Reduce | None) -> Reduce:
        return partial(self._remember, super()._ordinary(registered))

    def _remember(self, reduce: Reduce, obj: Any) -> Any:
        reduced = with_items(reduce(obj), list)
        self._reductions[id(obj)] = obj, reduced
        return with_items(reduced, iter)

    def _can_define(self, definition: Any) -> bool:
        return True

    def _note_name(self, module: str, name: str) -> None:
        if module == "__main__":  # Such as a method under `lru_cache`.
            raise pickle.PicklingError("another process would not have this name")

    def _by_codec(self, cls: type, codec: registry.Reducer, fallback: Reduce) -> Reduce:
        return fallback if issubclass(cls, tuple) else _python_parts

    def _lacks(self, cls: type, method: str) -> bool:
        """Whether a load would not yet have given a class this method."""
        owner = next((base for base in cls.__mro__ if method in vars(base)), None)
        return id(owner) in self._unfinished and vars(owner)[method] is not None

    def _check_instance(self, obj: Any, make: Any, args: Any, state: Any = None, *_: Any) -> None:
        """Refuse an object inside its own class's definition, if it needs that class's methods."""
        cls = type(obj)
        if id(make) in self._unfinished and type(make) is types.FunctionType:
            raise pickle.PicklingError("a load would call a function that has no globals yet")
        # An exception is made again from its `args`, which its own `__init__` may not take.
        if make is cls and issubclass(cls, BaseException) and inspect.isfunction(cls.__init__):
            inspect.signature(cls.__init__).bind(obj, *args)
        if self._unfinished.isdisjoint(map(id, cls.__mro__)):
            return
        self.may_misplace_keys |= self._lacks(cls, "__hash__")
        if isinstance(obj, enum.Enum):
            return
        if make in NEW_OBJECT:
            too_early = len(args) > 1 and self._lacks(cls, "__new__")
        else:
            is_made = self._lacks(cls, "__init__") or self._lacks(cls, "__new__")
            too_early = is_made and not isinstance(obj, BaseException)
        if too_early or (state is not None and self._lacks(cls, "__setstate__")):
            raise pickle.PicklingError("a load would make an object before its class")


class _TrialOfKeys(_Trial):
    """Also looks into sets and dicts. That takes a call for every value, so it is seldom used."""

    def persistent_id(self, obj: Any) -> None:
        if issubclass(type(obj), dict | set | frozenset) and any(map(self._lacks_hash, obj)):
            raise pickle.PicklingError("a load would hash an object before its class is whole")

    def _lacks_hash(self, key: Any) -> bool:
        if self._lacks(type(key), "__hash__"):
            return True
        return isinstance(key, tuple | frozenset) and any(map(self._lacks_hash, key))


def _python_parts(obj: Any) -> Any:
    """Reduce an object that has a codec to its class, and to any objects in its array."""
    numpy = sys.modules.get("numpy")
    holds_objects = numpy and isinstance(obj, numpy.ndarray) and obj.dtype.hasobject
    is_script_s = type(obj).__module__ == "__main__"
    return tuple, (), [type(obj) if is_script_s else None, obj.tolist() if holds_objects else None]


def _check_definition(definition: Any) -> None:
    if type(definition).__module__ == "_ctypes":
        raise pickle.PicklingError("the layout of a class of ctypes is not in its attributes")
    # An Enum, unlike other classes, cannot be made without a call of `__init_subclass__`.
    if isinstance(definition, enum.EnumMeta):
        hook = super(definition, definition).__init_subclass__  # type: ignore[arg-type]
        if inspect.ismethod(hook):
            inspect.signature(hook).bind()
