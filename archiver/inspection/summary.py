"""A short look at one value: a table's first rows, an array's statistics, or the value itself."""

from __future__ import annotations

import pprint
import warnings
from collections import deque
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Any

from archiver.codecs.arrays.blocks import Grid
from archiver.errors import MissingLibraryError, RefusedError, UntrustedError
from archiver.inspection import expansion, numbers, tables, tree
from archiver.inspection.finding import folder_at
from archiver.pickling.parse.graph import ATOMS, reachable
from archiver.runtime.progress import Meter, Progress
from archiver.tree import labelled
from archiver.tree.arrays import array_of, check_walk, grid_of, inner_archive, unwrapped
from archiver.tree.frames import needs_pandas, pandas_of, table_of
from archiver.tree.node import Node, dumps_of
from archiver.tree.work import Work

if TYPE_CHECKING:
    from archiver.inspection.files import Inside

_TREE_DEPTH = 2
_PRINTING_STEPS = 8
"""How many times as long it takes to print an item as to pass over it."""


def summary_of(value: Node | Inside, rows: int, progress: Progress = False) -> dict[str, Any]:
    """Return `tree.describe`, with "rows", "first", "repr" or "members" as fits the value."""
    if not isinstance(value, Node):
        return value.summary(rows)
    if folder := folder_at(value):
        return folder.summary(rows)
    found = tree.describe(value)
    if labelled.is_labelled(value.raw) and unwrapped(value) is not value:
        return summary_of(unwrapped(value), rows, progress) | found
    if needs_pandas(value):
        try:
            frame = pandas_of(value, rows)
            head = tables.from_pandas(frame, value.where, as_text=True, rows=rows).to_reader()
            return (
                found | {"shape": value.shape or frame.shape} | tables.first_rows(head, value.where)
            )
        except (MissingLibraryError, UntrustedError) as error:
            if value.store() is None:
                raise
            need = "trust" if isinstance(error, UntrustedError) else "pandas"
            warnings.warn(
                f"{value.where}: without {need}, periods are shown as counts from 1970, and "
                "columns of Python objects are left out.",
                stacklevel=2,
            )
    if (reader := table_of(value, rows)) is not None:
        return found | tables.first_rows(reader, value.where)
    if (array := array_of(value)) is not None:
        check_walk(array, value.contents.url)
        with closing(Meter(progress, "Reading")) as meter:
            return found | numbers.summarise(array, meter)
    if (grid := grid_of(value)) is not None:
        return found | {"first": _first_items(value, grid)}
    if "value" in found:
        return found
    if type(value.raw) not in ATOMS and value.listing() and value.nbytes:
        return tree.tree_of(value, _TREE_DEPTH, fold=True)  # Too large to print, and to load.
    if found["type"] in ("bytes", "bytearray") and (source := value.source()):
        return found | {"repr": f"{bytes(source.read(0, min(source.size(), 256)))!r}..."}
    if type(value.raw) not in (bytes, bytearray) and "text" in found and not value.listing():
        return found | {"repr": found["text"]}
    if _is_too_large_to_print(value):
        return tree.tree_of(value, _TREE_DEPTH, fold=True)
    obj = value.build()
    if (text := _printed(obj)) is None:
        return tree.tree_of(value, _TREE_DEPTH, fold=True)
    found["repr"] = text
    return found | ({"value": obj} if _is_json(obj, tree.MAX_DEPTH) else {})


def _is_too_large_to_print(value: Node) -> bool:
    """Whether it has far more items than the file has bytes, as compressed equal values do."""
    work = Work(value.contents)
    try:
        deque(reachable(value.raw, spend=lambda steps: work.spend(steps * _PRINTING_STEPS)), 0)
    except RefusedError:
        return True
    return False


def _printed(obj: Any) -> str | None:
    """Return None for a value that repeats its parts too often, or that Python cannot print."""
    if not expansion.fits([obj], cycles=True, per_item=2):
        return None
    try:
        return pprint.pformat(obj, width=100, compact=True, sort_dicts=False).expandtabs()
    except Exception:  # Such as an int of many digits, or a UserList with no list.
        return None


def _first_items(value: Node, grid: Grid) -> list[str]:
    """Return the start of an array whose blocks are nested archives."""
    for block in grid.blocks:
        if block.nested and 0 not in block.shape:
            with closing(inner_archive(value, block)) as contents:
                array = next(dumps_of(contents, value.trusted)).build()
            items = [*islice(getattr(array, "flat", ()), numbers.FIRST_ITEMS)]
            return [*map(str, items)] if expansion.fits(items, cycles=True) else []
    return []


def _is_json(obj: Any, depth: int) -> bool:
    if type(obj) is dict:
        return all(type(key) is str for key in obj) and _is_json([*obj.values()], depth)
    if type(obj) in (list, tuple):
        return depth > 0 and all(_is_json(item, depth - 1) for item in obj)
    return type(obj) in ATOMS - {bytes, bytearray}
