"""Import and export safetensors. `pickling/formats/safetensors_files.py` describes the format."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import IO, Any

from archiver.codecs.numpy.unloaded import Unloaded
from archiver.container.files.source_file import SourceFile
from archiver.errors import UsageError, printable, shown
from archiver.pickling.formats.safetensors_files import (
    DTYPES,
    METADATA,
    PAIRED,
    SIZE_BYTES,
    read_header,
)
from archiver.runtime.progress import Meter

_CODES = {name: code for code, name in DTYPES.items()}


def read(file: SourceFile, url: str) -> tuple[dict[str, Unloaded], dict[str, str]]:
    """Return the tensors and the metadata."""
    entries, metadata = read_header(file, url)
    return {k: Unloaded.packed(e.data, e.dtype, e.shape) for k, e in entries.items()}, metadata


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
        lacks_axis = _CODES.get(array.dtype_name) == PAIRED and not array.shape
        if array.dtype_name not in _CODES or lacks_axis or name == METADATA:
            raise UsageError(
                f"{file.name}: safetensors cannot hold {shown(name)}, of dtype "
                f"{printable(array.dtype_name)}. Use .npz, or leave that array out."
            )
        offsets = end, (end := end + array.nbytes)
        code, shape = _CODES[array.dtype_name], list(array.shape)
        if code == PAIRED:
            shape = [*shape[:-1], 2 * shape[-1]]
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    header = {**({METADATA: texts} if texts else {}), **{name: entries[name] for name in arrays}}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(len(encoded).to_bytes(SIZE_BYTES, "little") + encoded)
    for _, array in ordered:
        write_items(array, file, meter)


def write_items(array: Unloaded, file: IO[bytes], meter: Meter) -> None:
    """Write the items in C order and little-endian, as safetensors and torch store them."""
    for block in array.blocks():
        file.write(block.astype(block.dtype.newbyteorder("<"), copy=False).tobytes())
        meter.advance(block.nbytes)
