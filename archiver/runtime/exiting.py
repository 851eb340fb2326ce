"""Keep saves working while the interpreter exits.

Python exits in three stages. It shuts down the pools of `concurrent.futures`, waits for the threads
that are not daemons, and then runs the `atexit` handlers.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections.abc import Callable

from archiver.runtime.latch import Latch

_IMPORTED_BY = os.getpid()
_HOOK = "_register_atexit"
"""The function of `threading` by which `concurrent.futures` joins the first stage."""
_exit = Latch()


def is_exiting() -> bool:
    """Whether it is too late for a new thread to be waited for."""
    if not hasattr(threading, _HOOK):
        return not threading.main_thread().is_alive()
    return _exit.is_set  # Ctrl-C inside `is_alive` would mark the main thread as ended for good.


def is_child_process() -> bool:
    """Whether this process was forked or is a worker. It may end without any of the stages."""
    multiprocessing = sys.modules.get("multiprocessing")
    return os.getpid() != _IMPORTED_BY or bool(multiprocessing and multiprocessing.parent_process())


def before_pools_shut_down(job: Callable[[], object]) -> None:
    """Run a job at exit, while thread pools still work. If that time has passed, run it now."""
    try:
        if register := getattr(threading, _HOOK, None):
            register(job)  # These run last first.
    except RuntimeError:
        job()


def _import_thread_pools() -> None:
    """Import the module that boto3, pyarrow and dask need. At exit, it refuses to load."""
    try:
        importlib.import_module("concurrent.futures.thread")
    except RuntimeError:  # archiver itself is first imported at exit.
        register = getattr(threading, _HOOK)
        setattr(threading, _HOOK, lambda *_: None)
        try:
            importlib.import_module("concurrent.futures.thread")
        finally:
            setattr(threading, _HOOK, register)


_import_thread_pools()
before_pools_shut_down(_exit.set)
