"""Choose each CSV column's type from all of its cells. A column that fits no type stays text."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from archiver.arguments import argument
from archiver.errors import UsageError, printable, shown
from archiver.foreign.notes import note
from archiver.foreign.text.decimals import EXACT_IN_FLOAT, SAFE_CHARACTERS, is_rounded

_MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None"])
"""The cells that mean a missing value. In a text column, only an empty cell does."""
_SPACES = r" \x{A0}\x{202F}'’"
_WHOLE = r"(0|[1-9]\d*)"
# Digits after a leading zero, or more than six after a +, are an identifier and not a number.
_INTEGER = rf"[-−]?{_WHOLE}|\+[1-9]\d{{0,5}}"
_MONTHS = "january february march april may june july august september october november december"
_MONTH_STARTS = pa.array([name[:3] for name in _MONTHS.split()])
_MONTH = f"(?P<m>(?i:{'|'.join(f'{name}|{name[:3]}' for name in _MONTHS.split())}))"

Convert = Callable[[Any], Any]


def _other_mark(mark: str) -> str:
    return "," if mark == "." else "."


def _grouped(mark: str) -> str:
    return rf"[1-9]\d{{0,2}}([{_other_mark(mark)}{_SPACES}]\d{{3}})+"


def _float_pattern(mark: str) -> str:
    short = rf"0|[1-9]\d{{0,14}}|{_grouped(mark)}"
    fraction = rf"({_WHOLE}|{_grouped(mark)})?[{mark}]\d+|{_WHOLE}[{mark}]"
    exponent = rf"({_WHOLE}|{fraction})[eE][+-]?\d{{1,3}}"
    return rf"[-−]?({short})|\+[1-9]\d{{0,5}}|[-−+]?({fraction}|{exponent}|(?i:nan|inf|infinity))"


def _number(mark: str, kind: pa.DataType, cells: Any) -> Any:
    if mark == ".":
        try:
            return cells.cast(kind)
        except pa.ArrowInvalid:
            pass
    return _plain_digits(mark, cells).cast(kind)


def _plain_digits(mark: str, cells: Any) -> Any:
    extra = rf"^\+|[{_other_mark(mark)}{_SPACES}]"
    if pc.any(pc.match_substring_regex(cells, extra)).as_py():
        cells = pc.replace_substring_regex(cells, extra, "")
    return pc.replace_substring(pc.replace_substring(cells, ",", "."), "−", "-")


def _first_rounded(mark: str, cells: Any, numbers: Any) -> str | None:
    """Return the first cell that loses precision as a float, if there is one."""
    is_long = pc.greater(pc.binary_length(cells), SAFE_CHARACTERS)
    doubtful = pc.or_(is_long, pc.less(pc.abs(numbers), sys.float_info.min))
    cells, numbers = cells.filter(doubtful), numbers.filter(doubtful)
    is_zero = pc.match_substring_regex(cells, "^[^1-9]*$")
    doubtful = pc.and_not(pc.not_equal(cells, numbers.cast(pa.string())), is_zero)
    cells, numbers = cells.filter(doubtful), numbers.filter(doubtful)
    pairs = zip(_plain_digits(mark, cells).to_pylist(), numbers.to_pylist())
    return next((cells[n].as_py() for n, pair in enumerate(pairs) if is_rounded(*pair)), None)


def _date(cells: Any, *, pattern: str) -> Any:
    parts = pc.extract_regex(cells, pattern)
    year, month, day = (pc.utf8_lpad(pc.struct_field(parts, name), 2, "0") for name in "ymd")
    if _MONTH in pattern:
        number = pc.index_in(pc.utf8_lower(pc.utf8_slice_codeunits(month, 0, 3)), _MONTH_STARTS)
        month = pc.utf8_lpad(pc.add(number, 1).cast(pa.string()), 2, "0")
    return pc.binary_join_element_wise(year, month, day, "-").cast(pa.date32())


def _dates(pattern: str) -> tuple[str, Convert]:
    return pattern, partial(_date, pattern=pattern)


def _cast(kind: pa.DataType) -> Convert:
    return lambda cells: cells.cast(kind)


_TIME = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?"
_ZONE = r"(Z|[+-]\d\d(:?\d\d)?)"
_TYPES: dict[str, tuple[str, Convert]] = {
    "int": (_INTEGER, partial(_number, ".", pa.int64())),
    **{
        f"int{mark}": (rf"{_INTEGER}|[-−]?{_grouped(mark)}", partial(_number, mark, pa.int64()))
        for mark in ".,"
    },
    **{
        f"float{mark}": (_float_pattern(mark), partial(_number, mark, pa.float64()))
        for mark in ".,"
    },
    "bool": ("(?i:true|false)", lambda cells: pc.equal(pc.utf8_lower(cells), "true")),
    "date": (r"\d{4}-\d\d-\d\d", _cast(pa.date32())),
    "year first": _dates(r"(?P<y>\d{4})[./-](?P<m>\d\d?)[./-](?P<d>\d\d?)"),
    "day first": _dates(r"(?P<d>\d\d?)[./-](?P<m>\d\d?)[./-](?P<y>\d{4})"),
    "month first": _dates(r"(?P<m>\d\d?)[./-](?P<d>\d\d?)[./-](?P<y>\d{4})"),
    "day, name": _dates(rf"(?P<d>\d\d?)[ -]{_MONTH}[ -](?P<y>\d{{4}})"),
    "name, day": _dates(rf"{_MONTH} (?P<d>\d\d?),? (?P<y>\d{{4}})"),
    **{unit: (_TIME, _cast(pa.timestamp(unit))) for unit in ("us", "ns")},
    **{f"{unit} UTC": (_TIME + _ZONE, _cast(pa.timestamp(unit, "UTC"))) for unit in ("us", "ns")},
}
"""The types in order of preference, each with a pattern that cells must match and a converter."""
_IMPLIED = {
    "int": ("int.", "int,", "float.", "float,"),
    "date": ("year first", "us"),
}
"""Cells that fit the key's type also fit the listed types, so those need not be tested."""
_PAIR = rf"^{_WHOLE}([.,]{_WHOLE})?$"
"""A number that could also be a version, such as 1.10, or a short list, such as 3,45."""
_MOST_PAIRS_KEPT = 1000
_DOUBTFUL_SPELLINGS = {
    "int": rf"^\+|^[-−]0$|[.,{_SPACES}]",
    "float": r"^\+?\d+[eE]\d+$|^\+\d+$",
    "year first": r"\.\d(\.|$)",
    "UTC": r"[+-](0[1-9]|[1-9]\d)(:?\d\d)?$|[+-]00:?([1-9]\d|0[1-9])$",
}
"""For the types with each key in their name, the cells whose spelling may have meant something.

They may be a dialling code, a phone number, a product's code, a version, or the local time of day.
"""


