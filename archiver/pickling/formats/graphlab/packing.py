"""Unpack bit-packed runs of integers and floats.

A run is cut into groups of 128 numbers, each with its own bit width and mode. Python loops only
over the groups' headers. NumPy then unpacks all groups of one width together.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from archiver.checks import require
from archiver.pickling.formats.graphlab.cursor import VARINT_BYTES, Cursor

_GROUP = 128
_LEAST_GROUP_BYTES = 2
_WIDEST_GROUP_BYTES = _GROUP * 8
_OFFSETS, _STEPS, _SIGNED_STEPS = range(3)
_ONE, _SIXTY_THREE = np.uint64(1), np.uint64(63)

_BITS = {
    code << 2 | mode: (1 << code) >> 1
    for code in range(8)
    for mode in range(_SIGNED_STEPS + 1 if code else 4)
}
"""The bit width of a field, for each valid header byte."""


def _field_bytes(header: int, values: int) -> int:
    return ((values - (header & 3 != _OFFSETS)) * _BITS[header] + 7) // 8


_FULL_BYTES = {header: _field_bytes(header, _GROUP) for header in _BITS}


def ints(cursor: Cursor, count: int) -> Any:
    """Return `count` unsigned 64-bit integers."""
    groups = -(-count // _GROUP)
    require(groups * _LEAST_GROUP_BYTES <= cursor.left, f"{count} numbers cannot fit in a block")
    if not count:
        return np.empty(0, np.uint64)
    in_last = count - (groups - 1) * _GROUP
    start, bounds = cursor.at, _walk(cursor, groups, in_last)
    # Pad both ends, so that a window of any width fits around every group.
    data = np.zeros(_WIDEST_GROUP_BYTES + cursor.at - start + 8, np.uint8)
    data[_WIDEST_GROUP_BYTES:-8] = np.frombuffer(cursor.data, np.uint8, cursor.at - start, start)
    places = np.array(bounds) + (_WIDEST_GROUP_BYTES - start)
    headers = data[places[:-1]]
    values = _fields(data, places[1:], headers >> 2)
    values[-1, :in_last] = values[-1, _GROUP - in_last :]
    modes = headers & 3
    if len(signed := np.flatnonzero(modes == _SIGNED_STEPS)):
        folded = values[signed]
        values[signed] = (folded >> _ONE) ^ -(folded & _ONE)
    if len(stepping := np.flatnonzero(modes)):
        steps = values[stepping]
        steps[:, 0] = 0
        values[stepping] = steps.cumsum(axis=1, out=steps)
    values += _varints(data, places[:-1] + 1)[:, None]
    return values.reshape(-1)[:count]


def _walk(cursor: Cursor, groups: int, in_last: int) -> list[int]:
    """Skip over the groups. Return where each starts, and where the last ends."""
    data, at = cursor.data, cursor.at
    bounds = [at]
    try:
        for _ in range(groups - 1):
            at += 1 + VARINT_BYTES[data[at + 1]] + _FULL_BYTES[data[at]]
            bounds.append(at)
        bounds.append(at + 1 + VARINT_BYTES[data[at + 1]] + _field_bytes(data[at], in_last))
    except LookupError:
        raise ValueError("packed numbers are cut short, or have an unknown header") from None
    cursor.skip(bounds[-1] - cursor.at)
    return bounds


def _windows(data: Any, size: int) -> Any:
    return np.ndarray((len(data) - size + 1, size), np.uint8, data, strides=(1, 1))


def _fields(data: Any, ends: Any, codes: Any) -> Any:
    """Return, for each group, the 128 fields that end at the group's end.

    A group's unused bits come first, so its fields always line up with its end. If it has fewer
    than 128 fields, the leading entries are meaningless.
    """
    fields = np.zeros((len(ends), _GROUP), np.uint64)
    for code in set(codes.tolist()) - {0}:
        bits, chosen = 1 << (code - 1), np.flatnonzero(codes == code)
        size = _GROUP * bits // 8
        packed = _windows(data, size)[ends[chosen] - size]
        if bits < 8:
            fields[chosen] = _narrow_fields(bits).take(packed, axis=0).reshape(-1, _GROUP)
        else:
            fields[chosen] = packed.view(f"<u{bits // 8}")
    return fields


@cache
def _narrow_fields(bits: int) -> Any:
    """Return a lookup table from each byte value to the fields that are packed in it."""
    return ((np.arange(256)[:, None] >> np.arange(0, 8, bits)) % (1 << bits)).astype(np.uint8)


_VARINT_BYTES = np.array(VARINT_BYTES, np.uint64)
_VARINT_SHIFTS = np.array([0 if size == 9 else size for size in VARINT_BYTES], np.uint64)
_VARINT_MASKS = np.array([256 ** min(size, 8) - 1 for size in VARINT_BYTES], np.uint64)


def _varints(data: Any, places: Any) -> Any:
    first = data[places]
    words = _windows(data, 8)[places + (_VARINT_BYTES[first] == 9)].view("<u8")[:, 0]
    return (words & _VARINT_MASKS[first]) >> _VARINT_SHIFTS[first]


def sizes(cursor: Cursor, count: int, most: int) -> Any:
    """Read lengths or positions as signed integers. Raise ValueError if any is over `most`."""
    values = ints(cursor, count)
    require(not count or int(values.max()) <= most, "a length or a position is out of range")
    return values.view(np.int64)


def most_numbers(cursor: Cursor) -> int:
    """Return how many numbers the bytes that are left could hold."""
    return cursor.left // _LEAST_GROUP_BYTES * _GROUP


def floats(cursor: Cursor, count: int, *, has_mode: bool) -> Any:
    mode = cursor.u8() if has_mode else 0
    require(mode <= 1, f"floats have the unknown mode {mode}")
    values = ints(cursor, count)
    if mode:
        return values.view(np.int64).astype(np.float64)
    return ((values >> _ONE) | (values << _SIXTY_THREE)).view(np.float64)
