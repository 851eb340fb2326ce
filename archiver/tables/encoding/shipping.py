"""cloudpickle, for workers that never import the caller's script, and for named tables' values.

A pickle that defines a class or a function ends, after its STOP, with a line feed, and then with
the writer's version of Python if it holds bytecode. That is part of the format: see
`docs/table-storage.md`.
"""

from __future__ import annotations

import io
import pickle
import sys
import types
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from operator import itemgetter
from typing import Any

import cloudpickle

from archiver import kinds
from archiver.errors import MissingLibraryError, UnsupportedVersionError, printable
from archiver.names import find_in_main, is_in_main, restore_names, use_public_name
from archiver.pickling.load import classes
from archiver.pickling.save.classes import completed, is_definition

_IN_SCRIPT = "__main__."
"""Begins the id by which cloudpickle knows a class, if the script has that class by its name."""
_STOP = ord(pickle.STOP)
_PYTHON = b"%d.%d" % sys.version_info[:2]

_copies: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes that this process knows only from the pickles of tables."""
_in_task = ContextVar("in_task", default=False)


@contextmanager
def in_task() -> Iterator[None]:
    """Let loads update `_copies`. A worker outlives an operator, and the script may change."""
    token = _in_task.set(True)
    try:
        yield
    finally:
        _in_task.reset(token)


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
        if not is_definition(reduced):
            return reduced
        make, (*arguments, tracker, extra), *rest = completed(obj, reduced)
        if find_in_main(name := obj.__qualname__) is obj:
            tracker = f"{_IN_SCRIPT}{name} {tracker}"
        return make, (*arguments, tracker, extra), *rest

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
        if is_definition(reduced) and (name := _name_in_script(reduced[1])):
            return kinds.script_class, (name, _definition(obj, self.proto))
        if type(obj) is types.FunctionType and is_in_main(obj) and not _definition(obj, self.proto):
            return NotImplemented
        return reduced


def _definition(obj: Any, protocol: int) -> bytes:
    """Return the pickle of a script's class or function, or nothing if only its name can go."""
    try:
        return dumps(obj, protocol)
    except MemoryError:
        raise
    except Exception:
        return b""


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
        try:
            found = classes.stand_in(super().find_class(module, name))
        except AttributeError:
            if module != "__main__":
                raise
            raise _not_in_script(name) from None
        if name in classes.MAKERS and module.startswith("cloudpickle."):
            return partial(_make, found)
        if found is kinds.script_class:
            return _script_class
        return _fill if found is classes.fill else found


def _name_in_script(arguments: tuple[Any, ...]) -> str:
    """Take the arguments of one of a maker. Return nothing for a class that has no such name."""
    tracker = arguments[-2] or ""
    return tracker[len(_IN_SCRIPT) :].partition(" ")[0] if tracker.startswith(_IN_SCRIPT) else ""


def _script_class(name: str, definition: bytes) -> type:
    if (cls := find_in_main(name)) is not None:
        return cls
    if not definition:
        raise _not_in_script(name)
    return loads(definition)


def _not_in_script(name: str) -> MissingLibraryError:
    return MissingLibraryError(
        f"a table's value or function needs {printable(name, 120)} from the script that wrote it, "
        "and this process does not have it. Only its name could be saved. Define it in this "
        "script to read the values. Workers never run the script: for them, move it to a module."
    )


def _make(make: Any, *arguments: Any) -> type:
    """As in an archive, the running script's class takes the place of one of its name."""
    if (name := _name_in_script(arguments)) and (cls := find_in_main(name)) is not None:
        return cls
    return make(*arguments)


def _fill(cls: type, state: Any) -> None:
    if classes.is_empty(cls):
        _copies.add(cls)
        classes.fill(cls, state)
    elif cls in _copies and _in_task.get():
        classes.overwrite(cls, state)
