"""Write a folder's files to a disk.

Invariant: nothing is written outside the target. The tree is built in a new private folder, where
every name is created exclusively, inside a folder that was made just before, and links come last.
So no write can pass through a link, and two names that the file system takes to be equal are
refused. Only a whole tree is moved into place, and moving it follows no link either.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import pairwise

from archiver.arguments import argument
from archiver.codecs.folders.index import EXECUTABLE, FOLDER, LINK, Entry, Files, Index, to_bytes
from archiver.errors import (
    PathInUseError,
    RefusedError,
    printable,
    shown,
    storage_errors,
    translates_errors,
)
from archiver.runtime.progress import Meter, Progress
from archiver.runtime.threads import run_all
from archiver.storage.base import Buffer
from archiver.storage.local import LocalStorage

_WRITING = os.O_WRONLY | getattr(os, "O_BINARY", 0)
_NOT_ON_WINDOWS = re.compile(
    r'[\\:*?"<>|\x00-\x1f]|(^|/)(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[\d¹²³]) *(\.|/|$)'
    r"|(^|/)(?!\.\.?(/|$))[^/]*[. ](/|$)",
    re.IGNORECASE,
)
"""Separators, drives and devices, and the dots and spaces that Windows drops from a name's end."""


class TreeWriter:
    """Fills an empty folder. Call `begin`, `write` from each cut to the next, then `finish`."""

    def __init__(self, index: Index, root: str, cuts: Sequence[int], url: str) -> None:
        self._index, self._cuts, self._url = index, cuts, url
        self._root = os.path.join(os.fsencode(root), b"")
        self._unfinished: list[Entry] = []

    def begin(self) -> None:
        """Make the folders, and the files that are not written by exactly one call of `write`."""
        for entry in self._index.below():
            if os.name == "nt" and any(map(_NOT_ON_WINDOWS.search, (entry.name, entry.target))):
                raise self._refusal(entry, "Windows does not allow it")
            if entry.size and self._is_in_one_range(entry):
                continue
            self._unfinished.append(entry)
            with _entry_errors(self, entry):
                if entry.kind == FOLDER:
                    os.mkdir(self._path(entry))
                elif entry.is_file:
                    os.close(self._create(entry))

    def write(self, start: int, data: Buffer) -> None:
        """Write the files' bytes from `start` on. Any thread may call it."""
        view, stop = memoryview(data), start + len(data)
        for entry in self._index.within(start, stop):
            skipped = start - entry.offset
            rest = view[max(-skipped, 0) : entry.size - skipped]
            is_whole = len(rest) == entry.size
            with _entry_errors(self, entry):
                fd = self._create(entry) if is_whole else os.open(self._path(entry), _WRITING)
                try:
                    if skipped > 0:
                        os.lseek(fd, skipped, os.SEEK_SET)
                    while rest:
                        rest = rest[os.write(fd, rest) :]
                finally:
                    os.close(fd)
                if is_whole:
                    self._set_time(entry)

    def finish(self) -> None:
        """Make the links, and set the remaining times. A folder comes after what it holds."""
        for entry in reversed(self._unfinished):
            with _entry_errors(self, entry):
                if entry.kind == LINK:
                    os.symlink(to_bytes(entry.target.replace("/", os.sep)), self._path(entry))
                self._set_time(entry)

    def _is_in_one_range(self, entry: Entry) -> bool:
        return entry.offset + entry.size <= self._cuts[bisect_right(self._cuts, entry.offset)]

    def _path(self, entry: Entry) -> bytes:
        return self._root + to_bytes(entry.name.rstrip("/"))

    def _create(self, entry: Entry) -> int:
        mode = 0o777 if entry.kind == EXECUTABLE else 0o666
        return os.open(self._path(entry), _WRITING | os.O_CREAT | os.O_EXCL, mode)

    def _set_time(self, entry: Entry) -> None:
        times = entry.mtime_ns, entry.mtime_ns
        if entry.kind != LINK:
            os.utime(self._path(entry), ns=times)
        elif os.utime in os.supports_follow_symlinks:
            os.utime(self._path(entry), ns=times, follow_symlinks=False)

    def _refusal(self, entry: Entry, cause: str) -> RefusedError:
        return RefusedError(
            f"{self._index.url}: the name {shown(entry.name)} cannot be made in {self._url}: "
            f"{cause}. Extract it on another file system, or read that file by itself."
        )


