"""The four kinds of feature, as NumPy arrays for a run of rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from archiver.names import public


@public("archiver.training")
@dataclass
class DenseData:
    """A vector a row: `values` has the shape (rows, width)."""

    name: str
    values: NDArray[Any]


@public("archiver.training")
@dataclass
class SparseData:
    """A bag of ids a row: `lengths` says how many of `values`, and of `weights`, each row has."""

    name: str
    values: NDArray[Any]
    lengths: NDArray[Any]
    weights: NDArray[Any] | None = None


@public("archiver.training")
@dataclass
class SequenceSparseData:
    """Bags in sequence: `seq_lengths` counts a row's bags, and `key_lengths` a bag's ids."""

    name: str
    values: NDArray[Any]
    key_lengths: NDArray[Any]
    seq_lengths: NDArray[Any]


@public("archiver.training")
@dataclass
class SequenceDenseData:
    """A sequence of vectors a row: `seq_lengths` says how many rows of `values` each has."""

    name: str
    values: NDArray[Any]
    seq_lengths: NDArray[Any]


KINDS: dict[str, type] = {
    "dense": DenseData,
    "sparse": SparseData,
    "sequence_sparse": SequenceSparseData,
    "sequence_dense": SequenceDenseData,
}
