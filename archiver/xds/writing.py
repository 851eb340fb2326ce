"""Plan the writes of Datasets to a table of a dask-ms store.

Invariants: nothing is written until every Dataset has been checked. Each task writes one whole
chunk, and only after every task in these graphs that reads the same chunk.
"""

from __future__ import annotations

import math
import os
import uuid
from collections import defaultdict
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.array.core import normalize_chunks
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from archiver.codecs.xarray.variables import chunked, is_unread
from archiver.errors import CorruptArchiveError, PathInUseError, UsageError, printable, shown
from archiver.storage.base import split
from archiver.xds import layout
from archiver.xds.columns import UNFINISHED, Column, check_text, new_metadata, regions
from archiver.xds.folders import ARRAY, ATTRIBUTES, CONSOLIDATED, GROUP, Folder
from archiver.xds.membership import chunk_keys
from archiver.xds.reading import LAYER_PREFIX, ReadTask, columns_of

MOST_CHUNK_BYTES = 2**31 - 64
"""Blosc's limit."""
_OBJECT_BYTES = 64
_GROUP = {"zarr_format": 2}


def write(xds: Any, root: Folder, columns: Any, table: str) -> list[Any]:
    datasets = [xds] if isinstance(xds, xr.Dataset) else xds
    if not isinstance(datasets, list | tuple) or not all(
        isinstance(each, xr.Dataset) for each in datasets
    ):
        raise UsageError(f"{root.url}: xds must be an xarray Dataset, or a list of them.")
    layout.check_name(table, "table", root.url)
    names, folder = layout.column_names(columns, root.url), root.child(table)
    for each in (root, folder):
        _check_group(each)
    _check_numbers(layout.partitions(root, table), table, len(datasets))
    groups = [
        _Group(folder.child(f"{table}_{number}"), dataset, names)
        for number, dataset in enumerate(datasets)
    ]
    readers = _Readers([data for group in groups for data in group.data.values()])
    writes = [group.writes(readers) for group in groups]

    for each in (root, folder):
        _make_group(each)
    for group in groups:
        group.mark_new_columns()
    for group in groups:
        group.write_metadata()
    return writes


def _check_group(folder: Folder) -> None:
    storage, path = folder.location
    entries = folder.entries()
    if GROUP not in entries and (entries or storage.kind(path) == "file"):
        raise PathInUseError(
            f"{folder.url}: this is not a group of zarr's format 2, so it was left as it is. "
            "Write to a new path, or to a store that dask-ms or xds_to_zarr made."
        )


def _check_unused(folder: Folder, metadata: dict[str, Any]) -> None:
    """Raise if a chunk of a new column would replace a file that no array's metadata names."""
    entries, keys = folder.entries(), chunk_keys(metadata)
    if UNFINISHED not in entries and (taken := [name for name in entries if name in keys]):
        raise PathInUseError(
            f"{folder.url}: this folder is not a zarr array, and the column would replace its file "
            f"{shown(min(taken))}. Nothing was written. Move the folder, or rename the column."
        )


def _check_numbers(groups: list[Folder], table: str, count: int) -> None:
    """Raise if the groups' numbers have a gap.

    Reading skips gaps, so a list that was read would be written back to different groups.
    """
    for number, group in enumerate(groups[:count] if count <= len(groups) else ()):
        if split(group.location.path)[1] != f"{table}_{number}":
            raise UsageError(
                f"{group.url}: this group is read as item {number}, which would be written to "
                f"{table}_{number}. Nothing was written. Number the groups from 0, with no gap."
            )


def _make_group(folder: Folder) -> None:
    if not folder.has(GROUP):
        folder.make()
        folder.put_json(GROUP, _GROUP)


