"""Shuffle tables, share their rows among workers, and read them as batches of tensors.

Only `BatchReader` and `Batch` need torch. Each name imports its module on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from archiver.errors import DuplicatedKeysError, MissingLibraryError

if TYPE_CHECKING:
    from archiver.training.batch import Batch
    from archiver.training.data import DenseData, SequenceDenseData, SequenceSparseData, SparseData
    from archiver.training.frame_shuffle import shuffle
    from archiver.training.hashing import get_bucket_number
    from archiver.training.next_item import next_item_pairs, with_negatives
    from archiver.training.reader import BatchReader
    from archiver.training.shuffler import Shuffler
    from archiver.training.slices import slice_rows

__all__ = [
    "Batch",
    "BatchReader",
    "DenseData",
    "DuplicatedKeysError",
    "SequenceDenseData",
    "SequenceSparseData",
    "Shuffler",
    "SparseData",
    "get_bucket_number",
    "next_item_pairs",
    "shuffle",
    "slice_rows",
    "with_negatives",
]

_MODULES = {
    "Batch": "batch",
    "BatchReader": "reader",
    "DenseData": "data",
    "SequenceDenseData": "data",
    "SequenceSparseData": "data",
    "Shuffler": "shuffler",
    "SparseData": "data",
    "get_bucket_number": "hashing",
    "next_item_pairs": "next_item",
    "shuffle": "frame_shuffle",
    "slice_rows": "slices",
    "with_negatives": "next_item",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "torch":
            raise
        raise MissingLibraryError(
            f"{name} needs the torch package. Install object-archiver[torch]."
        ) from error


def __dir__() -> list[str]:
    return __all__
