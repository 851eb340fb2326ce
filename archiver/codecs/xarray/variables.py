"""Save and load xarray's variables and indexes.

xarray's public constructors copy, convert and align their input. So that a load is exact, this
module reads and sets private attributes instead. The names of those attributes are not stored.
"""

from __future__ import annotations

import importlib.util
import uuid
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.core import indexing
from xarray.indexes import PandasIndex, PandasMultiIndex

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, instance, kind_rules
from archiver.codecs.core.saver import Saver

_BLOCK_BYTES = 32 << 20
_OBJECT_BYTES = 64
"""A guess, for sizing blocks."""
_RANGE_INDEX: Any = getattr(xr.indexes, "RangeIndex", None)  # Since xarray 2025.4.
_TRANSFORM_ADAPTER: Any = getattr(indexing, "CoordinateTransformIndexingAdapter", ())
_RANGE: Any = _RANGE_INDEX and type(_RANGE_INDEX.arange(0.0, 1.0, 1.0, dim="x").transform)


def is_unread(variable: Any) -> bool:
    """Whether a variable was opened lazily, without dask, and is still in its file."""
    data = variable._data
    in_file = isinstance(data, indexing.ExplicitlyIndexed) and not variable._in_memory
    return in_file and not isinstance(data, (indexing.PandasIndexingAdapter, _TRANSFORM_ADAPTER))


def chunked(variable: Any) -> Any:
    """Return an unread variable's data as a dask array, in blocks that suit its file."""
    from dask.array.core import normalize_chunks

    chunks: Any = -1
    if variable.size:
        preferred = variable.encoding.get("preferred_chunks", {})
        known = all(type(preferred.get(dim)) is int for dim in variable.dims)
        itemsize = _OBJECT_BYTES if variable.dtype.hasobject else variable.dtype.itemsize
        chunks = normalize_chunks(
            "auto",
            variable.shape,
            limit=_BLOCK_BYTES,
            dtype=np.dtype(f"V{max(itemsize, 1)}"),
            previous_chunks=[preferred[dim] for dim in variable.dims] if known else None,
        )
        chunks = dict(zip(variable.dims, chunks))
    return variable.chunk(chunks, name=f"archiver-open-{uuid.uuid4().hex}").data


class _Unread(dict[int, Any]):
    """A cache of dask arrays, so that variables which share their lazy data read it once."""

    def plan(self, saver: Saver) -> None:
        """The dask codec plans their stores."""


def _data_of(variable: Any, saver: Saver) -> Any:
    data = variable._data
    if is_unread(variable):
        if importlib.util.find_spec("dask") is None:
            return variable.copy(deep=False).data
        unread = saver.collector(_Unread)
        if id(data) not in unread:
            unread[id(data)] = data, chunked(variable)
        return unread[id(data)][1]
    if isinstance(data, _TRANSFORM_ADAPTER):
        return data._transform if type(data._transform) is _RANGE else data
    return variable.data


def with_state(kind: Any, args: tuple[Any, ...], obj: Any, **state: Any) -> Any:
    """Attributes are set after the object is memoized, so that cycles through them are kept."""
    extras = {"attrs": obj._attrs, "encoding": obj._encoding}
    state |= {name: value for name, value in extras.items() if value}
    return (kind, args, state, None, None, kinds.xarray_state) if state else (kind, args)


def _reduce_variable(variable: Any, saver: Saver) -> Any:
    if type(variable) not in (xr.Variable, xr.IndexVariable):
        return NotImplemented
    data = variable._data
    if not isinstance(data, indexing.PandasIndexingAdapter):
        return with_state(
            kinds.xarray_variable, (_data_of(variable, saver), variable.dims), variable
        )
    level = getattr(data, "level", None)
    args = data.array, variable.dims, data.dtype, level, type(variable) is xr.IndexVariable
    return with_state(kinds.xarray_labels, args, variable)


def _build_variable(loader: Loader, data: Any, dims: Any) -> Any:
    if _RANGE and type(data) is _RANGE:
        data = _TRANSFORM_ADAPTER(data, data.coord_name, expect(dims, tuple))
    require(not isinstance(data, type) and hasattr(data, "dtype"), "not an array")
    is_extension = isinstance(data, pd.api.extensions.ExtensionArray)
    return xr.Variable(expect(dims, tuple), data, fastpath=not is_extension)


def _dtype(dtype: Any) -> Any:
    require(isinstance(dtype, np.dtype | pd.api.extensions.ExtensionDtype), "not a dtype")
    return dtype


def _build_labels(
    loader: Loader, index: Any, dims: Any, dtype: Any, level: Any, is_index: Any
) -> Any:
    data: Any
    if isinstance(index, pd.MultiIndex):
        require(level is None or level in index.names, "the index has no such level")
        data = indexing.PandasMultiIndexingAdapter(index, _dtype(dtype), level)
    else:
        data = indexing.PandasIndexingAdapter(instance(index, pd.Index), _dtype(dtype))
    cls = xr.IndexVariable if expect(is_index, bool) else xr.Variable
    return cls(expect(dims, tuple), data, fastpath=True)


def _reduce_index(index: Any, saver: Saver) -> Any:
    if type(index) is PandasIndex:
        return kinds.xarray_index, (index.index, index.dim, index.coord_dtype)
    if type(index) is PandasMultiIndex:
        return kinds.xarray_multi_index, (index.index, index.dim, index.level_coords_dtype)
    if type(index) is _RANGE_INDEX:
        return kinds.xarray_range_index, (index.transform,)
    return NotImplemented


def _build_index(loader: Loader, index: Any, dim: Any, dtype: Any) -> Any:
    return PandasIndex(instance(index, pd.Index), dim, _dtype(dtype), fastpath=True)


def _build_multi_index(loader: Loader, index: Any, dim: Any, dtypes: Any) -> Any:
    levels = {name: _dtype(dtype) for name, dtype in expect(dtypes, dict).items()}
    return PandasMultiIndex(instance(index, pd.MultiIndex), dim, levels)


def _reduce_range(span: Any, saver: Saver) -> Any:
    if type(span) is not _RANGE:
        return NotImplemented
    args = span.start, span.stop, int(span.size), span.coord_name, span.dim, np.dtype(span.dtype)
    return kinds.xarray_range, (*args, span.step)


def _build_range(
    loader: Loader, start: Any, stop: Any, size: Any, name: Any, dim: Any, dtype: Any, step: Any
) -> Any:
    require(_RANGE, "this xarray has no RangeIndex")
    numbers = all(isinstance(number, int | float | np.number) for number in (start, stop, step))
    require(numbers and expect(size, int) >= 0, "bad range")
    span = _RANGE(start, stop, size, name, dim, instance(dtype, np.dtype))
    span._step = step
    return span


REDUCERS = {
    xr.Variable: _reduce_variable,
    xr.Index: _reduce_index,
    **({_RANGE: _reduce_range} if _RANGE else {}),
}
RULES = kind_rules(
    xarray_variable=_build_variable,
    xarray_labels=_build_labels,
    xarray_index=_build_index,
    xarray_multi_index=_build_multi_index,
    xarray_range=_build_range,
    xarray_range_index=lambda loader, span: _RANGE_INDEX(expect(span, _RANGE)),
)
