"""The digest algorithms, by the names that a manifest gives them."""

from __future__ import annotations

from collections.abc import Callable

import xxhash

from archiver.storage.base import Buffer

DEFAULT = "xxh3-128"
SIGNED = "blake3"


def _blake3(data: Buffer) -> str:
    import blake3

    return blake3.blake3(memoryview(data).cast("B")).hexdigest()


ALGORITHMS: dict[str, Callable[[Buffer], str]] = {
    "xxh3-128": xxhash.xxh3_128_hexdigest,
    "blake3": _blake3,
}
