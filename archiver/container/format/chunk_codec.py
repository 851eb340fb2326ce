"""Turn one chunk into the bytes that are stored, and back. Nothing else hashes or compresses it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import xxhash

from archiver.container.format import compression
from archiver.container.format.records import MAX_CHUNK_BYTES, Chunk
from archiver.storage.base import Buffer

FAST, STRONG = "xxh3-128", "blake3"
"""Both detect damage. Only the second also resists a forger, so signed archives use it."""


def _blake3(data: Buffer) -> str:
    import blake3

    return blake3.blake3(memoryview(data).cast("B")).hexdigest()


DIGESTS: dict[str, Callable[[Buffer], str]] = {FAST: xxhash.xxh3_128_hexdigest, STRONG: _blake3}


class EncodedChunk(NamedTuple):
    """A chunk's bytes as they are stored, with the size and digest of the original."""

    size: int
    digest: str
    stored: Buffer
    compression: str | None


class ChunkCodec(NamedTuple):
    """Whoever writes or reads a chunk, in whatever process, holds one. It can be pickled."""

    algorithm: str = FAST
    level: int | None = None
    """The zstd level for new chunks, or None to store them as they are."""

    def digest(self, data: Buffer) -> str:
        return DIGESTS[self.algorithm](data)

    def hashed(self, data: Buffer | EncodedChunk) -> EncodedChunk:
        """Take the digest and no more, which is enough to compare two chunks."""
        if isinstance(data, EncodedChunk):
            return data
        if len(data) > MAX_CHUNK_BYTES:
            raise ValueError(f"a codec made a chunk of {len(data)} bytes, which none could read")
        return EncodedChunk(len(data), DIGESTS[self.algorithm](data), data, None)

    def encode(self, data: Buffer | EncodedChunk, width: int = 0) -> EncodedChunk:
        """Hash and compress a chunk. Steps that it has already been through are not repeated."""
        chunk = self.hashed(data)
        if self.level is None or chunk.compression:
            return chunk
        return EncodedChunk(*chunk[:2], *compression.compress(chunk.stored, width, self.level))

    def decode(self, stored: Buffer, chunk: Chunk, into: memoryview, verify: bool = True) -> None:
        """Put a chunk's original bytes in `into`, or raise ValueError with what is wrong.

        An uncompressed chunk is checked in place: the caller has read it straight into `into`.
        """
        if chunk.compression:
            compression.decompress(chunk, stored, into)
        if verify and DIGESTS[self.algorithm](into) != chunk.digest:
            raise ValueError("it fails its digest")
