"""An object's tree as JSON values, cut to a depth and with long runs folded."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import islice
from typing import TYPE_CHECKING, Any

from archiver.inspection.finding import folder_at
from archiver.pickling.parse.graph import ATOMS
from archiver.tree import labelled
from archiver.tree.distributed import Distributed, distributed_of
from archiver.tree.members import Items, Member
from archiver.tree.node import Node
from archiver.tree.work import Work

if TYPE_CHECKING:
    from archiver.inspection.files import Inside

MAX_DEPTH = 100
_FOLD = {"list": (10, 5), "other": (40, 20)}
"""Past how many members a value is folded, and how many are then shown."""
_FOLDED_COLUMNS = 20
_INLINE_WIDTH = 60


def describe(value: Node) -> dict[str, Any]:
    """Return what can be said of one value without its members."""
    node = value.raw
    found: dict[str, Any] = {"place": value.place, "type": value.type}
    if type(node) in (bool, float, type(None)) or (type(node) is int and node.bit_length() < 1000):
        found["value"] = node
    elif type(node) in (str, bytes, bytearray):
        found["length"] = len(node)
        if type(node) is str:
            found["value"] = node
            value.spend(len(node) >> 6)
    if type(node) in ATOMS:
        size = {"nbytes": len(node)} if type(node) in (bytes, bytearray) and node else {}
        return {**found, **size, "text": value.short_text()}
    columns = value.columns if value.dtype is None else None  # A Series is its one column.
    value.spend(len(columns or ()))
    partitions = value.view.get("partitions")
    details = {
        "dtype": value.dtype,
        "shape": value.shape,
        "dims": labelled.dims(node) or None,
        "layout": str(value.view.get("layout", "strided")).replace("strided", "") or None,
        "columns": [{"name": name, "type": kind} for name, kind in columns or ()] or None,
        "partitions": partitions if type(partitions) is int else None,
        "nbytes": value.nbytes or None,
        "text": value.short_text(),
    }
    if type(node) in (set, frozenset):
        found["length"] = len(node)
    if tensor := distributed_of(value):
        details |= _of_distributed(tensor)
    return found | {name: each for name, each in details.items() if each is not None}


def _of_distributed(tensor: Distributed) -> dict[str, Any]:
    shapes = [piece.shape for piece in tensor.pieces if piece.shape is not None]
    return {
        "type": tensor.type,
        "dtype": next((piece.dtype for piece in tensor.pieces), None),
        "shape": tensor.shape,
        "nbytes": sum(piece.nbytes for piece in tensor.pieces) or None,
        "shard": tensor.shard and {**tensor.shard._asdict(), "shapes": shapes},
    }


def tree_of(value: Node | Inside, depth: int, *, fold: bool) -> dict[str, Any]:
    """A value that comes a second time has "same_as" in place of its members."""
    depth = min(depth, MAX_DEPTH)
    if not isinstance(value, Node):
        return value.tree(depth, fold)
    work = None if fold else Work.of_listing(value.contents)
    return _Walk(fold).entry(value.walked(work), depth)


class _Walk:
    def __init__(self, fold: bool) -> None:
        self._fold = fold
        self._places: dict[Hashable, str] = {}
        self._members: dict[int, tuple[list[Member] | Items, int]] = {}

    def entry(self, value: Node, depth: int) -> dict[str, Any]:
        found = describe(value)
        if type(value.raw) in ATOMS:
            return found
        if id(value.raw) not in self._members:
            listing = value.listing(private=not self._fold)
            items = 0 if type(listing) is Items else sum(not each.is_attribute for each in listing)
            self._members[id(value.raw)] = listing, items or len(listing)
        listing, length = self._members[id(value.raw)]
        if value.is_mapping or value.is_sequence:
            found["length"] = length
        is_short = 0 < len(found.get("text", "")) <= _INLINE_WIDTH
        if listing and not (is_short and self._fold and not value.is_mapping):
            found.pop("text", None)
        if columns := found.get("columns"):
            shown = 0 if not depth else _FOLDED_COLUMNS if self._fold else len(columns)
            found |= {"columns": columns[:shown], "omitted": len(columns[shown:])}
        if "text" in found or not (listing or "nbytes" in found):
            return found
        if (first := self._places.get(value.identity())) is not None:
            return {**found, "same_as": first}
        if folder := folder_at(value):
            self._places[value.identity()] = value.place
            return folder.tree(depth, self._fold)
        if depth or not listing:
            self._places[value.identity()] = value.place
        if listing:
            limit, shown = _FOLD["list" if value.is_sequence else "other"]
            shown = shown if self._fold and len(listing) > limit else len(listing)
            listed = [*islice(listing, shown if depth else 0)]
            found["members"] = [self._member(value, member, depth - 1) for member in listed]
            found["omitted"] = len(listing) - len(listed)
        return found

    def _member(self, owner: Node, member: Member, depth: int) -> dict[str, Any]:
        key = member.key if type(member.key) is str else owner.key_text(member)
        name = "attribute" if member.is_attribute else "key"
        return {name: key, **self.entry(owner.child(member), depth)}
