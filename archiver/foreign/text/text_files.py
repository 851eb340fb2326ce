"""Turn a text file in any encoding into a local UTF-8 file that can be read more than once."""

from __future__ import annotations

import codecs
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from archiver.arguments import argument
from archiver.container.files.source_file import SourceFile
from archiver.errors import UsageError, printable
from archiver.foreign.notes import note

_PIECE_BYTES = 1 << 20
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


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
                f"{argument('delimiter', self.delimiter)} is not one character, nor 'tab'."
            )
        if self.header is not None and self.header < 0:
            raise UsageError(
                f"{argument('header')} takes a line number, or 0 for a file with no header."
            )
        if isinstance(self.text, str):
            object.__setattr__(self, "text", [self.text])
        try:
            b"\0\0\0\0".decode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UsageError(
                f"{argument('encoding', self.encoding)} is unknown. Use one such as utf-8 or "
                "cp1251."
            ) from None


def utf8_path(
    file: SourceFile, url: str, local: str | None, encoding: str | None, cleanup: ExitStack
) -> str:
    """Return `local` if that file is UTF-8 already, or else a temporary copy. A BOM may remain."""
    encoding = encoding or _detect(file, url)
    if local and encoding == "utf-8":
        return local
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="archiver-"))
    with open(path := os.path.join(folder, "text"), "w", encoding="utf-8", newline="") as copy:
        try:
            copy.writelines(_decoded(file, encoding))
        except UnicodeError as error:
            raise undecodable(url, encoding, error) from None
    return path


def undecodable(url: str, encoding: str, error: UnicodeError) -> UsageError:
    near = ""
    if isinstance(error, UnicodeDecodeError):
        near = f" near {printable(error.object[max(error.start - 20, 0) : error.end + 10])}"
    return UsageError(
        f"{url}: the text is not {encoding}{near}. Name its encoding with {argument('encoding')}."
    )


def _decoded(file: SourceFile, encoding: str, errors: str = "strict") -> Iterator[str]:
    return codecs.iterdecode(
        iter(partial(file.reopened().read, _PIECE_BYTES), b""), encoding, errors
    )


def _detect(file: SourceFile, url: str) -> str:
    head = file.reopened().read(4096)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 16 + 8 * min(even, odd):  # Every other byte of ASCII is zero.
        return "utf-16-be" if even > odd else "utf-16-le"
    if even or odd:
        raise UsageError(
            f"{url}: this is not text: it holds zero bytes. Check the file, or name its encoding "
            f"with {argument('encoding')}."
        )
    try:
        for _ in _decoded(file, "utf-8"):
            pass
        return "utf-8"
    except UnicodeDecodeError as error:
        # Non-ASCII text in Windows-1252 is hardly ever valid UTF-8. So if at least half of the
        # non-ASCII characters decode, the file mixes encodings.
        non_ascii = broken = 0
        for text in _decoded(file, "utf-8", "replace"):
            broken += text.count("\ufffd")
            non_ascii += len(text) - len(text.encode("ascii", "ignore"))
        if non_ascii - broken >= broken:
            raise undecodable(url, "all in one encoding: most is UTF-8, but not", error) from None
    remedy = f"If letters look wrong, pass {argument('encoding')}."
    note(url, f"not UTF-8, so read as Windows-1252. {remedy}")
    return "cp1252"
