"""Pickle values in batches, but so that no two loaded values share a mutable object."""

from __future__ import annotations

import datetime
import decimal
import enum
import fractions
import gc
import io
import pickle
import types
import uuid
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress, islice
from typing import Any

import numpy as np

from archiver.errors import UnpicklableError, printable, shown
from archiver.tables.encoding import shipping

PROTOCOL = 5
BATCH_BYTES = 256 << 10
BATCH_ROWS = 4096

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_IMMUTABLE = ATOMS | {tuple, frozenset}
_NEVER_CHANGED = (
    *(type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, enum.Enum),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, uuid.UUID),
    *(complex, decimal.Decimal, fractions.Fraction, np.number, np.bool_, np.dtype),
    *ATOMS,
)
_SAMPLE_STEP = 32
_MAX_BYTES_WITHOUT_MEMO = 16 << 20
_MOST_ITEMS_WALKED = 4 << 20


class _GiveUp(Exception):
    pass


class _ByteCounter:
    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


class _LimitedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        # With no memo, a shared object is written again each time, so the size can explode.
        if self.tell() > _MAX_BYTES_WITHOUT_MEMO:
            raise _GiveUp
        return super().write(data)


class _BuiltinsOnly(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        raise _GiveUp


class _PlainnessPickler(shipping.ValuePickler):
    is_plain = True

    def reducer_override(self, obj: Any) -> Any:
        self.is_plain = False
        return super().reducer_override(obj)


def dumps(key: Any, value: Any) -> bytes:
    """Pickle one row's value."""
    try:
        if type(value) in ATOMS:
            return pickle.dumps(value, PROTOCOL)
        return shipping.dumps(value, PROTOCOL, shipping.ValuePickler)
    except MemoryError:
        raise
    except Exception as error:
        raise UnpicklableError(
            f"the value for the key {shown(key)} cannot be pickled: "
            f"{printable(error, 400).rstrip('.')}. Store only values that cloudpickle can pickle."
        ) from error


def dumps_together(values: list[Any]) -> tuple[bytes, bool]:
    """Return the pickle of a list, and whether it is "plain": it names no class or function."""
    file = io.BytesIO()
    pickler = _PlainnessPickler(file, PROTOCOL)
    pickler.dump(values)
    return file.getvalue(), pickler.is_plain


def dumps_plain(values: list[Any]) -> bytes | None:
    """Return the pickle of a list, if it is plain."""
    if (data := _dumps_immutable(values)) is not None:
        return data
    file = io.BytesIO()
    try:
        _BuiltinsOnly(file, PROTOCOL).dump(values)
    except _GiveUp:
        return None
    return file.getvalue()


def dumps_apart(keys: list[Any], values: list[Any]) -> tuple[bytes, bool]:
    """Like `dumps_together`, but a change to one loaded value never shows in another."""
    if (data := _dumps_immutable(values)) is not None:
        return data, True
    if len(values) == 1 or not _may_share(values):
        with suppress(Exception):  # On failure, retry row by row, so that the error names the key.
            return dumps_together(values)
    return dumps_together([shipping.loads(dumps(*row)) for row in zip(keys, values)])


def _dumps_immutable(values: list[Any]) -> bytes | None:
    """Pickle immutable built-in values, or return None for any others.

    They need no memo, which is more than half of the work of pickling them.
    """
    kinds = set(map(type, values))
    if not kinds <= _IMMUTABLE:
        return None
    file = _LimitedBuffer()
    pickler = _BuiltinsOnly(file, PROTOCOL)
    pickler.fast = True
    try:
        pickler.dump(values)
        if not kinds <= ATOMS:
            hash(tuple(values))  # Among the built-ins, only immutable values are hashable.
    except (_GiveUp, TypeError, ValueError, RecursionError):
        return None
    return file.getvalue()


def _may_share(values: list[Any]) -> bool:
    """Whether some mutable object may be reachable twice from the values."""
    seen: set[int] = set()
    level, walked = values, 0
    while level:
        kinds = list(map(type, level))
        entered = {kind for kind in set(kinds) if not issubclass(kind, _NEVER_CHANGED)}
        if not entered:
            break
        mutable = list(compress(level, map((entered - _IMMUTABLE).__contains__, kinds)))
        expected = len(seen) + len(mutable)
        seen.update(map(id, mutable))
        walked += sum(map(len, compress(level, map({tuple, frozenset}.__contains__, kinds))))
        if len(seen) < expected or walked > _MOST_ITEMS_WALKED:
            return True
        level = gc.get_referents(*compress(level, map(entered.__contains__, kinds)))
    return False


def estimate_bytes(items: list[Any]) -> int:
    """Return about how large the pickle of some items is, from a sample."""
    sample, counter = items[::-_SAMPLE_STEP], _ByteCounter()
    with suppress(Exception):  # The error is reported later, when the items are really pickled.
        shipping.ValuePickler(counter, PROTOCOL).dump(sample)
    return 1 + counter.size * len(items) // max(len(sample), 1)


class Batcher:
    """Groups rows into batches of about `BATCH_BYTES`, adapting to the size of the rows seen."""

    def __init__(self) -> None:
        self._rows = 1

    def batches(self, items: Iterator[Any]) -> Iterator[list[Any]]:
        while batch := list(islice(items, self._rows)):
            fitting = BATCH_BYTES * len(batch) // estimate_bytes(batch)
            self._rows = max(1, min(fitting, 8 * self._rows, BATCH_ROWS))
            yield batch
