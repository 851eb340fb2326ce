"""Tell whether parsing a decimal number as a float loses precision."""

from __future__ import annotations

from decimal import Decimal, InvalidOperation

EXACT_IN_FLOAT = 1 << 53
"""A float holds every integer up to this value exactly."""
SAFE_CHARACTERS = 15
"""A float keeps this many digits of any number, unless the exponent has three digits."""


def is_rounded(text: str, number: float) -> bool:
    """Whether `number`, which was parsed from `text`, has lost some of its digits.

    Nothing is lost if `text` is that float printed with extra digits, as `numpy.savetxt` does.
    """
    if text == (shortest := repr(number)):
        return False
    try:
        exact = Decimal(text)
    except InvalidOperation:  # Its exponent has more than 18 digits.
        return True
    digits = len(exact.as_tuple().digits)
    return exact != Decimal(shortest) and exact != Decimal(f"{number:.{max(digits - 1, 0)}e}")
