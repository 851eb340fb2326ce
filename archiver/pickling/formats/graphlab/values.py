"""Decode single values: the cells of list, dict, datetime and image columns, and their items."""

from __future__ import annotations

import array
import datetime as dt
import math
import struct
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from archiver.checks import require
from archiver.pickling.formats.graphlab.cursor import Cursor
from archiver.pickling.formats.graphlab.indexes import Type
from archiver.pickling.formats.graphlab.objects import Image
from archiver.pickling.parse.python2 import text_or_bytes

MAX_DEPTH = 128
MAX_DIMENSIONS = 32
ZONE_SHIFT, NAIVE_ZONE = 25, 89
"""A time zone is a byte: its offset in quarter hours, moved 25 further from zero.

Codes between -25 and 25 are an older form, which counts half hours.
"""

_TAGGED = 128
_EPOCH = dt.datetime(1970, 1, 1)
_QUARTER_HOUR = dt.timedelta(minutes=15)
_IMAGE_FORMATS = ("jpeg", "png", "raw", "undefined")
_I64, _F64, _U32, _I8 = (struct.Struct(f"<{code}") for code in "qdIb")
_IMAGE = struct.Struct("<BQQQQ")


def read_tagged(cursor: Cursor, depth: int = 0) -> Any:
    tag = cursor.u8()
    if tag < _TAGGED:  # The oldest form.
        cursor.skip(4)
    if (read := READERS.get(tag % _TAGGED)) is None:
        raise ValueError(f"a value has the unknown type {tag}")
    return read(cursor, depth)


def _count(cursor: Cursor, depth: int) -> range:
    if depth >= MAX_DEPTH:
        raise ValueError(f"a value is nested more than {MAX_DEPTH} deep")
    return range(cursor.count(1))


def _list(cursor: Cursor, depth: int) -> list[Any]:
    return [read_tagged(cursor, depth + 1) for _ in _count(cursor, depth)]


def _dict(cursor: Cursor, depth: int) -> dict[Any, Any]:
    return {
        _hashable(read_tagged(cursor, depth + 1)): read_tagged(cursor, depth + 1)
        for _ in _count(cursor, depth)
    }


def _hashable(key: Any) -> Any:
    """Turn a dict key back into a tuple. GraphLab has none, and stored it as a list or a vector."""
    return tuple(map(_hashable, key)) if type(key) in (list, array.array) else key


def vector(data: bytes) -> array.array[float]:
    """Return little-endian doubles as an array."""
    values = array.array("d", data)
    if sys.byteorder == "big":
        values.byteswap()
    return values


@cache
def zone(code: int) -> dt.timezone | None:
    if code == NAIVE_ZONE:
        return None
    if abs(code) < ZONE_SHIFT:
        return dt.timezone(2 * code * _QUARTER_HOUR)
    quarters = code - ZONE_SHIFT if code > 0 else code + ZONE_SHIFT
    require(-96 < quarters < 96 and quarters != NAIVE_ZONE - ZONE_SHIFT, "a zone is out of range")
    return dt.timezone(quarters * _QUARTER_HOUR)


def moment(microseconds: int, tzinfo: dt.timezone | None) -> dt.datetime:
    """Return the datetime that is `microseconds` after 1970-01-01 in UTC."""
    offset = tzinfo.utcoffset(None) if tzinfo else dt.timedelta()
    return (_EPOCH + (dt.timedelta(microseconds=microseconds) + offset)).replace(tzinfo=tzinfo)


def _datetime(cursor: Cursor, depth: int) -> dt.datetime:
    seconds = int.from_bytes(cursor.take(7), "little", signed=True)
    (code,) = cursor.unpack(_I8)
    fraction = cursor.unpack(_U32)[0] if abs(code) >= ZONE_SHIFT else 0
    require(fraction < 10**6, "a time has too many microseconds")
    return moment(seconds * 10**6 + fraction, zone(code))


def _image(cursor: Cursor, depth: int) -> Image:
    version, height, width, channels, code = cursor.unpack(_IMAGE)
    require(version == 0 and code < len(_IMAGE_FORMATS), "an image is of an unknown format")
    return Image(width, height, channels, _IMAGE_FORMATS[code], cursor.text())


def ndarray(shape: Sequence[int], strides: Sequence[int], items: Any) -> Any:
    """Return a copy of the items that a shape and its strides pick."""
    require(len(shape) == len(strides) <= MAX_DIMENSIONS, "an array has bad dimensions")
    if not math.prod(shape) or not (shape or len(items)):
        return np.empty(shape or 0)
    last = sum((count - 1) * step for count, step in zip(shape, strides))
    require(max(last + 1, math.prod(shape)) <= len(items), "an array reaches past its items")
    steps = [8 * step if count > 1 else 0 for count, step in zip(shape, strides)]
    return np.ndarray(shape, items.dtype, items, strides=steps).astype(np.float64, order="K")


def _ndarray(cursor: Cursor, depth: int) -> Any:
    require(cursor.u8() == 0, "an array is of an unknown version")
    shape, strides = ([cursor.u64() for _ in range(cursor.count(8))] for _ in range(2))
    return ndarray(shape, strides, np.frombuffer(cursor.take(8 * cursor.u64()), "<f8"))


READERS: dict[int, Callable[[Cursor, int], Any]] = {
    Type.INT: lambda cursor, depth: cursor.unpack(_I64)[0],
    Type.FLOAT: lambda cursor, depth: cursor.unpack(_F64)[0],
    Type.STR: lambda cursor, depth: text_or_bytes(cursor.text()),
    Type.VECTOR: lambda cursor, depth: vector(cursor.take(8 * cursor.u64())),
    Type.LIST: _list,
    Type.DICT: _dict,
    Type.DATETIME: _datetime,
    Type.UNDEFINED: lambda cursor, depth: None,
    Type.IMAGE: _image,
    Type.NDARRAY: _ndarray,
}
"""For each type, the function that reads a value with no type tag before it."""
