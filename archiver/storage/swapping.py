"""Replace a folder on a disk in a way that can be undone."""

from __future__ import annotations

import os

from archiver.storage import system


class FolderSwap:
    """Puts the folder `new` at `path`. `spare` is an unused path on the same file system.

    The state is read from the disk, so `undo` works after an interrupt at any line of `run`.
    """

    def __init__(self, new: str, path: str, spare: str) -> None:
        self._new, self._path, self._spare = new, path, spare
        self._old = os.stat(path)

    def run(self) -> None:
        if not system.exchange(self._new, self._path):
            os.rename(self._path, self._spare)
            os.rename(self._new, self._path)

    def moved_to(self) -> str | None:
        """Return where the old folder is now, or None if it is at its path."""
        if os.path.exists(self._spare):
            return self._spare
        is_old = os.path.exists(self._new) and os.path.samestat(os.stat(self._new), self._old)
        return self._new if is_old else None

    def undo(self) -> None:
        if self.moved_to() == self._new and not system.exchange(self._new, self._path):
            os.rename(self._new, self._spare)
        if self.moved_to() == self._spare:
            if not os.path.exists(self._new):
                os.rename(self._path, self._new)
            os.rename(self._spare, self._path)
