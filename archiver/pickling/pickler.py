"""`Pickler`: dump one object or several into an archive, and commit them together."""

from __future__ import annotations

import os
import pickle
import sys
import time
import warnings
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from archiver.codecs import packages
from archiver.codecs.saver import Saver
from archiver.container import compression as zstd
from archiver.container.collector import collector_paused
from archiver.container.opening import Format, open_target
from archiver.container.progress import Meter, Progress
from archiver.container.stores import StorePlan, cut
from archiver.container.writer import Writer
from archiver.errors import UnpicklableError, UsageError, printable
from archiver.pickling.metadata import checked_metadata
from archiver.pickling.places import find_failure
from archiver.pickling.stream import StreamPickler
from archiver.storage import PathOrFile, StorageOptions
from archiver.version import VERSION

_OLDEST_PROTOCOL = 4
"""Older protocols cannot name nested classes, nor hold more than 4 GiB."""


class Pickler:
    """Write objects in turn, with one memo, and commit them all on `close`.

    Until then, and after any failure, the path holds what it held before. `protocol` is passed to
    objects' `__reduce_ex__`; anything below 4 means 4. Bytes below `min_bytes_to_save` may stay in
    the pickle stream. The other options are those of `dump`.
    """

    def __init__(
        self,
        path: PathOrFile,
        protocol: int | None = -1,
        min_bytes_to_save: int = 64 << 10,
        *,
        format: Format | None = None,
        metadata: Mapping[str, Any] | None = None,
        compression: str | None = None,
        durable: bool = True,
        progress: Progress = False,
        storage_options: StorageOptions = None,
    ) -> None:
        self._open = self._failed = False
        if not isinstance(min_bytes_to_save, int | float) or min_bytes_to_save < 0:
            raise UsageError(f"min_bytes_to_save={min_bytes_to_save!r} is not a size in bytes.")
        self._saver = Saver(min_bytes_to_save)
        self._stream = StreamPickler(self._saver, _checked_protocol(protocol))
        self._metadata = checked_metadata(metadata)
        self._dumps: list[dict[str, int]] = []
        level, meter = zstd.parse_level(compression), Meter(progress, "Saving")
        target = open_target(path, format, storage_options, durable=durable)
        self._saver.url = target.url
        self._writer, self._process = Writer(target, level, meter), os.getpid()
        self._writer.begin()
        self._open = True

    def dump(self, obj: Any) -> None:
        """Add an object. On return, the caller may change it. A failure aborts the archive."""
        self._add(obj, commit=False)

    def close(self) -> None:
        """Commit. Closing again does nothing."""
        if self._failed:
            self._failed = False
            raise UsageError(
                f"{self._writer.url}: nothing was saved, because a dump failed. Start again "
                "with a new Pickler."
            )
        if self._open:
            try:
                self._commit([])
            finally:
                self._end()

    def _add(self, obj: Any, *, commit: bool) -> None:
        if not self._open:
            state = "aborted by a failed dump" if self._failed else "closed"
            raise UsageError(f"{self._writer.url}: this Pickler is {state}. Use a new one.")
        try:
            with self._saver.cleanup:
                plans = self._walk(obj)
                if commit:
                    self._commit(plans)
                    self._end()
                else:
                    self._writer.write(plans)
        except BaseException:
            self._failed = True
            self._end()
            raise

    @collector_paused()
    def _walk(self, obj: Any) -> list[StorePlan]:
        try:
            self._stream.dump(obj)
        except MemoryError:
            raise
        except Exception as error:
            raise self._explain(obj, error) from error
        plans = self._saver.end_walk()
        ends = {"stream_end": len(self._stream.file.data), "views_end": len(self._saver.views)}
        self._dumps.append(ends)
        return plans

    def _explain(self, obj: Any, error: Exception) -> UnpicklableError:
        url = self._writer.url
        if isinstance(error, RecursionError):
            return UnpicklableError(
                f"{url}: the object is nested too deeply to be saved, or reduces to itself. "
                "Flatten it, or raise sys.setrecursionlimit."
            )
        found = find_failure(obj, self._stream.reducer_override)
        what = "the object"
        if found:
            place, cls = found
            what = f"the {cls.__name__} at {place}" if place else f"this {cls.__name__}"
        return UnpicklableError(
            f"{url}: cannot save {what}: {printable(error, 400).rstrip('.')}. Leave it out, or "
            "give the class that holds it a __getstate__ that does."
        )

    def _commit(self, plans: list[StorePlan]) -> None:
        data = self._stream.file.data
        content = {
            "metadata": self._metadata,
            "created": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "writer": {"archiver": VERSION, "python": sys.version.split()[0]},
            "requires": [],
            "names": sorted(self._stream.names),
            "packages": packages.describe(self._stream.modules),
            "dumps": self._dumps,
            "views": self._saver.views,
        }
        self._writer.commit(plans, StorePlan("stream", {}, len(data), cut(data), True), content)

    def _end(self) -> None:
        self._open = False
        self._writer.abort()  # Does nothing after a commit.
        self._stream.forget()

    def __enter__(self) -> Pickler:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._failed = False
            self._end()

    def __del__(self) -> None:
        if getattr(self, "_open", False) and self._process == os.getpid():
            self._end()
            warnings.warn(
                f"{self._writer.url}: a Pickler was never closed, so nothing was saved. Call "
                "close(), or use a with block.",
                RuntimeWarning,
                stacklevel=2,
            )


def dump_one(obj: Any, path: PathOrFile, **options: Any) -> None:
    """Dump and commit in one step, which spares the copy that keeps small stores for `close`."""
    with Pickler(path, **options) as pickler:
        pickler._add(obj, commit=True)


def _checked_protocol(protocol: int | None) -> int:
    if protocol is None or (isinstance(protocol, int) and protocol < 0):
        return pickle.HIGHEST_PROTOCOL
    if not isinstance(protocol, int) or protocol > pickle.HIGHEST_PROTOCOL:
        raise UsageError(f"protocol={protocol!r} is unknown. Use -1, for the highest.")
    return max(protocol, _OLDEST_PROTOCOL)
