"""Hash a value so that ranks can compare it. Unlike a pickle, equal values give equal bytes."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import cloudpickle
import torch
import xxhash

from archiver.checkpoints.per_rank import PerRank
from archiver.codecs.torch import boxes, ranks
from archiver.codecs.torch.memory import as_bytes


def is_dense(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_special = value.is_quantized or value.is_nested or value.is_meta
    return value.layout is torch.strided and not is_special


def digest(value: Any) -> bytes:
    if is_dense(value):
        return tensor_digest(value.detach())
    hasher = xxhash.xxh3_128()
    if type(value) in (int, float, bool, type(None)):
        hasher.update(repr(value).encode())
    else:
        _Pickler(SimpleNamespace(write=lambda data: hasher.update(_flat(data))), 5).dump(value)
    return hasher.digest()


def _flat(data: Any) -> Any:
    return data if isinstance(data, bytes | bytearray) else data.raw()


def tensor_digest(tensor: torch.Tensor) -> bytes:
    """The device and the strides do not count."""
    hasher = xxhash.xxh3_128(f"{tensor.dtype} {tensor.shape}".encode())
    for piece in boxes.plan_shard(tensor).pieces:
        hasher.update(piece.produce())  # type: ignore[arg-type]
    return hasher.digest()


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, obj: Any) -> Any:
        """Replace what pickles differently from one process to the next."""
        if type(obj) is str:  # Whether two equal strings are one object is a matter of chance.
            return bytearray(obj, "utf-8", "surrogatepass")
        if type(obj) in (set, frozenset):
            return sorted(map(digest, obj))
        if isinstance(obj, type):
            return [obj.__module__, obj.__qualname__]
        if isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            return [digest(as_bytes(getattr(obj, "_untyped_storage", obj)))]
        if isinstance(obj, PerRank) or ranks.is_distributed(obj):
            what = "PerRank" if isinstance(obj, PerRank) else "distributed tensor"
            raise TypeError(f"it holds a {what}, which must be in dicts and lists only")
        return [digest(obj)] if is_dense(obj) else None
