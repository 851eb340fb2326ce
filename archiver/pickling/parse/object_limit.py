"""Choose how many objects a stream may make, and check a whole stream before it makes any.

A million equal records compress to a few kilobytes, just as a hostile stream does. So the default
limit allows what zstd makes of such records, as long as the machine has the memory for it.
"""

from __future__ import annotations

import io
import os
import warnings
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import IO

from archiver import limits
from archiver.arguments import whole_number
from archiver.errors import RefusedError, UsageError
from archiver.pickling.parse.screening import counted
from archiver.pickling.parse.tally import OBJECT_BYTES, Tally, bytes_for, is_too_short

VARIABLE = "ARCHIVER_MAX_OBJECTS"
_PER_STORED_BYTE = 6_000
"""At zstd's default level, equal values reach 150 to 5,300 objects for each stored byte."""
_PER_STORED_BYTE_ANYWHERE = 64
"""This much is allowed on any machine, so that data of the usual variety is never counted."""
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_PIECE_BYTES = 1 << 18
_SAMPLE_STEP = 251
_RAW_DATA = b"ArrayWrapper"
"""After this name, a file of joblib's has bytes that are not opcodes."""


def chosen_limit(max_objects: int | None) -> int | None:
    """Return the limit that the caller or the environment sets, if either does."""
    if max_objects is not None:
        return whole_number("max_objects", max_objects, 1)
    if not (text := os.environ.get(VARIABLE)):
        return None
    if not text.isdecimal() or not int(text):
        raise UsageError(f"${VARIABLE} must be a whole number above 0, such as 100000000.")
    return int(text)


def default_limit(stored_size: int) -> int:
    """Return the limit for a stream that takes `stored_size` bytes in its file."""
    most = _PER_STORED_BYTE * stored_size
    if most > limits.OBJECTS.most and (memory := _memory_bytes()):
        most = min(most, memory // OBJECT_BYTES)
    return max(most, limits.OBJECTS.most, _PER_STORED_BYTE_ANYWHERE * stored_size)


@cache
def _memory_bytes() -> int | None:
    """Return the memory of the machine or of its container, where the system tells it."""
    sizes = []
    with suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(ValueError, OSError):
            sizes.append(int(Path(path).read_text()))
    return min((size for size in sizes if size > 0), default=None)


def check_ahead(stream: IO[bytes], url: str, most: int, *, is_plain: bool) -> bool:
    """Count a stream's opcodes without running them, and raise RefusedError if they pass `most`.

    Returns:
        Whether the stream is known to be within the limit. If not, count it again as it is parsed.
        A plain file never is: it may need the slow unpickler, whose opcodes count for more.
    """
    size = 0
    for piece in iter(partial(stream.read, _PIECE_BYTES), b""):
        if (size := size + bytes_for(piece)) > most * OBJECT_BYTES:
            break
    else:
        return not is_plain
    tally = Tally()
    tally.start(url, most)
    tally.share = 1  # Count exactly, with no arguments taken for opcodes.
    stream.seek(0)
    last = b""
    try:
        for piece in counted(stream, tally):
            if is_plain and _RAW_DATA in last + piece:
                return False
            last = piece[-len(_RAW_DATA) :]
    except ValueError:  # The parser reports damage.
        return False
    return not is_plain


def warn_if_refused(stream: bytearray, stored_size: int, url: str) -> None:
    """Warn if a load with the default limit would refuse a stream that has just been written."""
    most = default_limit(stored_size)
    if is_too_short(len(stream), most):
        return
    if 2 * _SAMPLE_STEP * bytes_for(bytes(stream[::_SAMPLE_STEP])) < most * OBJECT_BYTES:
        return
    try:
        check_ahead(io.BytesIO(stream), url, most, is_plain=False)
    except RefusedError:
        warnings.warn(
            f"{url}: the archive is saved, but it holds more than {most:,} objects in "
            f"{stored_size:,} compressed bytes, so a load will refuse it by default. Load it with "
            "a higher max_objects= or with trusted=True, or save it without compression.",
            stacklevel=5,
        )
