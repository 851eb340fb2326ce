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
    """Find one worker's share of the rows of several tables. No row goes to two workers.

    A worker's batches continue from one table into the next, so only its last batch can be short.

    Args:
        row_counts: The number of rows in each table.
        worker: This worker's number, from 0.
        workers: The number of workers.
        batch_size: The number of rows in a batch.
        even: If true, all workers get the same number of batches. For that, fewer than `workers`
            rows at the end may be left out. If false, every row goes to a worker.

    Returns:
        The worker's `(start, stop)` in each table.

    Raises:
        UsageError: An argument is not a whole number or is too small, or `worker` is not less than
            `workers`.
    """
    counts = [whole_number("a row count", count) for count in row_counts]
    worker, workers = whole_number("worker", worker), whole_number("workers", workers, 1)
    batch_size = whole_number("batch_size", batch_size, 1)
    if worker >= workers:
        raise UsageError(f"worker={worker} must be less than workers={workers}. The first is 0.")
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
