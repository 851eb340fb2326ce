"""Support for pickles from Python 2 and from GraphLab's cloudpickle, apart from renamed modules.

Python 2 had one type for text and bytes. Such a string is read as text if it is UTF-8, and is
turned back into bytes where a known class takes raw data.
"""

from __future__ import annotations

import re
from typing import Any

_OLD_PICKLER = re.compile(r"(sframe|graphlab|graphlab_util|turicreate)\.(\w+\.)*_?cloudpickle")

_BUILTIN_TYPES = {
    **{
        f"{name.title()}Type": name
        for name in ("complex", "dict", "float", "int", "list", "object", "slice", "tuple", "type")
    },
    "BooleanType": "bool",
    "DictionaryType": "dict",
    "LongType": "int",
    "StringType": "str",
    "UnicodeType": "str",
    "XRangeType": "range",
}
_RAW_ARGUMENTS = {
    "array.array": 1,
    "datetime.date": 0,
    "datetime.datetime": 0,
    "datetime.time": 0,
    "numpy.core.multiarray.scalar": 1,
}
RAW_STATES = {
    "numpy.core.multiarray._reconstruct": (4,),
    "numpy.ma.core._mareconstruct": (4, 5),
    "numpy.dtype": (),
}
"""For each constructor, the positions in its state that hold raw bytes."""


def text_or_bytes(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def is_old_pickler(name: str) -> bool:
    """Whether a name is in GraphLab's copy of cloudpickle, which serves to rebuild bytecode."""
    return _OLD_PICKLER.match(name) is not None


def is_type_helper(name: str) -> bool:
    return name.endswith("._builtin_type") and is_old_pickler(name)


def builtin_type(args: tuple[Any, ...]) -> str | None:
    """Return the built-in data type that a call of `_builtin_type` names, or else None."""
    return _BUILTIN_TYPES.get(args[0]) if [*map(type, args)] == [str] else None


def _raw(items: tuple[Any, ...], *places: int) -> tuple[Any, ...]:
    return tuple(
        item.encode() if place in places and type(item) is str else item
        for place, item in enumerate(items)
    )


def with_raw_arguments(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return _raw(args, _RAW_ARGUMENTS[name]) if name in _RAW_ARGUMENTS else args


def with_raw_state(name: str, state: Any) -> Any:
    match state:
        case (*head, (metadata, (str(), _, _, _) as unit)) if name == "numpy.dtype":
            return (*head, (metadata, _raw(tuple(unit), 0)))
        case tuple():
            return _raw(state, *RAW_STATES[name])
    return state
