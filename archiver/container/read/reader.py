"""Read chunks in parallel, straight into their final buffers. Nearby chunks share one request.

Invariant: bytes reach a caller only after they have passed their digest.
"""

from __future__ import annotations

import copy
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from archiver.checks import RESTORE
from archiver.container.encryption import envelope
from archiver.container.files.base import ContainerReader
from archiver.container.format import manifest
from archiver.container.format.chunk_codec import ChunkCodec, EncodedChunk
from archiver.container.format.records import CHUNK_BYTES, OWN_PART_BYTES, Chunk, Store
from archiver.container.signing import signatures
from archiver.container.signing.keys import PublicKey
from archiver.errors import AlteredError, CorruptArchiveError, storage_errors, translates_errors
from archiver.runtime.progress import Meter
from archiver.runtime.threads import run_all
from archiver.storage.base import Source, replaced_error
from archiver.storage.buffers import read_split
from archiver.storage.system import new_buffer

_ALWAYS_JOIN_BYTES = 256
_PINNED_PARTS = 64
_STAGED_BYTES = 64 << 20


class Read(NamedTuple):
    """One chunk that is to be read."""

    chunk: Chunk
    into: memoryview | None = None
    """Where the bytes go. Without it they go to a new buffer."""
    then: Callable[[memoryview], object] | None = None
    """Gets the bytes once they have passed their digest, on a worker thread, in any order."""


def reads_into(chunks: Iterable[Chunk], buffer: memoryview) -> Iterator[Read]:
    """Lay chunks end to end in a buffer of their total size."""
    start = 0
    for chunk in chunks:
        yield Read(chunk, buffer[start : start + chunk.size])
        start += chunk.size


