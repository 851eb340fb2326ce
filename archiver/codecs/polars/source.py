"""A polars LazyFrame that reads a stored table.

Invariant: polars itself decides which rows match. Its own source for Arrow datasets leaves that to
Arrow, which compares NaN and enums otherwise, and so loses rows. Here the Arrow form of a predicate
is only a hint for skipping partitions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from archiver.checks import malformed
from archiver.codecs.frames import schemas
from archiver.codecs.frames.statistics import plain
from archiver.codecs.polars import dtypes
from archiver.codecs.polars.frames import cleaned
from archiver.errors import UsageError

Batches = Callable[[list[str], Any], Iterator[pa.RecordBatch]]
"""Takes names and an Arrow expression or None. It may leave out rows that fail the expression."""


def compares_alike(kind: pa.DataType) -> bool:
    """Whether the Arrow form of a predicate on this type keeps the rows that polars keeps.

    polars compares an enum by position, rounds a literal to float32, and hands over a time of any
    zone but UTC shifted by some hours. NaN is no concern: cells that hold one have no bounds.
    """
    is_zoned = getattr(plain(kind), "tz", None) not in (None, "UTC")
    return not (getattr(kind, "ordered", False) or plain(kind) == pa.float32() or is_zoned)


class _Listener:
    """A dataset with no rows, which keeps the filter that polars hands down to it."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema, self.heard = schema, None

    def to_batches(self, filter: Any = None, **options: Any) -> list[pa.RecordBatch]:
        self.heard = filter
        return []

    def to_table(self, columns: Any = None, filter: Any = None, **options: Any) -> pa.Table:
        self.heard = filter
        return self.schema.empty_table().select(columns or self.schema.names)


def lazy_frame(stored: pa.Schema, batches: Batches, where: str) -> pl.LazyFrame:
    if len(set(stored.names)) < len(stored):
        raise UsageError(
            f"{where} has two columns with the same name, which polars does not allow. Use `scan`."
        )
    with malformed(where, "a frame store"), dtypes.refusals():
        schema = pa.schema([schemas.map_fields(field, cleaned) for field in stored])
        polars_schema = pl.from_arrow(pa.Table.from_batches([], schema)).schema

    def frames(
        columns: list[str] | None, predicate: Any, most: int | None, batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        listener, names = _Listener(schema), schema.names if columns is None else columns
        needed = [
            *dict.fromkeys([*names, *([] if predicate is None else predicate.meta.root_names())])
        ]
        if predicate is not None and most is None:  # `most` counts rows before the predicate.
            pl.scan_pyarrow_dataset(listener).filter(predicate).collect()
        fields = pa.schema(map(schema.field, needed))
        for batch in batches(needed, listener.heard):
            with malformed(where, "a frame store"), dtypes.refusals():
                frame = pl.from_arrow(pa.Table.from_arrays(batch[:most].columns, schema=fields))
            yield (frame if predicate is None else frame.filter(predicate)).select(names)
            if most is not None and (most := most - len(batch)) <= 0:
                return

    return register_io_source(frames, schema=polars_schema)
