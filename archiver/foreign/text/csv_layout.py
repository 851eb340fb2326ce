"""Find a CSV file's delimiter and header from its first rows."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from archiver.arguments import argument
from archiver.errors import UsageError, printable, shown
from archiver.foreign.notes import counted, note
from archiver.foreign.text.options import TextOptions

_SAMPLE_CHARACTERS = 1 << 20
_SAMPLE_ROWS = 200
_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?|\d{4}-\d\d-\d\d.*")
_YEAR = re.compile(r"(1[89]|20)\d\d")


class Layout(NamedTuple):
    delimiter: str
    names: list[str]
    """The header's cells, stripped of whitespace. Some may be empty or repeated."""
    lines_before: int
    """How many lines come before the data."""
    bytes_before: int
    is_spaced: bool
    """Whether a space follows each delimiter."""
    quote: str | None
    """The quote character, or None if quotes are ordinary text."""

    def reader(self, lines: Iterable[str]) -> Any:
        """Return a `csv.reader` that refuses a stray quote."""
        dialect = {"delimiter": self.delimiter, "skipinitialspace": self.is_spaced}
        return _reader(lines, self.quote, strict=True, **dialect)


class _Row(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]

    @property
    def used(self) -> int:
        """The number of cells, without the empty ones at the end."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell.strip())


def layout_of(path: str, url: str, options: TextOptions, likely_delimiter: str) -> Layout:
    with open(path, encoding="utf-8", newline="") as file:
        sample = file.read(_SAMPLE_CHARACTERS) + file.readline()
    lines = io.StringIO(sample.removeprefix("\ufeff"), newline="").readlines()
    stated = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None  # Excel's sep= line.
    skip = options.header - 1 if options.header else int(bool(stated))
    delimiter = options.delimiter or (stated and stated[1])
    quote = None if options.bare_quotes else '"'
    parse_rows = partial(_rows, lines, skip, quote)
    delimiter = delimiter or _delimiter(parse_rows, url, likely_delimiter)
    rows = parse_rows(delimiter)
    if not rows:
        raise UsageError(f"{url}: there are no rows from line {skip + 1} on. Check the file.")
    if options.header == 0:
        first, before = rows[0], skip
        names = [""] * len(first.cells)
    else:
        first = rows[0] if options.header else _header(rows, url)
        names, before = [cell.strip() for cell in first.cells], first.last_line
        names += [""] * (_most_common([len(row.cells) for row in rows]) - len(names))
        if above := [line for line in lines[bool(stated) : first.first_line - 1] if line.strip()]:
            title = shown(above[0].strip())
            note(
                url,
                f"left out {counted(len(above), 'line')} above the header, starting at {title}.",
            )
    spaced = parse_rows(delimiter, spaced=False)
    later = [cell for row in spaced if row.first_line >= first.first_line for cell in row.cells[1:]]
    start = len("".join(lines[:before]).encode()) + 3 * sample.startswith("\ufeff")
    is_spaced = 2 * sum(cell.startswith(" ") for cell in later) > len(later)
    layout = Layout(delimiter, names, before, start, is_spaced, quote)
    if first.last_line > first.first_line or first.last_line == len(lines):
        try:  # A stray quote in the header would swallow the rows after it.
            list(layout.reader(lines[first.first_line - 1 : first.last_line]))
        except csv.Error as error:
            raise stray_quote(url, first.first_line, error) from None
    return layout


def stray_quote(url: str, line: int, error: csv.Error) -> UsageError:
    return UsageError(
        f"{url}: the row at line {line} has a quote that is not closed where its cell ends "
        f"({printable(error)}). Check that the file is whole, and close that quote. If quotes "
        f"are only text in this file, pass {argument('bare_quotes', True)}."
    )


def _reader(lines: Iterable[str], quote: str | None, **dialect: Any) -> Any:
    return csv.reader(lines, quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE, **dialect)


def _rows(
    lines: list[str], skip: int, quote: str | None, delimiter: str, *, spaced: bool = True
) -> list[_Row]:
    """Return the first rows that are not blank."""
    reader = _reader(lines[skip:], quote, delimiter=delimiter, skipinitialspace=spaced)
    rows, end = [], skip
    with suppress(csv.Error):  # The error is reported later, when the data is read.
        for cells in islice(reader, 100 * _SAMPLE_ROWS):
            start, end = end + 1, skip + reader.line_num
            if any(map(str.strip, cells)):
                rows.append(_Row(start, end, cells))
            if len(rows) == _SAMPLE_ROWS:
                break
    return rows


def _most_common(widths: list[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _delimiter(parse_rows: Callable[[str], list[_Row]], url: str, likely: str) -> str:
    """Choose the delimiter that splits the largest share of rows into the same number of cells."""
    scores, single = {}, True
    for delimiter in _DELIMITERS:
        widths = [len(row.cells) for row in parse_rows(delimiter)]
        if usual := _most_common([width for width in widths if width > 1]):
            scores[delimiter] = widths.count(usual) / len(widths)
            single &= widths[0] == 1 and 2 * widths.count(usual) < widths.count(1)
    if single:
        return likely
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and not (likely == "\t" and likely in best):
        raise UsageError(
            f"{url}: the columns could be separated by {' or by '.join(map(repr, best))}. "
            f"Say which with {argument('delimiter')}."
        )
    return likely if likely in best else best[0]


def _header(rows: list[_Row], url: str) -> _Row:
    """Find the header row, or raise if it is ambiguous.

    Rows at the top with fewer cells than the table are titles. A header holds names, not numbers.
    """
    usual = _most_common([row.used for row in rows])
    found = next(row for row in rows if row.used >= usual)
    above = rows[: rows.index(found)]
    if _holds_names(found):
        touches = above and above[-1].last_line + 1 == found.first_line
        if touches and above[-1].used == usual - 1 > 1 and _holds_names(above[-1]):
            raise UsageError(
                f"{url}: line {found.first_line} could be the header, or data below a header "
                f"that lacks one name. Give the header's line with {argument('header')}."
            )
        return found
    if above and len(above[-1].cells) >= usual and _holds_names(above[-1]):
        return above[-1]  # Its last columns have no names.
    start = printable(repr(found.cells[:4])[1:-1], 80)
    raise UsageError(
        f"{url}: line {found.first_line} ({start}) looks like data, not a header. Give the "
        f"header's line with {argument('header')}, or pass {argument('header', 0)} if there is "
        "none."
    )


def _holds_names(row: _Row) -> bool:
    numbers = [cell.strip() for cell in row.cells if _NUMBER.fullmatch(cell.strip())]
    is_count = len(numbers) > 1 and numbers == [*map(str, range(len(numbers)))]
    return is_count or (len(numbers) != 1 and all(map(_YEAR.fullmatch, numbers)))
