"""A table as a source for query engines, which hand their columns and filters down to a scan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.dataset as ds

from archiver.codecs.frames.filters import columns_in, expression_of
from archiver.codecs.frames.writing import KIND
from archiver.errors import UsageError
from archiver.tree.node import Node
from archiver.tree.scanning import Scan, scan_node


class _NoFile:
    """Stands for the dataset's files, so that code which goes round `scanner` fails.

    With no fragment at all, such code would find no rows, and report nothing.
    """

    closed = False

    def __init__(self, where: str) -> None:
        self._where = where

    def close(self) -> None:
        pass

    def read(self, *args: Any) -> NoReturn:
        raise UsageError(
            f"{self._where}: this dataset has no files that Arrow could open by itself. Use its "
            "`scanner()` or its `to_table()`."
        )

    seek = tell = read


class Dataset(ds.FileSystemDataset):
    """The dataset of `Archive.dataset`. Arrow's own methods all read through `scanner`."""

    def __init__(self, node: Node, schema: pa.Schema, condition: Any = None) -> None:
        files = ds.IpcFileFormat()
        super().__init__([files.make_fragment(_NoFile(node.where))], schema, files)
        self._node, self._condition = node, condition

    def _and(self, filters: Any) -> Any:
        if filters is None:
            return self._condition
        condition = expression_of(filters, self.schema, self._node.where)
        return condition if self._condition is None else self._condition & condition

    def scanner(self, columns: Any = None, filter: Any = None, **options: Any) -> Any:
        names = self.schema.names
        if isinstance(columns, Mapping):
            used = sorted({n for each in columns.values() for n in columns_in(each, names)})
            names = [names[number] for number in used]
        elif columns is not None:
            names = columns
        rows = scan_node(self._node, dict.fromkeys(names), None, self._and(filter))
        return ds.Scanner.from_batches(rows, columns=columns, **options)

    def count_rows(self, filter: Any = None, **options: Any) -> int:
        return sum(map(len, scan_node(self._node, [], None, self._and(filter)) or ()))

    def filter(self, expression: Any) -> Dataset:
        return Dataset(self._node, self.schema, self._and(expression))

    def sort_by(self, *args: Any, **options: Any) -> Any:
        return ds.dataset(self.to_table()).sort_by(*args, **options)

    def join(self, *args: Any, **options: Any) -> Any:
        return ds.dataset(self.to_table()).join(*args, **options)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            f"{self._node.where}: this dataset reads an open archive, and cannot be pickled. Open "
            "the archive in the other process."
        )


def lazy_frame(node: Node, schema: pa.Schema) -> Any:
    from archiver.codecs.polars import source

    def batches(columns: list[str], hint: Any) -> Iterator[pa.RecordBatch]:
        store = node.store()
        if store is None or store.kind != KIND or hint is None:
            return iter(scan_node(node, columns, None) or ())
        scan = Scan(node.contents, node.view["store"], node.where, columns)
        stored = scan.frame.schema
        named = columns_in(hint, stored.names)
        usable = {number: source.compares_alike(stored.field(number).type) for number in named}
        return scan.batches(range(scan.frame.rows), scan.skipped(hint, usable))

    return source.lazy_frame(schema, batches, node.where)
