"""Distributed tensors, of which one process holds only its own rank's shard.

They are saved as torch pickles them, followed by a record of the rank. The record is a key in the
state of `torch_attributes`, and readers that do not know that key ignore it.
"""

from __future__ import annotations

import copyreg
import math
import sys
import warnings
import weakref
from contextlib import suppress
from typing import Any, TypedDict

import torch
import torch.distributed as dist

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect
from archiver.codecs.core.saver import Saver

_PROTOCOL = 5
_warned: weakref.WeakSet[Loader] = weakref.WeakSet()


class ShardRecord(TypedDict):
    rank: int
    world_size: int
    replicas: list[int]
    """The other ranks that hold the same shard."""


def _is_instance(tensor: Any, module: str, name: str) -> bool:
    """Like `isinstance`, without importing the module, which is slow."""
    return isinstance(tensor, getattr(sys.modules.get(module), name, ()))


def _is_dtensor(tensor: Any) -> bool:
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def _is_sharded_tensor(tensor: Any) -> bool:
    return _is_instance(tensor, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def is_distributed(tensor: Any) -> bool:
    return _is_dtensor(tensor) or _is_sharded_tensor(tensor)


def _this_rank() -> tuple[int, int] | None:
    """Return the rank and the world size, or None if there is no process group."""
    has_group = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if has_group else None


def shard_of(tensor: Any) -> ShardRecord | None:
    """Return which shard a distributed tensor holds, or None if it holds all of its data."""
    rank, world_size = _this_rank() or (0, 1)
    record = ShardRecord(rank=rank, world_size=world_size, replicas=[])
    if _is_sharded_tensor(tensor):
        is_whole = len(tensor.local_shards()) == len(tensor.metadata().shards_metadata)
        return None if is_whole else record
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:  # This rank is not in the mesh.
        return record
    is_split = [n > 1 and not each.is_replicate() for each, n in zip(tensor.placements, mesh.shape)]
    if not any(is_split):
        return None
    # Ask the mesh for the rank, because the tensor may have been loaded from another rank's file.
    # A slice of a larger mesh cannot list its ranks in a process that is not one of them.
    with suppress(RuntimeError, ValueError):
        ranks = mesh.mesh
        record["rank"] = int(ranks[tuple(coordinate)])
        same = ranks[tuple(at if split else slice(None) for at, split in zip(coordinate, is_split))]
        record["replicas"] = [each for each in same.flatten().tolist() if each != record["rank"]]
    record["world_size"] = max(world_size, mesh.size(), record["rank"] + 1)
    return record


def whole_tensor(tensor: Any) -> Any:
    """Return the plain tensor inside a distributed one that is no shard, or None if it is split."""
    if _is_dtensor(tensor):
        return tensor.to_local()
    pieces = tensor.local_shards()
    return pieces[0].tensor if len(pieces) == 1 else None


LocalShard = tuple[list[int], torch.Tensor]
"""A shard's corner in the whole tensor, and its data."""


def local_shards(tensor: Any) -> list[LocalShard]:
    """Return the shards of a tensor that this rank holds, if not empty. A plain tensor is one.

    Raises:
        ValueError: They are not boxes of the whole tensor. The message says what to do.
    """
    if _is_sharded_tensor(tensor):
        found = [(list(s.metadata.shard_offsets), s.tensor.detach()) for s in tensor.local_shards()]
    elif _is_dtensor(tensor):
        found = _local_box(tensor)
    else:
        found = [([0] * tensor.dim(), tensor)]
    has_data = not any(local.is_meta for _, local in found)
    require(has_data, "it is on the meta device. Give it memory first, as to_empty() does")
    return [(corner, local) for corner, local in found if local.numel()]


def _cuts(tensor: Any) -> list[tuple[int, int]]:
    """Return the splits of a DTensor in their order, as an axis of the mesh and one of its own."""
    placements, counts = tensor.placements, tensor.device_mesh.shape
    cuts: list[tuple[int, int]] = []
    last: list[tuple[int, int]] = []
    for index, each in enumerate(placements):
        if each.is_replicate():
            continue
        is_box = not each.is_partial() and hasattr(each, "dim")
        # FSDP2 on top of tensor parallelism splits what the later axes of the mesh have left.
        if factor := getattr(each, "split_factor", None):
            later = zip(placements[index + 1 :], counts[index + 1 :])
            is_box = factor == math.prod(n for p, n in later if getattr(p, "dim", None) == each.dim)
        require(is_box, f"its placement is {each!r}. Redistribute it to Shard or Replicate")
        (last if factor else cuts).append((index, each.dim))
    return cuts + last[::-1]


def _local_box(tensor: Any) -> list[LocalShard]:
    mesh, cuts = tensor.device_mesh, _cuts(tensor)
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    shape, corner = list(tensor.shape), [0] * tensor.dim()
    for index, axis in cuts:
        size = -(-shape[axis] // mesh.shape[index])  # As `torch.chunk` splits.
        start = min(size * coordinate[index], shape[axis])
        corner[axis], shape[axis] = corner[axis] + start, min(size, shape[axis] - start)
    with torch.no_grad():
        local = tensor.to_local()
    local = (local.wait() if hasattr(local, "wait") else local).detach()
    require(
        list(local.shape) == shape or not (local.numel() or math.prod(shape)),
        f"its shard has the shape {list(local.shape)}, and its placements give {shape}. "
        "Pass shape= and stride= to DTensor.from_local",
    )
    return [(corner, local)]


def has_replicas(tensor: Any) -> bool:
    """Whether other ranks hold the same shard of a distributed tensor as this one."""
    axes = zip(tensor.placements, tensor.device_mesh.shape) if _is_dtensor(tensor) else ()
    return any(each.is_replicate() and count > 1 for each, count in axes)


class _Shards:
    """The shards that one dump has met."""

    def __init__(self) -> None:
        self._by_layout: dict[Any, ShardRecord | None] = {}

    def add(self, tensor: Any) -> ShardRecord | None:
        """Tensors with the same mesh and placements share one record, which is pickled once."""
        key = (id(tensor.device_mesh), *tensor.placements) if _is_dtensor(tensor) else id(tensor)
        if key not in self._by_layout:
            self._by_layout[key] = shard_of(tensor)
        return self._by_layout[key]

    def plan(self, saver: Saver) -> None:
        if record := next(filter(None, self._by_layout.values()), None):
            warnings.warn(
                f"{saver.url}: this saves only the shard of {_named(record)}, not whole tensors. "
                "That is right only if every rank saves to a path of its own. For one archive of "
                "the whole model, save on every rank with Checkpoints(path, process_group=...) or "
                "archiver.checkpoints.distributed.Writer, or gather the tensors first, as "
                "full_tensor() does.",
                stacklevel=2,
            )


def reduce_distributed(tensor: Any, saver: Saver) -> Any:
    is_meta = _is_dtensor(tensor) and tensor.is_meta  # No rank has any data.
    record = None if is_meta else saver.collector(_Shards).add(tensor)
    has_own_way = type(tensor).__reduce_ex__ is not torch.Tensor.__reduce_ex__
    if record is None or has_own_way or type(tensor) in copyreg.dispatch_table:
        return NotImplemented
    rebuild, args = tensor.__reduce_ex__(_PROTOCOL)
    return rebuild, args, {"shard": record}, None, None, kinds.torch_attributes


def check_loaded(loader: Loader, record: Any) -> None:
    """Warn, once for each load, of a shard that is not this process's own."""
    rank, world_size = (expect(expect(record, dict)[key], int) for key in ("rank", "world_size"))
    here = _this_rank()
    is_own = here and here[1] == world_size and here[0] in (rank, *expect(record["replicas"], list))
    if is_own or loader in _warned:
        return
    _warned.add(loader)
    process = f"is rank {here[0]} of {here[1]}" if here else "is in no process group"
    warnings.warn(
        f"{loader.url}: this holds only the shard of {_named(record)}, and this process {process}. "
        "Load on each rank the archive that it saved. To load with other ranks, save with "
        "Checkpoints(path, process_group=...).",
        stacklevel=2,
    )


def _named(record: ShardRecord) -> str:
    return f"rank {record['rank']} of {record['world_size']}"
