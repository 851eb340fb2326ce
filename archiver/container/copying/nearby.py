"""Read a copy's chunks from files on this machine where they are there, and else from the source.

Such a file is a part of the base, or what a killed copy left. Each chunk is verified as it is read,
so these files need not be whole, or even be what their names say.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress

from archiver.container.copying.layout import Part
from archiver.container.files.atomic_file import staging_root
from archiver.container.files.base import ContainerReader, ContainerWriter
from archiver.container.files.write_ids import STAGED, write_ids_in
from archiver.container.format.chunk_codec import EncodedChunk
from archiver.container.format.records import Chunk
from archiver.container.read.reader import ArchiveReader, ChunkReader
from archiver.errors import ArchiveError
from archiver.storage.base import Location, Source, Storage

_ZIP_HEADER = struct.Struct("<4s22xHH")


class ChunkSupply:
    def __init__(self, source: ChunkReader, keep_compression: bool) -> None:
        self._source, self.keeps_compression = source, keep_compression
        self._nearby: list[tuple[ChunkReader, dict[tuple[int, str, int], Chunk]]] = []

    def add_base(self, base: ArchiveReader) -> None:
        stores = (base.manifest.stream, *base.manifest.stores)
        self._nearby.append((base, {c[:3]: c for store in stores for c in store.chunks}))

    def add_leftovers(self, target: ContainerWriter, parts: list[Part]) -> None:
        """Use what earlier copies left at a target on a disk."""
        assert target.location is not None
        storage = target.location.storage
        root = target.location if target.concurrent else staging_root(target.location)
        reader = self._source.through(_Files(storage))
        with suppress(OSError):
            for write_id in set(write_ids_in(root)) - {target.claim.write_id}:
                found = _left_in(Location(storage, root.child(write_id)), parts)
                self._nearby.append((reader, {chunk[:3]: chunk for chunk in found}))

    def read(self, chunks: Sequence[Chunk]) -> list[EncodedChunk]:
        found: dict[Chunk, EncodedChunk] = {}
        for reader, places in self._nearby:
            wanted = {
                chunk: place
                for chunk in chunks
                if chunk not in found
                and (place := places.get(chunk[:3]))
                and (place.compression == chunk.compression or not self.keeps_compression)
            }
            with suppress(OSError, ArchiveError):
                read = reader.read_encoded([*wanted.values()], self.keeps_compression)
                found.update(zip(wanted, read))
        rest = [chunk for chunk in chunks if chunk not in found]
        found.update(zip(rest, self._source.read_encoded(rest, self.keeps_compression)))
        return [found[chunk] for chunk in chunks]


def _left_in(folder: Location, parts: list[Part]) -> Iterator[Chunk]:
    files = folder.storage.entries(folder.path)
    starts = {name: (folder.child(name), 0) for name in files}
    if STAGED in files:
        staged = folder.child(STAGED)
        with suppress(OSError, EOFError), closing(folder.storage.open(staged)) as file:
            for name, start in _zip_members(file, {part.name: part.size for part in parts}):
                starts[name] = staged, start
    for part in parts:
        if part.name in starts:
            path, start = starts[part.name]
            yield from (c._replace(part=path, offset=start + c.offset) for c in part.places)


def _zip_members(file: Source, sizes: dict[str, int]) -> Iterator[tuple[str, int]]:
    """Walk a zip that has no index yet, and yield each member's name and the offset of its data."""
    offset = 0
    while True:
        signature, name_size, extra_size = _ZIP_HEADER.unpack(file.read(offset, _ZIP_HEADER.size))
        offset += _ZIP_HEADER.size
        name = file.read(offset, name_size).decode("latin-1").partition("/")[2]
        if signature != b"PK\3\4" or name not in sizes:
            return
        offset += name_size + extra_size
        yield name, offset
        offset += sizes[name]


class _Files(ContainerReader):
    """Opens parts whose names are whole paths."""

    url, threads, remote, maps = "", 1, False, False

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def open(self, name: str) -> AbstractContextManager[Source]:
        return closing(self._storage.open(name))
