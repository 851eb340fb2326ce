"""Find the partitions of a frame store in which a filter may match a row.

Each partition's statistics become an expression that is true of all its rows. Arrow then drops
those that contradict the filter, as it does for the row groups of a Parquet file.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from pyarrow.fs import LocalFileSystem

from archiver.checks import require
from archiver.codecs.frames import layouts
from archiver.codecs.frames.filters import text_of
from archiver.codecs.frames.layouts import Layout, layout_of
from archiver.codecs.frames.reading import FrameStore
from archiver.codecs.frames.statistics import Statistics, is_integral, number_dtype, plain

_ANYTHING = pc.scalar(True)
_MISJUDGED = re.compile(r"\bnan\b|\bcast\(")


def skipped(frame: FrameStore, condition: pc.Expression, columns: Mapping[int, bool]) -> set[int]:
    """Return the partitions in which no row matches. Use it under `malformed`.

    `columns` has those that the condition names, each with whether its statistics may be used.
    """
    stored = {number: frame.schema.field(number) for number in columns}
    fields = {number: pa.field(field.name, plain(field.type)) for number, field in stored.items()}
    usable = [number for number in _sound(text_of(condition), fields) if columns[number]]
    known = {}
    for number, partition in enumerate(frame.meta["partitions"]):
        if usable and (found := partition.get("statistics")) is not None:
            facts = (_guarantee(fields[n], found[n], partition["rows"]) for n in usable)
            known[str(number)] = reduce(operator.and_, facts)
    schema = pa.schema(fields.values())
    try:  # The paths are only labels: listing fragments opens no file.
        stand_in = ds.FileSystemDataset.from_paths(
            [*known], schema, ds.IpcFileFormat(), LocalFileSystem(), [*known.values()]
        )
        kept = {fragment.path for fragment in stand_in.get_fragments(condition)}
    except pa.ArrowException:  # Such as a bound that does not fit the type it is compared with.
        return set()
    return set(map(int, known.keys() - kept))


def _sound(condition: str, fields: Mapping[int, pa.Field]) -> list[int]:
    """Return the columns about which Arrow draws no wrong conclusion from this condition.

    It takes a literal NaN for the least number, and overlooks a cast that rounds or wraps around.
    And `is_in` rounds its values to the column's type when it runs, but not when it is compared
    with bounds: 0.1 is not among float32's numbers.
    """
    sound, memberships = [], 0
    for number, field in fields.items():
        kinds = re.findall(rf"is_in\({re.escape(field.name)}, \{{value_set=(\w+)", condition)
        memberships += len(kinds)
        if all(_family(kind) == _family(str(field.type)) for kind in kinds):
            sound.append(number)
    is_understood = memberships == condition.count("is_in(") and not _MISJUDGED.search(condition)
    return sound if is_understood else []


def _family(kind: str) -> str:
    """Arrow converts between the types of a family exactly, or not at all."""
    return re.sub(r"^(large_|u)|[^a-z].*", "", kind)


def _guarantee(field: pa.Field, found: Statistics, rows: int) -> pc.Expression:
    if found is None:
        return _ANYTHING
    nulls, *bounds = found
    require(type(nulls) is int and 0 <= nulls <= rows, "its statistics are invalid")
    column = pc.field(field.name)
    if nulls == rows:
        return column.is_null()
    if not bounds:
        # With `is_valid`, Arrow would also rule out `is_null(nan_is_null=True)`.
        return _ANYTHING if nulls or pa.types.is_floating(field.type) else column.is_valid()
    lower, upper = (_scalar(bound, field.type) for bound in bounds)
    require(bounds[0] <= bounds[1], "its statistics are invalid")
    if pa.types.is_float16(field.type):  # Arrow cannot compare these.
        return _ANYTHING
    if nulls:
        return ((column >= lower) | column.is_null()) & ((column <= upper) | column.is_null())
    return (column >= lower) & (column <= upper)


def _scalar(bound: Any, kind: pa.DataType) -> pa.Scalar:
    if is_integral(kind):
        signed = not pa.types.is_unsigned_integer(kind)
        raw = bound.to_bytes(kind.byte_width, "little", signed=signed)
        return pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(raw)])[0]
    if layout_of(kind) is Layout.BINARY:
        is_text = kind.id in layouts.TEXT_AS_BINARY
        return pa.scalar(bound.encode("utf-8" if is_text else "latin-1"), kind)
    if pa.types.is_floating(kind) and type(bound) is float:
        with np.errstate(over="raise"):
            return layouts.from_numpy(kind, np.array([bound], number_dtype(kind)))[0]
    require(type(bound) is bool and kind == pa.bool_(), "its statistics are invalid")
    return pa.scalar(bound)
