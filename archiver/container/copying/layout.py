"""Decide which chunks of a copy go in which part.

The result depends only on the source's manifest. So a copy knows what a killed copy of the same
source has left, with no journal: a part is named after its chunks, and their offsets follow.

Invariant: a part has such a name only if it holds those chunks at those offsets. Another copy may
then finish its upload, even while the first is still running.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

import xxhash

from archiver.container.format.manifest import STREAM_NAME, Manifest
from archiver.container.format.records import ALIGNMENT, OWN_PART_BYTES, Chunk, Store
from archiver.container.write.part_plans import batches

_JOINED_BYTES = 16 << 20
_GROUP_BYTES = 4 << 20


class Part(NamedTuple):
    """One part of the copy."""

    name: str
    numbers: list[int]
    """Its chunks, as indices into `Layout.chunks`."""
    places: list[Chunk]
    """Where they lie in it, if they keep their compression."""

    @property
    def size(self) -> int:
        return self.places[-1].offset + self.places[-1].stored_size

    def unnamed(self) -> Part:
        """Leave the name to the writer, for a part that is compressed anew or encrypted."""
        return self if self.name == STREAM_NAME else self._replace(name="")


def parts_of(chunks: Sequence[Chunk], numbers: Iterable[int]) -> dict[str, list[int]]:
    """Group some of the chunks by the part that they lie in, each group from front to back."""
    groups: dict[str, list[int]] = {}
    for number in numbers:
        groups.setdefault(chunks[number].part, []).append(number)
    for group in groups.values():
        group.sort(key=lambda number: chunks[number].offset)
    return groups


def grouped(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Group chunks in order, so that each group is worth a request."""
    return batches(chunks, _GROUP_BYTES, lambda chunk: chunk.size)


class Layout:
    """Every chunk of the source, and where each has been put in the copy so far."""

    def __init__(self, source: Manifest) -> None:
        self._stores = [source.stream, *source.stores]
        self.chunks = [chunk for store in self._stores for chunk in store.chunks]
        self.placed: dict[int, Chunk] = {}
        numbers = count()
        self.stream, *by_store = (list(islice(numbers, len(s.chunks))) for s in self._stores)
        self.whole: list[list[int]] = []
        """The large stores that lie in one part. They stay so, since they may be mapped."""
        self.loose: list[int] = []
        """The chunks of all other stores."""
        for store, own in zip(source.stores, by_store):
            if store.nbytes >= OWN_PART_BYTES and len({c.part for c in store.chunks}) == 1:
                self.whole.append(own)
            else:
                self.loose += own
        self._names = Counter[str]()

    def missing_parts(self) -> list[Part]:
        """Put the chunks that have no place yet into parts."""
        loose = parts_of(self.chunks, (n for n in self.loose if n not in self.placed))
        groups = [*self._joined(loose.values()), *self.whole, self.stream]
        return [self.part(group) for group in groups if group and group[0] not in self.placed]

    def _joined(self, groups: Iterable[list[int]]) -> Iterator[list[int]]:
        """Join tiny parts, and keep the others: they were cut to stay alike between versions."""
        joined: list[int] = []
        joined_size = 0
        for group in groups:
            size = sum(self.chunks[number].size for number in group)
            if size >= OWN_PART_BYTES:
                yield group
                continue
            joined += group
            joined_size += size
            if joined_size >= _JOINED_BYTES:
                yield joined
                joined, joined_size = [], 0
        yield joined

    def part(self, numbers: list[int], stored: list[Chunk] | None = None) -> Part:
        """`stored` is how the part holds the chunks, if that is not how the source does."""
        chunks = stored or [self.chunks[number] for number in numbers]
        name = STREAM_NAME
        if numbers is not self.stream:
            records = [(*chunk[:3], chunk.stored_size, chunk.compression) for chunk in chunks]
            digits = xxhash.xxh3_64_hexdigest(repr(records).encode())[:12]
            name = f"{digits}-{self._names[digits]}.bin"
            self._names[digits] += 1
        places, end = [], 0
        for chunk in chunks:
            places.append(chunk._replace(part=name, offset=end + -end % ALIGNMENT, secret=None))
            end = places[-1].offset + chunk.stored_size
        return Part(name, numbers, places)

    def stores(self) -> list[Store]:
        """Return the stream and the stores of the copy, once every chunk has its place."""
        placed = (self.placed[number] for number in count())
        return [s._replace(chunks=list(islice(placed, len(s.chunks)))) for s in self._stores]
