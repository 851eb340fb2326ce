"""Keep a forked child from freeing objects that still belong to its parent."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterable


def never_free_in_child(objects: Callable[[], Iterable[object]]) -> None:
    """After each fork, keep these objects alive in the child, even while it exits.

    Freeing a library's file or client may flush it, close it on the server, or wait for threads
    that the child does not have. An ordinary reference would be dropped at exit.
    """

    def keep() -> None:
        for each in objects():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=keep)
