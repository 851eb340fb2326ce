"""What `archiver import` and `export` reach through the table of modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from archiver.storage.base import Location
from archiver.xds import libraries


def read(location: Location, note: Callable[[str], None]) -> Any:
    libraries.require()
    from archiver.foreign.zarr import importing

    return importing.read(location, note)


def write(build: Callable[[], Any], location: Location, where: str, *, create_only: bool) -> None:
    libraries.require()
    from archiver.foreign.zarr import exporting

    exporting.write(build(), location, where, create_only=create_only)
