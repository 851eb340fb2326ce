"""Every error that archiver raises. A message names the path, the cause and the remedy."""

from __future__ import annotations

import errno
import pickle
import reprlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, ParamSpec

_P = ParamSpec("_P")


class ArchiveError(Exception):
    """The base class of all errors that archiver raises."""


class StorageError(ArchiveError, OSError):
    """The disk or the server failed. `errno` is set if the system gave one."""

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class ArchiveNotFoundError(StorageError, FileNotFoundError):
    """There is no archive at the path."""


class AccessError(StorageError, PermissionError):
    """The disk or the server refused access."""


class PathInUseError(StorageError, FileExistsError):
    """The path holds something that must not be replaced, such as a folder of other files."""


class GaveUpError(StorageError):
    """A server failed on every retry. The last request may still have taken effect."""


class CorruptArchiveError(ArchiveError, pickle.UnpicklingError):
    """The archive is damaged or malformed."""


class RefusedError(CorruptArchiveError):
    """The archive is not damaged, but it exceeds a limit or cannot be loaded as plain data."""


class OutOfMemoryError(MemoryError, ArchiveError):  # In this order, tblib can unpickle it.
    """The archive holds more than fits in memory."""


class UntrustedError(ArchiveError, pickle.UnpicklingError):
    """Loading needs classes or functions that are not in `trusted`.

    Attributes:
        names: All their dotted names, sorted.
    """

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = sorted(names)
        self._advice = ""  # The message's sentences on profiles, which the command repeats.


class SignatureError(ArchiveError):
    """No key in `signed_by` signed the archive as it is now."""


class AlteredError(SignatureError, CorruptArchiveError):
    """With `signed_by`, the archive does not match its digests. It is damaged or forged."""


class DecryptionError(ArchiveError):
    """The archive is encrypted, and `decrypt_with` is missing or is not a recipient's key."""


class RebuildError(ArchiveError, pickle.UnpicklingError):
    """The archive is intact, but an object in it cannot be rebuilt in this process."""


class MissingLibraryError(RebuildError, ModuleNotFoundError):
    """A saved class cannot be imported, or a library that a feature needs is not installed."""


class UnpicklableError(ArchiveError, pickle.PicklingError):
    """A part of the object cannot be saved."""


class SelectionError(ArchiveError, KeyError, IndexError):
    """A key, index or column that was asked for is not in the archive."""

    __str__ = Exception.__str__  # KeyError would show the message's repr.


class UsageError(ArchiveError, ValueError):
    """An argument is wrong, or a call came at the wrong time."""


class ArgumentTypeError(UsageError, TypeError):
    """An argument has the wrong type, such as a key of a table."""


class MismatchError(UsageError, RuntimeError):
    """What was saved does not fit `like=` or the target. The message lists the differences."""


class DuplicatedKeysError(UsageError):
    """Two records of a shuffle have the same key.

    Attributes:
        item1: One of the records.
        item2: The other record.
    """

    def __init__(self, message: str, item1: object = None, item2: object = None) -> None:
        super().__init__(message)
        self.item1, self.item2 = item1, item2


class ConflictError(ArchiveError):
    """Another writer committed first. The path holds that writer's whole archive."""


class ArchiveChangedError(ArchiveError):
    """The archive was replaced or removed while it was being read."""


class UnsupportedVersionError(ArchiveError):
    """The archive needs a newer archiver, or another version of Python."""


class NoMoreDumpsError(ArchiveError, EOFError):
    """Every object of the archive has been loaded, or it holds none."""


class TableError(ArchiveError, RuntimeError):
    """A table is missing or damaged, its name is taken, or its session or a worker has stopped."""


class CorruptTableError(TableError, CorruptArchiveError):
    """The files of a named table are damaged."""


class MissingTableError(TableError):
    """No table has the name."""


class MessageTimeoutError(ArchiveError, TimeoutError):
    """A party's message did not come in time."""


class RankError(ArchiveError, RuntimeError):
    """Another rank of a process group has failed, has died, or has not answered in time."""


class ConversionWarning(UserWarning):
    """An import or an export guessed something, or changed or left out a value."""


_REMEDIES = {
    errno.ENOSPC: "Free some space, or choose another disk.",
    errno.EDQUOT: "Free some of your quota, or choose another disk.",
    errno.EFBIG: "The file exceeds a size limit: raise the limit, or choose another disk.",
    errno.EROFS: "Choose a path on a writable disk.",
    errno.EACCES: "Check the permissions, or choose another path.",
    errno.EPERM: "Check the permissions, or choose another path.",
    errno.ENOTDIR: "A parent of the path is a file: choose another path.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.EMFILE: "Close some files, or raise `ulimit -n`.",
}


class _OnError:
    __slots__ = ("_args", "_manager")

    def __init__(self, manager: Callable[..., AbstractContextManager[None]], *args: Any) -> None:
        self._manager, self._args = manager, args

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            manager = self._manager(*self._args)
            manager.__enter__()
            manager.__exit__(kind, error, traceback)


def translates_errors(function: Callable[_P, Iterator[None]]) -> Callable[_P, _OnError]:
    """Like `contextmanager`, for a generator whose only job is to replace one error with another.

    The generator runs only if the block raises. That is faster: a small load enters a dozen of
    these blocks, and generators are slow to start.
    """
    return partial(_OnError, contextmanager(function))


@translates_errors
def storage_errors(url: str, action: str) -> Iterator[None]:
    """Turn a bare `OSError` into a `StorageError` with the same errno."""
    try:
        yield
    except ArchiveError:
        raise
    except OSError as error:
        refused = isinstance(error, PermissionError) or error.errno == errno.EROFS
        remedy = _REMEDIES.get(error.errno or 0, "Check the disk or the server, and try again.")
        message = f"{url}: cannot {action}: {error.strerror or error}. {remedy}"
        failure = AccessError(message) if refused else StorageError(message)
        failure.errno = error.errno
        raise failure from error


def printable(text: object, limit: int = 200) -> str:
    """Escape the control characters in text from an archive, and cut it to `limit` characters."""
    whole = str(text)
    if len(whole) <= limit and whole.isprintable():
        return whole
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole[:limit])
    return shown if len(whole) <= limit else f"{shown}..."


def shown(value: object) -> str:
    """Return a short and printable `repr` of anything, for a message."""
    short = reprlib.Repr()
    short.maxstring = short.maxother = short.maxlong = 120
    try:
        return printable(short.repr(value))
    except ValueError:  # Python refuses to spell an int of thousands of digits.
        return f"<a very large {type(value).__name__}>"
