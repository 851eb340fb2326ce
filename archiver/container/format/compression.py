"""Compress and decompress one chunk."""

from __future__ import annotations

import re
from typing import Any

from archiver.arguments import argument
from archiver.container.format.records import Chunk
from archiver.errors import UsageError
from archiver.storage.base import Buffer

METHODS = ("zstd", "zstd-planes")

_DEFAULT_LEVEL = 1
_MAX_LEVEL = 22
_PLANES_FROM_BYTES = 4096
_SAMPLE_BYTES = 32 << 10


def parse_level(setting: str | None) -> int | None:
    """Return the zstd level that a `compression=` argument asks for."""
    if setting is None:
        return None
    match = re.fullmatch(r"zstd(?::(\d\d?))?", setting) if isinstance(setting, str) else None
    if match and 1 <= (level := int(match[1] or _DEFAULT_LEVEL)) <= _MAX_LEVEL:
        return level
    raise UsageError(
        f"{argument('compression', setting)} is unknown. Use 'zstd', or 'zstd:1' to "
        f"'zstd:{_MAX_LEVEL}'. For no compression, use None in Python and 'none' in the command."
    )


def compress(data: Buffer, width: int, level: int) -> tuple[Buffer, str | None]:
    """Return the bytes to store and their method. Data that does not shrink stays as it is."""
    if _prefers_planes(data, width, level):
        method, packed = "zstd-planes", _compress_planes(data, width, level)
    else:
        method, packed = "zstd", _compress_plain(data, level)
    return (packed, method) if len(packed) < len(data) else (data, None)


def _prefers_planes(data: Buffer, width: int, level: int) -> bool:
    if width not in (2, 4, 8) or len(data) < _PLANES_FROM_BYTES or len(data) % width:
        return False
    if len(data) < 8 * _SAMPLE_BYTES:
        return True
    # A few distinct values, such as prices, repeat whole, and planes would hide that.
    middle = len(data) // 2 // width * width
    sample = memoryview(data)[middle : middle + _SAMPLE_BYTES]
    return len(_compress_planes(sample, width, level)) <= len(_compress_plain(sample, level))


def _compress_plain(data: Buffer, level: int) -> bytes:
    import zstandard

    return zstandard.ZstdCompressor(level=level).compress(data)


def _compress_planes(data: Buffer, width: int, level: int) -> bytes:
    import zstandard

    # Matches among exponents are chance, and cost more than they save. Looking only for long,
    # near ones leaves the work to the entropy coder, which is both smaller and twice as fast.
    tuning = {"min_match": 7, "hash_log": 8} if level == _DEFAULT_LEVEL else {}
    settings = zstandard.ZstdCompressionParameters.from_level(
        level, source_size=len(data), **tuning
    )
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj(len(data))
    packed = []
    for plane in _to_planes(data, width):  # A block has one code table, so no two planes share one.
        packed += [stream.compress(plane), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*packed, stream.flush()])


def decompress(chunk: Chunk, stored: Buffer, into: memoryview) -> None:
    """Fill `into`, or raise ValueError. No input makes this produce more than `into` holds."""
    import numpy as np
    import zstandard

    planes = chunk.compression == "zstd-planes"
    if planes and (chunk.width < 2 or chunk.size % chunk.width):
        raise ValueError("its size is not a multiple of its width")
    target = np.empty(chunk.size, np.uint8).data if planes else into
    try:
        if zstandard.frame_content_size(stored) != chunk.size:
            raise ValueError("it does not inflate to its declared size")
        with zstandard.ZstdDecompressor().stream_reader(stored) as reader:
            if reader.readinto(target) != chunk.size or reader.read(1):
                raise ValueError("it does not inflate to its declared size")
    except zstandard.ZstdError as error:
        raise ValueError(f"it cannot be decompressed ({error})") from error
    if planes:
        _from_planes(target, chunk.width, into)


def _to_planes(data: Buffer, width: int) -> Any:
    """Group the first byte of every number, then the second, and so on."""
    import numpy as np

    count = len(data) // width
    planes = np.empty((width, count), np.uint8)
    for byte in range(width):
        # Cutting shifted words to their low byte is vectorised, and a strided copy is not.
        planes[byte, :-1] = np.ndarray(count - 1, f"<u{width}", data, byte)
        planes[byte, -1] = data[byte - width]
    return planes


def _from_planes(data: Buffer, width: int, into: memoryview) -> None:
    import numpy as np

    planes = np.frombuffer(data, np.uint8).reshape(width, -1)
    numbers = np.frombuffer(into, np.uint8).reshape(-1, width)
    for byte in range(width):
        numbers[:, byte] = planes[byte]
