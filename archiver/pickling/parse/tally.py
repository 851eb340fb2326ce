"""Count the objects that a stream makes, before they are made.

An object is some 64 bytes of memory. A reference counts for less than one, and a call for more.
"""

from __future__ import annotations

import pickle
import pickletools
from typing import IO

from archiver import limits
from archiver.errors import RefusedError

OBJECT_BYTES = 64
CLASS_BYTES = 4096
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


def bytes_for(opcodes: bytes) -> int:
    """Return the memory for some opcodes. If their arguments are left in, it is an upper bound."""
    return _UNIT_BYTES * sum(opcodes.translate(_TABLE))


def is_too_short(stream_size: int, most: int) -> bool:
    """Whether a stream of this size makes at most `most` objects, whatever its opcodes are."""
    return stream_size * _MOST_PER_BYTE <= most * OBJECT_BYTES


class Tally:
    """The count for one pass over a stream. It does nothing until `start` is called."""

    def __init__(self) -> None:
        self._url, self._most, self._bytes = "", 0, 0
        self.share = 0
        """The memory that each byte of the stream may take. 0 if the stream need not be counted."""

    def start(self, url: str, most: int, stream_size: int = 0) -> None:
        """Set the limit. Opcodes are counted only if `stream_size` bytes of them could pass it."""
        self._url, self._most = url, most
        is_short = is_too_short(stream_size, most)
        self.share = 0 if is_short else max(most * OBJECT_BYTES // stream_size, 1)

    def add(self, size: int) -> None:
        self._bytes += size
        if self._most and self._bytes > self._most * OBJECT_BYTES:
            raise RefusedError(limits.OBJECTS._replace(most=self._most).message(self._url))


def tally_of(stream: IO[bytes]) -> Tally:
    """The stream carries its count, since several parsers may read it in turn."""
    return vars(stream).setdefault("tally", Tally())
