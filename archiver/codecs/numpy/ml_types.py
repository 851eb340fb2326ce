"""The number types of the package ml_dtypes, such as bfloat16. They load with no trust."""

from __future__ import annotations

import ml_dtypes

from archiver.codecs.core.rules import Rule, expect


class _Rules(dict[str, Rule]):
    """Looks each type up on first use, because an older ml_dtypes lacks some."""

    def __missing__(self, name: str) -> Rule:
        if (cls := getattr(ml_dtypes, short := name.partition(".")[2], None)) is None:
            raise ImportError(f"ml_dtypes has no {short}", name=name)
        return Rule(lambda loader, number=0: cls(expect(number, int, float, complex)), cls)


RULES = _Rules()
