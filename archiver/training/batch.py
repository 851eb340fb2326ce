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
    """The tensors of one training step, as `BatchReader` yields them.

    A batch can be dumped, and it loads with no trust.

    Attributes:
        dense_features: A `KeyedTensor` for each group of dense features.
        sparse_features: A `KeyedJaggedTensor` for each group of sparse features. For a sequence of
            lists of ids, it has all the ids of a row as one list.
        sequence_mulval_lengths: A `KeyedJaggedTensor` for each group of such sequences. Its values
            are the sizes of the inner lists, and its lengths count the lists of each row.
        sequence_dense_features: A `JaggedTensor` of vectors for each such feature, by name.
        labels: A tensor for each label column, by name.
        sample_weights: A tensor for each column of sample weights, by name.
        reserves: The columns that are passed on as Arrow. Call its `get()`.
        tile_size: It is -1 unless you set it. See `to_dict`.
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
        """Return all tensors in one flat dict, under the names that TorchEasyRec uses.

        Args:
            sparse_dtype: If given, ids and their lengths are cast to it. Weights are never cast.

        Returns:
            For a feature `x`, those of `x.values`, `x.lengths`, `x.weights` and `x.key_lengths`
            that it has. Labels and sample weights have their own names. If `tile_size` is above 0,
            it is included as `batch_size`.
        """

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
