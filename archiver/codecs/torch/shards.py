"""A tensor whose shards the ranks write themselves."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.saver import Saver
from archiver.codecs.torch import boxes
from archiver.codecs.torch.boxes import Box
from archiver.codecs.torch.values import NAMES
from archiver.container.format.records import Chunk, View
from archiver.container.write.remote import RemoteParts
from archiver.container.write.unordered import UnorderedPlan, UnorderedWriter


class ShardedTensor:
    """A placeholder for a tensor in the object that is dumped. It loads as the whole tensor.

    Each shard must be added before the dump is written, which may be after it is planned.

    Raises:
        ValueError: The shards do not cover the tensor exactly once.
    """

    def __init__(self, shape: list[int], dtype: torch.dtype, shards: Iterable[Box]) -> None:
        self.boxes = sorted(Box([*box.corner], [*box.shape]) for box in shards)
        boxes.check_tiling(self.boxes, shape)
        self.view: View = {"dtype": NAMES[dtype], "shape": shape, "itemsize": dtype.itemsize}
        self._written: dict[tuple[int, ...], RemoteParts] = {}

    def add(self, box: Box, written: RemoteParts) -> None:
        size = sum(chunk.size for chunk in written.chunks)
        require(size == math.prod(box.shape) * self.view["itemsize"], "a shard has the wrong size")
        self._written[tuple(box.corner)] = written

    def adopt(self, writer: UnorderedWriter) -> list[Chunk]:
        shards = (self._written[tuple(box.corner)] for box in self.boxes)
        return [chunk for written in shards for chunk in writer.adopt(written)]


def _reduce(tensor: ShardedTensor, saver: Saver) -> Any:
    view, adopt = tensor.view, tensor.adopt
    kind, plan = kinds.torch_boxes, UnorderedPlan(boxes.KIND, {"boxes": tensor.boxes}, adopt)
    if boxes.is_row_major(tensor.boxes, view["shape"]):
        strides = torch.empty(view["shape"], device="meta").stride()
        view["offset"], view["strides"] = 0, [step * view["itemsize"] for step in strides]
        kind, plan = kinds.torch_tensor, UnorderedPlan("torch", {}, adopt)
    view["store"] = saver.add_store(plan)
    return kind, (saver.add_view(view),)


REDUCERS = {ShardedTensor: _reduce}
