"""Check every digest, and say which values are lost and which can still be selected."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from archiver.pickling.load.contents import Contents
from archiver.pickling.parse.graph import ATOMS, reachable
from archiver.runtime.progress import Meter, Progress
from archiver.storage import StorageOptions, locate
from archiver.tree.node import Node, dumps_of


def check(contents: Contents, progress: Progress = False) -> dict[str, Any]:
    reader = contents.require_reader("be verified")
    manifest = reader.manifest
    with closing(Meter(progress, "Verifying")) as meter:
        faults = reader.find_damage(meter)
    stores = [manifest.stream, *manifest.stores]
    survey = _Survey({n for n, s in enumerate(manifest.stores) if faults.keys() & s.chunks})
    if faults.keys() & manifest.stream.chunks:
        survey.damaged.append("")
    elif faults:
        for root in dumps_of(contents):
            survey.add(root)
    return {
        "path": contents.url,
        "ok": not faults,
        "chunks": sum(len(store.chunks) for store in stores),
        "nbytes": sum(store.nbytes for store in stores),
        "faults": sorted(set(faults.values())),
        "damaged": survey.damaged,
        "intact": survey.intact,
        **({"signer": reader.signer.fingerprint} if reader.signer else {}),
    }


def unreadable(path: str, storage_options: StorageOptions, cause: str) -> dict[str, Any]:
    """Return the report for an archive that cannot even be opened."""
    url = locate(path, storage_options).url
    faults = [cause.removeprefix(f"{url}: ")]
    return {"path": url, "ok": False, "faults": faults, "damaged": [""], "intact": []}


def refused(path: str, storage_options: StorageOptions, cause: str) -> dict[str, Any]:
    """Return the report for an archive that none of the wanted keys has signed."""
    return unreadable(path, storage_options, cause) | {"signer": None}


class _Survey:
    def __init__(self, stores: set[int]) -> None:
        self._stores = stores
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
