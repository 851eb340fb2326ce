"""One write of an archive, from the first part to the commit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from archiver.container import digests, manifest
from archiver.container.base import Target
from archiver.container.parts import PartWriter
from archiver.container.progress import Meter
from archiver.container.stores import Store, StorePlan
from archiver.errors import ArchiveError, storage_errors


class Writer:
    """Any failure aborts the write, and leaves what was at the path."""

    def __init__(
        self, target: Target, level: int | None, meter: Meter, algorithm: str = digests.DEFAULT
    ) -> None:
        self.url = target.url
        self.stores: list[Store] = []
        self._target, self._meter, self._algorithm = target, meter, algorithm
        self._parts = PartWriter(target, algorithm, level, meter)
        self._ended = False

    def begin(self) -> None:
        with self._aborting():
            self._target.begin()

    def write(self, plans: Iterable[StorePlan]) -> None:
        """Add stores. On return, their buffers may change."""
        with self._aborting():
            self.stores += self._parts.write(plans)

    def commit(
        self,
        plans: Iterable[StorePlan],
        stream: StorePlan,
        content: dict[str, Any] | manifest.Manifest,
    ) -> None:
        """Add the last stores and the stream, and commit.

        `content` is the fields that only the pickler knows, or the manifest that is being copied.
        """
        with self._aborting():
            *stores, written = self._parts.write(plans, stream)
            self.stores += stores
            if isinstance(content, manifest.Manifest):
                encoded, signatures = content.content_bytes, content.signatures
            else:
                encoded = manifest.encode_content(content, self._algorithm, written, self.stores)
                signatures = []
            parts = dict(sorted(self._parts.parts.items()))
            write_id = self._target.write_id
            data = manifest.encode(encoded, write_id, parts, written, self.stores, signatures)
            if len(data) > manifest.MAX_BYTES:
                raise ArchiveError(
                    f"{self.url}: {len(self.stores)} stores are more than a manifest can list. "
                    "Stack the small arrays into larger ones, or use several archives."
                )
            self._target.commit(data, parts)
            self._ended = True
        self._meter.close()

    def abort(self) -> None:
        if self._ended:
            return
        self._ended = True
        self._meter.close()
        self._parts.abort()
        with suppress(OSError, ArchiveError):  # The first failure is the one to report.
            self._target.abort()

    @contextmanager
    def _aborting(self) -> Iterator[None]:
        try:
            with storage_errors(self.url, "write the archive"):
                yield
        except BaseException:
            self.abort()
            raise
