"""Write parts for an archive that another process commits."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial

from archiver.container.files.base import ContainerWriter
from archiver.container.format.records import Store, StorePlan
from archiver.container.write.parts import PartWriter
from archiver.errors import storage_errors
from archiver.runtime.progress import Meter
from archiver.runtime.threads import run_all
from archiver.storage.base import Location, Sink


class _GuestTarget(ContainerWriter):
    concurrent = True

    def __init__(self, location: Location, write_id: str) -> None:
        self._location = location
        self.url, self.write_id, self.threads = location.url, write_id, location.storage.threads

    def create(self, name: str, size: int | None) -> Sink:
        return self._location.storage.create(self._location.child(name), size)

    def begin(self) -> None:
        """The committer has made the folder."""

    def commit(self, manifest: bytes, parts: dict[str, int]) -> None:
        """Only this machine can sync what it wrote."""
        storage = self._location.storage
        if not storage.remote:
            paths = map(self._location.child, parts)
            run_all((partial(storage.sync, path) for path in paths), self.threads)

    def abort(self) -> None:
        """The committer removes the folder."""


def guest_prefix() -> str:
    """Return a start for the names of parts that no other writer has."""
    return f"{os.urandom(6).hex()}-"


def write_parts(
    location: Location, write_id: str, algorithm: str, plans: Iterable[StorePlan], level: int | None
) -> tuple[list[Store], dict[str, int]]:
    """Write stores with a committer's `write_id` and `algorithm`. Return what `Writer.adopt` takes.

    The parts' names are new on every call, so a task that is run again meets none of its own.
    """
    target = _GuestTarget(location, write_id)
    writer = PartWriter(target, algorithm, level, Meter(), guest_prefix())
    try:
        with storage_errors(location.url, "write this process's share of the archive"):
            stores = writer.write(plans, last=True)
            target.commit(b"", writer.parts)
    finally:
        writer.abort()
    return stores, writer.parts
