"""Read the zip container, as we wrote it or as a user zipped it again."""

from __future__ import annotations

import io
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO

from archiver.container import manifest
from archiver.container.base import Members
from archiver.container.source_file import SourceFile
from archiver.container.zip_writer import OFFSETS_TAG
from archiver.errors import ArchiveError, CorruptArchiveError, printable
from archiver.storage.base import Location, Source
from archiver.storage.fileobj import fill


class ZipMembers(Members):
    def __init__(self, file: SourceFile, url: str, location: Location | None) -> None:
        self._file = file
        self._inflating: dict[str, _Inflated] = {}
        self.url, self.location = url, location
        self.remote = location is not None and location.storage.remote
        self.maps = location is not None and location.storage.maps
        with self._damage():
            self._zip = zipfile.ZipFile(file)
        self._top = self._find_top_folder()
        # A deflated member can only be read from front to back.
        deflated = any(info.compress_type != zipfile.ZIP_STORED for info in self._zip.infolist())
        self.threads = 1 if deflated or location is None else location.storage.threads
        with self._damage():
            self.manifest = self._read_small(manifest.NAME, manifest.MAX_BYTES + 1)

    @contextmanager
    def _damage(self) -> Iterator[None]:
        try:
            yield
        except ArchiveError:
            raise
        except (
            *(zipfile.BadZipFile, zlib.error, struct.error),
            *(EOFError, NotImplementedError, OverflowError, RuntimeError, ValueError),
        ) as error:
            raise CorruptArchiveError(
                f"{self.url}: the zip is cut short or damaged ({printable(error)}). "
                f"Copy or download it again, or restore it from a copy."
            ) from error

    def _find_top_folder(self) -> str:
        names = [name for name in self._zip.namelist() if not name.startswith("__MACOSX/")]

        def folders_with(wanted: str) -> list[str]:
            if wanted in names:
                return [""]
            parted = (name.partition("/") for name in names)
            return [f"{folder}/" for folder, _, rest in parted if rest == wanted]

        tops = folders_with(manifest.NAME)
        if len(tops) == 1:
            return tops[0]
        if tops:
            raise CorruptArchiveError(
                f"{self.url}: this zip holds {len(tops)} archives. Unzip it, and load one of them."
            )
        if "version" in names:
            self._top = ""
            with self._damage():
                version = self._read_small(manifest.VERSION_NAME, 20).decode("latin-1").strip()
            if version.replace(".", "", 1).isdigit() and "." in version:
                manifest.check_version(version, self.url)
        raise CorruptArchiveError(
            f"{self.url}: this zip has no {manifest.NAME}, so it is damaged or not an archive. "
            "Check the path, or restore the archive from a copy."
        )

    def _read_small(self, name: str, limit: int) -> bytes:
        with self.open(name) as source:
            return bytes(source.read(0, min(source.size(), limit)))

    def open(self, name: str) -> AbstractContextManager[Source]:
        try:
            info = self._zip.getinfo(self._top + name)
        except KeyError:
            raise FileNotFoundError(name) from None
        with self._damage():
            if info.flag_bits & 1:
                raise ValueError("it is encrypted: unzip it first")
            if info.compress_type == zipfile.ZIP_STORED:
                start = self._data_offset(info)
                if start + info.file_size > self._file.size:
                    raise EOFError(f"{name} runs past its end")
                return nullcontext(_Window(self._file, start, info.file_size))
            if info.file_size > 1100 * self._file.size:  # Deflate cannot do better than 1032:1.
                raise ValueError(f"{name} claims more bytes than the zip could hold")
            if name not in self._inflating:
                self._inflating[name] = _Inflated(self._zip.open(info), info.file_size, self)
            return nullcontext(self._inflating[name])

    def _data_offset(self, info: zipfile.ZipInfo) -> int:
        # Our own zips say where the data begins, which saves a round trip for each part.
        mark = struct.pack("<HHQ", OFFSETS_TAG, 16, info.header_offset)
        if info.extra[-20:-8] == mark:
            return int.from_bytes(info.extra[-8:], "little")
        header = bytearray(30)
        self._file.read_at(info.header_offset, [memoryview(header)])
        signature, name_size, extra_size = struct.unpack("<4s22xHH", header)
        if signature != b"PK\3\4":
            raise zipfile.BadZipFile(f"no header for {info.filename}")
        return info.header_offset + len(header) + name_size + extra_size

    def close(self) -> None:
        self._file.close()


class _Window(Source):
    def __init__(self, file: SourceFile, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size

    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if offset + sum(map(len, buffers)) > self._size:
            raise EOFError
        self._file.read_at(self._start + offset, buffers)

    def map(self, offset: int, size: int) -> memoryview:
        if offset + size > self._size:
            raise EOFError
        if (self._start + offset) % 64:  # Zipped again by a tool that does not align.
            raise io.UnsupportedOperation
        return self._file.source.map(self._start + offset, size)


class _Inflated(Source):
    def __init__(self, member: IO[bytes], size: int, archive: ZipMembers) -> None:
        self._member, self._size, self._archive = member, size, archive
        self._seeking = threading.Lock()

    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._seeking, self._archive._damage():
            self._member.seek(offset)
            for buffer in buffers:
                fill(self._member, buffer)

    def map(self, offset: int, size: int) -> memoryview:
        raise io.UnsupportedOperation
