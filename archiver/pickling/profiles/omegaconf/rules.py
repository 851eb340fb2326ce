"""The rules for OmegaConf's nodes, and for the type hints in their metadata.

Nothing here reads a value through a config's own methods, so no interpolation is resolved.
"""

from __future__ import annotations

import enum
import pathlib
import typing
from functools import partial
from typing import Any

from omegaconf.base import Container, ContainerMetadata, Metadata, Node, UnionNode
from omegaconf.dictconfig import DictConfig

from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule, expect
from archiver.pickling.profiles.catalog import find
from archiver.pickling.profiles.omegaconf import names
from archiver.pickling.profiles.review import Review

_FORMS = [*map(find, names.TYPING), dict, list, tuple]
_SIMPLE = [None, ..., type(None), bool, bytes, float, int, object, str, pathlib.Path]
_HINTS = {id(each) for each in _FORMS + _SIMPLE}
_HINT_FIELDS = {"ref_type", "object_type", "key_type", "element_type"}
_METADATA_FIELDS = {"optional", "key", "flags", "flags_root", "resolver_cache"} | _HINT_FIELDS
_NODE_FIELDS = {"_metadata", "_parent", "_content", "_val", "enum_type", "fields", "ref_type"}
_MAX_HINT_PARTS = 1000
_MAX_DEPTH = 1000


def objection(name: str) -> str:
    """No version is refused: OmegaConf has no C code that could trust a state."""
    return ""


def rule(name: str, review: Review) -> Rule:
    if name in names.SUBSCRIPTS:
        return Rule(partial(_subscript, review))
    found: Any = find(name)
    if name in names.TYPING:
        return Rule(value=found)
    if name == names.ESCAPED:
        return Rule(lambda loader, text: str.__new__(found, expect(text, str)))
    finish = _finish_metadata if name in names.METADATA else _finish_node
    return review.rule(lambda: object.__new__(found), finish, found)


def _subscript(review: Review, loader: Loader, form: Any, args: Any) -> Any:
    require(any(form is each for each in _FORMS), "it indexes a value that is not a type hint")
    parts = args if type(args) is tuple else (args,)
    if form is not typing.Literal:
        _check_hints(list(parts), review)
    else:
        simple = (bool, bytes, int, str, type(None))
        require(all(type(each) in simple or review.trusts(each) for each in parts), "bad Literal")
    return form[args]


def _check_hints(hints: list[Any], review: Review) -> None:
    """Refuse text, which `typing` would compile, and classes that OmegaConf would call."""
    for hint in hints:  # It grows.
        require(len(hints) <= _MAX_HINT_PARTS, "a type hint is too large")
        if id(hint) in _HINTS or (isinstance(hint, type) and review.trusts(hint)):
            continue
        require(origin := typing.get_origin(hint), f"a {type(hint).__name__} is not a type hint")
        if origin is not typing.Literal:
            hints += typing.get_args(hint)


def _fields(state: Any, known: set[str]) -> dict[str, Any]:
    for name in expect(state, dict):
        require(type(name) is str and name in known, "it has an unknown attribute")
    return dict(state)


def _finish_metadata(metadata: Any, state: Any, review: Review) -> None:
    state = _fields(state, _METADATA_FIELDS)
    _check_hints([state.get(name) for name in _HINT_FIELDS], review)
    expect(state["flags"], dict, type(None))
    vars(metadata).update(state)


def _finish_node(node: Any, state: Any, review: Review) -> None:
    state = _fields(state, _NODE_FIELDS)
    expect(state["_metadata"], ContainerMetadata if isinstance(node, Container) else Metadata)
    _check_hints([state.get("ref_type"), kind := state.get("enum_type")], review)
    require(kind is None or issubclass(kind, enum.Enum), "enum_type is not an Enum")
    content = state.get("_content")
    if content is None or isinstance(content, str):  # Text is an interpolation, or "???".
        children = []
    elif isinstance(node, DictConfig):
        children = list(expect(content, dict).values())
    else:
        children = [content] if isinstance(node, UnionNode) else expect(content, list, tuple)
    require(
        all(isinstance(child, Node) for child in children), "it holds a value that is not a node"
    )
    _check_ancestors(node, state["_parent"])
    node.__setstate__(state)


def _check_ancestors(node: Any, parent: Any) -> None:
    """OmegaConf follows parents to the root in a loop. The last node of a cycle finds the cycle."""
    for _ in range(_MAX_DEPTH):
        if parent is None:
            return
        require(isinstance(parent, Container | UnionNode), "its parent is not a container")
        require(parent is not node, "it is its own ancestor")
        parent = vars(parent).get("_parent")
    raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
