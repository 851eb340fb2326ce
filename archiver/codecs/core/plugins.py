"""Codecs of other packages, found through the entry-point group `archiver.codecs`.

An entry point has the full name of a class, and points to a function `reduce(obj)`. The function
returns what `__reduce__` would. Arrays, tables and bytes in its result become stores. The callable
that rebuilds the object must be trusted at load time, like any other name.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from archiver.codecs.core import table

GROUP = "archiver.codecs"


@cache
def _entry_points() -> dict[str, list[Any]]:
    from importlib import metadata

    found: dict[str, list[Any]] = {}
    for entry in metadata.entry_points(group=GROUP):
        found.setdefault(entry.name, []).append(entry)
    return found


def reducer(cls: type, package: str) -> Callable[[Any, Any], Any] | None:
    # Reading the entry points takes longer than a small dump, so skip it where possible.
    if (
        package in table.REDUCER_MODULES
        or package in sys.stdlib_module_names
        or package == "archiver"
    ):
        return None
    name = f"{cls.__module__}.{cls.__qualname__}"
    entries = {entry.value: entry for entry in _entry_points().get(name, ())}
    if len(entries) > 1:
        raise RuntimeError(
            f"{' and '.join(sorted(entries))} both have a codec for {name}: uninstall one"
        )
    for entry in entries.values():
        reduce = entry.load()
        return lambda obj, saver: reduce(obj)
    return None
