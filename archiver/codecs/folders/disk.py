"""Scan a folder on a disk, and read its files later.

Invariant: a file's bytes are returned only if, after the read, it is still the file that was
scanned, with the same size and modification time.
"""

from __future__ import annotations

import fnmatch
import os
import re
import stat
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Literal

from archiver import limits
from archiver.arguments import argument
from archiver.codecs.folders import index
from archiver.codecs.folders.index import EXECUTABLE, FILE, FOLDER, LINK, Entry, Files, to_text
from archiver.container.files.atomic_file import staging_root
from archiver.errors import AccessError, StorageError, UnpicklableError, printable
from archiver.storage.base import Location
from archiver.storage.local import LocalStorage

Follow = Literal["none", "outside", "all"]
"""Which links are replaced by what they point to."""

# O_NONBLOCK: a file that has become a pipe must not hang the read.
_READING = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_SPECIAL = {stat.S_IFSOCK: "a socket", stat.S_IFIFO: "a named pipe"}


class DiskFiles(Files):
    """What a folder held when this was made. `skip` has files and folders to leave out."""

    threads = LocalStorage.threads

    def __init__(
        self,
        path: str,
        exclude: Iterable[str] = (),
        follow: Follow = "none",
        skip: Collection[os.stat_result] = (),
    ) -> None:
        scan = _Scan(os.fsencode(path), _matcher(exclude), follow, skip)
        super().__init__(path, index.page_of(scan.entries()))
        self._root, self._inodes = scan.root, scan.inodes

    def as_page(self) -> index.Page:
        return self._pages[0]

    def read(self, start: int, stop: int) -> bytes:
        names, _, offsets, mtimes, _ = self._pages[0]
        pieces, row = [], bisect_right(offsets, start) - 1
        while start < stop:
            first, end = offsets[row], offsets[row + 1]
            if start < end:
                path = self._root + index.to_bytes(names[row])
                data, status = _read(path, start - first, min(end, stop) - start)
                start = min(end, stop)
                found = status.st_ino, status.st_size, status.st_mtime_ns
                if found != (self._inodes[row], end - first, mtimes[row]):
                    raise _changed(path)
                pieces.append(data)
            row += 1
        return b"".join(pieces)


def _read(path: bytes, offset: int, size: int) -> tuple[bytes, os.stat_result]:
    try:
        fd = os.open(path, _READING)
        try:
            if offset:
                os.lseek(fd, offset, os.SEEK_SET)
            data = os.read(fd, size)
            while len(data) < size and (more := os.read(fd, size - len(data))):
                data += more
            status = os.fstat(fd)
        finally:
            os.close(fd)
    except OSError as error:
        raise _unreadable(path, error) from error
    if len(data) != size:
        raise _changed(path)
    return data, status


def _shown(path: bytes) -> str:
    return printable(to_text(path).rstrip("/") or "/", 300)


def _changed(path: bytes) -> StorageError:
    return StorageError(
        f"{_shown(path)}: this changed or was removed while its folder was being read. Stop "
        "whatever writes there, and try again."
    )


def _unreadable(path: bytes, error: OSError) -> StorageError:
    if isinstance(error, FileNotFoundError):
        return _changed(path)
    is_refused = isinstance(error, PermissionError)
    failure = (AccessError if is_refused else StorageError)(
        f"{_shown(path)}: cannot read this: {error.strerror or error}. Check the "
        f"{'permissions' if is_refused else 'disk'}, or leave it out with {argument('exclude')}."
    )
    failure.errno = error.errno
    return failure


def own_files(url: str) -> list[os.stat_result]:
    """Return what the write of an archive has on the disk, so that it does not hold itself."""
    found = []
    for path in (url, staging_root(Location(LocalStorage(), url)).path):
        with suppress(OSError, ValueError):
            found.append(os.stat(path))
    return found


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool] | None:
    """Return a test of an entry's name. A pattern with no `/` before its end matches any level."""
    rules = []
    for pattern in patterns:
        text = pattern.rstrip("/")
        regex = fnmatch.translate(text.removeprefix("./").lstrip("/"))
        rules.append((re.compile(regex).match, "/" in text, text != pattern))

    def is_excluded(name: str) -> bool:
        path = name.rstrip("/")
        return any(
            match(path if is_whole else path.rpartition("/")[2])
            for match, is_whole, only_folders in rules
            if path != name or not only_folders
        )

    return is_excluded if rules else None


