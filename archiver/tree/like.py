"""`like=`: load the leaves of a saved tree into the structure of the caller's own.

The caller's tree is copied with a `Slot` in place of each leaf. The copy is then taken apart as
pickle would, and compared with the saved graph. So any node type works, and none is built from
the file, which is why none needs trust.

Invariant: each leaf of the result is a saved value. A saved value that has no place is an error,
and a static field that differs is a warning. Only functions and classes are not compared.
"""

from __future__ import annotations

import inspect
import pickle
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from archiver.checks import malformed
from archiver.codecs.core import table
from archiver.codecs.jax import trees
from archiver.codecs.jax.trees import Slot
from archiver.errors import ArchiveError, MismatchError, UsageError, printable, shown
from archiver.pickling.load.loading import Building, needs
from archiver.pickling.load.trust import Trust
from archiver.pickling.parse.graph import ATOMS, NAMED_TUPLE, Call, Symbol, persistent_id
from archiver.tree import members
from archiver.tree.members import Member
from archiver.tree.node import Node

_NUMBERS = (bool, int, float, complex)


class _Parts(NamedTuple):
    members: dict[Any, Member]
    is_named_tuple: bool = False


class Match:
    """Use `choose` to get the node to build, and then `finish` with its object."""

    def __init__(self, like: Any, building: Building) -> None:
        self._building, self._url = building, building.loader.url
        try:
            self._slots, self._definition = trees.flatten(like)
            self._template = self._definition.unflatten(self._slots)
        except Exception as error:
            raise UsageError(
                f"{self._url}: like= is not a tree that JAX can take apart and put together with "
                f"other leaves: {printable(repr(error), 300)}. Pass its arrays in a dict."
            ) from error
        self._found: dict[Slot, Node] = {}
        self._errors: list[str] = []
        self._statics: list[str] = []
        self._compared: dict[tuple[int, int], tuple[Any, bool]] = {}

    def choose(self, root: Node) -> list[Any]:
        """Return the graph node of each leaf. Raise if the trees differ."""
        self._walk(self._template, root)
        if not self._errors and len(self._found) < len(self._slots):
            self._errors.append("like has a node that keeps its leaves where pickle does not look")
        self._raise_errors()
        if self._statics:
            warnings.warn(
                f"{self._url}: these static fields have the values of like, and not the saved "
                f"ones:{_listed(self._statics)}\nIf one is part of the state, make it a leaf, or "
                "load it with select=.",
                stacklevel=2,
            )
        return [None if trees.is_empty(s.like) else self._found[s].raw for s in self._slots]

    def finish(self, values: list[Any]) -> Any:
        for slot, value in zip(self._slots, values):
            if trees.is_array(slot.like):  # The file had not told the form of every value.
                is_array = trees.is_array(value)
                self._check_array(slot.like, self._found[slot], is_array and trees.form_of(value))
        self._raise_errors()
        with self._building.failures():
            return self._definition.unflatten(map(_leaf, self._slots, values))

    def _raise_errors(self) -> None:
        if self._errors:
            raise MismatchError(
                f"{self._url}: like= does not match what was saved:{_listed(self._errors)}\n"
                "Change like, or select= the part that matches it."
            )

    def _walk(self, like: Any, node: Node) -> None:
        if type(like) is Slot:
            if self._found.setdefault(like, node).raw is not node.raw:
                self._differ(node, f"like has one leaf for this and for {self._found[like].place}")
            return self._check_leaf(like.like, node)
        if not trees.has_slot(like):
            if not self._is_same(like, node):
                text = f"{_place(node)}: saved {_described(node)}, like has {shown(like)}"
                (self._errors if node.nbytes else self._statics).append(text)
            return None
        pair = self._pair(like, node)
        if pair is None:
            return self._differ(node, f"like has a {type(like).__name__}")
        wanted, saved = pair
        for key, member in wanted.items():
            if key in saved:
                self._walk(member.raw, _child(node, saved[key]))
            else:
                notes = self._errors if trees.has_slot(member.raw) else self._statics
                notes.append(f"{_child(node, member).place}: in like, but not saved")
        for key, member in saved.items():
            if key not in wanted:
                child = _child(node, member)
                # Another version of a library may keep other private attributes.
                is_detail = member.is_attribute and member.key[:1] == "_" and not child.nbytes
                notes = self._statics if is_detail else self._errors
                notes.append(f"{child.place}: saved, but not in like")
        return None

    def _differ(self, node: Node, text: str) -> None:
        self._errors.append(f"{_place(node)}: saved {_described(node)}, but {text}")

    def _check_leaf(self, like: Any, node: Node) -> None:
        parts = self._saved_parts(node.raw) if _is_container(node.raw) else None
        if like is ...:
            return
        if trees.is_empty(like):
            is_empty = node.raw is None if like is None else parts is not None and not parts.members
            if not is_empty:
                self._differ(node, f"like has {shown(like)}")
        elif trees.is_array(like):
            if node.shape is not None or type(node.raw) is not Call or parts is not None:
                saved = node.shape is not None and self._saved_form(node, like)
                self._check_array(like, node, saved)
            if type(number := persistent_id(node.raw)) is int:
                self._building.loader.placements.setdefault(number, trees.placement_for(like))
        elif parts is not None or node.raw is None or (type(like) in _NUMBERS and node.shape):
            self._differ(node, f"like has {shown(like)}")

    def _saved_form(self, node: Node, like: Any) -> tuple[Any, Any]:
        if key := node.view.get("key"):
            with malformed(self._url, "a random key"):
                return trees.form_of_keys(node.shape or (), key)
        # For a text or a structure, the manifest has only a code. `finish` compares the dtypes.
        is_code = str(node.dtype).startswith(("<", ">", "|"))
        return node.shape, trees.form_of(like)[1] if is_code else node.dtype

    def _check_array(self, like: Any, node: Node, saved: Any) -> None:
        """`saved` is the shape and the dtype, or False if the saved value is no array."""
        shape, dtype = trees.form_of(like)
        if not saved:
            # Before its first step, a state often has a Python number in place of an array.
            if shape or type(node.raw) not in _NUMBERS:
                self._differ(node, f"like has {dtype} {list(shape)}")
        elif saved[0] != shape or saved[1] != dtype:
            self._errors.append(
                f"{_place(node)}: saved {printable(saved[1])} {shown(list(saved[0]))}, but like "
                f"has {dtype} {list(shape)}"
            )

    def _is_same(self, like: Any, node: Node) -> bool:
        """Whether a static field equals the saved one. Nothing that needs trust is built."""
        if type(node.raw) in ATOMS:
            return _equal(like, node.raw)
        pair = id(like), id(node.raw)
        if pair not in self._compared:
            self._compared[pair] = like, True  # Ends a cycle, and keeps the id from being reused.
            self._compared[pair] = like, self._compare(like, node)
        return self._compared[pair][1]

    def _compare(self, like: Any, node: Node) -> bool:
        if not _is_container(node.raw):
            if not Trust().missing(needs(node.raw, self._building.trust)[0]):
                with suppress(ArchiveError):
                    return _equal(like, node.build())
                return False
            if _is_code(like) or (callable(like) and type(node.raw) is Symbol):
                return True
        if (pair := self._pair(like, node)) is None:
            return False
        wanted, saved = pair
        return wanted.keys() == saved.keys() and all(
            self._is_same(member.raw, node.at(saved[key].raw)) for key, member in wanted.items()
        )

    def _pair(self, like: Any, node: Node) -> tuple[dict[Any, Member], dict[Any, Member]] | None:
        """Return the members of both, or None if one of them cannot be taken apart."""
        wanted, saved = _parts_of(like), self._saved_parts(node.raw)
        if wanted is None or saved is None:
            return None
        if wanted.is_named_tuple and not saved.is_named_tuple and node.is_sequence:
            return dict(enumerate(wanted.members.values())), saved.members
        return wanted.members, saved.members

    def _saved_parts(self, raw: Any) -> _Parts | None:
        if type(raw) is Call and raw.name == NAMED_TUPLE:
            with malformed(self._url, "a named tuple"):
                return _named_parts(members.fields_of(raw), raw.args[2:])
        if type(raw) not in (dict, list, tuple, Call) or table.kind_info(getattr(raw, "name", "")):
            return None
        with malformed(self._url, "a key"):
            return _parts(each._replace(key=self._key(each.key)) for each in _members(raw))

    def _key(self, raw: Any) -> Any:
        return raw if members.is_text(raw) else self._building.build(raw)


