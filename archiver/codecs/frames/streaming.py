"""Write a frame store from a stream of batches, whose number of rows is not known in advance."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from archiver.codecs.frames.tiling import Rows, round_down
from archiver.container.format.records import View
from archiver.errors import CorruptArchiveError, UnpicklableError, printable


def regrouped(
    batches: Iterable[Any], weigh: Callable[[Any, Any], int], limit: int
) -> Iterator[list[Any]]:
    """Gather batches of Arrow or polars until they weigh about `limit` bytes.

    A group ends at a round row number, as in `tiling`, wherever its batches end. `weigh` gets a
    batch and the one before it in the group, or None.
    """
    held: list[Any] = []
    start = stop = size = 0
    for batch in batches:
        weight = weigh(batch, held[-1] if held else None)
        held.append(batch)
        stop, size = stop + len(batch), size + weight
        del batch
        if size >= limit:
            # No slice of a large batch is kept, since it would keep the whole batch in memory.
            step = 1 if weight >= limit else round_down((stop - start) * limit / size)
            start = stop - stop % step
            rest = _take_last(held, stop - start)
            yield held
            held, size = rest, sum(map(weigh, rest, [None, *rest]))
            del rest
    if held:
        yield held


def _take_last(batches: list[Any], rows: int) -> list[Any]:
    """Remove the last rows from a list of batches, and return them."""
    taken = []
    while rows:
        batch = batches.pop()
        if (kept := len(batch) - rows) > 0:
            batches.append(batch[:kept])
            batch = batch[kept:]
        taken.append(batch)
        rows -= len(batch)
    return taken[::-1]


def counted(source: object, view: View, batches: Iterable[Rows], url: str) -> Iterator[Rows]:
    """Yield the batches, count their rows in the view's shape, and explain a failure."""
    names = [name for name, _ in view.get("columns", ())]
    # The caller may have described a single column since, whose shape has one axis.
    view["shape"] = shape = [0, *view["shape"][1:]] if "shape" in view else [0, len(names)]
    try:
        for rows in batches:
            shape[0] += rows.length
            yield rows
            del rows
    except (CorruptArchiveError, MemoryError):
        raise
    except Exception as error:
        raise UnpicklableError(
            f"{url}: cannot save the {type(source).__name__} with the columns "
            f"{printable(names, 80)}, which failed after {shape[0]} rows: "
            f"{printable(error, 400).rstrip('.')}. Fix its source, and dump it again."
        ) from error
