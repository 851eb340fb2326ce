"""Read and write Parquet and Feather files, one record batch at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow as pa

from archiver.checks import reading
from archiver.container.files.source_file import SourceFile

_BATCH_BYTES = 4 << 20
_ROW_GROUP_BYTES = 32 << 20
_MAX_BATCH_ROWS = 1 << 16


def _checked(
    url: str, format: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> pa.RecordBatchReader:
    def each() -> Iterator[pa.RecordBatch]:
        with reading(url, format):
            for batch in batches:
                batch.validate(full=True)
                yield batch

    return pa.RecordBatchReader.from_batches(schema, each())


def read_parquet(file: SourceFile, url: str) -> pa.RecordBatchReader:
    import pyarrow.parquet as pq

    def batches() -> Iterator[pa.RecordBatch]:
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
            rows = min(max(rows, 1), _MAX_BATCH_ROWS)
            yield from parquet.iter_batches(rows, [number], use_threads=False)

    with reading(url, "Parquet"):
        # With a buffer, a column is read page by page, however large its row group.
        options = {"buffer_size": 1 << 18, "pre_buffer": False, "page_checksum_verification": True}
        parquet = pq.ParquetFile(file.reopened(), **options)
        return _checked(url, "Parquet", parquet.schema_arrow, batches())


def read_feather(file: SourceFile, url: str) -> pa.RecordBatchReader:
    with reading(url, "Feather"):
        start = file.reopened().read(4)
        if start == b"FEA1":
            from pyarrow import feather

            table = feather.read_table(file.reopened())
            return _checked(url, "Feather", table.schema, table.to_batches())
        if start != b"ARRO":
            stream = pa.ipc.open_stream(file.reopened())
            return _checked(url, "Arrow", stream.schema, stream)
        ipc = pa.ipc.open_file(file.reopened())
        return _checked(
            url, "Feather", ipc.schema, map(ipc.get_batch, range(ipc.num_record_batches))
        )


def write_parquet(table: pa.RecordBatchReader, file: IO[bytes]) -> None:
    import pyarrow.parquet as pq

    def storable(batch: pa.RecordBatch) -> pa.RecordBatch:
        """Decode dictionaries of nested values (from `pandas.cut`, say), which Parquet lacks."""
        for number, (field, column) in enumerate(zip(batch.schema, batch.columns)):
            if pa.types.is_dictionary(field.type) and field.type.value_type.num_fields:
                values = column.dictionary.take(column.indices)
                batch = batch.set_column(number, field.with_type(values.type), values)
        return batch

    empty = [pa.nulls(0, field.type) for field in table.schema]
    schema = storable(pa.RecordBatch.from_arrays(empty, schema=table.schema)).schema
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        group: list[pa.RecordBatch] = []
        size = 0
        for batch in map(storable, table):
            group.append(batch)
            if (size := size + batch.nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        writer.write_table(pa.Table.from_batches(group, schema))


def write_feather(table: pa.RecordBatchReader, file: IO[bytes]) -> None:
    """Write a Feather file, re-encoding each batch against one growing dictionary per column.

    The format lets a later batch add values to a dictionary, but not replace the dictionary.
    """
    import pyarrow.compute as pc

    known: dict[int, pa.Array] = {}
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
    with pa.ipc.new_file(file, table.schema, options=options) as writer:
        for batch in table:
            columns = batch.columns
            for number, column in enumerate(columns):
                if pa.types.is_dictionary(column.type):
                    values = known.setdefault(number, column.dictionary)
                    if not values.equals(column.dictionary):
                        values = known[number] = pa.concat_arrays(
                            [values, column.dictionary]
                        ).unique()
                        codes = pc.index_in(column.dictionary, values).take(column.indices)
                        columns[number] = pa.DictionaryArray.from_arrays(
                            codes.cast(column.type.index_type), values, ordered=column.type.ordered
                        )
            writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=table.schema))
