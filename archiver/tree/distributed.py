"""Describe torch's DTensor and ShardedTensor from the stream, without torch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from archiver.checks import require
from archiver.codecs.core.rules import expect
from archiver.pickling.load.contents import Contents
from archiver.pickling.parse.graph import Call, Symbol, reachable
from archiver.tree import members
from archiver.tree.arrays import unwrapped
from archiver.tree.node import Node

_REBUILD_WRAPPER = "torch._utils._rebuild_wrapper_subclass"
_REBUILD = "torch._tensor._rebuild_from_type_v2"
_SHARDED_METADATA = ".ShardedTensorMetadata"


class Shard(NamedTuple):
    """Both are None where the writer did not record them, as `torch.save` does not."""

    rank: int | None
    world_size: int | None


class Distributed(NamedTuple):
    type: str
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    pieces: list[Node]
    """The tensors that the writing process held."""
    shard: Shard | None
    """None if the pieces are all of the tensor."""


def distributed_of(node: Node) -> Distributed | None:
    """Return None for any value but a distributed tensor."""
    if type(raw := node.raw) is not Call or raw.name != _REBUILD:
        return None
    with suppress(ValueError, TypeError, LookupError):  # Loading will say what is wrong with it.
        rebuild, cls, args, state = raw.args
        require(expect(rebuild, Symbol).name == _REBUILD_WRAPPER, "not a wrapper")
        size = args[2].args[0] if type(args[2]) is Call else args[2]  # It may be a `torch.Size`.
        shape = tuple(_count(each) for each in expect(size, tuple))
        held, is_partial = _held(expect(state, tuple))
        pieces = [node.at(each) for each in held]
        shard = _recorded(raw)
        if shard is None and (is_partial or _lacks_items(pieces, shape)):
            shard = Shard(None, None)
        return Distributed(expect(cls, Symbol).name or "torch.Tensor", shape, pieces, shard)
    return None


def _count(value: Any) -> int:
    require(0 <= expect(value, int) < 2**63, "not a count")
    return value


def _held(state: tuple[Any, ...]) -> tuple[list[Any], bool]:
    """Return the local tensors, and whether they are only one term of a sum over the ranks."""
    if members.type_name(state[1]).endswith(_SHARDED_METADATA):
        return [dict(members.state_of(each))["tensor"] for each in expect(state[0], list)], False
    slots = expect(state[1], dict)
    placements = expect(dict(members.state_of(slots["_spec"]))["placements"], tuple)
    is_partial = any(members.type_name(each).endswith("Partial") for each in placements)
    return [slots["_local_tensor"]], is_partial


def _recorded(raw: Call) -> Shard | None:
    for _, state in raw.states:
        if type(state) is dict and "shard" in state:
            return Shard(*(_count(expect(state["shard"], dict)[key]) for key in Shard._fields))
    return None


def _lacks_items(pieces: list[Node], shape: tuple[int, ...]) -> bool:
    if any(unwrapped(piece).view.get("device") == "meta" for piece in pieces):
        return False
    shapes: list[Any] = [piece.shape for piece in pieces]
    return None not in shapes and sum(map(math.prod, shapes)) < math.prod(shape)


def may_hold_shards(contents: Contents) -> bool:
    """A quick check, which needs only the manifest."""
    return contents.manifest is None or _REBUILD_WRAPPER in contents.manifest.content.names


def shards_under(roots: Sequence[Node]) -> list[dict[str, int | None]]:
    """Count the tensors that are only a shard, for each rank, as JSON values."""
    if not roots or not may_hold_shards(roots[0].contents):
        return []
    nodes = reachable([root.raw for root in roots])
    tensors = (distributed_of(roots[0].at(raw)) for raw in nodes if raw.name == _REBUILD)
    counts = Counter(tensor.shard for tensor in tensors if tensor and tensor.shard)
    return [{**shard._asdict(), "tensors": count} for shard, count in counts.items()]
