"""`Outline`: the public face of a `Node`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from archiver.errors import ArgumentTypeError, printable
from archiver.pickling.parse.graph import ATOMS, CONTAINERS, Symbol, is_flat
from archiver.pickling.save.places import key_label
from archiver.tree import members, selection
from archiver.tree.members import Member
from archiver.tree.node import Node

_SHOWN_DEPTH = 4
_SHOWN_CHILDREN = 12


class Outline:
    """One value of a saved object, described without loading it. Print it to see its tree.

    Index it with any key that `select=` takes. A dict's outline has `in`, `len` and iteration over
    its keys, and a list's has them over its items. An outline is always true, even an empty one.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self.place = node.place
        """The way here from the root, such as `['model']['bias']`."""

    @property
    def type(self) -> str:
        """The name of the value's class."""
        return self._node.type

    @property
    def dtype(self) -> str | None:
        """For an array, a tensor or a column: its element type, as its library spells it."""
        return self._node.dtype

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """For an array, a tensor or a table: the length of each axis."""
        return self._node.shape

    @property
    def columns(self) -> list[tuple[str, str]] | None:
        """For a frame: each column's name and type."""
        return self._node.columns

    @property
    def value(self) -> Any:
        """The value itself, if it is None, a bool, a number, text or small bytes. Else None."""
        raw = self._node.raw
        return bytearray(raw) if type(raw) is bytearray else raw if type(raw) in ATOMS else None

    @property
    def nbytes(self) -> int:
        """The size of the bulk data in this value, with shared memory counted once."""
        return self._node.nbytes

    @property
    def children(self) -> dict[Any, Outline]:
        """A dict's entries, or a list's or tuple's items by index."""
        keyed = ((self._key(member), member.raw) for member in self._node.items())
        return {key: Outline(self._node.at(raw, key_label(key))) for key, raw in keyed}

    @property
    def attributes(self) -> dict[str, Outline]:
        """An object's saved state by name. A torch module also has its tensors and submodules."""
        return {each.key: Outline(self._node.child(each)) for each in self._node.attributes()}

    def __getitem__(self, key: Any) -> Outline:
        return Outline(selection.child(self._node, key))

    def __iter__(self) -> Iterator[Any]:
        if self._node.is_mapping:
            return map(self._key, self._node.items())
        return iter(self.children.values())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(list(self))

    def __contains__(self, key: Any) -> bool:
        node = self._node
        if node.is_mapping:
            return selection.entry(node, key) is not None
        if node.is_sequence or type(node.raw) in (set, frozenset):
            items = members.items_of(node.raw) if node.is_sequence else node.raw
            return any(_is_plain(item) and item == key for item in items or ())
        return selection.lookup(node, key) is not None

    def __len__(self) -> int:
        node = self._node
        if node.is_mapping or node.is_sequence:
            return len(node.items())
        raise ArgumentTypeError(
            f"{node.where} is a {printable(node.type)}, and only the outline of a dict, a list or "
            "a tuple has a len(). For an array, use its shape."
        )

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "\n".join(Outline(self._node.walked())._lines("", "", _SHOWN_DEPTH))

    def _key(self, member: Member) -> Any:
        is_text = members.is_text(member.key)
        return member.key if is_text else selection.ObjectKey(self._node, member)

    def _summary(self) -> str:
        node = self._node.raw
        if type(node) in ATOMS and (type(node) is not int or node.bit_length() < 200):
            return printable(repr(node[:80] if type(node) in (str, bytes, bytearray) else node), 60)
        if type(node) is Symbol and node.name:
            return printable(node.name)
        words = [self.type, self.dtype, None if self.shape is None else list(self.shape)]
        words.append(format_size(self.nbytes) if self.nbytes else None)
        return printable(" ".join(str(word) for word in words if word is not None))

    def _lines(self, label: str, indent: str, depth: int) -> Iterator[str]:
        yield f"{indent}{label}{self._summary()}"
        rows = self._node.members(private=False) if depth else []
        for row in rows[:_SHOWN_CHILDREN]:
            name = f".{row.key}" if row.is_attribute else repr(self._key(row))
            child = Outline(self._node.at(row.raw))
            yield from child._lines(f"{printable(name, 60)}: ", f"{indent}  ", depth - 1)
        if len(rows) > _SHOWN_CHILDREN:
            yield f"{indent}  ... {len(rows) - _SHOWN_CHILDREN} more"


def _is_plain(raw: Any) -> bool:
    return type(raw) in ATOMS or (type(raw) in CONTAINERS and is_flat(raw))


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{size} B"
