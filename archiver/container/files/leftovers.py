"""Find and remove what dead writers left at an archive's path.

Invariant: a writer's folder is removed only if it is old enough, nobody holds its lock, and the
manifest does not name it. The manifest is read after the other two checks.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from archiver.container.files.atomic_file import staging_root
from archiver.container.files.directory import read_manifest
from archiver.container.files.write_ids import remove_write, started, write_ids_in
from archiver.container.format import manifest
from archiver.container.format.manifest import FILE_NAME, WRITE_ID
from archiver.errors import ArchiveNotFoundError, storage_errors
from archiver.storage import StorageOptions, locate
from archiver.storage.base import Location

_PART = re.compile(f"{WRITE_ID.pattern}/({FILE_NAME.pattern})|{re.escape(manifest.NAME)}")


class Leftover(NamedTuple):
    url: str
    kind: str
    """"write" for a writer's folder, "upload" for a multipart upload."""
    nbytes: int | None
    age_seconds: float
    kept_because: str | None
    """"recent" or "locked". None if it is garbage."""


def collect(
    path: Any,
    older_than_seconds: float,
    *,
    dry_run: bool = False,
    storage_options: StorageOptions = None,
) -> list[Leftover]:
    """List everything at the path that the archive does not use, and remove the garbage in it."""
    location = locate(path, storage_options)
    with storage_errors(location.url, "remove leftovers"):
        staging = staging_root(location)
        is_directory = _committed_id(location) is not None
        if not is_directory and write_ids_in(location):
            _refuse_if_once_committed(location)
        found = list(collect_writes(location, older_than_seconds, dry_run))
        if location.storage.stages:  # Object stores have no staging folder.
            found += collect_writes(staging, older_than_seconds, dry_run)
        found += _uploads(location, older_than_seconds, dry_run)
        if found and not dry_run:
            location.storage.remove_folder(staging.path)
        if not found and not is_directory and location.storage.kind(location.path) != "file":
            raise ArchiveNotFoundError(
                f"{location.url}: there is no archive here, and no leftovers of one. Name the "
                "archive itself, not a folder above it."
            )
        return found


def _refuse_if_once_committed(root: Location) -> None:
    """Raise if the folder is an archive that has lost its manifest.

    The version file is written after a commit. If it exists, the parts are not leftovers.
    """
    if manifest.VERSION_NAME in root.storage.entries(root.path) and _committed_id(root) is None:
        raise ArchiveNotFoundError(
            f"{root.url}: this archive's {manifest.NAME} is missing, so nothing was removed. "
            "Restore that file, or remove the folder yourself."
        )


def _committed_id(root: Location) -> str | None:
    """Return the write id that the manifest names, or None if there is no manifest.

    A damaged manifest raises, because its parts may be the user's only copy of the data.
    """
    current = read_manifest(root)
    return manifest.decode(current.data, root.url).write_id if current else None


def collect_writes(root: Location, older_than_seconds: float, dry_run: bool) -> Iterator[Leftover]:
    storage, committed = root.storage, _committed_id(root)
    for write_id in sorted(set(write_ids_in(root)) - {committed}):
        folder = root.child(write_id)
        if (start := started(write_id)) is None:
            continue
        age = time.time() - start.timestamp()
        files = storage.entries(folder)
        sizes = [size or 0 for name, size in files.items() if FILE_NAME.fullmatch(name)]
        if files and not sizes:  # Only a user's files are left in it.
            continue
        kept = "recent" if age < older_than_seconds else None
        with ExitStack() as held:
            try:
                if not kept and (unlock := storage.lock(folder)):
                    held.callback(unlock)
            except BlockingIOError:
                kept = "locked"
            except FileNotFoundError:
                continue
            if _committed_id(root) == write_id:
                continue
            if not kept and not dry_run:
                storage.sync(root.path)  # The new manifest must be durable first.
                remove_write(root, write_id)
        yield Leftover(storage.url(folder), "write", sum(sizes), age, kept)


def _uploads(location: Location, older_than_seconds: float, dry_run: bool) -> Iterator[Leftover]:
    for upload in location.storage.abandoned_uploads(location.path):
        inside = upload.name.removeprefix(location.child(""))
        if upload.name == location.path or _PART.fullmatch(inside):
            age = max(time.time() - upload.started.timestamp(), 0)
            kept = "recent" if age < older_than_seconds else None
            if not kept and not dry_run:
                upload.abort()
            yield Leftover(location.storage.url(upload.name), "upload", None, age, kept)
