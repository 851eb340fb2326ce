"""Walk objects into a stream and store plans. Nothing here touches storage."""

from __future__ import annotations

import sys
from datetime import datetime, timezone
from typing import Any

from archiver import limits
from archiver.codecs.core import packages
from archiver.codecs.core.saver import Saver
from archiver.container.format.records import StorePlan, cut
from archiver.errors import UnpicklableError, printable
from archiver.pickling.parse import nesting
from archiver.pickling.save.metadata import checked_metadata
from archiver.pickling.save.places import find_failure
from archiver.pickling.save.stream import StreamPickler
from archiver.runtime.gc_pause import gc_paused
from archiver.version import VERSION

MIN_BYTES = 64 << 10


class Planner:
    def __init__(self, metadata: Any, protocol: int = 5, min_bytes: int = MIN_BYTES) -> None:
        self.saver = Saver(min_bytes)
        self._stream = StreamPickler(self.saver, protocol)
        self._metadata = checked_metadata(metadata)
        self._dumps: list[dict[str, int]] = []

    @gc_paused()
    def walk(self, obj: Any) -> list[StorePlan]:
        """Add an object to the stream. Its plans hold until `saver.cleanup` is closed."""
        try:
            self._stream.dump(obj)
            plans = self.saver.end_walk()
        except MemoryError:
            raise
        except Exception as error:
            raise self._explain(obj, error) from error
        ends = {"stream_end": len(self._stream.file.data), "views_end": len(self.saver.views)}
        self._dumps.append(ends)
        return plans

    def forget(self) -> None:
        self._stream.forget()

    def stream(self) -> StorePlan:
        """Return the plan for the whole stream, unless a load would refuse that."""
        data, url = self._stream.file.data, self.saver.url
        limits.UNUSED_SLOTS.check(self.saver.object_slots - len(data), url, UnpicklableError)
        try:
            with gc_paused():
                nesting.check_pickler(self._stream, data)
        except nesting.TooDeepError:
            raise UnpicklableError(limits.TUPLE_DEPTH.message(url)) from None
        return StorePlan("stream", {}, len(data), cut(data), True)

    def content(self, created: datetime | None = None) -> dict[str, Any]:
        """Return the manifest's fields that only the pickler knows."""
        return {
            "metadata": self._metadata,
            "created": f"{created or datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%S.%fZ}",
            "writer": {"archiver": VERSION, "python": sys.version.split()[0]},
            "requires": [],
            "names": sorted(self._stream.names),
            "packages": packages.describe(self._stream.modules | self.saver.modules),
            "dumps": self._dumps,
            "views": self.saver.views,
        }

    def _explain(self, obj: Any, error: Exception) -> UnpicklableError:
        url = self.saver.url
        if isinstance(error, RecursionError):
            return UnpicklableError(
                f"{url}: the object is nested too deeply to be saved, or reduces to itself. "
                "Flatten it, or raise sys.setrecursionlimit."
            )
        found = find_failure(obj, self._stream.reduce_again)
        what, remedy = (
            "the object",
            "Leave it out, or give the class that holds it a __getstate__ that does.",
        )
        if found:
            place, cls = found
            what = f"the {cls.__name__} at {place}" if place else f"this {cls.__name__}"
            if ".__globals__[" in place or place.count(".__class__."):
                remedy = (
                    "Code of a script is saved with all that it refers to: move the class or "
                    "function into a module that can be imported."
                )
        cause = printable(error, 400).rstrip(".")
        return UnpicklableError(f"{url}: cannot save {what}: {cause}. {remedy}")
