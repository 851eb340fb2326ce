"""Check for dask, xarray and zarr up front, so that the error can say what to install."""

from __future__ import annotations

import importlib
import sys

from archiver.errors import MissingLibraryError, printable


def require() -> None:
    try:
        for name in ("dask.array", "xarray", "zarr", "zarr.abc.store"):
            importlib.import_module(name)
    except ImportError as error:
        python = "" if sys.version_info >= (3, 11) else ", under Python 3.11 or later"
        raise MissingLibraryError(
            f"zarr stores need dask, xarray and zarr 3: {printable(error)}. Install "
            f"object-archiver[xds]{python}."
        ) from error
