"""Read untrusted bytes in order. A read past the end raises ValueError."""

from __future__ import annotations

import struct
from typing import Any

_U64 = struct.Struct("<Q")


class Cursor:
    __slots__ = ("at", "data")

    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    @property
    def left(self) -> int:
        return len(self.data) - self.at

    def skip(self, size: int) -> int:
        """Skip `size` bytes, and return the offset of the first."""
        start = self.at
        if not 0 <= size <= len(self.data) - start:
            raise ValueError(f"{size} bytes are called for where {self.left} are left")
        self.at = start + size
        return start

    def take(self, size: int) -> bytes:
        return self.data[self.skip(size) : self.at]

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack_from(self.data, self.skip(layout.size))

    def u8(self) -> int:
        return self.data[self.skip(1)]

    def u64(self) -> int:
        return _U64.unpack_from(self.data, self.skip(8))[0]

    def count(self, item_bytes: int) -> int:
        """Read a count, and check that so many items of at least `item_bytes` can still follow."""
        count = self.u64()
        if count * item_bytes > self.left:
            raise ValueError(f"{count} items are called for where {self.left} bytes are left")
        return count

    def text(self) -> bytes:
        return self.take(self.u64())

    def varint(self) -> int:
        first = self.u8()
        size = VARINT_BYTES[first]
        rest = int.from_bytes(self.take(size - 1), "little")
        return rest if size == 9 else (rest << 8 | first) >> size

    def finish(self) -> None:
        if self.left:
            raise ValueError(f"{self.left} bytes are left over")


VARINT_BYTES = [9 if byte & 127 == 127 else (byte ^ byte + 1).bit_length() for byte in range(256)]
"""A varint's size, indexed by its first byte.

The size is one more than the number of trailing 1 bits. Seven of those mean that a u64 follows.
"""
