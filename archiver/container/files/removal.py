"""Remove an archive atomically: after the first deletion, the path no longer holds an archive."""

from __future__ import annotations

from archiver.container.files.directory import read_manifest
from archiver.container.files.write_ids import remove_write, sweep
from archiver.container.format import manifest
from archiver.storage.base import Location


def remove_archive(location: Location) -> None:
    """Remove a zip, or a directory's manifest and then its parts. A user's files stay."""
    storage, path = location
    if storage.kind(path) == "file" or storage.is_link(path):
        storage.delete(path)
        return
    current = read_manifest(location)
    if current is None or not manifest.is_whole(current.data):
        return
    write_id = manifest.write_id_of(current.data, location.url)
    # Delete the version file before the parts. If a crash left only that file, the folder would
    # look like someone else's.
    for name in (manifest.NAME, manifest.VERSION_NAME):
        storage.delete(location.child(name))
    storage.sync(path)
    remove_write(location, write_id)
    sweep(location, lambda _: read_manifest(location) is not None)
    storage.remove_folder(path)
