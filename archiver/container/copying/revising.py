"""Make a new manifest for the same chunks, with added metadata or an added signature.

Invariant: a key signs only chunks that were read and verified here.
"""

from __future__ import annotations

import dataclasses
import warnings
from contextlib import closing
from functools import partial

from archiver.container.format import manifest
from archiver.container.format.chunk_codec import STRONG, ChunkCodec
from archiver.container.format.manifest import Manifest
from archiver.container.format.records import Chunk, Metadata, Store
from archiver.container.read.reader import ArchiveReader, Read
from archiver.container.signing import signatures
from archiver.container.signing.keys import PrivateKey
from archiver.errors import UsageError
from archiver.runtime.progress import Meter, Progress


def revised(
    reader: ArchiveReader,
    metadata: Metadata,
    key: PrivateKey | None,
    progress: Progress,
    *,
    encrypts: bool = False,
) -> Manifest:
    """Return the reader's own manifest if nothing would change.

    For a reader that decrypts, it is that of a plain archive. With `encrypts`, it is left unsigned,
    because the signature must cover the encrypted form.
    """
    result = source = reader.manifest
    if source.outer or encrypts:
        if source.signatures:
            warnings.warn(
                f"{reader.url}: its signatures cover the bytes as they are stored, so a copy that "
                "is encrypted or decrypted does not have them.",
                stacklevel=3,
            )
        result = source = _encoded(dataclasses.replace(source, outer=None, recipients=()))
    if key := None if encrypts else key:
        with closing(Meter(progress, "Verifying")) as meter:
            result = _with_strong_digests(reader, source, meter)
    if any(name not in source.content.metadata for name in metadata) or any(
        repr(source.content.metadata[name]) != repr(value) for name, value in metadata.items()
    ):
        if source.signatures:
            warnings.warn(
                f"{reader.url}: its signatures do not cover the new metadata, so the copy does "
                "not have them.",
                stacklevel=3,
            )
        content = dataclasses.replace(
            source.content, metadata={**source.content.metadata, **metadata}
        )
        result = _encoded(dataclasses.replace(result, content=content))
    if not key or signatures.signers(result, [key.public]):
        return result
    if len(result.signatures) >= signatures.MOST:
        count = len(result.signatures)
        raise UsageError(
            f"{reader.url}: it has {count} signatures, and can take no more. Dump the object "
            "again to start with none."
        )
    record = signatures.record(result.content_bytes, key)
    return dataclasses.replace(result, signatures=[*result.signatures, record])


def _encoded(new: Manifest) -> Manifest:
    content = manifest.encode_content(new.content, new.codec, new.stream, new.stores)
    return dataclasses.replace(new, content_bytes=content, signatures=[])


def _with_strong_digests(reader: ArchiveReader, source: Manifest, meter: Meter) -> Manifest:
    """Read and verify every chunk. Content that has BLAKE3 digests keeps its exact bytes."""
    strong = dict[Chunk, str]()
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
        return source
    stream, *stores = map(redigested, (source.stream, *source.stores))
    return _encoded(dataclasses.replace(source, codec=codec, stream=stream, stores=stores))
