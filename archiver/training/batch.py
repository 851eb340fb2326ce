"""`Batch`: the tensors of one training step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from archiver.names import public
from archiver.training.keyed import Change, JaggedTensor, KeyedJaggedTensor, KeyedTensor, Movable
from archiver.training.reserves import Reserves


@public("archiver.training")
@dataclass(eq=False)
class Batch(Movable):
    """The first three fields go by group, and the next three by name.

    A sequence of bags has its ids in `sparse_features`, with each row's count of ids as the length.
    In `sequence_mulval_lengths`, its values are the bags' sizes, and its lengths count the bags.
    """

    dense_features: dict[str, KeyedTensor] = field(default_factory=dict)
    sparse_features: dict[str, KeyedJaggedTensor] = field(default_factory=dict)
    sequence_mulval_lengths: dict[str, KeyedJaggedTensor] = field(default_factory=dict)
    sequence_dense_features: dict[str, JaggedTensor] = field(default_factory=dict)
    labels: dict[str, torch.Tensor] = field(default_factory=dict)
    sample_weights: dict[str, torch.Tensor] = field(default_factory=dict)
    reserves: Reserves = field(default_factory=Reserves)
    tile_size: int = -1

    def to_dict(self, sparse_dtype: torch.dtype | None = None) -> dict[str, torch.Tensor]:
        """Return every tensor under a flat name. `sparse_dtype` casts ids and their lengths."""

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if sparse_dtype is None else tensor.to(sparse_dtype)

        flat = {f"{name}.values": values for name, values in _by_name(self.dense_features)}
        for name, ids in _by_name(self.sparse_features):
            flat[f"{name}.values"] = cast(ids.values())
            flat[f"{name}.lengths"] = cast(ids.lengths())
            if ids.weights_or_none() is not None:
                flat[f"{name}.weights"] = ids.weights()
        for name, bags in _by_name(self.sequence_mulval_lengths):
            flat[f"{name}.key_lengths"] = cast(bags.values())
            flat[f"{name}.lengths"] = cast(bags.lengths())
        for name, vectors in self.sequence_dense_features.items():
            flat[f"{name}.values"] = vectors.values()
            flat[f"{name}.lengths"] = vectors.lengths()
        flat |= self.labels | self.sample_weights
        if self.tile_size > 0:
            flat["batch_size"] = torch.tensor(self.tile_size, dtype=torch.int64)
        return flat

    def _map(self, change: Change) -> Batch:
        def each(held: Mapping[str, Any]) -> dict[str, Any]:
            return {
                name: value._map(change) if isinstance(value, Movable) else change(value)
                for name, value in held.items()
            }

        changed: dict[str, Any] = {name: each(getattr(self, name)) for name in HOLDERS}
        return replace(self, **changed)


HOLDERS: dict[str, type] = {
    "dense_features": KeyedTensor,
    "sparse_features": KeyedJaggedTensor,
    "sequence_mulval_lengths": KeyedJaggedTensor,
    "sequence_dense_features": JaggedTensor,
    "labels": torch.Tensor,
    "sample_weights": torch.Tensor,
}
"""The fields that are dicts, and what each holds."""


def _by_name(groups: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [item for keyed in groups.values() for item in keyed.to_dict().items()]
