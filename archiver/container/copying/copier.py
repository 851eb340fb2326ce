"""Copy an archive chunk by chunk, verifying on the way and unpickling nothing."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

from archiver.container.copying.layout import Layout, Part, grouped
from archiver.container.copying.nearby import ChunkSupply
from archiver.container.copying.server_copy import copy_on_server, copy_parts
from archiver.container.copying.server_parts import ServerParts
from archiver.container.encryption.envelope import Audience
from archiver.container.files.base import ContainerReader, ContainerWriter
from archiver.container.files.directory import DirectoryReader
from archiver.container.files.opening import open_location
from archiver.container.format.chunk_codec import FAST, STRONG, ChunkCodec, EncodedChunk
from archiver.container.format.manifest import Manifest
from archiver.container.format.records import Chunk
from archiver.container.read.reader import ArchiveReader
from archiver.container.signing.keys import PrivateKey
from archiver.container.write.part_plans import Entry, PartPlan
from archiver.container.write.plans import Piece
from archiver.container.write.writer import ArchiveWriter
from archiver.errors import ArchiveError, ArchiveNotFoundError
from archiver.runtime.progress import Meter
from archiver.storage.base import Location


def copy_archive(
    reader: ArchiveReader,
    target: ContainerWriter,
    level: int | None,
    keep_compression: bool,
    meter: Meter,
    manifest: Manifest,
    *,
    base: Location | None = None,
    in_place: bool = False,
    to: Audience | None = None,
    key: PrivateKey | None = None,
) -> None:
    """Write the reader's content, byte for byte, under a new layout.

    Args:
        manifest: The reader's own, or what `revised` made of it.
        in_place: The target is the reader's own path, so its parts can be linked unread.
        to: Encrypts the copy with new keys, so no file of an earlier write can be reused.
        key: Signs an encrypted copy. `revised` has signed any other.
    """
    if to and base:
        warnings.warn(
            f"{target.url} is copied in full, because a copy that encrypts cannot use a base. "
            "Encrypt when you dump, with a base, and then copy the encrypted archive.",
            stacklevel=3,
        )
    place, is_revised = target.location, manifest is not reader.manifest
    keeps_bytes = keep_compression and not to
    codec = ChunkCodec(manifest.codec.algorithm, level, (STRONG if key else FAST) if to else None)
    with ExitStack() as held:
        held.enter_context(closing(meter))
        reader = held.enter_context(reader.pinned([manifest.stream, *manifest.stores]))
        reader.manifest, reader.codec = manifest, manifest.codec
        resumes = place is not None and keeps_bytes and not in_place
        if resumes:
            target.resume_copy_of(manifest)
        writer = held.enter_context(ArchiveWriter(target, codec, meter, None, key, to))
        with writer.aborting():
            is_verbatim = keeps_bytes and reader.key is None
            if is_verbatim and _copy_unread(reader, target, meter, in_place, is_revised):
                writer.end()
                return
            layout, supply = Layout(manifest), ChunkSupply(reader, keep_compression)
            meter.expect(sum(chunk.size for chunk in layout.chunks))
            server = ServerParts(reader, supply, layout, writer.parts)
            if base and not to and (earlier := _open_base(base, reader, target, held)):
                if earlier.container.remote:
                    server.take_from_base(earlier, None if keep_compression else level is not None)
                else:
                    supply.add_base(earlier)
                    # Its chunks may have another level. A disk verifies each leftover anyway.
                    keeps_bytes = keeps_bytes and not (place and place.storage.remote)
            parts = layout.missing_parts()
            if resumes and place and not place.storage.remote:
                supply.add_leftovers(target, parts)
            elif resumes and place and target.copies_from(place):
                server.take_leftovers(target, parts)
            parts = [p if keeps_bytes else p.unnamed() for p in parts]
            _write([p for p in parts if p.numbers[0] not in layout.placed], layout, supply, writer)
        stream, *stores = layout.stores()
        writer.commit_written(stores, stream, manifest.content if to else manifest)


def _copy_unread(
    reader: ArchiveReader, target: ContainerWriter, meter: Meter, in_place: bool, is_revised: bool
) -> bool:
    if in_place:
        origin = reader.container.location
        assert origin is not None
        return target.copies_from(origin) and copy_parts(reader.manifest, origin, target, meter)
    if is_revised and not target.concurrent:  # A server copies a zip whole, with its manifest.
        return False
    return reader.container.remote and copy_on_server(reader, target, meter)


def _open_base(
    base: Location, source: ArchiveReader, target: ContainerWriter, held: ExitStack
) -> ArchiveReader | None:
    """Return None where nothing could be reused. A bad base makes a copy slower, never fail."""
    try:
        found = open_location(base)
        if not isinstance(found, ContainerReader):
            cause = f"{base.url} is not an archive."
        else:
            reader = held.enter_context(closing(ArchiveReader(found)))
            if not (cause := _why_useless(reader, source, target)):
                return reader
    except (OSError, ArchiveError) as error:
        if isinstance(error, ArchiveNotFoundError) and base.url == target.url:
            return None  # This is the first of the copies that replace each other.
        cause = str(error)
    warnings.warn(
        f"{target.url} is copied in full, because its base cannot be used. {cause}", stacklevel=4
    )
    return None


def _why_useless(base: ArchiveReader, source: ArchiveReader, target: ContainerWriter) -> str:
    place, container = target.location, base.container
    if base.codec.algorithm != source.codec.algorithm:
        return "Only one of the two archives is signed, so their digests cannot be compared."
    if not container.remote:
        is_upload = place and place.storage.remote and not source.container.remote
        return f"{base.url} is not on the target's server." if is_upload else ""
    if isinstance(container, DirectoryReader) and target.copies_from(container.location):
        return ""
    return "A base on a server must be a directory on the same S3 server, as must the target."


def _write(parts: list[Part], layout: Layout, supply: ChunkSupply, writer: ArchiveWriter) -> None:
    records: list[list[Chunk]] = [[] for _ in parts]

    def entries(part: Part, written: list[Chunk]) -> Iterator[Entry]:
        for chunks in grouped([layout.chunks[number] for number in part.numbers]):
            group = _Group(supply, chunks)
            for index, chunk in enumerate(chunks):
                yield written, Piece(chunk.size, partial(group.take, index), chunk.width)

    def most_bytes(part: Part) -> int:
        """S3 sizes an upload's pieces by this, and the copy may be stored raw."""
        sizes = (layout.chunks[number].size for number in part.numbers)
        return part.size if supply.keeps_compression else sum(sizes)

    writer.parts.write_planned(
        [
            PartPlan(entries(part, written), most_bytes(part), name=part.name, is_share=True)
            for part, written in zip(parts, records)
        ]
    )
    for part, written in zip(parts, records):
        layout.placed.update(zip(part.numbers, written))


class _Group:
    """Chunks that are read together when the first is wanted: on a server, in one request."""

    def __init__(self, supply: ChunkSupply, chunks: list[Chunk]) -> None:
        self._supply, self._chunks = supply, chunks
        self._read: dict[int, EncodedChunk] = {}
        self._reading = threading.Lock()

    def take(self, index: int) -> EncodedChunk:
        with self._reading:
            if index not in self._read:
                self._read = dict(enumerate(self._supply.read(self._chunks)))
            return self._read.pop(index)
