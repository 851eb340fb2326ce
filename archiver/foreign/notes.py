"""Warn the caller of what an import or an export assumed, changed or left out."""

from __future__ import annotations

import warnings
from collections.abc import Collection

from archiver.errors import ConversionWarning, shown

_MOST_NAMES_SHOWN = 10


def note(url: str, text: str) -> None:
    warnings.warn(f"{url}: {text}", ConversionWarning, stacklevel=2)


def note_left_out(url: str, read: str, paths: Collection[str]) -> None:
    """Name the files of a folder that were not read. `read` says what was."""
    if paths:
        remedy = "Keep the folder, or copy those files, if you need them."
        note(url, f"read only {read}, and left out {some_paths(paths)}. {remedy}")


def some_paths(paths: Collection[str]) -> str:
    """List the first few paths. Hidden ones come last."""
    first = sorted(paths, key=lambda path: (path.startswith("."), path))[:_MOST_NAMES_SHOWN]
    more = f" and {len(paths) - len(first):,} more" if len(paths) > len(first) else ""
    return ", ".join(map(shown, first)) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
