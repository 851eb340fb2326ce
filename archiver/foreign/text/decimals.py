"""Tell whether a float keeps all that a number's text says."""

from __future__ import annotations

from decimal import Decimal, InvalidOperation

EXACT_IN_FLOAT = 1 << 53
"""A float keeps any integer up to this."""
SAFE_CHARACTERS = 15
"""A float keeps any number of this many digits, unless its exponent has three."""


def is_rounded(text: str, number: float) -> bool:
    """Digits that only spell the float at greater length, as `numpy.savetxt` writes, are kept."""
    if text == (shortest := repr(number)):
        return False
    try:
        exact = Decimal(text)
    except InvalidOperation:  # Its exponent has more than 18 digits.
        return True
    digits = len(exact.as_tuple().digits)
    return exact != Decimal(shortest) and exact != Decimal(f"{number:.{max(digits - 1, 0)}e}")
