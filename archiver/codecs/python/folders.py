"""Objects that save themselves to a folder. The folder's files become one store."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
import time
import warnings
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Incoming, Loader
from archiver.codecs.core.registered import REGISTERED
from archiver.codecs.core.rules import expect, kind_rules
from archiver.codecs.core.saver import Saver
from archiver.codecs.folders.disk import DiskFiles
from archiver.codecs.folders.extracting import TreeWriter
from archiver.codecs.folders.index import FILE, FOLDER, Entry, Index, check_name, is_rising, page_of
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
    files = DiskFiles(root, follow="all")
    entries: _Entries = {}
    for entry in files.below():
        if "\\" in entry.name:
            raise ValueError(f"its folder holds {entry.name!r}, which is not a portable name")
        entries[entry.name.rstrip("/")] = entry.size if entry.is_file else None
    if not entries:
        raise ValueError(f"the save function that is registered for {cls.__name__} wrote nothing")
    size = files.totals().nbytes
    plan = StorePlan("folder", {"entries": entries}, size, _pieces(files))
    view: View = {"store": saver.add_store(plan), "type": _type_name(obj), "nbytes": size}
    return kinds.folder, (saver.add_view(view), cls)


def _type_name(obj: object) -> str:
    return f"{type(obj).__module__}.{type(obj).__qualname__}"


def _pieces(files: DiskFiles) -> Iterator[Piece]:
    """In this kind of store, a chunk holds the bytes of only one file."""
    for entry in files.below():
        end = entry.offset + entry.size
        for start, stop in pairwise([*range(entry.offset, end, CHUNK_BYTES), end]):
            yield Piece(stop - start, partial(files.read, start, stop))


class _Unpacked:
    """A temporary folder that is deleted when nothing refers to it."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="archiver-")
        weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


def _entry(name: str, size: int | None, now: int) -> Entry:
    name, kind = (f"{name}/", FOLDER) if size is None else (name, FILE)
    check_name(name, kind)
    require("\\" not in name, f"the name {name!r} leaves its folder")
    require(size is None or expect(size, int) >= 0, f"{name!r} has a negative size")
    return Entry(name, kind, 0, size or 0, now, "")


def _open(store: Store, views: list[View], loader: Loader) -> Incoming:
    now = time.time_ns()
    page = page_of(_entry(name, size, now) for name, size in store.meta["entries"].items())
    cuts = [0, *accumulate(chunk.size for chunk in store.chunks)]
    require(cuts[-1] == page.offsets[-1] and is_rising(cuts), "its chunks do not add up")
    with storage_errors(tempfile.gettempdir(), "unpack a folder"):
        folder = _Unpacked()
    writer = TreeWriter(Index(loader.url, page), folder.path, cuts, folder.path)
    writer.begin()
    reads = [Read(c, then=partial(writer.write, start)) for c, start in zip(store.chunks, cuts)]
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
