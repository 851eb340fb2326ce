"""Pause Python's garbage collector, which takes most of the time of making many small objects.

The pause holds for the whole process. So it is lifted during a long transfer, and while a function
that was given to `archiver.register` runs.
"""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

_SMALL_STORE_BYTES = 64 << 10
_BRIEF_TRANSFER_BYTES = 512 << 20

_pausing = threading.Lock()
_pausing_thread: int | None = None
_resumers: set[object] = set()
"""A token for each `gc_resumed` block that is running, on any thread."""


@contextmanager
def gc_paused() -> Iterator[None]:
    global _pausing_thread
    lock = _pausing
    if _resumers or not gc.isenabled() or not lock.acquire(blocking=False):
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
def gc_resumed() -> Iterator[None]:
    """Lift our pause, whichever thread began it. A collector that the user disabled stays off."""
    token = object()
    try:
        _resumers.add(token)
        if _pausing.locked():
            gc.enable()
        yield
    finally:
        _resumers.discard(token)
        if _pausing_thread == threading.get_ident() and not _resumers:
            gc.disable()


def transferring(sizes: Sequence[int | None]) -> AbstractContextManager[None]:
    """Lift this thread's pause while stores of these sizes are read or written.

    The pause stays for small stores, whose transfer is brief and mostly the interpreter's work.
    """
    limit = min(_SMALL_STORE_BYTES * len(sizes), _BRIEF_TRANSFER_BYTES)
    is_brief = None not in sizes and sum(filter(None, sizes)) <= limit
    return nullcontext() if is_brief or _pausing_thread != threading.get_ident() else gc_resumed()


def _resume_in_child() -> None:
    """The threads that would end these blocks do not exist in a forked child."""
    global _pausing, _pausing_thread
    _resumers.clear()
    if _pausing.locked():
        _pausing, _pausing_thread = threading.Lock(), None
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
