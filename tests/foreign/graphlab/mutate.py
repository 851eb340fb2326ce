"""Load seeded mutations of the samples: `mutate.py SCRATCH ROUNDS`.

It prints how many loaded, how many were refused, and how far the peak of memory rose, in MiB. Any
other outcome ends the process with an error.
"""

import faulthandler
import re
import shutil
import sys
from pathlib import Path
from random import Random

import lz4.block

import archiver
from archiver.errors import RebuildError, UnsupportedVersionError
from tests.foreign.graphlab import samples, writer

NAMES = [
    *(f"tc64_arrays_{kind}" for kind in ("container", "datetime", "float", "image", "ndarray")),
    *("sf21_arrays_int", "sf21_arrays_str", "sf21_graph", "sf21_several_dumps", "tc64_frame"),
    *("sf21_plain_library_types", "tc64_plain", "tc64_assembled_model", "sf21_assembled_zip.zip"),
]
REFUSALS = (archiver.CorruptArchiveError, archiver.UntrustedError)
STREAM_REFUSALS = (*REFUSALS, RebuildError, UnsupportedVersionError)


def mutated(data, random):
    data = bytearray(data)
    busy = [match.start() for match in re.finditer(rb"[^\0]", data)] or [0]
    for _ in range(random.choice([1, 1, 3])):
        at = random.choice(busy) + random.choice([0, 0, 0, 1, 4])
        size = random.choice([1, 1, 1, 8])
        new = random.choice([random.randbytes(size), b"\xff" * size, bytes(size), b"9" * size])
        data[at : at + size] = new if random.random() < 0.9 else b""
    return bytes(data)


def mutate_a_block(file, random):
    """Change a block's decompressed bytes, which few changes to the file would reach."""
    data, columns = file.read_bytes(), []
    footer = data[-8 - int.from_bytes(data[-8:], "little") : -8]
    words = iter(memoryview(footer).cast("Q"))
    for _ in range(next(words)):
        columns.append([])
        for _ in range(next(words)):
            offset, stored, size, rows, flags, _ = (next(words) for _ in range(6))
            block = data[offset : offset + stored]
            block = lz4.block.decompress(block, size) if flags & writer.COMPRESSED else block
            columns[-1].append(writer.Block(block, rows, flags & ~writer.COMPRESSED))
    for blocks in random.sample(columns, min(len(columns), 1)):
        blocks[:1] = [each._replace(data=mutated(each.data, random)) for each in blocks[:1]]
    writer.write_segment(file, columns)


def peak_mib():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def load(path):
    with archiver.Unpickler(path) as unpickler:
        return list(unpickler)


def main(scratch, rounds):
    paths = [samples.copied(name, scratch) for name in NAMES]
    for path in paths:
        load(path)
    before, loaded, refused = peak_mib(), 0, 0
    for path in paths:
        files = sorted(f for f in [path, *path.rglob("*")] if f.is_file() and f.stat().st_size > 3)
        segments = [file for file in files if file.suffix == ".0000"]
        for seed in range(rounds):
            random = Random(f"{path.name} {seed}")
            file = random.choice(segments if seed % 2 and segments else files)
            original = file.read_bytes()
            if seed % 2 and segments:
                mutate_a_block(file, random)
            else:
                file.write_bytes(mutated(original, random))
            refusals = STREAM_REFUSALS if file.name == "pickle_archive" else REFUSALS
            faulthandler.dump_traceback_later(60, exit=True)
            try:
                load(path)
                loaded += 1
            except refusals:
                refused += 1
            except BaseException:
                print(f"seed {seed}, {file}", file=sys.stderr)
                raise
            file.write_bytes(original)
    shutil.rmtree(scratch)
    print(loaded, refused, peak_mib() - before)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
