"""Histories, targets and candidates for models that predict the next item."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from archiver.arguments import whole_number
from archiver.codecs.frames.writing import one_array
from archiver.errors import UsageError, printable, shown
from archiver.names import public
from archiver.training import columns, lists


@public("archiver.training")
def next_item_pairs(column: Any, delimiter: str | None = None) -> tuple[pa.Array, pa.Array]:
    """Split sequences into histories and targets, for a model that predicts the next item.

    Args:
        column: An Arrow array of lists, or of text whose items are separated by `delimiter`.
        delimiter: The text between two items, such as `";"`.

    Returns:
        The histories and the targets. A history is a row without its last item, as a list or as
        text like the column. A null row stays null. The targets are one flat array of all items
        except the first of each row, so there is a target for each item of the histories.

    Raises:
        UsageError: The column has another type, or is text and has no delimiter.
    """
    column = _array("column", column, delimiter)
    rows = lists.plain(column)
    if (nested := _as_lists(rows, delimiter)) is None:
        raise UsageError(
            f"next_item_pairs: the column has the type {printable(column.type)}. Pass lists, or "
            "text and its delimiter."
        )
    offsets, items = lists.flatten(nested)
    lengths = np.diff(offsets)
    has_next = np.ones(len(items), bool)
    has_next[offsets[1:][lengths > 0] - 1] = False
    places = np.flatnonzero(has_next)
    earlier, targets = (columns.take(items, pa.array(places + step)) for step in (0, 1))
    shorter = lists.offsets_of(np.maximum(lengths - 1, 0))
    history = _lists(rows.type, shorter, earlier, rows.is_null() if rows.null_count else None)
    if lists.is_text(rows.type):
        history = pc.binary_join(history, pa.scalar(delimiter, rows.type))
        history = columns.restored(history, column.type) if rows is not column else history
    return history, targets


@public("archiver.training")
def with_negatives(
    targets: Any, negatives: Any, per_target: int, delimiter: str | None = None
) -> pa.Array:
    """Put each target in a row with its negative samples.

    Args:
        targets: An Arrow array of items. Lists, or text with the delimiter, are flattened first.
        negatives: The negative samples of all targets, in any of the same forms.
        per_target: The number of negative samples for each target.
        delimiter: If given, each row of the result is text, with this between the items.

    Returns:
        An array with a row for each target: the target, and then the next `per_target` negatives.
        The rows are lists, or text if there is a delimiter.

    Raises:
        UsageError: The number of negatives is not `per_target` times the number of targets, or the
            two have incompatible types.
    """
    per_target = whole_number("per_target", per_target)
    targets = _items(_array("targets", targets, delimiter), delimiter)
    negatives = _items(_array("negatives", negatives, delimiter), delimiter)
    count, width = len(targets), per_target + 1
    if len(negatives) != count * per_target:
        raise UsageError(
            f"with_negatives: {count} targets with {per_target} each need {count * per_target} "
            f"negatives, and there are {len(negatives)}."
        )
    order = np.empty((count, width), np.int64)
    order[:, 0] = np.arange(count)
    order[:, 1:] = count + np.arange(len(negatives)).reshape(count, per_target)
    is_joined = delimiter is not None
    kind = pa.string() if is_joined and not lists.is_text(targets.type) else targets.type
    try:
        items = pa.concat_arrays([targets.cast(kind), negatives.cast(kind)])
    except pa.ArrowException as error:
        raise UsageError(
            f"with_negatives: the items cannot all be {printable(kind)}: {printable(error)}. Give "
            "targets and negatives one type."
        ) from None
    rows = _lists(pa.list_(kind), np.arange(count + 1) * width, items.take(order.ravel()), None)
    return pc.binary_join(rows, pa.scalar(delimiter, kind)) if is_joined else rows


def _array(name: str, values: Any, delimiter: Any) -> pa.Array:
    if delimiter is not None and not (isinstance(delimiter, str) and delimiter):
        raise UsageError(f"delimiter must be a non-empty str such as ';', not {shown(delimiter)}.")
    try:
        return one_array(
            values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
        )
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise UsageError(
            f"{name} is not a column ({printable(error)}). Pass an Arrow array."
        ) from None


def _as_lists(array: pa.Array, delimiter: str | None) -> pa.Array | None:
    if lists.is_text(array.type) and delimiter:
        return lists.split(array, delimiter)
    return array if lists.is_list(array.type) and not pa.types.is_map(array.type) else None


def _items(array: pa.Array, delimiter: str | None) -> pa.Array:
    array = lists.plain(array)
    nested = _as_lists(array, delimiter)
    return array if nested is None else lists.plain(lists.flatten(nested)[1])


def _lists(like: pa.DataType, offsets: Any, items: pa.Array, nulls: Any) -> pa.Array:
    """Return lists of the type `like`, or if that has a fixed size, of one that has none."""
    if pa.types.is_list(like):
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, like, mask=nulls)
    if pa.types.is_list_view(like) or pa.types.is_large_list_view(like):
        cls = pa.ListViewArray if pa.types.is_list_view(like) else pa.LargeListViewArray
        return cls.from_arrays(offsets[:-1], np.diff(offsets), items, like, mask=nulls)
    rows = pa.LargeListArray.from_arrays(pa.array(offsets), items, mask=nulls)
    if pa.types.is_fixed_size_list(like):
        return rows.cast(pa.list_(like.value_field))
    return rows.cast(like if pa.types.is_large_list(like) else pa.list_(items.type))
