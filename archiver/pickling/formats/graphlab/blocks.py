"""Decode one block of a column: to an Arrow array if that loses nothing, or else to a list."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from archiver.checks import require
from archiver.pickling.formats.graphlab import packing, values
from archiver.pickling.formats.graphlab.cursor import Cursor
from archiver.pickling.formats.graphlab.indexes import Type
from archiver.pickling.parse.python2 import text_or_bytes

COMPRESSED, TYPED, MIXED, FLOAT_MODES = 1, 2, 4, 8
"""A block's flags."""

Cells = Any
"""An Arrow array, or a list."""

_MOST_EXPANDED_BYTES = 128 << 20
_SAFE_SECONDS = (-62_135_510_400, 253_402_214_400)
"""The range of Unix times that are within the years 1 to 9999 in every time zone."""
_DATETIME = np.dtype([("word", "<i8"), ("fraction", "<u4")])


def decode(data: bytes, count: int, flags: int, column_type: Type) -> Cells:
    require(flags & TYPED and flags < 2 * FLOAT_MODES, f"a block has the unknown flags {flags}")
    cursor = Cursor(data)
    types = cursor.u8()
    if flags & MIXED:
        require(cursor.count(1) == count, "a block has another number of values")
        cells = [values.read_tagged(cursor) for _ in range(count)]
    else:
        require(types in (1, 2), f"a block has {types} types")
        cells = _of_one_type(cursor, count, flags, column_type, has_missing=types == 2)
    cursor.finish()
    return cells


def _of_one_type(
    cursor: Cursor, count: int, flags: int, column_type: Type, *, has_missing: bool
) -> Cells:
    kind = Type(cursor.u8())
    if kind is Type.UNDEFINED:
        return pa.nulls(count)
    require(column_type in (kind, Type.UNDEFINED), "a block is not of its column's type")
    if not has_missing:
        return _body(cursor, kind, count, flags)
    bitmap = np.frombuffer(cursor.take(8 * -(-count // 64)), np.uint8)
    missing = np.unpackbits(bitmap, count=count, bitorder="little").view(bool)
    present = _body(cursor, kind, count - int(np.count_nonzero(missing)), flags)
    if isinstance(present, list):
        rest = iter(present)
        return [None if is_missing else next(rest) for is_missing in missing.tolist()]
    return present.take(pa.array(np.cumsum(~missing, dtype=np.int32) - 1, mask=missing))


def _body(cursor: Cursor, kind: Type, count: int, flags: int) -> Cells:
    has_mode = bool(flags & FLOAT_MODES)
    if kind is Type.INT:
        return pa.array(packing.ints(cursor, count).view(np.int64))
    if kind is Type.FLOAT:
        return pa.array(packing.floats(cursor, count, has_mode=has_mode))
    if kind is Type.STR:
        return _strings(cursor, count)
    if kind is Type.VECTOR:
        require(not has_mode or cursor.u8() == 0, "vectors are of an unknown version")
        offsets = _offsets(cursor, count, packing.most_numbers(cursor))
        items = packing.floats(cursor, int(offsets[-1]), has_mode=has_mode)
        return pa.LargeListArray.from_arrays(offsets, items)
    if kind is Type.NDARRAY:
        return _ndarrays(cursor, count)
    if kind is Type.DATETIME and (times := _times_of_one_zone(cursor, count)) is not None:
        return times
    read = values.READERS[kind]
    return [read(cursor, 0) for _ in range(count)]


def _offsets(cursor: Cursor, count: int, most: int) -> Any:
    """Read lengths, and return where each value starts and the last one ends."""
    lengths = packing.sizes(cursor, count, most)
    return np.concatenate([np.zeros(1, np.int64), lengths.cumsum()])


def _strings(cursor: Cursor, count: int) -> Cells:
    form = cursor.u8()
    require(form <= 1, f"strings are in the unknown form {form}")
    if not form:
        offsets = _offsets(cursor, count, cursor.left)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(cursor.take(int(offsets[-1])))]
        return _as_text(pa.Array.from_buffers(pa.large_binary(), count, buffers))
    words = [cursor.take(cursor.varint()) for _ in range(cursor.varint())]
    positions = packing.sizes(cursor, count, len(words) - 1)
    if np.array([*map(len, words)], np.int64)[positions].sum() > _MOST_EXPANDED_BYTES:
        shared = [*map(text_or_bytes, words)]  # Arrow would hold a copy for each row.
        return [shared[position] for position in positions.tolist()]
    return _as_text(pa.array(words, pa.large_binary())).take(positions)


def _as_text(strings: pa.Array) -> pa.Array:
    try:
        return strings.cast(pa.large_string())
    except pa.ArrowInvalid:
        return strings


def _ndarrays(cursor: Cursor, count: int) -> list[Any]:
    require(cursor.u8() == 0, "arrays are of an unknown version")
    axes = _offsets(cursor, count, values.MAX_DIMENSIONS).tolist()
    starts = _offsets(cursor, count, packing.most_numbers(cursor)).tolist()
    shapes, strides = (packing.ints(cursor, axes[-1]).tolist() for _ in range(2))
    items = packing.floats(cursor, starts[-1], has_mode=True)
    return [
        values.ndarray(shapes[first:last], strides[first:last], items[start:stop])
        for (first, last), (start, stop) in zip(pairwise(axes), pairwise(starts))
    ]


def _times_of_one_zone(cursor: Cursor, count: int) -> pa.Array | None:
    """Fast path for datetimes that all have the same time zone. Return None for any others."""
    if not count or cursor.left != count * _DATETIME.itemsize:
        return None
    times = np.frombuffer(cursor.data, _DATETIME, count, cursor.at)
    seconds, zones, fractions = times["word"] << 8 >> 8, times["word"] >> 56, times["fraction"]
    code, (earliest, latest) = int(zones[0]), _SAFE_SECONDS
    odd = (zones != code) | (seconds < earliest) | (seconds > latest) | (fractions >= 10**6)
    if abs(code) < values.ZONE_SHIFT or odd.any():
        return None
    cursor.skip(cursor.left)
    zone = values.zone(code)
    name = zone and (str(zone).removeprefix("UTC") or "+00:00")
    return pa.array(seconds * 10**6 + fractions, pa.timestamp("us", name))
