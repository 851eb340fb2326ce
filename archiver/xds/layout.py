"""The layout of a dask-ms zarr store, and the column selection that reading and writing share.

A table is the group `<table>`. Its Datasets are the groups `<table>/<table>_<i>`, and their
variables are arrays in zarr format 2.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from archiver.errors import SelectionError, UsageError, shown
from archiver.tree.selection import nearest
from archiver.xds.folders import Folder

OWN = "__daskms_zarr_attr__"
"""The attribute where dask-ms keeps a group's dask chunks, and an array's dims and attrs."""
PARTITION = "__daskms_partition_schema__"
RESERVED = ("dims", "coordinate", "array_type")
NUMPY, DASK = "numpy.ndarray", "dask.array.core.Array"


def check_name(name: Any, what: str, url: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"(?!\.|zarr\.json$)[^/\\\0-\x1f]+", name)):
        raise UsageError(
            f"{url}: {shown(name)} cannot name a {what} in zarr. Use a string that has no "
            "slash and does not start with a dot."
        )


def partitions(root: Folder, table: str) -> list[Folder]:
    """Return a table's groups, in numeric order."""
    folder = root.child(table)
    pattern = re.compile(rf"{re.escape(table)}_([0-9]{{1,18}})")
    found = map(pattern.fullmatch, folder.folders())
    return [folder.child(name) for _, name in sorted((int(m[1]), m[0]) for m in found if m)]


def tables(root: Folder) -> list[str]:
    return [name for name in root.folders() if _is_table(root, name)]


def _is_table(root: Folder, name: str) -> bool:
    return any(OWN in group.get_json(".zattrs") for group in partitions(root, name)[:1])


def column_names(columns: Any, url: str) -> list[str] | None:
    """Return the `columns` argument as a list of names, or None if it asks for all columns."""
    if columns is None or (isinstance(columns, str) and columns == "ALL"):
        return None
    names = [columns] if isinstance(columns, str) else columns
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise UsageError(f"{url}: columns must be None, 'ALL', a name, or a list of names.")
    return list(dict.fromkeys(names))


def check_columns(names: list[str], known: Collection[Any], where: str) -> None:
    for name in names:
        if name not in known:
            raise SelectionError(f"{where} has no column {shown(name)}. {nearest(name, known)}")


def coordinates_of(dims: Collection[Any], coords: Mapping[str, Collection[Any]]) -> list[str]:
    """Return the coordinates that go with a column. `coords` has the dims of each."""
    return [name for name, spanned in coords.items() if set(spanned) <= set(dims)]
