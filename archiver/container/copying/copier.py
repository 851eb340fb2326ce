"""Copy an archive chunk by chunk, verifying on the way and unpickling nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

from archiver.container.files.base import ContainerWriter
from archiver.container.format.chunk_codec import EncodedChunk
from archiver.container.format.manifest import Manifest
from archiver.container.format.records import CHUNK_BYTES, OWN_PART_BYTES, Chunk, Store
from archiver.container.read.reader import ArchiveReader
from archiver.container.write.plans import Piece, StorePlan
from archiver.container.write.writer import ArchiveWriter
from archiver.runtime.progress import Meter


def copy_archive(
    reader: ArchiveReader,
    target: ContainerWriter,
    level: int | None,
    keep_compression: bool,
    meter: Meter,
    signed: Manifest | None = None,
) -> None:
    """Write the reader's content, byte for byte, under a new layout.

    `signed` is its manifest with new signatures, from a caller that has just verified every chunk
    and is writing to the reader's own path.
    """
    manifest = signed or reader.manifest
    with closing(meter), reader.pinned([manifest.stream, *manifest.stores]) as reader:
        source = _Chunks(reader, keep_compression)
        writer = ArchiveWriter(target, manifest.codec._replace(level=level), meter)
        writer.begin()
        if keep_compression and _copy_unread(reader, target, writer, meter, signed):
            return
        writer.commit(map(source.plan, manifest.stores), source.plan(manifest.stream), manifest)


def _copy_unread(
    reader: ArchiveReader,
    target: ContainerWriter,
    writer: ArchiveWriter,
    meter: Meter,
    signed: Manifest | None,
) -> bool:
    if not (signed or reader.container.remote):
        return False
    from archiver.container.copying.server_copy import copy_on_server, copy_parts

    with writer.aborting():
        if signed:
            origin = reader.container.location
            assert origin is not None
            return target.copies_from(origin) and copy_parts(signed, origin, target, meter)
        return copy_on_server(reader, target, meter)


class _Chunks:
    def __init__(self, reader: ArchiveReader, keep_compression: bool) -> None:
        self._reader, self._keep = reader, keep_compression
        small = (store for store in reader.manifest.stores if store.nbytes < OWN_PART_BYTES)
        self._small = self._read_ahead([chunk for store in small for chunk in store.chunks])

    def plan(self, store: Store) -> StorePlan:
        is_small = store.nbytes < OWN_PART_BYTES and store is not self._reader.manifest.stream
        pieces = self._small_pieces(store) if is_small else self._pieces(store.chunks)
        return StorePlan(store.kind, store.meta, store.nbytes, pieces)

    def _small_pieces(self, store: Store) -> Iterator[Piece]:
        for chunk in store.chunks:
            yield Piece(chunk.size, next(self._small), chunk.width)

    def _read_ahead(self, chunks: Sequence[Chunk]) -> Iterator[EncodedChunk]:
        """Read small chunks many at a time: on a server, each read is a round trip."""
        for batch in _batches(chunks):
            yield from self._reader.read_encoded(batch, self._keep)

    def _pieces(self, chunks: Sequence[Chunk]) -> Iterator[Piece]:
        for batch in _batches(chunks):
            if len(batch) == 1:
                yield Piece(batch[0].size, partial(self._read_one, batch[0]), batch[0].width)
                continue
            for chunk, packed in zip(batch, self._reader.read_encoded(batch, self._keep)):
                yield Piece(chunk.size, packed, chunk.width)

    def _read_one(self, chunk: Chunk) -> EncodedChunk:
        return self._reader.read_encoded([chunk], self._keep)[0]


def _batches(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    batch: list[Chunk] = []
    size = 0
    for chunk in chunks:
        if batch and (
            size + chunk.size > CHUNK_BYTES or max(chunk.size, batch[-1].size) >= OWN_PART_BYTES
        ):
            yield batch
            batch, size = [], 0
        batch.append(chunk)
        size += chunk.size
    if batch:
        yield batch
