"""A `Batch` and its containers in an archive. They load with no trust."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import torch

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule, expect, instance, kind_rules
from archiver.codecs.core.saver import Saver
from archiver.training.batch import HOLDERS, Batch
from archiver.training.keyed import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from archiver.training.reserves import Reserves

_FIELDS = Batch.__dataclass_fields__.keys()


def _reduce_batch(batch: Batch, saver: Saver) -> Any:
    """Leave a subclass, or a batch whose fields have unexpected types, to ordinary pickling."""
    is_plain = type(batch) is Batch and _are_fields(vars(batch))
    return (kinds.training_batch, (), dict(vars(batch))) if is_plain else NotImplemented


def _are_fields(state: dict[str, Any]) -> bool:
    return (
        state.keys() == _FIELDS
        and all(type(state[name]) is dict for name in HOLDERS)
        and all(isinstance(v, cls) for name, cls in HOLDERS.items() for v in state[name].values())
        and isinstance(state["reserves"], Reserves)
        and type(state["tile_size"]) is int
    )


def _reduce_keyed(keyed: KeyedTensor, saver: Saver) -> Any:
    args = keyed.keys(), keyed.length_per_key(), keyed.values()
    return (kinds.training_keyed, args) if type(keyed) is KeyedTensor else NotImplemented


def _reduce_jagged(jagged: Any, saver: Saver) -> Any:
    tensors = jagged.values(), jagged.lengths(), jagged.weights_or_none()
    if type(jagged) is KeyedJaggedTensor:
        return kinds.training_keyed_jagged, (jagged.keys(), jagged.length_per_key(), *tensors)
    return (kinds.training_jagged, tensors) if type(jagged) is JaggedTensor else NotImplemented


def _reduce_reserves(reserves: Reserves, saver: Saver) -> Any:
    is_plain = type(reserves) is Reserves
    return (kinds.training_reserves, (reserves.get(),)) if is_plain else NotImplemented


def _set_fields(loader: Loader, batch: Batch, state: Any) -> Batch:
    """The fields are saved as state, so that an outline shows them by name."""
    require(_are_fields(expect(state, dict)), "a batch has the wrong fields")
    vars(batch).update(state)
    return batch


def _check_keys(keys: Any, counts: Any, total: int) -> None:
    require(len(expect(keys, list)) == len(expect(counts, list)), "keys and lengths differ")
    require(len({expect(key, str) for key in keys}) == len(keys), "a key is repeated")
    require(all(expect(n, int) >= 0 for n in counts) and sum(counts) == total, "bad lengths")


def _check_jagged(values: Any, lengths: Any, weights: Any, counts: list[int]) -> None:
    """Check the lengths: an embedding's kernel may trust them, and read past the values."""
    is_whole = instance(lengths, torch.Tensor).dtype in (torch.int32, torch.int64)
    require(is_whole and lengths.dim() == 1 and lengths.is_contiguous(), "bad lengths")
    require(counts and not len(lengths) % len(counts) and not lengths.is_neg(), "bad lengths")
    require(
        weights is None or instance(weights, torch.Tensor).shape == (len(values),), "bad weights"
    )
    if not lengths.is_meta:
        # As floats, whose sum cannot wrap around.
        rows = lengths.cpu().double().reshape(len(counts), len(lengths) // len(counts))
        require(not (rows < 0).any() and rows.sum(1).tolist() == counts, "bad lengths")


def _build_keyed(loader: Loader, keys: Any, widths: Any, values: Any) -> KeyedTensor:
    require(instance(values, torch.Tensor).dim() == 2, "dense values are not a matrix")
    _check_keys(keys, widths, values.shape[1])
    return KeyedTensor(keys, widths, values)


def _build_jagged(loader: Loader, values: Any, lengths: Any, weights: Any) -> JaggedTensor:
    _check_jagged(values, lengths, weights, [len(instance(values, torch.Tensor))])
    return JaggedTensor(values, lengths, weights)


def _build_keyed_jagged(
    loader: Loader, keys: Any, counts: Any, values: Any, lengths: Any, weights: Any
) -> KeyedJaggedTensor:
    _check_keys(keys, counts, len(instance(values, torch.Tensor)))
    _check_jagged(values, lengths, weights, counts)
    return KeyedJaggedTensor(keys, counts, values, lengths, weights)


REDUCERS = {
    Batch: _reduce_batch,
    KeyedTensor: _reduce_keyed,
    JaggedTensor: _reduce_jagged,
    KeyedJaggedTensor: _reduce_jagged,
    Reserves: _reduce_reserves,
}
RULES = {
    **kind_rules(
        training_keyed=_build_keyed,
        training_jagged=_build_jagged,
        training_keyed_jagged=_build_keyed_jagged,
        training_reserves=lambda loader, rows: Reserves(expect(rows, pa.RecordBatch, type(None))),
    ),
    f"{kinds.PREFIX}training_batch": Rule(lambda loader: Batch(), set_state=_set_fields),
}
