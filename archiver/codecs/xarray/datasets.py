"""Save and load Datasets, DataArrays and DataTrees. A load makes each empty, and then fills it."""

from __future__ import annotations

from typing import Any

import xarray as xr
from xarray.core.datatree import DatasetView
from xarray.core.variable import calculate_dimensions

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, instance, kind_rules
from archiver.codecs.core.saver import Saver
from archiver.codecs.xarray.variables import with_state


def _filled(**state: Any) -> dict[str, Any]:
    return {name: value for name, value in state.items() if value}


def _contents(dataset: Any) -> dict[str, Any]:
    variables, labels = dataset._variables, dataset._coord_names
    return _filled(
        data_vars={name: each for name, each in variables.items() if name not in labels},
        coords={name: each for name, each in variables.items() if name in labels},
        indexes=dict(dataset._indexes),
        order=list(variables),
        dims=list(dataset._dims),
    )


def _reduce_dataset(dataset: Any, saver: Saver) -> Any:
    if type(dataset) not in (xr.Dataset, DatasetView):
        return NotImplemented
    args = (True,) if type(dataset) is DatasetView else ()
    return with_state(kinds.xarray_dataset, args, dataset, **_contents(dataset))


def _build_dataset(loader: Loader, is_view: Any = False) -> Any:
    return xr.DataTree().dataset if expect(is_view, bool) else xr.Dataset()


def _reduce_array(array: Any, saver: Saver) -> Any:
    if type(array) is not xr.DataArray:
        return NotImplemented
    state = _filled(coords=dict(array._coords), indexes=dict(array._indexes))
    reduced = kinds.xarray_array, (array.variable, array.name)
    return (*reduced, state, None, None, kinds.xarray_state) if state else reduced


def _build_array(loader: Loader, variable: Any, name: Any) -> Any:
    hash(name)
    return xr.DataArray(instance(variable, xr.Variable), {}, name=name, indexes={}, fastpath=True)


def _reduce_tree(tree: Any, saver: Saver) -> Any:
    """A tree is saved whole, so a node with a parent is saved as its root and its path."""
    if type(tree) is not xr.DataTree:
        return NotImplemented
    if tree.parent is not None:
        names = [node.name for node in (*reversed(tree.parents), tree)]
        return kinds.xarray_node, (tree.root, tuple(names[1:]))
    return _Branch(tree).reduced()


class _Branch:
    """A node without its parent."""

    def __init__(self, node: Any) -> None:
        self._node = node

    def reduced(self, saver: Saver | None = None) -> Any:
        node = self._node
        children = {name: _Branch(child) for name, child in node.children.items()}
        state = _contents(node.to_dataset(inherit=False)) | _filled(children=children)
        return with_state(kinds.xarray_tree, (node.name,), node, **state)


def _find_node(loader: Loader, root: Any, names: Any) -> Any:
    """Return the node at a path.

    An attribute may refer to a node of its own tree before that node is built. The node is then
    created as an empty placeholder, which `_fill_tree` fills.
    """
    node = expect(root, xr.DataTree)
    for name in expect(names, tuple):
        if name not in node.children:
            node.children = {**node.children, name: xr.DataTree()}
        node = node.children[name]
    return node


def _fill_tree(tree: Any, dataset: Any, children: dict[str, Any]) -> None:
    """Set a node's data and children.

    A placeholder from `_find_node` stays in the tree, and takes the contents of the child of the
    same name. Nothing else refers to that child.
    """
    waiting = dict(tree.children)
    require(waiting.keys() <= children.keys(), "a tree is filled twice, or lacks a node")
    tree.children = {}
    for name, node in waiting.items():
        branch, children[name] = children[name], node
        own, below = branch.to_dataset(inherit=False), dict(branch.children)
        branch.children = {}
        _fill_tree(node, own, below)
        node._attrs, node._encoding = branch._attrs, branch._encoding
    tree._set_node_data(dataset)
    tree.children = children


def _named(state: dict[str, Any], key: str, cls: type) -> dict[Any, Any]:
    return {name: instance(each, cls) for name, each in expect(state.get(key, {}), dict).items()}


def _fill_dataset(dataset: Any, state: dict[str, Any]) -> Any:
    coords, indexes = _named(state, "coords", xr.Variable), _named(state, "indexes", xr.Index)
    data_vars = _named(state, "data_vars", xr.Variable)
    found = data_vars | coords
    variables = {name: found[name] for name in expect(state.get("order", []), list)}
    require(len(variables) == len(data_vars) + len(coords), "the variables do not add up")
    require(indexes.keys() <= coords.keys(), "an index has no coordinate")
    sizes = calculate_dimensions(variables)
    dims = {name: sizes[name] for name in expect(state.get("dims", []), list) if name in sizes}
    dataset._variables, dataset._coord_names = variables, set(coords)
    dataset._dims, dataset._indexes = dims | sizes, indexes
    return dataset


def _set_state(loader: Loader, obj: Any, state: Any) -> None:
    expect(state, dict)
    if type(obj) is xr.DataArray:
        coords, indexes = _named(state, "coords", xr.Variable), _named(state, "indexes", xr.Index)
        require(indexes.keys() <= coords.keys(), "an index has no coordinate")
        sizes = calculate_dimensions(dict(enumerate([obj.variable, *coords.values()])))
        require(sizes.keys() == set(obj.dims), "a coordinate has another dimension")
        obj._coords, obj._indexes = coords, indexes
        return
    if type(obj) is xr.DataTree:
        require(obj.parent is None, "a tree is filled twice")
        _fill_tree(obj, _fill_dataset(xr.Dataset(), state), _named(state, "children", xr.DataTree))
    elif type(obj) in (xr.Dataset, DatasetView):
        _fill_dataset(obj, state)
    else:
        expect(obj, xr.Variable, xr.IndexVariable)
    obj._attrs = instance(state.get("attrs", {}), dict)
    obj._encoding = instance(state.get("encoding", {}), dict)


REDUCERS = {
    xr.Dataset: _reduce_dataset,
    xr.DataArray: _reduce_array,
    xr.DataTree: _reduce_tree,
    _Branch: _Branch.reduced,
}
RULES = kind_rules(
    xarray_dataset=_build_dataset,
    xarray_array=_build_array,
    xarray_tree=lambda loader, name: xr.DataTree(name=name),
    xarray_node=_find_node,
    xarray_state=_set_state,
)
