"""Undo `splitting`: read a store's columns into their final memory, and make pandas arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas._libs.sparse import BlockIndex, IntIndex

from archiver.checks import require
from archiver.codecs.arrow.tables import retyped
from archiver.codecs.core.rules import expect
from archiver.codecs.frames import layouts
from archiver.codecs.frames.reading import Fetch
from archiver.codecs.numpy import dtypes
from archiver.codecs.pandas import text
from archiver.codecs.pandas.values import MASKED_DTYPES, NUMPY_DTYPE, any_dtype
from archiver.container.format.records import View


class Loaded(NamedTuple):
    rows: int
    blocks: list[tuple[Any, Sequence[int]]]
    """Each 2-D array, with the numbers of the store's columns that are its rows."""
    columns: list[Any]
    """The values of each column, or None if it is in a block."""


class _Chunks(NamedTuple):
    kind: pa.DataType
    arrays: list[pa.Array]


@cache
def _parse_form(form: str) -> tuple[str, Any, Any]:
    """Return how a column loads, its NumPy dtype, and for text what stands for a null."""
    how, _, detail = form.partition(":")
    if how in ("text", "arrow"):
        return how, np.dtype(object), text.MISSING[detail] if how == "text" else None
    dtype = dtypes.from_code(detail)
    require(dtype.itemsize and not dtype.hasobject, "objects cannot be made of raw bytes")
    return how, dtype, None


def read_frame(fetch: Fetch, view: View) -> Loaded:
    forms, rows = view["forms"], fetch.frame.rows
    placed = [column for block in view["blocks"] for column in block]
    others = {*range(len(forms))}.difference(placed)
    require(len(placed) + len(others) == len(forms), "the list of blocks is invalid")
    bits = sum([1 if form.endswith(":|b1") else 8 for form in forms if form != "arrow:"])
    require(rows * bits <= 8 * fetch.frame.chunk_starts[-1], "a frame is larger than its store")
    loaded = Loaded(rows, [], [None] * len(forms))
    for columns in view["blocks"]:
        loaded.blocks.append((_read_block(fetch, columns, forms), columns))
    for column in sorted(others):
        loaded.columns[column] = _read_column(fetch, column, forms)
    return loaded


def _read_block(fetch: Fetch, columns: Sequence[int], forms: Sequence[str]) -> Any:
    how, dtype, _ = _parse_form(forms[columns[0]])
    for column in columns[1:]:
        require(_parse_form(forms[column])[:2] == (how, dtype), "the list of blocks is invalid")
    block = np.empty((len(columns), fetch.frame.rows), dtype)
    if how == "numpy" and dtype.kind != "b":
        memory, row_bytes = block.ravel().view(np.uint8).data, fetch.frame.rows * dtype.itemsize
        for number, column in enumerate(columns):
            fetch.values(column, dtype.itemsize, memory, number * row_bytes)
        return block
    for column, out in zip(columns, block):
        if how == "numpy":
            fetch.bits(column, out)
        elif how == "text":
            missing = _parse_form(forms[column])[2]
            _fill(fetch, column, lambda rows, array, o=out, m=missing: text.fill(o[rows], m, array))
        else:
            require(how == "complex", "a column has an unknown form")
            _fill(fetch, column, partial(_fill_complex, out))
    return block


def _read_column(fetch: Fetch, column: int, forms: Sequence[str]) -> Any:
    how, dtype, _ = _parse_form(forms[column])
    if how == "arrow":
        kind = fetch.frame.fields[column].type
        return _Chunks(kind, fetch.arrays(column, kind))
    if how == "masked":
        mask = np.zeros(fetch.frame.rows, bool)
        fetch.nulls(column, mask)
        return _read_block(fetch, [column], {column: f"numpy:{dtype.str}"})[0], mask  # type: ignore[arg-type]
    if how == "interval":
        sides = np.empty(fetch.frame.rows, dtype), np.empty(fetch.frame.rows, dtype)
        _fill(fetch, column, partial(_fill_sides, sides))
        return sides
    return _read_block(fetch, [column], forms)[0]


def _fill(fetch: Fetch, column: int, fill: Callable[..., None]) -> None:
    kind = fetch.frame.fields[column].type
    for partition in fetch.frame.partitions:
        use = partial(fill, fetch.frame.rows_of(partition))
        fetch.array(partition, column, kind, use, transient=True)


def _fill_complex(out: Any, rows: slice, array: pa.Array) -> None:
    out[rows] = layouts.numbers(array.values.buffers()[1], out.dtype, 0, len(array))


