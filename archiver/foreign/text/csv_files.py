"""Read CSV and TSV, also untidy files, in two passes: one to choose the types, one to convert.

Arrow's reader splits a regular file into cells. Other files go to the standard `csv` module, which
is slower, but can handle irregular rows one by one and report their line numbers.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from archiver.arguments import argument
from archiver.errors import UsageError, shown
from archiver.foreign.notes import counted, note
from archiver.foreign.text import csv_types
from archiver.foreign.text.csv_layout import Layout, layout_of, stray_quote
from archiver.foreign.text.options import TextOptions
from archiver.foreign.text.text_files import undecodable

_BLOCK_BYTES = 1 << 20
_MAX_CELL_CHARACTERS = 16 << 20

_Cells = list[Any]
"""A batch of rows, as one Arrow string array for each column."""


def read(path: str, url: str, options: TextOptions, likely_delimiter: str) -> pa.RecordBatchReader:
    with _python_reader(url):
        layout = layout_of(path, url, options, likely_delimiter)
    names = _unique_names(layout.names, url)
    python_batches = partial(_read_with_python, path, url, layout, options.pad)
    # With one column, an empty line may be a missing value, and Arrow would not count it.
    is_regular = not layout.is_spaced and len(names) > 1 and layout.delimiter.isascii()
    read_cells: Callable[[], Iterator[_Cells]] = (
        partial(_read_with_arrow, path, layout) if is_regular else python_batches
    )
    try:
        stats = _FileStats(read_cells(), names, options)
    except pa.ArrowInvalid:
        stats = _FileStats((read_cells := python_batches)(), names, options)
    if read_cells is not python_batches and (
        stats.has_line_breaks or _has_stray_quote(path, layout)
    ):
        for _ in python_batches():  # Raises at a stray quote, where Arrow would merge rows.
            pass
    if stats.blank_rows:
        note(url, f"left out {counted(stats.blank_rows, 'blank row')}.")
    kept = [
        n
        for n, column in enumerate(stats.columns)
        if layout.names[n] or not column.is_empty or column.name in options.text
    ]
    columns = [stats.columns[number] for number in kept]
    converts = csv_types.conversions(columns, url, options.decimal, layout.delimiter)
    types = [convert(pa.array([], pa.string())).type for convert in converts]
    schema = pa.schema(zip((column.name for column in columns), types))

    def batches() -> Iterator[pa.RecordBatch]:
        for cells in map(_without_blank_rows, read_cells()):
            arrays = [convert(cells[number]) for number, convert in zip(kept, converts)]
            yield pa.RecordBatch.from_arrays(arrays, schema=schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


def _has_stray_quote(path: str, layout: Layout) -> bool:
    """Whether there is a quote in the middle of a cell, or the file ends inside a quoted cell.

    Arrow reads `"Hi" she said` as `Hi she said`, and a last cell `"Hi, sh` as `Hi, sh`.
    """
    if not layout.quote:
        return False
    other = b'[^"\r\n%s]' % re.escape(layout.delimiter.encode())
    pattern, last = re.compile(b'"(?<=%s")%s' % (other, other)), b""
    with open(path, "rb") as file:
        file.seek(layout.bytes_before)
        while block := file.read(_BLOCK_BYTES):
            if pattern.search(last + block):
                return True
            last = block[-2:]
        file.seek(max(file.tell() - 2 * _BLOCK_BYTES, layout.bytes_before))  # Arrow's longest row.
        last_lines = file.read().rstrip().splitlines()[-1:]
    try:
        list(layout.reader(line.decode(errors="replace") for line in last_lines))
    except csv.Error:
        return True
    return False


class _FileStats:
    """What the first pass finds: the types that fit each column, blank rows and line breaks."""

    def __init__(self, pieces: Iterator[_Cells], names: list[str], options: TextOptions) -> None:
        self.columns = [csv_types.Column(name, as_text=name in options.text) for name in names]
        self.blank_rows, self.has_line_breaks = 0, False
        for piece in pieces:
            kept = _without_blank_rows(piece)
            self.blank_rows += len(piece[0]) - len(kept[0])
            for column, cells in zip(self.columns, kept):
                column.observe(cells)
                text = cells.buffers()[2].to_pybytes() if cells.buffers()[2] else b""
                self.has_line_breaks |= b"\n" in text or b"\r" in text


def _without_blank_rows(columns: _Cells) -> _Cells:
    blank = None
    for cells in columns:
        empty = pc.equal(pc.utf8_trim_whitespace(cells), "")
        blank = empty if blank is None else pc.and_(blank, empty)
        if not blank.true_count:
            return columns
    return [cells.filter(pc.invert(blank)) for cells in columns]


def _unique_names(header: list[str], url: str) -> list[str]:
    names: dict[str, None] = {}
    taken = set(header)
    for number, given in enumerate(header, 1):
        name = base = given or f"column_{number}"
        copy = 1
        while name in names or (name != given and name in taken):
            name = f"{base}_{(copy := copy + 1)}"
        if given and name != given:
            note(url, f"the name {shown(given)} is taken, so that column is named {shown(name)}.")
        names[name] = None
    return list(names)


def _read_with_arrow(path: str, layout: Layout) -> Iterator[_Cells]:
    names = [str(number) for number in range(len(layout.names))]
    with pa.OSFile(path) as file:
        data = file.get_stream(layout.bytes_before, file.size() - layout.bytes_before)
        for batch in pyarrow.csv.open_csv(
            data,
            pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                quote_char=layout.quote or False,
                newlines_in_values=True,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        ):
            yield batch.columns


@contextmanager
def _python_reader(url: str) -> Iterator[None]:
    limit = csv.field_size_limit(_MAX_CELL_CHARACTERS)
    try:
        yield
    except UnicodeError as error:
        raise undecodable(url, "UTF-8", error) from None
    finally:
        csv.field_size_limit(limit)


def _read_with_python(path: str, url: str, layout: Layout, pad: bool) -> Iterator[_Cells]:
    width = len(layout.names)
    named = max((number for number, name in enumerate(layout.names, 1) if name), default=width)
    rows, size, line = [], 0, layout.lines_before + 1
    with _python_reader(url), open(path, encoding="utf-8", newline="") as file:
        file.seek(layout.bytes_before)
        reader = layout.reader(file)
        try:
            for cells in reader:
                is_short = len(cells) < named and not pad and any(map(str.strip, cells))
                if is_short or any(map(str.strip, cells[width:])):
                    raise _width_error(url, line, cells, named, layout.delimiter)
                if cells or width == 1:
                    rows.append(cells[:width] + [""] * (width - len(cells)))
                size += sum(map(len, cells)) + 8 * width
                line = layout.lines_before + reader.line_num + 1
                if size >= _BLOCK_BYTES and rows:
                    yield [pa.array(column, pa.string()) for column in zip(*rows)]
                    rows, size = [], 0
        except csv.Error as error:
            raise stray_quote(url, line, error) from None
    if rows:
        yield [pa.array(column, pa.string()) for column in zip(*rows)]


def _width_error(url: str, line: int, cells: list[str], width: int, delimiter: str) -> UsageError:
    remedy = (
        f"Correct or remove that line, or pass {argument('pad', True)} to fill short rows with "
        "missing values."
        if len(cells) < width
        else f"Quote the cells that hold a {delimiter!r}, or check {argument('delimiter')} and "
        f"{argument('header')}."
    )
    return UsageError(
        f"{url}: line {line} has {counted(len(cells), 'cell')}, and the table has {width}: "
        f"{shown(delimiter.join(cells))}. {remedy}"
    )
