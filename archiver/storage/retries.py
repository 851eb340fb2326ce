"""Retry requests with exponential backoff, a limited number of times."""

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
"""The read timeout: how long a server may send nothing before the connection is dropped."""
LEAST_BYTES = 10 << 10
"""A body that brings less than this in `SILENCE_SECONDS` is dropped too."""
RETRIED_STATUSES = frozenset({408, 429, 500, 502, 503, 504})

_LONGEST_PAUSE_SECONDS = 5
_FIRST_CONTACT_SECONDS = 5


class TransientError(Exception):
    """The request may succeed if it is sent again. It may also have taken effect."""


class NoAnswerError(TransientError):
    """The connection failed, or the server stayed silent."""


class Retries:
    """Retries requests to one server. Gives up sooner if it has never answered."""

    def __init__(self) -> None:
        self._works = self._has_given_up = False

    def run(self, request: Callable[[], T], url: str, server: str) -> T:
        start, attempts = time.monotonic(), 0
        while True:
            try:
                result = request()
            except TransientError as error:
                pause = min(FIRST_PAUSE_SECONDS * 2**attempts, _LONGEST_PAUSE_SECONDS)
                # Jitter. `random` is not used, because the caller may be saving its state.
                pause *= 0.5 + os.urandom(1)[0] / 512
                attempts += 1
                late = time.monotonic() + pause - start > _FIRST_CONTACT_SECONDS
                if not isinstance(error, NoAnswerError) and not self._has_given_up:
                    self._works = True  # It is busy, as when many ranks start at once.
                if attempts == ATTEMPTS or (late and not self._works):
                    # So the clean-up does not wait as long again.
                    self._works, self._has_given_up = False, True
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
    """Wrap a request so that a retry is sent only if `wanted()` is still true."""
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
    """Describe a connection error by its root cause. Outer errors may quote URLs with secrets."""
    for _ in range(10):
        inner = error.__cause__ or error.__context__
        # Stop at the standard library's error. Its context is an unrelated error of the caller.
        if inner is None or type(error).__module__ in ("builtins", "socket", "ssl", "http.client"):
            break
        error = inner
    if isinstance(error, TimeoutError):
        return NoAnswerError("timed out")
    return NoAnswerError(getattr(error, "strerror", None) or type(error).__name__)
