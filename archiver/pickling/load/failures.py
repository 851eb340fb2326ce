"""The errors for a name or for code that is trusted, but cannot be used in this process."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping, Sequence

from archiver.arguments import argument
from archiver.codecs.core import packages
from archiver.errors import ArchiveError, UnsupportedVersionError, printable
from archiver.pickling.load.trust import NotInScriptError


class OtherPythonError(Exception):
    """The stream holds bytecode of another Python. The argument is its version, or None."""


def explained(url: str, written: Mapping[str, Sequence[str]], error: Exception) -> ArchiveError:
    """Return a new error for the caller. `written` has the writer's versions of its libraries."""
    if isinstance(error, ArchiveError):
        return copy.copy(error)
    if isinstance(error, NotInScriptError):
        return error.explained(url)
    if isinstance(error, ImportError):
        return packages.missing(url, error, written)
    writer = f"Python {printable(error.args[0], 20)}" if error.args[0] else "another Python"
    return UnsupportedVersionError(
        f"{url}: the archive holds code that was pickled by value, as bytecode of {writer}, and "
        f"this is Python {sys.version.split()[0]}. Load it under the writer's version, or "
        f"{argument('select')} the data beside the code."
    )
