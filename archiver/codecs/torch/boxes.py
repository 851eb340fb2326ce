"""Tensors that are stored as boxes: the shards of several ranks, each in row-major order."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from archiver.checks import require
from archiver.codecs.core.loader import Incoming, Loader
from archiver.codecs.core.rules import expect, kind_rules
from archiver.codecs.torch.memory import CPU, NUMBER_WIDTHS, for_device, host_buffer
from archiver.codecs.torch.tensors import dense_dtype
from archiver.codecs.torch.values import constant
from archiver.container.format.records import ALIGNMENT, CHUNK_BYTES, Chunk, Store, View
from archiver.container.read.reader import Read
from archiver.container.write.plans import Piece, StorePlan
from archiver.storage.base import Buffer
from archiver.storage.system import memory_at

KIND = "torch-boxes"

_PRIME = 2**127 - 1
_SMALLEST_CHUNK_BYTES = 64 << 10
_CHUNKS_PER_SHARD = 16
"""So that a rank which needs a third of a shard reads little more than that."""


class Box(NamedTuple):
    corner: Sequence[int]
    shape: Sequence[int]

    def within(self, outer: Box) -> tuple[slice, ...]:
        starts = (mine - theirs for mine, theirs in zip(self.corner, outer.corner))
        return tuple(slice(start, start + size) for start, size in zip(starts, self.shape))

    def overlap(self, other: Box) -> Box | None:
        corner = list(map(max, self.corner, other.corner))
        ends = (min(a + m, b + n) for a, m, b, n in zip(*self, *other))
        shape = [end - start for start, end in zip(corner, ends)]
        return Box(corner, shape) if all(size > 0 for size in shape) else None


def _cover(box: Box, start: int, stop: int, axis: int = 0) -> Iterator[Box]:
    """Yield, in order, the boxes that hold a range of a box's items. Earlier axes have size 1."""
    if axis == len(box.shape):
        yield box
        return
    row = math.prod(box.shape[axis + 1 :])
    while start < stop:
        index, skip = divmod(start, row)
        whole = 0 if skip else (stop - start) // row
        corner, shape = list(box.corner), list(box.shape)
        corner[axis], shape[axis] = corner[axis] + index, whole or 1
        count = whole * row or min(row - skip, stop - start)
        if whole:
            yield Box(corner, shape)
        else:
            yield from _cover(Box(corner, shape), skip, skip + count, axis + 1)
        start += count