def _first(cells: Any, mask: Any) -> str:
    return "".join(cells.filter(mask)[:1].to_pylist())


def _nulls_for_missing(cells: Any) -> Any:
    trimmed = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(trimmed, _MISSING), None, trimmed)


class Column:
    """Tracks which types fit all the cells of a column that have been seen so far."""

    def __init__(self, name: str, *, as_text: bool) -> None:
        self.name = name
        self.is_empty = True
        self._types = [] if as_text else list(_TYPES)
        self._count = 0
        self._example = self._misfit = ""
        self._is_rounded = self._is_respelled = False
        self._pairs: set[str] | None = set()
        """Some of the cells, or None once there is a cell that is not a `_PAIR`."""
        self._decimals: set[int] = set()
        """The least and the most digits after the mark, in each batch that has been converted."""
        self._zero_ended: dict[bool, str] = {}
        """A cell such as 1.10 under True, and a cell such as 1.0 under False."""

    def observe(self, cells: Any) -> None:
        if self.is_empty:
            self.is_empty = not pc.max(pc.binary_length(pc.utf8_trim_whitespace(cells))).as_py()
        if not self._types or not len(cells := _nulls_for_missing(cells).drop_null()):
            return
        fitting: set[str] = set()
        share, misfit = 0.0, ""
        for name in self._types:
            if name not in fitting:
                matches = self._test(name, cells, fitting)
                if name not in fitting and matches.true_count / len(cells) >= share:
                    misfits = cells.filter(pc.invert(matches))
                    share, misfit = (
                        matches.true_count / len(cells),
                        "".join(misfits[:1].to_pylist()),
                    )
        self._types = [name for name in self._types if name in fitting]
        if not self._types and (self._count or share > 0.5):
            self._misfit = misfit
        if not self._example and "int" not in self._types:
            self._example = _first(cells, pc.match_substring_regex(cells, "[.,]"))
        if self._pairs is not None:
            if pc.match_substring_regex(cells, _PAIR).false_count:
                self._pairs = None
            elif self._example and (room := _MOST_PAIRS_KEPT - len(self._pairs)) > 0:
                self._pairs.update(cells.unique()[:room].to_pylist())
        self._count += len(cells)

    def _test(self, name: str, cells: Any, fitting: set[str]) -> Any:
        """Add the type to `fitting` if it fits. Return a mask of the cells that match."""
        pattern, convert = _TYPES[name]
        matches = pc.match_substring_regex(cells, f"^(?:{pattern})$")
        if not matches.false_count:
            try:
                values = convert(cells)
            except pa.ArrowInvalid:  # Such as 31 February, or a number beyond 64 bits.
                return matches
            infinite = cells.filter(pc.is_inf(values)) if name.startswith("float") else cells[:0]
            if pc.match_substring_regex(infinite, r"\d").true_count:  # Such as the code 12E345.
                return matches
            extremes = pc.min_max(values).as_py().values() if name == "int" else ()
            is_exact = all(abs(number) <= EXACT_IN_FLOAT for number in extremes)
            fitting |= {name, *(_IMPLIED.get(name, ()) if is_exact else ())}
        return matches

    def _numbers(self, mark: str) -> str | None:
        return next((name for name in (f"int{mark}", f"float{mark}") if name in self._types), None)

    def proved_mark(self) -> str | None:
        """Return the decimal mark, if the cells are valid numbers with only one of the marks."""
        readings = [name for name in map(self._numbers, ".,") if name]
        return readings[0][-1] if len(readings) == 1 and "float" in readings[0] else None

    def may_be_lists(self, delimiter: str) -> bool:
        """Whether it is like `"1,2"` in a file whose commas separate things."""
        return delimiter == "," and self._pairs is not None and self.proved_mark() == ","

    def _versions(self) -> str | None:
        """Name two cells like 1.1 and 1.10, if all the cells could be versions."""
        pairs = self._pairs or set()
        for cell in sorted(pairs):
            if (short := cell.rstrip("0")) != cell and short in pairs and not short.isdigit():
                return f"{short} and {cell}"
        return None

    def conversion(self, url: str, mark: str | None, *, is_stated: bool, delimiter: str) -> Convert:
        name = self._type(url, mark, is_stated, delimiter) if self._count else None
        if self._misfit:
            cell = shown(self._misfit)
            note(url, f"the column {self._shown} stays text, because it holds {cell}.")
        if name is None:
            return lambda cells: pc.if_else(pc.equal(cells, ""), None, cells)
        return lambda cells: self._converted(url, name, _nulls_for_missing(cells), is_stated)

    def _converted(self, url: str, name: str, cells: Any, is_stated: bool) -> Any:
        is_float = name.startswith("float")
        values = self._floats(url, name[-1], cells) if is_float else _TYPES[name][1](cells)
        if self._is_respelled or cells.null_count == len(cells):
            return values
        patterns = (pattern for key, pattern in _DOUBTFUL_SPELLINGS.items() if key in name)
        cell = "".join(_first(cells, pc.match_substring_regex(cells, each)) for each in patterns)
        if is_float and not is_stated:
            cell = cell or self._with_lost_zero(name[-1], cells)
        if cell:
            self._is_respelled = True
            value = values[pc.index(cells, cell).as_py()].cast(pa.string())
            note(
                url,
                f"in the column {self._shown}, cells such as {printable(cell, 60)} become {value}. "
                f"To keep them as they are, name the column with {argument('text')}.",
            )
        return values

    def _with_lost_zero(self, mark: str, cells: Any) -> str:
        """Return a cell whose last zero is not explained by a fixed number of decimals."""
        place = pc.find_substring(cells, mark)
        digits = pc.subtract(pc.binary_length(cells), pc.add(place, 1))
        extremes = pc.min_max(pc.if_else(pc.less(place, 0), 0, digits)).as_py()
        self._decimals.update(extremes.values())
        ending = cells.filter(pc.ends_with(cells, "0"))
        for is_long, pattern in ((True, rf"[{mark}]\d+0$"), (False, rf"[{mark}]0$")):
            if not self._zero_ended.get(is_long):
                self._zero_ended[is_long] = _first(
                    ending, pc.match_substring_regex(ending, pattern)
                )
        if len(self._decimals) == 1:
            return ""
        return self._zero_ended[True] or (self._zero_ended[False] if 0 in self._decimals else "")

    def _floats(self, url: str, mark: str, cells: Any) -> Any:
        numbers = _number(mark, pa.float64(), cells)
        if not self._is_rounded and (cell := _first_rounded(mark, cells, numbers)):
            self._is_rounded = True
            note(
                url,
                f"in the column {self._shown}, numbers such as {printable(cell, 60)} are rounded "
                f"to float64. To keep every digit, name the column with {argument('text')}.",
            )
        return numbers

    @property
    def _shown(self) -> str:
        return shown(self.name)

    def _type(self, url: str, mark: str | None, is_stated: bool, delimiter: str) -> str | None:
        if "day first" in self._types and "month first" in self._types:
            note(url, f"the column {self._shown} stays text: its day and month could be swapped.")
            return None
        if "int" in self._types or not any(map(self._numbers, ".,")):
            return next(iter(self._types), None)
        if not self._example:
            return self._numbers(".")
        if not is_stated and (versions := self._versions()):
            self._note_text(url, f"{versions} would be one number")
            return None
        if not is_stated and self.may_be_lists(delimiter):
            self._note_text(url, f"{shown(self._example)} could be a list")
            return None
        if proved := self.proved_mark():
            mark = mark if is_stated else proved
        if mark is None:
            is_doubtful = delimiter == ";" or "," in self._example
        else:  # With a comma as delimiter, "1,2" in another column may be a list, not a number.
            is_doubtful = mark == delimiter and not is_stated
        if is_doubtful and all(map(self._numbers, ".,")):
            raise UsageError(
                f"{url}: in the column {self._shown}, {self._example} could be a fraction or a "
                "whole number in groups of three. Name the decimal mark with "
                f"{argument('decimal', '.')} or {argument('decimal', ',')}, or keep the column as "
                f"it is with {argument('text')}."
            )
        name = self._numbers(mark or ("," if delimiter == ";" else "."))
        if name is None:
            self._misfit = self._example
        elif name[-1] == delimiter and not is_stated:
            remedy = f"If they are lists, name the column with {argument('text')}."
            note(url, f"in the column {self._shown}, commas are read as decimal marks. {remedy}")
        return name

    def _note_text(self, url: str, reason: str) -> None:
        remedy = f"If it holds numbers, pass {argument('decimal', self.proved_mark() or '.')}."
        note(url, f"the column {self._shown} stays text, because {reason}. {remedy}")


def conversions(
    columns: Sequence[Column], url: str, stated_mark: str | None, delimiter: str
) -> list[Convert]:
    proved = {column.proved_mark() for column in columns} - {None}
    mark = stated_mark or (proved.pop() if len(proved) == 1 else None)
    return [
        column.conversion(url, mark, is_stated=bool(stated_mark), delimiter=delimiter)
        for column in columns
    ]
