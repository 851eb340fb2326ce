"""Read the arrays of an archive by docs/format.md alone: python independent_reader.py IN OUT.npz"""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import xxhash
import zstandard

path = Path(sys.argv[1])
root = path if path.is_dir() else zipfile.Path(path)
text = (root / "manifest.json").read_bytes()
manifest = json.loads(text)
assert manifest["digest"] == "xxh3-128:" + xxhash.xxh3_128_hexdigest(text.partition(b",")[2])
content, layout = manifest["content"], manifest["layout"]
assert manifest["format"].startswith("2.") and not content["requires"]


def chunk(record, place):
    size, digest, width = (*record, 0)[:3]
    part, offset, stored_size, compression = place if len(place) == 4 else (*place, size, None)
    data = (root / layout["parts"][part][0]).read_bytes()[offset : offset + stored_size]
    if compression:
        data = zstandard.decompress(data)
    if compression == "zstd-planes":
        data = np.frombuffer(data, "u1").reshape(width, -1).T.tobytes()
    assert xxhash.xxh3_128_hexdigest(data) == digest
    return data


def buffer(number):
    store = content["stores"][number]
    data = b"".join(map(chunk, store["chunks"], layout["stores"][number]))
    whole = bytearray()
    for start, stop in store["meta"].get("extents", [[0, len(data)]]):
        whole += bytes(start - len(whole)) + data[: stop - start]
        data = data[stop - start :]
    return whole


def array(view):
    memory = buffer(view["store"])
    return np.ndarray(view["shape"], view["dtype"], memory, view["offset"], view["strides"])


np.savez(sys.argv[2], *(array(view) for view in content["views"] if "itemsize" in view))
