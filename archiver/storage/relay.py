"""Run calls in a helper process, for a library whose threads were lost in a fork.

`multiprocessing` would not do: a data loader's workers are daemons, which may not use it to start
processes. The helper is this process's own child, and ends when its pipe closes.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from archiver.runtime import reentry

_T = TypeVar("_T")
_SCRIPT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class _Helper:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def exchange(self, request: bytes) -> Any:
        with self._lock:
            if self._process is None:
                command = [sys.executable, "-c", _SCRIPT, *map(str, sys.path)]
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe)
            try:
                self._process.stdin.write(request)
                self._process.stdin.flush()
                return pickle.load(self._process.stdout)
            except (
                BaseException
            ) as error:  # Restart the helper: a partial reply may be in the pipe.
                process, self._process = self._process, None
                with suppress(OSError), process:
                    process.kill()
                if isinstance(error, EOFError | BrokenPipeError | pickle.UnpicklingError):
                    raise OSError("the helper process of this forked process ended") from error
                raise


_helpers: dict[tuple[int, int], _Helper] = {}
"""By process id and depth: neither a forked child nor a signal handler may share the pipes."""


def call(function: Callable[..., _T], *args: Any) -> _T:
    """Call the function in the helper, one call at a time. Return its result or raise its error."""
    helper = _helpers.setdefault((os.getpid(), reentry.depth.get()), _Helper())
    error, result = helper.exchange(pickle.dumps((function, args)))
    if error is not None:
        raise error
    return result


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not enter a reply.
    try:
        while True:
            pickle.dump(_reply(*pickle.load(sys.stdin.buffer)), replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
    except (EOFError, BrokenPipeError):
        os._exit(0)


def _reply(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Exception | None, Any]:
    try:
        return None, function(*args)
    except Exception as error:
        return error, None
