"""Walk an object into a `Snapshot`. Nothing here touches the archive's storage.

Every way of saving starts here, so a check that is added to `Planner` guards them all.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from archiver import limits
from archiver.codecs.core import packages
from archiver.codecs.core.saver import NestedArchive, Saver
from archiver.container.format.records import Content, DumpEnd, Metadata
from archiver.container.write.plans import StorePlan, cut
from archiver.container.write.unordered import Plan
from archiver.errors import UnpicklableError, printable
from archiver.pickling.load.contents import open_nested
from archiver.pickling.load.loading import untrusted_names
from archiver.pickling.parse import nesting
from archiver.pickling.save.options import DumpOptions
from archiver.pickling.save.places import find_failure
from archiver.pickling.save.snapshot import Snapshot
from archiver.pickling.save.stream import StreamPickler
from archiver.runtime.gc_pause import gc_paused
from archiver.version import VERSION

MIN_BYTES = 64 << 10


def dump(obj: Any, path: Any, options: DumpOptions, base: Any = None) -> None:
    """Plan and write one object. A path that cannot be written is refused before the walk."""
    with options.writer(path, base) as writer, plan(obj, writer.url, options.metadata) as snapshot:
        snapshot.write(writer)


@contextmanager
def plan(obj: Any, url: str, metadata: Metadata, *, is_nested: bool = False) -> Iterator[Snapshot]:
    """Yield an object's snapshot. Write it or detach it before the block ends."""
    planner = Planner(url, metadata, is_nested=is_nested)
    with gc_paused(), closing(planner), planner.walk(obj) as stores:
        yield planner.snapshot(stores)


class Planner:
    """Adds objects to one stream, with one memo. `plan` is the short form for one object."""

    def __init__(
        self,
        url: str,
        metadata: Metadata,
        protocol: int = 5,
        min_bytes: int = MIN_BYTES,
        is_nested: bool = False,
    ) -> None:
        self._saver = Saver(url, min_bytes, _dump_nested, is_nested)
        self._stream = StreamPickler(self._saver, protocol)
        self._metadata = metadata
        self._dumps: list[DumpEnd] = []

    @contextmanager
    def walk(self, obj: Any) -> Iterator[list[Plan]]:
        """Add an object to the stream. Yield its stores, which are valid until the block ends."""
        with gc_paused(), self._saver.cleanup:
            try:
                self._stream.dump(obj)
                stores = self._saver.end_walk()
            except MemoryError:
                raise
            except Exception as error:
                raise self._explain(obj, error) from error
            self._dumps.append(DumpEnd(len(self._stream.file.data), len(self._saver.views)))
            try:
                yield stores
            finally:
                stores.clear()  # Freed during the pause, they are never seen by the collector.

    @gc_paused()
    def snapshot(self, stores: list[Plan]) -> Snapshot:
        """End the stream, and refuse one that would not load. `stores` are not yet written."""
        saver, data = self._saver, self._stream.file.data
        limits.UNUSED_SLOTS.check(saver.object_slots - len(data), saver.url, UnpicklableError)
        try:
            nesting.check_pickler(self._stream, data)
        except nesting.TooDeepError:
            raise UnpicklableError(limits.TUPLE_DEPTH.message(saver.url)) from None
        content = Content(
            metadata=self._metadata,
            created="",
            writer={"archiver": VERSION, "python": sys.version.split()[0]},
            names=sorted(self._stream.names),
            packages=packages.describe(self._stream.modules | saver.modules),
            dumps=self._dumps,
            views=saver.views,
        )
        stream = StorePlan("stream", {}, len(data), cut(data, is_private=True), True)
        return Snapshot(stores, stream, content, data)

    def close(self) -> None:
        """Drop every reference to the objects now, without waiting for the garbage collector."""
        self._stream.forget()
        self._saver.views = []

    def _explain(self, obj: Any, error: Exception) -> UnpicklableError:
        url = self._saver.url
        if isinstance(error, RecursionError):
            return UnpicklableError(
                f"{url}: the object is nested too deeply to be saved, or its __reduce__ never "
                "ends. Flatten it, or raise sys.setrecursionlimit."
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
                    "A lambda, or a local class or function, is saved with all that it refers to. "
                    "Define it at the top level of the script or of a module."
                )
        cause = printable(error, 400).rstrip(".")
        return UnpicklableError(f"{url}: cannot save {what}: {cause}. {remedy}")


def _dump_nested(value: Any, where: str) -> NestedArchive:
    file = io.BytesIO()
    try:
        with (
            DumpOptions().writer(file) as writer,
            plan(value, writer.url, {}, is_nested=True) as snapshot,
        ):
            snapshot.write(writer)
    except UnpicklableError as error:
        raise UnpicklableError(f"{where}, {str(error).partition(': ')[2]}") from error
    with closing(open_nested("", data := file.getvalue())) as contents:
        manifest, names = contents.manifest, untrusted_names(contents)
    assert manifest is not None
    # A load goes only one archive deep, so that a small file cannot expand without end.
    if any(store.kind == "table" or store.meta.get("nested") for store in manifest.stores):
        raise UnpicklableError(
            f"{where}, there is a Table, or a dask array of objects or with a mask, and these "
            "cannot be nested. Collect or compute the inner one first."
        )
    return NestedArchive(data, names, list(manifest.content.packages))
