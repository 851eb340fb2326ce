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

_pause: dict[None, list[int]] = {}
"""While the collector is paused: the token of the block that paused it, which holds its thread.

Unlike taking a lock, `setdefault` records the owner in the same step, so Ctrl-C cannot part them.
"""
_resumers: set[object] = set()
"""A token for each `gc_resumed` block that is running, on any thread."""


@contextmanager
def gc_paused() -> Iterator[None]:
    token = [threading.get_ident()]
    try:
        try:
            if not _resumers and gc.isenabled() and _pause.setdefault(None, token) is token:
                gc.disable()
            yield
        finally:
            _end_pause(token)
    finally:
        _end_pause(token)  # Again, in case Ctrl-C came during the first call.


def _end_pause(token: list[int]) -> None:
    if _pause.get(None) is token:
        gc.enable()
        _pause.clear()


def _is_pausing_thread() -> bool:
    return _pause.get(None) == [threading.get_ident()]


@contextmanager
def gc_resumed() -> Iterator[None]:
    """Lift our pause, whichever thread began it. A collector that the user disabled stays off."""
    token = object()
    try:
        _resumers.add(token)
        if _pause:
            gc.enable()
        yield
    finally:
        _resumers.discard(token)
        if _is_pausing_thread() and not _resumers:
            gc.disable()


def transferring(sizes: Sequence[int | None]) -> AbstractContextManager[None]:
    """Lift this thread's pause while stores of these sizes are read or written.

    The pause stays for small stores, whose transfer is brief and mostly the interpreter's work.
    """
    limit = min(_SMALL_STORE_BYTES * len(sizes), _BRIEF_TRANSFER_BYTES)
    is_brief = None not in sizes and sum(filter(None, sizes)) <= limit
    return nullcontext() if is_brief or not _is_pausing_thread() else gc_resumed()


def _resume_in_child() -> None:
    """The threads that would end these blocks do not exist in a forked child."""
    _resumers.clear()
    if _pause:
        _pause.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
