"""The names by which a pickle stream calls our builders: `archiver.kinds.numpy_array` and so on.

This module's path is part of the format. It holds only tokens, which let pickle write such a
name. What each name means is in `codecs/core/table.py`.
"""

from __future__ import annotations

from typing import NoReturn

PREFIX = f"{__name__}."


class Kind:
    """Pickles as a reference to `archiver.kinds.<name>`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> str:
        return self.name

    def __call__(self, *args: object) -> NoReturn:
        raise TypeError("this stream is part of an archive: read it with archiver.load")


def __getattr__(name: str) -> Kind:
    if name.startswith("_"):
        raise AttributeError(name)
    return globals().setdefault(name, Kind(name))
