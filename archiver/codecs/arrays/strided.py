"""Lay out strided views of memory as one store, holding the bytes they cover and no others.

This is plain arithmetic on addresses, shared by NumPy and torch.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypedDict

from archiver.checks import require
from archiver.container.format.records import CHUNK_BYTES, Chunk, Store, View
from archiver.container.read.reader import Read, reads_into
from archiver.container.write.plans import Piece, StorePlan
from archiver.storage.base import Buffer
from archiver.storage.system import memory_at

_HOLE_BYTES = 64 << 10
"""A shorter gap between views is written as zeros. A longer one is left out."""

Interval = tuple[int, int]


class BufferMeta(TypedDict, total=False):
    """The metadata of a "numpy" or "torch" store."""

    device: str
    extents: Sequence[Interval]


class StridedView(NamedTuple):
    """Where the items of one array lie in memory."""

    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    """In bytes."""
    itemsize: int
    alignment: int
    record: View
    """The manifest's view, which gets its "offset" and "strides" here."""
    owner: Any
    fields: Sequence[Interval] | None = None
    """If items have padding, the byte ranges of an item that hold data."""
    origin: int = 0
    """The address to which alignment is relative. A memory-mapped storage may start anywhere."""

    def bounds(self) -> Interval:
        low = high = self.address
        for count, stride in zip(self.shape, self.strides):
            if stride < 0:
                low += (count - 1) * stride
            else:
                high += (count - 1) * stride
        return low, high + self.itemsize


class Copy(NamedTuple):
    """Move `run` bytes from `source` to `target`, at every point of a grid."""

    source: int
    target: int
    run: int
    axes: tuple[tuple[int, int, int], ...]
    """(count, source stride, target stride), largest target stride first. That stride is > 0."""

    def end(self) -> int:
        return self.target + self.run + sum((count - 1) * step for count, _, step in self.axes)


class Memory(Protocol):
    def read(self, address: int, size: int) -> Buffer | partial[Buffer]:
        """Return a range of bytes, or a function that fetches them."""

    def gather(self, copies: Iterable[Copy], start: int, size: int) -> Buffer:
        """Return `size` bytes of the target from `start` on. What no copy fills is zero."""


class HostMemory:
    def __init__(self, owner: object) -> None:
        self._owner = owner

    def read(self, address: int, size: int) -> Buffer:
        return memory_at(address, size, self._owner)

    def gather(self, copies: Iterable[Copy], start: int, size: int) -> Buffer:
        import numpy as np

        out = np.zeros(size, np.uint8)
        for source, target, run, axes in copies:
            shape, steps, target_steps = zip(*axes) if axes else ((), (), ())
            low, high = StridedView(source, shape, steps, run, 1, {}, None).bounds()
            unit = f"u{run}" if run in (1, 2, 4, 8) else f"V{run}"
            origin = np.ndarray(shape, unit, self.read(low, high - low), source - low, steps)
            np.ndarray(shape, unit, out, target - start, target_steps)[...] = origin
        return out.data


class Layout(NamedTuple):
    size: int
    extents: list[Interval]
    """The ranges of the buffer that are stored."""
    copies: list[Copy]


def arrange(views: Sequence[StridedView]) -> Layout:
    """Place views in one buffer, and write each one's offset and strides into its record.

    Several views keep their relative positions. A single view with gaps is packed, and keeps the
    order of its axes in memory.
    """
    if len(views) == 1 and _has_gaps_only(views[0]):
        return _pack(views[0])
    bounds = [view.bounds() for view in views]
    base = min(low for low, _ in bounds)
    if len(views) > 1:
        base -= (base - views[0].origin) % max(view.alignment for view in views)
    copies = []
    for view, (low, _) in zip(views, bounds):
        view.record["offset"], view.record["strides"] = view.address - base, list(view.strides)
        axes = [(n, abs(step), abs(step)) for n, step in zip(view.shape, view.strides)]
        copies += _copies(view, low, low - base, axes)
    extents = _merge([(0, 0), *((low - base, high - base) for low, high in bounds)], _HOLE_BYTES)
    return Layout(extents[-1][1], extents, copies)


