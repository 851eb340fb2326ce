"""Objects that stand for data which is somewhere else, and whose data no codec saves.

One that can be pickled is saved as that reference, with a warning. One that cannot is refused. Both
messages say how to save the data. Classes are known by name, so no library is imported for this.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from archiver.codecs.core.saver import Saver

PLAN = (
    "as its plan, and not as its result. It needs any files that the plan reads, and holds any "
    "inputs that are in memory, with the rows that the plan leaves out"
)
OWN_WAY = "as it pickles itself, which may be only a reference to its data"
_PLACE = "as a reference to where its data is, and will load whatever is there at that time"
_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__")


class _Handle(NamedTuple):
    saved_as: str | None
    """None if the class cannot be pickled."""
    remedy: str


_COMPUTED = _Handle(PLAN, "Dump `.compute()`.")
_ITERABLE = _Handle(PLAN, "If it is finite, dump `datasets.Dataset.from_list(list(rows))`.")
_ZARR_ARRAY = _Handle(_PLACE, "Dump `dask.array.from_zarr(array)`, or `array[...]`.")
_ZARR_GROUP = _Handle(_PLACE, "Dump `dask.array.from_zarr` of each array, or `xarray.open_zarr`.")
_SPARK = "Dump `.toArrow()`, or write it to Parquet and dump `pyarrow.dataset.dataset(path)`."
_DUCKDB = _Handle(None, "Dump `.to_arrow_reader()`, which streams its rows.")

_HANDLES: dict[str, dict[str, _Handle]] = {
    "archiver": {"LazyArray": _Handle(None, "Dump its `.read()`.")},
    "dask": {"Delayed": _COMPUTED, "Item": _COMPUTED},
    "distributed": {"Future": _Handle(_PLACE, "Dump `.result()`.")},
    "datasets": {
        "IterableDataset": _ITERABLE,
        "MemoryMappedTable": _Handle(_PLACE, "Dump its `.table`."),
    },
    "duckdb": {"DuckDBPyRelation": _DUCKDB},
    "_duckdb": {"DuckDBPyRelation": _DUCKDB},
    "h5py": {
        "Dataset": _Handle(None, "Dump `dask.array.from_array(dataset)`, or `dataset[()]`."),
        "Group": _Handle(None, "Dump `dask.array.from_array` of each dataset, in a dict."),
    },
    "numpy": {"NpzFile": _Handle(None, "Dump `dict(file)`.")},
    "polars": {"LazyGroupBy": _Handle(None, "Dump the result of its `.agg()`.")},
    "pyarrow": {
        "Fragment": _Handle(_PLACE, "Dump its `.scanner()`."),
        "ParquetFile": _Handle(None, "Dump `.read()`, or `pyarrow.dataset.dataset(path)`."),
    },
    "pyspark": {"DataFrame": _Handle(None, _SPARK), "RDD": _Handle(None, "Dump `.collect()`.")},
    "pyspark.sql.connect.dataframe": {"DataFrame": _Handle(PLAN, _SPARK)},
    "zarr": {"Array": _ZARR_ARRAY, "Group": _ZARR_GROUP},
}
"""By the module or else the top-level package, and the name, of a class or one of its bases."""


def reducer(cls: type, base: type, module: str) -> Callable[[Any, Saver], Any] | None:
    """Return the reducer for a class, if this one of its bases is a handle."""
    handles = _HANDLES.get(module) or _HANDLES.get(module.partition(".")[0], {})
    if (handle := handles.get(base.__name__)) is None:
        return None
    if handle.saved_as is None and all(
        getattr(cls, hook, None) is getattr(base, hook, None) for hook in _HOOKS
    ):
        return partial(_refuse, handle.remedy)
    # A subclass that pickles itself, as h5pickle's do, may save its data or a path.
    return partial(keep_reference, saved_as=handle.saved_as or OWN_WAY, remedy=handle.remedy)


def _refuse(remedy: str, obj: Any, saver: Saver) -> Any:
    raise TypeError(f"it is a handle to data that is somewhere else. {remedy}")


def keep_reference(obj: Any, saver: Saver, saved_as: str, remedy: str) -> Any:
    """Warn that an object's data is not saved, and leave the object to its own pickling."""
    name = f"{type(obj).__module__.partition('.')[0]} {type(obj).__name__}"
    warnings.warn(
        f"{saver.url}: the {name} is saved {saved_as}. Loading it needs trust. You can save the "
        f"data instead. {remedy}",
        stacklevel=2,
    )
    return NotImplemented
