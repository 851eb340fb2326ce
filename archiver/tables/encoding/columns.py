"""Store values that all have the same structure column by column. See `docs/format.md`.

This is for the most common tables: numbers, text, and tuples and dicts of them. Unlike a pickle,
the data can be validated without making an object for each value.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from archiver.checks import require

MAX_DEPTH = 4
MAX_WIDTH = 255
_HEAD = struct.Struct("<cQ")
"""A column's type, then the size of its text or the number of its fields."""
TEXT = b"s"
NUMBERS = {b"i": "<i8", b"f": "<f8", b"?": "?"}
_CODES = {int: (b"i", "q"), float: (b"f", "d"), bool: (b"?", "?")}


def encode(values: Sequence[Any]) -> bytes | None:
    """Return the values as columns, or None if their structure differs or is not supported."""
    pieces: list[bytes] = []
    try:
        _encode(values, pieces, 0)
    except (ValueError, struct.error):
        return None
    return b"".join(pieces)


def _encode(values: Sequence[Any], pieces: list[bytes], depth: int) -> None:
    (kind,) = set(map(type, values))
    if kind in _CODES:
        code, letter = _CODES[kind]
        pieces += _HEAD.pack(code, 0), struct.pack(f"<{len(values)}{letter}", *values)
    elif kind is str:
        text = "\0".join(values).encode()
        require(text.count(0) == len(values) - 1, "the text holds the separator")
        pieces += _HEAD.pack(TEXT, len(text)), text
    else:
        require(kind in (tuple, dict) and depth < MAX_DEPTH, "it is not a record")
        (width,) = set(map(len, values))
        require(0 < width <= MAX_WIDTH, "it is empty or too wide")
        pieces.append(_HEAD.pack(b"t" if kind is tuple else b"d", width))
        if kind is dict:
            names = list(chain.from_iterable(values))
            require(set(map(type, names)) == {str}, "a name is not text")
            require(names == names[:width] * len(values), "the names differ")
            _encode(names[:width], pieces, depth)
        cells = list(chain.from_iterable(values if kind is tuple else map(dict.values, values)))
        for field in range(width):
            # A nested dict may be referenced twice, and only a pickle can preserve that.
            require(type(cells[field]) is not dict, "it holds a dict")
            _encode(cells[field::width], pieces, depth + 1)


def decode(data: bytes, rows: int) -> list[Any]:
    return _decode(data, 0, rows, 0, True)[0]


def check(data: bytes, rows: int) -> None:
    """Raise ValueError unless `decode` would give that many values."""
    require(_decode(data, 0, rows, 0, False)[1] == len(data), "bytes follow the columns")


def _decode(data: bytes, at: int, rows: int, depth: int, build: bool) -> tuple[list[Any], int]:
    require(at + _HEAD.size <= len(data), "a column is cut short")
    code, size = _HEAD.unpack_from(data, at)
    at += _HEAD.size
    if code in NUMBERS:
        numbers = np.frombuffer(data, NUMBERS[code], rows, at)
        return numbers.tolist() if build else [], at + numbers.nbytes
    if code == TEXT:
        require(at + size <= len(data), "a column is cut short")
        require(build or data.count(0, at, at + size) == rows - 1, "a column has the wrong length")
        text = data[at : at + size].decode()
        return text.split("\0") if build else [], at + size
    is_record = code in (b"t", b"d") and depth < MAX_DEPTH and 0 < size <= MAX_WIDTH
    require(is_record, "a column is of no known type")
    if code == b"d":
        require(data[at : at + 1] == TEXT, "a dict's names are not text")
        names, at = _decode(data, at, size, depth, True)
        require(len(names) == len(set(names)) == size, "a dict has the wrong names")
    fields = []
    for _ in range(size):
        field, at = _decode(data, at, rows, depth + 1, build)
        fields.append(field)
    records = zip(*fields)
    return list(records if code == b"t" else map(dict, map(zip, repeat(names), records))), at


def parts(data: bytes, rows: int) -> Iterator[tuple[bytes, bytes]]:
    """Split the output of `encode`, and yield the type code and the data of each column.

    For a tuple or a dict, yield its whole header in place of the type code, and empty data.
    """
    at = 0
    while at < len(data):
        code, size = _HEAD.unpack_from(data, at)
        start = at + _HEAD.size
        if code in NUMBERS or code == TEXT:
            at = start + (size if code == TEXT else rows * np.dtype(NUMBERS[code]).itemsize)
            yield code, data[start:at]
        else:
            end = start + (_HEAD.size + _HEAD.unpack_from(data, start)[1] if code == b"d" else 0)
            yield data[at:end], b""
            at = end


def assemble(types: Iterable[bytes], columns: Iterator[bytes]) -> bytes:
    """Undo `parts`."""
    pieces = []
    for code in types:
        if code in NUMBERS or code == TEXT:
            data = next(columns)
            pieces += [_HEAD.pack(code, len(data) if code == TEXT else 0), data]
        else:
            pieces.append(code)
    return b"".join(pieces)
