"""Follow keys and indices through an inert graph."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from archiver.codecs.core import table
from archiver.errors import SelectionError, UntrustedError, printable, shown
from archiver.pickling.parse.graph import ATOMS, NAMED_TUPLE, Call, Symbol, reachable
from archiver.pickling.save.places import key_label

_MOST_KEYS_COMPARED = 20_000
_NOT_SEQUENCES = {"builtins.set", "builtins.frozenset", "collections.OrderedDict"}
_HASHABLE = ATOMS - {bytearray}


def entries_of(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return the pairs of a dict, or of what looks like a subclass of dict."""
    if type(node) is dict:
        return node.items()
    if type(node) is not Call or table.kind_info(node.name):
        return None
    if node.pairs is None and len(node.args) == 1 and type(node.args[0]) is dict:
        return node.args[0].items()  # How a Counter pickles.
    empty = node.name in ("collections.OrderedDict", "collections.defaultdict")
    return node.pairs or (() if empty else None)


def items_of(node: Any) -> Sequence[Any] | None:
    """Return the items of a list or tuple, or of what looks like a subclass of one."""
    if type(node) in (list, tuple):
        return node
    if type(node) is not Call:
        return None
    if node.name == NAMED_TUPLE:
        return node.args[2:]
    if node.items is not None or node.name in _NOT_SEQUENCES or table.kind_info(node.name):
        return node.items
    shapes = [type(arg) for arg in node.args]
    if shapes in ([tuple], [list]) or (node.name == "time.struct_time" and tuple in shapes[:1]):
        return node.args[0]
    # A plain pickle does not mark its named tuples, so arguments are the best guess there.
    in_plain_file = type(node.callee) is Symbol and node.callee.parser.url
    return node.args if in_plain_file and shapes and node.kwargs == {} and not node.states else None


def fields_of(node: Any) -> Sequence[Any]:
    is_named = type(node) is Call and node.name == NAMED_TUPLE and len(node.args) > 1
    return node.args[1] if is_named and type(node.args[1]) is tuple else ()


def type_name(node: Any) -> str:
    """Return the dotted name of the class that a node would have, as far as the stream says."""
    if type(node) is Symbol:
        return "type" if node.definition else "name"
    if type(node) is not Call:
        return type(node).__name__
    if info := table.kind_info(node.name):
        has_class = info.cls is not None and info.cls < len(node.args)
        return _class_name(node.args[info.cls or 0]) if has_class else info.type_name
    return "function" if (node.name or "").endswith("._make_function") else _class_name(node.callee)


def _class_name(node: Any) -> str:
    if type(node) is not Symbol:
        return "object"
    if node.name:
        return node.name.removeprefix("builtins.")
    args = node.definition.args if node.definition else ()
    return next((arg for arg in args if type(arg) is str), "object")


def as_path(select: Any) -> tuple[Any, ...]:
    if select is None:
        return ()
    return tuple(select) if isinstance(select, tuple | list) else (select,)


def follow(root: Any, select: Any, url: str, build: Callable[[Any], Any]) -> Any:
    """Return the node that `select` names. `build` makes keys that are objects, such as dates."""
    node, place = root, ""
    keys = as_path(select)
    with suppress(TypeError):
        if type(root) is dict and keys and keys in root and keys[0] not in root:
            raise SelectionError(
                f"{url}: a tuple is taken as a path of keys. For the key itself, pass "
                f"select=({shown(keys)},)."
            )
    for key in keys:
        node = _child(node, key, f"{url}: {place or 'the object'}", build)
        place += key_label(key)
    return node


def _child(node: Any, key: Any, where: str, build: Callable[[Any], Any]) -> Any:
    wanted = shown(key)
    if (entries := entries_of(node)) is not None:
        with suppress(TypeError, KeyError):
            return (node if type(node) is dict else dict(entries))[key]
        for candidate, value in entries:
            if type(candidate) not in ATOMS and any(reachable(candidate)):
                with suppress(UntrustedError, TypeError):
                    if key in {build(candidate)}:
                        return value
        known = (each for each, _ in entries)
        raise SelectionError(f"{where} has no key {wanted}. {nearest(key, known)}")
    items, fields = items_of(node), fields_of(node)
    if items is None:
        raise SelectionError(
            f"{where} is a {printable(type_name(node))}, so it has no {wanted} to select. "
            "select goes into dicts, lists and tuples: load this value whole."
        )
    with suppress(TypeError, IndexError):
        return items[
            fields.index(key) if isinstance(key, str) and key in fields else operator.index(key)
        ]
    remedy = nearest(key, fields) if fields else "Use an index below that."
    raise SelectionError(f"{where} has {len(items)} items, and no item {wanted}. {remedy}")


def nearest(key: Any, keys: Iterable[Any]) -> str:
    """Return a sentence that names the keys most like one that is missing."""
    known = {str(each): each for each, _ in zip(keys, range(_MOST_KEYS_COMPARED)) if is_text(each)}
    close = difflib.get_close_matches(str(key), known, 3, 0.5)
    listed = ", ".join(shown(known[text]) for text in close or list(known)[:8])
    if close:
        return f"The nearest: {listed}."
    return f"It has {listed}{', ...' if len(known) > 8 else '.'}" if known else "See its outline."


def is_text(key: Any) -> bool:
    """Whether a key can be hashed, and prints as what it is, at a bounded cost."""
    parts = key if type(key) is tuple else (key,)
    return all(
        type(part) in _HASHABLE and (type(part) is not int or part.bit_length() < 4096)
        for part in parts
    )
