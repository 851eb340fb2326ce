"""Reduce pandas' frames, series, indexes and arrays.

Each has one frame store, whose columns are the object's own and then the levels of its index. The
stream has, by position among those: `dtypes`, for values that do not load as they are, and `held`,
for values that the store cannot take. A frame's Python objects are filled in after it is memoized,
so that reference cycles through them are kept.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from archiver import kinds
from archiver.codecs.core.rules import pickles_like
from archiver.codecs.core.saver import Saver
from archiver.codecs.frames import writing
from archiver.codecs.frames.tiling import Rows
from archiver.codecs.frames.writing import column_name
from archiver.codecs.pandas import splitting
from archiver.codecs.pandas.splitting import Split, Stored, split
from archiver.container.format.records import View

_FLAT_INDEXES = (
    pd.Index,
    pd.CategoricalIndex,
    pd.DatetimeIndex,
    pd.IntervalIndex,
    pd.PeriodIndex,
    pd.TimedeltaIndex,
)
UNNAMED = "values"
_MOST_SHARED_LABELS, _MOST_SHARED_BYTES = 256, 16 << 10


class Columns:
    """The columns of one store, as they are added."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.objects: dict[int, list[Any]] = {}
        self.stored: dict[int, Stored] = {}
        self.dtypes: dict[int, Any] = {}
        self.held: dict[int, Any] = {}
        self._arrays: dict[int, Any] = {}
        self._blocks: dict[str, list[int]] = {}

    def add(self, name: str, parts: Split, array: Any) -> None:
        """`array` is what `parts` were made from."""
        position = len(self.names)
        self.names.append(name)
        self._arrays[position] = array
        if parts.dtype is not None:
            self.dtypes[position] = parts.dtype
        if parts.stored is None:
            self.held[position] = _listed(parts.held)
        else:
            self.stored[position] = parts.stored

    def hold(self, position: int) -> None:
        """Take a column out of the store, and keep its array as it is."""
        del self.stored[position]
        self.dtypes.pop(position, None)
        array = self._arrays[position]
        self.held[position] = _listed(array.to_numpy() if type(array) is pd.RangeIndex else array)

    def blocks(self) -> list[list[int]]:
        """Return the groups of stored columns that load into one 2-D array, by their numbers."""
        if not self.held:
            return list(map(list, self._blocks.values()))
        numbers = {position: number for number, position in enumerate(self.stored)}
        groups = ([numbers[p] for p in group if p in numbers] for group in self._blocks.values())
        return [group for group in groups if group]

    def add_data(self, name: str, array: Any, *, in_block: bool) -> None:
        parts = split(array, name)
        if type(array) is np.ndarray and parts.stored is None and array.dtype.kind == "O":
            self.objects[len(self.names)] = array.tolist()
            parts = Split(None)
        elif in_block and parts.stored and parts.dtype is None:
            form = parts.stored.form
            key = "text" if form.startswith("text") else form
            self._blocks.setdefault(key, []).append(len(self.names))
        self.add(name, parts, array)

    def add_index(self, index: pd.Index, unnamed: str | None = None) -> Any:
        """Add an index's levels, and return what the stream needs to make it from them.

        With `unnamed`, a flat index with no name is a column of that name, even if it is a range.
        """
        labels = [unnamed] if index.nlevels == 1 and index.name is None else index.names
        is_key = type(index) is pd.RangeIndex and labels[0] is not None  # As `set_index` makes.
        if type(index) not in (pd.MultiIndex, *_FLAT_INDEXES) and not is_key:
            return index
        taken, names = set(self.names), []
        for level, label in enumerate(labels):
            name = column_name(label)
            names.append(f"__index_level_{level}__" if label is None or name in taken else name)
            taken.add(name)
        if type(index) is pd.MultiIndex:
            for name, codes, level in zip(names, index.codes, index.levels):
                self.add(name, splitting.coded(np.asarray(codes), level), np.asarray(codes))
            return "levels", list(index.names), list(index.levels), index.sortorder
        if is_key:  # The column is for a scan.
            self.add(names[0], splitting.ranged(index), index)
            return index
        self.add(names[0], split(index._values, names[0]), index._values)
        has_freq = type(index) in (pd.DatetimeIndex, pd.TimedeltaIndex)
        return "flat", index.name, index.freq if has_freq else None

    def save(self, saver: Saver, view: View, rows: int) -> tuple[Any, ...]:
        """Plan the store, and return the first arguments of the kind that loads it."""
        stored = list(self.stored.values())
        view["library"], view["forms"] = "pandas", [each.form for each in stored]
        view["blocks"] = self.blocks()
        schema = pa.schema([(self.names[n], each.kind) for n, each in self.stored.items()])
        extra: writing.OptionalMeta = {
            "marked": [column for column, each in enumerate(stored) if each.marked],
            "objects": [self.names[position] for position in self.held],
        }
        columns = [each.column for each in stored]
        number = writing.save(saver, view, schema, Rows(rows, columns), extra)
        shared = saver.collector(_Shared)
        return number, {n: shared.dtype(dtype) for n, dtype in self.dtypes.items()}, self.held


def _listed(values: Any) -> Any:
    """Save objects as a list: in a cycle, pandas could see an array before it is filled."""
    return values.tolist() if type(values) is np.ndarray and values.dtype.kind == "O" else values


def flat_name(obj: Any) -> str:
    return UNNAMED if obj.name is None else column_name(obj.name)


def _type_name(obj: Any) -> str:
    cls = type(obj)
    is_pandas = cls.__module__.partition(".")[0] == "pandas"
    return f"{'pandas' if is_pandas else cls.__module__}.{cls.__qualname__}"


