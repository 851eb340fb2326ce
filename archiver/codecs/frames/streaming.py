"""Feed a frame store from a source whose rows are not known until they are read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from archiver.codecs.frames.writing import Rows
from archiver.container.format.records import View
from archiver.errors import CorruptArchiveError, UnpicklableError, printable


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
            f"{printable(error, 400).rstrip('.')}. Mend its source, and dump it again."
        ) from error