def _leaf(slot: Slot, value: Any) -> Any:
    if trees.is_empty(slot.like):
        return slot.like.copy() if isinstance(slot.like, dict | list) else slot.like
    return trees.fitted(value, slot.like)


def _is_container(raw: Any) -> bool:
    if type(raw) is Call:
        return raw.name == NAMED_TUPLE or members.entries_of(raw) is not None
    return type(raw) in (dict, list, tuple)


def _is_code(value: Any) -> bool:
    is_wrapper = callable(value) and hasattr(value, "__wrapped__")  # Such as a jitted function.
    return is_wrapper or inspect.isroutine(value) or isinstance(value, type | partial)


def _equal(one: Any, other: Any) -> bool:
    with suppress(Exception):  # Arrays cannot say so, and NaN is not equal to itself.
        if one == other:
            return True
    with suppress(Exception):
        return pickle.dumps(one) == pickle.dumps(other)
    return False


def _parts_of(value: Any) -> _Parts | None:
    """Take one of the caller's objects apart, as if it had been saved and parsed."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _named_parts(value._fields, value)
    if type(value) not in (dict, list, tuple):
        try:
            reduced: Any = [*value.__reduce_ex__(5), None, None, None]
            args, state, items, pairs = reduced[1:5]
            value = Call(None, tuple(args))
            value.items, value.pairs = items and list(items), pairs and list(pairs)
        except Exception:
            return None
        value.states = () if state is None else ((None, state),)
    return _parts(_members(value))


def _named_parts(fields: Any, items: Any) -> _Parts:
    pairs = zip(fields, items, strict=True)
    return _Parts(
        _parts(Member(str.__str__(name), each, True) for name, each in pairs).members, True
    )


def _parts(found: Iterator[Member]) -> _Parts:
    by_key: dict[Any, Member] = {}
    for number, member in enumerate(found):
        # An object may have an entry and an attribute of one name. Neither may hide the other.
        by_key[(Member, number) if member.key in by_key else member.key] = member
    return _Parts(by_key)


def _members(raw: Any) -> Iterator[Member]:
    """Yield all that a container or a call holds, but for the classes among its arguments."""
    if type(raw) is not Call:
        yield from (
            Member(*pair) for pair in (raw.items() if type(raw) is dict else enumerate(raw))
        )
        return
    args = [arg for arg in raw.args if not isinstance(arg, type)]
    is_wrapper = len(args) == 1 and type(args[0]) in (dict, list, tuple)
    for held in (args[0] if is_wrapper else args, raw.kwargs or {}, raw.items or ()):
        yield from _members(held)
    yield from (Member(*pair) for pair in raw.pairs or ())
    for _, state in raw.states:
        groups = [each for each in state if each is not None] if type(state) is tuple else [state]
        if not all(type(each) is dict and {str} >= {*map(type, each)} for each in groups):
            yield Member("<state>", state, True)
        elif type(state) is dict and len(state) == 1 and type(state.get("_mapping")) is dict:
            yield from _members(state["_mapping"])  # A `State` of flax.
        else:
            for name, each in (pair for group in groups for pair in group.items()):
                yield Member("value" if name in members.BOXED_NAMES else name, each, True)


def _child(node: Node, member: Member) -> Node:
    label = f".{printable(member.key)}" if member.is_attribute else f"[{shown(member.key)}]"
    return node.at(member.raw, label)


def _place(node: Node) -> str:
    return node.place or "the object"


def _described(node: Node) -> str:
    if node.shape is not None:
        return f"{printable(node.dtype)} {shown(list(node.shape))}"
    return node.short_text() or f"a {printable(node.type)}"


def _listed(texts: list[str]) -> str:
    return "".join(f"\n  {text}" for text in texts)
