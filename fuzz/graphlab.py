"""Seeds and mutations for GraphLab's format."""

import re
import struct
from contextlib import suppress

import lz4.block

import archiver
from fuzz import memory, mutations
from tests.foreign.graphlab import samples, writer

_MOST_SEED_BYTES = 100_000
_BLOCK = struct.Struct("<6Q")
"""A footer's record: offset, stored size, size, rows, flags and content type."""


def seeds():
    zips = [memory.unzipped(path.read_bytes()) for path in sorted(samples.FOLDER.glob("*.zip"))]
    folders = [samples.files_of(path) for path in sorted(samples.FOLDER.iterdir()) if path.is_dir()]
    found = [*folders, *({"file": memory.zipped(files), **files} for files in zips)]
    return [files for files in found if sum(map(len, files.values())) < _MOST_SEED_BYTES]


def imported(archive):
    """Stream the tables into a new archive, as `archiver import` does."""
    if old := archive._contents.plain:
        old.leave_tables_unloaded(dump.root for dump in archive._contents.dumps())
    return archiver.dumps(archive.load())


def change(files, mutator, donor):
    is_zip = files.pop("file", None)
    if not files:
        return
    name = mutator.choice([*files, *(name for name in files if name.endswith(".0000"))])
    data = files[name]
    if name.endswith("pickle_archive"):
        files[name] = mutator.stream(data, donor.get("pickle_archive", b""))
    elif name.endswith(".0000") and mutator.random() < 0.8:
        with suppress(ValueError, OverflowError, struct.error, lz4.block.LZ4BlockError):
            files[name] = _with_block_changed(data, mutator)
    elif (numbers := list(re.finditer(rb"\d+", data))) and mutator.random() < 0.4:
        start, end = mutator.choice(numbers).span()
        files[name] = data[:start] + b"%d" % mutator.choice(mutations.EDGES) + data[end:]
    else:
        files[name] = mutator.bytes(data)
    if is_zip:
        files["file"] = memory.zipped(files)


def _with_block_changed(data, mutator):
    """Change what a block inflates to, which few changes to the file would reach."""
    footer = len(data) - 8 - struct.unpack("<Q", data[-8:])[0]
    at, records = footer + 8, []
    for _ in range(struct.unpack_from("<Q", data, footer)[0]):
        count, at = struct.unpack_from("<Q", data, at)[0], at + 8
        records += range(at, min(at + count * _BLOCK.size, len(data)), _BLOCK.size)
        at += count * _BLOCK.size
    at = mutator.choice(records or [0])
    offset, stored, size, rows, flags, kind = _BLOCK.unpack_from(data, at)
    block = data[offset : offset + stored]
    if flags & writer.COMPRESSED:
        block = lz4.block.decompress(block, min(size, 1 << 20))
    block = mutator.bytes(block)
    record = _BLOCK.pack(footer, len(block), len(block), rows, flags & ~writer.COMPRESSED, kind)
    return data[:footer] + block + data[footer:at] + record + data[at + _BLOCK.size :]
