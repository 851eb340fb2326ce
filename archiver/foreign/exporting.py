"""Write an object, or a value of an archive, in the format that a file's suffix names."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from archiver import kinds
from archiver.arguments import argument, whole_number
from archiver.codecs.numpy.unloaded import Unloaded
from archiver.container.files.opening import NewPath
from archiver.errors import ArchiveError, UsageError, printable, shown
from archiver.foreign import sharding
from archiver.foreign.arrays import numpy_files, safetensors_files
from archiver.foreign.flattening import arrays_under, exported_members, flat_arrays
from archiver.foreign.in_memory import node_of
from archiver.foreign.notes import counted, note
from archiver.foreign.output import Output, check_room, replacing
from archiver.foreign.torch_export import TorchFile
from archiver.inspection import tables
from archiver.inspection.finding import find, folder_at
from archiver.inspection.numbers import WIDENED
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.trust import Trusted
from archiver.pickling.parse.graph import Call
from archiver.runtime.progress import Meter, Progress
from archiver.storage import StorageOptions, is_file_object, locate
from archiver.storage.fileobj import describe
from archiver.tree.arrays import Total, check_span
from archiver.tree.frames import needs_pandas, pandas_of, table_of
from archiver.tree.node import Node
from archiver.xds import libraries

_TABLE_SUFFIXES = (".parquet", ".feather", ".arrow", ".csv", ".tsv")
_TORCH_SUFFIXES = (".pt", ".pth")
OTHER_SUFFIXES = (".safetensors", ".npz", ".npy", *_TABLE_SUFFIXES, ".zarr")
"""The suffixes that an archive never has."""
_SUFFIXES = (*_TORCH_SUFFIXES, *OTHER_SUFFIXES)
_UNCHECKED_BYTES = 1 << 20
_PANDAS = (f"{kinds.PREFIX}pandas_frame", f"{kinds.PREFIX}pandas_series")


def value_at(contents: Contents, keys: Sequence[str], dump: int, trusted: Trusted) -> Node:
    """Follow a command's keys to the value to export. Files are refused: they need no format."""
    found = find(contents, keys, dump, trusted)
    if not isinstance(found, Node) or found.type == "bytes" or folder_at(found):
        raise UsageError(
            f"{found.where} is a file or a folder, not arrays or a table. Write it as it is with "
            "`archiver extract`."
        )
    return found


