"""`Outline`: the public class that describes a `Node`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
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
    """One value of a saved object, described without loading it. Get it from `Archive.outline`.

    Print an outline to see its tree. Index it with any key that `select=` takes. The outline of a
    dict supports `in`, `len` and iteration over its keys. That of a list or a tuple supports them
    over its items. An outline is always true, even if it is empty.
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
        """The element type of an array, a tensor or a column, in its library's words. Else None."""
        return self._node.dtype

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """The length of each axis of an array, a tensor or a table. Else None."""
        return self._node.shape

    @property
    def columns(self) -> list[tuple[str, str]] | None:
        """The name and the type of each column of a frame. Else None."""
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
        """The outlines of a dict's values by key, or of a list's or a tuple's items by index."""
        keyed = ((self._key(member), member.raw) for member in self._node.items())
        return {key: Outline(self._node.at(raw, key_label(key))) for key, raw in keyed}

    @property
    def attributes(self) -> dict[str, Outline]:
        """The outlines of an object's saved attributes, by name.

        For a torch module, these include its tensors and submodules.
        """
        return {each.key: Outline(self._node.child(each)) for each in self._node.attributes()}

    def __getitem__(self, key: Any) -> Outline:
        """Return the outline of a part of this value.

        Args:
            key: A dict's key, a list's index or an attribute's name, as in `select=`.

        Returns:
            The outline of the part.

        Raises:
            SelectionError: The value has no such part.
        """
        return Outline(selection.child(self._node, key))

    def __iter__(self) -> Iterator[Any]:
        """Iterate over a dict's keys, or over the outlines of a list's or a tuple's items."""
        if self._node.is_mapping:
            return map(self._key, self._node.items())
        return iter(self.children.values())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(list(self))

    def __contains__(self, key: Any) -> bool:
        """Test for a dict's key, for an item of a list, tuple or set, or for an attribute.

        Args:
            key: The key, the item or the attribute's name. Only items of built-in types are found.

        Returns:
            Whether the saved value has it.
        """
        node = self._node
        if node.is_mapping:
            return selection.entry(node, key) is not None
        if node.is_sequence or type(node.raw) in (set, frozenset):
            items = members.items_of(node.raw) if node.is_sequence else node.raw
            return any(_is_plain(item) and item == key for item in items or ())
        return selection.lookup(node, key) is not None

    def __len__(self) -> int:
        """Return the number of items of a dict, a list or a tuple.

        Raises:
            ArgumentTypeError: The value is of another type. For an array, use `shape`.
        """
        node = self._node
        if node.is_mapping:
            return len(node.items())
        if node.is_sequence:
            return len(members.items_of(node.raw) or ())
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
        rows = self._node.listing(private=False) if depth else []
        for row in islice(rows, _SHOWN_CHILDREN):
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
