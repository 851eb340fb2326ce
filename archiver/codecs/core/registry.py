"""Find the codec for a class, a name or a store kind, and import it on first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from archiver.codecs.core import handles, plugins, table
from archiver.codecs.core.registered import REGISTERED
from archiver.codecs.core.saver import Saver
from archiver.names import module_of

Reducer = Callable[[Any, Saver], Any]


def module(name: str) -> ModuleType:
    is_full = name.startswith("archiver.")
    return importlib.import_module(name if is_full else f"archiver.codecs.{name}")


def store_opener(kind: str) -> Callable[..., Any] | None:
    name = table.STORE_KINDS.get(kind)
    return module(name).STORES[kind] if name else None


@cache
def frame_reader(library: str) -> Callable[..., Any]:
    """Return the function that plans the load of a frame store for one library."""
    return module(table.FRAME_READERS[library]).read_frame


def row_reader(kind: str) -> Callable[..., Any]:
    """Return the class that reads a store of one of `table.ROW_READERS` where it lies."""
    return module(table.ROW_READERS[kind]).StoredRows


def reducer(cls: type) -> Reducer | None:
    """Return the reducer for the nearest of a class's bases that has one."""
    for base in cls.__mro__[:-1]:
        if base in REGISTERED:
            return module("python.folders").reduce_folder
        defined_in = module_of(base)
        package = defined_in.partition(".")[0]
        if found := plugins.reducer(base, package):
            return found
        if package == "builtins" and base is not tuple:
            continue
        own = table.REDUCER_MODULES.get(defined_in)
        for name in own or table.REDUCER_MODULES.get(package, ()):
            if found := module(name).REDUCERS.get(base):
                return found
        if found := handles.reducer(cls, base, defined_in):
            return found
    return None
