"""Read and write npy and npz files in blocks.

`numpy.load` is not used, because it would unpickle an object array without checking `trusted`.
"""

from __future__ import annotations

import ast
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from archiver.checks import reading, require
from archiver.codecs.numpy.unloaded import Unloaded
from archiver.container.files.zip_reader import ZipFiles
from archiver.errors import UsageError, printable, shown
from archiver.foreign.notes import note
from archiver.inspection import numbers
from archiver.pickling.formats.raw_data import RawData
from archiver.runtime.progress import Meter
from archiver.storage.base import Source

_MAX_HEADER_BYTES = 1 << 20

Unpickle = Callable[[Source], Any]


class _OffsetSource(Source):
    def __init__(self, source: Source, start: int) -> None:
        self._source, self._start = source, start

    def size(self) -> int:
        return self._source.size() - self._start

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        self._source.read_into(self._start + offset, buffers)


def read_npy(data: RawData, url: str, unpickle: Unpickle) -> Any:
    with reading(url, "npy"):
        opening = data.read(0, 8)
        require(opening[:6] == npy.MAGIC_PREFIX and opening[6] in (1, 2, 3), "unknown version")
        width = 2 if opening[6] == 1 else 4
        size = int.from_bytes(data.read(8, width), "little")
        require(size <= _MAX_HEADER_BYTES, "its header is too long")
        text = data.read(8 + width, size).decode("utf-8" if opening[6] == 3 else "latin-1")
        header = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text))  # Python 2 wrote 3L.
        dtype, rest = npy.descr_to_dtype(header["descr"]), _OffsetSource(data, 8 + width + size)
        if not dtype.hasobject:
            require(dtype.subdtype is None, "not a dtype of arrays")
            order = "F" if header["fortran_order"] else "C"
            array = Unloaded.packed(rest, dtype, header["shape"], order)
            found = rest.size()
            require(array.nbytes <= found, f"the array takes {array.nbytes:,} bytes of {found:,}")
            array.check()
            if found > array.nbytes:
                note(url, f"{found - array.nbytes:,} bytes follow the array, and were left out.")
            return array
    return unpickle(rest)


def is_npz(files: ZipFiles) -> bool:
    return all(name.endswith(".npy") for name in files.infos)


def read_npz(files: ZipFiles, unpickle: Unpickle) -> dict[str, Any]:
    arrays = {}
    for name, info in files.infos.items():
        data = RawData(files.url, name, info.file_size, partial(files.open, name), info.CRC)
        arrays[name.removesuffix(".npy")] = read_npy(data, files.url, unpickle)
    return arrays


def write_npy(array: Unloaded, file: IO[bytes], url: str, name: str, meter: Meter) -> None:
    if (sample := numbers.decoded(array, np.empty(0, array.item_dtype))) is None:
        raise UsageError(
            f"{url}: NumPy has no {printable(array.dtype_name)}, the dtype of {name}. Use "
            ".safetensors."
        )
    descr = npy.dtype_to_descr(sample.dtype)
    header = repr({"descr": descr, "fortran_order": False, "shape": tuple(array.shape)}).encode()
    version, width = (1, 2) if header.isascii() and len(header) < 60_000 else (3, 4)
    header += b" " * (-(len(header) + 9 + width) % npy.ARRAY_ALIGN) + b"\n"
    file.write(npy.magic(version, 0) + len(header).to_bytes(width, "little") + header)
    for block in array.blocks():
        file.write(numbers.decoded(array, block).tobytes())
        meter.advance(block.nbytes)


def write_npz(arrays: Mapping[str, Unloaded], file: IO[bytes], meter: Meter) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if re.search(r"^[/\\]|(^|[/\\])\.\.[/\\]|\0|^\w:", name):
                raise UsageError(
                    f"{file.name}: the name {shown(name)} would lead outside the folder when the "
                    "file is unzipped. Use .safetensors, or leave that array out."
                )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(array, member, file.name, shown(name), meter)
