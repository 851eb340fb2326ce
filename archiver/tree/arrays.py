"""Read the bytes of a node that is an array, without its library. Each read is verified."""

from __future__ import annotations

import math
from collections import Counter
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

from archiver import kinds, limits
from archiver.checks import malformed, require
from archiver.codecs.core import table
from archiver.container.read.store_source import StoreSource
from archiver.errors import RefusedError
from archiver.pickling.load.contents import Contents
from archiver.pickling.parse import plain_views
from archiver.pickling.parse.graph import Call, Supplied, SuppliedView
from archiver.tree import labelled, members
from archiver.tree.node import Node

if TYPE_CHECKING:  # These import NumPy, which a listing does without.
    from archiver.codecs.arrays.blocks import Block, Grid
    from archiver.codecs.numpy.unloaded import Unloaded
    from archiver.storage.base import Source

_TIMES_STORED = 16
_USUAL_ITEM_BYTES = 4
_BOXES = f"{kinds.PREFIX}torch_boxes"
_DENSE_KINDS = {
    kinds.PREFIX + name for name in ("jax_array", "numpy_array", "torch_tensor", "torch_empty")
}
_WRAPPERS = {
    *(kinds.PREFIX + name for name in ("numpy_subclass", "torch_parameter", "torch_subclass")),
    *(labelled.ARRAY, labelled.VARIABLE, labelled.LABELS),
}


def unwrapped(node: Node) -> Node:
    """Return the plain array inside a Parameter or another subclass, or else the node."""
    if held := members.boxed(node.raw):
        node = node.at(held)
    for _ in range(2):  # A DataArray holds a Variable.
        name = node.raw.name if type(node.raw) is Call else None
        if name in _WRAPPERS and (info := table.kind_info(name)):
            with malformed(node.contents.url, "the stream"):
                node = node.at(node.raw.args[info.inner or 0])
    return node


def requires_grad(node: Node) -> bool:
    """For a tensor, in an archive or as torch pickles it."""
    if type(raw := node.raw) is not Call:
        return False
    if raw.name in plain_views.TENSORS or raw.name in plain_views.PARAMETERS:
        place = 4 if raw.name in plain_views.TENSORS else 1
        return any(arg is True for arg in raw.args[place : place + 1])
    states = (state for _, state in raw.states if type(state) is dict)
    is_ours = (raw.name or "").startswith(f"{kinds.PREFIX}torch_")
    return is_ours and any(state.get("requires_grad") is True for state in states)


def array_of(node: Node) -> Unloaded | None:
    """Return the data of a dense array or tensor, unread where the file allows that."""
    inner, is_plain = unwrapped(node), node.contents.manifest is None
    view = inner.view
    if "batches" in view:
        return None
    if is_plain and "shape" in view and "source" not in view:
        return _built(node, inner)
    if (grid := grid_of(inner)) is not None:
        return _joined(inner, grid)
    if type(inner.raw) is Call and inner.raw.name == _BOXES:
        return _sharded(inner)
    is_dense = type(inner.raw) is Call and inner.raw.name in _DENSE_KINDS
    if not (is_dense or (is_plain and "itemsize" in view)):
        return None
    with malformed(node.contents.url, "a view"):
        return _unloaded(inner, view)


def _built(node: Node, inner: Node) -> Unloaded | None:
    """Build an array whose bytes are in a plain pickle. Every way to it gives the same copy."""
    from archiver.codecs.numpy.unloaded import Unloaded

    built = node.indexes.setdefault("arrays", WeakValueDictionary())
    if (array := built.get(node.raw)) is None:
        if type(inner.raw.callee) is not Supplied:  # A pickled tensor can repeat its items.
            repeated = math.prod(inner.view["shape"]) - node.contents.stream_size
            limits.REPEATED_BYTES.check(repeated * _USUAL_ITEM_BYTES, node.contents.url)
        if (array := Unloaded.of(node.build())) is not None:
            built[node.raw] = array
    return array


def stored_size(array: Unloaded) -> int:
    """Return the bytes that an array's store really has, without the gaps that it declares."""
    source = array.tiled.source
    return source.stored_size if isinstance(source, StoreSource) else source.size()


def check_walk(array: Unloaded, url: str) -> None:
    """Call this before `blocks`, which visits every item and may read all that lies between."""
    limits.REPEATED_BYTES.check(max(array.nbytes, array.span) - stored_size(array), url)


def check_span(array: Unloaded, url: str) -> None:
    """Like `check_walk`, where a `Total` bounds the items."""
    limits.REPEATED_BYTES.check(array.span - stored_size(array), url)


class Total:
    """The bytes of many arrays, which may all be views of the same few stores."""

    def __init__(self) -> None:
        self.nbytes = self._stored = 0
        self._sources: set[Source] = set()

    def add(self, *arrays: Unloaded) -> None:
        for array in arrays:
            self.nbytes += array.nbytes
            if array.tiled.source not in self._sources:
                self._sources.add(array.tiled.source)
                self._stored += stored_size(array)

    def check(self, doing: str) -> None:
        """`doing` begins the message, and is followed by the number of bytes."""
        beyond = self.nbytes - _TIMES_STORED * self._stored
        if beyond > limits.TOTAL_BYTES.most:
            raise RefusedError(limits.TOTAL_BYTES.message(f"{doing} {self.nbytes:,} bytes"))


