"""Count the objects that a stream makes, before they are made.

An object is some 64 bytes of memory. A reference counts for less than one, and a call for more.
"""

from __future__ import annotations

import os
import pickle
import pickletools
from typing import IO

from archiver import limits
from archiver.errors import RefusedError, UsageError

VARIABLE = "ARCHIVER_MAX_OBJECTS"
OBJECT_BYTES = 64
CLASS_BYTES = 2048
_PER_STORED_BYTE = 64
_UNIT_BYTES = 8
_MOST_PER_BYTE = 384
"""About the most memory that one byte of a stream can make. A short stream is not counted."""
_UNUSUAL = {
    2: pickle.NONE + pickle.NEWTRUE + pickle.NEWFALSE + pickle.BININT1 + pickle.MARK,
    4: pickle.BINFLOAT + pickle.BININT + pickle.BININT2,
    16: pickle.EMPTY_DICT + pickle.DICT,
    24: pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3,
    32: pickle.EMPTY_SET + pickle.FROZENSET + pickle.BUILD + pickle.GLOBAL + pickle.STACK_GLOBAL,
    64: pickle.REDUCE + pickle.NEWOBJ + pickle.NEWOBJ_EX + pickle.OBJ + pickle.INST,
    255: pickle.STOP + pickle.BINPERSID + pickle.PERSID,
}
_UNITS = {
    **{ord(op.code): 2 if op.name.endswith(("GET", "PUT")) else 8 for op in pickletools.opcodes},
    **dict.fromkeys(pickle.MEMOIZE + pickle.APPEND + pickle.APPENDS + pickle.EMPTY_TUPLE, 2),
    **{code: units for units, codes in _UNUSUAL.items() for code in codes},
}
_TABLE = bytes(_UNITS.get(code, 0) for code in range(256))


def most_objects(given: int | None, stored_size: int) -> int:
    """Return the limit for a stream that takes `stored_size` bytes in its file."""
    if given is None and (text := os.environ.get(VARIABLE)):
        if not text.isdecimal():
            raise UsageError(f"${VARIABLE} must be a whole number, such as 100000000.")
        given = int(text)
    return (limits.OBJECTS.most if given is None else given) + _PER_STORED_BYTE * stored_size


def bytes_for(opcodes: bytes) -> int:
    """Return the memory for some opcodes. If their arguments are left in, it is an upper bound."""
    return _UNIT_BYTES * sum(opcodes.translate(_TABLE))


class Tally:
    """The count for one pass over a stream. It does nothing until `start` is called."""

    def __init__(self) -> None:
        self._url, self._most, self._bytes = "", 0, 0
        self.share = 0
        """The memory that each byte of the stream may take. 0 if the stream need not be counted."""

    def start(self, url: str, most: int, stream_size: int) -> None:
        self._url, self._most = url, most
        share = most * OBJECT_BYTES // max(stream_size, 1)
        self.share = max(share, 1) if share < _MOST_PER_BYTE else 0

    def allows(self, stream: bytes) -> bool:
        """A quick test of a whole stream, which may say no to one that is within the limit."""
        return not self.share or bytes_for(stream) <= self._most * OBJECT_BYTES

    def add(self, size: int) -> None:
        self._bytes += size
        if self._most and self._bytes > self._most * OBJECT_BYTES:
            raise RefusedError(limits.OBJECTS._replace(most=self._most).message(self._url))


def tally_of(stream: IO[bytes]) -> Tally:
    """The stream carries its count, since several parsers may read it in turn."""
    return vars(stream).setdefault("tally", Tally())
