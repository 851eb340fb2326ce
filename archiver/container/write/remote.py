"""Let another process, such as a rank or a Dask worker, write parts of an archive.

The process that commits gives out a `RemotePartWriter`, and gets a `RemoteParts` back.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from archiver.container.encryption.envelope import ArchiveKey
from archiver.container.files.base import PartFolder
from archiver.container.format.chunk_codec import ChunkCodec
from archiver.container.format.records import Chunk
from archiver.container.write import reuse
from archiver.container.write.parts import PartWriter
from archiver.container.write.plans import StorePlan
from archiver.errors import StorageError, storage_errors
from archiver.runtime.progress import Meter
from archiver.runtime.threads import run_all
from archiver.storage.base import Access, Location


class RemoteParts(NamedTuple):
    """What another process wrote for one plan."""

    chunks: Sequence[Chunk]
    sizes: dict[str, int]
    """The size of each part that the chunks are in."""


class RemotePartWriter(NamedTuple):
    """All that another process needs to write parts of an archive. It can be pickled."""

    location: Location | None
    """None while it travels to a process that has its own path and credentials for the archive."""
    write_id: str
    codec: ChunkCodec
    access: Access | None
    base_key: ArchiveKey | None = None
    """That of an encrypted base. New chunks need no key: each gets its own."""

    def at(self, location: Location | None) -> RemotePartWriter:
        return self._replace(location=location)

    def write(self, plans: Iterable[StorePlan], base: Location | None = None) -> list[RemoteParts]:
        """Write and sync stores. Each call uses new names, so a task may safely run twice.

        Args:
            base: An earlier archive, whose unchanged parts are reused.
        """
        location = self.location
        assert location is not None
        folder = _Folder(location, self)
        writer = PartWriter(folder, self.codec, Meter(), unique_prefix())
        try:
            with storage_errors(location.url, "write this process's share of the archive"):
                keys = [self.base_key] if self.base_key else []
                if base and (keys or not self.codec.outer_algorithm):
                    writer.base = reuse.open_base(base, folder, self.codec, keys)
                stores = writer.write(plans, last=True)
                if not location.storage.remote:  # Only this machine can sync what it wrote.
                    paths, storage = [*map(location.child, writer.parts)], location.storage
                    syncs = (partial(storage.sync, path, flush=False) for path in paths[1:])
                    run_all(syncs, storage.threads)
                    if paths:
                        storage.sync(paths[0])
        except StorageError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            raise StorageError(
                f"{location.url}: a worker does not see the archive's folder. Dump to a URL, "
                "or to a disk that every worker has at the same path."
            ) from error
        finally:
            writer.abort()
        reuse.remember(self.write_id, writer.revisions)
        return [
            RemoteParts(store.chunks, {each.part: writer.parts[each.part] for each in store.chunks})
            for store in stores
        ]


def unique_prefix() -> str:
    """Return a prefix for the names of parts that no other writer uses."""
    return f"{os.urandom(6).hex()}-"


class _Folder(PartFolder):
    """A write id's folder, which the committing process has made and will clean up."""

    def __init__(self, location: Location, handle: RemotePartWriter) -> None:
        self.location: Location = location
        self.url, self.write_id, self.threads = (
            location.url,
            handle.write_id,
            location.storage.threads,
        )
        self.access = handle.access