class DamagedChunksError(CorruptArchiveError):
    """`chunks` are the ones at fault, so that a higher layer can name their objects."""

    def __init__(self, message: str, cause: str = "", chunks: Sequence[Chunk] = ()) -> None:
        super().__init__(message)
        self.cause, self.chunks = cause, chunks

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no chunks, since those of an encrypted archive hold their keys."""
        return type(self), self.args, {**vars(self), "chunks": ()}


class _AlteredChunksError(DamagedChunksError, AlteredError):
    pass


class ChunkReader:
    """Reads the chunks that it is given. With `signed_by`, their records were signed."""

    def __init__(
        self, container: ContainerReader, codec: ChunkCodec, signed_by: Sequence[PublicKey] | None
    ) -> None:
        self.url, self.maps = container.url, container.maps
        self.container, self.signed_by, self.codec = container, signed_by, codec
        self._pinned: dict[str, Source] = {}

    def through(self, container: ContainerReader) -> ChunkReader:
        """Return a reader with the same checks, which opens the files through `container`."""
        return ChunkReader(container, self.codec, self.signed_by)

    def read(
        self, reads: Iterable[Read], *, verify: bool = True, meter: Meter | None = None
    ) -> None:
        verify = verify or self.signed_by is not None
        batches: Iterable[list[Read]] = _join(reads)
        threads, split = self.container.threads, True
        if (factor := self.container.requests_per_thread) > 1:
            # More threads cost no memory where each reads into its final buffer. Elsewhere a
            # range is split, which takes more requests. A lone batch is often one of a caller's
            # own threads, which reads into scratch memory.
            batches = list(batches)
            if len(batches) > 1 and all(map(_needs_no_memory, chain.from_iterable(batches))):
                threads, split = threads * factor, False
        jobs = (partial(self._read_batch, batch, verify, meter, split) for batch in batches)
        run_all(jobs, threads)

    def read_in_caller(
        self, reads: Iterable[Read], *, verify: bool = True, meter: Meter | None = None
    ) -> None:
        """Like `read`, but each `then` runs on the calling thread. The threads only fetch."""
        rest = iter(reads)
        while True:
            staged, size = [], 0
            while size < _STAGED_BYTES and (read := next(rest, None)):
                into = new_buffer(read.chunk.size) if read.into is None else read.into
                staged.append((Read(read.chunk, into), partial(read.then or len, into)))
                size += read.chunk.size
            if not staged:
                return
            self.read([read for read, _ in staged], verify=verify, meter=meter)
            run_all((then for _, then in staged), 1)

    def read_one(self, read: Read, *, verify: bool, meter: Meter | None) -> None:
        self._read_batch([read], verify or self.signed_by is not None, meter)

    def read_encoded(self, chunks: Sequence[Chunk], keep_compression: bool) -> list[EncodedChunk]:
        """Read and verify chunks on the calling thread, for another archive."""
        reads = [Read(chunk, new_buffer(chunk.size)) for chunk in chunks]
        packed = {}
        for batch in _join(reads):
            for (chunk, raw, _), stored in zip(batch, self._read_batch(batch, True, None)):
                assert raw is not None
                kept = (stored, chunk.compression) if keep_compression else (raw, None)
                packed[chunk] = EncodedChunk(chunk.size, chunk.digest, *kept)
        return [packed[chunk] for chunk in chunks]

    def read_bytes(self, chunks: Sequence[Chunk]) -> bytes:
        buffer = io.BytesIO(bytes(sum(chunk.size for chunk in chunks)))
        self.read(reads_into(chunks, buffer.getbuffer()))
        return buffer.getvalue()

    def map(self, store: Store) -> memoryview | None:
        """Map a store, unchecked, if it lies in one piece and is large enough to be worth it."""
        size = store.nbytes
        if size < OWN_PART_BYTES or self.signed_by:  # A mapping can change after its check.
            return None
        first = store.chunks[0]
        end = first.offset
        for chunk in store.chunks:
            if chunk.compression or chunk.secret or (chunk.part, chunk.offset) != (first.part, end):
                return None
            end += chunk.size
        with _as_damage(self, store.chunks), self._open(first.part) as source:
            try:
                return source.map(first.offset, size)
            except io.UnsupportedOperation:
                return None

    def check_mapped(self, reads: Iterable[Read], meter: Meter) -> None:
        """Verify chunks that `map` has already put where `reads` want them."""

        def check(chunk: Chunk, data: memoryview) -> None:
            if fault := self._decode(chunk, data, data, True):
                raise self._damage([chunk], fault)
            meter.advance(chunk.size)

        jobs = (partial(check, chunk, into) for chunk, into, _ in reads if into is not None)
        run_all(jobs, self.container.threads)

    def _open(self, name: str) -> AbstractContextManager[Source]:
        pinned = self._pinned.get(name)
        return nullcontext(pinned) if pinned else self.container.open(name)

    def _read_batch(
        self, batch: list[Read], verify: bool, meter: Meter | None, split: bool = True
    ) -> list[memoryview]:
        """Serve reads that one range covers, and return each chunk's bytes as they are stored."""
        chunks = [read.chunk for read in batch]
        targets = [
            new_buffer(read.chunk.size) if read.into is None else read.into for read in batch
        ]
        stored = [
            new_buffer(c.stored_size) if c.compression else t for c, t in zip(chunks, targets)
        ]
        self._fetch(chunks, stored, self.container.requests_per_thread if split else 1)
        for chunk, packed, target in zip(chunks, stored, targets):
            if self._decode(chunk, packed, target, verify):
                self._fetch([chunk], [packed], 1)  # The damage may have happened on the way here.
                if fault := self._decode(chunk, packed, target, verify):
                    raise self._damage([chunk], fault)
        for read, target in zip(batch, targets):
            if read.then:
                read.then(target)
        if meter:
            meter.advance(sum(map(len, targets)))
        return stored

    def _fetch(self, chunks: list[Chunk], stored: list[memoryview], requests: int) -> None:
        buffers = []
        end = chunks[0].offset
        for chunk, buffer in zip(chunks, stored):
            if chunk.offset > end:
                buffers.append(new_buffer(chunk.offset - end))
            buffers.append(buffer)
            end = chunk.offset + chunk.stored_size
        if end > chunks[0].offset:
            with _as_damage(self, chunks), self._open(chunks[0].part) as source:
                read_split(source, chunks[0].offset, buffers, requests)

    def _decode(self, chunk: Chunk, stored: memoryview, target: memoryview, verify: bool) -> str:
        """Return what is wrong with the chunk, or an empty string."""
        try:
            self.codec.decode(stored, chunk, target, verify)
        except ValueError as error:
            return f"the chunk at byte {chunk.offset} of {chunk.part} is damaged: {error}"
        return ""

    def _damage_of(self, chunks: Sequence[Chunk], error: Exception) -> Exception:
        """Return the error to raise for a part that is missing or too short."""
        if self.container.is_replaced():
            return replaced_error(self.url)
        name = chunks[0].part
        fault = self._too_short(name) if type(error) is EOFError else "missing"
        return self._damage(chunks, f"the part {name} is {fault}")

    def _too_short(self, name: str) -> str:
        return "cut short"

    def _damage(self, chunks: Sequence[Chunk], cause: str) -> DamagedChunksError:
        error = _AlteredChunksError if self.signed_by else DamagedChunksError
        return error(f"{self.url}: {cause}. {RESTORE}", cause, chunks)


