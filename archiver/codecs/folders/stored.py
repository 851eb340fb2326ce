"""Read a folder's index and files from its store, a chunk at a time, when they are asked for."""

from __future__ import annotations

import io
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, islice
from json import loads
from typing import Any

from archiver import limits
from archiver.checks import RESTORE, malformed, require, require_version
from archiver.codecs.folders import index
from archiver.codecs.folders.index import Files, Page, Totals
from archiver.container.format.records import CHUNK_BYTES, Chunk, Store
from archiver.container.read.reader import ChunkReader, DamagedChunksError, Read, reads_into
from archiver.errors import ArchiveError, shown

KIND = "files"
VERSION = 1

_INDEX = "the index of a folder"
_PAGES_AT_ONCE = 32
_MOST_NAMES_SHOWN = 3


class StoredFiles(Files):
    """It can be pickled if its reader can, or after `keep_in_memory`."""

    def __init__(self, store: Store, reader: ChunkReader, threads: int) -> None:
        super().__init__(reader.url)
        with malformed(self.url, "a folder's record"):
            require_version(store.meta["version"], VERSION, self.url, "a folder")
            count = store.meta["data_chunks"]
            require(type(count) is int and 0 <= count < len(store.chunks), "it has no index")
            require(all(chunk.size for chunk in store.chunks), "it has an empty chunk")
        self.data, self.index_chunks = store.chunks[:count], store.chunks[count:]
        self.starts = [0, *accumulate(chunk.size for chunk in self.data)]
        """Where each chunk of `data` begins, and where the last one ends."""
        self.threads = threads
        self._reader: ChunkReader | None = reader
        self._kept: dict[Chunk, bytes] = {}
        self._last = 0, b""
        """The chunk that was read last, with its offset. The next file is often in it too."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": (0, b""), "_pages": {}, "_resolved": {}}

    def keep_in_memory(self) -> None:
        """Read everything now, for an archive that cannot be opened again."""
        chunks = [*self.data, *self.index_chunks]
        self._kept, self._reader = dict(zip(chunks, self._read_each(chunks))), None

    def _read_each(self, chunks: Sequence[Chunk]) -> list[bytes]:
        buffers = [io.BytesIO(bytes(chunk.size)) for chunk in chunks]
        self._fill([Read(chunk, buffer.getbuffer()) for chunk, buffer in zip(chunks, buffers)])
        return [buffer.getvalue() for buffer in buffers]

    def _fill(self, reads: list[Read]) -> None:
        if self._reader:
            self._reader.read(reads)
            return
        for chunk, into, _ in reads:
            assert into is not None
            into[:] = self._kept[chunk]

    def _load_contents(self) -> tuple[list[str], list[Totals]]:
        (data,) = self._read_each(self.index_chunks[-1:])
        with malformed(self.url, _INDEX):
            rows = loads(data.decode("ascii"))
            require(type(rows) is list and len(rows) + 1 == len(self.index_chunks), "bad contents")
            for row in rows:
                is_row = [*map(type, row)] == [str, int, int, int, int] and min(row[1:]) >= 0
                require(is_row, "bad contents")
            firsts = [row[0] for row in rows]
            require(index.is_rising(firsts), "its pages are out of order")
            before = [
                *accumulate((Totals(*row[1:]) for row in rows), Totals.plus, initial=Totals())
            ]
            require(before[-1].nbytes == self.starts[-1], "its sizes do not add up to its chunks")
            most = sum(chunk.size for chunk in self.index_chunks)
            require(sum(before[-1][:3]) <= most, "it counts more entries than it has")
        return firsts, before

    def _page(self, number: int, last: int = 0) -> Page:
        if number not in self._pages:
            firsts, before = self.contents()
            stop = max(number + 1, min(last, number + _PAGES_AT_ONCE))
            pages = self._read_each(self.index_chunks[number:stop])
            for each, data in enumerate(pages, number):
                with malformed(self.url, _INDEX):
                    page = index.decode_page(data, before[each].nbytes)
                    ends = before[each].plus(page.totals(0, len(page.names)))
                    is_right = page.names[0] == firsts[each] and ends == before[each + 1]
                    require(is_right, "a page is not what the contents say")
                    following = firsts[each + 1 : each + 2]
                    require(index.is_rising([page.names[-1], *following]), "its pages overlap")
                self._pages[each] = page
        return self._pages[number]

    def block(self, offset: int, stop: int) -> tuple[int, bytes]:
        start, data = last = self._last
        if not start <= offset < start + len(data):
            number = bisect_right(self.starts, offset) - 1
            last = self._last = self.starts[number], self._read_run(number, number + 1)
        return last

    def read(self, start: int, stop: int) -> bytes:
        if start == stop:
            return b""
        first, end = bisect_right(self.starts, start) - 1, bisect_left(self.starts, stop)
        if end - first == 1:
            offset, data = self.block(start, stop)
        else:
            offset, data = self.starts[first], self._read_run(first, end)
        return data[start - offset : stop - offset]

    def _read_run(self, first: int, end: int) -> bytes:
        with limits.memory_errors(self.url):
            buffer = io.BytesIO(bytes(self.starts[end] - self.starts[first]))
        try:
            self._fill([*reads_into(self.data[first:end], buffer.getbuffer())])
        except DamagedChunksError as error:
            raise self._naming_files(error, range(first, end)) from None
        return buffer.getvalue()

    def _naming_files(self, error: DamagedChunksError, numbers: range) -> ArchiveError:
        number = next(each for each in numbers if self.data[each] in error.chunks)
        files = self.within(self.starts[number], self.starts[number + 1])
        names = [shown(entry.name) for entry in islice(files, _MOST_NAMES_SHOWN + 1)]
        names[_MOST_NAMES_SHOWN:] = ["others"] * (len(names) > _MOST_NAMES_SHOWN)
        return type(error)(
            f"{self.url}: {error.cause}. That affects {', '.join(names)}; `archiver verify` lists "
            f"all the files that are lost. {RESTORE}",
            error.cause,
            error.chunks,
        )

    def cuts(self, start: int, stop: int) -> list[int]:
        """A read is a run of whole chunks in one part, which takes one request."""
        cuts = [start]
        for number in range(bisect_right(self.starts, start), bisect_left(self.starts, stop)):
            is_full = self.starts[number + 1] - cuts[-1] > CHUNK_BYTES // 2
            if is_full or self.data[number].part != self.data[number - 1].part:
                cuts.append(self.starts[number])
        return [*cuts, stop] if start < stop else cuts
