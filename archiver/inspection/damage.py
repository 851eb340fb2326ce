"""Check every digest, and say which values are lost and which can still be selected."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import closing
from typing import Any

from archiver.container.format.records import Chunk
from archiver.container.read.reader import ArchiveReader
from archiver.inspection.finding import folder_at
from archiver.pickling.load.contents import Contents
from archiver.pickling.parse.graph import ATOMS, reachable
from archiver.runtime.progress import Meter, Progress
from archiver.storage import PathOrFile, StorageOptions, is_file_object, locate
from archiver.storage.fileobj import describe
from archiver.tree.node import Node, dumps_of


def check(contents: Contents, progress: Progress = False) -> dict[str, Any]:
    reader = contents.require_stored("be verified")
    manifest = reader.manifest
    with closing(Meter(progress, "Verifying")) as meter:
        faults = reader.find_damage(meter)
    stores = [manifest.stream, *manifest.stores]
    hit = {n for n, store in enumerate(manifest.stores) if faults.keys() & store.chunks}
    survey = _Survey(hit, faults)
    if faults.keys() & manifest.stream.chunks or (faults and contents.is_locked):
        survey.damaged.append("")
    elif faults:
        for root in dumps_of(contents):
            survey.add(root)
    return {
        "path": contents.url,
        "ok": not faults,
        "chunks": sum(len(store.chunks) for store in stores),
        "nbytes": sum(store.nbytes for store in stores),
        **({} if faults else _check_folders(reader)),
        "faults": sorted(set(faults.values())),
        "damaged": survey.damaged,
        "intact": survey.intact,
        **({"locked": True} if contents.is_locked else {}),
        **({"signer": reader.signer.fingerprint} if reader.signer else {}),
    }


def _check_folders(reader: ArchiveReader) -> dict[str, int]:
    """An index can pass its digests and still be one that `extract` would refuse."""
    counts = []
    for store in reader.manifest.stores:
        if store.kind == "files":
            from archiver.codecs.folders.stored import StoredFiles

            (files := StoredFiles(store, reader, 1)).check()
            counts.append(files.totals().files)
    return {"files": sum(counts)} if counts else {}


def unreadable(path: PathOrFile, storage_options: StorageOptions, cause: str) -> dict[str, Any]:
    """Return the report for an archive that cannot even be opened."""
    url = describe(path) if is_file_object(path) else locate(path, storage_options).url
    faults = [cause.removeprefix(f"{url}: ")]
    return {"path": url, "ok": False, "faults": faults, "damaged": [""], "intact": []}


def refused(path: PathOrFile, storage_options: StorageOptions, cause: str) -> dict[str, Any]:
    """Return the report for an archive that none of the wanted keys has signed."""
    return unreadable(path, storage_options, cause) | {"signer": None}


class _Survey:
    def __init__(self, stores: set[int], chunks: Collection[Chunk]) -> None:
        self._stores, self._chunks = stores, chunks
        self.damaged: list[str] = []
        """The innermost places that hold a damaged store."""
        self.intact: list[str] = []
        """The outermost places that hold none. Attributes without bulk data are left out."""

    def add(self, root: Node) -> None:
        seen, pending = set(), [(root, True)]
        while pending:
            value, is_listed = pending.pop()
            if not self._is_hit(value):
                self.intact += [value.place] * is_listed
                continue
            if id(value.raw) not in seen and (folder := folder_at(value)):
                seen.add(id(value.raw))
                for place, is_damaged in folder.survey(self._chunks):
                    (self.damaged if is_damaged else self.intact).append(place)
                continue
            members = [] if id(value.raw) in seen else value.members()
            seen.add(id(value.raw))
            children = [
                (child := value.child(m), not m.is_attribute or child.nbytes > 0) for m in members
            ]
            if not any(self._is_hit(child) for child, _ in children):
                self.damaged.append(value.place)
            pending += reversed(children)

    def _is_hit(self, value: Node) -> bool:
        nodes = () if type(value.raw) in ATOMS else reachable(value.raw)
        numbers = (value.at(node).view.get("store") for node in nodes)
        return any(type(number) is int and number in self._stores for number in numbers)
