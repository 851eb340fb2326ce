"""`base=`: reuse an earlier archive's files for the parts that have not changed.

Invariant: a file is reused only if this process wrote or verified it, and its revision (inode,
size and mtime, or ETag) has not changed since. So damage in a base never spreads unnoticed.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from archiver.container.encryption import envelope
from archiver.container.files.base import PartDestination
from archiver.container.files.directory import DirectoryReader, read_manifest
from archiver.container.format.chunk_codec import ChunkCodec, EncodedChunk
from archiver.container.format.records import Chunk
from archiver.container.read.reader import ArchiveReader, Read
from archiver.container.write.part_plans import Entry, PartPlan
from archiver.errors import ArchiveError
from archiver.storage.base import Location

_REMEMBERED_WRITES = 64
_known: dict[str, dict[str, str]] = {}
"""For this process's latest writes: the revision at which each part is known to be whole."""


def remember(write_id: str, revisions: dict[str, str]) -> None:
    """Add to what is known of a write. Rank 0 calls this for its shards, and again to commit."""
    if revisions:  # A dump to memory has none, and must not push a checkpoint out of the cache.
        _known.setdefault(write_id, {}).update(revisions)
    for old in list(_known)[:-_REMEMBERED_WRITES]:
        _known.pop(old, None)


class Reused(NamedTuple):
    size: int
    revision: str


def warn_of_plain_text(url: str, earlier: str) -> None:
    warnings.warn(
        f"{url} is not encrypted, although {earlier} is. To encrypt it, pass encrypt_to=, or "
        "--encrypt-to in a command.",
        stacklevel=3,
    )


def open_base(
    location: Location, target: PartDestination, codec: ChunkCodec, keys: envelope.Keys
) -> Base | None:
    """Return None where nothing could be reused. A bad base makes a dump slower, never fail."""
    if not target.copies_from(location):
        return None
    try:
        if found := read_manifest(location):
            container = DirectoryReader(location, found.data)
            reader = ArchiveReader(container, None, keys if codec.outer_algorithm else None)
            if reader.manifest.is_locked:
                warn_of_plain_text(target.url, f"its base {location.url}")
                return None
            # So a plain part never gets into an encrypted archive.
            same = reader.codec == codec._replace(level=None)
            return Base(location, reader, target, codec.level is not None) if same else None
        if location.url == target.url or location.storage.kind(location.path) == "file":
            return None
        cause = f"{location.url}: there is no such archive."
    except (OSError, ArchiveError) as error:
        cause = str(error)
    warnings.warn(
        f"{target.url} is written in full, because its base cannot be used. {cause}", stacklevel=2
    )
    return None


class Base:
    def __init__(
        self, location: Location, reader: ArchiveReader, target: PartDestination, compresses: bool
    ) -> None:
        self._location, self._reader, self._target = location, reader, target
        self._manifest = manifest = reader.manifest
        self.key = reader.key
        self._known = _known.get(manifest.write_id, {})
        self._whole: dict[str, str | None] = {}
        parts: dict[str, list[Chunk]] = {}
        for chunk in chain.from_iterable(s.chunks for s in (*manifest.stores, manifest.stream)):
            parts.setdefault(chunk.part, []).append(chunk)
        self._by_first: dict[tuple[int, str, int], list[list[Chunk]]] = {}
        if compresses == any(c.compression for chunks in parts.values() for c in chunks):
            for chunks in parts.values():
                self._by_first.setdefault(chunks[0][:3], []).append(chunks)

    def reuse(self, plan: PartPlan, name: str) -> Reused | None:
        """Make a part without writing it. If that fails, the plan can still be written."""
        rest = iter(plan.entries)
        seen: list[Entry] = []
        plan.entries = chain(seen, rest)
        for chunks in self._matches(rest, seen, plan.keeps_pieces):
            if reused := self._copy(chunks, name):
                for (records, _), chunk in zip(seen, chunks):
                    records.append(chunk._replace(part=name))
                return reused
        return None

    def _matches(
        self, entries: Iterator[Entry], seen: list[Entry], keeps_pieces: bool
    ) -> list[list[Chunk]]:
        """Hash entries for as long as some part of the base begins with the same chunks."""
        candidates: list[list[Chunk]] = []
        for index, (records, piece) in enumerate(entries):
            # A chunk that is kept with its digest must be a copy. Any other is hashed again later.
            raw = piece.produce() if keeps_pieces else piece.frozen()
            data: Any = self._reader.codec.hashed(raw)
            key = data.size, data.digest, piece.width
            candidates = candidates if index else self._by_first.get(key, [])
            candidates = [
                each for each in candidates if each[index : index + 1] and each[index][:3] == key
            ]
            if not keeps_pieces:  # To stay within the budget, drop what the base can give back.
                candidates = [each for each in candidates if self._is_whole(each)]
                data = partial(self._read, candidates[0][index]) if candidates else data
            else:
                data = piece.data
            seen.append((records, piece._replace(data=data)))
            if not candidates:
                break
        return [each for each in candidates if len(each) == len(seen)]

    def _read(self, chunk: Chunk) -> EncodedChunk:
        return self._reader.read_encoded([chunk], keep_compression=True)[0]

    def _is_whole(self, chunks: list[Chunk]) -> bool:
        """Whether a part is as this process wrote it, or else passes its digests now."""
        name = chunks[0].part
        if name not in self._whole:
            revision = None
            with (
                suppress(OSError, EOFError, ArchiveError),
                self._reader.container.open(name) as source,
            ):
                source.tail(1)
                if source.revision not in (None, self._known.get(name)):
                    self._reader.read(map(Read, chunks))
                revision = source.revision
            self._whole[name] = revision
        return self._whole[name] is not None

    def _copy(self, chunks: list[Chunk], name: str) -> Reused | None:
        old = chunks[0].part
        # The copy itself checks the revision, which saves a round trip for a known part.
        known = self._whole.get(old) or self._known.get(old)
        if not known and self._is_whole(chunks):
            known = self._whole[old]
        source = Location(self._location.storage, self._location.child(old))
        size = self._manifest.parts[old]
        revision = self._target.copy_part(name, source, size, known) if known else None
        return Reused(size, revision) if revision else None
