"""polars' LazyFrame: its query is run, and the rows that it gives are saved. The plan is not."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import polars as pl
import pyarrow as pa

from archiver import kinds
from archiver.codecs.core import handles
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import kind_rules, pickles_like
from archiver.codecs.core.saver import Saver
from archiver.codecs.frames import streaming, tiling, writing
from archiver.codecs.frames.tiling import Rows
from archiver.codecs.polars import dtypes, frames
from archiver.container.format.records import View

_TYPE = "polars.LazyFrame"
_SERIES_OVERHEAD_BYTES = 512
_BATCH_ROWS = 1 << 14
"""polars makes several batches ahead of the writer, so small ones take less memory."""


def _reduce(lazy: pl.LazyFrame, saver: Saver) -> Any:
    if not pickles_like(type(lazy), pl.LazyFrame):
        return handles.keep_reference(lazy, saver, handles.OWN_WAY, "Dump `.collect()`.")
    subclass = () if type(lazy) is pl.LazyFrame else (type(lazy),)
    with dtypes.refusals():
        schema = lazy.collect_schema()
        if _can_stream(schema):
            return kinds.polars_lazy, (*_save_stream(lazy, schema, saver), *subclass)
        frame = lazy.collect()
    view: View = {"type": _TYPE, "shape": frame.shape}
    return kinds.polars_lazy, (*frames.save(view, frame.get_columns(), saver), *subclass)


def _can_stream(schema: pl.Schema) -> bool:
    """Python objects and the dtypes go in the pickle stream, which is complete before any store."""
    is_known = all(map(dtypes.is_arrow, schema.dtypes()))
    return bool(schema) and is_known and hasattr(pl.LazyFrame, "collect_batches")


def _save_stream(lazy: pl.LazyFrame, schema: pl.Schema, saver: Saver) -> tuple[Any, ...]:
    fields = [frames.field_of(name, dtype) for name, dtype in schema.items()]
    shown = [(name, str(dtype)) for name, dtype in schema.items()]
    view: View = {"type": _TYPE, "library": "polars", "columns": shown}
    rows = streaming.counted(lazy, view, _batches(lazy, schema), saver.url)
    number = writing.save(saver, view, pa.schema(fields), rows, {"objects": []})
    return number, [(name, dtype, None, None) for name, dtype in schema.items()]


def _batches(lazy: pl.LazyFrame, schema: pl.Schema) -> Iterator[Rows]:
    """Run the query, and join small batches, so that a selective filter makes few partitions."""

    def weigh(batch: pl.DataFrame, before: pl.DataFrame | None) -> int:
        if batch.schema != schema:
            raise ValueError(f"its rows have {batch.schema}, but its plan has {schema}")
        return int(batch.estimated_size()) + _SERIES_OVERHEAD_BYTES * batch.width

    limit = tiling.partition_bytes(len(schema))
    with dtypes.refusals():
        batches = lazy.collect_batches(chunk_size=_BATCH_ROWS)
        yield from map(_rows, streaming.regrouped(batches, weigh, limit))


def _rows(batches: list[pl.DataFrame]) -> Rows:
    frame = pl.concat(batches, rechunk=False)
    return Rows(frame.height, [frames.column_of(series)[1] for series in frame.get_columns()])


def _build(loader: Loader, number: Any, described: Any, cls: Any = None) -> pl.LazyFrame:
    return frames.as_class(frames.build_frame(loader, number, described).lazy(), cls)


REDUCERS = {pl.LazyFrame: _reduce}
RULES = kind_rules(polars_lazy=_build)
