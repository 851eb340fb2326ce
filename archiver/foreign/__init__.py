"""Read and write other programs' files: the library behind `archiver import` and `export`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from archiver.pickling.load.trust import Trusted
from archiver.storage import PathOrFile, StorageOptions

__all__ = ["read", "write"]


def read(
    path: PathOrFile,
    *,
    trusted: Trusted = (),
    storage_options: StorageOptions = None,
    text_format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
    text: Sequence[str] = (),
    pad: bool = False,
    bare_quotes: bool = False,
) -> Any:
    """Return what a file holds.

    safetensors gives a dict of tensors (of NumPy arrays, where torch is not installed), npy an
    array, npz a dict of arrays, and Parquet, Feather, CSV and JSON Lines an Arrow Table. Files of
    `torch.save`, joblib and pickle load as in `archiver.load`. A zarr store gives lazy Datasets or
    arrays. A warning reports each guess about a text file, and anything that was left out.

    Args:
        path: A path, a URL or a binary file object. For sharded safetensors, the index or its
            folder. A folder of Parquet files gives one table, with its partition columns.
        trusted: As in `archiver.load`.
        storage_options: As in `archiver.load`.
        text_format: "csv", "tsv" or "jsonl", for a text file whose suffix does not say which.
        encoding: The encoding of a text file. By default, it is detected.
        delimiter: CSV: one character, or "tab". By default, it is detected.
        decimal: CSV: the decimal mark, "." or ",". By default, it is detected.
        header: CSV: the line number of the header, from 1, or 0 if there is no header.
        text: CSV and JSON Lines: the names of columns to keep as text.
        pad: CSV: fill short rows with missing values, instead of raising an error.
        bare_quotes: CSV: treat `"` as an ordinary character, which does not enclose a cell.

    Raises:
        UsageError: An argument is wrong, or a text file is ambiguous without one.
        CorruptArchiveError: The file is damaged, or of no known format.
        UntrustedError: A pickle needs a name that is not in `trusted`.
    """
    from archiver.foreign import importing
    from archiver.foreign.text.text_files import TextOptions

    options = TextOptions(
        text_format=text_format,
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        header=header,
        text=text,
        pad=pad,
        bare_quotes=bare_quotes,
    )
    return importing.read(path, trusted, options, storage_options)


def write(
    obj: Any,
    path: str | os.PathLike[str],
    *,
    raw: bool = False,
    max_shard_size: int | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Write an object in the format that the path's suffix names. A failure changes nothing.

    Args:
        obj: For `.safetensors` and `.npz`, arrays or tensors in dicts, lists or a torch module. For
            `.pt`, the same, with numbers and text beside them. For `.npy`, one array. For
            `.parquet`, `.feather`, `.csv` and `.tsv`, a table or a frame. For `.zarr`, a Dataset,
            a list of them, a DataTree, or arrays in dicts.
        path: A path or a URL.
        raw: CSV and TSV: do not put a `'` before text that a spreadsheet would run as a formula.
        max_shard_size: safetensors: the most bytes of tensors in one file. A larger model becomes
            shards and their index, beside the path. The path may also be the folder for them.
        storage_options: As in `archiver.dump`.

    Raises:
        UsageError: The suffix is unknown, or the format cannot hold a part of the object.
        StorageError: The file cannot be written.
    """
    from archiver.foreign import exporting

    exporting.write(
        obj, path, raw=raw, max_shard_size=max_shard_size, storage_options=storage_options
    )
