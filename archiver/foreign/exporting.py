"""Write an object, or a value of an archive, in the format that a file's suffix names."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import IO, Any

import numpy as np

from archiver import kinds
from archiver.codecs.numpy.unloaded import Unloaded
from archiver.container.files.opening import NewPath
from archiver.errors import ArchiveError, UsageError, printable, shown
from archiver.foreign.arrays import numpy_files, safetensors_files
from archiver.foreign.notes import counted, note
from archiver.foreign.output import replacing
from archiver.inspection import tables
from archiver.inspection.numbers import WIDENED
from archiver.pickling.parse.graph import Call
from archiver.pickling.save.places import key_label
from archiver.runtime.progress import Meter, Progress
from archiver.storage import StorageOptions, locate
from archiver.tree.arrays import array_of
from archiver.tree.node import Node
from archiver.xds import libraries

_ARRAY_SUFFIXES = (".safetensors", ".npz", ".npy")
_TABLE_SUFFIXES = (".parquet", ".feather", ".arrow", ".csv", ".tsv")
SUFFIXES = (*_ARRAY_SUFFIXES, *_TABLE_SUFFIXES, ".zarr")
_MAX_DEPTH = 100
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
    root = _Stored(obj) if isinstance(obj, Node) else _Live(obj, f"{location.url}: ")
    if suffix == ".zarr":
        libraries.require()
        from archiver.foreign.zarr import exporting

        obj = obj.build() if isinstance(obj, Node) else obj
        location = locate(path, storage_options, durable=False)
        exporting.write(obj, location, root.where, create_only=isinstance(path, NewPath))
        return
    output = replacing(path, storage_options)
    with closing(Meter(progress, "Exporting")) as meter:
        if suffix in _TABLE_SUFFIXES:
            _write_table(root, output, suffix, raw, meter)
        else:
            _write_arrays(root, output, suffix, meter)


class _Live:
    """An object in memory."""

    metadata: Mapping[str, Any] = {}
    nbytes = 0

    def __init__(self, obj: Any, start: str, place: str = "") -> None:
        self._obj, self._start, self._place = obj, start, place
        self.where, self.type = start + (place or "the object"), type(obj).__name__

    def array(self) -> Unloaded | None:
        return Unloaded.of(self._obj)

    def scalar(self) -> Any:
        return self._obj

    def members(self) -> list[tuple[str, Any]] | None:
        obj, torch = self._obj, sys.modules.get("torch")
        obj = obj.state_dict() if torch and isinstance(obj, torch.nn.Module) else obj
        if not isinstance(obj, Mapping | list | tuple):
            return None
        pairs = obj.items() if isinstance(obj, Mapping) else enumerate(obj)
        return [(str(k), _Live(each, self._start, self._place + key_label(k))) for k, each in pairs]

    def table(self, *, as_text: bool) -> Any:
        import pyarrow as pa

        pandas, obj = sys.modules.get("pandas"), self._obj
        if pandas and isinstance(obj, pandas.DataFrame | pandas.Series):
            return tables.from_pandas(obj, as_text=as_text).to_reader()
        is_table = hasattr(obj, "__arrow_c_stream__")
        return pa.RecordBatchReader.from_stream(obj) if is_table else None


class _Stored:
    """A value of an archive."""

    def __init__(self, value: Node) -> None:
        self._value, self.where, self.type = value, value.where, value.type
        self.metadata = value.contents.metadata
        self.array = partial(array_of, value)

    def table(self, *, as_text: bool) -> Any:
        if self._value.needs_pandas:
            return tables.from_pandas(self._value.build(), as_text=as_text).to_reader()
        table, node = self._value.table(), self._value.node
        if table is None or type(node) is not Call or node.name not in _PANDAS:
            return table
        index = node.args[3]
        if type(index) is Call and index.name == f"{kinds.PREFIX}pandas_range":
            start, _, step, name = index.args
            if name is None and (start, step) != (0, 1):
                return _with_range(table, start, step)
        return table

    @property
    def nbytes(self) -> int:
        return self._value.nbytes

    def scalar(self) -> Any:
        return self._value.build() if self.type == "numpy.generic" else self._value.value

    def members(self) -> list[tuple[str, Any]] | None:
        value = self._value
        if value.is_module:
            found = value.module_members()
        elif value.is_mapping or value.is_sequence:
            found = [
                m for m in value.members(private=False) if value.is_sequence or not m.is_attribute
            ]
        else:
            return None
        names = [m.key if type(m.key) is str else value.key_text(m) for m in found]
        return [(name, _Stored(value.child(member))) for name, member in zip(names, found)]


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


def _flat(item: Any, path: tuple[str, ...], scalars: bool) -> Iterator[tuple[str, Unloaded]]:
    if len(path) > _MAX_DEPTH:
        raise UsageError(f"{printable(item.where)} holds itself, so it cannot be exported.")
    if (array := item.array()) is not None:
        yield ".".join(path), array
    elif (members := item.members()) is not None:
        for name, member in members:
            yield from _flat(member, (*path, name), scalars)
    elif (
        scalars
        and isinstance(value := item.scalar(), _SCALARS)
        and (array := Unloaded.of(np.array(value)))
    ):
        yield ".".join(path), array
    else:
        raise UsageError(
            f"{item.where} is a {printable(item.type)}, and this format holds only dense arrays. "
            "Export a part that has nothing else; a table goes to .parquet, .feather or .csv."
        )


_SCALARS = (int, float, complex, str, np.generic)


def _write_arrays(root: Any, output: _Output, suffix: str, meter: Meter) -> None:
    arrays: dict[str, Unloaded] = {}
    if suffix == ".npy" and root.members() is not None:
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
            safetensors_files.write(arrays, root.metadata, file, meter)
        elif suffix == ".npz":
            numpy_files.write_npz(arrays, file, meter)
        else:
            numpy_files.write_npy(arrays["array"], file, file.name, "the tensor", meter)
    widened = [array.dtype_name for array in arrays.values() if array.dtype_name in WIDENED]
    if widened and suffix != ".safetensors":
        outcome = f"{counted(len(widened), 'tensor')} went out as float32, with equal values"
        note(file.name, f"NumPy has no {widened[0]}, so {outcome}.")


def _write_table(root: Any, output: _Output, suffix: str, raw: bool, meter: Meter) -> None:
    import pyarrow as pa

    from archiver.foreign import arrow_files
    from archiver.foreign.text import csv_export
    from archiver.tree.scanning import spelled

    def metered() -> Iterator[pa.RecordBatch]:
        for batch in table:
            yield batch
            meter.advance(batch.nbytes)

    try:
        if (table := root.table(as_text=suffix in (".csv", ".tsv"))) is None:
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
