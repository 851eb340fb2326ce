"""Compress and decompress one chunk."""

from __future__ import annotations

import re
from typing import Any

from archiver.container.stores import Chunk
from archiver.errors import UsageError
from archiver.storage.base import Buffer

METHODS = ("zstd", "zstd-planes")

_DEFAULT_LEVEL = 1
_MAX_LEVEL = 22
_PLANES_FROM_BYTES = 4096


def parse_level(setting: str | None) -> int | None:
    """Return the zstd level that a `compression=` argument asks for."""
    if setting is None:
        return None
    match = re.fullmatch(r"zstd(?::(\d\d?))?", setting) if isinstance(setting, str) else None
    if match and 1 <= (level := int(match[1] or _DEFAULT_LEVEL)) <= _MAX_LEVEL:
        return level
    raise UsageError(
        f"compression={setting!r} is unknown. Use None, 'zstd', or 'zstd:1' to 'zstd:{_MAX_LEVEL}'."
    )


def compress(data: Buffer, width: int, level: int) -> tuple[Buffer, str | None]:
    """Return the bytes to store and their method. Data that does not shrink stays as it is."""
    import zstandard

    method, source = "zstd", data
    if width > 1 and len(data) >= _PLANES_FROM_BYTES and not len(data) % width:
        method, source = "zstd-planes", _to_planes(data, width)
    packed = zstandard.ZstdCompressor(level=level).compress(source)
    return (packed, method) if len(packed) < len(data) else (data, None)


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

    numbers = np.frombuffer(data, np.uint8).reshape(-1, width)
    planes = np.empty((width, len(numbers)), np.uint8)
    for byte in range(width):
        planes[byte] = numbers[:, byte]
    return planes.reshape(-1).data


def _from_planes(data: Buffer, width: int, into: memoryview) -> None:
    import numpy as np

    planes = np.frombuffer(data, np.uint8).reshape(width, -1)
    numbers = np.frombuffer(into, np.uint8).reshape(-1, width)
    for byte in range(width):
        numbers[:, byte] = planes[byte]
