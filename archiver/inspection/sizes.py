"""Measure a table's rows as they would be written out, with each shared value repeated in place.

A dictionary, a run or a view stores a value once, and any number of rows can refer to it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from archiver.codecs.frames.schemas import walk

_MOST_ROWS_OF_RUNS = 1 << 22
_VIEW_WORDS = 4
_T = pa.types
_TEXTS = (_T.is_string, _T.is_large_string, _T.is_binary, _T.is_large_binary)
_TEXT_VIEWS = (_T.is_string_view, _T.is_binary_view)
_LIST_VIEWS = (_T.is_list_view, _T.is_large_list_view)
_SHARING = (_T.is_dictionary, _T.is_run_end_encoded, _T.is_union, *_LIST_VIEWS)
"""Views of strings are not among these, since a store holds them as plain strings."""


def can_repeat(kind: pa.DataType) -> bool:
    """Whether the rows of a column of this type can share a value."""
    return any(test(each) for each in walk(kind) for test in _SHARING)


def total(columns: list[pa.Array], *, text: bool) -> int:
    """Return the sum of `row_sizes` over some columns."""
    sums = ((row_sizes(column, text=text), len(column)) for column in columns)
    return int(sum(sizes.sum() if np.ndim(sizes) else sizes * rows for sizes, rows in sums))


def row_sizes(column: Any, *, text: bool) -> Any:
    """Return the number of values in each row, or one number that holds for all rows.

    With `text`, the bytes of strings are added, which gives the least size of the rows as text.
    """
    column = getattr(column, "storage", column)
    kind = column.type
    if not len(column):
        return 0.0
    if _T.is_dictionary(kind):
        sizes = row_sizes(column.dictionary, text=text)
        if not np.ndim(sizes):
            return max(sizes, 1.0)
        return pa.array(sizes).take(column.indices).fill_null(1).to_numpy()
    if _T.is_run_end_encoded(kind):
        sizes = row_sizes(column.values, text=text)
        if not np.ndim(sizes) or len(column) > _MOST_ROWS_OF_RUNS:
            return float(np.max(sizes))
        rows = np.arange(column.offset, column.offset + len(column))
        return sizes[np.searchsorted(column.run_ends.to_numpy(), rows, "right")]
    if _T.is_struct(kind):
        return sum((row_sizes(column.field(n), text=text) for n in range(kind.num_fields)), 1.0)
    if _T.is_union(kind):
        fields = (row_sizes(column.field(n), text=text) for n in range(kind.num_fields))
        return max((float(np.max(sizes)) for sizes in fields), default=1.0)
    if _T.is_nested(kind):
        return 1.0 + _list_sizes(column, row_sizes(column.values, text=text))
    if text and any(test(kind) for test in _TEXTS):
        return 1.0 + pc.binary_length(column).fill_null(0).to_numpy()
    if text and any(test(kind) for test in _TEXT_VIEWS):
        words = np.frombuffer(column.buffers()[1], np.int32, _VIEW_WORDS * _end(column))
        lengths = words[_VIEW_WORDS * column.offset :: _VIEW_WORDS]
        return 1.0 + lengths * column.is_valid().to_numpy(zero_copy_only=False).astype(float)
    return 1.0 + kind.byte_width if text and _T.is_fixed_size_binary(kind) else 1.0


def _end(column: Any) -> int:
    return int(column.offset + len(column))


def _list_sizes(column: Any, inner: Any) -> Any:
    if _T.is_fixed_size_list(column.type):
        width = column.type.list_size
        if not np.ndim(inner):
            return inner * width
        return inner[column.offset * width : _end(column) * width].reshape(-1, width).sum(1)
    starts = column.offsets.fill_null(0).to_numpy().astype(np.int64)
    lengths = column.sizes.fill_null(0).to_numpy() if hasattr(column, "sizes") else np.diff(starts)
    if not np.ndim(inner):
        return inner * lengths
    before, starts = np.concatenate([[0], np.cumsum(inner)]), starts[: len(column)]
    return before.take(starts + lengths, mode="clip") - before.take(starts, mode="clip")
