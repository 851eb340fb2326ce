"""Read safetensors: the size of a JSON header, that header, then each tensor's bytes.

Such a file holds no pickle. It is presented as one that holds a dict of tensors, so that outlines,
selections and the commands work on it. The safetensors package is not used, because it reads only
local files, and needs torch for bfloat16.
"""

from __future__ import annotations

import importlib.util
import io
import json
import math
import os
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import IO, Any, NamedTuple

from archiver.checks import reading, require
from archiver.codecs.core import table
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule
from archiver.container.files.opening import OtherFile
from archiver.container.files.source_file import SourceFile, Window
from archiver.errors import (
    ArchiveNotFoundError,
    UnsupportedVersionError,
    UsageError,
    printable,
    shown,
    storage_errors,
)
from archiver.pickling.formats.filling import Filler
from archiver.pickling.formats.pickle_files import PickleFile
from archiver.pickling.formats.raw_data import RawData
from archiver.pickling.parse.graph import Call, Supplied, SuppliedView
from archiver.pickling.parse.parser import Parser
from archiver.runtime.threads import run_all
from archiver.storage import locate
from archiver.storage.base import Location, split
from archiver.storage.system import memory_at, prefer_huge_pages

SIZE_BYTES = 8
METADATA = "__metadata__"
DTYPES = {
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
    "F4": "float4_e2m1fn_x2",
}
PAIRED = "F4"
"""A header counts its 4-bit numbers. torch counts pairs of them, along the last axis."""
_MAX_HEADER_BYTES = 100_000_000
_MAX_AXES = 64


class Entry(NamedTuple):
    dtype: str
    """As torch names it."""
    shape: list[int]
    data: RawData


def read_header(file: SourceFile, url: str) -> tuple[dict[str, Entry], dict[str, str]]:
    """Return the tensors and the metadata."""
    with reading(url, "safetensors"):
        size = int.from_bytes(file.source.read(0, SIZE_BYTES), "little")
        start = SIZE_BYTES + size
        require(size <= _MAX_HEADER_BYTES and start <= file.size, "its header is cut short")
        header = json.loads(file.source.read(SIZE_BYTES, size), object_pairs_hook=_unique)
        metadata = header.pop(METADATA, None) or {}
        require(all(type(text) is str for text in metadata.values()), "its metadata is not text")
        end = 0
        for low, high in sorted(entry["data_offsets"] for entry in header.values()):
            require(type(low) is type(high) is int and end == low <= high, "its tensors overlap")
            end = high
        found = file.size - start
        require(end == found, f"its tensors take {end:,} bytes, and it has {found:,}")
        return {name: _entry(file, url, start, name, e) for name, e in header.items()}, metadata


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    require(len(found := dict(pairs)) == len(pairs), "its header has a name twice")
    return found


