"""Make a lazy dask array of a store's blocks. Each task reads one block, and verifies it."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from archiver.checks import malformed, require
from archiver.codecs.arrays import blocks
from archiver.codecs.arrays.blocks import Block
from archiver.codecs.core.loader import Incoming, Loader
from archiver.codecs.core.rules import kind_rules
from archiver.codecs.dask.buffer_pool import BufferPool, shared
from archiver.codecs.numpy import dtypes
from archiver.container.format.records import Store, View
from archiver.container.read.reader import ChunkReader, reads_into


def _read(
    reader: ChunkReader, block: Block, dtype: Any, verify: bool, load_nested: Any, pool: BufferPool
) -> Any:
    memory = np.empty(block.nbytes, np.uint8) if block.nested else pool.take(block.nbytes)
    # A nested block holds a pickle stream, and those are always checked.
    reader.read(reads_into(block.chunks, memory.data), verify=verify or block.nested)
    if not block.nested:
        with malformed(reader.url, "a block of an array"):
            array = np.ndarray(block.shape, dtype, memory)
        return array
    value = load_nested(memory.data)
    with malformed(reader.url, "a block of an array"):
        require(tuple(value.shape) == block.shape, "it has another shape")
    return value


def _copy_of(value: Any) -> Any:
    return value.copy()  # A task may change what it is given.


def _scalar_of(read: Callable[[], Any]) -> Any:
    return read()[()]


def _open(store: Store, views: list[View], loader: Loader) -> Incoming:
    return Incoming(store, ())


def _build(loader: Loader, number: Any, given: Any = None, meta: Any = None) -> Any:
    view = loader.view(number)
    dtype = dtypes.checked(view["dtype"] if given is None else given)
    require(dtype.subdtype is None, "bad dtype")
    grid = blocks.grid_of(loader.fetched(view, blocks.KIND), view, dtype, loader.url)
    require(loader.load_nested or not any(b.nested for b in grid.blocks), "it is nested twice")
    if meta is None:
        meta = np.empty((0,) * len(grid.sizes), dtype)
    require(not callable(meta) and meta.dtype == dtype and meta.ndim == len(grid.sizes), "bad meta")

    pool = shared()

    def task(block: Block) -> Callable[[], Any]:
        reader = loader.detached(block.chunks)
        rest = block, dtype, loader.verify, loader.load_nested if block.nested else None, pool
        if reader is None:  # A caller's file or bytes may be gone when the array is computed.
            return partial(_copy_of, _read(loader.reader, *rest))
        return partial(_read, reader, *rest)

    name = f"archiver-read-{uuid.uuid4().hex}"
    graph = {(name, *block.position): (task(block),) for block in grid.blocks}
    if view.get("scalar") and not grid.sizes:
        graph[(name,)] = (partial(_scalar_of, *graph[(name,)]),)
    return da.Array(graph, name, grid.sizes, meta=meta)


STORES = {blocks.KIND: _open}
RULES = kind_rules(dask_array=_build)
