"""Read and write lists of xarray Datasets as zarr stores, in the layout that dask-ms uses."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from archiver.storage import StorageOptions
from archiver.xds import libraries

if TYPE_CHECKING:
    import xarray

__all__ = ["xds_from_zarr", "xds_to_zarr"]


def xds_to_zarr(
    xds: xarray.Dataset | Sequence[xarray.Dataset],
    store: str | os.PathLike[str],
    columns: str | Sequence[str] | None = None,
    *,
    table: str = "MAIN",
    storage_options: StorageOptions = None,
) -> list[xarray.Dataset]:
    """Prepare to write Datasets to a zarr store. Pass the result to `dask.compute` to write them.

    This call checks everything, and then writes the metadata. Other columns that are already in
    the store are kept.

    Args:
        xds: A Dataset or a list. Item `i` goes to the group `<table>/<table>_<i>`.
        store: A path or a URL.
        columns: A name, a list, or None or "ALL" for all. Their coordinates go with them.
        table: The table within the store.
        storage_options: Credentials and settings for the URL's back end.

    Returns:
        One lazy Dataset for each Dataset given, with a variable for each column to write.
    """
    libraries.require()
    from archiver.xds import folders, writing

    return writing.write(xds, folders.at(store, storage_options), columns, table)


def xds_from_zarr(
    store: str | os.PathLike[str],
    columns: str | Sequence[str] | None = None,
    chunks: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    *,
    table: str = "MAIN",
    storage_options: StorageOptions = None,
) -> list[xarray.Dataset]:
    """Return a table's Datasets in numeric order. Columns written from dask arrays are lazy.

    Args:
        store: A path or a URL.
        columns: A name, a list, or None or "ALL" for all. Their coordinates come with them.
        chunks: A dict of chunk sizes by dimension, or a list with one dict for each Dataset. If
            the list is too short, its last dict is reused. By default, the chunks as written.
        table: The table within the store.
        storage_options: Credentials and settings for the URL's back end.
    """
    libraries.require()
    from archiver.xds import folders, reading

    return reading.read(folders.at(store, storage_options), columns, chunks, table)
