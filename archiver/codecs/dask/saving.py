"""Compute all the dask arrays of one dump in one graph, whose last tasks write the blocks."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import dask.array as da
import dask.base
import dask.core
import dask.local
import dask.threaded
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from archiver import kinds
from archiver.codecs.arrays import blocks
from archiver.codecs.arrays.blocks import Block, Grid
from archiver.codecs.core.saver import DumpNested, Saver
from archiver.codecs.dask import threaded
from archiver.codecs.dask.computing import Results, client_of, failures, run_on_cluster
from archiver.codecs.numpy import arrays, dtypes
from archiver.container.format.records import Chunk, View
from archiver.container.write.plans import StorePlan, cut
from archiver.container.write.remote import RemoteParts, RemotePartWriter
from archiver.container.write.unordered import UnorderedPlan, UnorderedWriter
from archiver.errors import UnpicklableError, printable
from archiver.storage.base import Buffer


class _BlockSpec(NamedTuple):
    """The shape and dtype that a dask array declares for one of its blocks."""

    url: str
    label: str
    position: tuple[int, ...]
    shape: tuple[float, ...]
    """NaN where a length is unknown."""
    dtype: Any
    dump_nested: DumpNested

    @property
    def nbytes(self) -> int:
        size = math.prod(self.shape) * self.dtype.itemsize
        return 0 if math.isnan(size) else int(size)


class _Written(NamedTuple):
    block: Block
    names: list[str]
    """The names that must be trusted to load the block, if it is nested."""
    remote: RemoteParts | None
    """Set if another process wrote the block."""
    is_scalar: bool
    """Whether the block was a scalar, such as the result of a sum, and not a 0-d array."""


def _as_block(spec: _BlockSpec, value: Any) -> tuple[Any, bool]:
    """Return a task's result as an array, with no cast, and whether the result was a scalar."""
    is_array = hasattr(value, "shape") and not isinstance(value, np.generic)
    if not spec.shape and spec.dtype.kind in "OT" and not (is_array and value.shape == ()):
        box = np.empty((), spec.dtype)
        box[()] = value
        return box, True
    if is_array and type(value) is not np.memmap:
        return value, False
    block = np.asarray(value, object if spec.dtype.kind == "O" and not is_array else None)
    return block, not (is_array or spec.shape)


def _plan(spec: _BlockSpec, value: Any) -> tuple[StorePlan, _Written]:
    """Return how to write a block, and its record, which still lacks the chunks."""
    value, is_scalar = _as_block(spec, value)
    shape = tuple(map(int, value.shape))
    differs = (a != b for a, b in zip(shape, spec.shape) if not math.isnan(b))
    if len(shape) != len(spec.shape) or any(differs):
        raise UnpicklableError(
            f"{spec.url}: cannot save {spec.label}: its block {spec.position} has the "
            f"shape {shape}, but its chunks say {spec.shape}. If map_blocks made the array, pass "
            "the shapes that its function returns as chunks=."
        )
    dtype, names = spec.dtype, list[str]()
    data: Buffer
    is_raw = type(value) is np.ndarray and value.dtype == dtype and not dtype.hasobject
    if is_raw := is_raw and dtypes.used_bytes(dtype) is None:
        data, width = blocks.bytes_of(np.asarray(value, order="C")), arrays.number_width(dtype)
    else:
        where = f"{spec.url}: in block {spec.position} of {spec.label}"
        data, names, _ = spec.dump_nested(value, where)
        width = 0
    plan = StorePlan(blocks.KIND, {}, len(data), cut(data, width), True)
    return plan, _Written(Block(spec.position, shape, (), not is_raw), names, None, is_scalar)


def _write_here(writer: UnorderedWriter, spec: _BlockSpec, value: Any) -> _Written:
    plan, written = _plan(spec, value)
    chunks = writer.write(plan, spec.nbytes)
    return written._replace(block=written.block._replace(chunks=chunks))


def _write_remotely(remote: RemotePartWriter, spec: _BlockSpec, value: Any) -> _Written:
    plan, written = _plan(spec, value)
    (parts,) = remote.write([plan])
    return written._replace(block=written.block._replace(chunks=parts.chunks), remote=parts)


