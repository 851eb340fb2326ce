"""Read a zip container, whether archiver wrote it or a user zipped it again."""

from __future__ import annotations

import io
import struct
import threading
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO, NoReturn

from archiver import limits
from archiver.container.files.base import ContainerReader
from archiver.container.files.source_file import SourceFile, Window
from archiver.container.files.zip_writer import OFFSETS_TAG
from archiver.container.format import manifest
from archiver.errors import ArchiveError, CorruptArchiveError, printable
from archiver.storage.base import Location, Source
from archiver.storage.fileobj import fill

_MADE_ON_WINDOWS = 0


class ZipFiles:
    """Reads the members of any zip. Closing this closes `file`."""

    def __init__(self, file: SourceFile, url: str) -> None:
        self._file, self.source, self.url = file, file.source, url
        self.tail = file.tail
        self._inflating: dict[str, _Inflated] = {}
        with self._zip_errors():
            self._zip = zipfile.ZipFile(file)
        for info in self._zip.infolist():
            if info.create_system == _MADE_ON_WINDOWS:  # PowerShell writes backslashes.
                info.filename = info.filename.replace("\\", "/")
        self.infos = {
            info.filename: info
            for info in self._zip.infolist()
            if not info.filename.startswith("__MACOSX/")
        }

    @contextmanager
    def _zip_errors(self) -> Iterator[None]:
        try:
            with limits.memory_errors(self.url):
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

    def folders_with(self, wanted: str) -> list[str]:
        """Return the folders that hold a file: "" for the root, or "top/" one level down."""
        if wanted in self.infos:
            return [""]
        parted = (name.partition("/") for name in self.infos)
        return [f"{folder}/" for folder, _, rest in parted if rest == wanted]

    def explain_absence(self) -> NoReturn:
        """Raise the error for a zip that has no manifest."""
        if manifest.VERSION_NAME in self.infos:
            version = self.read(manifest.VERSION_NAME, 20).decode("latin-1").strip()
            if version.replace(".", "", 1).isdigit() and "." in version:
                manifest.check_version(version, self.url)
        raise CorruptArchiveError(
            f"{self.url}: this zip has no {manifest.NAME}, so it is damaged or not an archive. "
            "Check the path, or restore the archive from a copy."
        )

    def read(self, name: str, limit: int) -> bytes:
        source = self.open(name)
        with self._zip_errors():
            return bytes(source.read(0, min(source.size(), limit)))

    def checked(self, name: str) -> IO[bytes]:
        """Open a member for sequential reading. Its checksum is verified at its end."""
        self.open(name)  # Refuses compression methods for which zipfile has no limit on the output.
        with self._zip_errors():
            return self._zip.open(self.infos[name])

    def pieces(self, name: str, size: int) -> Iterator[bytes]:
        """Yield a member in pieces of `size` bytes, and then verify its checksum."""
        with self._zip_errors(), self.checked(name) as member:
            while piece := member.read(size):
                yield piece

    def open(self, name: str) -> Source:
        """Return a member as a source that needs no closing, or raise FileNotFoundError."""
        if (info := self.infos.get(name)) is None:
            raise FileNotFoundError(name)
        with self._zip_errors():
            if info.flag_bits & 1:
                raise self._unzip_first("encrypted")
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise self._unzip_first("compressed by a method other than plain deflate")
            if info.compress_type == zipfile.ZIP_STORED:
                start = self._data_offset(info)
                if start + info.file_size > self._file.size:
                    raise EOFError(f"{name} runs past its end")
                return Window(self._file, start, info.file_size)
            if info.file_size > 1100 * self._file.size:  # Deflate cannot do better than 1032:1.
                raise ValueError(f"{name} claims more bytes than the zip could hold")
            if name not in self._inflating:
                self._inflating[name] = _Inflated(self._zip.open(info), info.file_size, self)
            return self._inflating[name]

    def _unzip_first(self, state: str) -> CorruptArchiveError:
        return CorruptArchiveError(f"{self.url}: this zip is damaged, or {state}. Unzip it first.")

    def range_of(self, name: str) -> tuple[int, int] | None:
        """Return the offset and size of a member's data, or None if it is missing or compressed."""
        if (info := self.infos.get(name)) is None or info.compress_type != zipfile.ZIP_STORED:
            return None
        with self._zip_errors():
            return self._data_offset(info), info.file_size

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


class ZipReader(ContainerReader):
    def __init__(self, files: ZipFiles, location: Location | None) -> None:
        self.source, self.tail = files.source, files.tail
        self._files = files
        self.url, self.location = files.url, location
        self.remote = location is not None and location.storage.remote
        self.maps = location is not None and location.storage.maps
        self._top, *others = files.folders_with(manifest.NAME)
        if others:
            raise CorruptArchiveError(
                f"{self.url}: this zip holds {len(others) + 1} archives. Unzip it, and load one "
                "of them."
            )
        # A deflated member can only be read from front to back.
        deflated = any(info.compress_type != zipfile.ZIP_STORED for info in files.infos.values())
        self.threads = 1 if deflated or location is None else location.storage.threads
        size = files.infos[self._top + manifest.NAME].file_size
        limits.MANIFEST_BYTES.check(size, self.url)
        self.manifest = files.read(self._top + manifest.NAME, size)

    def open(self, name: str) -> AbstractContextManager[Source]:
        return nullcontext(self._files.open(self._top + name))

    def range_of(self, name: str) -> tuple[int, int] | None:
        return self._files.range_of(self._top + name)

    def other_files(self, parts: Collection[str]) -> list[str]:
        ours = {self._top + name for name in (*parts, manifest.NAME, manifest.VERSION_NAME)}
        return [name for name in self._files.infos if name not in ours and name[-1:] != "/"]

    def close(self) -> None:
        self._files.close()


class _Inflated(Source):
    def __init__(self, member: IO[bytes], size: int, archive: ZipFiles) -> None:
        self._member, self._size, self._archive = member, size, archive
        self._seeking = threading.Lock()

    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._seeking, self._archive._zip_errors():
            self._member.seek(offset)
            for buffer in buffers:
                fill(self._member, buffer)

    def map(self, offset: int, size: int) -> memoryview:
        raise io.UnsupportedOperation
