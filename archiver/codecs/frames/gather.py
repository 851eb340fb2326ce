"""Turn ranges of a store's bytes into reads of its chunks.

A chunk that is wanted whole, in one place, is read straight into that place.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from archiver.container.format.records import Chunk
from archiver.container.read.reader import Read


def allocate(size: int) -> memoryview:
    """Return aligned memory, not yet written to."""
    return memoryview(pa.allocate_buffer(size)).cast("B")


class Span:
    """A range of a store's bytes, and its destination, which is allocated late if it is None."""

    __slots__ = ("at", "group", "memory", "size", "start")

    def __init__(self, start: int, size: int, memory: Any = None, at: int = 0) -> None:
        self.start, self.size, self.memory, self.at = start, size, memory, at
        self.group: _Group | None = None

    def release(self) -> pa.Buffer:
        """Hand over the bytes that have arrived."""
        memory, self.memory = self.memory, None
        return pa.py_buffer(memory[self.at : self.at + self.size] if self.size else allocate(0))


class _Group:
    """Spans with one callback, which runs on the thread that reads their last byte."""

    def __init__(self, size: int, done: Callable[[], object]) -> None:
        self.missing, self.done = size, done


class Ranges(ABC):
    """Serves requests for ranges of a store's bytes."""

    def __init__(self, size: int) -> None:
        self._size = self._room = size

    @abstractmethod
    def add(self, spans: Sequence[Span], done: Callable[[], object]) -> None:
        """Request spans. `done` is called once they have all arrived."""

    @abstractmethod
    def copy(self, start: int, size: int, memory: memoryview, at: int) -> None:
        """Request bytes into `memory`."""

    def reads(self) -> Iterator[Read]:
        """Return the reads that the requests still need."""
        return iter(())

    def _claim(self, start: int, size: int) -> None:
        # Cells that overlap would let a small store claim any amount of memory.
        self._room -= size
        if not (self._room >= 0 and 0 <= start <= start + size <= self._size):
            raise ValueError("a column does not fit in its store")


class InMemory(Ranges):
    """Serves each request at once, from a store that has been read whole."""

    def __init__(self, data: memoryview) -> None:
        super().__init__(len(data))
        self._data = data

    def add(self, spans: Sequence[Span], done: Callable[[], object]) -> None:
        for span in spans:
            span.memory = memoryview(self.buffer(span.start, span.size))
        done()

    def copy(self, start: int, size: int, memory: memoryview, at: int) -> None:
        self._claim(start, size)
        memory[at : at + size] = self._data[start : start + size]

    def buffer(self, start: int, size: int) -> pa.Buffer:
        """Return a copy of a range. The copy is aligned, which the range may not be."""
        self._claim(start, size)
        buffer = pa.allocate_buffer(size)
        if size:
            memoryview(buffer).cast("B")[:] = self._data[start : start + size]
        return buffer


class Gather(Ranges):
    """Collects the requests, and turns them into reads."""

    def __init__(self, chunks: Sequence[Chunk], starts: Sequence[int]) -> None:
        """`starts` has each chunk's place in the store, and then the store's size."""
        super().__init__(starts[-1])
        self._chunks, self._starts = chunks, starts
        self._spans: list[Span] = []
        self._lock = threading.Lock()

    def add(self, spans: Sequence[Span], done: Callable[[], object]) -> None:
        size = 0
        for span in spans:
            self._claim(span.start, span.size)
            size += span.size
        if not size:
            done()
        group = _Group(size, done)
        for span in spans:
            span.group = group
            self._spans.append(span)

    def copy(self, start: int, size: int, memory: memoryview, at: int) -> None:
        """Adjacent ranges, like a block's columns, become one span."""
        self._claim(start, size)
        last = self._spans[-1] if self._spans else None
        if (
            last is not None
            and last.memory is memory
            and last.group is None
            and start - last.start == last.size == at - last.at
        ):
            last.size += size
        else:
            self._spans.append(Span(start, size, memory, at))

    def reads(self) -> Iterator[Read]:
        starts = self._starts
        by_chunk: dict[int, list[Span]] = {}
        for span in self._spans:
            number = bisect_right(starts, span.start) - 1
            while span.size and starts[number] < span.start + span.size:
                if self._chunks[number].size:
                    by_chunk.setdefault(number, []).append(span)
                number += 1
        self._spans = []
        for number, spans in by_chunk.items():
            chunk, span = self._chunks[number], spans[0]
            skipped = starts[number] - span.start
            if len(spans) > 1 or span.memory is None or not 0 <= skipped <= span.size - chunk.size:
                yield Read(chunk, None, partial(self._scatter, starts[number], spans))
            else:
                into = span.memory[span.at + skipped : span.at + skipped + chunk.size]
                yield Read(chunk, into, partial(self._arrive, span) if span.group else None)

    def _scatter(self, start: int, spans: list[Span], data: memoryview) -> None:
        for span in spans:
            low, high = max(start, span.start), min(start + len(data), span.start + span.size)
            part = data[low - start : high - start]
            if span.memory is None and len(data) == len(part) == span.size:
                span.memory = data
            else:
                with self._lock:
                    span.memory = allocate(span.size) if span.memory is None else span.memory
                at = span.at + low - span.start
                span.memory[at : at + len(part)] = part
            self._arrive(span, part)

    def _arrive(self, span: Span, part: memoryview) -> None:
        if (group := span.group) is not None:
            with self._lock:
                group.missing -= len(part)
                complete = not group.missing
            if complete:
                group.done()
