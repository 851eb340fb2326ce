"""The options for reading a CSV or JSON Lines file, checked once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from archiver.arguments import argument
from archiver.errors import ArgumentTypeError, UsageError, shown


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """The user's options for reading a text file. `foreign.read` documents each."""

    text_format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: int | None = None
    text: Sequence[str] = ()
    pad: bool = False
    bare_quotes: bool = False

    def __post_init__(self) -> None:
        for name in ("text_format", "encoding", "delimiter", "decimal"):
            if not isinstance(value := getattr(self, name), str | None):
                raise ArgumentTypeError(f"{argument(name)} takes text, not {shown(value)}.")
        if self.text_format not in (None, "csv", "tsv", "jsonl"):
            raise UsageError(
                f"{argument('text_format', self.text_format)} is unknown. Use csv, tsv or jsonl."
            )
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"{argument('decimal', self.decimal)} is unknown. Use '.' or ','.")
        if self.delimiter in ("tab", r"\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise UsageError(
                f"{argument('delimiter', self.delimiter)} is not valid. Use 'tab', or one "
                "character that is not a quote or a line break."
            )
        if self.header is not None and (not hasattr(self.header, "__index__") or self.header < 0):
            raise ArgumentTypeError(
                f"{argument('header')} takes a line number, or 0 for a file with no header, not "
                f"{shown(self.header)}."
            )
        is_list = isinstance(self.text, Iterable) and not isinstance(self.text, str)
        object.__setattr__(self, "text", [*self.text] if is_list else [self.text])
        if not all(isinstance(name, str) for name in self.text):
            raise ArgumentTypeError(
                f"{argument('text')} takes the names of columns, not {shown(self.text)}."
            )
        try:
            b"\0\0\0\0".decode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UsageError(
                f"{argument('encoding', self.encoding)} is unknown. Use one such as utf-8 or "
                "cp1251."
            ) from None
