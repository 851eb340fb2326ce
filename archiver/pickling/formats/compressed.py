"""Files that were compressed whole, as `gzip`, joblib and `DataFrame.to_pickle` leave them.

The content goes to a temporary file first. So its checksum has passed before anything parses it,
and it can be read at any offset.
"""

from __future__ import annotations

import io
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

_Inflate = Callable[[IO[bytes]], Iterator[bytes]]


def _pieces(file: Any) -> Iterator[bytes]:
    return iter(partial(file.read, _PIECE_BYTES), b"")


def _gzip(file: IO[bytes]) -> Iterator[bytes]:
    import gzip

    return _pieces(gzip.open(file))


def _bzip2(file: IO[bytes]) -> Iterator[bytes]:
    import bz2

    return _pieces(bz2.open(file))


def _lzma(file: IO[bytes]) -> Iterator[bytes]:
    import lzma

    return _pieces(lzma.open(file))


def _zlib(file: IO[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    while not inflater.eof:
        packed = inflater.unconsumed_tail or file.read(_PIECE_BYTES)
        piece = inflater.decompress(packed, _PIECE_BYTES)
        if not packed and not piece:
            raise EOFError("it ends too early")
        yield piece


def _by_arrow(method: str, file: IO[bytes]) -> Iterator[bytes]:
    import pyarrow as pa

    return _pieces(pa.CompressedInputStream(file, method))


_METHODS: dict[tuple[bytes, ...], _Inflate] = {
    (b"\x1f\x8b",): _gzip,
    (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"): _zlib,
    (b"BZh",): _bzip2,
    (b"\xfd7zXZ", b"\x5d\0"): _lzma,
    (b"\x04\x22M\x18",): partial(_by_arrow, "lz4"),
    (b"\x28\xb5\x2f\xfd",): partial(_by_arrow, "zstd"),
}


def _method(file: SourceFile) -> _Inflate | None:
    head = file.reopened().read(8)
    return next((method for starts, method in _METHODS.items() if head.startswith(starts)), None)


class _Temporary(FileObjectSource):
    def close(self) -> None:
        self._file.close()


def _inflate(opened: OtherFile) -> Iterator[bytes] | None:
    if opened.zip is None:
        method = _method(opened.file)
        return method(io.BufferedReader(opened.file.reopened())) if method else None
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
    return _Temporary(kept)
