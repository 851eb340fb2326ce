"""Write stores from data/FORMAT.md, a value at a time, and with none of the reader's code.

Where the format leaves a choice, such as a group's mode or a block's size, `random` makes it.
"""

import array
import datetime as dt
import io
import json
import pickle
import struct
from itertools import pairwise
from typing import NamedTuple

import lz4.block
import numpy as np

from archiver.foreign.graphlab import Image

INT, FLOAT, STR, VECTOR, LIST, DICT, DATETIME, MISSING, IMAGE, NDARRAY = range(10)
COMPRESSED, TYPED, MIXED, FLOAT_MODES = 1, 2, 4, 8
WRAP = 1 << 64


class Block(NamedTuple):
    data: bytes
    rows: int
    flags: int = TYPED


def u64(*numbers):
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def varint(number):
    for size in range(1, 8):
        if number < 1 << 7 * size:
            return (number << size | (1 << size - 1) - 1).to_bytes(size, "little")
    return b"\x7f" + u64(number)


def ints(numbers, random):
    out = b""
    for start in range(0, len(numbers), 128):
        group, mode = [n % WRAP for n in numbers[start : start + 128]], random.randrange(3)
        steps = [(b - a) % WRAP for a, b in pairwise(group)]
        base = group[0] if mode else random.choice([min(group), min(group), group[0]])
        fields = steps if mode else [(n - base) % WRAP for n in group]
        if mode == 2:
            fields = [2 * n if n < WRAP // 2 else 2 * (WRAP - n) - 1 for n in steps]
        code = next(code for code in range(8) if max(fields, default=0) < 1 << (1 << code >> 1))
        bits = 1 << code >> 1
        unused = -len(fields) * bits % 8
        packed = sum(field << unused + bits * place for place, field in enumerate(fields))
        out += bytes([code << 2 | mode]) + varint(base)
        out += packed.to_bytes((unused + len(fields) * bits) // 8, "little")
    return out


def floats(numbers, random, has_mode=True):
    if has_mode and all(abs(n) < 2**62 and repr(float(int(n))) == repr(n) for n in numbers):
        return b"\1" + ints([*map(int, numbers)], random)
    patterns = [int.from_bytes(struct.pack("<d", n), "little") for n in numbers]
    return b"\0" * has_mode + ints([n << 1 | n >> 63 for n in patterns], random)


def raw(text):
    return text.encode() if type(text) is str else text


def laid_out(value):
    return [step // 8 for step in value.strides], value.ravel("K").tolist()


def payload(value):
    match value:
        case None:
            return MISSING, b""
        case int():
            return INT, struct.pack("<q", value)
        case float():
            return FLOAT, struct.pack("<d", value)
        case str() | bytes():
            return STR, u64(len(raw(value))) + raw(value)
        case array.array():
            return VECTOR, u64(len(value)) + value.tobytes()
        case list() | tuple():
            return LIST, u64(len(value)) + b"".join(map(tagged, value))
        case dict():
            return DICT, u64(len(value)) + b"".join(tagged(k) + tagged(v) for k, v in value.items())
        case dt.datetime():
            offset = value.utcoffset()
            quarters = 64 if offset is None else offset // dt.timedelta(minutes=15)
            since = (
                value.replace(tzinfo=None) - dt.datetime(1970, 1, 1) - (offset or dt.timedelta())
            )
            seconds = struct.pack("<q", since.days * 86400 + since.seconds)[:7]
            zone = quarters + (25 if quarters >= 0 else -25)
            return DATETIME, seconds + struct.pack("<bI", zone, value.microsecond)
        case Image(width, height, channels, format, data):
            code = ["jpeg", "png", "raw", "undefined"].index(format)
            return IMAGE, b"\0" + u64(height, width, channels, code, len(data)) + data
    strides, items = laid_out(value)
    sizes = u64(value.ndim, *value.shape, value.ndim, *strides, len(items))
    return NDARRAY, b"\0" + sizes + np.array(items).tobytes()


def tagged(value):
    code, data = payload(value)
    return bytes([128 + code]) + data


def body(code, values, random, has_mode):
    if code == INT:
        return ints(values, random)
    if code == FLOAT:
        return floats(values, random, has_mode)
    if code == STR:
        texts = [*map(raw, values)]
        words = list(dict.fromkeys(texts))
        if len(words) > 64 or random.random() < 0.5:
            return b"\0" + ints([*map(len, texts)], random) + b"".join(texts)
        listed = b"".join(varint(len(word)) + word for word in words)
        return b"\1" + varint(len(words)) + listed + ints([*map(words.index, texts)], random)
    if code == VECTOR:
        items = [n for value in values for n in value]
        return (
            b"\0" * has_mode + ints([*map(len, values)], random) + floats(items, random, has_mode)
        )
    if code == NDARRAY:
        runs = [
            [value.ndim for value in values],
            [value.size for value in values],
            [n for value in values for n in value.shape],
            [n for value in values for n in laid_out(value)[0]],
        ]
        items = [n for value in values for n in laid_out(value)[1]]
        return b"\0" + b"".join(ints(run, random) for run in runs) + floats(items, random)
    return b"".join(payload(value)[1] for value in values)


def block(code, values, random):
    present = [value for value in values if value is not None]
    if not present:
        return Block(bytes([1, MISSING]) if values else b"\0", len(values))
    if code == MISSING:
        data = b"\3" + u64(len(values)) + b"".join(map(tagged, values))
        return Block(data, len(values), TYPED | MIXED)
    has_mode = code == NDARRAY or random.random() < 0.7
    head = bytes([1, code])
    if len(present) < len(values):
        missing = sum(1 << row for row, value in enumerate(values) if value is None)
        head = bytes([2, code]) + missing.to_bytes(-(-len(values) // 64) * 8, "little")
    data = head + body(code, present, random, has_mode)
    return Block(data, len(values), TYPED | FLOAT_MODES * has_mode)


def cut(values, random, most):
    ends = sorted(random.randint(0, len(values)) for _ in range(random.randrange(most)))
    return [values[start:stop] for start, stop in zip([0, *ends], [*ends, len(values)])]


def write_segment(path, columns, random=None):
    """`columns` has each column's blocks. With `random`, they are shuffled and some compressed."""
    places = [(c, b) for c, blocks in enumerate(columns) for b in range(len(blocks))]
    entries = {}
    with open(path, "wb") as file:
        for c, b in random.sample(places, len(places)) if random else places:
            data, rows, flags = columns[c][b]
            stored = data
            if random and random.random() < 0.5:
                stored, flags = lz4.block.compress(data, store_size=False), flags | COMPRESSED
            entries[c, b] = u64(file.tell(), len(stored), len(data), rows, flags, 0xDEAD)
            file.write(stored + bytes(-len(stored) % 4096))
        footer = u64(len(columns)) + b"".join(
            u64(len(blocks)) + b"".join(entries[c, b] for b in range(len(blocks)))
            for c, blocks in enumerate(columns)
        )
        file.write(footer + u64(len(footer)))


def numbered(items):
    return {f"{number:04}": item for number, item in enumerate(items)}


def write_ini(path, **sections):
    lines = []
    for name, entries in sections.items():
        lines += [f"[{name}]".encode()]
        lines += [f"{key}=".encode() + raw(value) for key, value in entries.items()]
    path.write_bytes(b"".join(line + b"\n" for line in lines))


def write_blocks(folder, types, segments, random=None, prefix="m_0"):
    """Write one frame. `types` is by name, and each segment has each column's blocks."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"{prefix}.{number:04}" for number in range(len(segments))]
    for name, columns in zip(names, segments):
        write_segment(folder / name, columns, random)
    sizes = [[sum(b.rows for b in each[c]) for each in segments] for c in range(len(types))]
    index = {
        "sarray": {"version": 2, "num_segments": len(names)},
        "segment_files": numbered(names),
        "columns": [
            {"metadata": {"__type__": str(code)}, "segment_sizes": numbered(map(str, rows))}
            for code, rows in zip(types.values(), sizes)
        ],
    }
    (folder / f"{prefix}.sidx").write_text(json.dumps(index))
    write_ini(
        folder / f"{prefix}.frame_idx",
        sframe={"num_columns": str(len(types)), "nrows": str(sum(sizes[0]))},
        column_names=numbered(types),
        column_files=numbered(f"{prefix}.sidx:{c}" for c in range(len(types))),
    )
    return write_store(folder, "sframe", [prefix])


def write_store(folder, contents, prefixes, objects=b""):
    listed = ["dir_archive.ini", "objects.bin", *prefixes]
    write_ini(
        folder / "dir_archive.ini",
        archive={"version": "1", "num_prefixes": str(len(listed))},
        metadata={"contents": contents},
        prefixes=numbered(listed),
    )
    (folder / "objects.bin").write_bytes(objects)
    return folder


def write_frame(folder, columns, random, prefix="m_0"):
    """`columns` has each column's type code and values, by name."""
    (rows,) = {len(values) for _, values in columns.values()}
    segments = [
        [
            [block(code, part, random) for part in cut(values[span.start : span.stop], random, 4)]
            for code, values in columns.values()
        ]
        for span in cut(range(rows), random, 3)
    ]
    types = {name: code for name, (code, _) in columns.items()}
    return write_blocks(folder, types, segments, random, prefix)


class Id(NamedTuple):
    """Pickles as a persistent id."""

    kind: object
    store: object
    key: object = 1


class _Pickler(pickle.Pickler):
    def persistent_id(self, value):
        return tuple(value) if type(value) is Id else None


def write_archive(folder, stream):
    """`stream` is the pickle's bytes, or else an object that holds `Id`s."""
    if type(stream) is not bytes:
        _Pickler(file := io.BytesIO(), 2).dump(stream)
        stream = file.getvalue()
    folder.mkdir(exist_ok=True)
    (folder / "pickle_archive").write_bytes(stream)
    (folder / "version").write_text("1.0")
    return folder
