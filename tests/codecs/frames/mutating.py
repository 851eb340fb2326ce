"""`FOLDER SEED COUNT`: forge frame stores at random, and use whatever is not refused."""

import base64
import faulthandler
import json
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

import archiver
from archiver.codecs.frames import reading
from fuzz.mutations import slots_of
from tests.codecs.frames import arrow_data, pandas_data
from tests.helpers import digest, forged_manifest

ODD = [0, 1, 2, 7, 64, -1, 2**31, 2**62, 2**70, 1.0, None, "a", [], {}, "numpy:|O", "text:nan"]
POOL = [values.take([0, -1, 0] * 3) for values in pandas_data.samples().values()]
POLARS = [
    pl.Series(["a", None, "a long value, which is not inside its view"]),
    pl.Series([["a"], None, []], dtype=pl.List(pl.Enum(["a", "b"]))),
    pl.Series(["a", None, "b"], dtype=pl.Categorical),
    pl.Series([{"a": 1, "b": [1.5]}, None]),
    pl.Series([1, None], dtype=pl.Int128),
]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def original(rng):
    values = pick(rng, POOL)
    column = pd.Series(values, dtype=values.dtype)
    array = arrow_data.random_array(rng, 9)
    return pick(rng, [array, array, column.to_frame(), pick(rng, POLARS)])


def mutate_json(rng, root):
    node, key = pick(rng, slots_of(root))
    is_near = type(node[key]) is int and rng.integers(2)
    node[key] = node[key] + int(pick(rng, [-8, -1, 1, 4])) if is_near else pick(rng, ODD)


def mutate_bytes(rng, data, start, size):
    data[start + rng.integers(size)] = pick(rng, [0, 1, 2, 9, 127, 128, 255])


def forge(rng, folder):
    with forged_manifest(folder) as manifest:
        store, places = manifest["content"]["stores"][0], manifest["layout"]["stores"][0]
        how = rng.integers(5)
        if how < 2 and places:
            chunk, (part, offset) = pick(rng, list(zip(store["chunks"], places)))
            file = folder / manifest["layout"]["parts"][part][0]
            data = bytearray(file.read_bytes())
            mutate_bytes(rng, data, offset, chunk[0])
            chunk[1] = digest(data[offset : offset + chunk[0]])
            file.write_bytes(data)
        elif how == 2:
            data = bytearray(base64.b64decode(store["meta"]["schema"]))
            mutate_bytes(rng, data, 0, len(data))
            store["meta"]["schema"] = base64.b64encode(data).decode()
        else:
            mutate_json(rng, pick(rng, [store["meta"]] * 3 + [manifest["content"]["views"][0]]))


def use(value):
    if isinstance(value, pd.DataFrame):
        value.take(np.arange(min(len(value), 9))).isna()
    elif isinstance(value, pl.Series):
        value.reverse().rechunk()
    else:
        value.validate(full=True)


def main(folder, seed, count):
    rng, counts = np.random.default_rng(seed), Counter()
    whole = reading.SMALL_FRAME_BYTES
    for number in range(count):
        archiver.dump(original(rng), folder, durable=False)
        forge(rng, folder)
        reading.SMALL_FRAME_BYTES = whole if number % 2 else -1  # Or read it as a large frame.
        for read in (archiver.Archive.load, lambda archive: archive.scan().read_all()):
            try:
                with archiver.open(folder) as archive:
                    value = read(archive)
            except archiver.ArchiveError:
                counts["refused"] += 1
            else:
                use(value)
                counts["sound"] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    faulthandler.enable()
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
