"""Write an object as a new zarr store: the zarr half of `archiver export`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
import zarr

from archiver.errors import (
    ArchiveError,
    UsageError,
    printable,
    shown,
)
from archiver.foreign.zarr.replacing import replacing
from archiver.storage.base import Location
from archiver.xds import layout, writing
from archiver.xds.columns import checked_block
from archiver.xds.folders import Folder, FolderStore

_STORE_SPECIFIC_ENCODING = {
    *("chunks", "preferred_chunks", "shards", "chunk_key_encoding", "fill_value"),
    *("compressor", "compressors", "filters", "serializer"),
}


def write(obj: Any, location: Location, where: str, *, create_only: bool) -> None:
    """Write the object as a zarr store at `location`. `where` names the object in messages."""
    with replacing(Folder(location), create_only) as root:
        try:
            _write(obj, root, where)
        except (ArchiveError, MemoryError):
            raise
        except Exception as error:
            raise UsageError(
                f"{where} cannot be written as zarr: {printable(error, 400).rstrip('.')}. Convert "
                "that part, or leave it out."
            ) from error


def _is_table(obj: Any) -> bool:
    return isinstance(obj, list | tuple) and all(isinstance(each, xr.Dataset) for each in obj)


def _write(obj: Any, root: Folder, where: str) -> None:
    store = FolderStore(root, read_only=False)
    tables = {"MAIN": obj} if _is_table(obj) else obj
    if isinstance(tables, Mapping) and tables and all(map(_is_table, tables.values())):
        dask.compute([writing.write(each, root, None, name) for name, each in tables.items()])
    elif isinstance(obj, xr.DataArray):
        _write(obj.to_dataset(name="array" if obj.name is None else obj.name), root, where)
    elif isinstance(obj, xr.Dataset | xr.DataTree):
        if isinstance(obj, xr.DataTree):
            prepared = obj.copy()  # The copy is detached from its parent.
            for node in prepared.subtree:
                node.dataset = _prepared(node.to_dataset(inherit=False), root.url)
        else:
            prepared = _prepared(obj, root.url)
        prepared.to_zarr(store, mode="w-", zarr_format=2, consolidated=True)
    else:
        pairs = list(_arrays(obj, store, "", where))
        da.store([data for data, _ in pairs], [array for _, array in pairs], lock=False)


def _prepared(dataset: Any, url: str) -> Any:
    """Return a Dataset with chunks that zarr can hold, and without its old store's encoding."""
    dataset = dataset.copy()
    for variable in dataset.variables.values():
        kept = variable.encoding.keys() - _STORE_SPECIFIC_ENCODING
        variable.encoding = {key: variable.encoding[key] for key in kept}
        if variable.chunks:
            variable.data = _with_regular_chunks(variable, url)
    return dataset


def _with_regular_chunks(variable: Any, url: str) -> Any:
    writing.check_known(variable.data, url)
    chunks = writing.zarr_chunks(variable, writing.chunk_lengths([variable]))
    check = partial(checked_block, dtype=variable.dtype, url=url)
    meta = np.empty((0,) * variable.ndim, variable.dtype)
    return variable.data.map_blocks(check, meta=meta).rechunk(tuple(chunks))


def _arrays(obj: Any, store: FolderStore, path: str, where: str) -> Iterator[tuple[Any, Any]]:
    """Make a group for each dict and an array for each array. Yield the arrays with their data."""
    if isinstance(obj, Mapping):
        zarr.create_group(store, path=path, zarr_format=2)
        for name, member in obj.items():
            layout.check_name(name, "member", where)
            inner = f"{path}/{name}".lstrip("/")
            place = f"{where.removesuffix('the object')}[{shown(name)}]"
            yield from _arrays(member, store, inner, place)
        return
    obj = obj.data if isinstance(obj, xr.Variable) else obj
    if not isinstance(obj, np.ndarray | da.Array) or np.ma.isMaskedArray(
        getattr(obj, "_meta", obj)
    ):
        raise UsageError(
            f"{where} is a {type(obj).__name__}, and zarr holds a Dataset, a list of them, a "
            "DataTree, or arrays in dicts. Export a part that is one of these."
        )
    data = obj if isinstance(obj, da.Array) else da.from_array(obj, name=False)
    data = _with_regular_chunks(xr.Variable(tuple(map(str, range(data.ndim))), data), where)
    chunks = tuple(max(length, 1) for length in data.chunksize)
    shape, dtype = data.shape, data.dtype
    yield (
        data,
        zarr.create_array(store, name=path, shape=shape, dtype=dtype, chunks=chunks, zarr_format=2),
    )
