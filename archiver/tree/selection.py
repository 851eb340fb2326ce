"""Follow keys to a node: those of `select=`, of an outline, and of the command line."""

from __future__ import annotations

import difflib
import operator
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from archiver.errors import ArchiveError, SelectionError, UntrustedError, printable, shown
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.loading import Building, needs
from archiver.pickling.load.options import LoadOptions
from archiver.pickling.load.trust import Trusted
from archiver.pickling.parse.graph import ATOMS, Call
from archiver.pickling.save.places import key_label
from archiver.tree import labelled, members
from archiver.tree.members import Member, is_text
from archiver.tree.node import Node, dumps_of

_MOST_KEYS_COMPARED = 20_000

Build = Callable[[Any], Any] | None
"""Builds a key that needs the caller's trust, such as a member of an enum."""


class ObjectKey:
    """Stands for a key that is an object, such as a date. It selects that key's value."""

    def __init__(self, owner: Node, member: Member) -> None:
        self.owner, self.member = owner.raw, member

    def __repr__(self) -> str:
        key = self.member.key
        args = key.args if type(key) is Call else ()
        texts = [repr(arg) for arg in args if type(arg) is not bytes and is_text(arg)]
        return f"{members.type_name(key)}({', '.join(texts) or '...'})"


class _Index:
    """The lookup tables of one node. Without them, N lookups would take quadratic time."""

    def __init__(self, node: Node) -> None:
        self._node = Node(node.raw, node.contents)

    @cached_property
    def entries(self) -> dict[Any, Any]:
        if type(self._node.raw) is dict:
            return self._node.raw
        found = {}
        for key, raw in members.entries_of(self._node.raw) or ():
            with suppress(TypeError):  # Only a forged stream has a key that cannot be hashed.
                found[key] = raw
        return found

    @cached_property
    def object_keys(self) -> tuple[dict[Any, Any], list[tuple[Any, Any]]]:
        """The entries whose keys are objects: by the built key, or else as pairs.

        A key is not built here if it needs trust, or has bulk data.
        """
        pairs = [pair for pair in self.entries.items() if type(pair[0]) not in ATOMS]
        building = Building(self._node.contents, LoadOptions())  # Keys may share their parts.
        built, unbuilt = dict[Any, Any](), []
        groups = [pairs]
        while groups:  # All at once is much faster. If that fails, one at a time.
            group = groups.pop()
            # As the keys of a dict, they are refused if they would take too long to hash.
            numbers = {key: number for number, (key, _) in enumerate(group)}
            with suppress(ArchiveError, TypeError):
                if not (needed := needs(numbers, building.trust))[1]:
                    for key, number in building.build(numbers, needed).items():
                        built[key] = group[number][1]
                    continue
            if len(group) > 1:
                groups += ([pair] for pair in group)
            else:
                unbuilt += group
        return built, unbuilt

    @cached_property
    def attributes(self) -> dict[str, Member]:
        return {member.key: member for member in reversed(self._node.attributes())}

    @cached_property
    def is_module(self) -> bool:
        return members.module_members(self._node.raw) is not None


def _index(node: Node) -> _Index:
    return node.indexes.get(id(node.raw)) or node.indexes.setdefault(id(node.raw), _Index(node))


def entry(node: Node, key: Any, build: Build = None) -> Node | None:
    """Return a mapping's value for a key, or None."""
    if type(key) is ObjectKey:
        return node.at(key.member.raw, key_label(key)) if key.owner is node.raw else None
    index = _index(node)
    with suppress(TypeError):  # The key cannot be hashed.
        if key in index.entries:
            return node.at(index.entries[key], key_label(key))
        if build is None and type(key) in (str, bytes):  # A typo must not import a library.
            return None
        if key in (found := index.object_keys[0]):
            return node.at(found[key], key_label(key))
        for candidate, raw in index.object_keys[1]:
            with suppress(UntrustedError, TypeError):
                if build and key in build({candidate: None}):
                    return node.at(raw, key_label(key))
    return None


def _item(node: Node, key: Any) -> Node | None:
    items, fields = members.items_of(node.raw) or (), members.fields_of(node.raw)
    with suppress(TypeError, IndexError):
        if isinstance(key, str) and (name := key.removeprefix(".")) in fields:
            return node.child(Member(name, items[fields.index(name)], True))
        return node.at(items[operator.index(key)], f"[{operator.index(key)}]")
    return None


