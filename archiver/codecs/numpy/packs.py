"""Put many small arrays end to end in one store, so that each needs no chunk and digest of its own.

A pack is an ordinary "numpy" store, so any reader can take its arrays as views. This one copies
them out, so that each owns its memory as it did before.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from archiver.codecs.arrays import strided
from archiver.codecs.core.saver import Saver
from archiver.container.format.records import View
from archiver.container.write.plans import Piece, StorePlan

SMALL_BYTES = 4 << 10
FEWEST_ARRAYS = 32
"""With fewer small arrays of one dtype, a pack saves too little."""
_PACK_BYTES = 32 << 10
"""Selecting one array reads its whole pack, and damage to a pack loses all of its arrays."""
MOST_BYTES = _PACK_BYTES + SMALL_BYTES


def plan(members: list[tuple[Any, View]], width: int, saver: Saver) -> None:
    """Plan the stores for C-contiguous arrays of one dtype, which share memory with no other."""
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
        piece = Piece(size, partial(_joined, arrays), width)
        store = saver.add_store(StorePlan("numpy", {"pack": True}, size, (piece,), True))
        for record in records:
            record["store"] = store


def _joined(arrays: list[Any]) -> bytes:
    return b"".join(map(np.ndarray.tobytes, arrays))


class Pack:
    """The bytes of a pack that is being loaded."""

    def __init__(self, size: int) -> None:
        self._bytes = bytearray(size)  # NumPy takes a view of this faster than of an array.
        self.memory = np.frombuffer(self._bytes, np.uint8)
        self._size = self._room = size
        self._copies: dict[int, Any] = {}

    def copy(self, view: View, dtype: Any) -> Any:
        """Return a view's array, or None if the view is not one that `plan` makes.

        The copies never take more than the pack's size, however often a stream asks for them.
        """
        if (known := self._copies.get(id(view))) is not None and known.dtype == dtype:
            return known
        offset = view["offset"]
        if type(offset) is not int or not 0 <= offset < self._size:
            return None
        try:  # NumPy checks that the array ends inside the buffer.
            array = np.ndarray(view["shape"], dtype, self._bytes, offset)
        except (TypeError, ValueError):
            return None
        if not 0 < (size := array.nbytes) <= self._room:
            return None
        copy = array.copy()
        if [*array.strides] != view["strides"]:  # An axis of one item can have any stride.
            shape, strides, _ = strided.checked_view(view, dtype.itemsize, self._size)
            if any(n > 1 and a != b for n, a, b in zip(shape, strides, array.strides)):
                return None
            copy = np.ndarray(shape, dtype, copy.reshape(-1).view(np.uint8), 0, strides)
        self._room -= size
        self._copies[id(view)] = copy
        return copy