class _Group:
    """One Dataset, checked against the group that it goes to."""

    def __init__(self, folder: Folder, dataset: Any, names: list[str] | None) -> None:
        _check_group(folder)
        self._folder, self._dataset = folder, dataset
        self._old = {name: column for name, column in columns_of(folder).items() if column}
        self._attributes = folder.get_json(ATTRIBUTES)
        attrs = _as_json(dict(dataset.attrs), f"{folder.url}: the Dataset's attrs")
        self._partition = self._partition_attrs(attrs)
        self._needs = self._choose(names)
        chosen = dict.fromkeys(name for key, rest in self._needs.items() for name in (key, *rest))
        arrays = {name: self._array(name) for name in chosen}

        with folder.malformed("the Dataset"):
            recorded = dict(self._attributes.get(layout.OWN, {}).get("chunks", {}))
            lengths = {dim: max(*map(int, sizes), 1) for dim, sizes in recorded.items()}
        lengths = chunk_lengths([*dataset.variables.values(), *arrays.values()]) | lengths
        self.columns = {name: self._column(name, each, lengths) for name, each in arrays.items()}
        self.data: dict[str, Any] = {}
        for name, column in self.columns.items():
            data, chunks = arrays[name].data, normalize_chunks(column.chunks, column.shape)
            if column.is_lazy:
                recorded = dict(zip(column.dims, chunks)) | recorded
            self.data[name] = (
                data.rechunk(chunks) if column.is_lazy else da.from_array(data, chunks, name=False)
            )
        self._attributes |= {**attrs, layout.OWN: {"chunks": recorded}}

    def _partition_attrs(self, attrs: dict[str, Any]) -> dict[str, Any]:
        url, given = self._folder.url, self._dataset.attrs
        try:
            keys = [key for key, _ in attrs.get(layout.PARTITION) or ()]
            found = {key: given[key] for key in keys}
        except (KeyError, TypeError, ValueError):
            raise UsageError(
                f"{url}: {layout.PARTITION} must be (name, dtype) pairs, and each name one of the "
                "Dataset's attrs. Correct it, or delete it."
            ) from None
        for key in keys:
            if self._attributes.get(key, attrs[key]) != attrs[key]:
                raise UsageError(
                    f"{url}: this group is the partition with {printable(key)} = "
                    f"{printable(self._attributes[key])}, and the Dataset has "
                    f"{printable(attrs[key])}. Pass the whole list, in the order it was read."
                )
        return {layout.PARTITION: given[layout.PARTITION], **found} if keys else {}

    def _choose(self, names: list[str] | None) -> dict[str, list[str]]:
        """Return the columns to write, each with the coordinates that go with it."""
        dataset = self._dataset
        coords = {name: dataset.variables[name].dims for name in dataset.coords}
        layout.check_columns(names or [], dataset.variables, f"{self._folder.url}: the Dataset")
        needs = {
            name: layout.coordinates_of(dataset.variables[name].dims, coords)
            for name in (dataset.data_vars if names is None else names)
        }
        if names is None:
            taken = {name for each in needs.values() for name in each}
            needs |= {name: [] for name in coords if name not in taken}
        return needs

    def _array(self, name: str) -> Any:
        """Return a variable whose data is a NumPy or a dask array."""
        layout.check_name(name, "column", self._folder.url)
        variable, url = self._dataset.variables[name], self._folder.child(name).url
        data = chunked(variable) if is_unread(variable) else variable.data
        if variable.dtype.kind == "T" or str(variable.dtype) in ("str", "string"):
            data = data.astype(object) if isinstance(data, da.Array) else np.asarray(data, object)
        elif isinstance(data, np.generic):
            data = np.asarray(data)
        if not isinstance(data, np.ndarray | da.Array) or data.dtype.kind not in "biufcmMSUO":
            raise _unsupported_data_error(url, variable)
        if not all(isinstance(dim, str) for dim in variable.dims):
            raise UsageError(f"{url}: zarr names dimensions with strings. Rename them.")
        check_known(data, url)
        return xr.Variable(variable.dims, data, variable.attrs, fastpath=True)

    def _column(self, name: str, variable: Any, lengths: Mapping[str, int]) -> Column:
        folder, old = self._folder.child(name), self._old.get(name)
        attrs = _as_json(dict(variable.attrs), f"{folder.url}: the column's attrs")
        reserved = attrs.keys() & layout.RESERVED
        if 0 < len(reserved) < len(layout.RESERVED):  # Arrays read by dask-ms have them all.
            raise UsageError(
                f"{folder.url}: dask-ms reserves the attribute {min(reserved)!r}. Rename it."
            )
        own = {
            **(old.attrs if old else {}),
            **attrs,
            "dims": variable.dims,
            "coordinate": name in self._dataset.coords,
            "array_type": layout.DASK if isinstance(variable.data, da.Array) else layout.NUMPY,
        }
        attributes = {"_ARRAY_DIMENSIONS": variable.dims, layout.OWN: own}
        self._check_fit(folder.url, variable, old)
        if old:
            column = Column(folder, old.metadata, old.attributes | attributes)
        else:
            metadata = new_metadata(variable.shape, zarr_chunks(variable, lengths), variable.dtype)
            try:
                column = Column(folder, metadata, attributes)
            except CorruptArchiveError:
                raise _unsupported_data_error(folder.url, variable) from None
            _check_unused(folder, metadata)
        if column.takes_only_text and not column.is_lazy:
            check_text(variable.data, folder.url)
        return column

    def _check_fit(self, url: str, variable: Any, old: Column | None) -> None:
        def described(array: Any) -> str:
            return printable(f"{array.dtype} {list(zip(array.dims, array.shape))}")

        remedy = "Nothing was written. Make them agree, or write to another store."
        if old and described(old) != described(variable):
            raise UsageError(
                f"{url}: the store's column has the dtype and shape {described(old)}, and the "
                f"Dataset's {described(variable)}. {remedy}"
            )
        for other in self._old.values():
            for dim, size in zip(other.dims, other.shape):
                if variable.sizes.get(dim, size) != size:
                    raise UsageError(
                        f"{url}: the column does not fit the shape of the store's Dataset: "
                        f"{printable(dim)} is {variable.sizes[dim]} long, not {size}. {remedy}"
                    )

    def writes(self, readers: _Readers) -> Any:
        finished = {name: readers.write(self.columns[name], self.data[name]) for name in self.data}
        variables = {}
        for name, coordinates in self._needs.items():
            done = finished[name]
            for other in coordinates:
                done = done & finished[other]
            variables[name] = (), done
        return xr.Dataset(variables, attrs=self._partition)

    def mark_new_columns(self) -> None:
        """Mark new columns as unfinished. An existing column is only marked once it changes."""
        _make_group(self._folder)
        for name in self.columns.keys() - self._old.keys():
            self.columns[name].folder.make()
            self.columns[name].folder.put(UNFINISHED, b"")

    def write_metadata(self) -> None:
        self._folder.put_json(ATTRIBUTES, self._attributes)
        for name, column in self.columns.items():
            column.folder.put_json(ATTRIBUTES, column.attributes)
            if name not in self._old:
                column.folder.put_json(ARRAY, column.metadata)
        if self._folder.has(CONSOLIDATED):  # dask-ms trusts this file, so it must list new columns.
            files = {GROUP: _GROUP, ATTRIBUTES: self._attributes}
            for name, column in (self._old | self.columns).items():
                files[f"{name}/{ARRAY}"] = column.metadata
                files[f"{name}/{ATTRIBUTES}"] = column.attributes
            self._folder.put_json(CONSOLIDATED, {"zarr_consolidated_format": 1, "metadata": files})


