"""Tell GraphLab's folders, of format 1.0, from others. `archiver.foreign.graphlab` reads them."""

from __future__ import annotations

import importlib

from archiver.container.format import manifest
from archiver.storage.base import DeniedError, Location

STREAM, STORE_INDEX = "pickle_archive", "dir_archive.ini"

_REMOVAL_MODULE = "archiver.pickling.formats.graphlab.removal"


def _start_of(location: Location, name: str) -> bytes | None:
    try:
        return location.storage.read(location.child(name), 20).data
    except (FileNotFoundError, DeniedError):
        return None


def has_version(location: Location) -> bool:
    return (_start_of(location, manifest.VERSION_NAME) or b"").strip() == b"1.0"


def is_store(location: Location) -> bool:
    return _start_of(location, STORE_INDEX) is not None


def remove(location: Location) -> None:
    """Delete the files that the folder's old archive names, and then its stream."""
    importlib.import_module(_REMOVAL_MODULE).remove(location)
