"""Turn `filters=` into an Arrow expression, and keep the rows of a batch that match it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import acero

from archiver.codecs.frames import layouts
from archiver.codecs.frames.scanning import rows_without_columns
from archiver.codecs.frames.writing import column_name, one_array
from archiver.errors import UsageError, printable, shown

_COMPARISONS = ("=", "==", "!=", "<", "<=", ">", ">=")
_MEMBERSHIPS = ("in", "not in")
_NO_SUCH_COLUMN = re.compile(
    r"No match for FieldRef\.(?:Nested\(FieldRef\.)?Name\((.*?)\)(?: in | FieldRef)"
)
_REFUSALS = (pa.ArrowException, TypeError, ValueError, OverflowError)


def expression_of(filters: Any, schema: pa.Schema, where: str) -> pc.Expression:
    """Take an expression, a list of conditions that must all hold, or a list of such lists."""
    if isinstance(filters, pc.Expression):
        return filters
    groups = [filters] if _is_list(filters) and _is_condition(filters[0]) else filters
    if not (_is_list(groups) and all(_is_list(g) and all(map(_is_condition, g)) for g in groups)):
        raise UsageError(
            f"{where}: filters={shown(filters)} is not a filter. Pass a list such as "
            '[("id", ">=", 100)], a list of such lists, or a pyarrow.compute.Expression. The '
            f"operators are {', '.join((*_COMPARISONS, *_MEMBERSHIPS))}."
        )
    types = dict(zip(schema.names, schema.types))
    try:
        return pq.filters_to_expression([[_spelled(c, types, where) for c in g] for g in groups])
    except _REFUSALS as error:
        raise _refusal(where, shown(filters), error) from None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value)


def _is_condition(value: Any) -> bool:
    is_triple = _is_list(value) and len(value) == 3 and isinstance(value[1], str)
    return is_triple and value[1] in (*_COMPARISONS, *_MEMBERSHIPS)


def _spelled(condition: Sequence[Any], types: dict[str, Any], where: str) -> Any:
    """Return a condition for pyarrow, which would take a numeric label for a position."""
    label, op, value = condition
    name = column_name(label)
    is_nested = type(label) is tuple and name not in types and set(map(type, label)) == {str}
    column = label if is_nested else name
    if op in _COMPARISONS:
        if type(value) is int and pa.types.is_decimal(types.get(name, pa.null())):
            value = Decimal(value)  # Arrow refuses most comparisons of decimals with integers.
        scalar = value if isinstance(value, pa.Scalar | pc.Expression) else _array([value])[0]
        if isinstance(scalar, pa.Scalar) and not scalar.is_valid:
            warnings.warn(
                f"{where}: no row matches {shown((label, op, value))}, since a comparison with "
                "null is never true. Use pyarrow.compute.field(name).is_null() or .is_valid().",
                stacklevel=2,
            )
        return column, op, scalar
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{op!r} takes a list or a set of values")
    is_typed = isinstance(value, pa.Array | pa.ChunkedArray) or hasattr(value, "dtype")
    return column, op, value if is_typed else _array(list(value))


def _array(values: list[Any]) -> pa.Array:
    """Like `pa.array`, which would drop pandas' nanoseconds and refuse the largest integers."""
    for value in values:
        if getattr(value, "nanosecond", 0) > 0:
            return pa.array(values, pa.timestamp("ns", pa.array(values).type.tz))
        if getattr(value, "nanoseconds", 0) > 0:
            return pa.array(values, pa.duration("ns"))
        if type(value) is int and value >= 2**63:
            return pa.array(values, pa.uint64())
    return pa.array(values)


def text_of(expression: pc.Expression) -> str:
    try:
        return str(expression)
    except UnicodeDecodeError as error:  # Arrow shortens long values, even within a character.
        return error.object.decode(errors="replace")


def columns_in(expression: pc.Expression, names: Sequence[str]) -> list[int]:
    """Return the columns that an expression names, and perhaps a few more.

    Arrow has no call for this, so they are looked for in its text.
    """
    text = f" {text_of(expression)} "
    if "FieldPath(" in text:  # It names a column by its position among them all.
        return list(range(len(names)))
    found = (n for n, name in enumerate(names) if name in text)
    return [n for n in found if re.search(f"[ (]{re.escape(names[n])}[ ,)]", text)]


class MissingColumnError(UsageError):
    """A filter names a column that the scan lacks. The argument is its name."""


class Filter:
    """Applies a condition to batches that have the wanted columns, and then those it names."""

    def __init__(self, condition: pc.Expression, named: Sequence[pa.Field], where: str) -> None:
        self._condition, self._where = condition, where
        # Arrow cannot compare views.
        kinds = (layouts.UNVIEWED.get(field.type.id, field.type) for field in named)
        self._schema = pa.schema([(field.name, kind) for field, kind in zip(named, kinds)])
        self._matches(pa.Table.from_batches([], self._schema))

    def apply(self, batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        """Return the rows that match, with the wanted columns, whose schema is `schema`."""
        named = pa.Table.from_batches([batch.select(range(len(schema), batch.num_columns))])
        mask = self._matches(named if named.schema == self._schema else named.cast(self._schema))
        if not len(schema):
            return rows_without_columns(mask.true_count)
        columns = [_kept(column, mask) for column in batch.columns[: len(schema)]]
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    def _matches(self, table: pa.Table) -> pa.Array:
        steps = [
            acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
            acero.Declaration("project", acero.ProjectNodeOptions([self._condition], ["match"])),
        ]
        try:  # On one thread, the rows keep their order.
            mask = acero.Declaration.from_sequence(steps).to_table(use_threads=False)[0]
            if mask.type != pa.bool_():
                raise TypeError(f"its result has the type {mask.type}, and must be boolean")
        except MemoryError:
            raise
        except _REFUSALS as error:
            if missing := _NO_SUCH_COLUMN.search(str(error)):
                raise MissingColumnError(missing[1]) from None
            raise _refusal(self._where, printable(text_of(self._condition), 200), error) from None
        return one_array(mask).fill_null(False)


def _refusal(where: str, what: str, error: Exception) -> UsageError:
    cause = printable(str(error).partition("\n")[0], 300).rstrip(".")
    return UsageError(
        f"{where}: cannot apply the filter {what}: {cause}. Compare each column with values of its "
        "own type, which `scan().schema` shows."
    )


def _kept(array: pa.Array, mask: pa.Array) -> pa.Array:
    if mask.true_count in (0, len(mask)):
        return array[: mask.true_count]
    if (unviewed := layouts.UNVIEWED.get(array.type.id)) is not None:
        return array.cast(unviewed).filter(mask).cast(array.type)
    try:
        return array.filter(mask)
    except pa.ArrowNotImplementedError:
        flags = mask.to_numpy(zero_copy_only=False)
        edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
        return pa.concat_arrays([array[start:stop] for start, stop in edges.tolist()])
