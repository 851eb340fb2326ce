"""A tensor whose shards other processes have already written."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch

from archiver import kinds
from archiver.codecs.core.saver import Saver
from archiver.codecs.torch import boxes
from archiver.codecs.torch.boxes import Box
from archiver.codecs.torch.values import NAMES
from archiver.container.format.records import Chunk, Store, View
from archiver.container.write.remote import RemoteParts
from archiver.container.write.unordered import UnorderedPlan, UnorderedWriter


class Shard(NamedTuple):
    box: Box
    written: RemoteParts


class ShardedTensor:
    """A placeholder for a tensor in the object that is dumped. It loads as the whole tensor.

    Raises:
        ValueError: The shards do not cover the tensor exactly once.
    """

    def __init__(self, shape: list[int], dtype: torch.dtype, shards: list[Shard]) -> None:
        self.shards = sorted((each for each in shards if each.written.chunks), key=lambda s: s.box)
        self.boxes = [shard.box for shard in self.shards]
        self.view: View = {"dtype": NAMES[dtype], "shape": shape, "itemsize": dtype.itemsize}
        chunks = [chunk for shard in self.shards for chunk in shard.written.chunks]
        boxes.boxes_of(Store(boxes.KIND, {"boxes": self.boxes}, chunks), self.view, dtype)


def _adopt(shards: list[Shard], writer: UnorderedWriter) -> list[Chunk]:
    return [chunk for shard in shards for chunk in writer.adopt(shard.written)]


def _reduce(tensor: ShardedTensor, saver: Saver) -> Any:
    view, adopt = tensor.view, partial(_adopt, tensor.shards)
    kind, plan = kinds.torch_boxes, UnorderedPlan(boxes.KIND, {"boxes": tensor.boxes}, adopt)
    if boxes.is_row_major(tensor.boxes, view["shape"]):
        strides = torch.empty(view["shape"], device="meta").stride()
        view["offset"], view["strides"] = 0, [step * view["itemsize"] for step in strides]
        kind, plan = kinds.torch_tensor, UnorderedPlan("torch", {}, adopt)
    view["store"] = saver.add_store(plan)
    return kind, (saver.add_view(view),)


REDUCERS = {ShardedTensor: _reduce}
