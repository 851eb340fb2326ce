"""Read a folder of Parquet files as one table, with a column for each level of `key=value` folders.

This is the layout of Hive, Spark, DuckDB, polars and `pyarrow.dataset`. One file is open at a time.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from archiver.container.files.source_file import SourceFile
from archiver.errors import UsageError, printable, shown, storage_errors
from archiver.foreign.arrow_files import read_parquet
from archiver.foreign.detection import format_of
from archiver.foreign.notes import counted, note, note_left_out
from archiver.storage.base import Location

_NULL = "__HIVE_DEFAULT_PARTITION__"
_BOOKKEEPING = re.compile(r"_SUCCESS|_(common_)?metadata|\..*\.crc")
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "_spark_metadata": "Spark streaming"}


class _File(NamedTuple):
    location: Location
    partition: dict[str, str | None]


def read(folder: Location) -> pa.RecordBatchReader | None:
    """Return the table, or None if the folder has no Parquet file."""
    unread: list[str] = []
    if not (files := list(_walk(folder, "", {}, unread))):
        return None
    first = files[0]
    for file in files:
        if file.partition.keys() != first.partition.keys():
            raise UsageError(
                f"{file.location.url} is not partitioned by the same columns as "
                f"{first.location.url}. Import the two tables separately."
            )
    schema = _common_schema(folder.url, files)
    values = {key: _typed([file.partition[key] for file in files]) for key in first.partition}
    for key, column in values.items():
        if key not in schema.names:  # polars keeps a partition column in the files too.
            schema = schema.append(pa.field(key, column.type))
    note_left_out(folder.url, "the Parquet files", unread)
    if len(files) > 1 and not first.partition:
        remedy = "To get separate tables, name the files instead of their folder."
        note(folder.url, f"joined {counted(len(files), 'Parquet file')} into one table. {remedy}")

    def batches() -> Iterator[pa.RecordBatch]:
        for number, file in enumerate(files):
            partition = {key: column[number] for key, column in values.items()}
            with _opened(file.location) as opened:
                for batch in read_parquet(opened, file.location.url):
                    yield _conformed(batch, partition, schema, file.location.url)

    return pa.RecordBatchReader.from_batches(schema, batches())


def _walk(
    folder: Location, prefix: str, partition: dict[str, str | None], unread: list[str]
) -> Iterator[_File]:
    """Yield the data files, and add the paths of all others to `unread`."""
    entries = folder.storage.entries(folder.path)
    for name in entries.keys() & _LOGS.keys():
        raise UsageError(
            f"{folder.url}: this is a {_LOGS[name]} table, and only its log says which files "
            "belong to it. Write it as plain Parquet first, or save the whole folder with "
            "`archiver pack`."
        )
    for name in sorted(entries, key=_natural_order):
        child = folder._replace(path=folder.child(name))
        is_folder = entries[name] is None or (
            child.storage.is_link(child.path) and child.storage.kind(child.path) == "folder"
        )
        key, equals, text = map(unquote, name.partition("="))
        if is_folder and key and equals and key not in partition:
            value = None if text == _NULL else text
            yield from _walk(child, f"{prefix}{name}/", {**partition, key: value}, unread)
        elif not is_folder and _is_data(child, name):
            yield _File(child, partition)
        elif not _BOOKKEEPING.fullmatch(name):
            unread.append(f"{prefix}{name}{'/' * is_folder}")


def _natural_order(name: str) -> list[Any]:
    """Sort `part-2` before `part-10`."""
    parts = re.split("([0-9]+)", name)
    return [(int(part), part) if number % 2 else part for number, part in enumerate(parts)]


def _is_data(location: Location, name: str) -> bool:
    if name.startswith(("_", ".")):
        return False
    if name.lower().endswith(".parquet"):
        return True
    with _opened(location) as file:  # Hive names its files like `000000_0`.
        return format_of(file, name) == "Parquet"


@contextmanager
def _opened(location: Location) -> Iterator[SourceFile]:
    with (
        storage_errors(location.url, "read the file"),
        closing(location.storage.open(location.path)) as source,
    ):
        yield SourceFile(source)


def _common_schema(url: str, files: list[_File]) -> pa.Schema:
    """Return a schema with the columns of every file, each in a type that holds all its values."""
    schema, absent = None, set[str]()
    for file in files:
        with _opened(file.location) as opened:
            own = read_parquet(opened, file.location.url).schema
        if schema is None or own.equals(schema):
            schema = own if schema is None else schema
            continue
        absent |= set(schema.names) ^ set(own.names)
        try:
            schema = pa.unify_schemas([schema, own], promote_options="permissive")
        except pa.ArrowException as error:
            raise _misfit(file.location.url, error) from None
    assert schema is not None
    for name in sorted(absent - files[0].partition.keys()):
        note(url, f"some files lack the column {shown(name)}, so it is missing in their rows.")
    fields = [field.with_nullable(True) if field.name in absent else field for field in schema]
    return pa.schema(fields, schema.metadata)


def _typed(texts: list[str | None]) -> pa.Array:
    """Convert a partition's values only if they can be spelled the same again: `01` stays text."""
    column = pa.array(texts, pa.string())
    for kind in (pa.int64(), pa.date32(), pa.bool_()):
        with suppress(pa.ArrowInvalid):
            if (typed := column.cast(kind)).cast(pa.string()).equals(column):
                return typed
    return column


def _conformed(
    batch: pa.RecordBatch, partition: dict[str, pa.Scalar], schema: pa.Schema, url: str
) -> pa.RecordBatch:
    def column(number: int, field: pa.Field) -> pa.Array:
        if names[number : number + 1] == [field.name]:  # By position, since a name may repeat.
            return batch.column(number)
        if field.name in names:
            return batch.column(field.name)
        if field.name in partition:
            return pa.repeat(partition[field.name], batch.num_rows)
        return pa.nulls(batch.num_rows, field.type)

    names = batch.schema.names
    try:
        columns = [column(number, field).cast(field.type) for number, field in enumerate(schema)]
    except pa.ArrowException as error:
        raise _misfit(url, error) from None
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _misfit(url: str, error: Exception) -> UsageError:
    return UsageError(
        f"{url}: its columns do not fit those of the folder's other files ({printable(error)}). "
        "Import this file separately, or write it again with the same types."
    )