def plan_shard(tensor: torch.Tensor) -> StorePlan:
    """Return a store with a tensor's items in row-major order, whatever its strides or device."""
    width, count = tensor.element_size(), tensor.numel()
    chunk_bytes = min(max(count * width // _CHUNKS_PER_SHARD, _SMALLEST_CHUNK_BYTES), CHUNK_BYTES)
    step = (chunk_bytes - chunk_bytes % ALIGNMENT) // width
    plain = _is_flat(tensor)
    pieces = []
    for start in range(0, count, step):
        size = min(step, count - start) * width
        data: Any = partial(_items, tensor, start, min(start + step, count))
        data = memory_at(tensor.data_ptr() + start * width, size, tensor) if plain else data
        pieces.append(Piece(size, data, NUMBER_WIDTHS[tensor.dtype]))
    return for_device(StorePlan(KIND, {}, count * width, pieces, True), tensor.device)


def _items(tensor: torch.Tensor, start: int, stop: int) -> Buffer:
    host, buffer = host_buffer((stop - start) * tensor.element_size(), tensor.device)
    whole, at = Box([0] * tensor.dim(), tensor.shape), 0
    for box in _cover(whole, start, stop):
        count = math.prod(box.shape)
        host.view(tensor.dtype)[at : at + count].view(box.shape).copy_(tensor[box.within(whole)])
        at += count
    return buffer


def is_row_major(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Whether boxes that tile a shape, laid end to end, are the whole tensor in row-major order."""
    return all(list(box.shape[1:]) == list(shape[1:]) for box in boxes)


def boxes_of(store: Store, view: View, dtype: torch.dtype) -> list[Box]:
    """Return a store's boxes, having checked that they tile the tensor and fill the chunks."""
    shape = [expect(size, int) for size in view["shape"]]
    whole = Box([0] * len(shape), shape)
    boxes = [Box(*box) for box in store.meta["boxes"]] if store.kind == KIND else [whole]
    check_tiling(boxes, shape)
    size = math.prod(shape) * dtype.itemsize
    require(size == store.nbytes, "the chunks do not add up to their tensor")
    return boxes


def check_tiling(boxes: list[Box], shape: list[int]) -> None:
    """Raise `ValueError` unless the boxes cover each item of a shape exactly once."""
    whole = Box([0] * len(shape), shape)
    for box in boxes:
        numbers = all(type(n) is int for n in (*box.corner, *box.shape))
        same_rank = len(box.corner) == len(box.shape) == len(shape)
        require(numbers and same_rank and box.overlap(whole) == box, "a box is outside its tensor")
    total = sum(math.prod(box.shape) for box in boxes)
    require(total == math.prod(shape), "the boxes do not add up to their tensor")
    require(len(boxes) < 2 or _tile(boxes, whole), "two boxes overlap")


def _tile(boxes: list[Box], whole: Box) -> bool:
    """Whether boxes cover each item exactly once, without comparing every pair of boxes.

    Map each coordinate of each axis to a random number. The volumes of boxes that tile still add up
    to the volume of the whole. For boxes that do not tile, the chance of that is about 2**-120.
    """
    place = cache(lambda axis, edge: secrets.randbelow(_PRIME))

    def volume(box: Box) -> int:
        product = 1
        for axis, (start, size) in enumerate(zip(*box)):
            product = product * (place(axis, start + size) - place(axis, start)) % _PRIME
        return product

    return sum(map(volume, boxes)) % _PRIME == volume(whole)


def box_reads(
    store: Store, boxes: list[Box], dtype: torch.dtype, wanted: Box, target: torch.Tensor
) -> Iterator[Read]:
    """Yield the reads that fill `target` with one box of a stored tensor."""
    require(list(target.shape) == list(wanted.shape), "a tensor has the wrong shape")
    chunks = iter(store.chunks)
    for box in boxes:
        start, count = 0, math.prod(box.shape)
        shift = _row_shift(box, wanted) if _is_flat(target) and target.dtype is dtype else None
        while start < count:
            chunk: Chunk = next(chunks)
            items, rest = divmod(chunk.size, dtype.itemsize)
            require(not rest and 0 < items <= count - start, "a chunk crosses the end of its box")
            if shift is not None and 0 <= start + shift <= target.numel() - items:
                address = target.data_ptr() + (start + shift) * dtype.itemsize
                yield Read(chunk, memory_at(address, chunk.size, target))
            elif box.overlap(wanted):
                held = list(_cover(box, start, start + items))
                if any(each.overlap(wanted) for each in held):
                    yield Read(chunk, then=partial(_scatter, held, dtype, wanted, target))
            start += items


def _row_shift(box: Box, wanted: Box) -> int | None:
    """If the boxes differ only on axis 0, return how many items after `wanted` `box` begins."""
    if not box.shape or any([*a[1:]] != [*b[1:]] for a, b in zip(box, wanted)):
        return None
    return (box.corner[0] - wanted.corner[0]) * math.prod(box.shape[1:])


def _is_flat(tensor: torch.Tensor) -> bool:
    """Whether a tensor's bytes in host memory are exactly the bytes that are stored."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device == CPU
    return plain and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _scatter(
    held: list[Box], dtype: torch.dtype, wanted: Box, target: torch.Tensor, data: memoryview
) -> None:
    items, at = torch.frombuffer(data, dtype=torch.uint8).view(dtype), 0
    for box in held:
        count = math.prod(box.shape)
        if common := box.overlap(wanted):
            source = items[at : at + count].view(box.shape)[common.within(box)]
            with torch.inference_mode(target.is_inference()):
                target[common.within(wanted)].copy_(source)
        at += count


def _open(store: Store, views: list[View], loader: Loader) -> Incoming:
    (view,) = views
    dtype = dense_dtype(constant(view["dtype"]))
    boxes = boxes_of(store, view, dtype)
    tensor = torch.empty(view["shape"], dtype=dtype, device=CPU)
    return Incoming(
        tensor, box_reads(store, boxes, dtype, Box([0] * tensor.dim(), tensor.shape), tensor)
    )


STORES = {KIND: _open}
RULES = kind_rules(torch_boxes=lambda loader, number: loader.fetched(loader.view(number), KIND))
