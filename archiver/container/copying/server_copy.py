"""Copy an archive on the server side, so that its data does not pass through this machine.

The source's manifest has been verified, and the copy keeps its chunk digests. So a reader of the
copy still checks every byte against what was first dumped.

Invariant: a copy that would replace something first reads and verifies its source, so a damaged
archive never takes the place of a good one. So does a copy that demands a signer.
"""

from __future__ import annotations

from functools import partial

from archiver.container.files.base import ContainerWriter
from archiver.container.files.directory import DirectoryReader, DirectoryWriter
from archiver.container.files.zip_reader import ZipReader
from archiver.container.files.zip_writer import ZipFileWriter
from archiver.container.format import manifest
from archiver.container.format.records import Store
from archiver.container.read.reader import ArchiveReader
from archiver.runtime.progress import Meter
from archiver.runtime.threads import run_all
from archiver.storage.base import Location


def copy_on_server(reader: ArchiveReader, target: ContainerWriter, meter: Meter) -> bool:
    """Copy into a writer that has begun, and commit. Return False if the caller must do the copy.

    A source that is damaged or has changed also gives False, because the caller's read of it raises
    a better error.
    """
    container, origin, place = reader.container, reader.container.location, target.location
    if not (origin and place and container.remote and place.storage.copies_from(origin.storage)):
        return False
    if isinstance(container, ZipReader) != isinstance(target, ZipFileWriter):
        return False
    if (reader.signed_by or place.storage.kind(place.path)) and reader.find_damage():
        return False
    if isinstance(container, ZipReader) and isinstance(target, ZipFileWriter):
        size = container.source.size()
        if not target.commit_copy(origin, size, container.source.revision):
            return False
        meter.advance(size, 0)
        return True
    assert isinstance(container, DirectoryReader) and isinstance(target, DirectoryWriter)
    return _has_all_parts(origin, reader.manifest) and copy_parts(
        reader.manifest, origin, target, meter
    )


def _has_all_parts(origin: Location, source: manifest.Manifest) -> bool:
    try:
        found = origin.storage.entries(origin.child(source.write_id))
    except PermissionError:
        return False
    return all(found.get(name.partition("/")[2]) == size for name, size in source.parts.items())


def copy_parts(
    source: manifest.Manifest, origin: Location, target: ContainerWriter, meter: Meter
) -> bool:
    """Link a directory's parts, or have the server copy them, and commit.

    Return False if the storage refuses to copy a part.
    """
    names = {name: f"{target.write_id}/{name.partition('/')[2]}" for name in source.parts}
    refused: list[str] = []

    def copy(name: str) -> None:
        part, size = origin._replace(path=origin.child(name)), source.parts[name]
        if refused or target.copy_part(names[name], part, size, None) is None:
            refused.append(name)
        else:
            meter.advance(size)

    def moved(store: Store) -> Store:
        return store._replace(chunks=[c._replace(part=names[c.part]) for c in store.chunks])

    meter.expect(sum(source.parts.values()))
    run_all((partial(copy, name) for name in names), target.threads)
    if refused:
        meter.expect(-sum(source.parts[name] for name in refused))
        assert target.location is not None
        for name in set(names) - set(refused):  # The caller will write these files again.
            target.location.storage.delete(target.location.child(names[name]))
        return False
    parts = {names[name]: size for name, size in source.parts.items()}
    stream, stores = moved(source.stream), [moved(store) for store in source.stores]
    target.commit(source.encoded(target.write_id, parts, stream, stores), parts)
    return True
