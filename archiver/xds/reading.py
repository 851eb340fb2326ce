"""Read a table of a dask-ms store as a list of Datasets."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

import dask.array as da
import xarray as xr
from dask.array.core import normalize_chunks

from archiver.codecs.arrays.blocks import positions
from archiver.errors import ArchiveNotFoundError, UsageError, printable
from archiver.runtime.threads import run_all
from archiver.xds import layout
from archiver.xds.columns import UNFINISHED, Column, Region, check_unmarked, regions
from archiver.xds.folders import ATTRIBUTES, GROUP, NODE, Folder

LAYER_PREFIX = "zarr-read-"


class ReadTask:
    """The dask task that reads one region of a column.

    A write looks for these tasks in its graph, so that it does not overwrite a chunk before it has
    been read.
    """

    def __init__(self, column: Column, region: Region) -> None:
        self.column, self.region = column, region

    def __call__(self) -> Any:
        return self.column.read(self.region)


def read(root: Folder, columns: Any, chunks: Any, table: str) -> list[Any]:
    layout.check_name(table, "table", root.url)
    names = layout.column_names(columns, root.url)
    wanted = [chunks or {}] if chunks is None or isinstance(chunks, Mapping) else chunks
    if not isinstance(wanted, list | tuple) or not all(isinstance(c, Mapping) for c in wanted):
        raise UsageError(
            f"{root.url}: chunks must be None, a dict by dimension, or a list of such dicts."
        )
    groups = layout.partitions(root, table)
    if not groups and not root.child(table).has(GROUP):
        raise _no_table(root, table)
    return [
        _dataset(group, names, wanted[min(number, len(wanted) - 1)] if wanted else {})
        for number, group in enumerate(groups)
    ]


def _no_table(root: Folder, table: str) -> ArchiveNotFoundError:
    if not (root.has(GROUP) or root.has(NODE)):
        return ArchiveNotFoundError(f"{root.url}: there is no such zarr store. Check the path.")
    found = layout.tables(root)
    remedy = (
        f"Pass table= one of {printable(found)}."
        if found
        else "It is not in the layout of dask-ms: open it with xarray.open_zarr."
    )
    return ArchiveNotFoundError(f"{root.url}: the store has no table {table!r}. {remedy}")


def columns_of(group: Folder) -> dict[str, Column | None]:
    """Return the column in each of a group's folders, or None where a folder has no array."""
    found = dict.fromkeys(group.folders())

    def look(name: str) -> None:
        found[name] = Column.at(group.child(name))

    _run_jobs(group, [partial(look, name) for name in found])
    return found


def _run_jobs(group: Folder, jobs: list[Any]) -> None:
    storage = group.location.storage
    run_all(jobs, storage.threads if storage.remote else 1)


def _dataset(group: Folder, names: list[str] | None, wanted: Mapping[str, Any]) -> Any:
    attrs, found = group.get_json(ATTRIBUTES), columns_of(group)
    for name, column in found.items():
        if column is None and (names is None or name in names):
            check_unmarked(group.child(name), group.child(name).has(UNFINISHED))
    columns = {name: column for name, column in found.items() if column}
    if names is not None:
        layout.check_columns(names, columns, f"{group.url}: the Dataset")
        coords = {name: each.dims for name, each in columns.items() if each.is_coordinate}
        needed = (c for name in names for c in layout.coordinates_of(columns[name].dims, coords))
        columns = {name: columns[name] for name in (*names, *needed)}
    _run_jobs(group, [column.check_finished for column in columns.values()])

    with group.malformed("the Dataset"):
        written = attrs.pop(layout.OWN, {}).get("chunks", {})
        variables = {name: _variable(each, written, wanted) for name, each in columns.items()}
        labels = {name: variables.pop(name) for name in columns if columns[name].is_coordinate}
        # Building an index would compute a lazy coordinate, so index only those in memory.
        dataset = xr.Dataset(variables, xr.Coordinates(labels, indexes={}), attrs)
        indexed = {n: each for n, each in labels.items() if each.dims == (n,) and not each.chunks}
        return dataset.assign_coords(indexed)


def _variable(column: Column, written: Mapping[str, Any], wanted: Mapping[str, Any]) -> Any:
    if not column.is_lazy:
        data = column.read(tuple(slice(0, size) for size in column.shape))
        return xr.Variable(column.dims, data, column.attrs, fastpath=True)
    chunks = _chunks(column, written, wanted)
    name = f"{LAYER_PREFIX}{uuid.uuid4().hex}"
    graph = {
        (name, *position): (ReadTask(column, region),)
        for position, region in zip(positions(chunks), regions(chunks))
    }
    return xr.Variable(column.dims, da.Array(graph, name, chunks, column.dtype), column.attrs)


def _chunks(column: Column, written: Mapping[str, Any], wanted: Mapping[str, Any]) -> Any:
    natural = []
    for dim, size, length in zip(column.dims, column.shape, column.chunks):
        sizes = written.get(dim) or ()
        fits = sizes and all(type(n) is int and n >= 0 for n in sizes) and sum(sizes) == size
        natural.append(tuple(sizes) if fits else length)
    natural = normalize_chunks(tuple(natural), column.shape)
    asked = [wanted.get(dim, sizes) for dim, sizes in zip(column.dims, natural)]
    try:
        asked = [tuple(each) if isinstance(each, list) else each for each in asked]
        dtype = "V64" if column.dtype.hasobject else column.dtype
        chunks = normalize_chunks(tuple(asked), column.shape, dtype=dtype, previous_chunks=natural)
        if any(not sizes or min(sizes) < 0 for sizes in chunks):
            raise ValueError("a size is negative")
        if tuple(map(sum, chunks)) != column.shape:
            raise ValueError("the sizes do not add up")
    except (TypeError, ValueError, ArithmeticError) as error:
        raise UsageError(
            f"{column.folder.url}: chunks={printable(dict(wanted))} do not fit the shape "
            f"{column.shape}: {printable(error).rstrip('.')}. Give each dimension a length, or "
            "lengths that add up to its size."
        ) from error
    return chunks
