"""The order of a shuffle: the MD5 of the salt and then the key, read as a big-endian number.

TensorFlow Datasets uses the same order. Users rely on it, so it must never change.
"""

from __future__ import annotations

import hashlib
import io
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from archiver.codecs.frames import layouts
from archiver.errors import UsageError, shown
from archiver.names import public

HASH = pa.binary(16)
_ROWS_AT_ONCE = 1 << 14
"""Bounds the Python objects that are alive together."""


@public("archiver.training")
def get_bucket_number(hkey: int, shards: int) -> int:
    """Find the bucket of a hash, when all 128-bit hashes are divided into equal ranges.

    Args:
        hkey: The hash, as an int from 0 to `2**128 - 1`.
        shards: The number of buckets.

    Returns:
        `(hkey * shards) >> 128`, which is from 0 to `shards - 1`.

    Raises:
        TypeError: An argument is not an integer.
    """
    return (hkey * operator.index(shards)) >> 128


def key_bytes(key: Any, what: str = "key") -> bytes:
    """Return the bytes that are hashed. So `3`, `"3"` and `b"3"` are one key."""
    if isinstance(key, bytes):
        return key
    try:
        if isinstance(key, str):
            return key.encode()
        if not isinstance(key, bool):
            return b"%d" % operator.index(key)
    except (TypeError, UnicodeEncodeError):
        pass
    raise UsageError(f"the {what} {shown(key)} cannot be hashed. Use an int, bytes or valid text.")


def salted(salt: Any) -> Any:
    """Return the hash of the salt, to be copied and updated with each key."""
    return hashlib.md5(key_bytes(salt, "salt"), usedforsecurity=False)


def hash_keys(salt_hash: Any, keys: pa.Array) -> pa.Array:
    """Hash an array of `large_binary` that has no nulls."""
    hashes, copy = bytearray(), salt_hash.copy
    for some in byte_strings(keys):
        for key in some:
            md5 = copy()
            md5.update(key)
            hashes += md5.digest()
    return hash_array(hashes)


def hash_array(hashes: bytearray) -> pa.Array:
    return pa.Array.from_buffers(HASH, len(hashes) // 16, [None, pa.py_buffer(hashes)])


def words(hashes: pa.Array, dtype: str) -> Any:
    """View hashes as rows of big-endian numbers, the most significant first."""
    each = 16 // np.dtype(dtype).itemsize
    flat = layouts.numbers(hashes.buffers()[1], dtype, hashes.offset * each, len(hashes) * each)
    return flat.reshape(-1, each)


def bucket_counts(hashes: pa.Array, shards: int) -> Any:
    """Count hashes by `get_bucket_number`, in a long multiplication, since NumPy has no uint128."""
    carry = np.zeros(len(hashes), np.int64)
    for word in words(hashes, ">u4").T[::-1]:
        carry = (word.astype(np.int64) * shards + carry) >> 32
    return np.bincount(carry, minlength=shards)


def byte_strings(values: pa.Array) -> Iterator[Iterator[bytes]]:
    """Yield the values of a `large_binary` array in runs, faster than Arrow's scalars would."""
    offsets, data = layouts.offsets(values), memoryview(values.buffers()[2] or b"")
    for start in range(0, len(values), _ROWS_AT_ONCE):
        ends = offsets[start : start + _ROWS_AT_ONCE + 1]
        yield map(io.BytesIO(data[ends[0] : ends[-1]]).read, np.diff(ends).tolist())
