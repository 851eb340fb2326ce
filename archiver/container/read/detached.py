"""Read chunks after their archive has been closed, in any process, holding nothing open.

Invariant: the chunks are checked against the digests of the manifest that was opened. No later
manifest is used, so a read gives exactly those bytes or raises.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from archiver.container.files.base import ContainerReader
from archiver.container.files.directory import DirectoryReader, read_manifest
from archiver.container.files.source_file import SourceFile, Window
from archiver.container.files.zip_reader import ZipFiles, ZipReader
from archiver.container.format.chunk_codec import DIGESTS, FAST
from archiver.container.format.records import Chunk
from archiver.container.read.reader import ArchiveReader, ChunkReader
from archiver.errors import storage_errors
from archiver.storage.base import Buffer, DeniedError, Location, Source, replaced_error
from archiver.storage.buffers import read_split

_open_readers: weakref.WeakKeyDictionary[ChunkReader, Sequence[Chunk]] = weakref.WeakKeyDictionary()


def open_readers(url: str) -> dict[ChunkReader, Sequence[Chunk]]:
    """Return the readers of an archive that this process made and still has, with their chunks."""
    readers = (reference() for reference in _open_readers.keyrefs())
    return {reader: _open_readers[reader] for reader in readers if reader and reader.url == url}


def _fingerprint(data: Buffer) -> str:
    return DIGESTS[FAST](data)


class Detacher:
    """Makes readers that can be pickled. Their size does not grow with the archive's."""

    def __init__(self, reader: ArchiveReader, location: Location) -> None:
        self._reader, self._location = reader, location
        self._starts: dict[str, tuple[int, int] | None] = {}
        members = reader.container
        self._zip = members if isinstance(members, ZipReader) else None
        self._fingerprint = _fingerprint(self._zip.tail if self._zip else members.manifest)

    def reader(self, chunks: Sequence[Chunk]) -> ChunkReader:
        """Return a reader for these chunks."""
        reader = self._reader.through(self._members(chunks))
        _open_readers[reader] = chunks
        return reader

    def _members(self, chunks: Sequence[Chunk]) -> ContainerReader:
        if self._zip is None:
            return _Folder(self._location, self._fingerprint)
        for name in {chunk.part for chunk in chunks} - self._starts.keys():
            with storage_errors(self._reader.url, f"read {name}"):
                self._starts[name] = self._zip.range_of(name)
        ranges = {chunk.part: self._starts[chunk.part] for chunk in chunks}
        return _Zip(self._location, self._fingerprint, ranges)


def _threads(location: Location) -> int:
    """A lazy array already runs many reads at once, which is enough for a disk."""
    return location.storage.threads if location.storage.remote else 1


class _Folder(DirectoryReader):
    def __init__(self, location: Location, fingerprint: str) -> None:
        super().__init__(location, b"")
        self.threads, self._fingerprint = _threads(location), fingerprint

    def is_replaced(self) -> bool:
        try:
            current = read_manifest(self.location)
        except DeniedError:
            return True
        return current is None or _fingerprint(current.data) != self._fingerprint


class _Zip(ContainerReader):
    """A zip is identified by its last bytes, which hold the write id and the manifest's CRC."""

    def __init__(
        self, location: Location, fingerprint: str, ranges: dict[str, tuple[int, int] | None]
    ) -> None:
        self.location: Location = location
        self.url, self.remote, self.maps = location.url, location.storage.remote, False
        self.threads, self._fingerprint, self._ranges = _threads(location), fingerprint, ranges

    @contextmanager
    def open(self, name: str) -> Iterator[Source]:
        with _reopened(self.location, self._fingerprint) as file:
            if found := self._ranges[name]:
                yield Window(file, *found)
            else:
                with ZipReader(ZipFiles(file, self.url), self.location).open(name) as source:
                    yield source


@contextmanager
def _reopened(location: Location, fingerprint: str) -> Iterator[SourceFile]:
    try:
        source = location.storage.open(location.path)
    except FileNotFoundError:
        raise replaced_error(location.url) from None
    with closing(source):
        try:
            file = SourceFile(source)
        except (FileNotFoundError, EOFError):
            raise replaced_error(location.url) from None
        if _fingerprint(file.tail) != fingerprint:
            raise replaced_error(location.url)
        yield file


class FileRange(Source):
    """A range of a file that has no digests. The file is opened again for each read.

    It is taken to be unchanged while its size, its last bytes and its revision are.
    """

    def __init__(self, location: Location, file: SourceFile, start: int, size: int) -> None:
        self._location, self._start, self._size = location, start, size
        self._fingerprint, self._version = _fingerprint(file.tail), _version(file)

    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        location = self._location
        if not (location.storage.remote and self._version[1]):
            with _reopened(location, self._fingerprint) as file:
                if _version(file) != self._version:
                    raise replaced_error(location.url)
                file.read_at(self._start + offset, buffers)
            return
        try:  # Each answer tells the revision, which saves a request for the last bytes.
            with closing(location.storage.open(location.path)) as source:
                source.revision = source.revision or self._version[1]
                requests = location.storage.requests_per_thread
                read_split(source, self._start + offset, buffers, requests)
        except (FileNotFoundError, EOFError):
            raise replaced_error(location.url) from None
        if source.revision != self._version[1]:
            raise replaced_error(location.url)


def _version(file: SourceFile) -> tuple[int, str | None]:
    return file.size, file.source.revision
