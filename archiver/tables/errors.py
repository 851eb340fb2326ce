"""The errors of tables. Each is an `ArchiveError`, and the built-in that a caller would try."""

from __future__ import annotations

from archiver.errors import ArchiveError, UsageError


class TableError(ArchiveError, RuntimeError):
    """A table is missing, taken or damaged, its session has stopped, or a worker has died."""


class MissingTableError(TableError):
    """No table has the name."""


class ArgumentTypeError(UsageError, TypeError):
    """A key, a row or a function is not of a type that a table takes."""
