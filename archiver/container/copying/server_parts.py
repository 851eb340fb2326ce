"""Have the target's server make parts of a copy out of files that it has already.

Such a file is a part of the base, or what a killed copy left.

Invariant: a file is used only if it is proved to hold the right chunks. The cheap proof is that its
ETag is the one that the source's bytes would have. Where ETags are not digests, it is read back.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from archiver.container.copying.layout import Layout, Part, grouped, parts_of
from archiver.container.copying.nearby import ChunkSupply
from archiver.container.files.base import ContainerWriter
from archiver.container.files.directory import DirectoryReader
from archiver.container.files.write_ids import write_ids_in
from archiver.container.format.manifest import STREAM_NAME
from archiver.container.format.records import ALIGNMENT, Chunk
from archiver.container.read.reader import ArchiveReader, ChunkReader, Read
from archiver.container.write.parts import PartWriter
from archiver.errors import ArchiveError
from archiver.runtime.threads import run_all
from archiver.storage.base import Buffer, Location


class ServerParts:
    def __init__(
        self, source: ArchiveReader, supply: ChunkSupply, layout: Layout, writer: PartWriter
    ) -> None:
        self._source, self._supply, self._layout, self._writer = source, supply, layout, writer

    def take_from_base(self, base: ArchiveReader, compresses: bool | None) -> None:
        """Take each part of which the copy needs every chunk, however the source is cut.

        `compresses` is what the caller asked of the copy, or None to follow the source.
        """
        layout, old = self._layout, Layout(base.manifest)
        if compresses and not any(chunk.compression for chunk in old.chunks):
            return

        def key(chunk: Chunk) -> object:
            return chunk[:3], None if compresses else chunk.compression

        def wanted(number: int) -> object:
            chunk = layout.chunks[number]
            return key(chunk if compresses is None else chunk._replace(compression=None))

        whole: dict[object, list[list[int]]] = {}
        for numbers in layout.whole:
            whole.setdefault(tuple(map(wanted, numbers)), []).append(numbers)
        loose: dict[object, list[int]] = {}
        for number in layout.loose:
            loose.setdefault(wanted(number), []).append(number)

        def needed(chunks: list[Chunk]) -> list[int] | None:
            keys = tuple(map(key, chunks))
            if chunks[0].part.endswith(STREAM_NAME):
                return layout.stream if keys == tuple(map(wanted, layout.stream)) else None
            if stores := whole.get(keys):
                return stores.pop()
            numbers = [loose[each].pop() for each in keys if loose.get(each)]
            if len(numbers) == len(chunks):
                return numbers
            for number in numbers:
                loose[wanted(number)].append(number)
            return None

        jobs = []
        for name, group in parts_of(old.chunks, range(len(old.chunks))).items():
            chunks = [old.chunks[number] for number in group]
            if _is_packed(chunks, base.manifest.parts[name]) and (found := needed(chunks)):
                part = layout.part(found, chunks)._replace(places=chunks)
                jobs.append(partial(self._take, part, base))
        run_all(jobs, self._writer.destination.threads)

    def take_leftovers(self, target: ContainerWriter, parts: list[Part]) -> None:
        """Take the parts that earlier copies finished, and finish those that they had begun."""
        root = target.location
        assert root is not None
        reader = self._source.through(DirectoryReader(root, b""))
        files, finished, begun = {}, {}, {}
        with suppress(PermissionError):
            for write_id in write_ids_in(root):
                files[write_id] = root.storage.entries(root.child(write_id))
                for name, size in files[write_id].items():
                    finished[name, size] = write_id
            if any(part.size > root.storage.piece_bytes for part in parts):
                for upload in root.storage.abandoned_uploads(root.path):
                    write_id, _, name = upload.name.removeprefix(root.child("")).partition("/")
                    # A finished file of that name may be a part of the present archive.
                    if name not in files.get(write_id, ()):
                        begun[name] = write_id

        def take(part: Part) -> None:
            write_id = finished.get((part.name, part.size))
            # Only a name that is made from the chunks shows that the upload is of the same bytes.
            if not write_id and part.name != STREAM_NAME and (write_id := begun.get(part.name)):
                with suppress(OSError):  # Its writer may be alive, and have got there first.
                    self._finish(part, root._replace(path=root.child(f"{write_id}/{part.name}")))
            if write_id:
                places = [c._replace(part=f"{write_id}/{part.name}") for c in part.places]
                self._take(part._replace(places=places), reader)

        run_all((partial(take, part) for part in parts), target.threads)

    def _finish(self, part: Part, file: Location) -> None:
        """Finish an upload under its old name, since a server cannot move its pieces."""
        sink = file.storage.create(file.path, part.size)
        sink.resume(part.name)
        jobs = (job for buffers in self._bytes(part) if (job := sink.append(buffers)))
        try:
            run_all(jobs, self._writer.destination.threads)
            sink.finish()
        except BaseException:
            sink.abort()
            raise

    def _bytes(self, part: Part) -> Iterator[list[Buffer]]:
        """Yield what the part's file should hold, out of the source's verified chunks."""
        end = 0
        for chunks in grouped(self._layout.chunks[number] for number in part.numbers):
            buffers: list[Buffer] = []
            for chunk in self._supply.read(chunks):
                buffers += [bytes(-end % ALIGNMENT), chunk.stored]
                end += -end % ALIGNMENT + len(chunk.stored)
            yield buffers

    def _take(self, part: Part, reader: ChunkReader) -> None:
        root, target = reader.container.location, self._writer.destination
        assert root is not None
        old, name = part.places[0].part, f"{target.write_id}/{part.name}"
        copy = partial(target.copy_part, name, root._replace(path=root.child(old)), part.size)
        revision = None
        # Equal bytes prove nothing about chunks that the two manifests record differently.
        is_same = all(
            self._layout.chunks[n][5:7] == c[5:7] for n, c in zip(part.numbers, part.places)
        )
        if is_same and not self._source.container.remote:
            expected = root.storage.revision_of(self._bytes(part), part.size)
            revision = expected and copy(expected)
        if not revision and (verified := _verified_revision(reader, part.places)):
            revision = copy(verified)
        if revision:
            self._writer.parts[name], self._writer.revisions[name] = part.size, revision
            for number, place in zip(part.numbers, part.places):
                self._layout.placed[number] = place._replace(part=name)
            self._writer.meter.advance(sum(place.size for place in part.places))


def _is_packed(chunks: list[Chunk], size: int) -> bool:
    """Whether a part of this size holds these chunks, their padding, and nothing else."""
    end = 0
    for chunk in chunks:
        if chunk.offset != end + -end % ALIGNMENT:
            return False
        end = chunk.offset + chunk.stored_size
    return end == size


def _verified_revision(reader: ChunkReader, chunks: list[Chunk]) -> str | None:
    """Read a part, and return its revision if its chunks pass their digests."""
    with suppress(OSError, EOFError, ArchiveError), reader.container.open(chunks[0].part) as file:
        file.tail(1)
        reader.read(map(Read, chunks))
        return file.revision
    return None
