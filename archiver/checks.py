"""Refuse what a file says, where it passed its digest but makes no sense, or is too new."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from archiver import limits
from archiver.errors import CorruptArchiveError, UnsupportedVersionError, printable

RESTORE = "Restore the archive from a copy, or dump it again."
UPGRADE = "Upgrade the object-archiver package."


@contextmanager
def malformed(url: str, what: str) -> Iterator[None]:
    """Report whatever goes wrong in reading records."""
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