@translates_errors
def _entry_errors(writer: TreeWriter, entry: Entry) -> Iterator[None]:
    with storage_errors(writer._url, f"write {shown(entry.name)}"):
        try:
            yield
        except FileExistsError:
            raise writer._refusal(entry, "it collides with another name of the folder") from None


def extract(files: Files, target: str, force: bool, progress: Progress = False) -> None:
    """Write all the files below `target`. After a failure, `target` is as it was."""
    storage, size = LocalStorage(), files.totals().nbytes
    with storage_errors(target, "extract the files"), ExitStack() as undo:
        if storage.kind(target) == "file":
            raise PathInUseError(f"{target}: this is a file. Name a folder to extract to.")
        if exists := os.path.isdir(target):
            _check_room(files, target, force)
        # Inside a folder that exists, which may be a mount point, or in a read-only parent.
        home = target if exists else os.path.dirname(target)
        for made in storage.make_folder(home):
            undo.callback(storage.remove_folder, made)
        staging = tempfile.mkdtemp(prefix=".archiver-extracting-", dir=home)
        undo.callback(shutil.rmtree, staging, ignore_errors=True)
        os.mkdir(new := os.path.join(staging, "new"))

        def copy(start: int, stop: int) -> None:
            writer.write(start, files.read(start, stop))
            meter.advance(stop - start)

        writer = TreeWriter(files, new, cuts := files.cuts(0, size), target)
        writer.begin()
        with closing(Meter(progress, "Extracting")) as meter:
            meter.expect(size)
            run_all((partial(copy, *span) for span in pairwise(cuts)), files.threads)
        writer.finish()
        if exists:
            _merge(files, staging, target, force)
        else:
            os.rename(new, target)
        shutil.rmtree(staging, ignore_errors=True)
        undo.pop_all()


def _moves(files: Index, target: str, force: bool, folder: str = "") -> Iterator[tuple[str, bool]]:
    """Yield each name to move into a folder that exists, and whether it replaces something."""
    for entry in files.children(folder):
        name = entry.name.rstrip("/")
        try:
            is_folder = stat.S_ISDIR(os.lstat(_join(target, name)).st_mode)
        except FileNotFoundError:
            yield name, False
            continue
        where = printable(os.path.join(target, name), 300)
        if is_folder and entry.kind == FOLDER:
            yield from _moves(files, target, force, entry.name)
        elif is_folder:
            raise PathInUseError(
                f"{where}: this is a folder, and a file never replaces one. Nothing was "
                "extracted. Remove it, or choose another target."
            )
        elif force:
            yield name, True
        else:
            raise PathInUseError(
                f"{where} exists, so nothing was extracted. Pass {argument('force', True)} to "
                "replace it, or choose another target."
            )


def _check_room(files: Index, target: str, force: bool) -> None:
    """Refuse before the files are read, which may take hours."""
    files.check()
    for _ in _moves(files, target, force):
        pass


def _merge(files: Index, staging: str, target: str, force: bool) -> None:
    """Move the new tree into a folder that exists. After a failure, undo every move."""
    with ExitStack() as undo:

        def move(source: bytes, destination: bytes) -> None:
            undo.callback(_move_back, destination, source)
            os.rename(source, destination)

        for number, (name, replaces) in enumerate(list(_moves(files, target, force))):
            if replaces:
                move(_join(target, name), _join(staging, f"old-{number}"))
            move(_join(staging, f"new/{name}"), _join(target, name))
        undo.pop_all()


def _move_back(source: bytes, destination: bytes) -> None:
    if not os.path.lexists(destination):  # Or else the move was never made.
        os.rename(source, destination)


def _join(folder: str, name: str) -> bytes:
    return os.path.join(os.fsencode(folder), to_bytes(name))