def _fill_sides(sides: Any, rows: slice, array: pa.Array) -> None:
    for number, out in enumerate(sides):
        out[rows] = layouts.numbers(array.field(number).buffers()[1], out.dtype, 0, len(array))


def join(values: Any, dtype: Any, rows: int) -> Any:
    """Return the array for a column's values, which come from its store or from the stream."""
    values = np.fromiter(values, object, len(values)) if type(values) is list else values
    array = _join(values, dtype)
    is_array = type(array) is np.ndarray or isinstance(array, pd.api.extensions.ExtensionArray)
    require(is_array and array.shape == (rows,), "a column has the wrong length")
    return array


def _join(values: Any, dtype: Any) -> Any:
    if dtype is None or isinstance(any_dtype(dtype), np.dtype):
        return values
    return _JOINERS[type(dtype)](values, dtype)


def _flat(values: Any, kinds: str = "") -> Any:
    fits = expect(values, np.ndarray).ndim == 1 and (not kinds or values.dtype.kind in kinds)
    require(fits, "a column does not have its type")
    return values


def _masked(values: Any, dtype: Any) -> Any:
    data, mask = (_flat(part) for part in values)
    require(data.dtype == dtype.numpy_dtype, "a column does not have its type")
    return dtype.construct_array_type()(data, mask)


def checked_codes(codes: Any, count: int) -> Any:
    """Check that codes are in range: pandas indexes by them with no bounds check."""
    lowest, highest = _flat(codes, "i").min(initial=-1), codes.max(initial=-1)
    require(lowest >= -1 and highest < count, "a code has no category")
    return codes


def _categorical(codes: Any, dtype: Any) -> Any:
    codes = checked_codes(codes, len(dtype.categories))
    return pd.Categorical.from_codes(codes, dtype=dtype, validate=False)


def _zoned(values: Any, dtype: Any) -> Any:
    require(_flat(values).dtype == dtype.base, "a column does not have its type")
    return pd.arrays.DatetimeArray._simple_new(values, dtype=dtype)


def _strings(values: Any, dtype: Any) -> Any:
    if type(values) is _Chunks:
        require(values.kind.id in layouts.TEXT_AS_BINARY, "a column does not have its type")
        return dtype.__from_arrow__(pa.chunked_array(values.arrays, values.kind))
    return pd.array(_flat(values, "O"), dtype, copy=False)


def _arrow(values: Any, dtype: Any) -> Any:
    kind, arrays = expect(values, _Chunks)
    return pd.arrays.ArrowExtensionArray(retyped(arrays, kind, dtype.pyarrow_dtype))


def _intervals(sides: Any, dtype: Any) -> Any:
    is_array = pd.api.extensions.ExtensionArray
    left, right = (s if isinstance(s, is_array) else _join(_flat(s), dtype.subtype) for s in sides)
    return pd.arrays.IntervalArray.from_arrays(left, right, dtype.closed, dtype=dtype)


def _sparse(parts: Any, dtype: Any) -> Any:
    rows, values, starts, *sized = expect(parts, tuple)
    starts = _flat(starts, "i").astype(np.int64)
    lengths = _flat(sized[0], "i").astype(np.int64) if sized else np.ones(len(starts), np.int64)
    edges = np.concatenate(
        [[0], np.stack([starts, starts + lengths], 1).ravel(), [expect(rows, int)]]
    )
    require((edges[:-1] <= edges[1:]).all() and rows < 2**31, "a sparse index is invalid")
    places = [np.array(each, np.int32) for each in (starts, *sized)]
    index = BlockIndex(rows, *places) if sized else IntIndex(rows, *places)
    require(len(_flat(values)) == index.npoints, "a sparse index is invalid")
    return pd.arrays.SparseArray._simple_new(values, index, dtype)


_JOINERS: dict[type, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(MASKED_DTYPES.values(), _masked),
    NUMPY_DTYPE: lambda values, dtype: pd.arrays.NumpyExtensionArray(_flat(values)),
    pd.ArrowDtype: _arrow,
    pd.CategoricalDtype: _categorical,
    pd.DatetimeTZDtype: _zoned,
    pd.IntervalDtype: _intervals,
    pd.PeriodDtype: lambda values, dtype: pd.arrays.PeriodArray(_flat(values, "i"), dtype=dtype),
    pd.SparseDtype: _sparse,
    pd.StringDtype: _strings,
}
