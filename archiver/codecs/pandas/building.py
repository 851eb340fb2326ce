"""Build the objects that `saving` reduced. They use the memory that their store was read into."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, instance, kind_rules
from archiver.codecs.frames.writing import KIND
from archiver.codecs.pandas.joining import Loaded, checked_codes, join

try:
    from pandas.api.internals import create_dataframe_from_blocks as _from_blocks
except ImportError:  # Before pandas 3.
    from pandas.core.internals import BlockManager, make_block

    def _from_blocks(blocks: list[tuple[Any, Any]], index: pd.Index, columns: pd.Index) -> Any:
        made = [make_block(values, places, ndim=2) for values, places in blocks]
        return pd.DataFrame._from_mgr(BlockManager(made, [columns, index]), [columns, index])


class Columns:
    """A store's columns and the stream's, by position."""

    def __init__(self, loaded: Loaded, dtypes: Any, held: Any, most_objects: int) -> None:
        self.loaded = loaded
        self.rows, self._dtypes = self.loaded.rows, expect(dtypes, dict)
        self.held = expect(held, dict)
        self.count = len(self.loaded.columns) + len(held)
        self.positions: Sequence[int] = range(self.count)
        """The position in the object of each of the store's columns."""
        self.unfilled: list[int] = []
        """The positions of the columns of Python objects, which are filled in later."""
        if held:
            self.positions = [position for position in self.positions if position not in held]
            self.unfilled = sorted(position for position, values in held.items() if values is None)
            fits = len(self.unfilled) * self.rows <= most_objects
            require(fits, "a frame is larger than its objects")
        self._values = dict(zip(self.positions, loaded.columns, strict=True)) | held

    def array(self, position: int) -> Any:
        if self.held.get(position, ()) is None:
            return np.empty(self.rows, object)
        return join(self._values[position], self._dtypes.get(position), self.rows)

    def index(self, recipe: Any, first: int) -> pd.Index:
        """Make the index whose levels are the columns from `first` on."""
        arrays = [self.array(position) for position in range(first, self.count)]
        if isinstance(recipe, pd.Index):
            require(len(arrays) <= 1 and len(recipe) == self.rows, "an index has the wrong length")
            return recipe
        shape, *args = expect(recipe, tuple)
        require(shape in ("flat", "levels"), "unknown index")
        return _flat_index(arrays, *args) if shape == "flat" else _multi_index(arrays, *args)


def _columns(loader: Loader, number: Any, dtypes: Any, held: Any) -> Columns:
    loaded = expect(loader.fetched(loader.view(number), KIND), Loaded)
    # Each object that is still to be put in takes at least a byte of the stream.
    return Columns(loaded, dtypes, held, most_objects=loader.stream_size)


def _flat_index(arrays: list[Any], name: Any, freq: Any) -> pd.Index:
    (values,) = arrays
    is_ints = type(values) is np.ndarray and values.dtype == np.int64
    is_plain = is_ints or type(values) is pd.arrays.ArrowStringArray
    if is_plain and freq is None and (name is None or type(name) is str):
        return pd.Index._simple_new(values, name)  # The constructor would find nothing to convert.
    index = pd.Index(values, values.dtype, copy=False, name=name, tupleize_cols=False)
    if freq is not None:
        expect(index, pd.DatetimeIndex, pd.TimedeltaIndex)
        # The public setter would generate the whole range again, to compare it.
        holder = index._data if hasattr(index._data, "_freq") else index
        holder._freq = instance(freq, pd.offsets.BaseOffset)
    return index


def _multi_index(arrays: list[Any], names: Any, levels: Any, sortorder: Any) -> pd.MultiIndex:
    for codes, level in zip(arrays, expect(levels, list), strict=True):
        checked_codes(codes, len(instance(level, pd.Index)))
    options = {"sortorder": expect(sortorder, int, type(None)), "names": expect(names, list)}
    return pd.MultiIndex(levels, arrays, verify_integrity=False, **options)


