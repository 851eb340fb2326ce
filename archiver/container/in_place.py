"""Add a signer or a recipient to an archive that exists, in one commit.

Invariant: if the archive is replaced meanwhile, the newer one stays.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from archiver.container.copying.copier import copy_archive
from archiver.container.copying.revising import revised
from archiver.container.encryption.envelope import Keys, shared
from archiver.container.encryption.keys import Recipient
from archiver.container.files.base import ContainerReader, ContainerWriter
from archiver.container.files.directory import DirectoryWriter
from archiver.container.files.opening import open_location
from archiver.container.files.write_ids import write_ids_in
from archiver.container.files.zip_reader import ZipReader
from archiver.container.files.zip_writer import ZipFileWriter
from archiver.container.format.manifest import Manifest
from archiver.container.read.reader import ArchiveReader
from archiver.container.signing.keys import PrivateKey
from archiver.errors import ConflictError, UsageError, printable, storage_errors
from archiver.runtime.progress import Meter, Progress
from archiver.storage.base import Location, split

_MARK = "signer.tmp"
_ATTEMPTS = 8
_FIRST_PAUSE_SECONDS = 0.01


def sign_archive(reader: ArchiveReader, key: PrivateKey, progress: Progress = False) -> bool:
    """Add a signer to the archive that `reader` reads. Return False if it is one already."""
    location = _checked_location(reader)
    return _replace(
        reader, location, revised(reader, {}, key, progress), Meter(progress, "Signing")
    )


def share_archive(
    reader: ArchiveReader, keys: Keys | None, new: Sequence[Recipient], progress: Progress = False
) -> bool:
    """Add recipients to the archive that `reader` reads. Return False if none of them is new."""
    location = _checked_location(reader)
    manifest = shared(reader.manifest, keys, new, reader.url)
    return _replace(reader, location, manifest, Meter(progress, "Sharing"))


def _checked_location(reader: ArchiveReader) -> Location:
    source, location = reader.manifest, reader.container.location
    if location is None:
        raise UsageError(
            f"{reader.url}: this cannot be changed in place. Copy it to a path with `archiver cp`."
        )
    if others := reader.container.other_files(source.parts):
        raise UsageError(
            f"{reader.url}: signing or sharing rewrites the zip, which would lose "
            f"{printable(others[0])} and any other file that is not the archive's. Make a copy "
            "with `archiver cp`, and use that."
        )
    return location


def _replace(reader: ArchiveReader, location: Location, manifest: Manifest, meter: Meter) -> bool:
    if manifest is reader.manifest:
        return False
    target: ContainerWriter
    with storage_errors(reader.url, "change the archive"):
        if isinstance(reader.container, ZipReader):
            target = ZipFileWriter(location, False, reader.container.source.revision)
        else:
            target = DirectoryWriter(location, False)
    target.before_commit = partial(_before_commit, reader, location, target)
    copy_archive(reader, target, None, True, meter, manifest, in_place=True)
    if location.storage.stages:
        with suppress(OSError):  # Later signers ignore a mark in the archive's own folder.
            location.storage.delete(f"{target.claim.folder}/{_MARK}")
    return True


def _before_commit(reader: ArchiveReader, location: Location, target: ContainerWriter) -> None:
    if location.storage.stages:  # Any other back end commits by a conditional write.
        own = {target.claim.write_id, reader.manifest.write_id}
        _wait_for_turn(location, target.claim.folder, own)
    _check_unchanged(reader, location)


def _wait_for_turn(location: Location, folder: str, ignored: set[str]) -> None:
    """Return once no other signer can be between its check and its commit.

    A rename cannot be made conditional. So each signer puts a mark in its folder, and then looks
    for the marks of others. Of two signers, at least one sees the other's mark, and steps back.
    """
    storage, root, mark = location.storage, split(folder)[0], f"{folder}/{_MARK}"
    for attempt in range(_ATTEMPTS):
        storage.create(mark, 1).write_whole(b"\n")
        others = set(write_ids_in(Location(storage, root))) - ignored
        if not any(storage.kind(f"{root}/{write_id}/{_MARK}") for write_id in others):
            return
        storage.delete(mark)
        # Not `random`, whose state belongs to the caller.
        time.sleep(_FIRST_PAUSE_SECONDS * 2**attempt * os.urandom(1)[0] / 128)
    raise ConflictError(
        f"{location.url}: somebody else is signing or sharing the archive. Try again when they "
        "have finished. If their process was killed, `archiver gc --older-than 1m` removes its "
        "files."
    )


def _check_unchanged(reader: ArchiveReader, location: Location) -> None:
    reader.close()  # Windows replaces no file that is open.
    found = open_location(location)
    if isinstance(found, ContainerReader):
        found.close()
        if found.manifest == reader.container.manifest:
            return
    raise ConflictError(
        f"{reader.url}: the archive changed while it was being signed or shared, and was left as "
        "it is now. Check the new archive, and try again."
    )
