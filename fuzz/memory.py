"""A folder in memory: as one fuzzer input, and as a back end that can be read."""

import io
import resource
import struct
import sys
import zipfile
from pathlib import Path

import pyarrow as pa

import archiver
from archiver.container.files.opening import open_location
from archiver.storage.base import Location, Storage, WholeFile
from archiver.storage.fileobj import MemorySource

_SIZES = struct.Struct("<HI")


class _WithoutJax:
    """JAX aborts if a cap keeps it from starting its threads, so the codec must do without it."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name == "archiver.codecs.jax.shardings":
            raise ModuleNotFoundError("No module named 'jax'", name="jax")


def cap(spare_bytes):
    """Let this process map only so much more, so that what asks for too much gets an error."""
    if _WithoutJax not in sys.meta_path:
        sys.meta_path.insert(0, _WithoutJax)
    pa.allocate_buffer(1)  # Arrow reserves 1 GiB of addresses on first use, which must not count.
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + spare_bytes, hard))


def pack(files):
    return b"".join(
        _SIZES.pack(len(name.encode()), len(data)) + name.encode() + data
        for name, data in files.items()
    )


def unpack(packed):
    files, at = {}, 0
    while at + _SIZES.size <= len(packed):
        name_size, size = _SIZES.unpack_from(packed, at)
        start = at + _SIZES.size + name_size
        files[packed[start - name_size : start].decode()] = packed[start : (at := start + size)]
    return files


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as file:
        return {name: file.read(name) for name in file.namelist() if not name.endswith("/")}


def zipped(files, method=zipfile.ZIP_STORED, top=""):
    with zipfile.ZipFile(data := io.BytesIO(), "w", method) as file:
        for name, content in files.items():
            file.writestr(zipfile.ZipInfo(top + name), content, method)
    return data.getvalue()


def opened(files, **options):
    """Do what `archiver.open` does with a directory of these files."""
    return archiver.open(open_location(Location(_Folder(files), "a")), **options)


class _Folder(Storage):
    threads, remote = 1, False

    def __init__(self, files):
        self._files = {f"a/{name}": data for name, data in files.items()}

    def url(self, path):
        return path

    def kind(self, path):
        return "file" if path in self._files else "folder" if self.entries(path) else None

    def entries(self, folder):
        start, found = f"{folder.rstrip('/')}/", {}
        for path, data in self._files.items():
            if path.startswith(start):
                name, slash, _ = path.removeprefix(start).partition("/")
                found[name] = None if slash else len(data)
        return found

    def _bytes(self, path):
        if path not in self._files:
            raise FileNotFoundError(path)
        return self._files[path]

    def read(self, path, limit):
        return WholeFile(self._bytes(path)[: limit + 1])

    def open(self, path):
        return MemorySource(self._bytes(path))

    def create(self, *args, **options):
        raise AssertionError("a reader wrote")

    replace = delete = create
