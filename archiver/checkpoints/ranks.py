"""`Ranks`: the processes that share a `Checkpoints`. This base class is one process alone."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class Ranks:
    """Inside a `call`, every rank calls `gather` and `scatter` alternately, `gather` first.

    Rank 0 decides: it lists the steps, commits them and removes them.
    """

    rank, size = 0, 1

    def call(self, name: str) -> AbstractContextManager[object]:
        """Return a block that ends when it has ended on all ranks, or else raises on all."""
        return nullcontext()

    def gather(self, value: Any = None) -> list[Any]:
        """Return the value of every rank on rank 0, and an empty list on the others."""
        return [value]

    def scatter(self, values: Sequence[Any]) -> Any:
        """Return this rank's item of the values that rank 0 has passed."""
        return values[0]

    def broadcast(self, value: Any) -> Any:
        """A `scatter` that gives every rank the value of rank 0."""
        return self.scatter([value] * self.size)
