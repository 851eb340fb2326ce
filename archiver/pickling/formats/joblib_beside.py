"""The arrays of joblib 0.9 and older, which are in files beside the pickle.

Invariant: a pickle can name only ordinary files of its own folder, and each of them only once.
"""

from __future__ import annotations

import ast
import io
import math
import os
import re
from collections.abc import Sequence
from functools import partial
from typing import IO, Any

from archiver.checks import reading, require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule, expect
from archiver.errors import CorruptArchiveError, RefusedError, UsageError, printable
from archiver.pickling.formats import compressed
from archiver.pickling.formats.joblib_files import checked_shape, raw_array
from archiver.pickling.formats.raw_data import RawData
from archiver.pickling.parse import python2
from archiver.pickling.parse.graph import Call, Supplied
from archiver.pickling.parse.parser import Parser
from archiver.pickling.parse.plain_views import PickledDtype, dtype_of
from archiver.storage.base import Source
from archiver.storage.fileobj import MemorySource
from archiver.storage.system import map_private

_NPY_MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = 10_000  # As in `numpy.load`.
_MOST_DEFLATED = 1032
"""The most bytes that zlib can make of one."""


class _Range(Source):
    """It keeps no file open, since a forest has thousands."""

    def __init__(self, path: str, start: int, size: int) -> None:
        self._path, self._start, self._size = path, start, size

    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with open(self._path, "rb") as file:
            file.seek(self._start + offset)
            if any(file.readinto(buffer) < len(buffer) for buffer in buffers):
                raise EOFError

    def map(self, offset: int, size: int) -> memoryview:
        with open(self._path, "rb") as file:
            if os.fstat(file.fileno()).st_size < self._start + offset + size:
                raise EOFError
            return map_private(file.fileno(), self._start + offset, size)


def _find(folder: str | None, parser: Parser, state: Any) -> str:
    name = expect(expect(state, dict)["filename"], str)
    start = f"{parser.url}: an old joblib wrote this, and kept an array in {printable(name, 120)}"
    if folder is None:
        raise UsageError(
            f"{start}, beside it. Put all its files in one local folder, and pass the path."
        )
    path = os.path.realpath(os.path.join(folder, name))
    if os.path.basename(name) != name or os.path.dirname(path) != folder:
        raise RefusedError(
            f"{start}, which is outside its folder or a link out of it. Only files in the folder "
            "are read. If you trust the writer, load it with joblib."
        )
    if not os.path.isfile(path):
        raise CorruptArchiveError(f"{start}, which is missing. Copy that file into the folder too.")
    require(path not in parser.files_beside, "two arrays name one file")
    parser.files_beside.add(path)
    return path


def _header(file: IO[bytes]) -> dict[str, Any]:
    start = file.read(len(_NPY_MAGIC) + 2)
    require(start[:-2] == _NPY_MAGIC, "it does not start like one")
    size = int.from_bytes(file.read(2 if start[-2] == 1 else 4), "little")
    require(size <= _MOST_HEADER_BYTES, "its header is too long")
    text = file.read(size).decode("latin-1")
    require(len(text) == size, "it ends in its header")
    # Python 2 wrote `3L` for some sizes.
    text = re.sub(r"\([\d, L]+\)", lambda sizes: sizes[0].replace("L", ""), text)
    return expect(ast.literal_eval(text), dict)


def read_npy(folder: str | None, parser: Parser, state: Any) -> Call:
    path = _find(folder, parser, state)
    with reading(path, "npy"), open(path, "rb") as file:
        header = _header(file)
        spec, shape = header["descr"], checked_shape(header["shape"])
        start, order = file.tell(), header["fortran_order"]
        size = os.fstat(file.fileno()).st_size - start
        pickled = file.read() if re.search(r"'\|O\d*'", repr(spec)) else None
    if pickled is not None:
        return expect(parser.parse_nested(io.BytesIO(pickled)), Call)
    itemsize = size // max(math.prod(shape), 1)
    dtype = PickledDtype(spec if type(spec) is str else f"|V{itemsize}", itemsize, False)
    data = RawData(parser.url, os.path.basename(path), size, partial(_Range, path, start, size))
    described = Call(Supplied(Rule(partial(_dtype, spec, data, shape))), ())
    return raw_array(data, state["subclass"], shape, order, dtype, described)


def _dtype(spec: Any, data: RawData, shape: list[int], loader: Loader) -> Any:
    from numpy.lib.format import descr_to_dtype

    dtype = descr_to_dtype(spec)
    if dtype.itemsize * math.prod(shape) != data.size():
        raise data.cut_short()
    return dtype


def read_compressed(folder: str | None, parser: Parser, state: Any) -> Call:
    path = _find(folder, parser, state)
    _, sizes, described, order = expect(state["state"], tuple)
    if expect(described, Call).states:  # The parser does this only when the stream has ended.
        raw = python2.with_raw_state("numpy.dtype", described.states[0][1])
        described.states = ((None, raw), *described.states[1:])
    shape, dtype = checked_shape(sizes), dtype_of(described)
    size = math.prod(shape) * dtype.itemsize
    with reading(path, "compressed"):
        require(size <= _MOST_DEFLATED * os.path.getsize(path), "it is too small for its array")
    data = RawData(parser.url, os.path.basename(path), size, partial(_inflated, path, size))
    return raw_array(data, state["init_args"][0], shape, order, dtype, described)


def _inflated(path: str, size: int) -> Source:
    data = bytearray()
    with reading(path, "compressed"), open(path, "rb") as file:
        for piece in compressed.old_joblib(file):
            data += piece
            require(len(data) <= size, "it is too large for its array")
        require(len(data) == size, "it is too small for its array")
    return MemorySource(data)
