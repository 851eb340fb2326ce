"""Print lines and JSON. All text is escaped with `printable`, and never treated as rich markup."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from archiver.errors import printable

Span = str | tuple[str, str]
"""Plain text, or a pair of text and a rich style."""
Line = Sequence[Span]


def shows_progress() -> bool:
    return sys.stderr.isatty()


def glyphs(fancy: str, plain: str) -> str:
    return fancy if (sys.stdout.encoding or "").lower().startswith("utf") else plain


def safe(text: str) -> str:
    return text if text.isprintable() else printable(text, len(text))


def _spans(line: Line) -> list[tuple[str, str]]:
    pairs = ((span, "") if isinstance(span, str) else span for span in line)
    return [(safe(text), style) for text, style in pairs]


def width(line: Line) -> int:
    text = "".join(text for text, _ in _spans(line))
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def aligned(
    rows: Sequence[Sequence[Line]], right: Iterable[int] = (), widest: int = 60
) -> list[Line]:
    """Pad cells so that they line up. `right` has the numbers of the right-aligned columns.

    A cell does not widen its column if it is wider than `widest`, or is left-aligned and the last
    in its row.
    """
    right, widths = set(right), dict[int, int]()
    sized = [[(cell, width(cell)) for cell in row] for row in rows]
    for row in sized:
        for number, (_, size) in enumerate(row):
            if size <= widest and (number < len(row) - 1 or number in right):
                widths[number] = max(size, widths.get(number, 0))
    lines: list[Line] = []
    for row in sized:
        line: list[Span] = []
        gap = ""
        for number, (cell, size) in enumerate(row):
            padding = " " * (widths.get(number, 0) - size)
            if size:
                line += [gap + padding, *cell] if number in right else [gap, *cell]
                gap = "  " if number in right else f"{padding}  "
            elif padding:
                gap += f"{padding}  "
        lines.append(line)
    return lines


def show(lines: Iterable[Line]) -> None:
    if not sys.stdout.isatty():
        sys.stdout.writelines("".join(text for text, _ in _spans(line)) + "\n" for line in lines)
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    console.print(Text("\n").join(Text.assemble(*_spans(line)) for line in lines))


def report(found: Any, as_json: bool, lines: Callable[[Any], Iterable[Line]]) -> None:
    if as_json:
        print(json.dumps(_json_safe(found), indent=2))
    else:
        show(lines(found))


def _json_safe(value: Any) -> Any:
    """Replace the floats that JSON lacks with the strings "NaN", "Infinity" and "-Infinity"."""
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def complain(text: str) -> None:
    print(f"archiver: {safe(text)}", file=sys.stderr)
