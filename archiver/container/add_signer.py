"""Sign an archive that exists, in one commit.

Invariant: what is signed is what was read and verified here. If the archive is replaced meanwhile,
the newer one stays.
"""

from __future__ import annotations

import dataclasses
from contextlib import closing
from functools import partial

from archiver.container.copying import copy_archive
from archiver.container.files.base import ContainerReader
from archiver.container.files.directory import DirectoryReader, DirectoryWriter
from archiver.container.files.opening import open_location
from archiver.container.files.zip_writer import ZipFileWriter
from archiver.container.format import manifest
from archiver.container.format.chunk_codec import STRONG, ChunkCodec
from archiver.container.format.records import Chunk, Store
from archiver.container.read.reader import ArchiveReader, Read
from archiver.container.signing import signatures
from archiver.container.signing.keys import PrivateKey
from archiver.errors import ConflictError, UsageError, printable, storage_errors
from archiver.runtime.progress import Meter, Progress
from archiver.storage.base import Location


def sign_archive(reader: ArchiveReader, key: PrivateKey, progress: Progress = False) -> bool:
    """Add a signer to the archive that `reader` reads. Return False if it is one already."""
    source, location = reader.manifest, reader.container.location
    if location is None:
        raise UsageError(
            f"{reader.url}: this cannot be signed in place. Copy it to a path with `archiver cp`."
        )
    if others := reader.container.other_files(source.parts):
        raise UsageError(
            f"{reader.url}: signing writes the zip again, which would lose {printable(others[0])} "
            "and any other file that is not the archive's. Sign a copy from `archiver cp`."
        )
    with closing(Meter(progress, "Verifying")) as meter:
        content = _content_with_strong_digests(reader, meter)
    if signatures.signers(source, [key.public]):
        return False
    kept = source.signatures if content == source.content_bytes else []
    if len(kept) >= signatures.MOST:
        raise UsageError(f"{reader.url}: it has {len(kept)} signatures, and can take no more.")
    records = [*kept, signatures.record(content, key)]
    signed = dataclasses.replace(source, content_bytes=content, signatures=records)
    container = DirectoryWriter if isinstance(reader.container, DirectoryReader) else ZipFileWriter
    with storage_errors(reader.url, "sign the archive"):
        target = container(location, create_only=False)
    target.before_commit = partial(_check_unchanged, reader, location)
    copy_archive(reader, target, None, True, Meter(progress, "Signing"), signed)
    return True


def _content_with_strong_digests(reader: ArchiveReader, meter: Meter) -> bytes:
    """Read and verify every chunk. Content that has BLAKE3 digests keeps its exact bytes."""
    source, strong = reader.manifest, dict[Chunk, str]()
    codec, is_strong = ChunkCodec(STRONG), source.codec.algorithm == STRONG

    def note(chunk: Chunk, data: memoryview) -> None:
        strong[chunk] = codec.digest(data)

    def redigested(store: Store) -> Store:
        return store._replace(chunks=[c._replace(digest=strong[c]) for c in store.chunks])

    chunks = [chunk for store in (source.stream, *source.stores) for chunk in store.chunks]
    meter.expect(sum(chunk.size for chunk in chunks))
    reads = (Read(chunk, then=None if is_strong else partial(note, chunk)) for chunk in chunks)
    reader.read(reads, meter=meter)
    if is_strong:
        return source.content_bytes
    stream, *stores = map(redigested, (source.stream, *source.stores))
    return manifest.encode_content(source.content, codec, stream, stores)


def _check_unchanged(reader: ArchiveReader, location: Location) -> None:
    reader.close()  # Windows replaces no file that is open.
    found = open_location(location)
    if isinstance(found, ContainerReader):
        found.close()
        if found.manifest == reader.container.manifest:
            return
    raise ConflictError(
        f"{reader.url}: the archive changed while it was being signed, and was left as it is "
        "now. Look at it, and sign again."
    )
