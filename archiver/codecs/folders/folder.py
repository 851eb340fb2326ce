"""`Folder`: the files of a folder, as a value that can be dumped and loaded."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from archiver import kinds
from archiver.codecs.core.loader import Incoming, Loader
from archiver.codecs.core.rules import kind_rules
from archiver.codecs.core.saver import Saver
from archiver.codecs.folders import cutting, disk, extracting
from archiver.codecs.folders.index import Entry, Files
from archiver.codecs.folders.stored import KIND, StoredFiles
from archiver.container.format.records import CHUNK_BYTES, Store, View
from archiver.errors import SelectionError, UsageError, shown
from archiver.names import public
from archiver.runtime.progress import Progress
from archiver.storage import locate
from archiver.storage.local import LocalStorage


@public("archiver")
class Folder(Mapping[str, bytes]):
    """The files of a folder, as a read-only mapping from each relative path to the file's bytes.

    Put a `Folder` anywhere in an object that you dump. The dump saves the files that are in the
    folder at that time, with empty folders, links, executable bits and modification times.

    It loads without trust, as a `Folder` that reads and verifies each file when you ask for it. So
    the archive must stay where it is while you use the loaded `Folder`.

    The keys are the paths of the files, and of the links to files, in sorted order and with `/`
    between the names. A folder on a disk is listed when its keys are first needed.

    Args:
        path: A folder on a local disk.
        exclude: Shell patterns for the files and folders to leave out. `*.tmp` matches a name at
            any level. `raw/*.png` and `/raw` match a path from the top of the folder. A pattern
            that ends in `/` matches only folders.
        follow_links: If a link points outside the folder, or to something that is excluded, save
            what it points to. By default, a link that points outside makes the dump fail. All
            other links are saved as links.

    Raises:
        UsageError: The path is not a local path, or a pattern is not text.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        exclude: str | Iterable[str] = (),
        follow_links: bool = False,
    ) -> None:
        patterns = list(exclude) if isinstance(exclude, Iterable) else [exclude]
        self._exclude = [exclude] if isinstance(exclude, str) else patterns
        if not all(isinstance(pattern, str) for pattern in self._exclude):
            raise UsageError(f"exclude= takes patterns such as '*.tmp', not {shown(exclude)}.")
        self._path: str | None = local_path(path)
        self._follow: disk.Follow = "outside" if follow_links else "none"
        self._found: Files | None = None

    def _scan(self, skip: list[os.stat_result]) -> Files:
        if self._path is None:
            return self._files
        return disk.DiskFiles(self._path, self._exclude, self._follow, skip)

    @property
    def _files(self) -> Files:
        self._found = self._found or self._scan([])
        return self._found

    def _find(self, name: object) -> Entry | None:
        if isinstance(name, os.PathLike):
            name = os.fsdecode(name).replace(os.sep, "/")
        entry = self._files.get(name) if isinstance(name, str) else None
        entry = entry and self._files.resolve(entry)
        return entry if entry and entry.is_file else None

    def _file(self, name: object) -> Entry:
        if entry := self._find(name):
            return entry
        raise SelectionError(
            f"{self._files.url}: the folder has no file {shown(name)}. Give the file's path from "
            "the top of the folder, with / between the names."
        )

    def __getitem__(self, name: str | os.PathLike[str]) -> bytes:
        """Read one file.

        Args:
            name: The file's path in the folder.

        Returns:
            All the bytes of the file.

        Raises:
            SelectionError: There is no such file. This error is also a `KeyError`.
            ArchiveChangedError: The archive was overwritten after it was loaded.
            CorruptArchiveError: The file is damaged in the archive.
            StorageError: The disk or the server failed.
        """
        entry = self._file(name)
        return self._files.read(entry.offset, entry.offset + entry.size)

    def __contains__(self, name: object) -> bool:
        return self._find(name) is not None

    def __iter__(self) -> Iterator[str]:
        files = self._files
        for entry in files.below():
            if (found := files.resolve(entry)) and found.is_file:
                yield entry.name

    def __len__(self) -> int:
        if not (totals := self._files.totals()).links:
            return totals.files
        if "_length" not in vars(self):
            self._length = sum(1 for _ in self)
        return self._length

    def open(self, name: str | os.PathLike[str]) -> IO[bytes]:
        """Open one file for reading, without loading all of it.

        Args:
            name: The file's path in the folder.

        Returns:
            A seekable binary file. The bytes of an archive are verified as they are read.

        Raises:
            SelectionError: There is no such file. This error is also a `KeyError`.
        """
        return io.BufferedReader(_OpenFile(self._files, self._file(name), os.fspath(name)))

    def extract(
        self, target: str | os.PathLike[str], *, force: bool = False, progress: Progress = False
    ) -> None:
        """Write all the files, folders and links to a disk. After a failure, `target` is unchanged.

        Args:
            target: The folder to write to. It is created if it is missing. If it exists, its other
                files stay.
            force: Replace files and links that exist already.
            progress: True for a bar, or a function that gets `(done, total)` in bytes.

        Raises:
            PathInUseError: A file exists already and `force` is false, or a file would replace a
                folder.
            RefusedError: The target's file system does not allow a name, or treats two names as
                the same.
            UsageError: `target` is not a local path.
            CorruptArchiveError: The archive is damaged, or has a name that leads outside.
            StorageError: The disk or the server failed.
        """
        extracting.extract(self._scan([]), local_path(target), force, progress)

    def __repr__(self) -> str:
        return f"Folder({self._path!r})" if self._path else f"<Folder in {self._files.url!r}>"


