"""The classes that were given to `archiver.register`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from archiver.errors import UsageError
from archiver.names import public

_T = TypeVar("_T")


class Registration(NamedTuple):
    save: Callable[[Any, str], object]
    load: Callable[[str], Any]


REGISTERED: dict[type, Registration] = {}


@public("archiver")
def register(
    cls: type[_T], *, save: Callable[[_T, str], object], load: Callable[[str], _T]
) -> None:
    """Save the instances of a class with the class's own functions, which write and read a folder.

    The registration also covers subclasses. A process that loads such an object must make the same
    call, and must pass `cls` in `trusted=`.

    Args:
        cls: The class.
        save: `save(obj, folder)` writes the object's files into an empty folder.
        load: `load(folder)` reads those files, and returns the object.

    Raises:
        UsageError: `cls` is not a class or is built in, or `save` or `load` is not callable.
    """
    if not isinstance(cls, type) or cls.__module__ == "builtins":
        raise UsageError(f"register takes a class that is not built in, not {cls!r}.")
    if not callable(save) or not callable(load):
        raise UsageError("register needs functions: save(obj, folder) and load(folder).")
    REGISTERED[cls] = Registration(save, load)
