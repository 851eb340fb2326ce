"""Plan the store of a folder: cut its bytes into chunks and parts, and its index into pages.

The cuts depend only on the names and sizes of the files nearby. So a file that is added, removed
or changed alters the chunk and the part that it is in, and seldom another. Names and times are in
the index, which has a part of its own.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import xxhash

from archiver.codecs.folders import index
from archiver.codecs.folders.index import Files, Page
from archiver.codecs.folders.stored import KIND, VERSION
from archiver.container.format.records import CHUNK_BYTES
from archiver.container.write.plans import Piece, StorePlan

_SHARED_CHUNK_BYTES = 768 << 10
"""The most that a chunk of several files holds. Reading one of them reads the whole chunk."""
_SHARED_PART_BYTES = 8 << 20
"""The most that a part of several files holds."""
_FINE_BYTES = 512 << 20
"""Each chunk of the first so many bytes of small files is a part.

Every changed file costs a part. Small parts keep that cost a small share of a modest folder, and
larger ones keep the number of parts down in a huge folder.
"""
_LARGE_FILE_PART_CHUNKS = 4
_PAGE_BYTES = 128 << 10
_ENTRY_BYTES = 30
"""About what an entry takes in a page, beside its name."""


def plan_store(files: Files) -> StorePlan:
    page = files.as_page()
    parts = [
        [Piece(stop - start, partial(files.read, start, stop)) for start, stop in part]
        for part in _parts(page)
    ]
    meta = {"version": VERSION, "data_chunks": sum(map(len, parts))}
    return StorePlan(KIND, meta, None, (), parts=[*parts, _index_pieces(page)])


def _parts(page: Page) -> Iterator[list[tuple[int, int]]]:
    """Yield the ranges of each part's chunks."""
    part: list[tuple[int, int]] = []
    start = small_bytes = 0
    for stop, span in _boundaries(page):
        if span <= _SHARED_CHUNK_BYTES:
            continue
        if stop - start > CHUNK_BYTES:  # It is one file, and the part before it has ended.
            chunks = list(pairwise([*range(start, stop, CHUNK_BYTES), stop]))
            for first in range(0, len(chunks), _LARGE_FILE_PART_CHUNKS):
                yield chunks[first : first + _LARGE_FILE_PART_CHUNKS]
        else:
            part.append((start, stop))
            small_bytes += stop - start
            if span > _SHARED_PART_BYTES or small_bytes <= _FINE_BYTES:
                yield part
                part = []
        start = stop


def _boundaries(page: Page) -> Iterator[tuple[int, int]]:
    """Yield the end of each file that has bytes, with the size of the range that it would split.

    Imagine splitting all the bytes after the file whose name has the lowest hash, and then each
    half in the same way. Splitting only the ranges above some size gives pieces of at most that
    size, or of one file. Whether a cut is made depends on nothing farther away than that size.
    """
    ends, ranks = array("q"), array("Q")
    for name, (start, stop) in zip(page.names, pairwise(page.offsets)):
        if start < stop:
            ends.append(stop)
            ranks.append(xxhash.xxh3_64_intdigest(index.to_bytes(name)))
    return zip(ends, _spans(ends, ranks))


def _spans(ends: Sequence[int], ranks: Sequence[int]) -> Sequence[int]:
    """For each end, measure the distance between the nearest ends of lower rank on either side."""
    spans, rising = array("q", [2**62]) * len(ends), list[int]()
    for number, rank in enumerate(ranks):
        while rising and (rank < ranks[rising[-1]] or number == len(ends) - 1):
            closed = rising.pop()
            spans[closed] = ends[number] - (ends[rising[-1]] if rising else 0)
        rising.append(number)
    return spans


def _index_pieces(page: Page) -> list[Piece]:
    """Return the pages, and then the table of contents."""
    pieces, contents = [], []
    start = size = 0
    for stop, name in enumerate(page.names, 1):
        size += _ENTRY_BYTES + len(name) + len(page.targets.get(name, ""))
        if size >= _PAGE_BYTES or stop == len(page.names):
            pieces.append(Piece(size, partial(page.encode, start, stop)))
            contents.append([page.names[start], *page.totals(start, stop)])
            start, size = stop, 0
    data = index.to_json(contents)
    return [*pieces, Piece(len(data), data)]
