"""Pickle for big things: exact, crash-proof, safe to open, and fast."""

from archiver.api import copy, dump, dumps, load, loads, open
from archiver.archive import Archive
from archiver.codecs.registered import register
from archiver.errors import (
    ArchiveChangedError,
    ArchiveError,
    ArchiveNotFoundError,
    ConflictError,
    CorruptArchiveError,
    UnpicklableError,
    UnsupportedVersionError,
    UntrustedError,
)
from archiver.pickling.pickler import Pickler
from archiver.pickling.unpickler import Unpickler
from archiver.version import VERSION as __version__

__all__ = [
    "Archive",
    "ArchiveChangedError",
    "ArchiveError",
    "ArchiveNotFoundError",
    "ConflictError",
    "CorruptArchiveError",
    "Pickler",
    "UnpicklableError",
    "Unpickler",
    "UnsupportedVersionError",
    "UntrustedError",
    "__version__",
    "copy",
    "dump",
    "dumps",
    "load",
    "loads",
    "open",
    "register",
]
