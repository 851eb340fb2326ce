"""Checks of the arguments that several entry points share."""

from __future__ import annotations

import operator
from contextlib import suppress
from typing import Any

from archiver.errors import UsageError, shown


def whole_number(name: str, value: Any, least: int | None = 0) -> int:
    """Return a plain int, also for one of NumPy's or torch's."""
    with suppress(TypeError):
        number = operator.index(value)
        if not isinstance(value, bool) and (least is None or number >= least):
            return number
    bound = "" if least is None else f" of at least {least}"
    raise UsageError(f"{name} must be a whole number{bound}, not {shown(value)}.")
