"""The limits that `docs/limits.md` lists, each with the cause and the remedy for its error."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from archiver.errors import ArchiveError, OutOfMemoryError, RefusedError, translates_errors


class Limit(NamedTuple):
    most: int
    fault: str
    """What is wrong, with `{}` for the limit."""
    remedy: str

    def check(self, amount: int, url: str, error: type[ArchiveError] = RefusedError) -> None:
        if amount > self.most:
            raise error(self.message(url))

    def message(self, url: str) -> str:
        fault = self.fault.format(f"{self.most:,}")
        return f"{url}: {fault}, which is archiver's limit. {self.remedy}"


_SPLIT = "Save small arrays stacked into larger ones, or in several archives."

MANIFEST_BYTES = Limit(1 << 30, "the manifest is larger than {} bytes", _SPLIT)
STORES = Limit(4_000_000, "there are more than {} stores", _SPLIT)
RECIPIENTS = Limit(1_000, "there are more than {} recipients", "Let a group share one key.")
METADATA_DEPTH = Limit(100, "it holds itself, or is more than {} levels deep", "Nest it less.")
TUPLE_DEPTH = Limit(10_000, "tuples are nested more than {} deep", "Save them as lists.")
DEPTH = Limit(
    20_000,
    "tuples, deques, dtypes or similar values are nested more than {} levels deep",
    "If you trust the writer, pass trusted=True.",
)
OBJECTS = Limit(
    10_000_000,
    "the pickle stream would make more than {} objects",
    "If you expect that many, set $ARCHIVER_MAX_OBJECTS to a higher number. In Python, you can "
    "also pass max_objects=, or trusted=True if you trust the writer.",
)
HASHED_ITEMS = Limit(
    1 << 27,
    "its keys repeat their parts, and hashing or comparing them would take more than {} steps",
    "If you trust the writer, pass trusted=True.",
)
DTYPE_FIELDS = Limit(
    1 << 20,
    "a dtype has more than {} fields, counting those inside its fields",
    "If you trust the writer, pass trusted=True.",
)
WALK_STEPS = Limit(
    1_000_000,
    "its values repeat or share their parts so often that this would take more than {} steps",
    "Name the key of a smaller part, or set $ARCHIVER_MAX_OBJECTS to a higher number of steps.",
)
REPEATED_ITEMS = Limit(
    200_000,
    "its cells hold themselves, nest too deeply, or repeat more than {} items",
    "If they only repeat, set $ARCHIVER_MAX_OBJECTS to a higher number of items. Or load it in "
    "Python, where shared values stay shared.",
)
TOTAL_BYTES = Limit(
    1 << 30,
    "that is more than {} bytes beyond 16 times the stored data",
    "Name a smaller part, or load it in Python, which does not copy views.",
)
UNSTORED_CELLS = Limit(
    1 << 26,
    "the table has more than {} cells that take no bytes, such as nulls or runs",
    "Read some of its rows with scan().",
)
REPEATED_TEXT = Limit(
    1 << 28,
    "its rows repeat long values, for more than {} bytes beyond 16 KiB in each cell",
    "Export it as .parquet or .feather, or load it in Python, where the values stay shared.",
)
FOLDER_DEPTH = Limit(200, "folders are nested more than {} deep", "Save a flatter folder.")
UNUSED_SLOTS = Limit(
    1 << 26,
    "the arrays of Python objects span more than {} items that are not saved",
    "Save copies of the arrays, not views of distant parts of one array.",
)
MODULE_NAMES = Limit(
    1_000,
    "a torch module holds itself, or is a part of another under more than {} names",
    "Select a part of it, or load it whole.",
)
REPEATED_BYTES = Limit(
    1 << 28,
    "the array repeats its stored items, and a copy would take more than {} bytes beyond them",
    "Read a smaller part, or load it with select=, which keeps it a view.",
)
INFLATION = Limit(
    1 << 15,
    "compressed data would grow more than {} times",
    "If it is a file that was compressed whole, decompress it first.",
)
"""zstd never compresses by more than this ratio, so a dump need not check it."""


@translates_errors
def memory_errors(url: str) -> Iterator[None]:
    """Turn a MemoryError into OutOfMemoryError. An archive within the limits can still not fit."""
    try:
        yield
    except MemoryError as error:
        if isinstance(error, ArchiveError):
            raise
        raise out_of_memory(url) from error


def out_of_memory(url: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{url}: there is not enough memory for what this file holds, or claims to hold. Look at "
        "its outline, and select only the parts that you need."
    )
