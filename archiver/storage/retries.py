"""Try a request again, with growing pauses, a bounded number of times."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable
from typing import TypeVar

from archiver.errors import GaveUpError

T = TypeVar("T")

ATTEMPTS = 9
FIRST_PAUSE_SECONDS = 0.1
CONNECT_SECONDS = 10
SILENCE_SECONDS = 20
"""How long a server may say nothing before its connection is given up."""
RETRIED_STATUSES = frozenset({408, 429, 500, 502, 503, 504})

_LONGEST_PAUSE_SECONDS = 5
_FIRST_CONTACT_SECONDS = 5


class TransientError(Exception):
    """The request may succeed if it is sent again. It may also have taken effect."""


class NoAnswerError(TransientError):
    """The connection failed, or the server stayed silent."""


class Retries:
    """Patient with a server that has been seen to work, and quick to report one that has not."""

    def __init__(self) -> None:
        self._works = False

    def run(self, request: Callable[[], T], url: str, server: str) -> T:
        start, attempts = time.monotonic(), 0
        while True:
            try:
                result = request()
            except TransientError as error:
                pause = min(FIRST_PAUSE_SECONDS * 2**attempts, _LONGEST_PAUSE_SECONDS)
                # Not `random`, whose state may be part of what the caller is saving.
                pause *= 0.5 + os.urandom(1)[0] / 512
                attempts += 1
                late = time.monotonic() + pause - start > _FIRST_CONTACT_SECONDS
                if attempts == ATTEMPTS or (late and not self._works):
                    self._works = False  # So the clean-up does not wait as long again.
                    raise _gave_up(error, url, server) from None
                time.sleep(pause)
            except FileNotFoundError:
                self._works = True
                raise
            else:
                self._works = True
                return result


def repeated_only_if(
    wanted: Callable[[], bool], request: Callable[[], object]
) -> Callable[[], None]:
    """Return a request that asks `wanted` before each attempt but the first."""
    attempts = itertools.count()

    def attempt() -> None:
        if not next(attempts) or wanted():
            request()

    return attempt


def _gave_up(error: TransientError, url: str, server: str) -> GaveUpError:
    if isinstance(error, NoAnswerError):
        return GaveUpError(
            f"{url}: {server} does not answer ({error}). Check the address and the network."
        )
    return GaveUpError(f"{url}: {server} keeps failing ({error}). Try again later.")


def no_answer(error: BaseException) -> NoAnswerError:
    """Name a connection's failure by its root cause: the wrappers quote URLs and their secrets."""
    for _ in range(10):
        inner = error.__cause__ or error.__context__
        # Past the standard library's error, the chain leads to whatever the caller was handling.
        if inner is None or type(error).__module__ in ("builtins", "socket", "ssl", "http.client"):
            break
        error = inner
    if isinstance(error, TimeoutError):
        return NoAnswerError("timed out")
    return NoAnswerError(getattr(error, "strerror", None) or type(error).__name__)
