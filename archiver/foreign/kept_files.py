"""A file of an unknown format, which goes into an archive as `bytes` without being loaded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from archiver import kinds
from archiver.codecs.core.saver import Saver
from archiver.container.format.records import CHUNK_BYTES
from archiver.container.write.plans import Piece, StorePlan
from archiver.storage.base import Source


@dataclass(frozen=True, eq=False)
class KeptFile:
    source: Source

    def for_dump(self) -> KeptFile | bytes:
        """Return a small file's bytes, so that they can stay in the stream."""
        size = self.source.size()
        return self if size > CHUNK_BYTES else bytes(self.source.read(0, size))


def _reduce(file: KeptFile, saver: Saver) -> Any:
    size = file.source.size()
    blocks = (
        file.source.read(start, min(CHUNK_BYTES, size - start))
        for start in range(0, size, CHUNK_BYTES)
    )
    pieces = (Piece(len(block), block, is_private=True) for block in blocks)
    store = saver.add_store(StorePlan("bytes", {}, size, pieces, exact=True))
    return kinds.bytes, (saver.add_view({"store": store, "nbytes": size}),)


REDUCERS = {KeptFile: _reduce}
