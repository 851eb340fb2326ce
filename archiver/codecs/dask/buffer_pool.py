"""Use the memory of finished blocks again: fresh pages cost about as much as the read itself."""

from __future__ import annotations

import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

_SIZES = range(1 << 20, (64 << 20) + 1)
_MOST_KEPT = 2


class BufferPool:
    """A process has one, for as long as it has a lazy array."""

    def __init__(self) -> None:
        self._free: deque[Any] = deque(maxlen=_MOST_KEPT)

    def __reduce__(self) -> Any:
        return shared, ()

    def take(self, size: int) -> Any:
        """Return an array of bytes, which comes back when nothing refers to it any more."""
        if size not in _SIZES:
            return np.empty(size, np.uint8)
        memory = None
        with suppress(IndexError):
            memory = self._free.pop()
        if memory is None or len(memory) != size:
            memory = np.empty(size, np.uint8)
        # Its base is no array, so NumPy makes this one the base of every view of it.
        lent = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lent, _give_back, weakref.ref(self), memory).atexit = False
        return lent


def _give_back(owner: weakref.ref[BufferPool], memory: Any) -> None:
    if (spares := owner()) is not None:
        spares._free.append(memory)


_current: weakref.WeakValueDictionary[None, BufferPool] = weakref.WeakValueDictionary()


def shared() -> BufferPool:
    return _current.setdefault(None, BufferPool())
