"""Read and write the files of other programs, as `archiver import` and `archiver export` do."""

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
    """Read a file of another format into memory.

    This reads the same formats as `archiver import`. If it has to guess something about a text
    file, or leaves something out, it gives a `ConversionWarning`.

    Args:
        path: A path, a URL or a binary file object. For sharded safetensors, name the index or its
            folder. A folder of Parquet files is read as one table, with its partition columns.
        trusted: The classes and functions that a pickle may call, as in `archiver.load`.
        storage_options: Settings for the server of a URL, as in `archiver.load`.
        text_format: "csv", "tsv" or "jsonl", for a text file whose suffix does not say which.
        encoding: The encoding of a text file. By default, it is detected.
        delimiter: CSV: one character, or "tab". By default, it is detected.
        decimal: CSV: the decimal mark, "." or ",". By default, it is detected.
        header: CSV: the line number of the header, from 1, or 0 if there is no header.
        text: CSV and JSON Lines: the names of columns to keep as text.
        pad: CSV: fill short rows with missing values, instead of raising an error.
        bare_quotes: CSV: treat `"` as an ordinary character, which does not enclose a cell.

    Returns:
        For Parquet, Feather, CSV and JSON Lines, a `pyarrow.Table`. For npy, an array, and for npz,
            a dict of arrays. For safetensors, a dict of torch tensors, or of NumPy arrays if torch
            is not installed. For a zarr store, Datasets or arrays that dask reads later. For any
            other file, what `archiver.load` returns.

    Raises:
        ArchiveNotFoundError: Nothing is at the path.
        UsageError: An argument is wrong, a text file is malformed, or a text file is ambiguous
            without one of the arguments.
        SelectionError: `text` names a column that a CSV file does not have.
        CorruptArchiveError: The file is damaged, or its format is unknown.
        UntrustedError: A pickle needs a name that is not in `trusted`.
        MissingLibraryError: The format needs a library that is not installed.
        StorageError: The disk or the server failed.
    """
    from archiver.foreign import importing
    from archiver.foreign.text.options import TextOptions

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
    """Write an object in another program's format, which the suffix of the path chooses.

    This writes the same formats as `archiver export`. An existing file is replaced in one step, so
    after a failure it is unchanged. If a value has to be converted, it gives a `ConversionWarning`.

    Args:
        obj: For `.safetensors` and `.npz`, arrays or tensors in dicts, lists or a torch module. For
            `.pt`, the same, with numbers and text beside them. For `.npy`, one array. For
            `.parquet`, `.feather`, `.csv` and `.tsv`, a table or a frame. For `.zarr`, a Dataset,
            a list of them, a DataTree, or arrays in dicts.
        path: A path or a URL.
        raw: CSV and TSV: do not put a `'` before text that a spreadsheet would run as a formula.
        max_shard_size: safetensors: the most bytes of tensors in one file. A larger model is
            written as shards and an index, in the folder of `path`. With this argument, `path` may
            also be the folder itself.
        storage_options: Settings for the server of a URL, as in `archiver.dump`.

    Raises:
        UsageError: The suffix is unknown, or the format cannot hold a part of the object.
        PathInUseError: The path is a folder, or a zarr store there cannot be replaced safely.
        MissingLibraryError: The format needs a library that is not installed.
        StorageError: The disk or the server failed.
    """
    from archiver.foreign import exporting

    exporting.write(
        obj, path, raw=raw, max_shard_size=max_shard_size, storage_options=storage_options
    )
