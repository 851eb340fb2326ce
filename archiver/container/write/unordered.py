"""Write chunks in any order, for work that has its own scheduler, such as a dask graph."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from archiver.container.format.records import OWN_PART_BYTES, Chunk
from archiver.container.write.parts import PartWriter
from archiver.container.write.plans import StorePlan
from archiver.container.write.remote import RemoteParts, RemotePartWriter, unique_prefix
from archiver.errors import UsageError, storage_errors
from archiver.runtime.latch import Latch
from archiver.runtime.progress import Meter


class UnorderedWriter:
    """Any thread may write. The new parts are added to those of `owner`."""

    def __init__(self, owner: PartWriter, remote: RemotePartWriter | None) -> None:
        self.url = owner.destination.url
        self.remote = remote
        """The handle for other processes, if they can write to this archive."""
        self._owner, self._destination, self._meter = owner, owner.destination, owner.meter
        self._shared, self._turn = self._part_writer(), threading.Lock()
        self._closed, self._process = False, os.getpid()
        self._writing: dict[Latch, int] = {}
        """The end of each write that is under way, with its thread."""

    def preallocate(self, size: int) -> None:
        """Announce that about `size` bytes will be written."""
        self._meter.expect(size)
        self._destination.preallocate(size)

    def write(self, plan: StorePlan, expected: int) -> Sequence[Chunk]:
        """Write pieces for which `expected` bytes were announced. `flush` completes the result."""
        assert plan.size is not None
        with self._while_open(), storage_errors(self.url, "write the archive"):
            if self._destination.concurrent and plan.size >= OWN_PART_BYTES:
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

    def adopt(self, written: RemoteParts, expected: int = 0) -> Sequence[Chunk]:
        """Add the parts that another process wrote to the archive, and return their chunks."""
        self._owner.parts.update(written.sizes)
        self._meter.advance(sum(chunk.size for chunk in written.chunks), expected)
        return written.chunks

    def flush(self) -> None:
        with self._turn:
            self._shared.write([], last=True)
            self._merge(self._shared)

    def close(self) -> None:
        """Wait for the writes under way, and refuse more: a failed graph leaves tasks running."""
        if os.getpid() != self._process:
            return
        self._closed = True
        for ended, thread in self._writing.copy().items():
            if thread != threading.get_ident():  # Ctrl-C can leave this thread's own write listed.
                ended.wait()
        self._shared.abort()

    def _part_writer(self) -> PartWriter:
        writer = PartWriter(self._destination, self._owner.codec, Meter(), unique_prefix())
        writer.base = self._owner.base
        return writer

    def _merge(self, writer: PartWriter) -> None:
        self._owner.parts.update(writer.parts)
        self._owner.revisions.update(writer.revisions)

    @contextmanager
    def _while_open(self) -> Iterator[None]:
        ended = Latch()
        self._writing[ended] = threading.get_ident()
        try:
            if self._closed or os.getpid() != self._process:
                raise UsageError(
                    f"{self.url}: the dump has ended or belongs to another process, so this task "
                    "cannot write to it. Dump the object again."
                )
            yield
        finally:
            ended.set()
            del self._writing[ended]


class UnorderedPlan(NamedTuple):
    """A store whose codec writes the chunks itself, or has had other processes write them."""

    kind: str
    meta: Mapping[str, Any]
    write: Callable[[UnorderedWriter], Sequence[Chunk]]
    """Returns the chunks in the store's order. It may complete `meta`."""
    size: None = None


Plan = StorePlan | UnorderedPlan
