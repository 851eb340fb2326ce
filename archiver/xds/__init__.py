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

    This call checks every Dataset, and then writes only the metadata. Other columns that are
    already in the store are kept.

    Args:
        xds: A Dataset, or a list of them. Item `i` goes to the group `<table>/<table>_<i>`.
        store: A path, a URL, or a chained fsspec URL.
        columns: The variables to write: a name, a list of names, or None or `"ALL"` for all. The
            coordinates on their dimensions are written too.
        table: The name of the table within the store.
        storage_options: Credentials and settings for the URL's back end.

    Returns:
        One lazy Dataset for each Dataset given. It has the partition attributes, and for each
        column a 0-d variable that writes the column when it is computed.

    Raises:
        UsageError: zarr cannot hold a variable or an attribute, or a Dataset differs from the store
            in a shape, a dtype or a partition key.
        SelectionError: A Dataset has no such column.
        PathInUseError: The path holds something that is not a group of zarr's format 2.
        CorruptArchiveError: The metadata of the existing store is damaged.
        StorageError: The disk or the server failed.
        MissingLibraryError: dask, xarray or zarr 3 is not installed.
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
    """Read the Datasets of one table of a zarr store that dask-ms or `xds_to_zarr` wrote.

    Args:
        store: A path, a URL, or a chained fsspec URL.
        columns: The variables to read: a name, a list of names, or None or `"ALL"` for all. The
            coordinates on their dimensions are read too.
        chunks: A dict of chunk sizes by dimension, or a list with one dict for each Dataset. If the
            list is too short, its last dict is reused. By default, the chunks as written.
        table: The name of the table within the store.
        storage_options: Credentials and settings for the URL's back end.

    Returns:
        The Datasets, in the order of their groups' numbers. Columns that were written from NumPy
        arrays are read at once, and the others are lazy dask arrays.

    Raises:
        ArchiveNotFoundError: There is no such store or table.
        SelectionError: A Dataset has no such column.
        UsageError: `columns`, `chunks` or `table` is not valid.
        CorruptArchiveError: The store is damaged, or the write of a column did not finish.
        StorageError: The disk or the server failed.
        MissingLibraryError: dask, xarray or zarr 3 is not installed.
    """
    libraries.require()
    from archiver.xds import folders, reading

    return reading.read(folders.at(store, storage_options), columns, chunks, table)
