"""Store an object column as Arrow if it holds only text or only bytes, and one kind of null."""

from __future__ import annotations

import struct
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from archiver.codecs.frames.tiling import Column

MISSING = {"None": None, "nan": np.nan, "NA": pd.NA}

_STEP_ROWS = 4096
_TYPES = {str: pa.large_string(), bytes: pa.large_binary()}
_MISSING_NAMES = {type(value): name for name, value in MISSING.items()}
_NAN_BITS = struct.pack("d", np.nan)


class Text(NamedTuple):
    kind: pa.DataType
    column: Column
    missing: str


def as_text(values: Any) -> Text | None:
    """Return an object array as a column, if Arrow can hold it exactly."""
    seen: set[type] = set()
    sizes = [0]
    for start in range(0, len(values), _STEP_ROWS):
        items = values[start : start + _STEP_ROWS].tolist()
        types = set(map(type, items))
        seen |= types
        if len(seen - _TYPES.keys()) > 1 or len(seen - _MISSING_NAMES.keys()) > 1:
            return None
        if not seen <= {*_TYPES, *_MISSING_NAMES} or (float in types and not _only_nan(items)):
            return None
        if not types.isdisjoint(_MISSING_NAMES):
            items = [item for item in items if type(item) in _TYPES]
        if str in types and not _is_unicode(items):
            return None
        sizes.append(sizes[-1] + sum(map(len, items)))
    kind = _TYPES[bytes if bytes in seen else str]
    marks = np.minimum(np.arange(len(sizes)) * _STEP_ROWS, len(values))
    totals = np.array(sizes) + 8 * marks

    def take(start: int, stop: int) -> Any:
        return pa.array(values[start:stop], kind, from_pandas=True)

    def weigh(start: int, stop: int) -> int:
        return int(np.diff(np.interp([start, stop], marks, totals))[0])

    missing = next((_MISSING_NAMES[cls] for cls in seen if cls in _MISSING_NAMES), "None")
    return Text(kind, Column(take, weigh), missing)


def _only_nan(items: list[Any]) -> bool:
    floats = [item for item in items if type(item) is float]
    return struct.pack(f"{len(floats)}d", *floats) == _NAN_BITS * len(floats)


def _is_unicode(texts: list[str]) -> bool:
    """Whether no text has a lone surrogate, which UTF-8 cannot encode."""
    try:
        for text in filterfalse(str.isascii, texts):
            text.encode()
    except UnicodeEncodeError:
        return False
    return True


def fill(out: Any, missing: Any, array: pa.Array) -> None:
    """Make one object for each distinct value, so that repeated values take no extra memory."""
    if array.type not in _TYPES.values():
        raise ValueError("a column of text has another type")
    coded = array.dictionary_encode()
    distinct = np.empty(len(coded.dictionary) + 1, object)
    distinct[:-1], distinct[-1] = coded.dictionary.to_numpy(zero_copy_only=False), missing
    codes = coded.indices.fill_null(-1) if array.null_count else coded.indices
    out[:] = distinct[codes.to_numpy()]