class _Scan:
    def __init__(
        self,
        root: bytes,
        is_excluded: Callable[[str], bool] | None,
        follow: Follow,
        skip: Collection[os.stat_result],
    ) -> None:
        self.root = os.path.join(os.path.realpath(root), b"")
        self.inodes = array("Q")
        self._is_excluded, self._follow = is_excluded, follow
        self._skip = {(each.st_ino, each.st_dev) for each in skip if each.st_ino}

    def entries(self) -> Iterator[Entry]:
        if not os.path.isdir(self.root):
            is_there = os.path.exists(self.root[:-1])
            cause = "this is not a folder" if is_there else "there is no such folder"
            raise UnpicklableError(f"{_shown(self.root)}: {cause}. Check the path.")
        for entry, inode in self._walk("", (self.root[:-1],), self._follow != "all"):
            self.inodes.append(inode)
            yield entry

    def _walk(
        self, folder: str, above: tuple[bytes, ...], keeps_links: bool
    ) -> Iterator[tuple[Entry, int]]:
        """`above` has the real path of this folder, after those of the folders that hold it."""
        path = self.root + index.to_bytes(folder)
        try:
            names = os.listdir(path)
        except OSError as error:
            raise _unreadable(path, error) from error
        if names:
            limits.FOLDER_DEPTH.check(len(above), _shown(path), UnpicklableError)
        found = (self._look(path + name, folder + to_text(name), keeps_links) for name in names)
        for entry, inode in sorted(filter(None, found), key=lambda pair: pair[0].name):
            yield entry, inode
            if entry.kind == FOLDER:
                inner = self.root + index.to_bytes(entry.name[:-1])
                is_link = os.path.islink(inner)
                if (real := os.path.realpath(inner)) in above:
                    raise _refusal(inner, "this link leads back to a folder that holds it")
                yield from self._walk(entry.name, (*above, real), keeps_links and not is_link)

    def _look(self, path: bytes, name: str, keeps_links: bool) -> tuple[Entry, int] | None:
        is_excluded = self._is_excluded
        if is_excluded and is_excluded(name):
            return None
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                if is_excluded and is_excluded(f"{name}/") and os.path.isdir(path):
                    return None
                if keeps_links and (target := self._kept_target(path, name)):
                    return Entry(name, LINK, 0, 0, status.st_mtime_ns, target), 0
                if not os.path.exists(path):
                    raise _refusal(path, "this link points to nothing, so it cannot be followed")
                status = os.stat(path)
            mode, inode = status.st_mode, status.st_ino
            if (inode, status.st_dev) in self._skip:
                return None
            if stat.S_ISREG(mode):
                if not status.st_size:  # Any other file is opened when it is read.
                    os.close(os.open(path, _READING))
                kind = EXECUTABLE if mode & stat.S_IXUSR else FILE
                return Entry(name, kind, 0, status.st_size, status.st_mtime_ns, ""), inode
        except OSError as error:
            raise _unreadable(path, error) from error
        if not stat.S_ISDIR(mode):
            what = _SPECIAL.get(stat.S_IFMT(mode), "a device")
            raise _refusal(path, f"this is {what}, and only files, folders and links can be saved")
        if is_excluded and is_excluded(f"{name}/"):
            return None
        return Entry(f"{name}/", FOLDER, 0, 0, status.st_mtime_ns, ""), inode

    def _kept_target(self, path: bytes, name: str) -> str | None:
        """Return the target to store for a link, or None if the link is to be followed."""
        target, real = to_text(os.readlink(path)), os.path.realpath(path)
        if not os.path.join(real, b"").startswith(self.root):
            if self._follow != "none":
                return None
            raise UnpicklableError(
                f"{_shown(path)}: this link points outside the folder, to {_shown(real)}. Pass "
                f"{argument('follow_links', True)} to save what it points to, or leave it out "
                f"with {argument('exclude')}."
            )
        if self._follow != "none" and self._is_left_out(real):
            return None
        if not index.stays_inside(
            name, target
        ):  # Such as an absolute path, which would not travel.
            target = to_text(os.path.relpath(real, os.path.dirname(path)))
        return target.replace(os.sep, "/")

    def _is_left_out(self, real: bytes) -> bool:
        *folders, last = to_text(real[len(self.root) :]).split(os.sep)
        names = accumulate([*(f"{step}/" for step in folders), last + "/" * os.path.isdir(real)])
        return self._is_excluded is not None and any(map(self._is_excluded, names))


def _refusal(path: bytes, cause: str) -> UnpicklableError:
    return UnpicklableError(
        f"{_shown(path)}: {cause}. Remove it, or leave it out with {argument('exclude')}."
    )
