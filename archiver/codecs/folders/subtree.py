"""One folder or one file of a larger tree, as files of their own."""

from __future__ import annotations

from collections.abc import Iterator

from archiver.codecs.folders.index import FOLDER, LINK, Entry, Files, page_of, stays_inside
from archiver.errors import RefusedError, shown


class Subtree(Files):
    """What is in the folder `top`, or else the file `top` alone, under `name`."""

    def __init__(self, whole: Files, top: Entry, name: str) -> None:
        self._whole, self._start, self.threads = whole, top.offset, whole.threads
        super().__init__(whole.url, page_of(self._entries(top, name)))

    def read(self, start: int, stop: int) -> bytes:
        return self._whole.read(self._start + start, self._start + stop)

    def cuts(self, start: int, stop: int) -> list[int]:
        cuts = self._whole.cuts(self._start + start, self._start + stop)
        return [cut - self._start for cut in cuts]

    def _entries(self, top: Entry, name: str) -> Iterator[Entry]:
        if top.kind != FOLDER:
            yield top._replace(name=name)
            return
        for entry in self._whole.below(top.name):
            inner = entry.name[len(top.name) :]
            if entry.kind == LINK and not stays_inside(inner, entry.target):
                raise RefusedError(
                    f"{self._whole.url}: the link {shown(entry.name)} points outside "
                    f"{shown(top.name)}. Extract a folder that also holds what it points to."
                )
            yield entry._replace(name=inner)
