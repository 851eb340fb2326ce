"""Recognise GraphLab's folders, of format 1.0. `pickling.formats.graphlab` reads them."""

from __future__ import annotations

from collections.abc import Callable

from archiver.container.format import manifest
from archiver.storage.base import DeniedError, Location

STREAM, STORE_INDEX = "pickle_archive", "dir_archive.ini"

Remover = Callable[[Location], None]
"""Deletes a folder's old archive. That takes reading its pickle, so a higher layer supplies it."""


def _start_of(location: Location, name: str) -> bytes | None:
    try:
        return location.storage.read(location.child(name), 20).data
    except (FileNotFoundError, DeniedError):
        return None


def has_version(location: Location) -> bool:
    return (_start_of(location, manifest.VERSION_NAME) or b"").strip() == b"1.0"


def is_store(location: Location) -> bool:
    return _start_of(location, STORE_INDEX) is not None
