"""Open any zarr store as an object whose arrays are lazy: the zarr half of `archiver import`."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any

import dask.array as da
import xarray as xr
import zarr

from archiver.storage.base import Location
from archiver.xds import layout, reading
from archiver.xds.columns import Column
from archiver.xds.folders import Folder, FolderStore


def read(location: Location, note: Callable[[str], None]) -> Any:
    """Open a store as the library that wrote it would: dask-ms, xarray or plain zarr.

    `note` is called with a message about anything that is left out.
    """
    root = Folder(location)
    if tables := layout.tables(root):
        if others := sorted(set(root.folders()) - set(tables)):
            note(f"only the tables of dask-ms were read, and not {others!a}.")
        found = {table: reading.read(root, None, None, table) for table in tables}
        return found["MAIN"] if tables == ["MAIN"] else found
    store = FolderStore(root, read_only=True)
    with root.malformed("the store"):
        top = zarr.open(store, mode="r")
        nodes = [top]
        if isinstance(top, zarr.Group):
            nodes += [node for _, node in top.members(max_depth=None)]
        arrays = [node for node in nodes if isinstance(node, zarr.Array)]
        # These may be columns of a dask-ms table. zarr would read missing chunks as fill values.
        for array in arrays:
            if layout.OWN in array.attrs and (column := Column.at(root.child(array.path))):
                column.check_finished()
        if isinstance(top, zarr.Group) and all(map(_has_dims, arrays)):
            tree = xr.open_datatree(store, engine="zarr", chunks={}, consolidated=False)
            return tree if tree.children else tree.to_dataset()
        if any(node.attrs.keys() - {"_ARRAY_DIMENSIONS"} for node in nodes):
            note("this is not a store of xarray, so its attributes were left out.")
        return _as_dask_arrays(top)


def _has_dims(array: Any) -> bool:
    names = getattr(array.metadata, "dimension_names", None)
    return (
        "_ARRAY_DIMENSIONS" in array.attrs
        or bool(names and all(names))
        or (array.metadata.zarr_format == 3 and not array.shape)
    )


def _as_dask_arrays(node: Any) -> Any:
    if isinstance(node, zarr.Array):
        return da.from_array(node, node.chunks, name=f"zarr-open-{uuid.uuid4().hex}")
    return {name: _as_dask_arrays(member) for name, member in sorted(dict(node.members()).items())}
