"""Objects that save themselves to a folder. The folder's files become one store."""

from __future__ import annotations

import atexit
import ntpath
import os
import shutil
import stat
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Incoming, Loader
from archiver.codecs.core.registered import REGISTERED
from archiver.codecs.core.rules import expect, kind_rules
from archiver.codecs.core.saver import Saver
from archiver.container.format.records import CHUNK_BYTES, Store, View
from archiver.container.read.reader import Read
from archiver.container.write.plans import Piece, StorePlan
from archiver.errors import RebuildError, printable, storage_errors
from archiver.runtime.gc_pause import gc_resumed

_Entries = dict[str, int | None]
"""The size of each file, or None for a folder, by its relative name."""


def reduce_folder(obj: Any, saver: Saver) -> Any:
    cls = next(base for base in type(obj).__mro__ if base in REGISTERED)
    root = tempfile.mkdtemp(prefix="archiver-")
    saver.cleanup.callback(_remove, root, os.getpid())
    with gc_resumed():
        REGISTERED[cls].save(obj, root)
    entries = dict(_walk(root, ""))
    size = sum(size for size in entries.values() if size)
    if not entries:
        raise ValueError(f"the save function that is registered for {cls.__name__} wrote nothing")
    plan = StorePlan("folder", {"entries": entries}, size, _pieces(root, entries))
    view: View = {"store": saver.add_store(plan), "type": _type_name(obj), "nbytes": size}
    return kinds.folder, (saver.add_view(view), cls)


def _type_name(obj: object) -> str:
    return f"{type(obj).__module__}.{type(obj).__qualname__}"


def _walk(root: str, prefix: str) -> Iterator[tuple[str, int | None]]:
    """Yield each file with its size, and each folder with None. Links are followed."""
    for name in sorted(os.listdir(os.path.join(root, prefix))):
        status = os.stat(os.path.join(root, prefix, name))
        if "\\" in name or not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
            raise ValueError(f"its folder holds {name!r}, which is not a portable file")
        is_folder = stat.S_ISDIR(status.st_mode)
        yield prefix + name, None if is_folder else status.st_size
        if is_folder:
            yield from _walk(root, f"{prefix}{name}/")


def _pieces(root: str, entries: _Entries) -> Iterator[Piece]:
    for name, size in entries.items():
        for start in range(0, size or 0, CHUNK_BYTES):
            length = min(CHUNK_BYTES, (size or 0) - start)
            yield Piece(length, partial(_read, os.path.join(root, name), start, length))


def _read(path: str, start: int, size: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(start)
        data = file.read(size)
    if len(data) != size:
        raise OSError(f"{path} shrank after the save function had returned")
    return data


class _Unpacked:
    """A temporary folder that is deleted when nothing refers to it."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="archiver-")
        weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


def _open(store: Store, views: list[View], loader: Loader) -> Incoming:
    def write(path: str, start: int, data: memoryview) -> None:
        with storage_errors(path, "unpack a folder"), open(path, "r+b") as file:
            file.seek(start)
            file.write(data)

    entries: _Entries = store.meta["entries"]
    reads, chunks = [], iter(store.chunks)
    with storage_errors(tempfile.gettempdir(), "unpack a folder"):
        folder = _Unpacked()
        for name, size in entries.items():
            steps = name.split("/")
            inside = not {"", ".", ".."} & {*steps} and "\\" not in name
            on_drive = os.name == "nt" and any(ntpath.splitdrive(step)[0] for step in steps)
            require(inside and not on_drive, f"the name {name!r} leaves its folder")
            path = os.path.join(folder.path, *steps)
            if size is None:
                os.mkdir(path)
                continue
            open(path, "xb").close()
            start = 0
            while start < expect(size, int):
                chunk = next(chunks, None)
                if chunk is None or not 0 < chunk.size <= size - start:
                    raise ValueError(f"the chunks of {name!r} do not add up")
                reads.append(Read(chunk, then=partial(write, path, start)))
                start += chunk.size
    return Incoming(folder, reads)


def _build(loader: Loader, number: Any, cls: Any) -> Any:
    view = loader.view(number)
    require(isinstance(cls, type), "not a class")
    if cls not in REGISTERED:
        raise RebuildError(
            f"{loader.url}: a {cls.__name__} in this archive saved itself to a folder. Call "
            f"archiver.register({cls.__name__}, save=..., load=...) before loading."
        )
    folder = loader.fetched(view, "folder")
    try:
        with gc_resumed():
            obj = REGISTERED[cls].load(folder.path)
    except Exception as error:
        raise RebuildError(
            f"{loader.url}: the load function that is registered for {cls.__name__} failed: "
            f"{printable(repr(error), 400)}.{loader.version_note()}"
        ) from error
    if type(obj).__qualname__.rpartition(".")[2] != view["type"].rpartition(".")[2]:
        warnings.warn(
            f"{loader.url}: a {printable(view['type'])} was saved, but the load function that is "
            f"registered for {cls.__name__} returned a {_type_name(obj)}.",
            stacklevel=2,
        )
    # The object may open its files later, so keep the folder while the object is alive. If the
    # object takes no weak reference, keep the folder until the process ends.
    with suppress(TypeError):
        weakref.finalize(obj, id, folder)
        return obj
    atexit.register(id, folder)
    return obj


STORES = {"folder": _open}
RULES = kind_rules(folder=_build)
