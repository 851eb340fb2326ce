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
    """Archive instances of `cls`, and of its subclasses, through their own folder format.

    `save(obj, folder)` writes files into an empty folder, and `load(folder)` returns the object.
    The process that loads must make the same call, and must trust `cls`.
    """
    if not isinstance(cls, type) or cls.__module__ == "builtins":
        raise UsageError(f"register takes a class that is not built in, not {cls!r}.")
    if not callable(save) or not callable(load):
        raise UsageError("register needs functions: save(obj, folder) and load(folder).")
    REGISTERED[cls] = Registration(save, load)
