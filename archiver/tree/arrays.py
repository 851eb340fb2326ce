"""Reach the bytes of a value that is an array, without its library. Each read is verified."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from archiver import kinds
from archiver.checks import malformed, require
from archiver.codecs.arrays import strided
from archiver.codecs.core import table
from archiver.container.read.reader import DamagedChunksError, Read
from archiver.container.read.store_source import StoreSource
from archiver.pickling.load.contents import Contents
from archiver.pickling.parse.graph import Call
from archiver.storage.base import Source
from archiver.tree.node import Node

if TYPE_CHECKING:  # These import NumPy, which a listing does without.
    from archiver.codecs.arrays.blocks import Block, Grid
    from archiver.codecs.numpy.unloaded import Unloaded

_DENSE_KINDS = {kinds.PREFIX + name for name in ("numpy_array", "torch_tensor", "torch_empty")}


def array_of(value: Node) -> Unloaded | None:
    """Return the data of a dense array or tensor, unread where the file allows that."""
    from archiver.codecs.numpy.unloaded import Unloaded

    inner, is_plain = value.unwrapped(), value.contents.manifest is None
    view = inner.own_view()
    if "batches" in view:
        return None
    if is_plain and "shape" in view and "source" not in view:
        return Unloaded.of(value.build())  # A plain pickle holds the bytes itself.
    if (grid := grid_of(inner)) is not None:
        return _joined(inner, grid)
    is_dense = type(inner.node) is Call and inner.node.name in _DENSE_KINDS
    if not (is_dense or (is_plain and "itemsize" in view)):
        return None
    with malformed(value.contents.url, "a view"):
        return _unloaded(inner, view)


def grid_of(value: Node) -> Grid | None:
    """Return the blocks of a dask array."""
    if (store := value.store()) is None or store.kind != "blocks":
        return None
    from archiver.codecs.arrays import blocks

    with malformed(url := value.contents.url, "a store's record"):
        return blocks.grid_of(store, value.own_view(), _numpy_dtype(value), url)


def inner_archive(value: Node, block: Block) -> Contents:
    """Return a nested block, opened."""
    from archiver.codecs.arrays.blocks import block_source

    source = block_source(block, partial(_read, value.contents))
    return value.contents.nested(source.read(0, block.nbytes))


def source_of(value: Node) -> Source | None:
    """Return the bytes of its store."""
    contents = value.contents
    if (store := value.store()) is None:
        return value.own_view().get("source") if contents.manifest is None else None
    with malformed(contents.url, "a store's record"):
        places, size = strided.chunk_places(store), strided.buffer_size(store)
        return StoreSource(places, size, partial(_read, contents))


def _joined(value: Node, grid: Grid) -> Unloaded | None:
    from archiver.codecs.arrays.blocks import RowMajorSource
    from archiver.codecs.numpy.unloaded import Unloaded

    if any(block.nested for block in grid.blocks):
        return None
    dtype = _numpy_dtype(value)
    source = RowMajorSource(grid, dtype.itemsize, partial(_read, value.contents))
    return Unloaded.packed(source, dtype, [*map(sum, grid.sizes)])


def _numpy_dtype(value: Node) -> Any:
    from archiver.codecs.numpy import dtypes

    args = value.node.args
    dtype = dtypes.checked(value.at(args[1]).build() if args[1:] else value.own_view()["dtype"])
    require(dtype.subdtype is None, "not the dtype of an array")
    return dtype


def _unloaded(value: Node, view: Mapping[str, Any]) -> Unloaded | None:
    from archiver.codecs.numpy.unloaded import Unloaded
    from archiver.storage.fileobj import MemorySource

    name, dtype = value.node.name or "", view["dtype"]
    if "torch" in name:
        require(dtype in table.TORCH_DTYPES.split(), f"{dtype!r} is not a dtype")
    else:
        dtype = _numpy_dtype(value)
        require(not dtype.hasobject, "not a dtype of raw bytes")
    if view.get("device") == "meta":
        return None
    source = source_of(value) or MemorySource(b"")
    array = Unloaded.packed(source, dtype, view["shape"], view.get("order", "C"))
    if "offset" in view:
        flags = {flag: True for flag in ("conj", "neg") if view.get(flag)}
        array = Unloaded(source, dtype, array.shape, view["strides"], view["offset"], flags)
    array.check()
    return array


def _read(contents: Contents, reads: Sequence[Read]) -> None:
    try:
        contents.require_reader("be read").read(reads)
    except DamagedChunksError as error:
        raise contents.damage_error([error.cause], error.chunks) from None
