"""Check a pickle's opcodes before they reach the C unpickler, which has two weaknesses.

It sizes its memo by the highest index in the pickle, and it hashes a key however deeply the key
nests. So each memo index is checked here, and a BINPERSID is inserted after each tuple and
frozenset, which passes it to the parser to be measured. A regular expression skips all other
opcodes, at about the unpickler's own speed.

Invariant: FRAME opcodes are removed, so the unpickler splits the bytes into the same opcodes as
this module does.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from collections.abc import Callable, Iterator
from functools import cache, cached_property, lru_cache, partial
from typing import IO, Any

from archiver.pickling.parse.nesting import MEASURED_OPCODES
from archiver.pickling.parse.tally import Tally, bytes_for

ANNOUNCEMENT = None
"""A marker persistent id: the next id is one of the pickle's own, not a tuple to measure."""

_FIRST_BLOCK_BYTES, _BLOCK_BYTES = 1 << 9, 1 << 18
_SHORT_BYTES = 100
"""The longest string that the regular expression skips. More would be slower to compile."""
_FREE_INDEX_BITS = 16
_UNROLLED = 7
"""After an opcode with a fixed width, this many more of that width are matched in one step."""
_MOST_REPEATS = 500
"""The most repeats in one match. The regular expression needs memory for each until it ends."""
_REMEMBERED_RUNS = 64
"""A stream that must be counted is highly compressed, so it has the same runs again and again."""

_COUNT_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_WIDTHS = {ord(opcode.code): opcode.arg.n if opcode.arg else 0 for opcode in pickletools.opcodes}
"""The size of each opcode's argument. If negative, pickletools' code for a variable size."""
_TWO_LINES = pickle.GLOBAL + pickle.INST
_PUTS = pickle.PUT + pickle.LONG_BINPUT
_FRAME_OR_STOP = pickle.FRAME + pickle.STOP
_STOP = ord(pickle.STOP)
_REPLACED = {
    ord(pickle.FRAME): b"",
    ord(pickle.BINPERSID): pickle.NONE + pickle.BINPERSID + pickle.POP + pickle.BINPERSID,
}
_WATCHED = pickle.STOP + _PUTS + bytes(_REPLACED)


def _opcode_class(width: int, measured: bytes = b"") -> bytes:
    special = _WATCHED + measured + _TWO_LINES
    codes = bytes(code for code in _WIDTHS if _WIDTHS[code] == width and code not in special)
    return b"[%s]" % re.escape(codes)


def _short(padding: bytes) -> bytes:
    sizes = (rb"\x%02x%s.{%d}" % (size, padding, size) for size in range(_SHORT_BYTES + 1))
    return b"(?:%s)" % b"|".join(sizes)


@cache
def _opcodes() -> re.Pattern[bytes]:
    """Return a pattern that finds the opcodes that `_skipper` skips, without their arguments."""
    forms = [
        *(_opcode_class(width) + b"." * width for width in (1, 8, 2, 4)),
        _opcode_class(pickletools.TAKEN_FROM_ARGUMENT1) + _short(b""),
        pickle.LONG_BINPUT + b"....",
        pickle.BINUNICODE + _short(rb"\0\0\0"),
        rb".[^\n]*\n",
    ]
    return re.compile(b"(?=(%s+|.))(?:%s+|%s)" % (*[_opcode_class(0)] * 2, b"|".join(forms)), re.S)


@cache
def _skipper(index_bits: int, measured: bytes) -> Callable[[bytes, int], Any]:
    """Return a `match` function that skips the complete opcodes that need no check."""
    highest = (1 << min(index_bits, 32)) - 1
    fixed = [_opcode_class(width) + b"." * width for width in (1, 8, 2, 4)]
    with_argument = [
        *(b"%s(?:%s|)" % (each, each * _UNROLLED) for each in fixed),
        _opcode_class(pickletools.TAKEN_FROM_ARGUMENT1) + _short(b""),
        pickle.LONG_BINPUT + b"".join(rb"[\0-\x%02x]" % n for n in highest.to_bytes(4, "little")),
        pickle.BINUNICODE + _short(rb"\0\0\0"),
        _opcode_class(pickletools.UP_TO_NEWLINE) + rb"[^\n]*\n",
        pickle.PUT + rb"[0-9]{1,%d}\n" % (len(str(highest)) - 1),
    ]
    bare = _opcode_class(0, measured) + b"*"
    pattern = b"%s(?:(?:%s)%s){0,%d}" % (bare, b"|".join(with_argument), bare, _MOST_REPEATS)
    return re.compile(pattern, re.DOTALL).match


def _exact_bytes(skipped: bytes) -> int:
    return bytes_for(b"".join(_opcodes().findall(skipped)))