def _as_class(obj: Any, cls: Any) -> Any:
    """Move an object's data into an instance of a subclass, whose `__init__` is not run."""
    if cls is None:
        return obj
    require(isinstance(cls, type) and issubclass(cls, type(obj)), "not a subclass")
    return cls._from_mgr(obj._mgr, obj._mgr.axes)


def _frame(
    loader: Loader, number: Any, dtypes: Any, held: Any, index: Any, labels: Any, cls: Any = None
) -> pd.DataFrame:
    return _as_class(frame_of(_columns(loader, number, dtypes, held), index, labels), cls)


def frame_of(columns: Columns, index: Any, labels: Any) -> pd.DataFrame:
    width = len(instance(labels, pd.Index))
    require(width <= columns.count, "a frame has more labels than columns")
    blocks = [
        (block, [columns.positions[n] for n in rows]) for block, rows in columns.loaded.blocks
    ]
    if unfilled := columns.unfilled:
        blocks.append((np.empty((len(unfilled), columns.rows), object), unfilled))
    placed = {position for _, positions in blocks for position in positions}
    require(max(placed, default=-1) < width, "an index is in a block")
    for position in range(width):
        if position not in placed:
            array = columns.array(position)
            blocks.append((array[None] if type(array) is np.ndarray else array, [position]))
    made = [(values, np.array(positions, np.intp)) for values, positions in blocks]
    return _from_blocks(made, columns.index(index, width), labels)


def _series(
    loader: Loader, number: Any, dtypes: Any, held: Any, index: Any, name: Any, cls: Any = None
) -> pd.Series:
    return series_of(_columns(loader, number, dtypes, held), index, name, cls)


def series_of(columns: Columns, index: Any, name: Any, cls: Any = None) -> pd.Series:
    values = columns.array(0)
    series = _as_class(pd.Series(values, columns.index(index, 1), values.dtype, copy=False), cls)
    series.name = name
    return series


def _index(loader: Loader, number: Any, dtypes: Any, held: Any, recipe: Any) -> pd.Index:
    return _columns(loader, number, dtypes, held).index(recipe, 0)


def _array(loader: Loader, number: Any, dtypes: Any, held: Any) -> Any:
    array = _columns(loader, number, dtypes, held).array(0)
    return pd.array(array, copy=False) if type(array) is np.ndarray else array


def _range(loader: Loader, start: Any, stop: Any, step: Any, name: Any) -> pd.RangeIndex:
    numbers = range(expect(start, int), expect(stop, int), expect(step, int))
    return pd.RangeIndex.from_range(numbers) if name is None else pd.RangeIndex(numbers, name=name)


def _set_state(loader: Loader, obj: Any, state: Any) -> None:
    require(isinstance(obj, pd.DataFrame | pd.Series), "not a frame or a series")
    objects, attrs, duplicates, extra = state
    for position, items in expect(objects, dict).items():
        out = obj._values if obj.ndim == 1 else obj._get_column_array(expect(position, int))
        fits = expect(out, np.ndarray).dtype.kind == "O" and len(expect(items, list)) == len(out)
        require(fits, "a column has the wrong length")
        out[:] = np.fromiter(items, object, len(items))
    obj.attrs = expect(attrs, dict)
    if not duplicates:
        obj.flags.allows_duplicate_labels = False
    if "name" in expect(extra, dict) and obj.ndim == 1:  # Release 1.0.0 could save it twice.
        extra = {name: value for name, value in extra.items() if name != "name"}
    if undeclared := [name for name in extra if name not in obj._metadata]:
        for name in undeclared if loader.restricted else ():
            is_free = not hasattr(type(obj), name) and name not in obj._internal_names_set
            require(is_free and not name.startswith("_"), f"{name!r} needs trusted=True")
        object.__setattr__(obj, "_metadata", [*obj._metadata, *undeclared])
    for name, value in extra.items():
        object.__setattr__(obj, name, value)


RULES = kind_rules(
    pandas_frame=_frame,
    pandas_series=_series,
    pandas_index=_index,
    pandas_array=_array,
    pandas_range=_range,
    pandas_state=_set_state,
)
