"""Split a pandas array in two: a column for a frame store, and what must go in the stream."""

from __future__ import annotations

import datetime
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from archiver.codecs.frames import layouts, schemas, writing
from archiver.codecs.frames.tiling import Column
from archiver.codecs.numpy import dtypes
from archiver.codecs.pandas.text import as_text

_ARRAYS = pd.arrays
_MASKED = (_ARRAYS.BooleanArray, _ARRAYS.FloatingArray, _ARRAYS.IntegerArray)
_TIMES = (_ARRAYS.DatetimeArray, _ARRAYS.TimedeltaArray, _ARRAYS.PeriodArray)
_NUMBERS = "b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8"
_UNITS = ("s", "ms", "us", "ns")
_ARROW_CODES = [*_NUMBERS.split(), *(f"{kind}8[{unit}]" for kind in "mM" for unit in _UNITS)]
_ARROW_TYPES = {np.dtype(code).str: pa.from_numpy_dtype(np.dtype(code)) for code in _ARROW_CODES}
_COMPLEX = {np.dtype("c8").str: pa.float32(), np.dtype("c16").str: pa.float64()}


class Stored(NamedTuple):
    kind: pa.DataType
    column: Column
    form: str
    """How the column loads: one of the forms that `joining` knows."""
    marked: bool = False


class Split(NamedTuple):
    stored: Stored | None
    dtype: Any = None
    """The pandas dtype, unless the values load as they are."""
    held: Any = None
    """The values, if they stay in the stream."""


def is_known(array: Any) -> bool:
    """Whether an extension array is one of pandas' own."""
    return _splitter(type(array)) is not None


def _splitter(cls: type) -> Callable[[Any, str], Split] | None:
    if cls.__module__.partition(".")[0] == "pandas":
        for base in cls.__mro__:
            if base in _SPLITTERS:
                return _SPLITTERS[base]
    return None


def split(array: Any, name: str) -> Split:
    if type(array) is np.ndarray:
        stored = _numpy(array)
        return Split(stored, None, None if stored else array)
    if (splitter := _splitter(type(array))) is None:
        return Split(None, None, array)
    return splitter(array, name)


def _rows(values: Any, start: int, stop: int) -> Any:
    return values[start:stop]


def _numpy(values: Any) -> Stored | None:
    dtype = values.dtype
    if dtype.kind == "O":
        text = as_text(values)
        return text and Stored(text.kind, text.column, f"text:{text.missing}")
    if dtype.metadata is not None or (described := _describe(dtype, dtype.char)) is None:
        return None
    kind, form, marked = described
    take = partial(_converted, kind, values) if dtype.kind in "bc" else partial(_rows, values)
    return Stored(kind, Column(take, dtype.itemsize), form, marked)


@cache
def _describe(dtype: np.dtype[Any], char: str) -> tuple[pa.DataType, str, bool] | None:
    """`char` tells C's long from its long long, which are equal as keys."""
    code = dtype.str
    if code in _COMPLEX:
        return pa.list_(_COMPLEX[code], 2), f"complex:{code}", False
    if code in _ARROW_TYPES:
        spelled = code if dtypes.is_plain(dtype) else code[0] + char
        return _ARROW_TYPES[code], f"numpy:{spelled}", dtype.kind in "fmM"
    if dtypes.is_plain(dtype) and dtype.itemsize and dtype.kind != "c":
        return pa.binary(dtype.itemsize), f"numpy:{code}", False
    return None


def _converted(kind: pa.DataType, values: Any, start: int, stop: int) -> pa.Array:
    rows = values[start:stop]
    if rows.dtype.kind == "b":
        return layouts.from_numpy(kind, rows)
    parts = layouts.from_numpy(kind.value_type, np.ascontiguousarray(rows).view(rows.real.dtype))
    return pa.Array.from_buffers(kind, len(rows), [None], children=[parts])


def _wrapped(array: Any, name: str) -> Split:
    return split(np.asarray(array), name)._replace(dtype=array.dtype)


def _masked(array: Any, name: str) -> Split:
    values, mask = array._data, array._mask
    kind = _ARROW_TYPES[values.dtype.str]

    def take(start: int, stop: int) -> pa.Array:
        return layouts.from_numpy(kind, values[start:stop], ~mask[start:stop])

    stored = Stored(kind, Column(take, values.itemsize), f"masked:{values.dtype.str}")
    return Split(stored, array.dtype)


