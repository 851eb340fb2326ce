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
    ".feather": "Feather",
}
_IGNORE_SUFFIX = rb"\x1f\x8b|PK\x03\x04|\x80[\x02-\x05]"
"""The first bytes of a gzip, a zip or a pickle. The suffix of such a file is ignored."""


def format_of(file: SourceFile, name: str) -> str | None:
    head = file.reopened().read(64)
    for start, format in _BY_FIRST_BYTES.items():
        if re.match(start, head, re.DOTALL):
            return format
    suffix = f".{name.lower().rpartition('.')[2]}"
    return None if re.match(_IGNORE_SUFFIX, head) else (TEXT_SUFFIXES | _OTHER_SUFFIXES).get(suffix)
