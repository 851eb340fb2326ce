"""Readers, datasets and scanners: streamed to a store, which loads as a Table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from archiver import kinds
from archiver.codecs.arrow import tables
from archiver.codecs.core.saver import Saver
from archiver.codecs.frames import encoding, streaming, tiling, writing
from archiver.codecs.frames.tiling import Rows

_ARRAY_OVERHEAD_BYTES = 512
"""The memory that an array takes apart from its values. It dominates for very short arrays."""


@dataclass
class Stream:
    """Batches that are saved like a reader, but in smaller partitions, to use less memory."""

    schema: pa.Schema
    batches: Iterable[pa.RecordBatch]
    partition_bytes: int


def _reduce_stream(stream: Stream, saver: Saver) -> Any:
    return save_stream(stream, stream.schema, lambda: stream.batches, saver, stream.partition_bytes)


def _reduce_reader(reader: pa.RecordBatchReader, saver: Saver) -> Any:
    return save_stream(reader, reader.schema, lambda: reader, saver)


def save_stream(
    source: object,
    schema: pa.Schema,
    batches: Callable[[], Iterable[pa.RecordBatch]],
    saver: Saver,
    partition_bytes: int | None = None,
    name: str = "pyarrow.Table",
) -> Any:
    """Reduce a source of batches. Nothing is read from it until the walk has succeeded."""
    view = tables.table_view("Table", schema, 0)
    view["type"] = name

    def row_batches() -> Iterator[Rows]:
        yield from map(tables.rows_of, _tables(batches(), schema, partition_bytes))

    rows = streaming.counted(source, view, row_batches(), saver.url)
    return kinds.arrow_table, tables.save(saver, view, schema, rows)


def _tables(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, wanted_bytes: int | None
) -> Iterator[pa.Table]:
    """Join batches until they fill a partition."""
    coded = [column for column, kind in enumerate(schema.types) if writing.has_dictionary(kind)]

    def weigh(batch: pa.RecordBatch, before: pa.RecordBatch | None) -> int:
        size = sum(encoding.weight(array) + _ARRAY_OVERHEAD_BYTES for array in batch.columns)
        new = (_new_dictionaries(batch[c], before[c]) for c in coded if before is not None)
        return size + sum(new)

    groups = streaming.regrouped(batches, weigh, tiling.partition_bytes(len(schema), wanted_bytes))
    return map(partial(pa.Table.from_batches, schema=schema), groups)


def _new_dictionaries(array: pa.Array, before: pa.Array) -> int:
    """Return the size of the dictionaries that an array does not share with the one before it."""
    pairs = zip(encoding.dictionaries(array), encoding.dictionaries(before))
    return sum(encoding.weight(a) for a, b in pairs if not encoding.same_memory(a, b))


REDUCERS = {pa.RecordBatchReader: _reduce_reader, Stream: _reduce_stream}