def dense_of(node: Node) -> Unloaded | None:
    """Like `array_of`, but None where the items alone would not give the values.

    That is a masked array, or a quantized tensor.
    """
    if node.contents.manifest is None and "Masked" in node.type:
        return None
    if node.contents.manifest is None and node.dtype == "object":
        return None
    array = array_of(node)
    return None if array and array.is_tensor and array.dtype.startswith("q") else array


def state_dict_of(module: Node) -> dict[str, Node] | None:
    """Return a saved torch module's tensors as its `state_dict` names them. Else return None."""
    if members.module_members(module.raw) is None:
        return None
    found, pending, visits = {}, [("", module)], Counter[int]()
    while pending:
        name, node = pending.pop()
        if (inner := members.module_members(node.raw, persistent_only=True)) is None:
            found[name[1:]] = node
            continue
        visits[id(node.raw)] += 1
        limits.MODULE_NAMES.check(visits[id(node.raw)], node.contents.url)
        pending += [(f"{name}.{each.key}", node.child(each)) for each in reversed(inner)]
    return found


def grid_of(node: Node) -> Grid | None:
    """Return the blocks of a dask array."""
    if (store := node.store()) is None or store.kind != "blocks":
        return None
    from archiver.codecs.arrays import blocks

    with malformed(url := node.contents.url, "a store's record"):
        return blocks.grid_of(store, node.view, _numpy_dtype(node), url)


def inner_archive(node: Node, block: Block) -> Contents:
    """Return a nested block, opened."""
    from archiver.codecs.arrays.blocks import block_source

    source = block_source(block, node.read)
    return node.contents.nested(source.read(0, block.nbytes))


def _joined(node: Node, grid: Grid) -> Unloaded | None:
    from archiver.codecs.arrays.blocks import RowMajorSource, tiles_of
    from archiver.codecs.numpy.unloaded import Unloaded

    if any(block.nested for block in grid.blocks):
        return None
    dtype, shape = _numpy_dtype(node), [*map(sum, grid.sizes)]
    tiled = tiles_of(grid, cast("Source", node.source()), dtype.itemsize)
    return Unloaded.packed(RowMajorSource(tiled, shape), dtype, shape)


def _sharded(node: Node) -> Unloaded:
    from archiver.codecs.arrays.blocks import RowMajorSource
    from archiver.codecs.arrays.tiles import end_to_end
    from archiver.codecs.numpy.unloaded import Unloaded
    from archiver.codecs.torch import boxes, tensors, values

    with malformed(node.contents.url, "a store's record"):
        view, store, source = node.view, node.store(), node.source()
        if store is None or source is None:
            raise ValueError("a tensor has no store")
        dtype = tensors.dense_dtype(values.constant(view["dtype"]))
        tiled = end_to_end(boxes.boxes_of(store, view, dtype), source, dtype.itemsize)
        return Unloaded.packed(RowMajorSource(tiled, view["shape"]), view["dtype"], view["shape"])


def _numpy_dtype(node: Node) -> Any:
    from archiver.codecs.numpy import dtypes

    args = node.raw.args
    dtype = dtypes.checked(node.at(args[1]).build() if args[1:] else node.view["dtype"])
    require(dtype.subdtype is None, "not the dtype of an array")
    return dtype


def _without_ml_dtypes(node: Node) -> str | None:
    """Where ml_dtypes is missing, a bfloat16 or float8 array is read as such a tensor would be."""
    name = members.ml_dtype(node.raw) or ""
    is_torch_s = name.startswith(("bfloat", "float8")) and name in table.TORCH_DTYPES.split()
    if not is_torch_s or not node.view["dtype"].startswith("<"):
        return None
    try:
        import ml_dtypes  # noqa: F401
    except ModuleNotFoundError:
        return name
    return None


def _unloaded(node: Node, view: SuppliedView) -> Unloaded | None:
    from archiver.codecs.numpy.unloaded import Unloaded
    from archiver.storage.fileobj import MemorySource

    name, dtype = node.raw.name or "", view["dtype"]
    if "torch" in name or view.get("type") == "torch.Tensor":
        require(dtype in table.TORCH_DTYPES.split(), f"{dtype!r} is not a dtype")
    elif (short := _without_ml_dtypes(node)) is not None:
        dtype = short
    else:
        dtype = _numpy_dtype(node)
        require(not dtype.hasobject, "not a dtype of raw bytes")
    if view.get("device") == "meta":
        return None
    source = node.source() or MemorySource(b"")
    array = Unloaded.packed(source, dtype, view["shape"], view.get("order", "C"))
    if "offset" in view:
        flags = {flag: True for flag in ("conj", "neg") if view.get(flag)}
        array = Unloaded(source, dtype, array.shape, view["strides"], view["offset"], flags)
    array.check()
    return array
