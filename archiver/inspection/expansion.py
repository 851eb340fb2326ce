"""Find out whether values can be written out in full, with each shared part repeated in place."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from archiver import limits
from archiver.pickling.parse.graph import ATOMS
from archiver.pickling.parse.object_limit import chosen_limit

_MOST_DEPTH = 200
_REPEATS_PER_ITEM = 16
_CHARACTERS_PER_ITEM = 64
_CODE = (type, BuiltinFunctionType, FunctionType, ModuleType)


def limit() -> limits.Limit:
    """Return the limit on repeated items, which the environment can raise."""
    default = limits.REPEATED_ITEMS
    return default._replace(most=max(default.most, chosen_limit(None) or 0))


def fits(values: Iterable[Any], *, cycles: bool, per_item: int = _REPEATS_PER_ITEM) -> bool:
    """Whether values are within `limit()`. This takes time in line with that limit.

    Args:
        values: Real objects.
        cycles: Whether the writer can cope with a value that holds itself, as `repr` can.
        per_item: How many repeats each item that is not a repeat allows, on top of the limit.
    """
    spare, seen = limit().most, {}
    path: list[tuple[int, bool, Iterator[Any]]] = [(0, False, iter(values))]
    on_path = set()
    while path:
        key, is_repeat, items = path[-1]
        for item in items:
            spare += -1 if is_repeat else per_item
            if spare < 0:
                return False
            if type(item) in ATOMS:
                if (size := sys.getsizeof(item) // _CHARACTERS_PER_ITEM) > 1:
                    spare -= size * (id(item) in seen)
                    seen[id(item)] = item
            elif id(item) in on_path:
                if not cycles:
                    return False
            elif not isinstance(item, _CODE):
                if len(path) > _MOST_DEPTH:
                    return False
                inner, is_view = _parts(item)
                path.append((id(item), is_view or id(item) in seen, inner))
                seen[id(item)] = item
                on_path.add(id(item))
                break
        else:
            on_path.discard(key)
            path.pop()
    return spare >= 0


def _parts(value: Any) -> tuple[Iterator[Any], bool]:
    """Return what a value holds, and whether it is a view, whose items may be another's too."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.void) and value.dtype.hasobject:
        array = numpy.asarray(value)
        if array.dtype.names:
            return iter([array[name] for name in array.dtype.names]), False
        return iter(array.flat), not array.flags.forc
    torch = sys.modules.get("torch")
    if (numpy and isinstance(value, numpy.ndarray)) or (torch and isinstance(value, torch.Tensor)):
        count = 1  # The most items that its library prints, however long its axes are.
        for length in () if getattr(value, "is_nested", False) else value.shape:
            count *= min(max(length, 1), 6)
        return iter(range(min(count, sys.maxsize))), True
    if numpy and isinstance(value, numpy.dtype):
        fields = [*(value.fields or {}).values()]
        return iter([*fields, value.subdtype, *(value.metadata or {}).values()]), False
    if isinstance(value, dict):  # The collector is not told of keys that are all text.
        return iter([*dict.keys(value), *dict.values(value)]), False
    is_library_s = type(value).__module__.partition(".")[0] in ("dask", "pyarrow", "archiver")
    return iter(() if is_library_s else gc.get_referents(value)), False