def _has_gaps_only(view: StridedView) -> bool:
    """Whether a view skips bytes, and reaches none twice except by broadcasting."""
    reach, gaps = view.itemsize, False
    for stride, count in sorted((abs(s), n) for n, s in zip(view.shape, view.strides) if n > 1):
        if 0 < stride < reach:
            return False
        gaps |= stride > reach
        reach += (count - 1) * stride
    return gaps


def _pack(view: StridedView) -> Layout:
    strides, size = [0] * len(view.shape), view.itemsize
    for axis in sorted(range(len(strides)), key=lambda axis: (abs(view.strides[axis]), -axis)):
        if view.strides[axis] or view.shape[axis] == 1:
            strides[axis] = size
            size *= view.shape[axis]
    view.record["offset"], view.record["strides"] = 0, strides
    axes = list(zip(view.shape, view.strides, strides))
    return Layout(size, [(0, size)], _copies(view, view.address, 0, axes))


def _copies(
    view: StridedView, source: int, target: int, axes: list[tuple[int, int, int]]
) -> list[Copy]:
    live = sorted((axis for axis in axes if axis[0] > 1 and axis[2]), key=lambda axis: -axis[2])
    copies = []
    for start, stop in [(0, view.itemsize)] if view.fields is None else view.fields:
        run, outer = stop - start, list(live)
        while outer and outer[-1][1] == outer[-1][2] <= run:
            count, step, _ = outer.pop()
            run += (count - 1) * step
        copies.append(Copy(source + start, target + start, run, tuple(outer)))
    return copies


def _merge(intervals: Iterable[Interval], gap: int) -> list[Interval]:
    merged: list[Interval] = []
    for low, high in sorted(intervals):
        if merged and low <= merged[-1][1] + gap:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return merged


def plan_store(
    kind: str, meta: BufferMeta, views: Sequence[StridedView], memory: Memory, width: int
) -> StorePlan:
    """Plan the store for views that share memory. The caller must set each record's "store"."""
    size, extents, copies = arrange(views)
    if len(extents) > 1:
        meta = {**meta, "extents": extents}
        size = sum(stop - start for start, stop in extents)
    return StorePlan(kind, meta, size, _pieces(extents, copies, memory, width), len(extents) == 1)


def plan_contiguous(
    kind: str, meta: BufferMeta, address: int, size: int, memory: Memory, width: int
) -> StorePlan:
    """Fast path of `plan_store` for the usual case: a single view with no gaps."""
    if size <= CHUNK_BYTES:
        return StorePlan(kind, meta, size, (Piece(size, memory.read(address, size), width),), True)
    pieces = []
    for start in range(0, size, CHUNK_BYTES):
        length = min(CHUNK_BYTES, size - start)
        pieces.append(Piece(length, memory.read(address + start, length), width))
    return StorePlan(kind, meta, size, pieces, True)


def _pieces(
    extents: list[Interval], copies: list[Copy], memory: Memory, width: int
) -> Iterator[Piece]:
    # Copies with no axes all move their bytes by the same distance, so they can be merged.
    runs = _merge(((c.target, c.target + c.run) for c in copies if not c.axes), 0)
    shift = next((c.source - c.target for c in copies if not c.axes), 0)
    needed = [Copy(low + shift, low, high - low, ()) for low, high in runs]
    needed += [copy for copy in copies if copy.axes]
    by_extent: list[list[Copy]] = [[] for _ in extents]
    for copy in needed:
        by_extent[bisect_right(extents, (copy.target, float("inf"))) - 1].append(copy)
    for (first, last), inside in zip(extents, by_extent):
        for start in range(first, last, CHUNK_BYTES):
            size = min(CHUNK_BYTES, last - start)
            index = bisect_right(runs, (start, float("inf"))) - 1
            if index >= 0 and start + size <= runs[index][1]:
                yield Piece(size, memory.read(start + shift, size), width)
            else:
                yield Piece(size, partial(_gather, memory, inside, start, size), width)


def _gather(memory: Memory, copies: list[Copy], start: int, size: int) -> Buffer:
    return memory.gather(_clip(copies, start, start + size), start, size)


