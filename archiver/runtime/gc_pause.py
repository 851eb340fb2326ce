"""Pause Python's cycle collector, which takes most of the time of making many small objects.

The pause holds for the whole process, so it covers only work that keeps the interpreter busy,
never a long wait for I/O.
"""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_SMALL_STORE_BYTES = 64 << 10
_BRIEF_TRANSFER_BYTES = 512 << 20

_pausing = threading.Lock()
_pausing_thread: int | None = None


@contextmanager
def gc_paused() -> Iterator[None]:
    global _pausing_thread
    lock = _pausing
    if not gc.isenabled() or not lock.acquire(blocking=False):
        yield
        return
    try:
        _pausing_thread = threading.get_ident()
        gc.disable()
        yield
    finally:
        _pausing_thread = None
        gc.enable()
        lock.release()


@contextmanager
def transferring(sizes: Sequence[int | None]) -> Iterator[None]:
    """Lift this thread's pause while stores of these sizes are read or written.

    It stays for small stores, whose transfer is mostly the interpreter's work, and soon over.
    """
    limit = min(_SMALL_STORE_BYTES * len(sizes), _BRIEF_TRANSFER_BYTES)
    is_brief = None not in sizes and sum(filter(None, sizes)) <= limit
    if is_brief or _pausing_thread != threading.get_ident() or gc.isenabled():
        yield
        return
    try:
        gc.enable()
        yield
    finally:
        if _pausing_thread == threading.get_ident():  # Not so in a child that was forked since.
            gc.disable()


def _resume_in_child() -> None:
    """The thread that would end the pause does not exist in a forked child."""
    global _pausing, _pausing_thread
    if _pausing.locked():
        _pausing, _pausing_thread = threading.Lock(), None
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
