"""Choose the files that `archiver extract` writes, and write them to a stream."""

from __future__ import annotations

import tarfile
import time
from itertools import pairwise
from typing import IO

from archiver.codecs.folders import index
from archiver.codecs.folders.folder import folder_of
from archiver.codecs.folders.index import EXECUTABLE, FILE, FOLDER, LINK, Entry, Files
from archiver.codecs.folders.subtree import Subtree
from archiver.errors import SelectionError, UsageError, printable, shown
from archiver.inspection.files import Inside
from archiver.inspection.finding import folder_at
from archiver.storage.fileobj import MemorySource
from archiver.tree.node import Node

_MOST_PLACES_SHOWN = 8
_TAR_TYPES = {FOLDER: tarfile.DIRTYPE, LINK: tarfile.SYMTYPE}


class _Bytes(Files):
    """A `bytes` value, as one file."""

    def __init__(self, value: Node, name: str) -> None:
        self._source = value.source() or MemorySource(value.raw)
        entry = Entry(name, FILE, 0, self._source.size(), time.time_ns(), "")
        super().__init__(value.contents.url, index.page_of([entry]))

    def read(self, start: int, stop: int) -> bytes:
        return bytes(self._source.read(start, stop - start))


def files_of(found: Node | Inside, last_key: str | None) -> tuple[Files, bool]:
    """Return the files that a value stands for, and whether it is one file and not a folder."""
    if isinstance(found, Node):
        if last_key and (type(found.raw) in (bytes, bytearray) or _is_stored_bytes(found)):
            return _Bytes(found, _file_name(found, last_key)), True
        if folder := folder_at(found):
            return folder.files, False
        raise _no_files(found)
    if (entry := found.files.resolve(found.entry)) is None:
        raise SelectionError(f"{found.where} is a broken link. Name a file or a folder.")
    return Subtree(found.files, entry, found.last_name), entry.is_file


def _is_stored_bytes(value: Node) -> bool:
    return (store := value.store()) is not None and store.kind in ("bytes", "bytearray")


def _file_name(value: Node, key: str) -> str:
    try:
        index.check_name(name := key.rpartition("/")[2], FILE)
    except ValueError:
        raise UsageError(
            f"{value.where}: {shown(key)} cannot be the name of a file. Load it in Python instead."
        ) from None
    return name


def _no_files(value: Node) -> UsageError:
    stores = value.contents.manifest.stores if value.contents.manifest else []
    places = value.places_of({n for n, store in enumerate(stores) if store.kind == "files"})
    remedy = "`archiver export` writes arrays and tables as files."
    if places:
        remedy = f"Name the keys of one that it holds: {', '.join(places[:_MOST_PLACES_SHOWN])}."
    return UsageError(
        f"{value.where} is a {printable(value.type)}, and not a Folder or bytes. {remedy}"
    )


def write_bytes(files: Files, output: IO[bytes]) -> None:
    for start, stop in pairwise(files.cuts(0, files.totals().nbytes)):
        output.write(files.read(start, stop))


def write_tar(files: Files, output: IO[bytes]) -> None:
    files.check()  # A stream cannot be taken back.
    folder = folder_of(files)
    with tarfile.open(fileobj=output, mode="w|", encoding="utf-8") as tar:
        for entry in files.below():
            info = tarfile.TarInfo(entry.name)
            info.type, info.linkname = _TAR_TYPES.get(entry.kind, tarfile.REGTYPE), entry.target
            info.size, info.mtime = entry.size, entry.mtime_ns // 10**9
            info.mode = 0o755 if entry.kind in (EXECUTABLE, FOLDER) else 0o644
            tar.addfile(info, folder.open(entry.name) if entry.is_file else None)
