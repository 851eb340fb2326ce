"""What a node of an inert graph holds: its entries, its items and its attributes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

from archiver import kinds
from archiver.codecs.core import table
from archiver.pickling.parse.graph import IMMUTABLE, NAMED_TUPLE, Call, Symbol, persistent_id
from archiver.tree import labelled

MODULE_GROUPS = ("_parameters", "_buffers", "_modules")
"""The attributes in which a `torch.nn.Module` keeps its members, in the order of `state_dict`."""
BOXED_NAMES = ("value", "_raw_value", "raw_value")
"""The attribute in which a variable of flax keeps its array, in one version or another."""
_MOST_STATE_PARTS = 100
_NOT_SEQUENCES = {"builtins.set", "builtins.frozenset", "collections.OrderedDict"}


class Member(NamedTuple):
    key: Any
    """An index, an attribute's name, or the graph node of a dict's key."""
    raw: Any
    """The graph node of the value."""
    is_attribute: bool = False


class Items:
    """The members of a list or a tuple, each made only when it is reached."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Member]:
        return starmap(Member, enumerate(self._items))


def entries_of(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return the pairs of a dict, or of what looks like a subclass of dict."""
    if type(node) is dict:
        return node.items()
    if type(node) is not Call or table.kind_info(node.name):
        return None
    if node.name == "flax.nnx.statelib.State":
        held = _attributes(node).get("_mapping")
        return held.items() if type(held) is dict else None
    if node.pairs is None and len(node.args) == 1 and type(node.args[0]) is dict:
        return node.args[0].items()  # How a Counter pickles.
    empty = node.name in ("collections.OrderedDict", "collections.defaultdict")
    return () if empty and node.pairs is None else node.pairs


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
    in_plain_file = type(node.callee) is Symbol and node.callee.in_plain_file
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


def state_of(node: Any) -> Iterator[tuple[str, Any]]:
    """Yield an object's saved attributes."""
    yield from labelled.members(node)
    for part in _state_dicts(node):
        yield from ((name, each) for name, each in part.items() if type(name) is str)


def _state_dicts(node: Any) -> list[dict[Any, Any]]:
    found = []
    for setter, state in node.states if type(node) is Call else ():
        parts = state[:_MOST_STATE_PARTS] if type(state) is tuple else (state,)
        found += [part for part in parts if setter is None and type(part) is dict]
    return found


def _attributes(node: Any) -> Mapping[Any, Any]:
    """Return its saved attributes without copying them, since many objects may share a state."""
    parts = _state_dicts(node)
    return parts[0] if len(parts) == 1 else ChainMap(*reversed(parts))


def boxed(node: Any) -> Any:
    """Return the array in an `nnx.Variable` or a `Partitioned` of flax, or else None."""
    if type(node) is not Call or not node.states:
        return None
    state = _attributes(node)
    if "_var_metadata" not in state and node.name != "flax.core.meta.Partitioned":
        return None
    held = next((state[name] for name in BOXED_NAMES if name in state), None)
    return held if persistent_id(held) is not None else None


def ml_dtype(node: Any) -> str | None:
    """Return the name of an array's dtype, if it is one of ml_dtypes', such as bfloat16."""
    dtype = node.args[1] if type(node) is Call and len(node.args) == 2 else None
    if type(dtype) is not Call or dtype.name != f"{kinds.PREFIX}numpy_dtype" or not dtype.args:
        return None
    name = dtype.args[0].name if type(dtype.args[0]) is Symbol else None
    return name.removeprefix("ml_dtypes.") if name and name.startswith("ml_dtypes.") else None


def module_members(node: Any, *, persistent_only: bool = False) -> list[Member] | None:
    """Return a torch module's parameters, buffers and submodules, or None for any other object.

    `persistent_only` leaves out the buffers that `state_dict` leaves out.
    """
    state = _attributes(node)
    if not all(group in state for group in MODULE_GROUPS):
        return None
    left_out = _texts_in(state.get("_non_persistent_buffers_set")) if persistent_only else ()
    return [
        Member(key, each, True)
        for group in MODULE_GROUPS
        for key, each in entries_of(state[group]) or ()
        if type(key) is str and each is not None and not (group == "_buffers" and key in left_out)
    ]


def _texts_in(node: Any) -> set[str]:
    if type(node) is Call and node.args:  # Before protocol 4, a set is pickled as `set([...])`.
        node = node.args[0]
    return {each for each in node if type(each) is str} if type(node) in (set, list) else set()


def is_text(key: Any) -> bool:
    """Whether a key can be hashed, and prints as what it is, at a bounded cost."""
    parts = key if type(key) is tuple else (key,)
    return all(
        type(part) in IMMUTABLE and (type(part) is not int or part.bit_length() < 4096)
        for part in parts
    )
