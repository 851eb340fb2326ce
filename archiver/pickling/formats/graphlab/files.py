"""The files of an old archive, in a folder on any back end or in a zip.

Invariant: no name that comes from the archive reaches a file outside it.
"""

from __future__ import annotations

import os
import posixpath
import re
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext

from archiver.checks import malformed
from archiver.container.files.directory import read_manifest
from archiver.container.files.zip_reader import ZipFiles
from archiver.errors import CorruptArchiveError, printable, storage_errors
from archiver.storage.base import Location, Source, replaced_error
from archiver.storage.fileobj import FileObjectSource
from archiver.storage.local import LocalStorage

_PIECE_BYTES = 1 << 20
_IN_MEMORY_BYTES = 1 << 20
_MOST_INDEX_BYTES = 256 << 20


def stays_inside(name: object) -> bool:
    """Whether a relative path names something below its folder, on any system."""
    if not isinstance(name, str) or re.search(r"[\\:\0]", name):
        return False
    return not {"", ".", ".."} & set(name.split("/"))


def beside(file: str, name: str) -> str:
    """Return the path of a file that an index file names."""
    if not stays_inside(name):
        raise ValueError(f"the path {name!r} leaves the archive")
    return posixpath.join(posixpath.dirname(file), name)


class Files(ABC):
    url: str
    remote: bool

    @abstractmethod
    def _open(self, name: str) -> AbstractContextManager[Source]:
        """Open a file, or raise FileNotFoundError."""

    @abstractmethod
    def walk(self, folder: str) -> dict[str, int]:
        """Return the size of each file at any depth, by its path from the archive's root."""

    def close(self) -> None:  # noqa: B027
        """Release any open files."""

    def size(self, name: str) -> int:
        with self.open(name) as source:
            return source.size()

    @contextmanager
    def open(self, name: str) -> Iterator[Source]:
        with storage_errors(self.url, f"read {printable(name)}"):
            try:
                with self._open(name) as source:
                    yield source
            except FileNotFoundError:
                raise self._missing(name) from None
            except EOFError:
                raise self.damaged(name, "is cut short") from None

    def read(self, name: str) -> bytes:
        with self.open(name) as source:
            return bytes(source.read(0, source.size()))

    def read_index(self, name: str) -> bytes:
        with self.open(name) as source:
            data = source.tail(_MOST_INDEX_BYTES)  # One request, where `size` would be another.
        if len(data) == _MOST_INDEX_BYTES:
            raise self.damaged(name, "is too large for an index file")
        return bytes(data)

    def parsing(self, name: str) -> AbstractContextManager[None]:
        """Return a context manager that reports parsing errors as damage to this file."""
        return malformed(self.url, f"the file {printable(name)}")

    def damaged(self, name: str, cause: str) -> CorruptArchiveError:
        return CorruptArchiveError(
            f"{self.url}: the file {printable(name)} {cause}. Copy the whole archive again, or "
            "restore it from a backup."
        )

    def _missing(self, name: str) -> Exception:
        return self.damaged(name, "is missing")


class Folder(Files):
    def __init__(self, location: Location, *, is_replaced: bool = False) -> None:
        self._location, self._storage = location, location.storage
        self._known_replaced = is_replaced
        self.url, self.remote = location.url, location.storage.remote
        self._checked: set[str] = set()

    def path(self, name: str) -> str:
        """Return a file's path on the back end, unless a link takes it out of the archive."""
        path = self._location.child(name)
        if isinstance(self._storage, LocalStorage) and name not in self._checked:
            root = os.path.join(os.path.realpath(self._location.path), "")
            if not os.path.join(os.path.realpath(path), "").startswith(root):
                raise CorruptArchiveError(
                    f"{self.url}: {printable(name)} is a link that leaves the archive. If the link "
                    "is your own, open a copy that was made with `cp -rL`."
                )
            self._checked.add(name)
        return path

    def _open(self, name: str) -> AbstractContextManager[Source]:
        return closing(self._storage.open(self.path(name)))

    def walk(self, folder: str) -> dict[str, int]:
        found, pending = {}, [folder]
        with storage_errors(self.url, "list the archive"):
            while pending:
                folder = pending.pop()
                for name, size in self._storage.entries(self.path(folder)).items():
                    if size is None:
                        pending.append(posixpath.join(folder, name))
                    else:
                        found[posixpath.join(folder, name)] = size
        return found

    def _missing(self, name: str) -> Exception:
        if not self._known_replaced and read_manifest(self._location):
            return replaced_error(self.url)
        return super()._missing(name)


class Zip(Files):
    """The files in a zip. Each member's checksum is verified before its first use."""

    remote = True
    """The zip may be remote. If it is local, reading it in pages costs little."""

    def __init__(self, files: ZipFiles, top: str) -> None:
        self._files, self._top, self.url = files, top, files.url
        self._sources: dict[str, Source] = {}
        self._copies = ExitStack()

    def _open(self, name: str) -> AbstractContextManager[Source]:
        if name not in self._sources:
            self._sources[name] = self._checked(self._top + name)
        return nullcontext(self._sources[name])

    def _checked(self, member: str) -> Source:
        source = self._files.open(member)
        if self._files.infos[member].compress_type == zipfile.ZIP_STORED:
            for _ in self._files.pieces(member, _PIECE_BYTES):
                pass
            return source
        # Decompress to a temporary file: each backward seek in a deflated member would decompress
        # it again from its start.
        copy = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._copies.enter_context(copy)
        for piece in self._files.pieces(member, _PIECE_BYTES):
            copy.write(piece)
        copy.seek(0)
        return FileObjectSource(copy)

    def size(self, name: str) -> int:
        if info := self._files.infos.get(self._top + name):
            return info.file_size
        raise self._missing(name)

    def walk(self, folder: str) -> dict[str, int]:
        start = posixpath.join(self._top + folder, "")
        return {
            name.removeprefix(self._top): info.file_size
            for name, info in self._files.infos.items()
            if name.startswith(start) and not info.is_dir()
        }

    def close(self) -> None:
        self._copies.close()
        self._files.close()
