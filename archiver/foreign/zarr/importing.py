"""Open any zarr store as an object whose arrays are lazy: the zarr half of `archiver import`."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from typing import Any

import dask.array as da
import xarray as xr
import zarr

from archiver.foreign.notes import note, note_left_out
from archiver.storage.base import Location
from archiver.xds import layout, reading
from archiver.xds.columns import Column
from archiver.xds.folders import ARRAY, Folder, FolderStore
from archiver.xds.membership import other_files


def read(location: Location) -> Any:
    """Open a store as the library that wrote it would: dask-ms, xarray or plain zarr."""
    root = Folder(location)
    tables = layout.tables(root)
    found = {table: reading.read(root, None, None, table) for table in tables} or _open(root)
    unread = tuple(_not_in_tables(root, tables)) if tables else ()
    others = [path for path in other_files(root, reading=True) if not path.startswith(unread)]
    what = "the tables of dask-ms" if tables else "the zarr store"
    note_left_out(root.url, what, [*unread, *others])
    return found["MAIN"] if tables == ["MAIN"] else found


def _not_in_tables(root: Folder, tables: list[str]) -> Iterator[str]:
    """Yield the folders of a dask-ms store that are not its tables, their groups or columns."""
    yield from (f"{name}/" for name in root.folders() if name not in tables)
    for table in tables:
        groups = layout.partitions(root, table)
        for name in root.child(table).folders():
            if (group := root.child(table).child(name)) not in groups:
                yield f"{table}/{name}/"
            else:
                inner = (each for each in group.folders() if not group.child(each).has(ARRAY))
                yield from (f"{table}/{name}/{each}/" for each in inner)


def _open(root: Folder) -> Any:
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
            note(root.url, "this is not a store of xarray, so its attributes were left out.")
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
