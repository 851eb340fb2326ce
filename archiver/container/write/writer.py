"""One write of an archive, from the first part to the commit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from archiver.container.files.base import ContainerWriter
from archiver.container.files.opening import Format, check_format, open_target
from archiver.container.format import compression as zstd
from archiver.container.format import digests, manifest
from archiver.container.format.records import Store, StorePlan
from archiver.container.signing import signatures
from archiver.container.signing.keys import PrivateKey
from archiver.container.write import reuse
from archiver.container.write.parts import PartWriter
from archiver.container.write.unordered import UnorderedWriter
from archiver.errors import ArchiveError, UnpicklableError, storage_errors
from archiver.runtime.progress import Meter, Progress
from archiver.storage import StorageOptions, locate
from archiver.storage.base import Location


class ArchiveWriter:
    """Any failure aborts the write, and leaves what was at the path."""

    def __init__(
        self,
        target: ContainerWriter,
        level: int | None,
        meter: Meter,
        algorithm: str = digests.DEFAULT,
        base: Location | None = None,
        key: PrivateKey | None = None,
    ) -> None:
        self.url = target.url
        self.stores: list[Store] = []
        self.algorithm = algorithm
        self._target, self._meter, self._key = target, meter, key
        self._parts = PartWriter(target, algorithm, level, meter)
        self._base, self._level = base, level
        self._ended = False

    @property
    def write_id(self) -> str:
        return self._target.write_id

    @property
    def nbytes(self) -> int:
        """The size of the parts that are finished."""
        return sum(self._parts.parts.values())

    def begin(self) -> None:
        with self.aborting():
            self._target.begin()
            if self._base:
                self._parts.base = reuse.open_base(
                    self._base, self._target, self.algorithm, self._level is not None
                )

    def adopt(self, stores: Iterable[Store], parts: dict[str, int]) -> None:
        """Add stores whose parts other processes have written under this write id."""
        self.stores += stores
        self._parts.parts.update(parts)

    def write(self, plans: Iterable[StorePlan]) -> None:
        """Add stores. On return, their buffers may change."""
        with self.aborting():
            self.stores += self._write(list(plans), last=False)

    def commit(
        self,
        plans: Iterable[StorePlan],
        stream: StorePlan,
        content: dict[str, Any] | manifest.Manifest,
    ) -> None:
        """Add the last stores and the stream, and commit.

        `content` is the fields that only the pickler knows, or the manifest that is being copied.
        """
        with self.aborting():
            *stores, written = self._write([*plans, stream], last=True)
            self.stores += stores
            if isinstance(content, manifest.Manifest):
                encoded, records = content.content_bytes, content.signatures
            else:
                encoded = manifest.encode_content(content, self.algorithm, written, self.stores)
                records = [signatures.record(encoded, self._key)] if self._key else []
            parts = dict(sorted(self._parts.parts.items()))
            write_id = self._target.write_id
            data = manifest.encode(encoded, write_id, parts, written, self.stores, records)
            manifest.check_limits(data, self.url, UnpicklableError)
            self._target.commit(data, parts)
            self._ended = True
        reuse.remember(write_id, self._parts.revisions)
        self._meter.close()

    def _write(self, plans: list[StorePlan], *, last: bool) -> list[Store]:
        if not any(plan.write for plan in plans):
            return self._parts.write(plans, last=last)
        outlet = UnorderedWriter(
            self._target, self._parts, self.algorithm, self._level, self._meter
        )
        with closing(outlet):
            made = [Store(p.kind, p.meta, p.write(outlet)) if p.write else None for p in plans]
        rest = iter(self._parts.write([plan for plan in plans if not plan.write], last=last))
        return [store or next(rest) for store in made]

    def abort(self) -> None:
        if self._ended:
            return
        self._ended = True
        self._meter.close()
        self._parts.abort()
        with suppress(OSError, ArchiveError):  # The first failure is the one to report.
            self._target.abort()

    @contextmanager
    def aborting(self) -> Iterator[None]:
        try:
            with storage_errors(self.url, "write the archive"):
                yield
        except BaseException:
            self.abort()
            raise


@dataclass(frozen=True)
class WriteOptions:
    """The options of `dump` that say how an archive is written."""

    format: Format | None = None
    compression: str | None = None
    durable: bool = True
    progress: Progress = False
    storage_options: StorageOptions = None
    key: PrivateKey | None = None

    def __post_init__(self) -> None:
        check_format(self.format)
        zstd.parse_level(self.compression)

    def open(self, path: Any, base: Any = None) -> ArchiveWriter:
        """Return a writer that has not begun, or refuse the options or the path."""
        level, meter = zstd.parse_level(self.compression), Meter(self.progress, "Saving")
        earlier = None
        if base is not None:
            earlier = locate(base, self.storage_options if "://" in str(base) else None)
        target = open_target(path, self.format, self.storage_options, durable=self.durable)
        algorithm = digests.SIGNED if self.key else digests.DEFAULT
        return ArchiveWriter(target, level, meter, algorithm, earlier, self.key)
