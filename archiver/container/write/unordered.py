"""Take chunks in any order, for work that has a scheduler of its own, such as a dask graph."""

from __future__ import annotations

import errno
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from archiver.container.files.base import ContainerWriter
from archiver.container.format.records import OWN_PART_BYTES, Chunk, StorePlan
from archiver.container.write.parts import PartWriter
from archiver.container.write.remote import guest_prefix, write_parts
from archiver.errors import StorageError, UsageError, storage_errors
from archiver.runtime.progress import Meter
from archiver.storage.base import Location


class RemotePartWriter(NamedTuple):
    """What another process needs to write parts of an archive. It can be pickled."""

    location: Location
    write_id: str
    algorithm: str
    level: int | None

    def write(self, plan: StorePlan) -> tuple[Sequence[Chunk], dict[str, int]]:
        """Return the chunks' records, and the parts that `UnorderedWriter.adopt` takes."""
        try:
            (store,), parts = write_parts(
                self.location, self.write_id, self.algorithm, [plan], self.level
            )
        except StorageError as error:
            if error.errno != errno.ENOENT:
                raise
            raise StorageError(
                f"{self.location.url}: a worker does not see the archive's folder. Dump to a URL, "
                "or to a disk that every worker has at the same path."
            ) from error
        return store.chunks, parts


class UnorderedWriter:
    """Any thread may write. What is written joins the parts of `owner`."""

    def __init__(
        self,
        target: ContainerWriter,
        owner: PartWriter,
        algorithm: str,
        level: int | None,
        meter: Meter,
    ) -> None:
        self.url = target.url
        self._target, self._owner, self._meter = target, owner, meter
        self._algorithm, self._level = algorithm, level
        self._shared, self._turn = self._part_writer(), threading.Lock()
        self._changed = threading.Condition()
        self._writing, self._closed = 0, False

    @property
    def guest(self) -> RemotePartWriter | None:
        """None if only this process can write: to a zip, or to its own memory."""
        location = self._target.location
        if not (self._target.concurrent and location and location.storage.shared):
            return None
        return RemotePartWriter(location, self._target.write_id, self._algorithm, self._level)

    def preallocate(self, size: int) -> None:
        self._meter.expect(size)
        self._target.preallocate(size)

    def write(self, plan: StorePlan, expected: int) -> Sequence[Chunk]:
        """Write pieces that `expect` counted as so many bytes. `flush` completes their records."""
        assert plan.size is not None
        with self._admitted(), storage_errors(self.url, "write the archive"):
            if self._target.concurrent and plan.size >= OWN_PART_BYTES:
                writer = self._part_writer()
                try:
                    (store,) = writer.write([plan], last=True)
                finally:
                    writer.abort()
                self._merge(writer)
            else:
                with self._turn:
                    (store,) = self._shared.write([plan], last=False)
            self._meter.advance(plan.size, expected)
        return store.chunks

    def adopt(self, parts: dict[str, int], size: int, expected: int) -> None:
        self._owner.parts.update(parts)
        self._meter.advance(size, expected)

    def flush(self) -> None:
        with self._turn:
            self._shared.write([], last=True)
            self._merge(self._shared)

    def close(self) -> None:
        """Wait for the writes under way, and refuse more: a failed graph leaves tasks running."""
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._writing)
        self._shared.abort()

    def _part_writer(self) -> PartWriter:
        writer = PartWriter(self._target, self._algorithm, self._level, Meter(), guest_prefix())
        writer.base = self._owner.base
        return writer

    def _merge(self, writer: PartWriter) -> None:
        self._owner.parts.update(writer.parts)
        self._owner.revisions.update(writer.revisions)

    @contextmanager
    def _admitted(self) -> Iterator[None]:
        with self._changed:
            if self._closed:
                raise UsageError(f"{self.url}: the dump has ended.")
            self._writing += 1
        try:
            yield
        finally:
            with self._changed:
                self._writing -= 1
                self._changed.notify_all()
