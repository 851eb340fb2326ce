"""Remove a 1.0 directory's files, once a new archive has been committed in its folder.

Invariant: a file goes only if the old archive names it, and before the file that names it. So a
user's files stay, and the next dump finishes a removal that was cut short.
"""

from __future__ import annotations

import posixpath
from contextlib import suppress

from archiver.container.files.old_format import STREAM
from archiver.errors import CorruptArchiveError
from archiver.pickling.formats.graphlab.archives import OldArchive
from archiver.pickling.formats.graphlab.files import Folder
from archiver.pickling.formats.graphlab.indexes import Store
from archiver.storage.base import Location


def remove(location: Location) -> None:
    storage, files = location.storage, Folder(location, is_replaced=True)
    for store in _stores(OldArchive(files, STREAM)):
        with suppress(CorruptArchiveError):  # It is a link that leads out of the archive.
            names = store.named_files()
            for name in names:
                storage.delete(files.path(name))
            for each in sorted({store.folder, *map(posixpath.dirname, names)}, reverse=True):
                storage.remove_folder(files.path(each))
    storage.delete(location.child(STREAM))


def _stores(archive: OldArchive) -> list[Store]:
    """Of a damaged stream, return those that it names before the damage."""
    try:
        stream = archive.stream()
    except CorruptArchiveError:
        return []
    parser = archive.parser(stream)
    with suppress(Exception):  # An unpickler may raise anything, and this one reads no file.
        while archive.has_more(stream, 0):
            parser.parse()
    return list(archive.stores)