class _Readers:
    """For each chunk of a store, the tasks that read it in the graphs of the given arrays."""

    def __init__(self, arrays: list[Any]) -> None:
        graphs = (array.__dask_graph__() for array in arrays)
        self._layers = {
            name: layer
            for graph in graphs
            for name, layer in getattr(graph, "layers", {}).items()
            if str(name).startswith(LAYER_PREFIX)
        }
        self._keys: dict[str, dict[tuple[int, ...], list[Any]]]
        self._keys = defaultdict(lambda: defaultdict(list))
        path_of = cache(_canonical_path)
        for layer in self._layers.values():
            for key, task in layer.items():
                if type(task) is tuple and isinstance(read := task[0], ReadTask):
                    path = path_of(read.column)
                    for position in read.column.positions(read.region):
                        self._keys[path][position].append(key)

    def write(self, column: Column, data: Any) -> Any:
        """Return a 0-d array, which is True once the whole column has been written."""
        name, readers = f"zarr-write-{uuid.uuid4().hex}", self._keys[_canonical_path(column)]
        # If the column is also an input, check that it is finished. Otherwise a retry of a failed
        # write would compute from chunks that the first attempt has already overwritten.
        checks = [(f"{name}-check", 0)] if readers else []
        layer: dict[Any, Any] = {}
        inputs = zip(regions(data.chunks), flatten(data.__dask_keys__()), strict=True)
        for number, (region, key) in enumerate(inputs):
            reads = [each for at in column.positions(region) for each in readers[at]]
            layer[f"{name}-chunk", number] = partial(column.write, region), key, reads, checks
        awaited = {key[0] for task in layer.values() for key in task[2]}
        layer[(name,)] = column.finish, list(layer)
        layer |= dict.fromkeys(checks, (column.check_finished,))
        graph = HighLevelGraph.from_collections(name, layer, [data])
        graph = HighLevelGraph(
            {**graph.layers, **{each: self._layers[each] for each in awaited}},
            {
                **{each: set() for each in awaited},
                **graph.dependencies,
                name: graph.dependencies[name] | awaited,
            },
        )
        return da.Array(graph, name, (), bool)


