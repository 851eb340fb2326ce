"""Warn the caller of what an import or an export assumed, changed or left out."""

from __future__ import annotations

import warnings

from archiver.errors import ConversionWarning


def note(url: str, text: str) -> None:
    warnings.warn(f"{url}: {text}", ConversionWarning, stacklevel=2)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