def _clip(copies: list[Copy], start: int, stop: int) -> Iterator[Copy]:
    """Cut copies down to the target range, by halving those that cross its ends."""
    pending = list(copies)
    while pending:
        source, target, run, axes = copy = pending.pop()
        end = copy.end()
        if target >= stop or end <= start:
            continue
        if start <= target and end <= stop:
            yield copy
        elif not axes:
            low = max(start, target)
            yield Copy(source + low - target, low, min(stop, end) - low, ())
        else:
            count, step, target_step = axes[0]
            for first, length in ((0, count // 2), (count // 2, count - count // 2)):
                half = ((length, step, target_step), *axes[1:]) if length > 1 else axes[1:]
                pending.append(Copy(source + first * step, target + first * target_step, run, half))


class StoredBuffer(NamedTuple):
    """A "numpy" or "torch" store whose metadata has been checked."""

    chunks: Sequence[Chunk]
    size: int
    """The size of the buffer that the store loads into, holes included."""
    extents: Sequence[Interval] | None
    """The ranges of the buffer that the chunks fill, or None if they fill all of it."""

    def places(self) -> Iterator[tuple[int, Chunk]]:
        """Yield each chunk with its offset in the buffer."""
        extents = iter(self.extents or [(0, self.size)])
        start = stop = 0
        for chunk in self.chunks:
            while start == stop and chunk.size:
                start, stop = next(extents)
            require(start + chunk.size <= stop, "a chunk crosses the end of its extent")
            yield start, chunk
            start += chunk.size

    def narrowed(self, records: list[View]) -> StoredBuffer:
        """Return the buffer without the chunks that none of the views needs."""
        if len(self.chunks) < 2:
            return self
        views = (
            StridedView(r["offset"], r["shape"], r["strides"], r["itemsize"], 1, r, None)
            for r in records
        )
        wanted = _merge((view.bounds() for view in views), 0)
        kept = []
        for start, chunk in self.places():
            before = bisect_right(wanted, (start + chunk.size, -1)) - 1
            if before >= 0 and wanted[before][1] > start:
                kept.append((start, chunk))
        if len(kept) == len(self.chunks):
            return self
        extents = _merge(((start, start + chunk.size) for start, chunk in kept), 0)
        return StoredBuffer([chunk for _, chunk in kept], extents[-1][1], extents)

    def reads(self, buffer: memoryview) -> Iterator[Read]:
        if self.extents is None:
            return reads_into(self.chunks, buffer)
        return (Read(chunk, buffer[at : at + chunk.size]) for at, chunk in self.places())


def buffer_of(store: Store) -> StoredBuffer:
    """Check a store's extents against its chunks. Use this under `malformed`."""
    if "extents" not in store.meta:
        return StoredBuffer(store.chunks, store.nbytes, None)
    extents = store.meta["extents"]
    edges = [edge for start, stop in extents for edge in (start, stop)]
    require(all(type(edge) is int for edge in edges), "bad extents")
    require([0, *edges] == sorted([0, *edges]), "the extents are out of order")
    require(sum(edges[1::2]) - sum(edges[::2]) == store.nbytes, "the extents and chunks differ")
    return StoredBuffer(store.chunks, edges[-1], extents)


def is_whole(records: list[View], itemsize: int, size: int) -> bool:
    """Whether a store of `size` bytes has one view, which is all of it in C order."""
    shape, strides = records[0]["shape"], records[0]["strides"]
    if len(records) > 1 or records[0]["offset"] != 0 or len(shape) != len(strides):
        return False
    step, axis = itemsize, len(shape)
    while axis:
        count = shape[axis := axis - 1]
        if strides[axis] != step or type(count) is not int or count < 1:
            return False
        step *= count
    return step == size


def checked_view(
    record: View, itemsize: int, size: int
) -> tuple[Sequence[int], Sequence[int], int]:
    """Return a record's shape, strides and offset, if all of it lies inside `size` bytes."""
    shape, strides, offset = record["shape"], record["strides"], record["offset"]
    low = high = offset
    for count, stride in zip(shape, strides, strict=True):
        if type(count) is not int or type(stride) is not int or count < 1:
            raise ValueError("bad shape or strides")
        if stride < 0:
            low += (count - 1) * stride
        else:
            high += (count - 1) * stride
    if type(offset) is not int or low < 0 or high + itemsize > size:
        raise ValueError(f"a view of shape {shape} reaches outside its {size} bytes")
    return shape, strides, offset