def _canonical_path(column: Column) -> str:
    """Return the column's URL, or its local path with symbolic links resolved."""
    location = column.folder.location
    return location.url if location.storage.remote else os.path.realpath(location.path)


def _unsupported_data_error(url: str, variable: Any) -> UsageError:
    return UsageError(
        f"{url}: zarr cannot hold this {type(variable.data).__name__} of {variable.dtype}. Convert "
        "it to numbers, times or strings, or save the Dataset with archiver.dump."
    )


def check_known(data: Any, url: str) -> None:
    if any(map(math.isnan, data.shape)):
        raise UsageError(
            f"{url}: the array's chunks are of unknown (NaN) size, and zarr needs its shape. Call "
            "compute_chunk_sizes() on the dask array first."
        )


def chunk_lengths(variables: list[Any]) -> dict[str, int]:
    """Return one chunk length for each chunked dimension: zarr's chunks are all the same size."""
    lengths: dict[str, int] = {}
    for variable in variables:
        for dim, sizes in zip(variable.dims, variable.chunks or ()):
            if not math.isnan(sum(sizes)):
                longest = max(*sizes, 1)
                lengths[dim] = min(lengths.get(dim, longest), longest)
    return lengths


def zarr_chunks(variable: Any, lengths: Mapping[str, int]) -> list[int]:
    pairs = zip(variable.dims, variable.shape)
    chunks = [max(min(int(lengths.get(dim, size)), size), 1) for dim, size in pairs]
    itemsize = _OBJECT_BYTES if variable.dtype.hasobject else variable.dtype.itemsize
    while math.prod(chunks) * itemsize > MOST_CHUNK_BYTES and max(chunks) > 1:
        longest = chunks.index(max(chunks))
        chunks[longest] = -(-chunks[longest] // 2)
    return chunks


def _as_json(value: Any, where: str) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufUO":
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_json(item, where) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _as_json(item, f"{where}[{shown(key)}]") for key, item in value.items()}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise UsageError(
        f"{where} is a {type(value).__name__} that JSON cannot hold, as zarr would need. Convert "
        "it to numbers, strings, lists, and dicts with string keys."
    )