class _Source:
    """One array to compute. Dask arrays that have the same name share it."""

    def __init__(self, array: Any, saver: Saver) -> None:
        self.array = array.copy()  # Assigning to the caller's array would replace its graph.
        self.label = f"the dask array {printable(array.name, 60)}"
        self.views: list[View] = []
        self.meta: dict[str, Any] = {}
        self.written: list[_Written] = []
        self._url, self._dump_nested = saver.url, saver.dump_nested

    def specs(self) -> Iterator[_BlockSpec]:
        chunks, dtype = self.array.chunks, self.array.dtype
        for position, shape in zip(blocks.positions(chunks), product(*chunks)):
            yield _BlockSpec(self._url, self.label, position, shape, dtype, self._dump_nested)

    def complete(self) -> list[Chunk]:
        """Fill in the metadata and views from the written blocks, and return their chunks."""
        found = [each.block for each in self.written]
        sizes: list[dict[int, int]] = [{} for _ in self.array.chunks]
        for block in found:
            for known, index, size in zip(sizes, block.position, block.shape):
                if known.setdefault(index, size) != size:
                    raise UnpicklableError(
                        f"{self._url}: cannot save {self.label}: its block {block.position} does "
                        "not line up with the blocks next to it. Fix the function that makes them."
                    )
        grid = Grid(tuple(tuple(known.values()) for known in sizes), found)
        self.meta.update(grid.meta())
        names = sorted({name for each in self.written for name in each.names})
        for view in self.views:
            view["shape"] = [*map(sum, grid.sizes)]
            if names:
                view["names"] = names
            if self.written[0].is_scalar:
                view["scalar"] = True
        return [chunk for block in found for chunk in block.chunks]


class _Arrays:
    def __init__(self) -> None:
        self.sources: dict[str, _Source] = {}

    def plan(self, saver: Saver) -> None:
        for source in self.sources.values():
            plan = UnorderedPlan(blocks.KIND, source.meta, partial(self._write, source))
            store = saver.add_store(plan)
            for view in source.views:
                view["store"] = store

    def _write(self, source: _Source, writer: UnorderedWriter) -> list[Chunk]:
        if not source.written:
            sources = list(self.sources.values())
            with failures(writer.url, [each.label for each in sources], "dask arrays"):
                written = iter(_compute(sources, writer))
            writer.flush()
            for each in sources:
                each.written = [next(written) for _ in range(each.array.npartitions)]
        return source.complete()


def _compute(sources: list[_Source], writer: UnorderedWriter) -> Sequence[_Written]:
    """Write every block, with the scheduler that `dask.compute` would use."""
    collections = [source.array for source in sources]
    specs = [spec for source in sources for spec in source.specs()]
    writer.preallocate(sum(spec.nbytes for spec in specs))
    get = dask.base.get_scheduler(collections=collections)
    client, remote = client_of(get), writer.remote

    if get in (dask.threaded.get, dask.local.get_sync) or not (remote or client):
        get = get if get is dask.local.get_sync else threaded.get
        return get(*_graph(collections, specs, partial(_write_here, writer)))
    graph, keys = _graph(collections, specs, partial(_write_remotely, remote) if remote else None)
    written: dict[int, _Written] = {}
    with closing(run_on_cluster(client, graph, keys) if client else _run(get, graph, keys)) as done:
        for number, result in done:
            if remote:
                writer.adopt(result.remote, specs[number].nbytes)
            written[number] = result if remote else _write_here(writer, specs[number], result)
    return [written[number] for number in range(len(specs))]


def _graph(
    collections: list[Any], specs: list[_BlockSpec], write: Callable[..., Any] | None
) -> tuple[Any, list[Any]]:
    """Return a graph, and a key for each block. Without `write`, a key's result is its block."""
    name = f"archiver-write-{uuid.uuid4().hex}"
    inputs = (key for array in collections for key in dask.core.flatten(array.__dask_keys__()))
    layer: Any = {
        (name, number): (partial(write, spec) if write else _identity, key)
        for number, (spec, key) in enumerate(zip(specs, inputs, strict=True))
    }
    keys, graph = list(layer), HighLevelGraph.from_collections(name, layer, collections)
    return collections[0].__dask_optimize__(graph, keys), keys


def _identity(value: Any) -> Any:
    return value


def _run(get: Any, graph: Any, keys: list[Any]) -> Results:
    yield from enumerate(get(graph, keys))


def _reduce(array: Any, saver: Saver) -> Any:
    if type(array) is not da.Array:
        raise TypeError(
            "it is a subclass of dask.array.Array, and only that class itself can be saved. "
            "Convert it to a plain dask array"
        )
    sources = saver.collector(_Arrays).sources
    if array.name not in sources:
        sources[array.name] = _Source(array, saver)
    view, args = arrays.add_view(array.dtype, (), saver)
    sources[array.name].views.append(view)
    if type(array._meta) is not np.ndarray and not isinstance(array._meta, np.generic):
        args = args[0], array.dtype, array._meta
    return kinds.dask_array, args


REDUCERS = {da.Array: _reduce}