def _entry(file: SourceFile, url: str, start: int, name: str, entry: Any) -> Entry:
    if (dtype := DTYPES.get(entry["dtype"])) is None:
        raise UnsupportedVersionError(
            f"{url}: {shown(name)} has the dtype {printable(entry['dtype'], 20)}, which "
            "archiver does not read. Load the file with the safetensors package, and dump that."
        )
    (low, high), shape = entry["data_offsets"], entry["shape"]
    is_shape = type(shape) is list and len(shape) <= _MAX_AXES
    is_shape = is_shape and all(type(count) is int and 0 <= count < 2**63 for count in shape)
    require(is_shape, f"{name} has a bad shape")
    if entry["dtype"] == PAIRED:
        if not shape or shape[-1] % 2:
            raise UnsupportedVersionError(
                f"{url}: {shown(name)} has the dtype F4 and a last axis that is not even, so torch "
                "cannot hold it. Read the file with the library that wrote it."
            )
        shape = [*shape[:-1], shape[-1] // 2]
    size = math.prod(shape) * (width := table.torch_itemsize(dtype))
    require(size == high - low, f"{name} takes {size:,} bytes, and has {high - low:,}")
    return Entry(
        dtype, shape, RawData(url, name, size, partial(Window, file, start + low, size, width))
    )


def read_index(file: SourceFile, url: str) -> dict[str, str]:
    """Return the name of each tensor's shard, which is a file beside the index."""
    with reading(url, "safetensors index"):
        require(file.size <= _MAX_HEADER_BYTES, "it is too long")
        places = json.loads(file.reopened().read())["weight_map"]
        for name in set(places.values()):
            is_inside = re.fullmatch(r"[^/\\\0]+\.safetensors", name)
            require(is_inside, f"{name!r} is not a shard beside it")
    return places


def merged(shards: Iterable[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    """Join the tensors of several files, each given with its URL."""
    tensors: dict[str, Any] = {}
    for url, found in shards:
        for name in found.keys() & tensors.keys():
            raise UsageError(
                f"{url}: {shown(name)} is in another shard too. Check that the shards are of one "
                "model."
            )
        tensors |= found
    return tensors


def in_order_of(places: dict[str, str], tensors: dict[str, Any], url: str) -> dict[str, Any]:
    """Order the shards' tensors as their index does, which must list none that they lack."""
    with reading(url, "safetensors index"):
        for name in places.keys() - tensors.keys():
            raise ValueError(f"{name!r} is in none of its shards")
    return {name: tensors[name] for name in places} | tensors


def recognise(opened: OtherFile, path: Any, location: Location | None) -> SafetensorsFile | None:
    """Open a safetensors file or an index, or return None. After an error the file is closed."""
    found = SafetensorsFile(opened)
    try:
        with storage_errors(opened.url, "read the file"):
            head = b"" if opened.zip else opened.file.reopened().read(64)
        size = int.from_bytes(head[:SIZE_BYTES], "little")
        if size <= _MAX_HEADER_BYTES and re.match(rb"\s*\{\s*[\"}]", head[SIZE_BYTES:]):
            found.tensors, found.metadata = read_header(opened.file, opened.url)
        elif location and re.match(rb"\s*\{", head) and _is_index(path, location):
            found.open_shards(_folder(path, location))
        else:
            return None
    except BaseException:
        found.close()
        raise
    return found


def _is_index(path: Any, location: Location) -> bool:
    name = location.path if location.storage.remote else os.fsdecode(path)
    return re.search(r"\.index(\.\w+)?\.json(\?.*)?$", name) is not None


def _folder(path: Any, location: Location) -> Location:
    """In Hugging Face's cache each file is a link, and the shards are beside the index's link."""
    if "://" in location.url:
        return location._replace(path=split(location.path)[0])
    return locate(os.path.dirname(os.fsdecode(path)) or ".")


class SafetensorsFile(PickleFile):
    format = "safetensors file"

    def __init__(self, opened: OtherFile) -> None:
        super().__init__(opened)
        self.tensors: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        self.shards: dict[SourceFile, Location] = {}
        self._filler = Filler(opened.location.storage if opened.location else None)

    def open_shards(self, folder: Location) -> None:
        places, headers = read_index(self.file, self.url), {}

        def read(name: str) -> None:
            shard = folder._replace(path=folder.child(name))
            with storage_errors(shard.url, "read the file"):
                try:
                    file = SourceFile(shard.storage.open(shard.path))
                except FileNotFoundError:
                    raise ArchiveNotFoundError(
                        f"{self.url}: its shard {shown(name)} is missing. Copy or download the "
                        "model again."
                    ) from None
            self.shards[file] = shard
            headers[name] = shard.url, *read_header(file, shard.url)

        names = sorted(set(places.values()))
        run_all((partial(read, name) for name in names), folder.storage.threads)
        for name in names:
            self.metadata |= headers[name][2]
        self.tensors = in_order_of(places, merged(headers[name][:2] for name in names), self.url)

    def size(self) -> int:
        return sum(file.size for file in (self.file, *self.shards))

    def stream(self) -> IO[bytes]:
        return io.BytesIO()

    def parser(self, stream: IO[bytes]) -> Parser:
        return _Parser(stream, self.tensors, self._filler)

    def building(self) -> AbstractContextManager[None]:
        return self._filler.batch()

    def has_more(self, stream: IO[bytes], dumps_read: int) -> bool:
        return not dumps_read

    def is_ordinary(self) -> bool:
        return False

    def close(self) -> None:
        for file in (self.file, *self.shards):
            file.close()


class _Parser(Parser):
    def __init__(self, stream: IO[bytes], tensors: dict[str, Entry], filler: Filler) -> None:
        super().__init__(stream)
        self._tensors, self._filler, self.has_symbols = tensors, filler, True

    def parse(self) -> Any:
        has_torch = importlib.util.find_spec("torch") is not None
        return {
            name: _node(entry, self._filler, has_torch) for name, entry in self._tensors.items()
        }


def _node(entry: Entry, filler: Filler, has_torch: bool) -> Call:
    """Where torch is not installed, a tensor is a NumPy array if NumPy has its dtype."""
    dtype, shape, data = entry
    width = table.torch_itemsize(dtype)
    view: SuppliedView = {"type": "torch.Tensor", "dtype": dtype, "shape": shape}
    view |= {"itemsize": width, "source": data}
    if has_torch or dtype.startswith(("bfloat", "float8", "float4")):
        return Call(Supplied(Rule(partial(_build_tensor, entry, filler)), view.copy), ())
    view["type"] = "numpy.ndarray"
    view["dtype"] = f"{'<' if width > 1 else '|'}{dtype[0]}{width}"
    return Call(Supplied(Rule(partial(_build_array, entry, filler, view["dtype"])), view.copy), ())


def _build_tensor(entry: Entry, filler: Filler, loader: Loader) -> Any:
    import torch

    dtype = getattr(torch, entry.dtype)
    if (mapped := entry.data.mapped(loader)) is not None:
        tensor = torch.frombuffer(mapped, dtype=dtype).view(entry.shape)
    else:
        tensor = torch.empty(entry.shape, dtype=dtype, device="cpu")
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        memory = memory_at(tensor.data_ptr(), tensor.nbytes, tensor)
        filler.fill(entry.data, memory, now=loader.device is not None)
    if loader.device is not None:
        from archiver.codecs.torch.values import target_device

        return tensor.to(target_device("cpu", loader))
    return tensor


def _build_array(entry: Entry, filler: Filler, dtype: str, loader: Loader) -> Any:
    import numpy as np

    if (mapped := entry.data.mapped(loader)) is not None:
        return np.frombuffer(mapped, dtype).reshape(entry.shape)
    array = np.empty(entry.shape, dtype)
    filler.fill(entry.data, array.reshape(-1).view(np.uint8).data)
    return array
