"""cloudpickle, for workers that never import the caller's script, and for named tables' values.

A pickle that defines a class or a function ends, after its STOP, with a line feed, and then with
the writer's version of Python if it holds bytecode. That is format: see `docs/tables.md`.
"""

from __future__ import annotations

import io
import pickle
import sys
import types
import weakref
from functools import partial
from operator import itemgetter
from typing import Any

import cloudpickle

from archiver import kinds
from archiver.errors import UnsupportedVersionError, printable
from archiver.names import find_in_main, restore_names, use_public_name

_MAKERS = ("_make_skeleton_class", "_make_skeleton_enum")
_IN_SCRIPT = "__main__."
"""Begins the id by which cloudpickle knows a class, if the script has that class by its name."""
_FILL = "_class_setstate"
_STOP = ord(pickle.STOP)
_PYTHON = b"%d.%d" % sys.version_info[:2]

_own: weakref.WeakSet[type] = weakref.WeakSet()
_rebuilt: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes that this process has defined and sent, and those that it has only received."""


class Pickler(cloudpickle.Pickler):
    """Each writes one pickle."""

    _ending = b""

    def __init__(self, file: Any, protocol: int) -> None:
        super().__init__(file, protocol)
        self._file = file

    def dump(self, obj: Any) -> None:
        try:
            super().dump(obj)
        finally:
            restore_names(self)
        self._file.write(self._ending)

    def reducer_override(self, obj: Any) -> Any:
        use_public_name(obj, self)
        reduced = self._reduce_definition(obj)
        if type(obj) is types.CodeType:
            self._ending = b"\n" + _PYTHON
        elif reduced is not NotImplemented:
            self._ending = self._ending or b"\n"
        if isinstance(obj, type) and reduced is not NotImplemented and obj not in _rebuilt:
            _own.add(obj)
            if reduced[0].__name__ in _MAKERS and find_in_main(obj.__qualname__) is obj:
                make, (*arguments, tracker, extra), *rest = reduced
                marked = f"{_IN_SCRIPT}{obj.__qualname__} {tracker}"
                return make, (*arguments, marked, extra), *rest
        return reduced

    def _reduce_definition(self, obj: Any) -> Any:
        # In a process that multiprocessing has spawned, the script goes by this name, and
        # cloudpickle takes it for a module that others can import.
        if isinstance(obj, type | types.FunctionType) and obj.__module__ == "__mp_main__":
            if isinstance(obj, type):
                return cloudpickle.cloudpickle._dynamic_class_reduce(obj)
            return self._dynamic_function_reduce(obj)
        return super().reducer_override(obj)


class ValuePickler(Pickler):
    """Keeps the definition of a script's class apart, so that a script which has it needs none."""

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        is_defined = reduced is not NotImplemented and reduced[0].__name__ in _MAKERS
        if is_defined and (name := _name_in_script(reduced[1])):
            return kinds.script_class, (name, dumps(obj, self.proto))
        return reduced


def dumps(obj: Any, protocol: int = pickle.HIGHEST_PROTOCOL, how: type[Pickler] = Pickler) -> bytes:
    file = io.BytesIO()
    how(file, protocol).dump(obj)
    return file.getvalue()


def loads(data: bytes) -> Any:
    """Like `pickle.loads`, but leave alone a class that comes back to where it was defined.

    cloudpickle would reset its attributes, and give its methods a frozen copy of their globals.
    """
    if data[-1] == _STOP:
        return pickle.loads(data)
    if (python := data[data.rindex(b"\n") + 1 :]) not in (b"", _PYTHON):  # It would crash.
        raise UnsupportedVersionError(
            f"a table's value holds a function or a class as bytecode of Python "
            f"{printable(python.decode('latin-1'), 20)}, and this is {_PYTHON.decode()}. Read it "
            "under that version. A script that defines the class can also copy the table, with "
            "session.parallelize(table, include_key=True)."
        )
    return _Unpickler(io.BytesIO(data)).load()


def loads_each(pickles: list[bytes]) -> list[Any]:
    """Load many small pickles. One look at all their ends spares a call for each."""
    are_bare = {_STOP}.issuperset(map(itemgetter(-1), pickles))
    return list(map(pickle.loads if are_bare else loads, pickles))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name in _MAKERS and module.startswith("cloudpickle."):
            return partial(_make, found)
        if found is kinds.script_class:
            return _script_class
        return (
            _fill if name == _FILL and found is cloudpickle.cloudpickle._class_setstate else found
        )


def _name_in_script(arguments: tuple[Any, ...]) -> str:
    """Take the arguments of one of `_MAKERS`. Return nothing for a class that has no such name."""
    tracker = arguments[-2] or ""
    return tracker[len(_IN_SCRIPT) :].partition(" ")[0] if tracker.startswith(_IN_SCRIPT) else ""


def _script_class(name: str, definition: bytes) -> type:
    return find_in_main(name) or loads(definition)


def _make(make: Any, *arguments: Any) -> type:
    """As in an archive, the running script's class takes the place of one of its name."""
    if (name := _name_in_script(arguments)) and (cls := find_in_main(name)):
        _own.add(cls)
        return cls
    return make(*arguments)


def _fill(cls: type, state: Any) -> None:
    if cls not in _own:
        _rebuilt.add(cls)
        cloudpickle.cloudpickle._class_setstate(cls, state)