def _times(array: Any, name: str) -> Split:
    if isinstance(array.dtype, np.dtype):
        return split(array.asi8.view(array.dtype), name)
    zoned = isinstance(array.dtype, pd.DatetimeTZDtype)
    stored = _numpy(array.asi8.view(array.dtype.base) if zoned else array.asi8)
    assert stored is not None
    kind = pa.timestamp(array.unit, _zone_name(array.tz)) if zoned else stored.kind
    return Split(stored._replace(kind=kind, marked=True), array.dtype)


def _zone_name(zone: Any) -> str:
    """Return a zone's name for a scan. The values are instants, so they are right in any zone."""
    try:
        if (offset := zone.utcoffset(None)) and not hasattr(zone, "key"):
            zone = datetime.timezone(offset)  # A fixed offset's own name is only a label.
        return pa.lib.tzinfo_to_string(zone)
    except (pa.ArrowException, ValueError, TypeError, AttributeError):
        return "UTC"


def _arrow(array: Any, name: str) -> Split:
    values = array.__arrow_array__()
    writing.check(name, values)
    kind = values.type
    if kind.id not in layouts.TEXT_AS_BINARY:
        kind = schemas.without_classes(pa.field("", kind)).type
    return Split(Stored(kind, writing.arrow_column(values), "arrow:"), array.dtype)


def _as_arrow(stored: Stored, start: int, stop: int) -> pa.Array:
    rows = stored.column.take(start, stop)
    if type(rows) is not np.ndarray:
        return writing.one_array(rows)
    array = layouts.from_numpy(stored.kind, rows)
    return layouts.mark_nulls(array) if stored.marked else array


def _intervals(array: Any, name: str) -> Split:
    sides = [split(side._values, name).stored for side in (array.left, array.right)]
    left, right = sides
    if left is None or right is None or not left.form.startswith("numpy:"):
        return Split(None, array.dtype, (array.left._values, array.right._values))
    kind = pa.struct([("left", left.kind), ("right", left.kind)])

    def take(start: int, stop: int) -> pa.Array:
        # Missing ends keep their bits, so the null is the struct's alone.
        ends = [_as_arrow(side._replace(marked=False), start, stop) for side in (left, right)]
        mask = layouts.from_numpy(pa.bool_(), array[start:stop].isna())
        return pa.StructArray.from_arrays(ends, fields=list(kind), mask=mask)

    column = Column(take, 2 * left.kind.byte_width)
    return Split(Stored(kind, column, left.form.replace("numpy", "interval")), array.dtype)


def _sparse(array: Any, name: str) -> Split:
    index = array.sp_index
    if array.kind == "integer" and (np.diff(index.indices) <= 0).any():  # A load would refuse it.
        raise ValueError(f"its sparse column {name!r} has two values for one row")
    places = (index.blocs, index.blengths) if array.kind == "block" else (index.indices,)
    return Split(None, array.dtype, (len(array), array.sp_values, *places))


def ranged(index: pd.RangeIndex) -> Split:
    column = Column(lambda start, stop: index[start:stop].to_numpy(), 8)
    return Split(Stored(pa.int64(), column, "numpy:<i8"))


def coded(codes: Any, categories: pd.Index, dtype: Any = None) -> Split:
    """Split codes into categories, or into the level of an index.

    A load takes the categories from the stream. The store has them too, for a scan.
    """
    plain = categories
    while isinstance(plain, pd.CategoricalIndex):
        plain = plain.categories.take(plain.codes)
    inner = None if isinstance(plain, pd.MultiIndex) else split(plain._values, "").stored
    if inner is None or writing.has_dictionary(inner.kind):
        return Split(None, dtype, np.array(codes))
    dictionary: list[pa.Array] = []
    ordered = bool(getattr(dtype, "ordered", False))

    def take(start: int, stop: int) -> pa.Array:
        if not dictionary:  # It is made once, when the first cell is written.
            dictionary.append(_as_arrow(inner, 0, len(categories)))
        indices = layouts.from_numpy(kind.index_type, codes[start:stop])
        return pa.DictionaryArray.from_arrays(indices, dictionary[0], ordered=ordered, safe=False)

    kind = pa.dictionary(_ARROW_TYPES[codes.dtype.str], inner.kind, ordered)
    return Split(
        Stored(kind, Column(take, codes.itemsize), f"numpy:{codes.dtype.str}", True), dtype
    )


_SPLITTERS: dict[type, Callable[[Any, str], Split]] = {
    **dict.fromkeys(_MASKED, _masked),
    **dict.fromkeys(_TIMES, _times),
    _ARRAYS.ArrowExtensionArray: _arrow,
    _ARRAYS.Categorical: lambda array, name: coded(array.codes, array.categories, array.dtype),
    _ARRAYS.IntervalArray: _intervals,
    _ARRAYS.NumpyExtensionArray: _wrapped,
    _ARRAYS.SparseArray: _sparse,
}
