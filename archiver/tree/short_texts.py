"""The text that a listing shows for a small value. It imports none of the archive's libraries."""

from __future__ import annotations

import struct
from collections.abc import Callable
from itertools import islice
from typing import Any

from archiver import kinds
from archiver.codecs.core import table
from archiver.errors import printable
from archiver.pickling.parse.graph import ATOMS, Call, Supplied, Symbol, references

_MOST_NODES_TO_BUILD = 32
_LONGEST_TO_BUILD = 20_000
"""The most bits of an int, or characters of a string, in a value that is built to be shown."""
_LONGEST_TEXT = 200


def text_of(node: Any, build: Callable[[], Any]) -> str | None:
    if type(node) in (str, bytes, bytearray):
        return printable(repr(node[:_LONGEST_TEXT]), _LONGEST_TEXT)
    if type(node) is int and node.bit_length() > 1000:
        return f"an int of {node.bit_length()} bits"
    if type(node) in ATOMS:
        return repr(node)
    if type(node) is Symbol:
        return printable(node.name) if node.name else None
    if (constant := _constant_text(node)) is not None:
        return printable(constant)
    if not _is_small_and_standard(node):
        return None
    try:
        text = repr(build())
    except Exception:  # A listing shows the type, and leaves the complaint to a load.
        return None
    return None if " at 0x" in text else printable(text, _LONGEST_TEXT)


def _is_small_and_standard(root: Any) -> bool:
    pending, count = [root], 0
    while pending:
        node, count = pending.pop(), count + 1
        if count > _MOST_NODES_TO_BUILD or type(node) is Supplied:
            return False
        if type(node) is Symbol and table.ALLOWED.get(node.name or "") != "python.stdlib":
            return False
        if type(node) is int and node.bit_length() > _LONGEST_TO_BUILD:
            return False  # A Fraction or a range of huge numbers takes long to make.
        if type(node) in (str, bytes) and len(node) > _LONGEST_TO_BUILD:
            return False
        if type(node) not in ATOMS:
            pending += islice(references(node), _MOST_NODES_TO_BUILD)
    return True


_STRUCT_CODES = {
    "b1": "?",
    "f2": "e",
    "f4": "f",
    "f8": "d",
    **{f"i{2**power}": code for power, code in enumerate("bhiq")},
    **{f"u{2**power}": code for power, code in enumerate("BHIQ")},
}


def _constant_text(node: Any) -> str | None:
    """Return the text of a NumPy number, or of a torch dtype or the like."""
    if type(node) is not Call or not table.kind_info(node.name):
        return None
    kind, args = (node.name or "").removeprefix(kinds.PREFIX), node.args
    if kind in ("torch_constant", "numpy_dtype") and [*map(type, args)] == [str]:
        return f"torch.{args[0]}" if kind == "torch_constant" else repr(args[0])
    if kind == "numpy_scalar" and [*map(type, args)] == [str, bytes]:
        code = _STRUCT_CODES.get(args[0][1:])
        if code and struct.calcsize(f"<{code}") == len(args[1]):
            (number,) = struct.unpack((">" if args[0][0] == ">" else "<") + code, args[1])
            return f"{number:.7g}" if code in "ef" else repr(number)
    return None
