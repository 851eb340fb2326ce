"""The parts of xarray's objects in an inert graph."""

from __future__ import annotations

from typing import Any

from archiver import kinds
from archiver.pickling.parse.graph import Call

ARRAY, VARIABLE, LABELS = (
    f"{kinds.PREFIX}xarray_{name}" for name in ("array", "variable", "labels")
)
VARIABLES = ("data_vars", "coords", "children")
"""The members whose entries xarray itself finds by name."""


def is_labelled(node: Any) -> bool:
    return type(node) is Call and (node.name or "").startswith(f"{kinds.PREFIX}xarray_")


def _variable(node: Any) -> Any:
    return node.args[0] if is_labelled(node) and node.name == ARRAY and node.args else node


def members(node: Any) -> list[tuple[str, Any]]:
    """Return the attributes that a user of xarray knows. A DataArray has its variable's too."""
    found: dict[Any, Any] = {}
    for each in filter(is_labelled, (_variable(node), node)):
        for _, state in each.states:
            found |= state if type(state) is dict else {}
    return [(name, found[name]) for name in (*VARIABLES, "attrs", "encoding") if name in found]


def dims(node: Any) -> list[str] | None:
    """Return the names of a variable's dimensions, if they are text."""
    node = _variable(node)
    if not is_labelled(node) or node.name not in (VARIABLE, LABELS) or len(node.args) < 2:
        return None
    names = node.args[1]
    return list(names) if type(names) is tuple and all(type(n) is str for n in names) else None
