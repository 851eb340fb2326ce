"""Load an SFrame or an SArray into pandas."""

from __future__ import annotations

import importlib.util
from typing import Any

from archiver.pickling.formats.graphlab import cells
from archiver.pickling.formats.graphlab.blocks import Cells
from archiver.pickling.formats.graphlab.files import Files
from archiver.pickling.formats.graphlab.indexes import Table
from archiver.pickling.formats.graphlab.segments import Segments, missing_extra


def load(files: Files, table: Table) -> Any:
    if importlib.util.find_spec("pandas") is None:
        raise missing_extra(files.url, "pandas")
    segments = Segments(files)
    found = {label: list(segments.blocks(column)) for label, column in table.columns.items()}
    pieces: dict[Any, list[Cells]] = {label: [None] * len(each) for label, each in found.items()}
    places = [(block, label, n) for label, each in found.items() for n, block in enumerate(each)]
    # The columns' blocks are interleaved, so this order reads each file once, from front to back.
    places.sort(key=lambda place: (place[0].run.file or "", place[0].offset))
    for block, label, number in places:
        pieces[label][number] = segments.cells(block)
    columns = (cells.joined(pieces.pop(label), c.type) for label, c in table.columns.items())
    return cells.pandas_object(columns, None if table.is_array else table.columns)
