"""The four kinds of feature. Each holds the NumPy arrays for a range of rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from archiver.names import public


@public("archiver.training")
@dataclass
class DenseData:
    """The feature kind `"dense"`: each row is a vector of the same width.

    Attributes:
        name: The feature's name.
        values: The vectors, with the shape `(rows, width)`.
    """

    name: str
    values: NDArray[Any]


@public("archiver.training")
@dataclass
class SparseData:
    """The feature kind `"sparse"`: each row is a list of ids, which may have weights.

    Attributes:
        name: The feature's name.
        values: The ids of all rows, one row after another.
        lengths: The number of ids in each row.
        weights: A weight for each id, or None.
    """

    name: str
    values: NDArray[Any]
    lengths: NDArray[Any]
    weights: NDArray[Any] | None = None


@public("archiver.training")
@dataclass
class SequenceSparseData:
    """The feature kind `"sequence_sparse"`: each row is a sequence of lists of ids.

    Attributes:
        name: The feature's name.
        values: The ids of all lists, one list after another.
        key_lengths: The number of ids in each list.
        seq_lengths: The number of lists in each row.
    """

    name: str
    values: NDArray[Any]
    key_lengths: NDArray[Any]
    seq_lengths: NDArray[Any]


@public("archiver.training")
@dataclass
class SequenceDenseData:
    """The feature kind `"sequence_dense"`: each row is a sequence of vectors of the same width.

    Attributes:
        name: The feature's name.
        values: The vectors of all rows, with the shape `(vectors, width)`.
        seq_lengths: The number of vectors in each row.
    """

    name: str
    values: NDArray[Any]
    seq_lengths: NDArray[Any]


KINDS: dict[str, type] = {
    "dense": DenseData,
    "sparse": SparseData,
    "sequence_sparse": SequenceSparseData,
    "sequence_dense": SequenceDenseData,
}
