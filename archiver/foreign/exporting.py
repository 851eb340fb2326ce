"""Write an object, or a value of an archive, in the format that a file's suffix names."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from archiver.arguments import argument, whole_number
from archiver.codecs.numpy.unloaded import Unloaded
from archiver.container.files.opening import NewPath
from archiver.errors import UsageError, printable, shown
from archiver.foreign import sharding
from archiver.foreign.arrays import numpy_files, safetensors_files
from archiver.foreign.flattening import arrays_under, exported_members, flat_arrays
from archiver.foreign.in_memory import node_of
from archiver.foreign.notes import counted, note
from archiver.foreign.output import Output, check_room, replacing
from archiver.foreign.torch_export import TorchFile
from archiver.inspection.finding import find, folder_at
from archiver.inspection.numbers import WIDENED
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.trust import Trusted
from archiver.runtime.progress import Meter, Progress
from archiver.storage import StorageOptions, is_file_object, locate
from archiver.storage.fileobj import describe
from archiver.tree.arrays import Total, check_span
from archiver.tree.node import Node
from archiver.xds import libraries

_TABLE_SUFFIXES = (".parquet", ".feather", ".arrow", ".csv", ".tsv")
_TORCH_SUFFIXES = (".pt", ".pth")
OTHER_SUFFIXES = (".safetensors", ".npz", ".npy", *_TABLE_SUFFIXES, ".zarr")
"""The suffixes that an archive never has."""
_SUFFIXES = (*_TORCH_SUFFIXES, *OTHER_SUFFIXES)
_UNCHECKED_BYTES = 1 << 20


def value_at(contents: Contents, keys: Sequence[str], dump: int, trusted: Trusted) -> Node:
    """Follow a command's keys to the value to export. Files and folders are refused."""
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
            from archiver.foreign import table_export

            check_disk = partial(_check_disk, path, storage_options)
            table_export.write(root, output, suffix, raw, meter, check_disk)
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
    """Return the export's size. Raise if it is far larger than the source, or exceeds the disk."""
    total = Total()
    total.add(*arrays)
    total.check(f"{root.where}: the export would write")
    for array in arrays:
        check_span(array, root.where)
    _check_disk(path, storage_options, total.nbytes)
    return total.nbytes


def _check_disk(path: Any, storage_options: StorageOptions, size: int) -> None:
    if size > _UNCHECKED_BYTES and not is_file_object(path):
        check_room(locate(path, storage_options), size)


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
        known = ", ".join(_SUFFIXES)
        if format:
            raise UsageError(
                f"{url}: the format {shown(format)} is not one of {known.replace('.', '')}."
            )
        raise UsageError(
            f"{url}: the name must end in one of {known}. To write a model into a folder, pass "
            f"{argument('max_shard_size')}."
        )
    if suffix == ".zarr" and not name:
        raise UsageError(f"{url}: a zarr store is a folder, and not a stream. Name a path.")
    return suffix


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
        outcome = f"{counted(len(widened), 'tensor')} became float32, with the same values"
        note(file.name, f"NumPy has no {widened[0]}, so {outcome}.")
