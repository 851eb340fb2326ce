"""Remove an archive atomically: after the first deletion, the path no longer holds an archive."""

from __future__ import annotations

from contextlib import suppress

from archiver.container.files.directory import read_manifest
from archiver.container.files.write_ids import remove_write, sweep, write_ids_in
from archiver.container.format import manifest
from archiver.storage.base import Location

_MARK = "moved.tmp"
"""An empty file among the parts. It tells an archive that is being removed from a damaged one.

Every release knows this name, and deletes the file with the parts.
"""


def remove_archive(location: Location) -> None:
    """Remove a zip, or a directory's manifest and then its parts. A user's files stay."""

    def is_current() -> bool:
        return read_manifest(location) == current

    storage, path = location
    if storage.kind(path) == "file" or storage.is_link(path):
        storage.delete_current(path, lambda: True)
        return
    current = read_manifest(location)
    if current is None or not manifest.is_whole(current.data):
        return
    write_id = manifest.write_id_of(current.data, location.url)
    mark = location.child(f"{write_id}/{_MARK}")
    if not storage.is_link(location.child(write_id)):
        with suppress(OSError):  # The disk may be full, or an earlier removal left the mark.
            storage.create(mark, 0).write_whole(b"")
    # Delete the version file before the parts. If a crash left only that file, the folder would
    # look like someone else's.
    storage.delete_current(location.child(manifest.NAME), is_current)
    storage.delete(location.child(manifest.VERSION_NAME))
    storage.sync(path)
    remove_write(location, write_id)
    sweep(location, lambda _: read_manifest(location) is not None)
    storage.remove_folder(path)


def is_being_removed(location: Location) -> bool:
    """Whether `remove_archive` has begun on a directory, and has not yet deleted its parts."""
    marks = (location.child(f"{write_id}/{_MARK}") for write_id in write_ids_in(location))
    return any(map(location.storage.kind, marks))
