"""AES-256-GCM for one chunk.

Invariant: a key is drawn at random here, encrypts one message, and is never given to an encryptor
again. So the nonce can be fixed, and no process, thread, fork or retry can repeat one.
"""

from __future__ import annotations

import os
from typing import Any

from archiver.container.format.records import ChunkSecret
from archiver.storage.base import Buffer
from archiver.storage.system import new_buffer

KEY_BYTES, TAG_BYTES = 32, 16
NONCE = bytes(12)
"""Safe only with a key that encrypts one message."""

_BLOCK_BYTES = 256 << 10
"""A block and its plain text fit in the cache of one core."""
_SLACK_BYTES = 15
"""Older releases of cryptography want this much more room than they fill."""


def _cipher(key: bytes, tag: bytes | None = None) -> Any:
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    return Cipher(algorithms.AES(key), modes.GCM(NONCE, tag))


class Encryptor:
    """Encrypts one chunk, in as many blocks as the caller likes. The size stays the same."""

    def __init__(self, hasher: Any, most_bytes: int) -> None:
        self._key, self._hasher = os.urandom(KEY_BYTES), hasher
        self._context = _cipher(self._key).encryptor()
        self._output = new_buffer(most_bytes + _SLACK_BYTES)

    def update(self, data: Buffer) -> memoryview:
        """Return the encrypted bytes, which the next call overwrites."""
        encrypted = self._output[: self._context.update_into(data, self._output)]
        self._hasher.update(encrypted)
        return encrypted

    def finish(self) -> ChunkSecret:
        self._context.finalize()
        return ChunkSecret(self._key, self._context.tag, self._hasher.hexdigest())


def decrypt_in_place(data: memoryview, secret: ChunkSecret) -> None:
    """If this raises ValueError, what it has left in `data` must not be used."""
    from cryptography.exceptions import InvalidTag

    context = _cipher(secret.key, secret.tag).decryptor()
    output = new_buffer(min(len(data), _BLOCK_BYTES) + _SLACK_BYTES)
    for start in range(0, len(data), _BLOCK_BYTES):
        block = data[start : start + _BLOCK_BYTES]
        block[:] = output[: context.update_into(block, output)]
    try:
        context.finalize()
    except InvalidTag:
        raise ValueError("it fails its authentication tag") from None
