"""Turn an Arrow column of any type into values that JSON has, with nothing lost or invented."""

from __future__ import annotations

import re
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_FIRST, _LAST = np.datetime64("1000-01-01"), np.datetime64("9999-12-31")


def cells(column: Any) -> list[Any]:
    """Return a column's values. Nested ones become lists and dicts, and other types text."""
    kind, types = column.type, pa.types
    if isinstance(column, pa.ChunkedArray):
        return [cell for chunk in column.chunks for cell in cells(chunk)]
    if isinstance(kind, pa.BaseExtensionType):
        if types.is_nested(kind.storage_type) or types.is_temporal(kind.storage_type):
            return cells(column.storage)
    elif types.is_dictionary(kind):
        codes = column.indices.to_pylist()
        values = {n: cells(column.dictionary.slice(n, 1))[0] for n in {*codes} - {None}}
        return [values.get(code) for code in codes]
    elif types.is_union(kind) or types.is_run_end_encoded(kind):
        return [cells(pa.repeat(each.value, 1))[0] if each.is_valid else None for each in column]
    elif types.is_nested(kind):
        valid = column.is_valid().to_pylist()
        return [cell if is_valid else None for cell, is_valid in zip(_nested(column), valid)]
    elif types.is_temporal(kind) and not types.is_interval(kind):
        unit = kind.unit if types.is_duration(kind) else ""
        texts = times_as_text(column).to_pylist()  # Python's types lack nanoseconds.
        return [text and re.sub(r"\.0+(?=$|[Z+-])", "", text) + unit for text in texts]
    elif kind == pa.float32():
        return [text and float(text) for text in column.cast(pa.string()).to_pylist()]
    return [_plain(value) for value in column.to_pylist()]


def _nested(column: Any) -> list[Any]:
    kind = column.type
    if pa.types.is_struct(kind):
        names = [field.name for field in kind]
        rows = zip(*map(cells, column.flatten())) if names else [()] * len(column)
        if len({*names}) < len(names):
            return [[*map(list, zip(names, row))] for row in rows]
        return [dict(zip(names, row)) for row in rows]
    if is_map := pa.types.is_map(kind):
        fields = [kind.key_field.with_name("key"), kind.item_field.with_name("value")]
        column = column.view(pa.list_(pa.struct(fields)))
    items = cells(column.flatten())
    rest = ([*pair.values()] for pair in items) if is_map else iter(items)
    return [[*islice(rest, count or 0)] for count in pc.list_value_length(column).to_pylist()]


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, str | int | float) else str(value)


def times_as_text(column: Any) -> Any:
    """Spell dates, times and durations as Arrow does, except where Arrow would get them wrong.

    Arrow writes an error message for a far year, and drops the seconds of a zone's offset.

    Raises:
        ValueError: A time of day lies outside the day.
    """
    kind, types = column.type, pa.types
    if not (types.is_timestamp(kind) or types.is_date(kind)):
        texts = column.cast(pa.string())
        if pc.starts_with(texts, "<").true_count:
            raise ValueError(f"a column of {kind} holds a time that is not within a day")
        return texts
    counts = column.view(pa.int32() if kind == pa.date32() else pa.int64())
    unit: Any = "D" if kind == pa.date32() else getattr(kind, "unit", "ms")
    numbers = counts.fill_null(0).to_numpy().astype(np.int64)
    per_day = np.timedelta64(1, "D") // np.timedelta64(1, unit)
    days, times = np.divmod(numbers, per_day)
    is_odd = (days < _FIRST.astype(int)) | (days >= _LAST.astype(int))
    if zone := getattr(kind, "tz", None):
        is_odd |= np.abs(days) >= 2**63 // int(per_day) - 1  # The offset would overflow the count.
        try:
            local = pc.local_timestamp(pc.if_else(is_odd, None, column)).view(pa.int64())
            offsets = pc.subtract(local, counts).fill_null(0).to_numpy()
            is_odd |= offsets % (per_day // (24 * 60)) != 0
        except pa.ArrowInvalid:  # This machine does not know the zone.
            return times_as_text(column.view(pa.timestamp(unit, "UTC")))
    if not is_odd.any():
        return column.cast(pa.string())
    exact = np.datetime_as_string(days[is_odd].view("M8[D]")).tolist()
    if types.is_timestamp(kind):
        clocks = np.datetime_as_string(times[is_odd].view(f"M8[{unit}]"))
        exact = [
            f"{day} {at.partition('T')[2]}{'Z' * bool(zone)}" for day, at in zip(exact, clocks)
        ]
    texts = pc.if_else(is_odd, None, column).cast(pa.string())
    return pc.replace_with_mask(texts, pa.array(is_odd), pa.array(exact, pa.string()))
