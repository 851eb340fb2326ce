"""Read all the memory that a loaded value refers to, so that a bad pointer or index shows."""

import math
from contextlib import suppress

from archiver import ArchiveError, Folder
from archiver.tables import Table

_MOST_ITEMS = 1 << 16


def touch(value, depth=2):
    """A library may refuse an odd value. It must not crash, and Arrow must find it valid."""
    library = type(value).__module__.partition(".")[0]
    if type(value) in (list, tuple, dict):
        for item in (value.values() if type(value) is dict else value) if depth else ():
            touch(item, depth - 1)
    elif library == "pyarrow" and hasattr(value, "validate"):
        value.validate(full=True)
    elif type(value) is Table:
        list(value.collect())  # Later reads do not check again, so they must not fail.
    elif type(value) is Folder:
        with suppress(ArchiveError):
            dict(value)
    elif library in _READERS:
        with suppress(Exception):
            if max(math.prod(value.shape), *value.shape, 0) <= _MOST_ITEMS:
                _READERS[library](value)


_READERS = {
    "dask": lambda array: array.compute(scheduler="sync").tolist(),
    "numpy": lambda array: array.tolist(),
    "pandas": lambda data: data.take(range(len(data))).isna(),
    "polars": lambda data: data.reverse().rechunk(),
    "scipy": lambda matrix: matrix.toarray(),
    "xarray": lambda array: array.values.tolist(),
    "torch": lambda tensor: tensor.detach().to_dense().clone(),
}
