"""The files of `torch.save`, in its zip format and in the one before. torch is not imported.

Their pickle refers to each storage by a persistent id. That becomes a node which knows where the
bytes lie, so listing reads none of them, and `select` only those that it needs.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from archiver.checks import require
from archiver.codecs.core import table
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule, expect
from archiver.container.files.opening import OtherFile
from archiver.container.files.source_file import SourceFile, Window
from archiver.container.files.zip_reader import ZipFiles
from archiver.errors import UnsupportedVersionError, printable
from archiver.pickling.formats.pickle_files import PickleFile
from archiver.pickling.formats.raw_data import RawData
from archiver.pickling.parse.graph import Call, Supplied, SuppliedView, Symbol
from archiver.pickling.parse.parser import Parser, is_old_protocol
from archiver.storage.base import Source

_PICKLE_NAME = "data.pkl"
_STORAGE_MODULES = ("torch", "torch.cuda", "torch.storage")
_COUNT_BYTES = 8


def open_zip(opened: OtherFile, files: ZipFiles) -> PickleFile | None:
    """Return None for a zip of another format."""
    tops = files.folders_with(_PICKLE_NAME)
    return _ZipFile(opened, files, tops[0]) if len(tops) == 1 and tops[0] else None


class _TorchFile(PickleFile):
    format = "torch.save file"

    def has_more(self, stream: IO[bytes], dumps_read: int) -> bool:
        return not dumps_read

    def is_ordinary(self) -> bool:
        return False


def _refuse(url: str, what: str, remedy: str) -> UnsupportedVersionError:
    return UnsupportedVersionError(f"{url}: archiver does not read {what}. {remedy}.")


def _big_endian(url: str) -> UnsupportedVersionError:
    return _refuse(url, "big-endian tensors", "Load the file with torch, and save it again")


class _ZipFile(_TorchFile):
    def __init__(self, opened: OtherFile, files: ZipFiles, top: str) -> None:
        super().__init__(opened)
        self._files, self._top = files, top
        if f"{top}constants.pkl" in files.infos:
            raise _refuse(self.url, "TorchScript programs", "Use torch.jit.load")
        if f"{top}byteorder" in files.infos and files.read(f"{top}byteorder", 8) != b"little":
            raise _big_endian(self.url)
        data = self._member(_PICKLE_NAME)
        self._pickle = bytearray(data.size())
        data.fill(memoryview(self._pickle))

    def _member(self, name: str, size: int | None = None) -> RawData:
        info = self._files.infos.get(self._top + name)
        if info is None or size not in (None, info.file_size):
            raise ValueError(f"the zip lacks {name}, or has it at another size")
        source = partial(self._files.open, info.filename)
        # torch can be told to leave the checksums at zero.
        return RawData(self.url, name, info.file_size, source, info.CRC or None)

    def stream(self) -> IO[bytes]:
        return io.BytesIO(self._pickle)

    def parser(self, stream: IO[bytes]) -> Parser:
        return _TorchParser(stream, lambda key, size: self._member(f"data/{key}", size))


class LegacyFile(_TorchFile):
    has_only_pickles = False

    def parser(self, stream: IO[bytes]) -> Parser:
        return _LegacyParser(stream, self.url, self.file)


class _TorchParser(Parser):
    def __init__(self, stream: IO[bytes], locate: Callable[[str, int], RawData]) -> None:
        super().__init__(stream, python2_names=is_old_protocol(stream))
        self._locate = locate
        self.storages: dict[str, Call] = {}

    def persistent_load(self, reference: Any) -> Any:
        if expect(reference, tuple)[0] == "module":  # A class, with its source for comparison.
            return reference[1]
        kind, cls, key, device, count, *part = reference
        require(kind == "storage" and not any(part), "a storage's record is of an unknown kind")
        module, _, name = (expect(cls, Symbol).name or "").rpartition(".")
        known = module in _STORAGE_MODULES and name in table.TORCH_STORAGES
        require(known, f"{printable(cls.name)} is not a class of storages that archiver reads")
        self.names.discard(cls.name)  # It is only a label here.
        if expect(key, str) not in self.storages:
            dtype = table.TORCH_STORAGES[name]
            require(expect(count, int) >= 0, "a storage has a negative size")
            data = self._locate(key, count * table.torch_itemsize(dtype))
            view: SuppliedView = {
                "type": "torch.Storage",
                "dtype": dtype,
                "shape": [count],
                "source": data,
            }
            rule = Rule(partial(_build_storage, data, dtype, expect(device, str)))
            self.storages[key] = Call(Supplied(rule, view.copy), ())
        return self.storages[key]


class _LegacyParser(_TorchParser):
    """Three small pickles, the object, a list of keys, then each storage's count and bytes."""

    def __init__(self, stream: IO[bytes], url: str, file: SourceFile) -> None:
        super().__init__(stream, self._find_later)
        self._url, self._whole = url, file
        self._windows: dict[str, Source] = {}

    def _find_later(self, key: str, size: int) -> RawData:
        return RawData(self._url, f"storage {key}", size, lambda: self._windows[key])

    def parse(self) -> Any:
        *_, system = (self.parse_nested() for _ in range(3))
        if not expect(system, dict)["little_endian"]:
            raise _big_endian(self._url)
        root = super().parse()
        keys = expect(self.parse_nested(), list)
        require(sorted(keys) == sorted(self.storages), "its list of storages is wrong")
        start = self.file.tell()
        for key in keys:
            size = self.storages[key].callee.view["source"].size()
            self._windows[key] = Window(self._whole, start + _COUNT_BYTES, size)
            start += _COUNT_BYTES + size
        require(start <= self._whole.size, "it is cut short")
        return root


def _build_storage(data: RawData, dtype: str, device: str, loader: Loader) -> Any:
    from archiver.codecs.torch import plain_pickles

    if (mapped := data.mapped(loader)) is not None:
        return plain_pickles.mapped_storage(loader, dtype, device, mapped)
    fill = partial(data.fill, verify=loader.verify)
    return plain_pickles.read_storage(loader, dtype, device, data.size(), fill)
