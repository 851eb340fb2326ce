"""The index of a folder: its files, folders and links, sorted by name and divided into pages.

The files' bytes lie end to end in the order of the index. So all that is below one folder is one
run of entries and one range of bytes.
"""

from __future__ import annotations

import json
import operator
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any, NamedTuple

from archiver import limits
from archiver.checks import RESTORE, require
from archiver.container.format.records import CHUNK_BYTES
from archiver.errors import CorruptArchiveError, shown

FILE, EXECUTABLE, FOLDER, LINK = "f", "x", "d", "l"

_MOST_LINKS_FOLLOWED = 40
"""As in Linux."""
_MOST_NAME_BYTES = 4096
_MOST_NANOSECONDS = 1 << 90


class Entry(NamedTuple):
    name: str
    """The relative path, with `/`. That of a folder also ends in `/`."""
    kind: str
    offset: int
    size: int
    mtime_ns: int
    target: str
    """What a link points to."""

    @property
    def is_file(self) -> bool:
        return self.kind in (FILE, EXECUTABLE)


ROOT = Entry("", FOLDER, 0, 0, 0, "")


class Totals(NamedTuple):
    """What lies before a place in the index, or between two places."""

    files: int = 0
    folders: int = 0
    links: int = 0
    nbytes: int = 0

    def plus(self, other: Totals) -> Totals:
        return Totals(*map(operator.add, self, other))

    def minus(self, other: Totals) -> Totals:
        return Totals(*map(operator.sub, self, other))


class Page(NamedTuple):
    """A run of entries. They are kept as columns, which takes half the memory of tuples."""

    names: list[str]
    kinds: str
    offsets: Sequence[int]
    """It has one more item than the others: the end of the last entry."""
    mtimes: list[int]
    targets: dict[str, str]

    def entry(self, row: int) -> Entry:
        name, start = self.names[row], self.offsets[row]
        size, target = self.offsets[row + 1] - start, self.targets.get(name, "")
        return Entry(name, self.kinds[row], start, size, self.mtimes[row], target)

    def totals(self, start: int, stop: int) -> Totals:
        folders, links = (self.kinds.count(kind, start, stop) for kind in (FOLDER, LINK))
        size = self.offsets[stop] - self.offsets[start]
        return Totals(stop - start - folders - links, folders, links, size)

    def encode(self, start: int, stop: int) -> bytes:
        names, offsets = self.names[start:stop], self.offsets[start : stop + 1]
        return to_json(
            {
                "names": names,
                "kinds": self.kinds[start:stop],
                "sizes": list(map(operator.sub, offsets[1:], offsets)),
                "mtimes": self.mtimes[start:stop],
                "targets": [self.targets[name] for name in names if name in self.targets],
            }
        )


def to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode("ascii")


def page_of(entries: Iterable[Entry]) -> Page:
    """Lay entries end to end from byte 0. Their own offsets are ignored."""
    names, kinds, offsets, mtimes, targets = [], [], array("q", [0]), [], {}
    for name, kind, _, size, mtime_ns, target in entries:
        names.append(name)
        kinds.append(kind)
        offsets.append(offsets[-1] + size)
        mtimes.append(mtime_ns)
        if kind == LINK:
            targets[name] = target
    return Page(names, "".join(kinds), offsets, mtimes, targets)


def decode_page(data: bytes, offset: int) -> Page:
    """Parse and check a page whose first file is at `offset`. Call it under `malformed`."""
    fields = json.loads(data.decode("ascii"))
    columns = [fields[key] for key in ("names", "kinds", "sizes", "mtimes", "targets")]
    require([*map(type, columns)] == [list, str, list, list, list], "a page has a bad column")
    names, kinds, sizes, mtimes, targets = columns
    require({*map(type, names + targets)} == {str}, "a page has a bad name")
    require({*map(type, sizes + mtimes)} == {int}, "a page has a bad number")
    require(min(sizes) >= 0 and max(map(abs, mtimes)) < _MOST_NANOSECONDS, "a bad size or time")
    require({*kinds} <= {FILE, EXECUTABLE, FOLDER, LINK}, "a page has an unknown kind of entry")
    require(is_rising(names), "its names are out of order, or one comes twice")
    links = []
    for name, kind, size, _ in zip(names, kinds, sizes, mtimes, strict=True):
        check_name(name, kind)
        if kind in (FOLDER, LINK):
            require(not size, "a folder or a link has a size")
            links += [name] * (kind == LINK)
    pointing = dict(zip(links, targets, strict=True))
    for name, target in pointing.items():
        if not (_is_path(target) and stays_inside(name, target)):
            raise ValueError(f"the link {shown(name)} leaves its folder")
    return Page(names, kinds, array("q", accumulate(sizes, initial=offset)), mtimes, pointing)


