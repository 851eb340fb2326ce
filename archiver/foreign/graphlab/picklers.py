"""`GLPickler` and `GLUnpickler`, for scripts that were written for the old library."""

from __future__ import annotations

import os
import weakref
from typing import Any

from archiver.errors import storage_errors
from archiver.names import public
from archiver.pickler import Pickler
from archiver.storage import locate
from archiver.unpickler import Unpickler


@public("archiver.foreign.graphlab")
class GLPickler:
    """Dump objects in turn to an archive of format 2.0, which the old library cannot read.

    It is a directory, as it used to be, unless a file is already at the path. If `close` is never
    called, it commits when it is collected or when the process exits, unless a dump failed.
    """

    def __init__(
        self, filename: str | os.PathLike[str], protocol: int = -1, min_bytes_to_save: int = 0
    ) -> None:
        location = locate(filename, None)
        with storage_errors(location.url, "write the archive"):
            is_file = location.storage.kind(location.path) == "file"
        self._pickler = Pickler(
            filename, protocol, min_bytes_to_save, format="zip" if is_file else "directory"
        )
        self._commit_later = weakref.finalize(self, _commit, self._pickler, os.getpid())

    def dump(self, obj: Any) -> None:
        """Add an object. A failure leaves the path as it was."""
        try:
            self._pickler.dump(obj)
        except BaseException:
            self._commit_later.detach()
            raise

    def close(self) -> None:
        """Commit. Closing again does nothing."""
        self._commit_later.detach()
        self._pickler.close()

    def __enter__(self) -> GLPickler:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._commit_later.detach()
        self._pickler.__exit__(*exception)


def _commit(pickler: Pickler, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not commit what its parent is still writing.
        pickler.close()


@public("archiver.foreign.graphlab")
class GLUnpickler(Unpickler):
    """Load the objects of an old or a new archive, or of a plain pickle, in turn.

    Like the original, this **trusts the file**, which can run any code. For a file from someone
    else, use `archiver.load` or `archiver.Unpickler`.
    """

    def __init__(self, filename: str | os.PathLike[str]) -> None:
        super().__init__(filename, trusted=True)
