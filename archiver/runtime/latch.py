"""`Latch`: a flag that threads can wait for, and that an interrupt cannot break."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

_SIGNAL_SECONDS = 0.25
"""A signal does not end a wait if it comes just before it, or on Windows. So wake up this often."""


class Latch:
    """Like a `threading.Event` that is never cleared, but with no lock.

    Ctrl-C can leave an event's lock held for ever, and a signal handler can run while it is held.
    A `SimpleQueue` is safe from both.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: list[SimpleQueue[None]] = []

    def set(self) -> None:
        """Wake every waiter. If this is interrupted, call it again."""
        self.is_set = True
        for waiter in self._waiters:
            waiter.put(None)

    def wait(self, seconds: float = math.inf) -> None:
        if self.is_set:
            return
        waiter: SimpleQueue[None] = SimpleQueue()
        self._waiters.append(waiter)
        deadline = time.monotonic() + seconds
        while not self.is_set and time.monotonic() < deadline:
            with suppress(Empty):
                waiter.get(timeout=_SIGNAL_SECONDS)
