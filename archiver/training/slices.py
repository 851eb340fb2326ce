"""Share the rows of a chain of tables among workers."""

from __future__ import annotations

from collections.abc import Iterable

from archiver.arguments import whole_number
from archiver.errors import UsageError
from archiver.names import public


@public("archiver.training")
def slice_rows(
    row_counts: Iterable[int], worker: int, workers: int, batch_size: int, *, even: bool = True
) -> list[tuple[int, int]]:
    """Return a worker's `(start, stop)` in each table. No row goes to two workers.

    A worker's batches run on from one table into the next, so only its last can be short. With
    `even`, all workers get the same number of batches, and fewer than `workers` rows at the end of
    the chain are left out. Without it, every row is given.
    """
    counts = [whole_number("a row count", count) for count in row_counts]
    worker, workers = whole_number("worker", worker), whole_number("workers", workers, 1)
    batch_size = whole_number("batch_size", batch_size, 1)
    if worker >= workers:
        raise UsageError(f"worker={worker} is not one of {workers} workers. They count from 0.")
    total = sum(counts)
    share, spare = divmod(total, workers)
    if even and share % batch_size == 0:  # One more row would begin one more batch.
        total -= spare

    def dealt(rows: int, first_workers: int) -> int:
        """Return how many of the chain's first rows the first workers get, if dealt like cards."""
        rounds, rest = divmod(min(rows, total), workers)
        return rounds * first_workers + min(rest, first_workers)

    slices, before = [], 0
    for count in counts:
        start, stop = (dealt(before + count, n) - dealt(before, n) for n in (worker, worker + 1))
        slices.append((start, stop))
        before += count
    return slices
