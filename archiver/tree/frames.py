"""Read the rows of a node that is a table, whichever library saved it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any

from archiver import kinds
from archiver.checks import malformed, require
from archiver.codecs.core import registry, table
from archiver.pickling.parse.graph import Call, reachable
from archiver.tree.node import Node

if TYPE_CHECKING:
    import pyarrow as pa


def needs_pandas(node: Node) -> bool:
    """Whether it is a frame that `table_of` would give in part, or with another meaning."""
    if (store := node.store()) is None:  # As pandas itself pickles it.
        is_frame = re.fullmatch(r"pandas\.([\w.]+\.)?(DataFrame|Series)", node.type)
        return bool(is_frame) and not node.view.keys() - {"type"}
    if store.kind != "frame" or node.view.get("library") not in ("pandas", "dask"):
        return False
    if node.view["library"] == "dask" and node.columns is None:  # A bag or a scalar.
        return False
    calls = (each for each in reachable(node.raw) if type(each) is Call)
    dtypes = [each.args[:1] for each in calls if each.name == f"{kinds.PREFIX}pandas_dtype"]
    return bool(store.meta.get("objects")) or ("period",) in dtypes


def pandas_of(node: Node, first: int | None = None) -> Any:
    """Build a frame that `needs_pandas`. Of a dask frame, read only enough for its `first` rows."""
    frame = node.build()
    expected = "dask" if node.view.get("library") == "dask" else "pandas"
    with malformed(node.contents.url, "a view"):
        libraries = {base.__module__.partition(".")[0] for base in type(frame).__mro__}
        is_frame = expected in libraries or "dask_expr" in libraries
        require(is_frame and hasattr(frame, "memory_usage") and hasattr(frame, "index"), "no frame")
    if expected == "pandas":
        return frame
    if first is not None and (store := node.store()) is not None:
        rows = iter(partition["rows"] for partition in store.meta["partitions"])
        counts = (sum(islice(rows, section[0])) for section in store.meta["sections"])
        needed = sum(total < first for total in accumulate(counts)) + 1
        frame = frame.partitions[:needed]
    return frame.compute(scheduler="sync")


def table_of(node: Node, first: int | None = None) -> pa.RecordBatchReader | None:
    """Return the rows of a frame, a table or a column, or the `first` few of them."""
    if node.contents.manifest is None and (batches := node.view.get("batches")):
        return batches(first)
    if (store := node.store()) is None or store.kind not in ("frame", *table.ROW_READERS):
        return None
    from archiver.tree.scanning import scan_node

    with warnings.catch_warnings():
        if needs_pandas(node):  # The caller has already said what is left out.
            warnings.simplefilter("ignore")
        return scan_node(node, None, slice(first))


def keyed_rows(node: Node) -> Iterator[tuple[Any, Node]] | None:
    """Return the keys of a `Table` in order, each with its value."""
    if (store := node.store()) is None or store.kind not in table.ROW_READERS:
        return None
    return registry.row_reader(store.kind)(node.contents, store).inert()
