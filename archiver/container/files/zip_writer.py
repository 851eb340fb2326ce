"""Write the zip container: stored members, zip64, data aligned so that it can be mapped.

`zipfile` could write the same members, but its CRC is several times slower than a disk, and it
cannot hand uploads to other threads.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import xxhash

from archiver.container.files.atomic_file import AtomicFile
from archiver.container.files.base import ContainerWriter
from archiver.container.files.write_ids import new_write_id, started
from archiver.container.format import manifest
from archiver.container.format.records import ALIGNMENT
from archiver.errors import ConflictError
from archiver.storage.base import Buffer, Job, Location, Sink, Storage

COMMENT = b"archiver"
"""Ends the file, so that one read of the tail tells our zips from anything else."""
OFFSETS_TAG = 0x6172
"""An extra field of the central directory: where a member's header and its data begin."""

_ZIP64_TAG = 0x0001
_PADDING_TAG = 0xD935  # The tag that Android's zipalign pads with.
_ZIP64_VERSION = 45
_MADE_ON_UNIX = 3 << 8
_SIZES_FOLLOW = 1 << 3
_IN_ZIP64 = 0xFFFFFFFF
_REGULAR_FILE = 0o100644 << 16


def _stamp(moment: time.struct_time) -> bytes:
    year, month, day, hour, minute, second = moment[:6]
    date = min(max(year - 1980, 0), 127) << 9 | month << 5 | day
    return struct.pack("<HH", hour << 11 | minute << 5 | second // 2, date)


class _Header(NamedTuple):
    start: int
    sums: tuple[int, int]
    """The CRC and the size that it states."""
    data: bytes


class ZipWriter(ContainerWriter):
    """A zip that goes to a sink, such as a caller's file object."""

    concurrent = False
    threads = Storage.threads

    def __init__(self, url: str, sink: Sink | None = None) -> None:
        self.url, self.write_id = url, new_write_id()
        self._sink = sink
        self._length = 0
        self._index: list[bytes] = []
        self._stamp = _stamp(time.localtime())

    @property
    def sink(self) -> Sink:
        assert self._sink is not None
        return self._sink

    def begin(self) -> None:
        pass

    def create(self, name: str, size: int | None) -> Sink:
        return _Member(self, name.encode("ascii"))

    def preallocate(self, size: int) -> None:
        self.sink.preallocate(size)

    def prepare(self, buffers: list[Buffer]) -> Sequence[Buffer]:
        return _Summed(buffers)

    def commit(self, manifest_bytes: bytes, parts: dict[str, int]) -> None:
        # The manifest is last, so the read that fetches the index usually fetches it too.
        version = manifest.FORMAT.encode()
        for name, data in ((manifest.VERSION_NAME, version), (manifest.NAME, manifest_bytes)):
            member = self.create(name, len(data))
            member.write(data)
            member.finish()
        index, start, count = b"".join(self._index), self._length, len(self._index)
        versions = _MADE_ON_UNIX | _ZIP64_VERSION, _ZIP64_VERSION
        totals = count, count, len(index), start
        capped = [min(n, cap) for n, cap in zip(totals, (0xFFFF, 0xFFFF, _IN_ZIP64, _IN_ZIP64))]
        end = [
            struct.pack("<4sQHHIIQQQQ", b"PK\6\6", 44, *versions, 0, 0, *totals),
            struct.pack("<4sIQI", b"PK\6\7", 0, start + len(index), 1),
            struct.pack("<4sHHHHIIH", b"PK\5\6", 0, 0, *capped, len(COMMENT)),
        ]
        self._write(index, *end, COMMENT)
        self.sink.finish()

    def abort(self) -> None:
        if self._sink:
            self._sink.abort()

    def append(self, buffers: Sequence[Buffer]) -> Job | None:
        self._length += sum(map(len, buffers))
        return self.sink.append(buffers)

    def _write(self, *buffers: Buffer) -> None:
        self._length += sum(map(len, buffers))
        self.sink.write(*buffers)

    def _fields(self, name: bytes, crc: int, extra: bytes) -> bytes:
        """Return the fields that a member's header and its index entry have in common."""
        flags = 0 if self.sink.patches else _SIZES_FOLLOW
        start = struct.pack("<HHH", _ZIP64_VERSION, flags, 0) + self._stamp
        return start + struct.pack("<IIIHH", crc, _IN_ZIP64, _IN_ZIP64, len(name), len(extra))

    def _header(self, name: bytes, start: int, crc: int, size: int) -> bytes:
        extra = struct.pack("<HHQQ", _ZIP64_TAG, 16, size, size)
        padding = -(start + 30 + len(name) + len(extra) + 6) % ALIGNMENT
        extra += struct.pack("<HHH", _PADDING_TAG, 2 + padding, ALIGNMENT) + bytes(padding)
        return b"PK\3\4" + self._fields(name, crc, extra) + name + extra

    def first_header(self, name: bytes, crc: int, size: int) -> _Header:
        """Return the header for a member that begins now, with the CRC and size of its first data.

        A small member has no more data than that, so its header needs no patch.
        """
        sums = (crc, size) if self.sink.patches else (0, 0)
        return _Header(self._length, sums, self._header(name, self._length, *sums))

    def end_member(self, name: bytes, first: _Header, crc: int, size: int) -> None:
        start, sums, header = first
        if not self.sink.patches:
            self._write(struct.pack("<4sIQQ", b"PK\7\x08", crc, size, size))
        elif sums != (crc, size):  # Tools that read front to back need the size in the header.
            self.sink.patch(start, self._header(name, start, crc, size))
        extra = struct.pack("<HHQQQ", _ZIP64_TAG, 24, size, size, start)
        extra += struct.pack("<HHQQ", OFFSETS_TAG, 16, start, start + len(header))
        opening = struct.pack("<4sH", b"PK\1\2", _MADE_ON_UNIX | _ZIP64_VERSION)
        closing = struct.pack("<HHHII", 0, 0, 0, _REGULAR_FILE, _IN_ZIP64)
        self._index.append(opening + self._fields(name, crc, extra) + closing + name + extra)


@cache
def _zlib() -> Any:
    from zlib_ng import zlib_ng

    return zlib_ng


class _Summed(list[Buffer]):
    """Buffers with their CRC."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        super().__init__(buffers)
        self.crc, crc32 = 0, _zlib().crc32
        for buffer in buffers:
            self.crc = crc32(buffer, self.crc)


class _Member(Sink):
    def __init__(self, archive: ZipWriter, name: bytes) -> None:
        self._crc = self._size = 0
        self._archive, self._name = archive, name
        self._header: _Header | None = None

    def append(self, buffers: Sequence[Buffer]) -> Job | None:
        summed = buffers if isinstance(buffers, _Summed) else _Summed(buffers)
        size = sum(map(len, buffers))
        self._crc = _zlib().crc32_combine(self._crc, summed.crc, size)
        self._size += size
        if self._header:
            return self._archive.append(buffers)
        self._header = self._archive.first_header(self._name, self._crc, size)
        return self._archive.append([self._header.data, *buffers])

    def finish(self) -> None:
        if not self._header:
            self.write()
        assert self._header is not None
        self._archive.end_member(self._name, self._header, self._crc, self._size)

    def abort(self) -> None:
        pass


class ZipFileWriter(ZipWriter):
    """A zip at a path. It commits by replacing the whole file."""

    def __init__(self, location: Location, create_only: bool, revision: str | None = None) -> None:
        """With `revision`, the commit fails if the file at the path is no longer that one."""
        super().__init__(location.url)
        self.threads = location.storage.threads
        self.location: Location = location
        self._create_only, self._revision = create_only, revision
        self._file, self._resumes = AtomicFile(location), ""
        self.claim = self._file.claim
        if create_only and location.storage.kind(location.path):
            raise ConflictError(f"{self.url}: an archive is already there. Use another path.")

    def resume_copy_of(self, source: manifest.Manifest) -> None:
        # A zip with this mark is taken for this copy's own, so it covers all that a reader sees.
        seen = repr((source.signatures, source.recipients)).encode()
        self._resumes = xxhash.xxh3_128_hexdigest(source.content_bytes + seen)
        if not self.location.storage.stages and (moment := started(source.write_id)):
            # The pieces of an upload can be used again only if every copy has the same bytes.
            self.write_id, self._stamp = source.write_id, _stamp(moment.timetuple())

    def begin(self) -> None:
        self._sink = self._file.begin(
            create_only=self._create_only, revision=self._revision, sweeps=not self._resumes
        )
        if self._resumes:
            self._sink.resume(self._resumes)

    def commit(self, manifest_bytes: bytes, parts: dict[str, int]) -> None:
        if self.before_commit:
            self.before_commit()
        super().commit(manifest_bytes, parts)
        self._file.sync()
        try:
            if self._resumes:
                self._file.sweep()
            self._file.clear()
        except OSError:  # The archive is saved, and the next dump sweeps an empty folder.
            return

    def commit_copy(self, source: Location, size: int, revision: str | None) -> bool:
        """Have an object store put a whole zip at the path, if it can."""
        storage, path = self.location
        if self._create_only or storage.stages:
            return False
        return storage.copy_over(source, path, size, revision)

    def abort(self) -> None:
        try:
            super().abort()
        finally:
            self._file.clear()
