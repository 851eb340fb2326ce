"""Turn a text file in any encoding into a local UTF-8 file that can be read more than once."""

from __future__ import annotations

import codecs
import math
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import dropwhile, islice
from typing import Any

from archiver.arguments import argument
from archiver.container.files.source_file import SourceFile
from archiver.errors import UsageError, printable
from archiver.foreign.notes import note

_PIECE_BYTES = 1 << 20
_NOT_ASCII = bytes(range(0x80, 0x100))
_WIDE_START = rb"\xff\xfe|\xfe\xff|(?!\xef\xbb\xbf)[^\0]*\0"
"""The byte order mark of UTF-16, or a zero byte in a file without the mark of UTF-8."""
_WIDE: dict[str, Any] = {"cp_isolation": ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]}
_NARROW: dict[str, Any] = {"cp_isolation": ["utf_8", "cp1252"], "steps": 1, "chunk_size": 1}
"""The detector's settings for text that matches `_WIDE_START`, and for other text.

The detector rates how much a text looks like prose, and a few cells do not. Given all encodings, it
takes short Windows-1252 for UTF-16. A chunk of one byte turns the rating off, so that what is
valid as UTF-8 is read as UTF-8.
"""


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

    sample, settings = _sample(file)
    matches = from_bytes(sample, threshold=math.inf, preemptive_behaviour=False, **settings)
    if (match := next(filter(_is_plausible, matches), None)) is None:
        cause = "has zero bytes, but is not UTF-16" if settings is _WIDE else "is not all UTF-8"
        raise UsageError(
            f"{url}: the encoding is unclear: the file {cause}. Check the file, or name its "
            f"encoding with {argument('encoding')}."
        )
    if match.encoding == "cp1252":
        remedy = f"If letters look wrong, pass {argument('encoding')}."
        note(url, f"not UTF-8, so read as Windows-1252. {remedy}")
    return codecs.lookup(match.encoding).name


def _sample(file: SourceFile) -> tuple[bytes, dict[str, Any]]:
    """Return whole characters for the detector, and its settings. The file may exceed memory."""
    head = file.reopened().read(4096)
    if re.match(_WIDE_START, head):
        return re.sub(rb"[\xd8-\xdf]", b"x", head), _WIDE  # No surrogate pair can now be cut.
    pieces = dropwhile(bytes.isascii, _pieces(file))
    sample = b"".join(islice(pieces, 2))
    return sample.rstrip(_NOT_ASCII) if any(islice(pieces, 1)) else sample, _NARROW


def _is_plausible(match: Any) -> bool:
    """Almost any bytes are valid Windows-1252 and UTF-16, so a match with those proves little."""
    if match.encoding == "cp1252":  # It must not be UTF-8 with a few bad bytes.
        text = match.raw.decode(errors="replace")
        return len(text) - len(text.encode("ascii", "ignore")) < 2 * text.count("\ufffd")
    if match.bom or match.encoding == "utf_8":
        return True
    text = str(match)  # A table's delimiters and line ends are ASCII. A single one may be chance.
    return "\0" not in text and len(re.findall("[\t-\r -~]", text)) > max(len(text) / 8, 1)
