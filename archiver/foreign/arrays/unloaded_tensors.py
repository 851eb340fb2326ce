"""Open a `torch.save` file of plain tensors, to be dumped piece by piece and with no torch."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from typing import Any

from archiver.codecs.core import table
from archiver.codecs.core.rules import Rule
from archiver.codecs.numpy.unloaded import UnloadedParameter
from archiver.pickling.load.contents import Contents
from archiver.pickling.parse.graph import Call, Supplied, Symbol, reachable
from archiver.pickling.parse.plain_views import TENSORS
from archiver.tree import arrays
from archiver.tree.node import Node

_PARAMETER = "torch._utils._rebuild_parameter"


def opened(contents: Contents) -> tuple[Any] | None:
    """Return the object with its tensors unloaded, or None if any part needs the real ones."""
    if contents.plain is None or contents.plain.format != "torch.save file":
        return None
    # The graph is changed below, so it must not be the one that `contents` keeps.
    with closing(contents.parser(contents.stream())) as parser:
        root = Node(contents.parse(parser).root, contents)
    sources: set[Any] = set()
    replaced: set[Call] = set()
    for node in list(reachable(root.raw)):
        if type(node) is not Call:
            continue
        if node.name == _PARAMETER and len(node.args) == 3 and _is_tensor(node.args[0], replaced):
            node.callee, node.args = Supplied(Rule(_parameter)), node.args[:2]
        elif "offset" in (value := root.at(node)).view and (array := _tensor(value)):
            sources.add(array.source)
            node.callee, node.args = Supplied(Rule(lambda _, found=array: found)), ()
            replaced.add(node)
    if not all(map(_is_plain, reachable(root.raw))):
        return None
    for source in sources:
        source.check()
    return (root.build(),)


def _is_tensor(node: Any, replaced: set[Call]) -> bool:
    return type(node) is Call and (node.name in TENSORS or node in replaced)


def _tensor(value: Node) -> Any:
    array = arrays.array_of(value)
    if array is None or array.dtype.startswith("q"):
        return None
    return replace(array, flags={**array.flags, "requires_grad": arrays.requires_grad(value)})


def _parameter(loader: Any, data: Any, requires_grad: Any) -> UnloadedParameter:
    return UnloadedParameter(data, bool(requires_grad))


def _is_plain(node: Any) -> bool:
    if type(node) is Symbol:
        return table.ALLOWED.get(node.name or "", "").startswith(("python.stdlib", "numpy"))
    return type(node.callee) is not Supplied or not node.callee.view
