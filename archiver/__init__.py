"""Pickle for big things: exact, crash-proof, safe to open, and fast."""

import importlib
from typing import TYPE_CHECKING, Any

from archiver.api import copy, dump, dumps, load, load_into, loads, open
from archiver.archive import Archive
from archiver.codecs.core.registered import register
from archiver.errors import (
    AccessError,
    AlteredError,
    ArchiveChangedError,
    ArchiveError,
    ArchiveNotFoundError,
    ArgumentTypeError,
    ConflictError,
    ConversionWarning,
    CorruptArchiveError,
    CorruptTableError,
    DecryptionError,
    DuplicatedKeysError,
    GaveUpError,
    MessageTimeoutError,
    MismatchError,
    MissingLibraryError,
    MissingTableError,
    NoMoreDumpsError,
    OutOfMemoryError,
    PathInUseError,
    RankError,
    RebuildError,
    RefusedError,
    SelectionError,
    SignatureError,
    StorageError,
    TableError,
    UnpicklableError,
    UnsupportedVersionError,
    UntrustedError,
    UsageError,
)
from archiver.pickler import Pickler
from archiver.unpickler import Unpickler
from archiver.version import VERSION as __version__

if TYPE_CHECKING:
    from archiver import profiles
    from archiver.checkpoints import Checkpoints
    from archiver.codecs.folders.folder import Folder
    from archiver.pickling.load.placeholder import Placeholder
    from archiver.tree.lazy_array import LazyArray

__all__ = [
    "AccessError",
    "AlteredError",
    "Archive",
    "ArchiveChangedError",
    "ArchiveError",
    "ArchiveNotFoundError",
    "ArgumentTypeError",
    "Checkpoints",
    "ConflictError",
    "ConversionWarning",
    "CorruptArchiveError",
    "CorruptTableError",
    "DecryptionError",
    "DuplicatedKeysError",
    "Folder",
    "GaveUpError",
    "LazyArray",
    "MessageTimeoutError",
    "MismatchError",
    "MissingLibraryError",
    "MissingTableError",
    "NoMoreDumpsError",
    "OutOfMemoryError",
    "PathInUseError",
    "Pickler",
    "Placeholder",
    "RankError",
    "RebuildError",
    "RefusedError",
    "SelectionError",
    "SignatureError",
    "StorageError",
    "TableError",
    "UnpicklableError",
    "Unpickler",
    "UnsupportedVersionError",
    "UntrustedError",
    "UsageError",
    "__version__",
    "copy",
    "dump",
    "dumps",
    "load",
    "load_into",
    "loads",
    "open",
    "profiles",
    "register",
]


def __getattr__(name: str) -> Any:
    if name == "Checkpoints":
        from archiver.checkpoints import Checkpoints

        return Checkpoints
    if name == "Folder":
        from archiver.codecs.folders.folder import Folder

        return Folder
    if name == "LazyArray":
        from archiver.tree.lazy_array import LazyArray

        return LazyArray
    if name == "Placeholder":
        from archiver.pickling.load.placeholder import Placeholder

        return Placeholder
    if name == "profiles":
        return importlib.import_module("archiver.profiles")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
