"""A pool of read buffers. Page faults on new memory cost about as much as the read itself."""

from __future__ import annotations

import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

_POOLED_SIZES = range(1 << 20, (64 << 20) + 1)
_MAX_FREE_BUFFERS = 2


class BufferPool:
    """Each process has one pool, which lives as long as any lazy array that uses it."""

    def __init__(self) -> None:
        self._free: deque[Any] = deque(maxlen=_MAX_FREE_BUFFERS)

    def __reduce__(self) -> Any:
        return shared, ()

    def take(self, size: int) -> Any:
        """Return an array of bytes. Its memory returns to the pool when nothing refers to it."""
        if size not in _POOLED_SIZES:
            return np.empty(size, np.uint8)
        memory = None
        with suppress(IndexError):
            memory = self._free.pop()
        if memory is None or len(memory) != size:
            memory = np.empty(size, np.uint8)
        # The base of `lent` is a memoryview, not an array. So every view of `lent` has `lent`
        # as its base, and keeps it alive.
        lent = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lent, _give_back, weakref.ref(self), memory).atexit = False
        return lent


def _give_back(owner: weakref.ref[BufferPool], memory: Any) -> None:
    if (pool := owner()) is not None:
        pool._free.append(memory)


_current: weakref.WeakValueDictionary[None, BufferPool] = weakref.WeakValueDictionary()


def shared() -> BufferPool:
    return _current.setdefault(None, BufferPool())