def _attribute(node: Node, key: Any) -> Node | None:
    index = _index(node)
    if index.is_module and type(key) is int:  # As in `sequential[0]`.
        key = shown(key)
    if not isinstance(key, str):
        return None
    if member := index.attributes.get(key) or index.attributes.get(key.removeprefix(".")):
        return node.child(member)
    if labelled.is_labelled(node.raw):  # As in xarray, a variable is found by its name alone.
        groups = (index.attributes[name] for name in labelled.VARIABLES if name in index.attributes)
        return next(filter(None, (entry(node.child(group), key) for group in groups)), None)
    first, dot, rest = key.partition(".")
    if index.is_module and dot and first in index.attributes:  # A key of its `state_dict`.
        return _attribute(node.child(index.attributes[first]), rest)
    return None


def lookup(node: Node, key: Any, build: Build = None) -> Node | None:
    """Return the entry or the item for a key, or else the attribute, or else None."""
    found = entry(node, key, build) if node.is_mapping else _item(node, key)
    return found or _attribute(node, key)


def child(node: Node, key: Any, build: Build = None) -> Node:
    """Like `lookup`, but raise a `SelectionError` that says which keys there are."""
    if found := lookup(node, key, build):
        return found
    where, wanted = node.where, shown(key)
    if node.is_sequence:
        fields = members.fields_of(node.raw)
        remedy = nearest(key, fields) if fields else "Use an index below that."
        count = len(members.items_of(node.raw) or ())
        raise SelectionError(f"{where} has {count} items, and no item {wanted}. {remedy}")
    keys = [member.key for member in node.members()]
    if node.is_mapping:
        raise SelectionError(f"{where} has no key {wanted}. {nearest(key, keys)}")
    start = f"{where} is a {printable(node.type)}"
    if keys and isinstance(key, str):
        raise SelectionError(f"{start}, and has no attribute {wanted}. {nearest(key, keys)}")
    raise SelectionError(
        f"{start}, so it has no {wanted} to select. Only keys, indices and the names of "
        "attributes can be selected. Load this value whole."
    )


def select(root: Node, keys: Any, build: Build = None) -> Node:
    """Return the node that a `select=` argument names."""
    path = () if keys is None else tuple(keys) if isinstance(keys, tuple | list) else (keys,)
    with suppress(TypeError):
        if type(root.raw) is dict and path and path in root.raw and path[0] not in root.raw:
            raise SelectionError(
                f"{root.contents.url}: a tuple is taken as a path of keys. For the key itself, "
                f"pass select=({shown(path)},)."
            )
    start = root
    for key in path:
        root = child(root, key, build or (lambda raw: start.at(raw).build()))
    return root


def typed_child(node: Node, text: str) -> tuple[Any, Node]:
    """Follow a key as a person types it, with no quotes. Also return it as `select=` takes it."""
    if found := lookup(node, text):
        return text, found
    if node.is_sequence and re.fullmatch(r"-?[0-9]{1,20}", text):
        items, fields = members.items_of(node.raw) or (), members.fields_of(node.raw)
        if -(count := len(items)) <= int(text) < count:
            index = int(text) % count
            is_named = len(fields) == count and type(fields[index]) is str
            member = Member(fields[index] if is_named else index, items[index], is_named)
            return int(text), node.child(member)
        raise SelectionError(f"{node.where} has {count} items. Use an index below that.")
    listed = [] if type(node.raw) in (list, tuple) else node.members()
    names = [each.key if type(each.key) is str else node.key_text(each) for each in listed]
    if text in names:
        member = listed[names.index(text)]
        return member.key, node.child(member)
    remedy = "Give an index." if node.is_sequence else "Leave that key out."
    remedy = nearest(text, names) if names else remedy
    raise SelectionError(
        f"{node.where} ({printable(node.type)}) has no key {shown(text)}. {remedy}"
    )


def find(contents: Contents, keys: Iterable[str], dump: int = 0, trusted: Trusted = ()) -> Node:
    """Return the node that keys from the command line lead to."""
    count = 0
    for count, node in enumerate(dumps_of(contents, trusted), 1):
        if count > dump:
            for text in keys:
                _, node = typed_child(node, text)
            return node
    raise SelectionError(
        f"{contents.url}: there is no dump {dump}: it holds {count}, counted from 0. Choose a "
        "lower number."
    )


def nearest(key: Any, keys: Iterable[Any]) -> str:
    """Return a sentence that names the keys most like one that is missing."""
    known = {str(each): each for each, _ in zip(keys, range(_MOST_KEYS_COMPARED)) if is_text(each)}
    close = difflib.get_close_matches(str(key), known, 3, 0.5)
    listed = ", ".join(shown(known[text]) for text in close or list(known)[:8])
    if close:
        return f"The nearest: {listed}."
    return f"It has {listed}{', ...' if len(known) > 8 else '.'}" if known else "See its outline."
