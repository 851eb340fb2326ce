"""Turn one chunk into the bytes that are stored, and back.

Nothing else hashes, compresses or encrypts a chunk.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import xxhash

from archiver.container.format import cipher, compression
from archiver.container.format.records import MAX_CHUNK_BYTES, Chunk, ChunkSecret
from archiver.storage.base import Buffer
from archiver.storage.system import new_buffer

FAST, STRONG = "xxh3-128", "blake3"
"""Both detect damage. Only the second also resists a forger, so signed archives use it."""


_BLOCK_BYTES = 1 << 20
"""It fits in the cache of one core."""


def _blake3(data: Buffer = b"") -> Any:
    import blake3

    return blake3.blake3(memoryview(data).cast("B"))


_HASHERS: dict[str, Callable[[], Any]] = {FAST: xxhash.xxh3_128, STRONG: _blake3}
DIGESTS: dict[str, Callable[[Buffer], str]] = {
    FAST: xxhash.xxh3_128_hexdigest,
    STRONG: lambda data: _blake3(data).hexdigest(),
}


class EncodedChunk(NamedTuple):
    """A chunk's bytes as they are stored, with the size and digest of the original."""

    size: int
    digest: str
    stored: Buffer
    compression: str | None
    secret: ChunkSecret | None = None


class ChunkCodec(NamedTuple):
    """Whoever writes or reads a chunk, in whatever process, holds one. It can be pickled."""

    algorithm: str = FAST
    level: int | None = None
    """The zstd level for new chunks, or None to store them as they are."""
    outer_algorithm: str | None = None
    """That of the digests of encrypted bytes, or None if chunks are not encrypted."""

    def digest(self, data: Buffer) -> str:
        return DIGESTS[self.algorithm](data)

    def hashed(self, data: Buffer | EncodedChunk) -> EncodedChunk:
        """Take the digest and no more, which is enough to compare two chunks."""
        if isinstance(data, EncodedChunk):
            return data
        if len(data) > MAX_CHUNK_BYTES:
            raise ValueError(
                f"a codec made a chunk of {len(data)} bytes, which is too large to load"
            )
        return EncodedChunk(len(data), DIGESTS[self.algorithm](data), data, None)

    def encode(self, data: Buffer | EncodedChunk, width: int = 0) -> EncodedChunk:
        """Hash, compress and encrypt a chunk. No step that it has been through is repeated."""
        chunk = self.hashed(data)
        if chunk.secret:
            return chunk
        if self.level is not None and not chunk.compression:
            chunk = EncodedChunk(*chunk[:2], *compression.compress(chunk.stored, width, self.level))
        if encryptor := self._encryptor(len(chunk.stored)):
            return chunk._replace(stored=encryptor.update(chunk.stored), secret=encryptor.finish())
        return chunk

    def _encryptor(self, most_bytes: int) -> cipher.Encryptor | None:
        if self.outer_algorithm is None:
            return None
        return cipher.Encryptor(_HASHERS[self.outer_algorithm](), most_bytes)

    def encode_through(
        self, data: Buffer, write: Callable[[int, Buffer], None]
    ) -> tuple[str, ChunkSecret | None]:
        """Write an uncompressed chunk whose memory may be changing. Return its digest and key.

        Each block is copied, hashed and written while it is in the processor's cache, where the
        copy costs next to nothing. Copying the whole chunk first makes a dump a third slower.
        """
        import numpy as np

        hasher, block = _HASHERS[self.algorithm](), np.asarray(new_buffer(_BLOCK_BYTES))
        source, encryptor = np.frombuffer(data, np.uint8), self._encryptor(_BLOCK_BYTES)
        for start in range(0, len(source), _BLOCK_BYTES):
            copy = block[: len(source) - start]
            copy[:] = source[start : start + _BLOCK_BYTES]
            hasher.update(copy.data)
            write(start, encryptor.update(copy.data) if encryptor else copy.data)
        return hasher.hexdigest(), encryptor.finish() if encryptor else None

    def decode(
        self, stored: memoryview, chunk: Chunk, into: memoryview, verify: bool = True
    ) -> None:
        """Put a chunk's original bytes in `into`, or raise ValueError with what is wrong.

        An uncompressed chunk is checked in place: the caller has read it straight into `into`.
        An encrypted chunk is decrypted where it lies.
        """
        if secret := chunk.secret:
            # Every recipient can forge a tag. So a signature rests on a strong digest: that of the
            # original bytes if there is one, or else that of the encrypted bytes.
            rests_on_outer = verify and self.outer_algorithm == STRONG != self.algorithm
            if rests_on_outer and DIGESTS[STRONG](stored) != secret.stored_digest:
                raise ValueError("it fails its digest")
            cipher.decrypt_in_place(stored, secret)
        if chunk.compression:
            compression.decompress(chunk, stored, into)
        if verify and DIGESTS[self.algorithm](into) != chunk.digest:
            raise ValueError("it fails its digest")
