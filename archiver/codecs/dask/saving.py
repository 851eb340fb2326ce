"""Compute all the dask arrays of one dump in one graph, whose last tasks write the blocks."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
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
from archiver.codecs.core import registry
from archiver.codecs.core.saver import Saver
from archiver.codecs.numpy import arrays, dtypes
from archiver.container.format.records import Chunk, StorePlan, cut
from archiver.container.write.unordered import RemotePartWriter, UnorderedWriter
from archiver.errors import ArchiveError, UnpicklableError, printable


class _Promise(NamedTuple):
    """What a dask array says of one of its blocks."""

    url: str
    label: str
    position: tuple[int, ...]
    shape: tuple[float, ...]
    """NaN where a length is unknown."""
    dtype: Any

    @property
    def nbytes(self) -> int:
        size = math.prod(self.shape) * self.dtype.itemsize
        return 0 if math.isnan(size) else int(size)


class _Written(NamedTuple):
    block: Block
    names: list[str]
    """What loading a nested block must trust."""
    parts: dict[str, int]
    """Those that another process wrote."""
    is_scalar: bool
    """Whether it was a scalar, as a sum is, and not a 0-d array."""


_Results = Generator[tuple[int, Any], None, None]
"""What each key gave, with its number."""


def _as_block(promise: _Promise, value: Any) -> tuple[Any, bool]:
    """Return what a task gave as an array, with no cast, and whether it was a scalar."""
    is_array = hasattr(value, "shape") and not isinstance(value, np.generic)
    if not promise.shape and promise.dtype.kind in "OT" and not (is_array and value.shape == ()):
        box = np.empty((), promise.dtype)
        box[()] = value
        return box, True
    if is_array and type(value) is not np.memmap:
        return value, False
    block = np.asarray(value, object if promise.dtype.kind == "O" and not is_array else None)
    return block, not (is_array or promise.shape)


def _plan(promise: _Promise, value: Any) -> tuple[StorePlan, _Written]:
    """Return how to write a block, and its record, which still lacks the chunks."""
    value, is_scalar = _as_block(promise, value)
    shape = tuple(map(int, value.shape))
    differs = (a != b for a, b in zip(shape, promise.shape) if not math.isnan(b))
    if len(shape) != len(promise.shape) or any(differs):
        raise UnpicklableError(
            f"{promise.url}: cannot save {promise.label}: its block {promise.position} has the "
            f"shape {shape}, and its chunks say {promise.shape}. Give map_blocks the chunks= that "
            "its function returns."
        )
    dtype, names = promise.dtype, []
    is_raw = type(value) is np.ndarray and value.dtype == dtype and not dtype.hasobject
    if is_raw := is_raw and dtypes.used_bytes(dtype) is None:
        data, width = blocks.bytes_of(np.asarray(value, order="C")), arrays.number_width(dtype)
    else:
        where = f"{promise.url}: in block {promise.position} of {promise.label}"
        data, names, _ = registry.feature("inner archives").dumps(value, where)
        width = 0
    plan = StorePlan(blocks.KIND, {}, len(data), cut(data, width), True)
    return plan, _Written(Block(promise.position, shape, (), not is_raw), names, {}, is_scalar)


def _write_here(outlet: UnorderedWriter, promise: _Promise, value: Any) -> _Written:
    plan, written = _plan(promise, value)
    chunks = outlet.write(plan, promise.nbytes)
    return written._replace(block=written.block._replace(chunks=chunks))


def _write_as_guest(guest: RemotePartWriter, promise: _Promise, value: Any) -> _Written:
    plan, written = _plan(promise, value)
    chunks, parts = guest.write(plan)
    return written._replace(block=written.block._replace(chunks=chunks), parts=parts)


class _Source:
    """One array, however many objects stand for it."""

    def __init__(self, array: Any, url: str) -> None:
        self.array = array.copy()  # Assigning to the caller's array would replace its graph.
        self.label = f"the dask array {printable(array.name, 60)}"
        self.views: list[dict[str, Any]] = []
        self.meta: dict[str, Any] = {}
        self.written: list[_Written] = []
        self._url = url

    def promises(self) -> Iterator[_Promise]:
        chunks, dtype = self.array.chunks, self.array.dtype
        for position, shape in zip(blocks.positions(chunks), product(*chunks)):
            yield _Promise(self._url, self.label, position, shape, dtype)

    def complete(self) -> list[Chunk]:
        """Record the blocks as they turned out, and return their chunks."""
        found = [each.block for each in self.written]
        sizes: list[dict[int, int]] = [{} for _ in self.array.chunks]
        for block in found:
            for known, index, size in zip(sizes, block.position, block.shape):
                if known.setdefault(index, size) != size:
                    raise UnpicklableError(
                        f"{self._url}: cannot save {self.label}: its block {block.position} does "
                        "not line up with its neighbours. Mend the function that makes them."
                    )
        grid = Grid(tuple(tuple(known.values()) for known in sizes), found)
        self.meta.update(grid.meta())
        names = sorted({name for each in self.written for name in each.names})
        for view in self.views:
            view.update(shape=[*map(sum, grid.sizes)], **({"names": names} if names else {}))
            if self.written[0].is_scalar:
                view["scalar"] = True
        return [chunk for block in found for chunk in block.chunks]


class _Arrays:
    def __init__(self) -> None:
        self.sources: dict[str, _Source] = {}

    def plan(self, saver: Saver) -> None:
        for source in self.sources.values():
            plan = StorePlan(blocks.KIND, source.meta, None, (), write=partial(self._write, source))
            store = saver.add_store(plan)
            for view in source.views:
                view["store"] = store

    def _write(self, source: _Source, outlet: UnorderedWriter) -> list[Chunk]:
        if not source.written:
            sources = list(self.sources.values())
            with _failures(outlet.url, sources):
                written = iter(_compute(sources, outlet))
            outlet.flush()
            for each in sources:
                each.written = [next(written) for _ in range(each.array.npartitions)]
        return source.complete()


@contextmanager
def _failures(url: str, sources: list[_Source]) -> Iterator[None]:
    try:
        yield
    except (ArchiveError, MemoryError):
        raise
    except Exception as error:
        what = sources[0].label if len(sources) == 1 else f"one of {len(sources)} dask arrays"
        raise UnpicklableError(
            f"{url}: cannot save {what}, for computing it failed: {printable(repr(error), 400)}. "
            "Mend its graph, and dump it again."
        ) from error


def _compute(sources: list[_Source], outlet: UnorderedWriter) -> Sequence[_Written]:
    """Write every block, with the scheduler that `dask.compute` would use."""
    collections = [source.array for source in sources]
    promises = [promise for source in sources for promise in source.promises()]
    outlet.preallocate(sum(promise.nbytes for promise in promises))
    get = dask.base.get_scheduler(collections=collections)
    client = getattr(get, "__self__", None)
    client = client if hasattr(client, "gather") else None
    guest = outlet.guest

    if get in (dask.threaded.get, dask.local.get_sync) or not (guest or client):
        get = get if get is dask.local.get_sync else dask.threaded.get
        return get(*_graph(collections, promises, partial(_write_here, outlet)))
    graph, keys = _graph(collections, promises, partial(_write_as_guest, guest) if guest else None)
    written: dict[int, _Written] = {}
    with closing(_from_cluster(client, graph, keys) if client else _from(get, graph, keys)) as done:
        for number, result in done:
            if guest:
                outlet.adopt(result.parts, result.block.nbytes, promises[number].nbytes)
            written[number] = result if guest else _write_here(outlet, promises[number], result)
    return [written[number] for number in range(len(promises))]


def _graph(
    collections: list[Any], promises: list[_Promise], write: Callable[..., Any] | None
) -> tuple[Any, list[Any]]:
    """Return a graph, and its key for each block. With no `write`, those yield the blocks."""
    name = f"archiver-write-{uuid.uuid4().hex}"
    inputs = (key for array in collections for key in dask.core.flatten(array.__dask_keys__()))
    layer: Any = {
        (name, number): (partial(write, promise) if write else _identity, key)
        for number, (promise, key) in enumerate(zip(promises, inputs, strict=True))
    }
    keys, graph = list(layer), HighLevelGraph.from_collections(name, layer, collections)
    return collections[0].__dask_optimize__(graph, keys), keys


def _identity(value: Any) -> Any:
    return value


def _from(get: Any, graph: Any, keys: list[Any]) -> _Results:
    yield from enumerate(get(graph, keys))


def _from_cluster(client: Any, graph: Any, keys: list[Any]) -> _Results:
    """Yield results one at a time as they come, and let the cluster forget each."""
    from distributed import as_completed, rejoin, secede

    pending = dict(enumerate(client.get(graph, keys, sync=False)))
    numbers = {future.key: number for number, future in pending.items()}
    with ExitStack() as stack:
        # A dump that is itself a task gives up its thread, or its blocks might never get one.
        with suppress(ValueError, KeyError, AttributeError):  # It is none, or has done so already.
            secede()
            stack.callback(rejoin)
        try:
            for future in as_completed(list(pending.values()), loop=client.loop):
                yield numbers[future.key], future.result()
                pending.pop(numbers[future.key]).release()
        finally:
            if pending:
                client.cancel(list(pending.values()))


def _reduce(array: Any, saver: Saver) -> Any:
    if type(array) is not da.Array:
        raise TypeError("only a plain dask array can be saved by its values")
    sources = saver.collector(_Arrays).sources
    if array.name not in sources:
        sources[array.name] = _Source(array, saver.url)
    view, args = arrays.add_view(array.dtype, (), saver)
    sources[array.name].views.append(view)
    if type(array._meta) is not np.ndarray and not isinstance(array._meta, np.generic):
        args = args[0], array.dtype, array._meta
    return kinds.dask_array, args


REDUCERS = {da.Array: _reduce}
