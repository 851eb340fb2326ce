"""Write an object, or a value of an archive, in the format that a file's suffix names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from typing import IO, Any

import numpy as np

from archiver import kinds
from archiver.codecs.numpy.unloaded import Unloaded
from archiver.container.files.opening import NewPath
from archiver.errors import ArchiveError, UsageError, printable, shown
from archiver.foreign.arrays import numpy_files, safetensors_files
from archiver.foreign.in_memory import MAX_DEPTH, node_of, shard_error
from archiver.foreign.notes import counted, note
from archiver.foreign.output import replacing
from archiver.inspection import tables
from archiver.inspection.numbers import WIDENED
from archiver.pickling.parse.graph import Call
from archiver.runtime.progress import Meter, Progress
from archiver.storage import StorageOptions, locate
from archiver.tree.arrays import array_of
from archiver.tree.distributed import distributed_of
from archiver.tree.frames import needs_pandas, pandas_of, table_of
from archiver.tree.members import Member, module_members
from archiver.tree.node import Node
from archiver.xds import libraries

_ARRAY_SUFFIXES = (".safetensors", ".npz", ".npy")
_TABLE_SUFFIXES = (".parquet", ".feather", ".arrow", ".csv", ".tsv")
SUFFIXES = (*_ARRAY_SUFFIXES, *_TABLE_SUFFIXES, ".zarr")
_PANDAS = (f"{kinds.PREFIX}pandas_frame", f"{kinds.PREFIX}pandas_series")

_Output = AbstractContextManager[IO[bytes]]


def write(
    obj: Any,
    path: Any,
    *,
    raw: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> None:
    """`obj` may be a `Node`, which is then read from its archive piece by piece."""
    location = locate(path, storage_options)
    suffix = f".{str(path).rstrip('/').rpartition('.')[2].lower()}"
    if suffix not in SUFFIXES:
        raise UsageError(f"{location.url}: the name must end in one of {', '.join(SUFFIXES)}.")
    if suffix == ".zarr":
        libraries.require()
        from archiver.foreign.zarr import exporting

        where = obj.where if isinstance(obj, Node) else f"{location.url}: the object"
        obj = obj.build() if isinstance(obj, Node) else obj
        location = locate(path, storage_options, durable=False)
        exporting.write(obj, location, where, create_only=isinstance(path, NewPath))
        return
    root = obj if isinstance(obj, Node) else node_of(obj, location.url)
    output = replacing(path, storage_options)
    with closing(Meter(progress, "Exporting")) as meter:
        if suffix in _TABLE_SUFFIXES:
            _write_table(root, output, suffix, raw, meter)
        else:
            _write_arrays(root, output, suffix, meter)


def _table(node: Node, *, as_text: bool) -> Any:
    if needs_pandas(node):
        return tables.from_pandas(pandas_of(node), as_text=as_text).to_reader()
    table, raw = table_of(node), node.raw
    if table is None or type(raw) is not Call or raw.name not in _PANDAS:
        return table
    index = raw.args[3]
    if type(index) is Call and index.name == f"{kinds.PREFIX}pandas_range":
        start, _, step, name = index.args
        if name is None and (start, step) != (0, 1):
            return _with_range(table, start, step)
    return table


def _exported_members(node: Node) -> list[Member] | None:
    """Return a container's items, or what a torch module's `state_dict` has. Else None."""
    if (found := module_members(node.raw, persistent_only=True)) is not None:
        return found
    if node.is_sequence:
        return node.members(private=False)
    return node.items() if node.is_mapping else None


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


def _flat(item: Node, path: tuple[str, ...], scalars: bool) -> Iterator[tuple[str, Unloaded]]:
    if len(path) > MAX_DEPTH:
        raise UsageError(f"{printable(item.where)} holds itself, so it cannot be exported.")
    if tensor := distributed_of(item):
        if tensor.shard or len(tensor.pieces) != 1:
            raise shard_error(item.where)
        item = tensor.pieces[0]
    if (array := array_of(item) or (_scalar(item) if scalars else None)) is not None:
        yield ".".join(path), array
    elif (members := _exported_members(item)) is not None:
        for member in members:
            name = member.key if type(member.key) is str else item.key_text(member)
            yield from _flat(item.child(member), (*path, name), scalars)
    else:
        raise UsageError(
            f"{item.where} is a {printable(item.type)}, and this format holds only dense arrays. "
            "Export a part that has nothing else; a table goes to .parquet, .feather or .csv."
        )


def _scalar(node: Node) -> Unloaded | None:
    value = node.build() if node.type in ("numpy.generic", "complex") else node.raw
    is_scalar = isinstance(value, int | float | complex | str | np.generic)
    return Unloaded.of(np.array(value)) if is_scalar else None


def _write_arrays(root: Node, output: _Output, suffix: str, meter: Meter) -> None:
    arrays: dict[str, Unloaded] = {}
    if suffix == ".npy" and _exported_members(root) is not None:
        raise UsageError(
            f"{root.where} is a {printable(root.type)}, and .npy holds one array. Export one "
            "entry, or use .npz."
        )
    for name, array in _flat(root, (), scalars=suffix != ".safetensors"):
        if arrays.setdefault(name or "array", array) is not array:
            raise UsageError(
                f"{root.where} has two arrays that would be named {shown(name)}. "
                "Export them to separate files."
            )
    meter.expect(sum(array.nbytes for array in arrays.values()))
    with output as file:
        if suffix == ".safetensors":
            safetensors_files.write(arrays, root.contents.metadata, file, meter)
        elif suffix == ".npz":
            numpy_files.write_npz(arrays, file, meter)
        else:
            numpy_files.write_npy(arrays["array"], file, file.name, "the tensor", meter)
    widened = [array.dtype_name for array in arrays.values() if array.dtype_name in WIDENED]
    if widened and suffix != ".safetensors":
        outcome = f"{counted(len(widened), 'tensor')} went out as float32, with equal values"
        note(file.name, f"NumPy has no {widened[0]}, so {outcome}.")


def _write_table(root: Node, output: _Output, suffix: str, raw: bool, meter: Meter) -> None:
    import pyarrow as pa

    from archiver.foreign import arrow_files
    from archiver.foreign.text import csv_export
    from archiver.tree.scanning import spelled

    def metered() -> Iterator[pa.RecordBatch]:
        for batch in table:
            yield batch
            meter.advance(batch.nbytes)

    try:
        if (table := _table(root, as_text=suffix in (".csv", ".tsv"))) is None:
            raise UsageError(
                f"{root.where} is a {printable(root.type)}, and {suffix} holds one table. Export "
                "an entry that is a table; arrays go to .safetensors, .npz or .npy."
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
    except (pa.ArrowException, ValueError, OverflowError) as error:
        if isinstance(error, ArchiveError | MemoryError):
            raise
        raise UsageError(
            f"{root.where} cannot be written as {suffix}: {printable(error, 300)}. Convert that "
            "column, or try another format."
        ) from error
