"""Encode keys as `docs/table-storage.md` specifies. This is a stored format, and must never change.

Invariants: equal keys have equal bytes. The bytes sort in the same order as the keys, wherever
Python can compare the keys. The decoder accepts only what the encoder writes, and raises
`ValueError` for anything else.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from datetime import date, datetime, timedelta, timezone
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from archiver.errors import ArgumentTypeError, shown

MAX_DEPTH = 64
MAX_FRACTION_BITS = 17_000
"""The limit on the numerator and the denominator of a non-integer. The work is quadratic in it."""

_END, _NONE, _NUMBER, _STR, _BYTES = 0x00, 0x10, 0x20, 0x30, 0x40
_DATE, _NAIVE, _AWARE, _UUID, _TUPLE = 0x50, 0x51, 0x52, 0x60, 0x70
_BELOW, _EXACT, _ABOVE = 1, 2, 3
_LONG_INT = 0xFE
_SIGN, _ALL_BITS = 1 << 63, (1 << 64) - 1
_EXACT_INTS = 1 << 53
_INVERT = bytes(range(255, -1, -1))
_MICROSECOND = timedelta(microseconds=1)
_ALREADY_CANONICAL = frozenset({str, int, bytes, type(None), date})

_DOUBLE, _WORD = struct.Struct(">d"), struct.Struct(">Q")
_NUMBER_HEAD = struct.Struct(">BQB")
_NUMBER_HEADS = np.dtype([("tag", "u1"), ("bits", ">u8"), ("side", "u1")])


class _NotAKey(Exception):
    pass


def canonical(key: Any) -> Any:
    """Return the form in which a table gives a key back: `1` for `1.0`, and so on."""
    try:
        return _canonical(key, 0)
    except _NotAKey as reason:
        raise ArgumentTypeError(
            f"{shown(key)} cannot be a key: {reason}. A key is None, a number, a str, bytes, a "
            "date, a datetime, a UUID, or a tuple of these."
        ) from None


def canonical_all(keys: list[Any]) -> list[Any]:
    return keys if _ALREADY_CANONICAL.issuperset(map(type, keys)) else list(map(canonical, keys))


def _canonical(key: Any, depth: int) -> Any:
    if type(key) in _ALREADY_CANONICAL:
        return key
    if isinstance(key, tuple):
        if depth >= MAX_DEPTH:
            raise _NotAKey(f"it is nested more than {MAX_DEPTH} deep")
        if type(key) is tuple and _ALREADY_CANONICAL.issuperset(map(type, key)):
            return key
        return tuple([_canonical(item, depth + 1) for item in key])
    if isinstance(key, float) and math.isfinite(key):
        return int(key) if key.is_integer() else float(key)
    if isinstance(key, int | np.integer | np.bool_) and not isinstance(key, np.timedelta64):
        return int(key)
    if isinstance(key, float | Decimal | Fraction | np.floating):
        try:
            return _simplest(*key.as_integer_ratio())
        except OverflowError:
            return float(key)
        except ValueError:
            raise _NotAKey("NaN is not equal to itself") from None
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, bytes):
        return bytes(memoryview(key))
    if isinstance(key, UUID):
        return UUID(int=key.int)
    if isinstance(key, date | np.datetime64):
        return _canonical_time(key)
    raise _NotAKey(f"the type {type(key).__name__} is not supported")


def _simplest(numerator: int, denominator: int) -> Any:
    """Return the first of int, float, Decimal and Fraction that holds a ratio in lowest terms."""
    if denominator == 1:
        return numerator
    bits = denominator.bit_length()
    if max(numerator.bit_length(), bits) > MAX_FRACTION_BITS:
        raise _NotAKey(f"it is a fraction of more than {MAX_FRACTION_BITS} bits")
    nearest = _nearest(numerator, denominator)
    if math.isfinite(nearest) and nearest.as_integer_ratio() == (numerator, denominator):
        return nearest
    if pow(10, bits, denominator):
        return Fraction(numerator, denominator)
    exact = Context(prec=numerator.bit_length() + bits, Emin=-999_999, Emax=999_999)
    return exact.divide(Decimal(numerator), Decimal(denominator))


def _canonical_time(key: Any) -> date:
    if key != key:
        raise _NotAKey("NaT is not equal to itself")
    if isinstance(key, np.datetime64):
        whole_days = np.datetime_data(key.dtype)[0] in ("Y", "M", "W", "D")
        coarse = key.astype("M8[D]" if whole_days else "M8[us]")
        if coarse != key or not isinstance(coarse.item(), date):
            raise _NotAKey("a datetime cannot hold it exactly")
        return coarse.item()
    if not isinstance(key, datetime):
        return date(key.year, key.month, key.day)
    if getattr(key, "nanosecond", 0):
        raise _NotAKey("a datetime cannot hold its nanoseconds")
    try:
        naive = datetime.combine(key.date(), key.time().replace(fold=0))
        offset = key.utcoffset()
        return naive if offset is None else (naive - offset).replace(tzinfo=timezone.utc)
    except (OverflowError, ValueError, NotImplementedError):
        raise _NotAKey("it lies outside the years 1 to 9999") from None


# Encoding


def encode(key: Any) -> bytes:
    """Return the encoding of a key. Raise a `TypeError` that names anything that is not a key."""
    kind = type(key)
    if kind is str:
        return b"0%b\0" % key.encode("utf-8", "surrogatepass").replace(b"\0", b"\0\xff")
    return _number(key) if kind is int else _encode(canonical(key))


def _encode(key: Any) -> bytes:
    kind = type(key)
    if kind is str or kind is int:
        return encode(key)
    if kind is tuple:
        return b"%c%b\0" % (_TUPLE, b"".join(map(_encode, key)))
    if kind is bytes:
        return b"%c%b\0" % (_BYTES, key.replace(b"\0", b"\0\xff"))
    if key is None:
        return b"%c" % _NONE
    if kind is date:
        return b"%c%b" % (_DATE, key.toordinal().to_bytes(4, "big"))
    if kind is datetime:
        count = (key.replace(tzinfo=None) - datetime.min) // _MICROSECOND
        return b"%c%b" % (_AWARE if key.tzinfo else _NAIVE, _WORD.pack(count))
    return b"%c%b" % (_UUID, key.bytes) if kind is UUID else _number(key)


def _nearest(numerator: int, denominator: int) -> float:
    try:
        return numerator / denominator or 0.0  # Never -0.0.
    except OverflowError:
        return math.inf if numerator > 0 else -math.inf


def _number(number: Any) -> bytes:
    if type(number) is float or (type(number) is int and -_EXACT_INTS <= number <= _EXACT_INTS):
        nearest, side = number, _EXACT
    else:
        numerator, denominator = number.as_integer_ratio()
        nearest = _nearest(numerator, denominator)
        exact = numerator if denominator == 1 else Fraction(numerator, denominator)
        side = _EXACT if exact == nearest else _BELOW if exact < nearest else _ABOVE
    (bits,) = _WORD.unpack(_DOUBLE.pack(nearest))
    head = _NUMBER_HEAD.pack(_NUMBER, bits ^ (_ALL_BITS if bits & _SIGN else _SIGN), side)
    if side == _EXACT:
        return head
    # A continued fraction grows with its even terms and shrinks with its odd terms. Negating the
    # odd terms makes the bytes sort as the numbers do.
    terms: list[bytes] = []
    while denominator:
        term, rest = divmod(numerator, denominator)
        terms.append(_integer(-term if len(terms) % 2 else term))
        numerator, denominator = denominator, rest
    return b"".join([head, *terms, b"\0" if len(terms) % 2 else b"\xff"])


def _integer(number: int) -> bytes:
    size = (number.bit_length() + 7) // 8
    head = b"%c" % (0x80 + size) if 0x80 + size < _LONG_INT else b"\xfe" + _WORD.pack(size)
    data = head + abs(number).to_bytes(size, "big")
    return data.translate(_INVERT) if number < 0 else data


def encode_bulk(keys: Sequence[Any]) -> bytes | None:
    """Return the concatenated encodings of canonical keys, or None if there is no fast path.

    There is one if all keys are text with no NUL or surrogate, or all are ints within ±2**53.
    """
    try:
        if type(keys[0]) is str:
            text = "\x000".join(keys)
            return b"0%b\0" % text.encode() if text.count("\0") == len(keys) - 1 else None
        if set(map(type, keys)) != {int}:
            return None
        numbers = np.array(keys, np.int64)
    except (TypeError, UnicodeEncodeError, OverflowError):
        return None
    if numbers.min() < -_EXACT_INTS or numbers.max() > _EXACT_INTS:
        return None
    return _small_ints(numbers)


def _small_ints(numbers: Any) -> bytes:
    heads = np.empty(len(numbers), _NUMBER_HEADS)
    flips = np.where(numbers < 0, np.uint64(_ALL_BITS), np.uint64(_SIGN))
    heads["tag"], heads["side"] = _NUMBER, _EXACT
    heads["bits"] = numbers.astype(np.float64).view(np.uint64) ^ flips
    return heads.tobytes()


def encode_each(keys: Sequence[Any]) -> list[bytes]:
    """Return the encoding of each key. The keys must be canonical."""
    bulk = encode_bulk(keys) if keys else None
    return list(map(_encode, keys)) if bulk is None else split_bulk(bulk)


def split_bulk(bulk: bytes) -> list[bytes]:
    """Split the output of `encode_bulk` into the encoding of each key."""
    if bulk[0] == _NUMBER:
        return np.frombuffer(bulk, f"V{_NUMBER_HEAD.size}").tolist()
    return bulk.replace(b"\0", b"\0\xff")[:-1].split(b"\xff")


def partition_of(encoded: bytes, partitions: int) -> int:
    return xxh3_64_intdigest(encoded) % partitions


def partitions_of(encoded: Sequence[bytes], partitions: int) -> Any:
    """Return an array with the partition of each key."""
    hashes = np.frombuffer(b"".join(map(xxh3_64_digest, encoded)), ">u8")
    return (hashes % np.uint64(partitions)).astype(np.uint16)


# Decoding


def decode(data: bytes) -> Any:
    """Decode bytes that hold exactly one key."""
    keys = _decode_one_by_one(data)
    if len(keys) != 1:
        raise ValueError(f"the bytes hold {len(keys)} keys, not one")
    return keys[0]


def decode_all(data: bytes) -> list[Any]:
    """Decode concatenated keys."""
    return _decode_bulk(data) or _decode_one_by_one(data)


def split(data: bytes) -> tuple[list[bytes], list[Any] | None]:
    """Validate concatenated keys, and return the encoding of each.

    Also return the decoded keys, or None if they are quick to decode again in bulk.
    """
    if data[:1] == b"0" and data[-1:] == b"\0" and data.isascii():
        if len(encoded := split_bulk(data)) == data.count(b"\x000") + 1:
            return encoded, None
    elif _decode_bulk(data):
        return split_bulk(data), None
    keys = _decode_one_by_one(data)
    return list(map(_encode, keys)), keys


def _decode_bulk(data: bytes) -> list[Any] | None:
    """Undo `encode_bulk`. Return None for bytes that it does not make."""
    if data[:1] == b"0" and data[-1:] == b"\0":
        try:
            keys = data[1:-1].decode().split("\x000")
        except UnicodeDecodeError:
            return None
        return keys if data.count(0) == len(keys) else None
    if not data or data[0] != _NUMBER or len(data) % _NUMBER_HEAD.size:
        return None
    bits = np.frombuffer(data, _NUMBER_HEADS)["bits"].astype(np.uint64)
    flips = np.where(bits < np.uint64(_SIGN), np.uint64(_ALL_BITS), np.uint64(_SIGN))
    floats = (bits ^ flips).view(np.float64)
    with np.errstate(invalid="ignore"):
        if not (np.abs(floats) <= _EXACT_INTS).all():
            return None
    numbers = floats.astype(np.int64)
    return numbers.tolist() if _small_ints(numbers) == data else None


def _decode_one_by_one(data: bytes) -> list[Any]:
    keys, at = [], 0
    try:
        while at < len(data):
            key, at = _decode(data, at, 0)
            keys.append(key)
    except (IndexError, struct.error):
        raise ValueError("a key is cut short") from None
    except (OverflowError, ValueError, _NotAKey) as error:
        raise ValueError(f"a key is not valid: {error}") from None
    return keys


def _take(data: bytes, at: int, size: int) -> bytes:
    if at + size > len(data):
        raise IndexError
    return data[at : at + size]


def _decode(data: bytes, at: int, depth: int) -> tuple[Any, int]:
    tag = data[at]
    if tag == _NUMBER:
        return _decode_number(data, at)
    at += 1
    if tag in (_STR, _BYTES):
        end = data.find(0, at)
        while end >= 0 and data[end + 1 : end + 2] == b"\xff":
            end = data.find(0, end + 2)
        if end < 0:
            raise IndexError
        raw = data[at:end].replace(b"\0\xff", b"\0")
        return raw.decode("utf-8", "surrogatepass") if tag == _STR else raw, end + 1
    if tag == _TUPLE:
        if depth >= MAX_DEPTH:
            raise _NotAKey("it is nested too deeply")
        items = []
        while data[at] != _END:
            item, at = _decode(data, at, depth + 1)
            items.append(item)
        return tuple(items), at + 1
    if tag == _NONE:
        return None, at
    if tag == _DATE:
        return date.fromordinal(int.from_bytes(_take(data, at, 4), "big")), at + 4
    if tag in (_NAIVE, _AWARE):
        moment = datetime.min + _WORD.unpack_from(data, at)[0] * _MICROSECOND
        return moment.replace(tzinfo=timezone.utc) if tag == _AWARE else moment, at + 8
    if tag == _UUID:
        return UUID(bytes=_take(data, at, 16)), at + 16
    raise _NotAKey(f"no key begins with the byte {tag:#04x}")


def _decode_number(data: bytes, start: int) -> tuple[Any, int]:
    _, bits, side = _NUMBER_HEAD.unpack_from(data, start)
    at = start + _NUMBER_HEAD.size
    if side == _EXACT:
        bits ^= _SIGN if bits & _SIGN else _ALL_BITS
        (nearest,) = _DOUBLE.unpack(_WORD.pack(bits))
        if nearest != nearest or bits == _SIGN:
            raise _NotAKey("it is NaN or -0.0")
        return int(nearest) if nearest.is_integer() else nearest, at
    numerator, at = _decode_integer(data, at)
    denominator, before, sign = 1, (1, 0), -1
    while data[at] not in (0x00, 0xFF):
        term, at = _decode_integer(data, at)
        term, sign = term * sign, -sign
        if term < 1 or max(term.bit_length(), numerator.bit_length()) > MAX_FRACTION_BITS:
            raise _NotAKey("a fraction has a bad term")
        following = term * numerator + before[0], term * denominator + before[1]
        before, (numerator, denominator) = (numerator, denominator), following
        if denominator.bit_length() > MAX_FRACTION_BITS:
            raise _NotAKey("a fraction is too long")
    number = _simplest(numerator, denominator)
    if _number(number) != data[start : at + 1]:
        raise _NotAKey("a number is not in its one form")
    return number, at + 1


def _decode_integer(data: bytes, at: int) -> tuple[int, int]:
    flip = _INVERT if data[at] < 0x80 else None
    head = _take(data, at, 1).translate(flip)[0]
    size, at = head - 0x80, at + 1
    if head == _LONG_INT:
        (size,), at = _WORD.unpack(_take(data, at, 8).translate(flip)), at + 8
    number = int.from_bytes(_take(data, at, size).translate(flip), "big")
    return -number if flip else number, at + size
