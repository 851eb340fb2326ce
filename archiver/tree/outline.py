"""`Outline`: an object's tree, from the manifest and the inert graph alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

from archiver.checks import malformed
from archiver.codecs.core import table
from archiver.container.format.manifest import Manifest
from archiver.errors import SelectionError, printable
from archiver.pickling.parse import plain_views
from archiver.pickling.parse.graph import ATOMS, Call, Symbol, persistent_id, reachable
from archiver.pickling.save.places import key_label
from archiver.tree import containers as selection
from archiver.tree import labelled

_SHOWN_DEPTH = 4
_SHOWN_CHILDREN = 12
_MOST_WRAPPERS = 8


class Outline:
    """One node of an object's tree. Index it as the object is indexed; print it to see the tree.

    Nodes are made on demand, so a cycle in the object is an endless path here.
    """

    def __init__(self, node: Any, manifest: Manifest | None, url: str, place: str = "") -> None:
        self._node, self._manifest, self._url = node, manifest, url
        self.place = place
        """The way here from the root, such as `['model']['bias']`."""

    @property
    def type(self) -> str:
        """The name of the value's class."""
        return str(self._view(self._node).get("type") or selection.type_name(self._node))

    @property
    def dtype(self) -> str | None:
        """For an array, a tensor or a column: its element type, as its library spells it."""
        dtype = self._data_view.get("dtype")
        return None if dtype is None else _numpy_name(str(dtype))

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        shape = self._data_view.get("shape")
        return tuple(shape) if type(shape) is list else None

    @property
    def columns(self) -> list[tuple[str, str]] | None:
        """For a frame: each column's name and type."""
        columns = self._data_view.get("columns")
        with malformed(self._url, "a view"):
            return None if columns is None else [(str(name), str(kind)) for name, kind in columns]

    @property
    def value(self) -> Any:
        """The value itself, if it is None, a bool, a number, text or small bytes. Else None."""
        return self._node if type(self._node) in ATOMS else None

    @cached_property
    def nbytes(self) -> int:
        """The size of the bulk data in this value, with shared memory counted once."""
        if type(self._node) in ATOMS:
            return len(self._node) if type(self._node) in (bytes, bytearray) else 0
        if self._manifest is None:
            return _plain_nbytes(self._node)
        covered: dict[int, float] = {}
        with malformed(self._url, "a view"):
            for view in map(self._view, reachable(self._node)):
                if "store" in view:
                    size = (
                        math.prod(view["shape"]) * view["itemsize"]
                        if "itemsize" in view
                        else math.inf
                    )
                    covered[view["store"]] = covered.get(view["store"], 0) + size
            stores = self._manifest.stores
            return int(sum(min(size, stores[number].nbytes) for number, size in covered.items()))

    @property
    def children(self) -> dict[Any, Outline]:
        """A dict's entries, or a list's or tuple's items by index: what `select` reaches."""
        return {key: self._child(node, key_label(key)) for key, node in self._entries()}

    @property
    def attributes(self) -> dict[str, Outline]:
        """The saved state of any other object, by name."""
        return {name: self._child(node, f".{printable(name)}") for name, node in self._state()}

    def __getitem__(self, key: Any) -> Outline:
        if type(self._node) is Call and selection.entries_of(self._node) is None:
            for name, node in self._state():
                if isinstance(key, str) and name == key:
                    return self._child(node, f".{printable(name)}")
        try:
            node = selection.follow(self._node, (key,), self._url, _Key)
        except SelectionError as error:
            text = str(error).replace(": the object ", f": {self.place or 'the object'} ", 1)
            raise SelectionError(text) from None
        return self._child(node, key_label(key))

    def __repr__(self) -> str:
        return "\n".join(self._lines("", "", _SHOWN_DEPTH))

    def _summary(self) -> str:
        node = self._node
        if type(node) in ATOMS and (type(node) is not int or node.bit_length() < 200):
            return printable(repr(node[:80] if type(node) in (str, bytes, bytearray) else node), 60)
        if type(node) is Symbol and node.name:
            return printable(node.name)
        words = [self.type, self.dtype, None if self.shape is None else list(self.shape)]
        words.append(format_size(self.nbytes) if self.nbytes else None)
        return printable(" ".join(str(word) for word in words if word is not None))

    def _lines(self, label: str, indent: str, depth: int) -> Iterator[str]:
        yield f"{indent}{label}{self._summary()}"
        if not depth:
            return
        rows = [(f"{printable(repr(key), 60)}: ", node) for key, node in self._entries()]
        rows += [(f".{printable(name, 60)}: ", node) for name, node in self._state()]
        for text, node in islice(rows, _SHOWN_CHILDREN):
            yield from self._child(node, "")._lines(text, f"{indent}  ", depth - 1)
        if len(rows) > _SHOWN_CHILDREN:
            yield f"{indent}  ... {len(rows) - _SHOWN_CHILDREN} more"

    def _child(self, node: Any, label: str) -> Outline:
        return Outline(node, self._manifest, self._url, self.place + label)

    def _entries(self) -> Iterator[tuple[Any, Any]]:
        if (entries := selection.entries_of(self._node)) is not None:
            return ((key if selection.is_text(key) else _Key(key), node) for key, node in entries)
        return enumerate(selection.items_of(self._node) or ())

    def _state(self) -> Iterator[tuple[str, Any]]:
        yield from labelled.members(self._node)
        for setter, state in self._node.states if type(self._node) is Call else ():
            for part in state if type(state) is tuple else (state,):
                if setter is None and type(part) is dict:
                    yield from ((name, node) for name, node in part.items() if type(name) is str)

    def _view(self, node: Any) -> Mapping[str, Any]:
        if self._manifest is None:
            return plain_views.view_of(node) if type(node) is Call else {}
        number, views = persistent_id(node), self._manifest.content.views
        return views[number] if type(number) is int and 0 <= number < len(views) else {}

    @cached_property
    def _data_view(self) -> Mapping[str, Any]:
        """The view of the array inside a Parameter, a masked array or the like."""
        node = self._node
        for _ in range(_MOST_WRAPPERS):
            info = table.kind_info(node.name) if type(node) is Call else None
            if info is None or info.inner is None or info.inner >= len(node.args):
                break
            node = node.args[info.inner]
        return self._view(node)


