"""Files that were compressed whole, as `gzip`, joblib and `DataFrame.to_pickle` leave them.

The content goes to a temporary file first. So its checksum has passed before anything parses it,
and it can be read at any offset.
"""

from __future__ import annotations

import io
import pickle
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from archiver import limits
from archiver.checks import reading
from archiver.container.files.opening import OtherFile
from archiver.container.files.source_file import SourceFile
from archiver.storage.base import Source
from archiver.storage.fileobj import FileObjectSource

_PIECE_BYTES = 1 << 20
_IN_MEMORY_BYTES = 32 << 20
_FREE_BYTES = 64 << 20
"""What a file may inflate to, however small it is: bzip2 makes next to nothing of zeros."""
_GZIP = b"\x1f\x8b"
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS
_OLD_JOBLIB_HEADER_BYTES = 32

_Inflate = Callable[[IO[bytes]], Iterator[bytes]]


def _pieces(file: Any) -> Iterator[bytes]:
    return iter(partial(file.read, _PIECE_BYTES), b"")


def _member(inflater: Any, file: IO[bytes]) -> Iterator[bytes]:
    """Inflate one stream, and leave the file where that ends."""
    size = 256  # It grows, so that a file of many small streams takes linear time.
    while not inflater.eof:
        packed = getattr(inflater, "unconsumed_tail", b"")
        if not packed and getattr(inflater, "needs_input", True):
            packed, size = file.read(size), min(2 * size, _PIECE_BYTES)
            is_spent = not packed
        else:
            is_spent = False
        piece = inflater.decompress(packed, _PIECE_BYTES)
        if is_spent and not piece and not inflater.eof:
            raise EOFError("it ends too early")
        yield piece
    file.seek(-len(inflater.unused_data), io.SEEK_CUR)


def _zlib(file: IO[bytes]) -> Iterator[bytes]:
    return _member(zlib.decompressobj(_ZLIB_OR_GZIP), file)


def _bzip2(file: IO[bytes]) -> Iterator[bytes]:
    import bz2

    return _member(bz2.BZ2Decompressor(), file)


def _lzma(file: IO[bytes]) -> Iterator[bytes]:
    import lzma

    return _member(lzma.LZMADecompressor(), file)


def old_joblib(file: IO[bytes]) -> Iterator[bytes]:
    """Before 0.10, joblib wrote "ZF", the size as text with spaces after it, and a zlib stream."""
    start = file.tell()
    header = re.match(rb"ZF0x[0-9a-f]+L? +", file.read(_OLD_JOBLIB_HEADER_BYTES))
    if header is None:
        raise ValueError("its header is not joblib's")
    file.seek(start + header.end())
    return _zlib(file)


def _by_arrow(method: str, file: IO[bytes]) -> Iterator[bytes]:
    import pyarrow as pa

    return _pieces(pa.CompressedInputStream(file, method))


_METHODS: dict[tuple[bytes, ...], _Inflate] = {
    (b"ZF0x",): old_joblib,
    (_GZIP, b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"): _zlib,
    (b"BZh",): _bzip2,
    (b"\xfd7zXZ", b"\x5d\0"): _lzma,
    (b"\x04\x22M\x18",): partial(_by_arrow, "lz4"),
    (b"\x28\xb5\x2f\xfd",): partial(_by_arrow, "zstd"),
}


def _method(file: IO[bytes]) -> _Inflate | None:
    head = file.read(8)
    file.seek(-len(head), io.SEEK_CUR)
    return next((method for starts, method in _METHODS.items() if head.startswith(starts)), None)


def _members(file: io.BufferedReader) -> Iterator[bytes]:
    """Each dump into one open file makes a stream of its own, perhaps by another method."""
    is_gzip, start = file.peek().startswith(_GZIP), b""
    while method := _method(file):
        for piece in method(file):
            start = start or piece[:1]
            yield piece
        if file.closed:  # Arrow has read all of it.
            return
        while (ahead := file.peek()[:256]).startswith(b"\0"):  # Padding, as gzip and xz allow.
            file.read(len(ahead) - len(ahead.lstrip(b"\0")))
    if start == pickle.PROTO:  # A dump that is not compressed may follow.
        yield from _pieces(file)
    elif is_gzip and file.peek():  # The other methods allow that.
        raise ValueError("other bytes follow its end")


class _Temporary(FileObjectSource):
    packed_size: int

    def close(self) -> None:
        self._file.close()


def _inflate(opened: OtherFile) -> Iterator[bytes] | None:
    if opened.zip is None:
        if _method(opened.file.reopened()) is None:  # type: ignore[arg-type]
            return None
        return _members(io.BufferedReader(opened.file.reopened()))
    if len(opened.zip.infos) != 1:
        return None
    (name,) = opened.zip.infos
    return _pieces(opened.zip.checked(name)) if opened.zip.read(name, 1) == b"\x80" else None


def unpacked(opened: OtherFile) -> Source | None:
    """Return what a compressed file holds, and close that file. None if it is not compressed."""
    if isinstance(opened.file.source, _Temporary):  # A file can be made to inflate to itself.
        return None
    with reading(opened.url, "compressed"):
        if (pieces := _inflate(opened)) is None:
            return None
        kept = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        try:
            for piece in pieces:
                kept.write(piece)
                grown = (kept.tell() - _FREE_BYTES) // opened.file.size
                limits.INFLATION.check(grown, opened.url)
            kept.seek(0)
        except BaseException:
            kept.close()
            raise
    opened.file.close()
    source = _Temporary(kept)
    source.packed_size = opened.file.size
    return source


def stored_size(file: SourceFile) -> int:
    """Return a file's size, or the size that it had before it was unpacked."""
    return file.source.packed_size if isinstance(file.source, _Temporary) else file.size
