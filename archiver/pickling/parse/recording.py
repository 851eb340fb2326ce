"""Rewrite a dump's opcodes for the sealed load, with no Python call for each opcode.

Invariant: the C unpickler gets only opcodes that our own pickler writes, and never BUILD. In place
of a BUILD, it passes `(object, state)` to `persistent_load`, which only notes them. Each new tuple
or frozenset is passed as `(value,)` to be measured, unless it is the arguments of a call, or the
opcodes just before it show that it holds only atoms. `persistent_load` returns the first item.
"""

from __future__ import annotations

import io
import pickle
import re
import sys
from collections.abc import Callable, Generator
from functools import cache
from itertools import chain
from typing import Any, NoReturn

from archiver.pickling.parse.nesting import (
    MEASURED,
    MEASURED_OPCODES,
    SLOW_HASH_ITEMS,
    TUPLE_OPCODES,
    Nesting,
)

_WINDOW_BYTES = 8 << 10
_MOST_LEVELS = 500
_MOST_ARGUMENT_LEVELS, _MOST_ARGUMENT_ITEMS = 20, 1_000

_BARE = b"".join(
    getattr(pickle, name)
    for name in """MARK POP POP_MARK NONE NEWTRUE NEWFALSE EMPTY_TUPLE EMPTY_LIST EMPTY_DICT
        EMPTY_SET APPEND APPENDS SETITEM SETITEMS ADDITEMS MEMOIZE STACK_GLOBAL REDUCE
        NEWOBJ""".split()  # noqa: SIM905
)
_NUMBERS = (
    pickle.BININT1 + b".",
    pickle.BININT2 + b"..",
    pickle.BINFLOAT + b"........",
    pickle.BININT + b"....",
)
_SHORT_TUPLES = pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
_REPEATED = b"*+" if sys.version_info >= (3, 11, 5) else b"*"
"""The first is faster, since it keeps nothing to backtrack to. Earlier versions get it wrong."""
_NOTE_TOP = pickle.TUPLE1 + pickle.BINPERSID
_REWRITTEN = {
    b"": b"",
    pickle.BUILD: pickle.TUPLE2 + pickle.BINPERSID,
    **{(made := bytes([code]) + pickle.MEMOIZE): made + _NOTE_TOP for code in MEASURED_OPCODES},
}


class Irregular(Exception):
    """The sealed load cannot vouch for this stream, so it goes through the inert graph."""


def irregular(*args: Any) -> NoReturn:
    raise Irregular


@cache
def _splitter() -> Callable[[bytes], list[bytes]]:
    """Return a function that gives `b""`, a run of opcodes and what ends that run, over and over.

    A run ends with an opcode that is rewritten, or else with all the rest. So the pattern matches
    wherever it is tried, and never skips a byte or backtracks into a run.
    """

    def any_of(*codes: bytes) -> bytes:
        return b"[%s]" % re.escape(b"".join(codes))

    def either(*patterns: bytes) -> bytes:
        return b"(?:%s)" % b"|".join(patterns)

    def after_atoms(count: int) -> bytes:
        """Match any more numbers, up to three atoms in all, and a tuple of nothing but those."""
        more = (number + after_atoms(count + 1) for number in _NUMBERS if count < 3)
        return either(any_of(_SHORT_TUPLES[:count]) + pickle.MEMOIZE, *more, b"")

    string = any_of(pickle.SHORT_BINUNICODE, pickle.SHORT_BINBYTES, pickle.LONG1)
    string += either(*(rb"\x%02x.{%d}" % (size, size) for size in range(128)))
    call = any_of(TUPLE_OPCODES) + pickle.MEMOIZE + b"?" + pickle.REDUCE
    with_argument = [
        pickle.BINGET + b".",
        string + either(pickle.MEMOIZE + call, pickle.MEMOIZE + after_atoms(1), b""),
        call,
        *(number + after_atoms(1) for number in _NUMBERS),
        pickle.LONG_BINGET + b"....",
    ]
    bare = any_of(_BARE) + _REPEATED
    run = b"%s(?:%s)%s" % (bare, b"|".join(each + bare for each in with_argument), _REPEATED)
    end = b"%s|%s%s|.*" % (pickle.BUILD, any_of(MEASURED_OPCODES), pickle.MEMOIZE)
    return re.compile(b"(%s)(%s)" % (run, end), re.DOTALL).split


