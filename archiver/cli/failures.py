"""Turn a command's exception or signal into one line on stderr and an exit code."""

from __future__ import annotations

import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from archiver.cli.terminal import complain
from archiver.errors import ArchiveError, UntrustedError, printable
from archiver.pickling.load.trust import is_by_value

CHECK_FAILED = 1
ERROR = 2
_INTERRUPTED, _PIPE_CLOSED, _TERMINATED = 130, 141, 143
_MAX_NAMES_SHOWN = 8


def explain(error: BaseException) -> str:
    if isinstance(error, UntrustedError) and error.names:
        return _explain_trust(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory. Name the key of a smaller part."
    if isinstance(error, OSError) and not isinstance(error, ArchiveError):
        return f"{error.filename or 'the command failed'}: {error.strerror or error}."
    if not isinstance(error, ArchiveError):
        cause = printable(f"{type(error).__name__}: {error}", 400)
        return f"{cause}. To see a traceback, run the command again with ARCHIVER_TRACEBACK=1."
    return str(error)


def _explain_trust(error: UntrustedError) -> str:
    start = str(error).partition(": ")[0]
    if any(map(is_by_value, error.names)):
        return (
            f"{start}: this holds code that was pickled by value, and reading it runs that code. "
            "`archiver info` describes the code. If you trust its author, pass --trust-all."
        )
    names = [printable(name, 120) for name in error.names[:_MAX_NAMES_SHOWN]]
    more = len(error.names) - len(names)
    return (
        f"{start}: reading this would import and call {', '.join(names)}"
        f"{f' and {more} more, which `archiver info` lists' if more else ''}. If you know that "
        f"a name is safe with any arguments, allow it with --trust NAME.{error._advice}"
    )


def _note(message: Any, *_: Any, **__: Any) -> None:
    complain(f"note: {message}")


def _terminate(*_: Any) -> NoReturn:
    sys.exit(_TERMINATED)  # Raises SystemExit, so that a write in progress is cleaned up.


@contextmanager
def reported() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = _note
    signal.signal(signal.SIGTERM, _terminate)
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        _drop_output()
        sys.exit(_PIPE_CLOSED)
    except Exception as error:
        if os.environ.get("ARCHIVER_TRACEBACK"):
            raise
        complain(explain(error))
        _drop_output()
        sys.exit(ERROR)


def _drop_output() -> None:
    """Send stdout to /dev/null. Python flushes it at exit, and would report a second failure."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