class _Key:
    """Stands for a key that is an object, such as a date, which an outline does not build."""

    def __init__(self, node: Any) -> None:
        args = node.args if type(node) is Call else ()
        shown = [repr(arg) for arg in args if type(arg) is not bytes and selection.is_text(arg)]
        self._text = f"{selection.type_name(node)}({', '.join(shown) or '...'})"

    def __repr__(self) -> str:
        return self._text


def _plain_nbytes(root: Any) -> int:
    """Add up the arrays of a plain file. Tensors count no further than their storage reaches."""
    covered: dict[Any, int] = {}
    for node in reachable(root):
        is_own = type(node) is Call and node.name not in plain_views.PARAMETERS
        if "itemsize" in (view := plain_views.view_of(node) if is_own else {}):
            size, source = math.prod(view["shape"]) * view["itemsize"], view.get("source")
            size += covered.get(source, 0)
            covered[source] = min(size, source.size()) if source else size
        elif "nbytes" in view:
            covered[node] = view["nbytes"]
    return sum(covered.values())


def _numpy_name(code: str) -> str:
    """Spell "<f4" as "float32", without NumPy. Other codes stay as they are."""
    names = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
    if code[:1] in ("<", "|") and code[1:2] in names and code[2:] in ("1", "2", "4", "8", "16"):
        return f"{names[code[1]]}{int(code[2:]) * 8}"
    code = {"|b1": "bool", "|O": "object"}.get(code, code)
    return code.replace("<M8", "datetime64").replace("<m8", "timedelta64")


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{size} B"


def places_of(root: Outline, stores: set[int]) -> list[str]:
    """Return the place of each value that holds one of the stores."""
    found, seen, pending = [], set(), [root]
    while pending:
        outline = pending.pop()
        node = outline._node
        if type(node) in ATOMS or id(node) in seen:
            continue
        seen.add(id(node))
        inner = [*outline.children.values(), *outline.attributes.values()]
        pending += reversed(inner)
        views = [outline._data_view] if inner else map(outline._view, reachable(node))
        if any(type(view.get("store")) is int and view["store"] in stores for view in views):
            found.append(outline.place or "the object")
    return found
