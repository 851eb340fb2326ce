"""Turn a text file in any encoding into a local UTF-8 file that can be read more than once."""

from __future__ import annotations

import codecs
import math
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from archiver.arguments import argument
from archiver.container.files.source_file import SourceFile
from archiver.errors import ArgumentTypeError, UsageError, printable, shown
from archiver.foreign.notes import note

_PIECE_BYTES = 1 << 20
_WIDE_SAMPLE_BYTES = 4096
_WIDE: dict[str, Any] = {"cp_isolation": ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]}
_NARROW: dict[str, Any] = {"cp_isolation": ["utf_8", "cp1252"], "steps": 1, "chunk_size": 1}
"""The detector's settings for text with zero bytes, and without.

It rates how much the text looks like prose, which a few cells do not. With all encodings at once,
it takes short Windows-1252 for UTF-16. A chunk of one byte turns the rating off, so that what is
valid as UTF-8 is read as UTF-8.
"""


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
                f"{argument('delimiter', self.delimiter)} is not one character, nor 'tab'."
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
            copy.writelines(codecs.iterdecode(_pieces(file), encoding))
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


def _pieces(file: SourceFile) -> Iterator[bytes]:
    return iter(partial(file.reopened().read, _PIECE_BYTES), b"")


def _detect(file: SourceFile, url: str) -> str:
    from charset_normalizer import from_bytes

    sample = _sample(file)
    settings = _WIDE if _is_wide(sample) else _NARROW
    match = from_bytes(sample, threshold=math.inf, preemptive_behaviour=False, **settings).best()
    if match is None or (settings is _WIDE and not match.bom and _is_garbled(str(match))):
        raise UsageError(
            f"{url}: this is not text in a known encoding. Check the file, or name its encoding "
            f"with {argument('encoding')}."
        )
    if match.encoding == "cp1252":
        _refuse_mixed(sample, url)
        remedy = f"If letters look wrong, pass {argument('encoding')}."
        note(url, f"not UTF-8, so read as Windows-1252. {remedy}")
    return codecs.lookup(match.encoding).name


def _is_wide(sample: bytes) -> bool:
    return b"\0" in sample or sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _is_garbled(text: str) -> bool:
    """Almost any bytes are valid UTF-16, but a table has delimiters and line ends, in ASCII."""
    return "\0" in text or 8 * len(text.encode("ascii", "ignore")) <= len(text)


def _sample(file: SourceFile) -> bytes:
    """Return whole characters that show the encoding, since the file may not fit in memory.

    That is the start of wide text. Otherwise it begins at the first byte that is not ASCII.
    """
    rest = file.reopened()
    if _is_wide(head := rest.read(_WIDE_SAMPLE_BYTES)):
        while len(head) < file.size and re.search(rb"[\xd8-\xdb]", head[-2:]):
            head = head[:-4]  # It may end in half of a surrogate pair.
        return head
    for number, piece in enumerate(_pieces(file)):
        if not piece.isascii():
            rest.seek(number * _PIECE_BYTES + len(re.split(rb"[\x80-\xff]", piece, maxsplit=1)[0]))
            sample = rest.read(_PIECE_BYTES).replace(b"\0", b"")
            is_cut = rest.tell() < file.size
            return (
                sample[:-4] + re.sub(rb"[\xc0-\xff][\x80-\xbf]*\Z", b"", sample[-4:])
                if is_cut
                else sample
            )
    return head


def _refuse_mixed(sample: bytes, url: str) -> None:
    """Windows-1252 accepts UTF-8 with a few bad bytes too, and would garble its other letters."""
    text = sample.decode(errors="replace")
    if len(text) - len(text.encode("ascii", "ignore")) >= 2 * text.count("\ufffd"):
        try:
            sample.decode()
        except UnicodeError as error:
            raise undecodable(url, "all in one encoding: most is UTF-8, but not", error) from None
