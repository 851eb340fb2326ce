"""`pyarrow.dataset`: its rows are saved, never the names of its files.

Arrow's scanner decodes whole row groups, and reads ahead of a slow consumer. So a Parquet file is
read batch by batch instead, wherever that gives what the scanner would.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from archiver.codecs.arrow.streams import save_stream
from archiver.codecs.core.saver import Saver
from archiver.container.format.records import CHUNK_BYTES

_BATCH_ROWS = 1 << 16
_BUFFER_BYTES = 64 << 10
"""For each column of a file."""
_LOW_MEMORY_OPTIONS = {"batch_readahead": 1, "fragment_readahead": 1, "use_threads": False}


def _batches(dataset: ds.Dataset) -> Iterator[pa.RecordBatch]:
    try:
        is_parquet = isinstance(getattr(dataset, "format", None), ds.ParquetFileFormat)
        fragments = dataset.get_fragments() if is_parquet else None
    except ValueError:  # It has a filter, which only a scanner can apply.
        fragments = None
    if fragments is None:
        yield from dataset.to_batches(**_LOW_MEMORY_OPTIONS)
    for fragment in fragments or ():
        yield from _parquet_batches(fragment, dataset.schema)


def _parquet_batches(fragment: Any, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    keys = ds.get_partition_keys(fragment.partition_expression)
    if not _is_plain(fragment, schema, keys):
        yield from fragment.to_batches(schema=schema, **_LOW_MEMORY_OPTIONS)
        return
    names = [name for name in schema.names if name not in keys]
    with pq.ParquetFile(fragment.open(), buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        for group in fragment.row_groups:
            fitting = CHUNK_BYTES * group.num_rows // max(1, group.total_byte_size)
            rows = max(1, min(_BATCH_ROWS, fitting))
            for batch in file.iter_batches(rows, [group.id], names, use_threads=False):
                columns = [
                    pa.repeat(pa.scalar(keys[field.name], field.type), len(batch))
                    if field.name in keys
                    else batch[field.name]
                    for field in schema
                ]
                yield pa.RecordBatch.from_arrays(columns, schema=schema)


def _is_plain(fragment: Any, schema: pa.Schema, keys: dict[str, Any]) -> bool:
    """Whether each column is either in the file as it is, or a simple key of the file's path."""
    stored = fragment.physical_schema
    types = dict(zip(stored.names, stored.types))
    options = fragment.format.default_fragment_scan_options
    return (
        len(types) == len(stored)
        and fragment.format.read_options == ds.ParquetReadOptions()
        and options == ds.ParquetFragmentScanOptions()
        and fragment.metadata.schema.to_arrow_schema() == stored
        and types.keys().isdisjoint(keys)
        and not keys.keys() >= set(schema.names)
        and all(
            not pa.types.is_dictionary(field.type)
            if field.name in keys
            else field.name in types and types[field.name] == field.type
            for field in schema
        )
    )


def _reduce_dataset(dataset: ds.Dataset, saver: Saver) -> Any:
    return save_stream(dataset, dataset.schema, partial(_batches, dataset), saver)


def _reduce_scanner(scanner: ds.Scanner, saver: Saver) -> Any:
    return save_stream(scanner, scanner.projected_schema, scanner.to_batches, saver)


def _reduce_parquet(files: pq.ParquetDataset, saver: Saver) -> Any:
    """It keeps its `filters=` beside its dataset, which has the rows that they leave out."""
    dataset, condition = files._dataset, files._filter_expression
    return _reduce_dataset(dataset if condition is None else dataset.filter(condition), saver)


REDUCERS = {
    ds.Dataset: _reduce_dataset,
    ds.Scanner: _reduce_scanner,
    pq.ParquetDataset: _reduce_parquet,
}
