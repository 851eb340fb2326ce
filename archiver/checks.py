"""Refuse a file whose records make no sense or are too new, with an error that names it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from archiver import limits
from archiver.errors import (
    ArchiveError,
    CorruptArchiveError,
    UnsupportedVersionError,
    printable,
    storage_errors,
    translates_errors,
)

RESTORE = "Restore the archive from a copy, or dump it again."
UPGRADE = "Upgrade the object-archiver package."


@translates_errors
def malformed(url: str, what: str) -> Iterator[None]:
    """Report any failure to read the records of `what` as a `CorruptArchiveError`."""
    try:
        with limits.memory_errors(url):
            yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as e:
        if type(e).__module__ == CorruptArchiveError.__module__:
            raise
        cause = printable(e if type(e) is ValueError else repr(e))
        raise CorruptArchiveError(f"{url}: {what} is malformed: {cause}. {RESTORE}") from e


def require(condition: object, complaint: str) -> None:
    """Refuse a record. Use it under `malformed`."""
    if not condition:
        raise ValueError(complaint)


def require_version(found: object, known: int, url: str, what: str) -> None:
    if found != known:
        raise UnsupportedVersionError(
            f"{url}: {what} is of version {printable(found, 20)}, and this archiver reads version "
            f"{known}. {UPGRADE}"
        )


@contextmanager
def reading(url: str, format: str) -> Iterator[None]:
    """Report any failure to parse another program's file as damage."""
    with storage_errors(url, "read the file"):
        try:
            yield
        except (ArchiveError, ImportError, MemoryError, Warning):
            raise
        except Exception as error:  # Arrow reports damage as an OSError with no errno.
            if getattr(error, "errno", None):
                raise
            cause = printable(error if isinstance(error, ValueError | OSError) else repr(error))
            raise CorruptArchiveError(
                f"{url}: this is not a whole {format} file ({cause}). It is cut short or damaged: "
                "copy or download it again, or restore it from a copy."
            ) from error