def _with_state(kind: Any, args: tuple[Any, ...], obj: Any, columns: Columns) -> Any:
    # A Series from a pickle of pandas 2.0 or older lists its name as "name".
    known = ("_name", "name") if obj.ndim == 1 else ("_name",)
    extra = {name: getattr(obj, name, None) for name in obj._metadata if name not in known}
    subclass = () if type(obj) in (pd.DataFrame, pd.Series) else (type(obj),)
    duplicates = obj.flags.allows_duplicate_labels
    state = columns.objects, obj.attrs, duplicates, extra
    needed = columns.objects or obj.attrs or extra or not duplicates
    return kind, (*args, *subclass), state if needed else None, None, None, kinds.pandas_state


def _reduce_frame(frame: pd.DataFrame, saver: Saver) -> Any:
    if not pickles_like(type(frame), pd.DataFrame):
        return NotImplemented
    columns, shown = Columns(), []
    shared = saver.collector(_Shared)
    for position, label in enumerate(_labels(frame.columns)):
        array, name = frame._get_column_array(position), column_name(label)
        columns.add_data(name, array, in_block=True)
        shown.append((name, shared.name_of(array.dtype)))
    index = columns.add_index(frame.index)
    view: View = {"type": _type_name(frame), "shape": frame.shape, "columns": shown}
    args = *columns.save(saver, view, len(frame)), index, frame.columns
    return _with_state(kinds.pandas_frame, args, frame, columns)


def _flat_view(obj: Any, names: list[str], saver: Saver) -> View:
    name_of = saver.collector(_Shared).name_of
    is_multi, dtype = isinstance(obj, pd.MultiIndex), name_of(obj.dtype)
    types = [name_of(level.dtype) for level in obj.levels] if is_multi else [dtype]
    shown = list(zip(names, types))
    return {"type": _type_name(obj), "dtype": dtype, "shape": obj.shape, "columns": shown}


def _reduce_series(series: pd.Series, saver: Saver) -> Any:
    if not pickles_like(type(series), pd.Series):
        return NotImplemented
    columns = Columns()
    name = flat_name(series)
    columns.add_data(name, series._values, in_block=False)
    index = columns.add_index(series.index)
    view = _flat_view(series, [name], saver)
    args = *columns.save(saver, view, len(series)), index, series.name
    return _with_state(kinds.pandas_series, args, series, columns)


class _Shared:
    """What the objects of one dump have in common, so that it is worked out or saved only once."""

    def __init__(self) -> None:
        self.labels: dict[Any, tuple[Any, ...]] = {}
        """The arguments that load each short index of text, such as the labels of columns.

        Equal ones share a store. Each loads as an index of its own, since Arrow's memory is never
        changed.
        """
        self._names: dict[Any, str] = {}
        self._string_dtypes: dict[Any, Any] = {}

    def name_of(self, dtype: Any) -> str:
        """Return `str(dtype)`, which is slow for NumPy's dtypes."""
        if not isinstance(dtype, np.dtype):
            return str(dtype)
        return self._names.get(dtype) or self._names.setdefault(dtype, str(dtype))

    def dtype(self, dtype: Any) -> Any:
        """Return one object for all equal string dtypes. pandas makes a new one for each column."""
        if type(dtype) is not pd.StringDtype:
            return dtype
        return self._string_dtypes.setdefault((dtype.storage, dtype.na_value is pd.NA), dtype)

    def plan(self, saver: Saver) -> None:
        pass


def _labels(index: pd.Index) -> list[Any]:
    """Return `index.tolist()`, by a faster way for text."""
    if type(index) is pd.Index and type(array := index._values) is pd.arrays.ArrowStringArray:
        values = array.__arrow_array__()
        if not values.null_count:
            return values.to_pylist()
    return index.tolist()


def _labels_key(index: pd.Index) -> tuple[Any, ...] | None:
    if type(index) is not pd.Index or index.name is not None or len(index) > _MOST_SHARED_LABELS:
        return None
    if type(array := index._values) is not pd.arrays.ArrowStringArray:
        return None
    values = array.__arrow_array__()
    if values.get_total_buffer_size() > _MOST_SHARED_BYTES:
        return None
    return array.dtype.na_value is pd.NA, values.type.id, *values.to_pylist()


def _reduce_index(index: pd.Index, saver: Saver) -> Any:
    if type(index) is pd.RangeIndex:
        return kinds.pandas_range, (index.start, index.stop, index.step, index.name)
    key, known = _labels_key(index), saver.collector(_Shared).labels
    if key in known:
        return kinds.pandas_index, known[key]
    columns = Columns()
    if (recipe := columns.add_index(index)) is index:
        return NotImplemented
    arguments = *columns.save(saver, _flat_view(index, columns.names, saver), len(index)), recipe
    if key:
        known[key] = arguments
    return kinds.pandas_index, arguments


def _reduce_array(array: Any, saver: Saver) -> Any:
    if not splitting.is_known(array) or array.ndim != 1:
        return NotImplemented
    columns = Columns()
    parts = split(array, UNNAMED)
    columns.add(UNNAMED, parts._replace(dtype=array.dtype), array)
    return kinds.pandas_array, columns.save(saver, _flat_view(array, [UNNAMED], saver), len(array))


REDUCERS = {
    pd.DataFrame: _reduce_frame,
    pd.Series: _reduce_series,
    pd.Index: _reduce_index,
    pd.api.extensions.ExtensionArray: _reduce_array,
}
