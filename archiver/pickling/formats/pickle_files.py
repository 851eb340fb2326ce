"""`PickleFile`: a plain pickle, and the base class of the other formats that hold a pickle."""

from __future__ import annotations

import io
import os
import pickletools
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import IO, Any

from archiver.container.files.opening import OtherFile
from archiver.errors import CorruptArchiveError
from archiver.pickling.formats.joblib_files import WRAPPERS, read_inline
from archiver.pickling.parse.graph import Call
from archiver.pickling.parse.parser import Parser, is_old_protocol
from archiver.pickling.parse.tally import tally_of

_PICKLES_LOOKED_AT = 1000
_BUFFER_BYTES = 1 << 20
_INSPECTED_OPCODE_BYTES = 192
"""What an opcode counts for while the memos are looked at. That is slow, so it must stop soon."""


class PickleFile:
    """A plain pickle. Another format overrides the methods in which it differs."""

    format = "plain pickle"
    has_one_memo = False
    """Whether several pickles in it are known to be the dumps of one pickler, as in an archive."""
    has_only_pickles = True
    """Whether its stream is all opcodes, apart from the arrays that joblib announces."""
    folder: str | None = None
    """The real path of the local folder that it is in, if there is one."""

    def __init__(self, opened: OtherFile) -> None:
        self.url, self.file = opened.url, opened.file

    def set_path(self, path: str) -> None:
        """Record the local path, so that the files beside it can be found."""
        self.folder = os.path.realpath(os.path.dirname(path))

    def size(self) -> int:
        return self.file.size

    def stream(self) -> IO[bytes]:
        """Return the pickle's bytes, with a position of their own."""
        return io.BufferedReader(self.file.reopened(), _BUFFER_BYTES)

    def stream_size(self) -> int:
        return self.stream().seek(0, io.SEEK_END)

    def parser(self, stream: IO[bytes]) -> Parser:
        return Parser(
            stream,
            python2_names=is_old_protocol(stream),
            plain_url=self.url,
            raw_readers={
                dotted: partial(_read_array, name, self.folder) for dotted, name in WRAPPERS.items()
            },
        )

    def building(self) -> AbstractContextManager[None]:
        """Surround the building of values. Their bytes may arrive as late as the block's end."""
        return nullcontext()

    def has_more(self, stream: IO[bytes], dumps_read: int) -> bool:
        return stream.tell() < self.file.size

    def has_separate_memos(self, stream: IO[bytes]) -> bool:
        """True unless a pickle uses a memo entry that it did not define: the file has no flag."""
        if self.has_one_memo:
            return False
        tally, count = tally_of(stream), 0
        with suppress(ValueError, OverflowError, MemoryError):  # Damage is the parser's to report.
            while self.has_more(stream, count) and count < _PICKLES_LOOKED_AT:
                put, count = set[Any](), count + 1
                for opcode, argument, _ in pickletools.genops(stream):
                    if tally.share:
                        tally.add(_INSPECTED_OPCODE_BYTES)
                    if opcode.name.endswith(("PUT", "MEMOIZE")):
                        put.add(len(put) if argument is None else argument)
                    elif opcode.name.endswith("GET") and argument not in put:
                        return False
                    elif type(argument) is str and argument.endswith("ArrayWrapper"):
                        return True  # It is joblib's, and what follows may not be opcodes.
        return True

    def is_ordinary(self) -> bool:
        """Whether pickle's own unpickler can read it, as far as its start tells."""
        start = self.file.reopened().read(_BUFFER_BYTES // 16)
        return not any(name.encode() in start for name in set(WRAPPERS.values()))

    def unreadable(self, cause: str) -> CorruptArchiveError:
        return CorruptArchiveError(
            f"{self.url}: this file is neither an archive nor a whole pickle ({cause}). Check "
            "the path, or restore the file from a copy. For other formats, use `archiver import`."
        )

    def leave_tables_unloaded(self, roots: Iterable[Any]) -> None:
        """Announce that these graphs are built only to be dumped, so tables may be streamed."""

    def close(self) -> None:
        self.file.close()


def _read_array(wrapper: str, folder: str | None, parser: Parser, state: Any) -> Call:
    if wrapper == "NumpyArrayWrapper":
        return read_inline(parser, state)
    from archiver.pickling.formats.joblib_beside import read_compressed, read_npy

    return (read_npy if wrapper == "NDArrayWrapper" else read_compressed)(folder, parser, state)
