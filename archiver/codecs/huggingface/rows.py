"""Read the rows that a `Dataset` shows, in its order, with the files that they name."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from datasets.features.features import require_storage_embed
from datasets.table import embed_array_storage

from archiver.codecs.frames import encoding
from archiver.errors import printable

_STEP_BYTES = 24 << 20
"""Each step of a shuffled dataset visits every batch of its table, so steps should be few."""
_MOST_ROWS = 1 << 19
_MOST_ROWS_WITH_FILES = 32
"""The size of a file is not known until it has been read."""


def batches(table: Any, indices: Any, features: Any, url: str) -> Iterator[pa.RecordBatch]:
    """Yield the rows of a table that `indices` selects, or all rows if that is None."""
    stored = [batch for batch in table.to_batches() if len(batch)]
    starts = np.cumsum([0, *map(len, stored)])
    has_files = require_storage_embed(features)
    most = _MOST_ROWS_WITH_FILES if has_files else _MOST_ROWS
    missing: list[str] = []
    start, count, total = 0, 1, len(table if indices is None else indices)
    while start < total:
        if indices is None:
            rows = table.slice(start, count)
        else:
            rows = _take(stored, starts, indices.slice(start, count).to_numpy().astype(np.int64))
        rows = _with_files(rows, features, missing) if has_files else rows
        start += len(rows)
        size = sum(map(encoding.weight, rows.columns))
        count = max(1, min(most, 4 * count, count * _STEP_BYTES // max(size, 1)))
        yield from rows.to_batches()
        del rows
    if missing:
        warnings.warn(
            f"{url}: a Dataset names files that cannot be read ({len(missing):,}, such as "
            f"{printable(missing[0])}), so only their paths are saved, and loading it needs "
            "trusted=True. Restore the files, or filter out their rows.",
            stacklevel=2,
        )


def _take(stored: list[pa.RecordBatch], starts: Any, indices: Any) -> pa.Table:
    """Arrow's `Table.take` would first join each column of the whole table in memory."""
    order = np.argsort(indices, kind="stable")
    rising = indices[order]
    edges = np.searchsorted(rising, starts)
    if edges[0] or edges[-1] < len(indices):
        raise IndexError("it selects a row that its table does not have")
    try:
        taken = [
            stored[number].take(rising[edges[number] : edges[number + 1]] - starts[number])
            for number in np.flatnonzero(np.diff(edges))
        ]
        return pa.Table.from_batches(taken).take(np.argsort(order))
    except pa.ArrowNotImplementedError:  # Arrow cannot take from views.
        numbers = np.searchsorted(starts, indices, side="right") - 1
        rows = [stored[n].slice(index - starts[n], 1) for n, index in zip(numbers, indices)]
        return pa.Table.from_batches(rows)


def _with_files(rows: pa.Table, features: Any, missing: list[str]) -> pa.Table:
    columns = [
        embed_array_storage(column, _keeping_paths(features[name], missing))
        if require_storage_embed(features[name])
        else column
        for name, column in zip(rows.column_names, rows.columns)
    ]
    return pa.Table.from_arrays(columns, schema=rows.schema)


class _KeepsPath:
    """Reads files as its feature does, which would also cut each path down to the file's name."""

    def __init__(self, feature: Any, missing: list[str]) -> None:
        self._feature, self._missing = feature, missing

    def embed_storage(self, storage: pa.StructArray, **options: Any) -> pa.StructArray:
        try:
            embedded = self._feature.embed_storage(storage, **options)
        except OSError:
            if len(storage) > 1:
                rows = (storage.take([row]) for row in range(len(storage)))
                return pa.concat_arrays([self.embed_storage(row, **options) for row in rows])
            self._missing += storage.field("path").to_pylist()
            return storage
        fields = list(embedded.type)
        arrays = [(storage if f.name == "path" else embedded).field(f.name) for f in fields]
        return pa.StructArray.from_arrays(arrays, fields=fields, mask=storage.is_null())


def _keeping_paths(feature: Any, missing: list[str]) -> Any:
    if isinstance(feature, dict):
        return {name: _keeping_paths(inner, missing) for name, inner in feature.items()}
    if hasattr(feature, "feature"):
        return dataclasses.replace(feature, feature=_keeping_paths(feature.feature, missing))
    return _KeepsPath(feature, missing) if hasattr(feature, "embed_storage") else feature


def names_a_file(array: pa.Array, feature: Any) -> bool:
    """Whether reading a value would open a path or a URL, because its bytes are missing."""
    if not require_storage_embed(feature):
        return False
    if hasattr(feature, "feature"):
        return names_a_file(array.flatten(), feature.feature)
    fields = dict(zip((field.name for field in array.type), array.flatten()))
    if isinstance(feature, dict):
        return any(names_a_file(fields[name], inner) for name, inner in feature.items())
    return fields["path"].filter(fields["bytes"].is_null()).is_valid().true_count > 0