def is_rising(items: list[Any]) -> bool:
    return all(map(operator.lt, items, islice(items, 1, None)))


def to_bytes(name: str) -> bytes:
    """Names are UTF-8 in every locale. Other bytes are escaped, as `os.fsdecode` escapes them."""
    return name.encode("utf-8", "surrogateescape")


def to_text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def _is_path(text: str) -> bool:
    has_one_spelling = text.isascii() or to_text(to_bytes(text)) == text
    return has_one_spelling and 0 < len(text) <= _MOST_NAME_BYTES and "\0" not in text


def check_name(name: str, kind: str) -> None:
    path = f"/{name}" if kind == FOLDER else f"/{name}/"
    if "//" in path or "/../" in path or "/./" in path or path[-1] != "/" or not _is_path(name):
        raise ValueError(f"the name {shown(name)} leaves its folder, or is not a path")
    if path.count("/") > limits.FOLDER_DEPTH.most + 1:
        raise ValueError(limits.FOLDER_DEPTH.fault.format(limits.FOLDER_DEPTH.most))


def stays_inside(name: str, target: str) -> bool:
    """Whether a link goes up no further than the top folder, and after that only down.

    If every link is of this form, no chain of links leads out, whatever names a file system takes
    to be equal. A later `..` could: `a/..` is outside if `a` is a link to `.`.
    """
    steps = [step for step in target.split("/") if step not in ("", ".")]
    ups = steps.count("..")
    return not target.startswith("/") and ups <= name.count("/") and ".." not in steps[ups:]


def parent_of(name: str) -> str:
    return name[: name.rfind("/", 0, -1) + 1]


def _after(folder: str) -> str:
    """Return the first name that sorts after all that is below a folder."""
    return f"{folder[:-1]}0"


