"""Detect the file formats that are not pickles: by the first bytes, or else by the suffix."""

from __future__ import annotations

import re

from archiver.container.files.source_file import SourceFile

_BY_FIRST_BYTES = {
    rb".{4}\0{4}\s*\{": "safetensors",
    rb"\x93NUMPY": "npy",
    rb"PAR1[\0-\x1f]": "Parquet",
    rb"ARROW1\0|FEA1\0|\xff{4}": "Feather",
}
TEXT_SUFFIXES = {
    ".csv": "csv",
    ".txt": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}
_OTHER_SUFFIXES = {
    ".safetensors": "safetensors",
    ".npy": "npy",
    ".parquet": "Parquet",
    **dict.fromkeys((".feather", ".arrow", ".arrows"), "Feather"),
}
_OLD_ARROW_STREAM = rb".{3}\0[\x04-\x40]\0{3}"
"""Before version 0.15, a stream had no marker: just a message's length, and an offset into it."""
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib", ".pt", ".pth", ".ckpt", ".npz")
_PICKLE_START = rb"\x80[\x02-\x05]|PK\x03\x04.{26}[^\0]*?(/data\.pkl|\.npy|pickle_archive)"
_IGNORE_SUFFIX = rb"\x1f\x8b|PK\x03\x04|\x80[\x02-\x05]"
"""The first bytes of a gzip, a zip or a pickle. The suffix of such a file is ignored."""


def format_of(file: SourceFile, name: str) -> str | None:
    head = file.reopened().read(64)
    for start, format in _BY_FIRST_BYTES.items():
        if re.match(start, head, re.DOTALL):
            return format
    if re.match(_OLD_ARROW_STREAM, head, re.DOTALL) and _opens_as_arrow(file):
        return "Feather"
    return None if re.match(_IGNORE_SUFFIX, head) else _by_suffix(name)


def claims_a_format(file: SourceFile, name: str) -> bool:
    """Whether the file's start or suffix promises a known format, so that it must be readable.

    `.txt` and `.json` promise nothing: few such files are tables.
    """
    if (format := format_of(file, name) or _by_suffix(name)) is not None:
        return format not in TEXT_SUFFIXES.values() or not name.endswith((".txt", ".json"))
    head = file.reopened().read(512)
    return name.endswith(_PICKLE_SUFFIXES) or bool(re.match(_PICKLE_START, head, re.DOTALL))


def _by_suffix(name: str) -> str | None:
    return (TEXT_SUFFIXES | _OTHER_SUFFIXES).get(f".{name.lower().rpartition('.')[2]}")


def _opens_as_arrow(file: SourceFile) -> bool:
    import pyarrow as pa

    try:
        pa.ipc.open_stream(file.reopened())
    except (pa.ArrowException, OSError):
        return False
    return True
