"""Pause Python's cycle collector, which takes most of the time of making many small objects.

The pause holds for the whole process, so it covers only work that keeps the interpreter busy,
never a long wait for I/O.
"""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing = threading.Lock()


@contextmanager
def collector_paused() -> Iterator[None]:
    lock = _pausing
    if not gc.isenabled() or not lock.acquire(blocking=False):
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        lock.release()


def _resume_in_child() -> None:
    """The thread that would end the pause does not exist in a forked child."""
    global _pausing
    if _pausing.locked():
        _pausing = threading.Lock()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
