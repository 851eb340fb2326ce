"""Split the partitions of one dask frame into the sections of a frame store, and build them again.

A store has one schema, but dask's partitions need not agree: a left merge gives integers in one
and floats in the next. So the first partition with rows decides the schema. A column that does not
fit it has nulls in the store, and its values go in the section's rest. Nothing is ever cast.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any

import pandas as pd
import pyarrow as pa

from archiver.checks import require
from archiver.codecs.core.rules import expect
from archiver.codecs.frames.reading import Fetch
from archiver.codecs.frames.sections import Section
from archiver.codecs.frames.tiling import Column, Rows
from archiver.codecs.frames.writing import column_name
from archiver.codecs.pandas import building, joining, saving
from archiver.codecs.pandas.splitting import Stored
from archiver.container.read.reader import ChunkReader

_Key = tuple[str, int]
"""A column's name, and how many columns before it have that name."""
_Type = tuple[pa.DataType, bool]
"""A column's Arrow type, and whether it marks nulls by value."""


def shown_columns(obj: Any) -> list[tuple[str, str]]:
    """Return the names and dtypes that a view lists for a frame, a series or an index."""
    if isinstance(obj, pd.DataFrame):
        return [(column_name(label), str(dtype)) for label, dtype in obj.dtypes.items()]
    return [(saving.flat_name(obj), str(obj.dtype))]


class Splitter:
    """Any thread may split a partition."""

    def __init__(self, meta: Any) -> None:
        self._meta = meta
        self._types: dict[_Key, _Type] | None = None
        self._left_out: dict[_Key, None] = {}
        """The columns for which some partition has no values in the store."""
        self._lock = threading.Lock()

    def split(self, value: Any) -> tuple[Rows | None, Any]:
        """Return a partition's rows for the store, and its rest."""
        if not isinstance(value, pd.DataFrame | pd.Series | pd.Index):
            raise TypeError(f"a partition is a {type(value).__name__}, and not a pandas object")
        if not len(value):
            return None, (None, value)
        columns, recipe = _take_apart(value)
        keys, stored = _keys(columns.names), _stored(columns)
        with self._lock:
            if self._types is None:
                self._types = {key: _type(each) for key, each in stored.items()}
            types = self._types
            fitting = {key: each for key, each in stored.items() if types.get(key) == _type(each)}
            self._left_out |= {key: None for key in (*keys, *types) if key not in fitting}
        cells = [fitting[k].column if k in fitting else _nulls(t) for k, (t, _) in types.items()]
        rows = Rows(len(value), cells)
        if not _is_plain(value) or recipe is value:
            return rows, (None, value)
        for position in [each for each in columns.stored if keys[each] not in fitting]:
            columns.hold(position)
        numbers = {key: number for number, key in enumerate(types)}
        forms = [each.form for each in fitting.values()]
        layout = [numbers[key] for key in fitting], forms, columns.blocks()
        more: tuple[Any, ...]
        if isinstance(value, pd.Index):
            kind, more = "index", ()
        elif isinstance(value, pd.Series):
            kind, more = "series", (value.name, value.attrs)
        else:
            kind, more = "frame", (value.columns, value.attrs)
        return rows, (kind, *layout, columns.dtypes, columns.held | columns.objects, recipe, *more)

    def schema(self) -> tuple[pa.Schema, dict[str, Any]]:
        """Return the store's schema and its optional metadata.

        The first partition with rows decides the schema and `marked`. Any may add to the rest.
        """
        with self._lock:
            types, left_out = self._types, self._left_out.copy()
        if types is None:  # No partition has rows.
            types = {key: _type(each) for key, each in _stored(_take_apart(self._meta)[0]).items()}
        extra = {
            "marked": [number for number, (_, marked) in enumerate(types.values()) if marked],
            "objects": [name for name, _ in left_out],
            "mixed": [number for number, key in enumerate(types) if key in left_out],
        }
        return pa.schema([(name, kind) for (name, _), (kind, _) in types.items()]), extra


def _take_apart(value: Any) -> tuple[saving.Columns, Any]:
    """Return a partition's columns, and what makes its index from them."""
    columns = saving.Columns()
    if isinstance(value, pd.Index):
        return columns, columns.add_index(value, unnamed=saving.UNNAMED)
    frame = value.to_frame(saving.flat_name(value)) if value.ndim == 1 else value
    for position, label in enumerate(frame.columns.tolist()):
        array = frame._get_column_array(position)
        columns.add_data(column_name(label), array, in_block=value.ndim == 2)
    # Row numbers are a RangeIndex in some partitions and not in others, and are no column.
    is_numbering = value.index.name is None and value.index.dtype.kind == "i"
    return columns, value.index if is_numbering else columns.add_index(value.index)


def _is_plain(value: Any) -> bool:
    """Whether its columns, labels and `attrs` are all that there is to a partition."""
    if isinstance(value, pd.Index):
        return True
    cls = type(value)
    is_pandas = cls in (pd.DataFrame, pd.Series) and value._metadata == cls._metadata
    return is_pandas and value.flags.allows_duplicate_labels


def _keys(names: list[str]) -> list[_Key]:
    counters: defaultdict[str, Iterator[int]] = defaultdict(count)
    return [(name, next(counters[name])) for name in names]


def _stored(columns: saving.Columns) -> dict[_Key, Stored]:
    keys = _keys(columns.names)
    return {keys[position]: _widened(each) for position, each in columns.stored.items()}


def _type(stored: Stored) -> _Type:
    return stored.kind, stored.marked


def _widened(stored: Stored) -> Stored:
    """Give all codes one width: pandas chooses it by each partition's number of categories."""
    if not (pa.types.is_dictionary(stored.kind) and stored.marked):
        return stored
    kind = pa.dictionary(pa.int32(), stored.kind.value_type, stored.kind.ordered)

    def take(start: int, stop: int) -> pa.Array:
        rows = stored.column.take(start, stop)
        return pa.DictionaryArray.from_arrays(
            rows.indices.cast(kind.index_type), rows.dictionary, ordered=kind.ordered, safe=False
        )

    return Stored(kind, Column(take, 4), "numpy:<i4", True)


def _nulls(kind: pa.DataType) -> Column:
    return Column(lambda start, stop: pa.nulls(stop - start, kind), 8)


def read(section: Section, rest: Any, reader: ChunkReader, verify: bool) -> Any:
    """Return the partition that `Splitter.split` was given. Use it under `malformed`."""
    kind, *args = expect(rest, tuple)
    if kind is None:
        (value,) = args
        require(isinstance(value, pd.DataFrame | pd.Series | pd.Index), "not a pandas object")
        return value
    numbers, forms, blocks, dtypes, held, recipe, *more = args
    fetch = Fetch(section.columns([expect(number, int) for number in expect(numbers, list)]))
    require(len(expect(forms, list)) == len(numbers), "the list of forms is invalid")
    loaded = joining.read_frame(fetch, {"forms": forms, "blocks": blocks})
    reader.read(fetch.reads(), verify=verify)
    columns = building.Columns(loaded, dtypes, held, most_objects=0)
    if kind == "index":
        return columns.index(recipe, 0)
    labels, attrs = more
    build: Any = {"frame": building.frame_of, "series": building.series_of}[kind]
    value = build(columns, recipe, labels)
    value.attrs = expect(attrs, dict)
    return value