def screened(file: IO[bytes], tally: Tally) -> IO[bytes]:
    """Return a checked stream of a file's pickles. After each, `file` is at that pickle's end."""
    return io.BufferedReader(_Screen(file, tally, MEASURED_OPCODES), _BLOCK_BYTES // 4)


def counted(file: IO[bytes], tally: Tally) -> Iterator[bytes]:
    """Yield a file's opcodes in pieces, and add them to the tally. They are not for unpickling."""
    return iter(partial(_Screen(file, tally, b"").read, _BLOCK_BYTES), b"")


class _Screen(io.RawIOBase):
    def __init__(self, file: IO[bytes], tally: Tally, measured: bytes) -> None:
        self._file, self._tally, self._measured = file, tally, measured
        self._ready = memoryview(b"")
        self._block_bytes = _FIRST_BLOCK_BYTES
        self._unread = b""
        """The start of an opcode that the last block cut short."""
        self._payload_bytes = 0
        """How many bytes of a long argument are still to come. They are passed on unchecked."""
        self._size: int | None = None
        self._frame_end = 0
        self._screened_bytes, self._index_bits = 0, _FREE_INDEX_BITS

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            if self._payload_bytes:
                part = memoryview(buffer)[: self._payload_bytes]
                count: int = self._file.readinto(part)  # type: ignore[attr-defined]
                self._payload_bytes -= count
                return count
            # Read at least as much as is unread, so that a very long line takes linear time.
            if not (more := self._file.read(max(self._block_bytes, len(self._unread)))):
                self._screen(self._unread)  # Raises if the rest is an invalid opcode.
                return 0
            self._block_bytes = min(4 * self._block_bytes, _BLOCK_BYTES)
            self._ready = memoryview(self._screen(self._unread + more))
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def _screen(self, block: bytes) -> bytes:
        """Return the part of a block that is safe to unpickle, and keep the rest for later.

        Only the block's first opcode can raise an error. A later one may not be an opcode at all,
        but raw data that an earlier opcode announces.
        """
        pieces: list[bytes] = []
        start, at, size = 0, 0, len(block)
        skip = self._skip()
        while (at := skip(block, at).end()) < size:
            code = block[at]
            if self._tally.share:
                self._tally.add(bytes_for(block[at : at + 1]))
            if code in MEASURED_OPCODES:
                pieces += block[start : at + 1], pickle.BINPERSID
                start = at = at + 1
                continue
            try:
                end = self._end_of(block, at)
            except ValueError:
                if not at:
                    raise
                break
            if end is None:
                break
            if code in _WATCHED:
                if code in _REPLACED:
                    pieces += block[start:at], _REPLACED[code]
                    start = end
                elif code == _STOP:
                    self._file.seek(end - size, io.SEEK_CUR)
                    self._block_bytes, at = _FIRST_BLOCK_BYTES, (size := end)
                    break
                skip = self._skip()
            self._payload_bytes, at = max(end - size, 0), min(end, size)
        self._unread = block[at:size]
        self._screened_bytes += at
        return b"".join([*pieces, block[start:at]])

    @cached_property
    def _exact_bytes(self) -> Callable[[bytes], int]:
        return lru_cache(_REMEMBERED_RUNS)(_exact_bytes)

    def _skip(self) -> Callable[[bytes, int], Any]:
        skipper = _skipper(self._index_bits, self._measured)
        return partial(self._skip_and_count, skipper) if self._tally.share else skipper

    def _skip_and_count(self, skipper: Callable[[bytes, int], Any], block: bytes, at: int) -> Any:
        match = skipper(block, at)
        skipped, share = match[0], self._tally.share
        # The quick bound takes arguments for opcodes, and may be too rough.
        if share == 1 or (size := bytes_for(skipped)) > share * len(skipped):
            size = self._exact_bytes(skipped)
        self._tally.add(size)
        return match

    def _end_of(self, block: bytes, at: int) -> int | None:
        """Return where an opcode ends, or None if the block is too short to tell."""
        code, start = block[at], at + 1
        if (width := _WIDTHS.get(code)) is None:
            raise ValueError(f"{block[at:start]!r} is not an opcode")
        if width == pickletools.UP_TO_NEWLINE:
            end = block.find(b"\n", start) + 1
            end = block.find(b"\n", end) + 1 if end and code in _TWO_LINES else end
        else:
            end = start + _COUNT_BYTES.get(width, width)
        if not 0 < end <= len(block):
            return None
        if width in _COUNT_BYTES:
            end += int.from_bytes(block[start:end], "little")
            # The unpickler allocates the memory before it checks that the bytes are there.
            if (beyond := end - len(block)) > _BLOCK_BYTES and beyond > self._bytes_left():
                raise ValueError("it is cut short")
            return end
        if code in _PUTS:
            text = block[start:end]
            self._check_index(int(text) if width < 0 else int.from_bytes(text, "little"), at)
        elif code in _FRAME_OR_STOP:  # Another unpickler would refuse a frame that is cut short.
            position = self._file.tell() - len(block) + end
            if code == _STOP and position < self._frame_end:
                raise ValueError("it ends in the middle of a frame")
            size = int.from_bytes(block[start:end], "little")
            self._frame_end = max(self._frame_end, position + size)
        return end

    def _bytes_left(self) -> int:
        position = self._file.tell()
        if self._size is None:
            self._size = self._file.seek(0, io.SEEK_END)
            self._file.seek(position)
        return self._size - position

    def _check_index(self, index: int, at: int) -> None:
        """Refuse an implausible memo index: a pickler counts from 0, at several bytes an entry."""
        if index > (1 << _FREE_INDEX_BITS) + self._screened_bytes + at:
            raise ValueError("an index of its memo is higher than it has objects")
        self._index_bits = max(self._index_bits, index.bit_length())
