"""Base classes for writing and reading a directory or a zip."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager

from archiver.container.files.write_ids import Claim
from archiver.container.format.manifest import Manifest
from archiver.storage.base import Access, Buffer, Job, Location, Sink, Source


class PartDestination(ABC):
    """A place where the parts of one write can be created."""

    url: str
    write_id: str
    threads: int
    concurrent: bool
    """Whether several parts may be open at once."""
    location: Location | None = None
    """Where the archive goes, unless that is a caller's file object."""
    access: Access | None = None
    """What new parts get, if they replace an archive's."""

    @abstractmethod
    def create(self, name: str, size: int | None) -> Sink:
        """Begin a part."""

    def prepare(self, buffers: list[Buffer]) -> Sequence[Buffer]:
        """Do the work that does not depend on order, such as a CRC, before buffers are appended."""
        return buffers

    def copies_from(self, source: Location) -> bool:
        """Whether `copy_part` is worth trying with the files under a location."""
        return False

    def copy_part(self, name: str, source: Location, size: int, revision: str | None) -> str | None:
        """Make a part out of another file, as `Storage.copy` does, and return what that does."""
        return None

    def preallocate(self, size: int) -> None:  # noqa: B027
        """Reserve about `size` bytes for the parts that follow. It is only a hint."""


class PartFolder(PartDestination):
    """A destination in which each part is a file of its own, below `location`."""

    location: Location
    concurrent = True

    def create(self, name: str, size: int | None) -> Sink:
        return self.location.storage.create_with(self.location.child(name), size, self.access)

    def copies_from(self, source: Location) -> bool:
        return self.location.storage.copies_from(source.storage)

    def copy_part(self, name: str, source: Location, size: int, revision: str | None) -> str | None:
        if self.access and source.storage.access(source.path) != self.access:
            return None  # A hard link has the access of its source.
        return self.location.storage.copy(source, self.location.child(name), size, revision)


class ContainerWriter(PartDestination):
    """An archive that is being written. Until `commit`, readers see what was there before."""

    claim: Claim
    """The folder that a writer at a path fills."""
    before_commit: Job | None = None
    """A writer at a path calls this just before it commits. Raise from it to stop the commit."""

    def resume_copy_of(self, source: Manifest) -> None:
        """Before `begin`: keep what killed copies of this source left, until the commit."""

    @abstractmethod
    def begin(self) -> None:
        """Make the first change to storage. If this fails, `abort` is called."""

    @abstractmethod
    def commit(self, manifest: bytes, parts: dict[str, int]) -> None:
        """Put the new archive in place of the old."""

    @abstractmethod
    def abort(self) -> None:
        """Remove what was written, unless the commit took effect after all."""


class ContainerReader(ABC):
    """The files of an archive that is being read."""

    url: str
    manifest: bytes
    threads: int
    remote: bool
    maps: bool
    location: Location | None = None
    """Where the archive is, unless it is in a caller's file object."""

    @property
    def requests_per_thread(self) -> int:
        return (
            self.location.storage.requests_per_thread if self.location and self.threads > 1 else 1
        )

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[Source]:
        """Open a part, or raise FileNotFoundError."""

    def is_replaced(self) -> bool:
        """Whether `manifest` is no longer the archive's."""
        return False

    def other_files(self, parts: Collection[str]) -> list[str]:
        """Return the user's files that a new archive at the same path would take away."""
        return []

    def close(self) -> None:  # noqa: B027
        """Release what is held open."""
