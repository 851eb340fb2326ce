"""Find the files that an import of a folder does not read. A folder's path ends with a slash."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from archiver.container.files.old_format import STREAM
from archiver.container.format import manifest
from archiver.errors import ArchiveError
from archiver.pickling.load.contents import Contents

Entries = Mapping[str, int | None]
"""A size for each file, and None for each folder."""


def paths_of(entries: Entries) -> list[str]:
    return [f"{name}/" if size is None else name for name, size in entries.items()]


def beside_archive(entries: Entries) -> list[str]:
    own = (manifest.NAME, manifest.VERSION_NAME)
    paths = (path for path in paths_of(entries) if path not in own)
    return [path for path in paths if not manifest.WRITE_ID.fullmatch(path.rstrip("/"))]


def beside_graphlab(contents: Contents) -> list[str]:
    """Call this after the load: the stores that it has met by then count as read."""
    from archiver.pickling.formats.graphlab.archives import OldArchive

    archive = contents.plain
    assert isinstance(archive, OldArchive)
    try:
        present = archive.files.walk("").keys()
        unread = present - {STREAM, manifest.VERSION_NAME}
        for store in archive.stores:
            # A model is read with every file in its folder, and it may have no index.
            is_table = False
            with suppress(ArchiveError):
                is_table = store.contents != "model"
            unread -= {*(store.named_files() if is_table else archive.files.walk(store.folder))}
    except ArchiveError:  # The folder cannot be listed, which the load did not need.
        return []
    in_use = {_top(path) for path in present - unread}
    return [*{path if _top(path) in in_use else _top(path) for path in unread}]


def _top(path: str) -> str:
    return "".join(path.partition("/")[:2])
