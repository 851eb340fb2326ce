"""Put many small arrays end to end in one store, so that each needs no chunk and digest of its own.

A pack is an ordinary "numpy" store, so any reader can take its arrays as views. This one copies
them out, so that each owns its memory as it did before.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from archiver.codecs.arrays import strided
from archiver.codecs.arrays.strided import Interval
from archiver.codecs.core.saver import Saver
from archiver.container.format.records import View
from archiver.container.write.plans import Piece, StorePlan

SMALL_BYTES = 16 << 10
FEWEST_ARRAYS = 32
"""With fewer small arrays of one dtype, a pack saves too little."""
_PACK_BYTES = 64 << 10
"""Selecting one array reads its whole pack, and damage to a pack loses all of its arrays."""
MOST_BYTES = _PACK_BYTES + SMALL_BYTES


def plan(
    members: list[tuple[Any, View]], used: list[Interval] | None, width: int, saver: Saver
) -> None:
    """Plan the stores for C-contiguous arrays of one dtype, which share memory with no other.

    `used` is as `dtypes.used_bytes` returns it. The other bytes of each item are saved as zeros.
    """
    rest = iter(members)
    while True:
        arrays, records, size = [], [], 0
        for array, record in rest:
            record["offset"], record["strides"] = size, array.strides
            arrays.append(array)
            records.append(record)
            if (size := size + array.nbytes) >= _PACK_BYTES:
                break
        if not arrays:
            return
        piece = Piece(size, partial(_joined, arrays, used), width)
        store = saver.add_store(StorePlan("numpy", {"pack": True}, size, (piece,), True))
        for record in records:
            record["store"] = store


def _joined(arrays: list[Any], used: list[Interval] | None) -> bytes:
    data = b"".join(map(np.ndarray.tobytes, arrays))
    if used is None:
        return data
    mask = np.zeros(arrays[0].itemsize, np.uint8)
    for start, stop in used:
        mask[start:stop] = 0xFF
    return (np.frombuffer(data, np.uint8).reshape(-1, len(mask)) & mask).tobytes()


def bytes_of(array: Any) -> Any:
    return array.reshape(-1).view(np.uint8)


class Pack:
    """The bytes of a pack that is being loaded. They are freed once all have been copied out."""

    def __init__(self, size: int) -> None:
        self.memory = bytearray(size)  # NumPy takes a view of this faster than of an array.
        self._room = size
        self._copies: dict[int, Any] = {}

    def array(self, view: View, dtype: Any) -> Any:
        """Return a view's array. It is a copy, unless the view is not one that `plan` makes.

        The copies never take more than the pack's size, however often a stream asks for them.
        """
        if (key := id(view)) in self._copies and self._copies[key].dtype == dtype:
            return self._copies[key]
        offset = view["offset"]
        if type(offset) is not int or not 0 <= offset < len(self.memory):
            return self._checked(view, dtype)
        try:  # NumPy checks that the array ends inside the buffer.
            array = np.ndarray(view["shape"], dtype, self.memory, offset)
        except (TypeError, ValueError):
            return self._checked(view, dtype)
        if not 0 < (size := array.nbytes) <= self._room:
            return self._checked(view, dtype)
        if dtype.names is None:
            copy = array.copy()
        else:  # `copy` would leave the padding between fields uninitialized.
            bytes_of(copy := np.empty(array.shape, dtype))[:] = bytes_of(array)
        if [*array.strides] != view["strides"]:  # An axis of one item can have any stride.
            saved = self._checked(view, dtype)
            if not saved.flags.c_contiguous:
                return saved
            copy = np.ndarray(saved.shape, dtype, bytes_of(copy), 0, saved.strides)
        self._room -= size
        if not self._room:
            self.memory = bytearray()
        self._copies[key] = copy
        return copy

    def _checked(self, view: View, dtype: Any) -> Any:
        shape, strides, offset = strided.checked_view(view, dtype.itemsize, len(self.memory))
        return np.ndarray(shape, dtype, np.frombuffer(self.memory, np.uint8), offset, strides)
