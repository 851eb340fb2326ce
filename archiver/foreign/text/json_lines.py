"""Read JSON Lines as a table, in two passes: one to choose the types, one to convert.

Arrow's own reader fixes the types at the first block, turns text into timestamps, and rounds long
integers, so this module parses with the standard `json` module.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import pyarrow as pa

from archiver.arguments import argument
from archiver.errors import UsageError, printable, shown
from archiver.foreign.notes import note
from archiver.foreign.text.decimals import EXACT_IN_FLOAT, is_rounded
from archiver.foreign.text.text_files import undecodable

_BATCH_CHARACTERS = 1 << 20
_MAX_DEPTH = 32
_MAX_FIELDS = 1000
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}

_Parse = Callable[[str], Any]


class _Shape:
    """The types of all values seen so far at one position in the records, such as one field."""

    def __init__(self) -> None:
        self.types: set[type] = set()
        self.largest = 0
        self.fields: dict[str, _Shape] = {}
        self.items: _Shape | None = None

    def observe(self, values: list[Any], depth: int = 0) -> None:
        types = set(map(type, values)) - {type(None)}
        self.types |= types
        if int in types:
            sizes = (~value if value < 0 else value for value in values if type(value) is int)
            self.largest = max(self.largest, max(sizes))
        if depth > _MAX_DEPTH or (depth and len(self.fields) > _MAX_FIELDS):
            self.types |= {dict, list}  # No Arrow type fits both, so the column stays JSON text.
        elif self.types == {dict}:
            records = [value for value in values if value]
            for name in dict.fromkeys(name for record in records for name in record):
                inner = [record[name] for record in records if name in record]
                self.fields.setdefault(name, _Shape()).observe(inner, depth + 1)
        elif self.types == {list}:
            self.items = self.items or _Shape()
            self.items.observe([item for value in values for item in value or ()], depth + 1)

    def arrow_type(self) -> pa.DataType | None:
        """Return the type that holds every value exactly, if there is one."""
        if self.types == {dict}:
            fields = {name: shape.arrow_type() for name, shape in self.fields.items()}
            is_exact = fields and all(kind is not None for kind in fields.values())
            return pa.struct(fields.items()) if is_exact else None
        if self.types == {list}:
            items = self.items.arrow_type() if self.items else None
            return None if items is None else pa.list_(items)
        if self.types == {int, float}:
            return pa.float64() if self.largest < EXACT_IN_FLOAT else None
        if len(self.types) > 1 or self.largest >> 63:
            return None
        return _SCALARS[next(iter(self.types))] if self.types else pa.null()


def _first_pass(path: str, url: str, text: Collection[str]) -> _Shape:
    shape, rounded, repeated = _Shape(), "", set[str]()

    def record_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs) and not repeated:
            repeated.add(Counter(key for key, _ in pairs).most_common(1)[0][0])
        return record

    def parse_float(digits: str) -> float:
        nonlocal rounded
        number = float(digits)
        if not rounded and is_rounded(digits, number):
            rounded = printable(digits, 60)
        return number

    parse = _parser(text, parse_float=parse_float, object_pairs_hook=record_of)
    for records in _records(path, url, parse):
        shape.observe(records)
    for key in repeated:
        note(url, f"an object has the key {shown(key)} twice, and only its last value is kept.")
    if rounded:
        remedy = f"To keep every digit, name the column with {argument('text')}."
        note(url, f"numbers such as {rounded} are rounded to float64. {remedy}")
    return shape


class _Number(str):
    """A JSON number, as the file spells it."""


def _spelled(value: Any, *, is_nested: bool = False) -> str:
    """Return a value as JSON, with each `_Number` as it was. Text alone gets no quotes."""
    if type(value) is list:
        return f"[{', '.join(_spelled(item, is_nested=True) for item in value)}]"
    if type(value) is dict:
        pairs = (
            ": ".join(_spelled(each, is_nested=True) for each in pair) for pair in value.items()
        )
        return f"{{{', '.join(pairs)}}}"
    is_bare = type(value) is _Number or (type(value) is str and not is_nested)
    return str(value) if is_bare else json.dumps(value, ensure_ascii=False)


def _parser(text: Collection[str], **hooks: Any) -> _Parse:
    """Return a function that parses a record, or an array of them, with some fields as text."""
    parse = json.JSONDecoder(**hooks).decode
    parse_spelled = json.JSONDecoder(**{**hooks, "parse_float": _Number}, parse_int=_Number).decode

    def with_text(source: str) -> Any:
        if not any(key in source for key in text) and "\\" not in source:
            return parse(source)
        found = parse_spelled(source)
        for record in found if type(found) is list else [found]:
            for name in record if type(record) is dict else ():
                if name in text and record[name] is not None:
                    record[name] = _spelled(record[name])
        return parse(_spelled(found, is_nested=True))

    return with_text if text else parse


def read(path: str, url: str, text: Collection[str]) -> pa.RecordBatchReader:
    shape = _first_pass(path, url, text)
    if not shape.fields:
        raise UsageError(f"{url}: the file has no records, or only empty ones. Check the file.")
    types = {name: field.arrow_type() for name, field in shape.fields.items()}
    for name in (name for name, kind in types.items() if kind is None):
        note(url, f"the column {shown(name)} is kept as JSON text, because no single type fits.")
    schema = pa.schema(
        (name, pa.string() if kind is None else kind) for name, kind in types.items()
    )

    def column(records: list[Any], name: str) -> Any:
        values = [record.get(name) for record in records]
        if types[name] is None:
            values = [None if v is None else json.dumps(v, ensure_ascii=False) for v in values]
        try:
            return pa.array(values, schema.field(name).type)
        except UnicodeError:
            raise UsageError(
                f"{url}: the column {shown(name)} holds half of a surrogate pair, which "
                "is not text. Correct that \\u escape."
            ) from None

    batches = (
        pa.RecordBatch.from_arrays([column(records, name) for name in types], schema=schema)
        for records in _records(path, url, _parser(text))
    )
    return pa.RecordBatchReader.from_batches(schema, batches)


def _records(path: str, url: str, parse: _Parse) -> Iterator[list[Any]]:
    records, size = [], 0
    with open(path, encoding="utf-8") as file:
        try:
            if file.read(4096).lstrip("\ufeff").lstrip().startswith("["):
                yield _array(path, url, parse)
                return
            file.seek(0)
            for number, line in enumerate(file, 1):
                if line := line.lstrip("\ufeff").rstrip("\x1a").strip():
                    records.append(_record(line, number, url, parse))
                if (size := size + len(line)) >= _BATCH_CHARACTERS:
                    yield records
                    records, size = [], 0
        except UnicodeError as error:
            raise undecodable(url, "UTF-8", error) from None
    yield records


def _array(path: str, url: str, parse: _Parse) -> list[Any]:
    """Read a file that is one JSON array of records. Unlike lines, it cannot be streamed."""
    with open(path, encoding="utf-8-sig") as file:
        text = file.read()
    try:
        records = parse(text)
        if all(type(record) is dict for record in records):
            return records
        cause = "not all of its items are objects"
    except (ValueError, RecursionError) as error:
        cause = printable(error)
    raise UsageError(
        f"{url}: this is not an array of JSON objects ({cause}). Put one whole object on each line."
    )


def _record(line: str, number: int, url: str, parse: _Parse) -> dict[str, Any]:
    try:
        record = parse(line)
        if type(record) is dict:
            return record
        cause = f"it is a {type(record).__name__}"
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, at column {error.colno}" if hasattr(error, "colno") else str(error)  # type: ignore[union-attr]
    raise UsageError(
        f"{url}: line {number} is not a JSON object ({printable(cause)}): "
        f"{printable(line, 60)}. JSON Lines has one whole object on each line."
    )
