"""The frames and series of polars, which pass through Arrow one partition at a time.

The stream has, for each column: its name, its dtype, how it is sorted, and its Python objects if
that is what it holds.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, kind_rules, pickles_like
from archiver.codecs.core.saver import Saver
from archiver.codecs.frames import encoding, schemas, tiling, writing
from archiver.codecs.frames.layouts import Layout, layout_of
from archiver.codecs.frames.reading import Fetch
from archiver.codecs.frames.tiling import Column, Rows
from archiver.codecs.polars import dtypes
from archiver.container.format.records import View

_KEPT_METADATA = (b"_PL_ENUM", b"_PL_CATEGORICAL")
_ZERO_COPY = (Layout.FIXED, Layout.BITS)
_SIMPLE = {
    **{
        getattr(pl, name): getattr(pa, name.lower())()
        for name in "Int8 Int16 Int32 Int64 UInt8 UInt16 UInt32 UInt64 Float32 Float64".split()  # noqa: SIM905
    },
    pl.Boolean: pa.bool_(),
    pl.String: pa.large_string(),
}
"""The commonest dtypes, with their types in a store. They need no conversion and no metadata."""
_SIMPLE_IDS = {kind.id for kind in _SIMPLE.values()}
_newest, _oldest = cache(pl.CompatLevel.newest), cache(pl.CompatLevel.oldest)


class _Loaded(NamedTuple):
    rows: int
    columns: list[list[pl.Series]]


class _Dtypes:
    """One object for each simple dtype, which the stream then has only once."""

    def __init__(self) -> None:
        self.simple: dict[type, Any] = {}

    def plan(self, saver: Saver) -> None:
        pass


def field_of(name: str, dtype: Any) -> pa.Field:
    # Few readers accept Arrow's view types, so take the schema from the oldest level, which has
    # none. A store has the same layout for both.
    empty = pl.Series(name, [], dtypes.storable(dtype)).to_frame()
    return empty.to_arrow(compat_level=_oldest()).schema.field(0)


def _simple_column(series: pl.Series, kind: pa.DataType) -> Column:
    def take(level: Any, start: int, stop: int) -> pa.Array:
        return series.slice(start, stop - start).to_arrow(compat_level=level)

    own = partial(take, _newest())
    if layout_of(kind) in _ZERO_COPY:
        return Column(own, max(1, kind.bit_width // 8))
    if (size := int(series.estimated_size())) <= writing.SMALL_FRAME_BYTES:
        # At the oldest level, polars itself turns its string views into the layout of a store.
        return Column(partial(take, _oldest()), 8 + size // max(1, len(series)))
    return Column(own, lambda start, stop: encoding.weight(own(start, stop)))


def column_of(series: pl.Series) -> tuple[pa.Field, Column]:
    if (kind := _SIMPLE.get(type(series.dtype))) is not None:
        return pa.field(series.name, kind), _simple_column(series, kind)
    dtype, field = dtypes.storable(series.dtype), field_of(series.name, series.dtype)
    # Otherwise a slice's dictionary would have the values of all of its parent's lists.
    must_copy = field.type.num_fields and writing.has_dictionary(field.type)

    def take(start: int, stop: int) -> pa.Array:
        rows = series.slice(start, stop - start)
        rows = rows.gather(pl.int_range(len(rows), eager=True)) if must_copy else rows
        return dtypes.converted(rows, dtype).to_arrow(compat_level=_newest())

    if any(
        pa.types.is_decimal(kind) or pa.types.is_time(kind) for kind in schemas.walk(field.type)
    ):
        for start in range(0, len(series), tiling.PARTITION_ROWS):  # polars checks no ranges.
            writing.check(series.name, take(start, start + tiling.PARTITION_ROWS))
    if layout_of(field.type) in (*_ZERO_COPY, Layout.DICTIONARY):
        return field, Column(take, max(1, field.type.bit_width // 8))
    return field, Column(take, lambda start, stop: encoding.weight(take(start, stop)))


def save(view: View, columns: list[pl.Series], saver: Saver) -> tuple[Any, ...]:
    stored, described, objects, shown = [], [], [], []
    known = saver.collector(_Dtypes).simple
    for series in columns:
        items, flags, dtype = None, series.flags, series.dtype
        if type(dtype) in _SIMPLE:
            dtype = known.setdefault(type(dtype), dtype)
        shown.append((series.name, str(dtype)))
        if isinstance(dtype, pl.Object):
            items = series.to_list()
            objects.append(series.name)
        else:
            stored.append(column_of(series))
        order = (
            "ascending" if flags["SORTED_ASC"] else "descending" if flags["SORTED_DESC"] else None
        )
        described.append((series.name, dtype, order, items))
    view["library"] = "polars"
    view["columns"] = shown
    schema = pa.schema([field for field, _ in stored])
    rows = Rows(view["shape"][0], [column for _, column in stored])
    return writing.save(saver, view, schema, rows, {"objects": objects}), described


def _reduce_frame(frame: pl.DataFrame, saver: Saver) -> Any:
    if not pickles_like(type(frame), pl.DataFrame):
        return NotImplemented
    view: View = {"type": "polars.DataFrame", "shape": frame.shape}
    return _reduced(kinds.polars_frame, frame, save(view, frame.get_columns(), saver))


def _reduce_series(series: pl.Series, saver: Saver) -> Any:
    if not pickles_like(type(series), pl.Series):
        return NotImplemented
    view: View = {"type": "polars.Series", "shape": series.shape, "dtype": str(series.dtype)}
    return _reduced(kinds.polars_series, series, save(view, [series], saver))


def _reduced(kind: Any, obj: Any, args: tuple[Any, ...]) -> Any:
    return kind, args if type(obj) in (pl.DataFrame, pl.Series) else (*args, type(obj))


def cleaned(field: pa.Field) -> pa.Field:
    """Drop the metadata by which polars would look up a class, or take bytes for pointers."""
    require(not isinstance(field.type, pa.BaseExtensionType), "a column has an extension type")
    kept = {k: v for k, v in (field.metadata or {}).items() if k.startswith(_KEPT_METADATA)}
    return field.with_metadata(kept) if field.metadata else field


def read_frame(fetch: Fetch, view: View) -> _Loaded:
    def keep(parts: list[Any], partition: int, field: pa.Field | None, array: pa.Array) -> None:
        with dtypes.refusals():
            if field is None:
                parts[partition] = pl.Series("", array)
            else:
                table = pa.Table.from_arrays([array], schema=pa.schema([field]))
                parts[partition] = pl.from_arrow(table, rechunk=False).to_series()

    loaded = _Loaded(fetch.frame.rows, [])
    for column, stored in enumerate(fetch.frame.fields):
        kind, field = stored.type, None
        if kind.id not in _SIMPLE_IDS or stored.metadata:
            field = schemas.map_fields(stored, cleaned)
            kind = field.type
        parts: list[Any] = [None] * len(fetch.frame.partitions)
        transient = layout_of(kind) not in _ZERO_COPY
        for partition in fetch.frame.partitions:
            use = partial(keep, parts, partition, field)
            fetch.array(partition, column, kind, use, transient=transient)
        loaded.columns.append(parts)
    return loaded


def _columns(loader: Loader, number: Any, described: Any) -> tuple[int, list[pl.Series]]:
    rows, stored = expect(loader.fetched(loader.view(number), writing.KIND), _Loaded)
    remaining, columns = iter(stored), []
    for name, dtype, order, items in expect(described, list):
        if items is not None:
            series = pl.Series(expect(name, str), expect(items, list), pl.Object)
        elif parts := next(remaining):
            parts = [dtypes.converted(part, dtypes.checked(dtype)) for part in parts]
            series = pl.concat(parts, rechunk=False).alias(expect(name, str))
        else:
            series = pl.Series(expect(name, str), [], dtypes.checked(dtype))
        require(len(series) == rows, "a column has the wrong length")
        if order is not None and items is None:
            series = series.set_sorted(descending=order == "descending")
        columns.append(series)
    return rows, columns


def as_class(obj: Any, cls: Any) -> Any:
    if cls is not None:
        require(isinstance(cls, type) and issubclass(cls, type(obj)), "not a subclass")
        obj.__class__ = cls
    return obj


def build_frame(loader: Loader, number: Any, described: Any, cls: Any = None) -> pl.DataFrame:
    with dtypes.refusals():
        rows, columns = _columns(loader, number, described)
        if not columns:
            return as_class(pl.DataFrame(height=rows) if rows else pl.DataFrame(), cls)
        by_name = {series.name: series for series in columns}
        # A list is faster, but polars would make up a name in place of an empty one.
        return as_class(pl.DataFrame(by_name if "" in by_name else [*by_name.values()]), cls)


def _build_series(loader: Loader, number: Any, described: Any, cls: Any = None) -> pl.Series:
    with dtypes.refusals():
        _, (series,) = _columns(loader, number, described)
    return as_class(series, cls)


REDUCERS = {pl.DataFrame: _reduce_frame, pl.Series: _reduce_series}
RULES = kind_rules(polars_frame=build_frame, polars_series=_build_series)
