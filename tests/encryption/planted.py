"""An object with plain text planted in every kind of place, and a search for that text."""

import base64

import numpy as np
import pyarrow as pa
import xxhash

from tests.helpers import MIB

WORD = "planted"
BULK = (WORD.encode() + b"!") * (MIB // 4)
METADATA = {WORD: WORD}


def secret():
    return {
        WORD: np.frombuffer(BULK, "u1").copy(),
        "small": np.frombuffer(BULK[:64], "u1").copy(),
        "table": pa.table({WORD: [WORD] * 3}),
        "noise": np.random.default_rng(0).bytes(MIB),
    }


def assert_hidden(files):
    """`files` maps each stored name to its bytes."""
    stored = b"".join([*files.values(), *map(str.encode, files)])
    needles = [WORD.encode(), b"numpy", xxhash.xxh3_128_hexdigest(BULK).encode()]
    needles += [base64.b64encode(BULK[start : start + 24]) for start in range(3)]
    assert stored and [text for text in (*needles, secret()["noise"][:32]) if text in stored] == []


def files_below(folder):
    return {str(file): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
