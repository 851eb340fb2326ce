"""The options of `dump`, checked once, and the writer that they describe."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from archiver.container.encryption.envelope import Audience
from archiver.container.files.base import ContainerWriter
from archiver.container.files.opening import Format, check_format, open_for_writing
from archiver.container.format.chunk_codec import FAST, STRONG, ChunkCodec
from archiver.container.format.compression import parse_level
from archiver.container.format.records import Metadata
from archiver.container.signing.keys import PrivateKey
from archiver.container.write.writer import ArchiveWriter
from archiver.runtime.progress import Meter, Progress
from archiver.storage import StorageOptions, locate_base
from archiver.storage.base import Location


@dataclass(frozen=True, kw_only=True)
class DumpOptions:
    format: Format | None = None
    metadata: Metadata = field(default_factory=dict)
    compression: str | None = None
    key: PrivateKey | None = None
    audience: Audience | None = None
    durable: bool = True
    progress: Progress = False
    storage_options: StorageOptions = None

    def __post_init__(self) -> None:
        check_format(self.format)
        parse_level(self.compression)

    def container(self, path: Any) -> ContainerWriter:
        """Choose the container for a path, or refuse the path. Nothing is written yet."""
        return open_for_writing(
            path, self.format, self.storage_options, durable=self.durable, remove_old=_remove_old
        )

    def writer(self, path: Any, base: Any = None) -> ArchiveWriter:
        """Return a writer that has not begun. `path` may also be a `ContainerWriter`."""
        algorithm, level = STRONG if self.key else FAST, parse_level(self.compression)
        codec = ChunkCodec(algorithm, level, algorithm if self.audience else None)
        meter = Meter(self.progress, "Saving")
        base = locate_base(base, self.storage_options)
        container = path if isinstance(path, ContainerWriter) else self.container(path)
        return ArchiveWriter(container, codec, meter, base, self.key, self.audience)


def _remove_old(location: Location) -> None:
    from archiver.pickling.formats.graphlab import removal

    removal.remove(location)