_COUNT_BYTES = {
    **dict.fromkeys(pickle.SHORT_BINUNICODE + pickle.SHORT_BINBYTES + pickle.LONG1, 1),
    **dict.fromkeys(pickle.BINUNICODE + pickle.BINBYTES, 4),
}


class Notes:
    """Keeps each object that is to get a state, and measures each tuple before it can be hashed."""

    def __init__(self) -> None:
        self._builds: list[Any] = []
        """Each object that is to get a state, followed by that state."""
        self._nesting = Nesting(_MOST_LEVELS, on_slow=irregular)
        self._most_hidden = 1
        """The most items that a tuple which was not noted can hold, at any depth."""

    def taker(self) -> Callable[[Any], Any]:
        """Return the unpickler's `persistent_load`. A generator is quicker than a function."""
        next(taking := self._take())
        return taking.send

    def _take(self) -> Generator[Any, Any, None]:
        builds, nesting, value = self._builds, self._nesting, None
        while True:
            noted = yield value
            value = noted[0]
            if len(noted) == 2:
                builds += noted
                continue
            for item in value:
                if type(item) in MEASURED:
                    size = nesting.size(nesting.add(value))
                    if self._most_hidden > 1 and size * self._most_hidden > SLOW_HASH_ITEMS:
                        raise Irregular
                    break

    def check_arguments(self, arguments: tuple[Any, ...]) -> None:
        """The tuple of a call's arguments is not noted, so what it holds must be quick to hash."""
        level, count = [each for each in arguments if type(each) in MEASURED], len(arguments)
        for _ in range(_MOST_ARGUMENT_LEVELS):
            if not level:
                return
            if (count := count + sum(map(len, level))) > _MOST_ARGUMENT_ITEMS:
                break
            self._most_hidden = max(self._most_hidden, count)
            level = [each for each in chain.from_iterable(level) if type(each) in MEASURED]
        raise Irregular

    def finish(self) -> tuple[list[Any], list[Any]]:
        """Return the objects that are to get a state, and their states. Forget all else."""
        builds, self._builds, self._nesting = self._builds, [], Nesting()
        return builds[::2], builds[1::2]


class Recording(io.RawIOBase):
    """The rewritten opcodes of a stream's first dump."""

    def __init__(self, stream: bytes) -> None:
        if stream[:2] not in (pickle.PROTO + b"\4", pickle.PROTO + b"\5"):
            raise Irregular
        self._stream, self._at, self._frame_end = stream, 2, 0
        self._ready = memoryview(stream)[:2]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            self._ready = memoryview(self._next_window())
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def _next_window(self) -> bytes:
        window = self._stream[self._at : self._at + _WINDOW_BYTES]
        parts = _splitter()(window)[:-3]  # The last match is the empty one, at the end.
        size = len(window)
        if parts[-2] not in _REWRITTEN:
            size, parts[-2] = size - len(parts[-2]), b""
        self._at += size
        parts[2::3] = map(_REWRITTEN.__getitem__, parts[2::3])
        if self._at < len(self._stream) and (other := self._rare_opcode()) is not None:
            parts.append(other)
        elif not size:
            raise Irregular
        return b"".join(parts)

    def _rare_opcode(self) -> bytes | None:
        """Take a frame's header, the end of the dump or a long string, if one comes next."""
        stream, at = self._stream, self._at
        code = stream[at : at + 1]
        if code == pickle.FRAME:
            size = int.from_bytes(stream[at + 1 : at + 9], "little")
            self._at, self._frame_end = at + 9, max(self._frame_end, at + 9 + size)
            return b""
        if code == pickle.STOP and at + 1 >= self._frame_end:
            self._at = len(stream)
            return code
        if width := _COUNT_BYTES.get(stream[at]):
            end = at + 1 + width + int.from_bytes(stream[at + 1 : at + 1 + width], "little")
            if end <= len(stream):
                self._at = end
                return stream[at:end]
        return None