class Index:
    """Finds entries by name or by offset. This class holds one page, and a subclass loads many."""

    def __init__(self, url: str, page: Page | None = None) -> None:
        self.url = url
        self._pages = {0: page} if page else {}
        self._contents: tuple[list[str], list[Totals]] | None = None
        self._resolved: dict[str, Entry | None] = {}

    def contents(self) -> tuple[list[str], list[Totals]]:
        """Return each page's first name, and the totals before each page and after the last."""
        self._contents = self._contents or self._load_contents()
        return self._contents

    def _load_contents(self) -> tuple[list[str], list[Totals]]:
        page = self._pages[0]
        return [""], [Totals(), page.totals(0, len(page.names))]

    def _page(self, number: int, last: int = 0) -> Page:
        """Return a page. The pages after it, up to `last`, are likely to be wanted next."""
        return self._pages[number]

    def _place(self, name: str) -> tuple[int, int]:
        """Return the page and the row at which a name is, or would be."""
        number = max(bisect_right(self.contents()[0], name) - 1, 0)
        return number, bisect_left(self._page(number).names, name)

    def get(self, name: str) -> Entry | None:
        if not name:
            return ROOT
        found = next(self._from(name, 0), None)
        return found if found and found.name == name else None

    def _from(self, name: str, last: int) -> Iterator[Entry]:
        if count := len(self.contents()[0]):
            first, start = self._place(name)
            for number in range(first, count):
                page = self._page(number, last)
                yield from map(page.entry, range(start, len(page.names)))
                start = 0

    def below(self, folder: str = "") -> Iterator[Entry]:
        """Yield all that is in a folder, at any depth. A folder comes before what it holds."""
        firsts, parents = self.contents()[0], [folder]
        last = bisect_left(firsts, _after(folder)) if folder else len(firsts)
        for entry in self._from(folder and f"{folder}\0", last):
            if not entry.name.startswith(folder):
                return
            while not entry.name.startswith(parents[-1]):
                parents.pop()
            if parent_of(entry.name) != parents[-1]:
                raise self._malformed(entry, "is not in one of its folders")
            if entry.kind == FOLDER:
                if self.get(entry.name[:-1]):
                    raise self._malformed(entry, "is also the name of a file or a link")
                parents.append(entry.name)
            yield entry

    def _malformed(self, entry: Entry, cause: str) -> CorruptArchiveError:
        return CorruptArchiveError(
            f"{self.url}: the index of a folder is malformed: {shown(entry.name)} {cause}. "
            + RESTORE
        )

    def check(self) -> None:
        """Read the whole index, and raise if it is malformed."""
        for _ in self.below():
            pass

    def as_page(self) -> Page:
        """Return every entry in one page."""
        return page_of(self.below())

    def children(self, folder: str) -> Iterator[Entry]:
        """Yield what is directly in a folder, without reading the pages of deeper entries."""
        rest = self._from(f"{folder}\0", 0)
        while (entry := next(rest, None)) and entry.name.startswith(folder):
            yield entry
            if entry.kind == FOLDER:
                rest = self._from(_after(entry.name), 0)

    def totals(self, folder: str = "") -> Totals:
        """Count all that is in a folder, at any depth."""
        if not folder:
            return self.contents()[1][-1]
        return self._before(_after(folder)).minus(self._before(f"{folder}\0"))

    def _before(self, name: str) -> Totals:
        number, row = self._place(name)
        return self.contents()[1][number].plus(self._page(number).totals(0, row))

    def within(self, start: int, stop: int) -> Iterator[Entry]:
        """Yield the files that have bytes in a range."""
        before = self.contents()[1]
        number = bisect_right(before, start, key=operator.attrgetter("nbytes")) - 1
        while number + 1 < len(before) and before[number].nbytes < stop:
            page = self._page(number)
            first = max(bisect_right(page.offsets, start) - 1, 0)
            rows = range(first, min(bisect_left(page.offsets, stop), len(page.names)))
            yield from (entry for entry in map(page.entry, rows) if entry.size)
            number += 1

    def resolve(self, entry: Entry, depth: int = 0) -> Entry | None:
        """Return the file or folder that an entry leads to, or None for a broken link."""
        if entry.kind != LINK:
            return entry
        if depth >= _MOST_LINKS_FOLLOWED:
            return None
        if entry.name not in self._resolved:
            self._resolved[entry.name] = self.follow(parent_of(entry.name), entry.target, depth + 1)
        return self._resolved[entry.name]

    def follow(self, folder: str, path: str, depth: int = 0) -> Entry | None:
        """Return what a path leads to from a folder, through any links, or None."""
        here = self.get(folder)
        for step in path.split("/"):
            if here is None or here.kind != FOLDER:
                return None
            if step == "..":
                here = self.get(parent_of(here.name)) if here.name else None
            elif step not in ("", "."):
                here = self.get(here.name + step) or self.get(f"{here.name}{step}/")
                here = here and self.resolve(here, depth)
        return here


class Files(Index, ABC):
    """An index with the bytes of its files."""

    threads = 1
    """How many reads are worth running at once."""

    @abstractmethod
    def read(self, start: int, stop: int) -> bytes:
        """Return a range of the files' bytes. Any thread may call it."""

    def block(self, offset: int, stop: int) -> tuple[int, bytes]:
        """Return some bytes that include the one at `offset`, with the offset of the first.

        The caller has no use for those from `stop` on.
        """
        return offset, self.read(offset, min(stop, offset + CHUNK_BYTES // 8))

    def cuts(self, start: int, stop: int) -> list[int]:
        """Return the offsets, both ends included, that divide a range into efficient reads."""
        return [*range(start, stop, CHUNK_BYTES // 2), stop]
