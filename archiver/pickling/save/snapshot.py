"""`Snapshot`: an object that has been walked and checked, and is ready to be written."""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any

from archiver.container.format.records import Content
from archiver.container.write.plans import StorePlan
from archiver.container.write.unordered import Plan
from archiver.container.write.writer import ArchiveWriter
from archiver.pickling.parse.object_limit import warn_if_refused
from archiver.pickling.save.host_copy import HostCopy
from archiver.runtime.gc_pause import transferring


@dataclass(frozen=True)
class Snapshot:
    """Only `Planner` makes one, so every snapshot has passed all of its checks."""

    stores: list[Plan]
    """These refer to the object's own memory, unless the snapshot is detached."""
    stream: StorePlan
    content: Content
    opcodes: bytearray
    """The bytes of `stream`."""

    def detach(self, memory: HostCopy) -> Snapshot:
        """Copy the bulk data aside, so that the object may change while it is being written."""
        with transferring([plan.size for plan in self.stores]):
            return replace(self, stores=memory.capture(self.stores))

    def write(self, writer: ArchiveWriter, created: datetime | None = None, **fields: Any) -> None:
        """Write and commit, or else abort. `fields` are optional ones of `Content`."""
        time = f"{created or datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%S.%fZ}"
        with transferring([plan.size for plan in self.stores]):
            content = replace(self.content, created=time, **fields)
            stream = writer.commit(self.stores, self.stream, content)
        warn_if_refused(self.opcodes, stream.stored_nbytes, writer.url)