def write(
    obj: Any,
    path: Any,
    *,
    format: str | None = None,
    raw: bool = False,
    max_shard_size: int | None = None,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> None:
    """`obj` may be a `Node`, which is then read from its archive piece by piece.

    `format` is a suffix without its dot, and takes the place of the path's.
    """
    url = describe(path) if is_file_object(path) else locate(path, storage_options).url
    if max_shard_size is not None:
        max_shard_size = whole_number(argument("max_shard_size"), max_shard_size, 1)
    suffix = _suffix(path, url, format, is_sharded=max_shard_size is not None)
    if suffix == ".zarr":
        libraries.require()
        from archiver.foreign.zarr import exporting

        where = obj.where if isinstance(obj, Node) else f"{url}: the object"
        if isinstance(obj, Node):
            _checked_size(obj, arrays_under(obj.walked()), path, storage_options)
            obj = obj.build()
        location = locate(path, storage_options, durable=False)
        exporting.write(obj, location, where, create_only=isinstance(path, NewPath))
        return
    root = (obj if isinstance(obj, Node) else node_of(obj, url)).walked()
    output = replacing(path, storage_options)
    with closing(Meter(progress, "Exporting")) as meter:
        if suffix in _TABLE_SUFFIXES:
            _write_table(root, output, suffix, raw, meter)
            return
        if suffix in _TORCH_SUFFIXES:
            saved = TorchFile(root)
            meter.expect(_checked_size(root, saved.arrays, path, storage_options))
            with output as file:
                saved.write(file, meter)
            return
        arrays, metadata = _named_arrays(root, suffix), root.contents.metadata
        meter.expect(_checked_size(root, arrays.values(), path, storage_options))
        if suffix != ".safetensors":
            _write_numpy(arrays, output, suffix, meter)
        elif max_shard_size:
            sharding.write(arrays, metadata, path, max_shard_size, meter, storage_options)
        else:
            with output as file:
                safetensors_files.write(arrays, metadata, file, meter)


def _checked_size(
    root: Node, arrays: Collection[Unloaded], path: Any, storage_options: StorageOptions
) -> int:
    """Return the bytes of an export, unless they are out of all proportion, or would not fit."""
    total = Total()
    total.add(*arrays)
    total.check(f"{root.where}: the export would write")
    for array in arrays:
        check_span(array, root.where)
    if total.nbytes > _UNCHECKED_BYTES and not is_file_object(path):
        check_room(locate(path, storage_options), total.nbytes)
    return total.nbytes


def _suffix(path: Any, url: str, format: str | None, *, is_sharded: bool) -> str:
    name = "" if is_file_object(path) else os.fsdecode(path).rstrip("/")
    suffix = f".{(format or name).rpartition('.')[2].lower()}"
    if is_sharded and name and not format and suffix not in _SUFFIXES:
        return ".safetensors"  # The path is a folder.
    if is_sharded and (suffix != ".safetensors" or not name):
        raise UsageError(
            f"{url}: {argument('max_shard_size')} writes several files. Name a folder for them, "
            "or a .safetensors file."
        )
    if suffix not in _SUFFIXES:
        subject = f"the format {shown(format)} is not" if format else "the name must end in"
        raise UsageError(f"{url}: {subject} one of {', '.join(_SUFFIXES)}.")
    if suffix == ".zarr" and not name:
        raise UsageError(f"{url}: a zarr store is a folder, and not a stream. Name a path.")
    return suffix


def _table(node: Node, *, as_text: bool) -> Any:
    if needs_pandas(node):
        # Or an array in a cell would be rounded, and lose its middle to "...".
        with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
            return tables.from_pandas(pandas_of(node), node.where, as_text=as_text).to_reader()
    table, raw = table_of(node), node.raw
    if table is None or type(raw) is not Call or raw.name not in _PANDAS:
        return table
    index = raw.args[3]
    if type(index) is Call and index.name == f"{kinds.PREFIX}pandas_range":
        start, _, step, name = index.args
        if name is None and (start, step) != (0, 1):
            return _with_range(table, start, step)
    return table


def _with_range(table: Any, start: int, step: int) -> Any:
    """A RangeIndex with no name is in no store, but may still say which rows these are."""
    import pyarrow as pa

    field = pa.field("__index_level_0__", pa.int64())

    def batches(first: int) -> Iterator[pa.RecordBatch]:
        for batch in table:
            labels = first + step * np.arange(batch.num_rows, dtype=np.int64)
            yield batch.append_column(field, pa.array(labels))
            first += step * batch.num_rows

    return pa.RecordBatchReader.from_batches(table.schema.append(field), batches(start))


def _named_arrays(root: Node, suffix: str) -> dict[str, Unloaded]:
    arrays: dict[str, Unloaded] = {}
    if suffix == ".npy" and exported_members(root) is not None:
        raise UsageError(
            f"{root.where} is a {printable(root.type)}, and .npy holds one array. Export one "
            "entry, or use .npz."
        )
    for name, _, array in flat_arrays(root, scalars=suffix != ".safetensors"):
        if arrays.setdefault(name or "array", array) is not array:
            raise UsageError(
                f"{root.where} has two arrays that would be named {shown(name)}. "
                "Export them to separate files."
            )
    return arrays


def _write_numpy(arrays: dict[str, Unloaded], output: Output, suffix: str, meter: Meter) -> None:
    with output as file:
        if suffix == ".npz":
            numpy_files.write_npz(arrays, file, meter)
        else:
            numpy_files.write_npy(arrays["array"], file, file.name, "the tensor", meter)
    if widened := [array.dtype_name for array in arrays.values() if array.dtype_name in WIDENED]:
        outcome = f"{counted(len(widened), 'tensor')} went out as float32, with equal values"
        note(file.name, f"NumPy has no {widened[0]}, so {outcome}.")


def _write_table(root: Node, output: Output, suffix: str, raw: bool, meter: Meter) -> None:
    import pyarrow as pa

    from archiver.foreign import arrow_files
    from archiver.foreign.text import csv_export
    from archiver.tree.scanning import spelled

    def metered() -> Iterator[pa.RecordBatch]:
        for batch in tables.checked(table, root.where) if root.contents.manifest else table:
            yield batch
            meter.advance(batch.nbytes)

    try:
        if (table := _table(root, as_text=suffix in (".csv", ".tsv"))) is None:
            raise UsageError(
                f"{root.where} is a {printable(root.type)}, and {suffix} holds one table. Export "
                "an entry that is a table; arrays go to .safetensors, .pt, .npz or .npy."
            )
        if names := spelled(table.schema):
            raise UsageError(
                f"{root.where}: its {names[0]}s are not of one type that {suffix} can hold, or "
                "their class is not trusted. Load the Table, and map them to numbers, text, or "
                "lists and dicts of those."
            )
        meter.expect(root.nbytes)
        batches = pa.RecordBatchReader.from_batches(table.schema, metered())
        with output as file:
            if suffix == ".parquet":
                arrow_files.write_parquet(batches, file)
            elif suffix in (".feather", ".arrow"):
                arrow_files.write_feather(batches, file)
            else:
                csv_export.write(batches, file, "," if suffix == ".csv" else "\t", raw=raw)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        if isinstance(error, ArchiveError | MemoryError):
            raise
        raise UsageError(
            f"{root.where} cannot be written as {suffix}: {printable(error, 300)}. Convert that "
            "column, or try another format."
        ) from error