def folder_of(files: Files) -> Folder:
    """Return a `Folder` of exactly these files, which a dump does not scan again."""
    folder = Folder.__new__(Folder)
    folder._path, folder._found = None, files
    return folder


def local_path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected the path of a folder, not {type(path).__name__}.")
    location = locate(path)
    if not isinstance(location.storage, LocalStorage):
        raise UsageError(
            f"{location.url}: a folder of files must be on a disk. Only an archive can be at a URL."
        )
    return location.path


class _OpenFile(io.RawIOBase):
    def __init__(self, files: Files, entry: Entry, name: str) -> None:
        self.name, self.mode = name, "rb"
        self._files, self._start, self._size = files, entry.offset, entry.size
        self._position, self._block = 0, (0, b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:  # An OSError, as from a real file: `zipfile` relies on that.
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def _take(self, most: int) -> bytes | memoryview:
        size, offset = min(most, self._size - self._position), self._start + self._position
        if size <= 0:
            return b""
        if size >= 2 * CHUNK_BYTES:
            data: bytes | memoryview = self._files.read(offset, offset + size)
        else:
            if not 0 <= offset - self._block[0] < len(self._block[1]):
                self._block = self._files.block(offset, self._start + self._size)
            data = memoryview(self._block[1])[offset - self._block[0] :][:size]
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._take(min(len(view), 4 * CHUNK_BYTES))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(self._size), b""))


def _reduce(folder: Folder, saver: Saver) -> Any:
    if type(folder) is not Folder:
        raise TypeError("it is of a subclass of Folder, and would load as a plain Folder")
    files = folder._scan(disk.own_files(saver.url))
    view: View = {"store": saver.add_store(cutting.plan_store(files))}
    view["nbytes"] = files.totals().nbytes
    return kinds.files, (saver.add_view(view),)


def _open(store: Store, views: list[View], loader: Loader) -> Incoming:
    reader = loader.detached(store.chunks)
    files = StoredFiles(store, reader or loader.reader, loader.reader.container.threads)
    if reader is None:  # A caller's file or bytes may be gone when a file is asked for.
        files.keep_in_memory()
    return Incoming(files, ())


REDUCERS = {Folder: _reduce}
STORES = {KIND: _open}
RULES = kind_rules(
    files=lambda loader, number: folder_of(loader.fetched(loader.view(number), KIND))
)
