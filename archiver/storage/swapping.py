"""Replace a folder on a disk in a way that can be undone."""

from __future__ import annotations

import os
from ctypes import c_char_p, c_int, c_uint

from archiver.storage import system

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_renameat2 = system._bind("renameat2", c_int, c_int, c_char_p, c_int, c_char_p, c_uint)


def _exchange(one: str, other: str) -> bool:
    """Exchange two paths in one step, as most file systems of Linux can. Return whether it did."""
    names = _AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other)
    return bool(_renameat2) and _renameat2(*names, _RENAME_EXCHANGE) == 0


class FolderSwap:
    """Puts the folder `new` at `path`. `spare` is an unused path on the same file system.

    The state is read from the disk, so `undo` works after an interrupt at any line of `run`.
    """

    def __init__(self, new: str, path: str, spare: str) -> None:
        self._new, self._path, self._spare = new, path, spare
        self._old = os.stat(path)

    def run(self) -> None:
        if not _exchange(self._new, self._path):
            os.rename(self._path, self._spare)
            os.rename(self._new, self._path)

    def moved_to(self) -> str | None:
        """Return where the old folder is now, or None if it is at its path."""
        if os.path.exists(self._spare):
            return self._spare
        is_old = os.path.exists(self._new) and os.path.samestat(os.stat(self._new), self._old)
        return self._new if is_old else None

    def undo(self) -> None:
        if self.moved_to() == self._new and not _exchange(self._new, self._path):
            os.rename(self._new, self._spare)
        if self.moved_to() == self._spare:
            if not os.path.exists(self._new):
                os.rename(self._path, self._new)
            os.rename(self._spare, self._path)
