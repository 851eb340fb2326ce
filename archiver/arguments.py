"""Check the arguments that several entry points share, and name arguments in messages."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from archiver.errors import UsageError, shown

Speller = Callable[[str, object], str]
"""Takes the parameters of `argument`, and returns the text for the message."""


def _as_keyword(name: str, value: object) -> str:
    return f"{name}=" if value is None else f"{name}={value!r}"


# A global, not a ContextVar: worker threads build messages too, and do not inherit a context.
_speller: Speller = _as_keyword


def argument(name: str, value: object = None) -> str:
    """Return an argument as the user would type it, for an error or a warning.

    `argument("header", 0)` is `header=0` in Python, and `--header 0` while the command runs.
    Without a value, it is `header=` or `--header`.
    """
    return _speller(name, value)


@contextmanager
def spelled_by(speller: Speller) -> Iterator[None]:
    """Make `argument` use `speller`, in every thread, until the block ends."""
    global _speller
    previous, _speller = _speller, speller
    try:
        yield
    finally:
        _speller = previous


def whole_number(name: str, value: Any, least: int | None = 0) -> int:
    """Return `value` as a plain int. NumPy and torch integers are accepted, and bools are not."""
    with suppress(TypeError):
        number = operator.index(value)
        if not isinstance(value, bool) and (least is None or number >= least):
            return number
    bound = "" if least is None else f" of at least {least}"
    raise UsageError(f"{name} must be a whole number{bound}, not {shown(value)}.")
