"""Warn when filling an array of another dtype can change the saved values."""

from __future__ import annotations

import re
import warnings
from typing import Any, NamedTuple

from archiver.errors import printable

_MOST_CASTS_SHOWN = 5
_NUMBER = re.compile(r"(u?int)(\d+)|float\d_e(\d)m(\d)(\w*)")


class _Capacity(NamedTuple):
    """A dtype holds every value of another if it has at least as much of each of these."""

    digits: int
    """Binary digits of precision."""
    exponent_bits: int
    is_signed: bool


_CAPACITIES = {
    "bool": _Capacity(1, 0, False),
    "bfloat16": _Capacity(8, 8, True),
    **dict.fromkeys(("float16", "complex32"), _Capacity(11, 5, True)),
    **dict.fromkeys(("float32", "complex64"), _Capacity(24, 8, True)),
    **dict.fromkeys(("float64", "complex128"), _Capacity(53, 11, True)),
    **dict.fromkeys(("float128", "complex256"), _Capacity(64, 15, True)),
}


def _capacity(name: str) -> _Capacity | None:
    if not (match := _NUMBER.fullmatch(name)):
        return _CAPACITIES.get(name)
    kind, bits, exponent, mantissa, flags = match.groups()
    if kind:
        return _Capacity(int(bits) - (kind == "int"), 0, kind == "int")
    return _Capacity(int(mantissa) + 1, int(exponent), not flags.endswith("u"))


def _name_of(dtype: Any) -> str:
    """Return a name such as "float32" for a dtype of NumPy or torch, or for its name."""
    return getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")


def _is_lossy(source: str, target: str) -> bool:
    """Other types than numbers and times are cast only if that loses nothing."""
    if source == target:
        return False
    if source.startswith(("datetime64[", "timedelta64[")):
        return True  # A finer unit has a shorter range, and NumPy wraps around at its end.
    needed, given = _capacity(source), _capacity(target)
    if needed is None or given is None:
        return False
    if source.startswith("complex") and not target.startswith("complex"):
        return True
    if source.startswith("float8") and target.startswith("float8"):
        return True  # Even with the same numbers of bits, their ranges differ.
    return any(a > b for a, b in zip(needed, given))


class LossyCasts:
    """Collects the lossy casts of one load, to give one warning for all of them."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, str], list[str]] = {}

    def note(self, place: str, saved_dtype: Any, target_dtype: Any) -> None:
        if getattr(saved_dtype, "names", None) and getattr(target_dtype, "names", None):
            for old, new in zip(saved_dtype.names, target_dtype.names):
                field = f"{place or 'the array'}[{new!r}]"
                self.note(field, saved_dtype[old].base, target_dtype[new].base)
        elif _is_lossy(*(names := (_name_of(saved_dtype), _name_of(target_dtype)))):
            self._places.setdefault(names, []).append(place or "the array")

    def warn(self, url: str, stacklevel: int) -> None:
        """`stacklevel` is what the caller would pass to `warnings.warn`."""
        casts = [
            f"{printable(first)}{f' and {len(rest)} more' if rest else ''} from {old} to {new}"
            for (old, new), (first, *rest) in self._places.items()
        ]
        if casts:
            warnings.warn(
                f"{url}: a cast can lose precision or range: {'; '.join(casts[:_MOST_CASTS_SHOWN])}"
                ". To get the saved values exactly, give the target the saved dtype.",
                stacklevel=stacklevel + 1,
            )
