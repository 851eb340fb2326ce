"""Put a new zarr store at a path, which may hold an old one.

Invariants: a failure leaves the old store at the path. Only files that the old store's metadata
names are deleted. Nobody can read the new store who could not read the old one.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from archiver.errors import PathInUseError, StorageError, storage_errors
from archiver.foreign.notes import note, some_paths
from archiver.foreign.output import exists_error
from archiver.foreign.zarr.access import copy_access, tree
from archiver.storage.base import Location, split
from archiver.storage.local import LocalStorage
from archiver.storage.swapping import FolderSwap
from archiver.xds.folders import Folder
from archiver.xds.membership import other_files


@contextmanager
def replacing(target: Folder, create_only: bool) -> Iterator[Folder]:
    """Yield an empty folder to write the store in.

    On a disk, it is a temporary folder that is renamed to the target afterwards. A server cannot
    rename a folder atomically, so there it is the target itself.
    """
    with storage_errors(target.url, "write the zarr store"):
        _check_replaceable(target, create_only)
        if not target.location.storage.remote:
            with _staged(target, create_only) as folder:
                yield folder
            return
        try:
            target.make()
            yield target
        except BaseException:
            with suppress(OSError):
                target.remove()
            raise


def _check_replaceable(target: Folder, create_only: bool) -> None:
    storage, path = target.location
    if storage.kind(path) == "file":
        raise PathInUseError(
            f"{target.url} is a file, and a zarr store is a folder. Choose another path."
        )
    if not target.entries():
        return
    if storage.remote:
        raise PathInUseError(
            f"{target.url} exists, and a server cannot replace a zarr store in one step. Remove it "
            "first, or choose another path."
        )
    _check_only_store(target, target.url)
    if create_only:
        raise exists_error(target.url)
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")


def _check_only_store(folder: Folder, url: str) -> None:
    if others := other_files(folder):
        raise PathInUseError(
            f"{url} holds files that are not a zarr store's: {some_paths(others)}. Move them "
            "away, or choose another path."
        )


class _StagingDisk(LocalStorage):
    """After a failure, dask's tasks may still be running. They must not make the store again."""

    def __init__(self, hidden: str) -> None:
        super().__init__(durable=False)
        self._hidden = hidden

    def make_folder(self, path: str) -> list[str]:
        folder = self._hidden
        for name in path.removeprefix(f"{folder}/").split("/"):
            with suppress(FileExistsError):
                os.mkdir(folder := f"{folder}/{name}")
        return []


@contextmanager
def _staged(target: Folder, create_only: bool) -> Iterator[Folder]:
    storage, path = target.location
    parent, name = split(path)
    short = name.encode(errors="ignore")[:200].decode(errors="ignore")
    hidden = f"{parent}/.{short}.{os.urandom(6).hex()}.writing"
    new, swap = f"{hidden}/store", None
    storage.make_folder(parent)
    try:
        os.mkdir(hidden, 0o700)  # Nobody else can reach the store until it has its final access.
        os.mkdir(new)
        yield Folder(Location(_StagingDisk(hidden), new))
        if not os.path.isdir(path):
            os.rename(new, path)
        else:
            _check_replaceable(target, create_only)
            copy_access(storage, path, new)
            disk = LocalStorage(durable=True)
            for each, _ in tree(new):  # The old store goes only when the new one is on the disk.
                disk.sync(each, flush=False)
            disk.sync(new)
            swap = FolderSwap(new, path, f"{hidden}/old")
            swap.run()
            if old := swap.moved_to():  # Somebody may have added a file since the last check.
                _check_only_store(Folder(Location(storage, old)), target.url)
            disk.sync(parent)
    except BaseException:
        if swap:
            _undo(swap, target.url)
        with suppress(OSError):  # Under another name, no running task can add to it.
            os.rename(hidden, f"{hidden}-failed")
            hidden += "-failed"
        with suppress(OSError):
            _remove(hidden)
        raise
    try:
        _remove(hidden)
    except OSError as error:
        cause = f"cannot be deleted: {error.strerror or error}. Delete it yourself"
        note(target.url, f"the store was written, but the folder {hidden} {cause}.")


def _undo(swap: FolderSwap, url: str) -> None:
    try:
        swap.undo()
    except OSError as error:
        raise StorageError(
            f"{url}: cannot replace the zarr store: {error.strerror or error}. The old store is "
            f"now at {swap.moved_to()}. Move it back."
        ) from error


def _remove(hidden: str) -> None:
    for path, is_folder in tree(hidden):
        if is_folder and not os.access(path, os.W_OK):
            os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(hidden)
