"""Read and write safetensors: the size of a JSON header, that header, then each tensor's bytes.

The safetensors package is not used, because it reads only local files and whole tensors, and needs
torch for bfloat16.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from functools import partial
from typing import IO, Any

from archiver.checks import reading, require
from archiver.codecs.core import table
from archiver.codecs.numpy.unloaded import Unloaded
from archiver.container.files.source_file import SourceFile, Window
from archiver.errors import UnsupportedVersionError, UsageError, printable, shown
from archiver.pickling.formats.raw_data import RawData
from archiver.runtime.progress import Meter

_SIZE_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000
_METADATA = "__metadata__"
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _DTYPES.items()}


def read(file: SourceFile, url: str) -> tuple[dict[str, Unloaded], dict[str, str]]:
    """Return the tensors and the metadata."""
    with reading(url, "safetensors"):
        size = int.from_bytes(file.source.read(0, _SIZE_BYTES), "little")
        start = _SIZE_BYTES + size
        require(size <= _MAX_HEADER_BYTES and start <= file.size, "its header is cut short")
        header = json.loads(file.source.read(_SIZE_BYTES, size), object_pairs_hook=_unique)
        metadata = header.pop(_METADATA, None) or {}
        require(all(type(text) is str for text in metadata.values()), "its metadata is not text")
        end = 0
        for low, high in sorted(entry["data_offsets"] for entry in header.values()):
            require(type(low) is type(high) is int and end == low <= high, "its tensors overlap")
            end = high
        found = file.size - start
        require(end == found, f"its tensors take {end:,} bytes, and it has {found:,}")
        return {name: _tensor(file, url, start, name, e) for name, e in header.items()}, metadata


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    require(len(found := dict(pairs)) == len(pairs), "its header has a name twice")
    return found


def _tensor(file: SourceFile, url: str, start: int, name: str, entry: Any) -> Unloaded:
    if (dtype := _DTYPES.get(entry["dtype"])) is None:
        raise UnsupportedVersionError(
            f"{url}: {shown(name)} has the dtype {printable(entry['dtype'], 20)}, which "
            "archiver does not read. Load the file with the safetensors package, and dump that."
        )
    (low, high), shape = entry["data_offsets"], entry["shape"]
    require(all(type(count) is int and count >= 0 for count in shape), f"{name} has a bad shape")
    size = math.prod(shape) * table.torch_itemsize(dtype)
    require(size == high - low, f"{name} takes {size:,} bytes, and has {high - low:,}")
    data = RawData(url, name, size, partial(Window, file, start + low, size))
    return Unloaded.packed(data, dtype, shape)


def write(
    arrays: Mapping[str, Unloaded], metadata: Mapping[str, Any], file: IO[bytes], meter: Meter
) -> None:
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in metadata.items()}
    if any(array.is_tensor for array in arrays.values()):
        texts["format"] = "pt"  # transformers refuses a file whose metadata has no such format.
    # With the widest items first, every tensor is aligned and the file has no gaps.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    entries, end = {}, 0
    for name, array in ordered:
        if array.dtype_name not in _CODES or name == _METADATA:
            raise UsageError(
                f"{file.name}: safetensors cannot hold {shown(name)}, of dtype "
                f"{printable(array.dtype_name)}. Use .npz, or leave that array out."
            )
        offsets = end, (end := end + array.nbytes)
        code = _CODES[array.dtype_name]
        entries[name] = {"dtype": code, "shape": list(array.shape), "data_offsets": offsets}
    header = {**({_METADATA: texts} if texts else {}), **{name: entries[name] for name in arrays}}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(len(encoded).to_bytes(_SIZE_BYTES, "little") + encoded)
    for _, array in ordered:
        for block in array.blocks():
            file.write(block.astype(block.dtype.newbyteorder("<"), copy=False).tobytes())
            meter.advance(block.nbytes)