class ArchiveReader(ChunkReader):
    """Owns `container`. With `signed_by`, it hands out only what one of those keys signed.

    Without `decrypt_with`, it reads an encrypted archive's bytes as they are stored.
    """

    def __init__(
        self,
        container: ContainerReader,
        signed_by: Sequence[PublicKey] | None = None,
        decrypt_with: envelope.Keys | None = None,
    ) -> None:
        try:
            with signatures.demanded(signed_by):
                self.manifest = manifest.decode(container.manifest, container.url)
            self.signer = (
                None
                if signed_by is None
                else signatures.check(self.manifest, signed_by, container.url)
            )
            self.key: envelope.ArchiveKey | None = None
            if decrypt_with is not None and self.manifest.is_locked:
                with signatures.demanded(signed_by):
                    self.key = envelope.unwrapped(self.manifest, decrypt_with, container.url)
                    self.manifest = envelope.revealed(self.manifest, self.key, container.url)
        except BaseException:
            container.close()
            raise
        super().__init__(container, self.manifest.codec, signed_by)

    def close(self) -> None:
        self.container.close()

    @contextmanager
    def pinned(self, stores: Iterable[Store]) -> Iterator[ArchiveReader]:
        """Check that the stores' parts exist at their sizes, before memory is allocated for them.

        The reader that this yields keeps the first parts open, so an overwrite cannot remove them.
        It is a new one, because other threads may be using this reader.
        """
        reader = copy.copy(self)
        reader._pinned = {}
        by_part: dict[str, list[Chunk]] = {}
        for store in () if self.container.remote else stores:
            for chunk in store.chunks:
                by_part.setdefault(chunk.part, []).append(chunk)
        with ExitStack() as held:
            for name, chunks in by_part.items():
                with _as_damage(self, chunks), ExitStack() as opened:
                    source = opened.enter_context(self.container.open(name))
                    if source.size() < max(c.offset + c.stored_size for c in chunks):
                        raise EOFError
                    if len(reader._pinned) < _PINNED_PARTS and source.can_stay_open():
                        held.push(opened.pop_all())
                        reader._pinned[name] = source
            yield reader

    def find_damage(self, meter: Meter | None = None) -> dict[Chunk, str]:
        """Read everything, and return each chunk that is damaged or missing, with the cause."""
        damage: dict[Chunk, str] = {}

        def check(batch: list[Read]) -> None:
            try:
                self._read_batch(batch, True, meter)
            except DamagedChunksError as error:
                if len(batch) == 1:
                    damage[batch[0].chunk] = error.cause
                for read in batch if len(batch) > 1 else ():
                    check([read])

        stores = [self.manifest.stream, *self.manifest.stores]
        reads = [Read(chunk) for store in stores for chunk in store.chunks]
        if meter:
            meter.expect(sum(read.chunk.size for read in reads))
        run_all((partial(check, batch) for batch in _join(reads)), self.container.threads)
        return damage

    def _too_short(self, name: str) -> str:
        return f"shorter than its {self.manifest.parts[name]} bytes"


@translates_errors
def _as_damage(reader: ChunkReader, chunks: Sequence[Chunk]) -> Iterator[None]:
    with (
        storage_errors(reader.url, f"read {chunks[0].part}"),
        signatures.demanded(reader.signed_by),
    ):
        try:
            yield
        except (FileNotFoundError, EOFError) as error:
            raise reader._damage_of(chunks, error) from None


def _needs_no_memory(read: Read) -> bool:
    return read.into is not None and read.then is None and not read.chunk.compression


def _join(reads: Iterable[Read]) -> Iterator[list[Read]]:
    """Group reads that one range covers, with no more than an eighth of it wasted."""
    batch: list[Read] = []
    part, end, size, wasted = "", 0, 0, 0
    for read in sorted(reads, key=lambda read: (read.chunk.part, read.chunk.offset)):
        chunk = read.chunk
        gap = chunk.offset - end
        near = 0 <= gap <= _ALWAYS_JOIN_BYTES or (gap > 0 and 8 * (wasted + gap) <= size)
        if batch and not (near and chunk.part == part and size + chunk.size <= CHUNK_BYTES):
            yield batch
            batch, size, wasted = [], 0, 0
        wasted += gap if batch else 0
        batch.append(read)
        part, end, size = chunk.part, chunk.offset + chunk.stored_size, size + chunk.size
    if batch:
        yield batch
