"""Give each writer a folder of its own, and remove the folders of writers that have died.

An id is `w-<UTC time>-<random><tag>`. The tag is a hash of the random digits and the writer's
kernel, and is there only if the writer holds a lock on the folder. A process that recognises the
tag and can take that lock knows that the writer is gone, without relying on any clock.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial

import xxhash

from archiver.container.format.manifest import FILE_NAME, WRITE_ID
from archiver.runtime.threads import run_all
from archiver.storage.base import Job, Location, split

STAGED = "staged.tmp"

_ATTEMPTS = 20


def new_write_id(lock_scope: str | None = None) -> str:
    digits = os.urandom(6).hex()
    tag = _tag(digits, lock_scope) if lock_scope else os.urandom(4).hex()
    return f"w-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{digits}{tag}"


def started(write_id: str) -> datetime | None:
    """Return when a write began, to the second. None for a name that no writer makes."""
    try:
        return datetime.strptime(write_id[2:18], "%Y%m%dT%H%M%S%z")
    except ValueError:
        return None


def _tag(digits: str, lock_scope: str) -> str:
    return xxhash.xxh3_64_hexdigest(f"{digits} {lock_scope}".encode())[:8]


class Claim:
    """A new write id's folder under `root`, locked while this writer lives.

    In a forked child, the folder and the lock are still the parent's, and are left alone.
    """

    def __init__(self, root: Location) -> None:
        self._root, self._process = root, os.getpid()
        self._made: list[str] = []
        self._unlock: Job | None = None
        self.write_id = new_write_id(root.storage.lock_scope)

    @property
    def folder(self) -> str:
        return self._root.child(self.write_id)

    @property
    def made_root(self) -> bool:
        """Whether `take` had to make `root`, so that no earlier writer has left anything there."""
        return self._root.path in self._made

    def take(self) -> None:
        storage, scope = self._root.storage, self._root.storage.lock_scope
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._made += storage.make_folder(self.folder)
                self._unlock = storage.lock(self.folder) if scope else None
                if self._unlock or not scope:
                    return
                scope = None  # No locks here, so the id must not promise one.
            except (BlockingIOError, FileNotFoundError):
                # Another writer swept the folder, or removed its parent, before we had the lock.
                if not attempts_left:
                    raise
            storage.remove_folder(self.folder)
            self.write_id = new_write_id(scope)

    def new_parents(self) -> list[str]:
        """Return the folders above `root` that gained an entry, and so need a sync."""
        return [split(made)[0] for made in self._made if len(made) <= len(self._root.path)]

    def discard(self) -> None:
        """Remove this writer's files, and the folders that it made."""
        if os.getpid() != self._process:
            return
        try:
            remove_write(self._root, self.write_id)
            for folder in reversed(self._made):
                self._root.storage.remove_folder(folder)
        finally:
            self.release()

    def release(self) -> None:
        unlock, self._unlock = self._unlock, None
        if unlock and os.getpid() == self._process:
            unlock()


def remove_write(root: Location, write_id: str) -> None:
    """Delete what a writer put in its folder, then the folder, unless a user's file is in it."""
    storage, folder = root.storage, root.child(write_id)
    if not storage.remote and write_id not in write_ids_in(root):  # Never follow a link out.
        return
    paths = [f"{folder}/{name}" for name in storage.entries(folder) if FILE_NAME.fullmatch(name)]
    step = storage.deletes_at_once
    batches = (paths[start : start + step] for start in range(0, len(paths), step))
    run_all((partial(storage.delete_all, batch) for batch in batches), storage.threads)
    storage.remove_folder(folder)


def write_ids_in(root: Location) -> list[str]:
    entries = root.storage.entries(root.path)
    return [name for name, size in entries.items() if size is None and WRITE_ID.fullmatch(name)]


def sweep(root: Location, is_in_use: Callable[[str], bool]) -> None:
    """Remove the folders of writers that are proved dead. A failure leaves them for next time.

    `is_in_use` is asked with the lock held, since a writer may commit just before it dies.
    """
    scope = root.storage.lock_scope
    if not scope:
        return
    with suppress(OSError):
        for write_id in write_ids_in(root):
            if write_id[-8:] == _tag(write_id[-20:-8], scope):
                with suppress(OSError):
                    _remove_if_dead(root, write_id, is_in_use)


def _remove_if_dead(root: Location, write_id: str, is_in_use: Callable[[str], bool]) -> None:
    if unlock := root.storage.lock(root.child(write_id)):
        try:
            if not is_in_use(write_id):
                root.storage.sync(
                    root.path
                )  # The new manifest must be durable before old parts go.
                remove_write(root, write_id)
        finally:
            unlock()
