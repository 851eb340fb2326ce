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
    """Write several objects to one archive, like GraphLab's class of the same name.

    The archive is in archiver's own format, which the old library cannot read. It is a directory,
    or a zip if a file is already at the path. If you never call `close`, the archive is committed
    when the pickler is garbage collected or the process exits, unless a dump failed.

    Args:
        filename: A path or a URL.
        protocol: The pickle protocol, as in `archiver.Pickler`.
        min_bytes_to_save: As in `archiver.Pickler`.

    Raises:
        PathInUseError: The path is a folder that holds other files and no archive.
        UsageError: An argument is wrong.
        StorageError: The disk or the server failed.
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
        """Add an object to the archive. After a failure, the path is unchanged.

        Args:
            obj: The object to save.

        Raises:
            UnpicklableError: A part of the object cannot be saved.
            UsageError: The pickler is closed.
            StorageError: The disk or the server failed.
        """
        try:
            self._pickler.dump(obj)
        except BaseException:
            self._commit_later.detach()
            raise

    def close(self) -> None:
        """Commit the archive, so that it appears at the path. Closing again does nothing.

        Raises:
            StorageError: The disk or the server failed.
        """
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
    """Load the objects of a GraphLab archive, a new archive or a pickle file, one after another.

    Like GraphLab's class of the same name, it **trusts the file**, so the file can run any code.
    For a file from someone else, use `archiver.load` or `archiver.Unpickler`.

    Args:
        filename: A path or a URL.

    Raises:
        ArchiveNotFoundError: Nothing is at the path.
        CorruptArchiveError: The archive is damaged.
        StorageError: The disk or the server failed.
    """

    def __init__(self, filename: str | os.PathLike[str]) -> None:
        super().__init__(filename, trusted=True)
