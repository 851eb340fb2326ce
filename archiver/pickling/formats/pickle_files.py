"""Files that are not archives: plain pickles, and the table of formats that hold a pickle."""

from __future__ import annotations

import importlib
import io
import pickletools
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Any

from archiver import limits
from archiver.container.files.base import ContainerReader
from archiver.container.files.opening import OtherFile, OtherFolder
from archiver.errors import CorruptArchiveError, storage_errors
from archiver.pickling.parse.parser import RAW_DATA_NAMES, Parser

_HEAD_BYTES = 64
_PICKLES_LOOKED_AT = 1000
_BUFFER_BYTES = 1 << 20

_BY_FIRST_BYTES = {
    rb"\x1f\x8b|\x78[\x01\x5e\x9c\xda]|BZh|\xfd7zXZ|\x5d\0|\x04\x22M\x18|\x28\xb5\x2f\xfd": (
        "compressed"
    ),
    rb"(\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20|L119547037146038801333356)": "torch_files",
}
_ZIP_READERS = ("torch_files", "graphlab.archives", "compressed")
"""Modules of `archiver.foreign`. Their `open_other` returns None for another format's file."""
_FOLDER_READER = "graphlab.archives"


class PickleFile:
    """A plain pickle. A foreign format overrides what it does otherwise."""

    format = "plain pickle"
    has_one_memo = False
    """Whether several pickles in it are known to be the dumps of one pickler, as in an archive."""

    def __init__(self, opened: OtherFile) -> None:
        self.url, self.file = opened.url, opened.file

    def size(self) -> int:
        return self.file.size

    def stream(self) -> IO[bytes]:
        """Return the pickle's bytes, with a position of their own."""
        return io.BufferedReader(self.file.reopened(), _BUFFER_BYTES)

    def parser(self, stream: IO[bytes]) -> Parser:
        return Parser(stream, python2_names=is_old_protocol(stream), plain_url=self.url)

    def has_more(self, stream: IO[bytes], dumps_read: int) -> bool:
        return stream.tell() < self.file.size

    def has_separate_memos(self) -> bool:
        """The file does not say, but one `Pickler`'s later dumps refer to what they never put."""
        if self.has_one_memo:
            return False
        stream, count = self.stream(), 0
        with suppress(ValueError, OverflowError, MemoryError):  # Damage is the parser's to report.
            while self.has_more(stream, count) and count < _PICKLES_LOOKED_AT:
                put, count = set[Any](), count + 1
                for opcode, argument, _ in pickletools.genops(stream):
                    if opcode.name.endswith(("PUT", "MEMOIZE")):
                        put.add(len(put) if argument is None else argument)
                    elif opcode.name.endswith("GET") and argument not in put:
                        return False
        return True

    def is_ordinary(self) -> bool:
        """Whether pickle's own unpickler can read it, as far as its start tells."""
        start = self.file.reopened().read(_BUFFER_BYTES // 16)
        return not any(name.rpartition(".")[2].encode() in start for name in RAW_DATA_NAMES)

    def unreadable(self, cause: str) -> CorruptArchiveError:
        return CorruptArchiveError(
            f"{self.url}: this file is neither an archive nor a whole pickle ({cause}). Check "
            "the path, or restore the file from a copy. For other formats, use `archiver import`."
        )

    def leave_tables_unloaded(self, roots: Iterable[Any]) -> None:
        """Hear that these graphs will be built only to be dumped, so tables may be streamed."""

    def close(self) -> None:
        self.file.close()


def is_old_protocol(stream: IO[bytes]) -> bool:
    """Whether the next pickle may use Python 2's names."""
    start = stream.read(2)
    stream.seek(-len(start), io.SEEK_CUR)
    return start[:1] != b"\x80" or start < b"\x80\x03"


def recognise(opened: OtherFile | OtherFolder) -> PickleFile | ContainerReader:
    """Open a file as its content says. The result owns it."""
    if isinstance(opened, OtherFolder):
        return importlib.import_module(f"archiver.pickling.formats.{_FOLDER_READER}").open_folder(
            opened
        )
    try:
        with storage_errors(opened.url, "read the archive"), limits.memory_errors(opened.url):
            head = opened.file.reopened().read(_HEAD_BYTES)
            by_head = [name for key, name in _BY_FIRST_BYTES.items() if re.match(key, head, re.S)]
            for name in _ZIP_READERS if opened.zip else by_head:
                if found := importlib.import_module(f"archiver.pickling.formats.{name}").open_other(
                    opened
                ):
                    return found
            if opened.zip:
                opened.zip.explain_absence()
            return PickleFile(opened)
    except BaseException:
        opened.file.close()
        raise
