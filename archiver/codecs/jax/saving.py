"""Save a JAX array whole and in row-major order, however it is sharded.

The shards are read only when the writer asks for their bytes, and no copy of them is kept. So a
sharded array is never assembled in memory, and its buffers can be donated once the save returns.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from archiver import kinds
from archiver.codecs.core.saver import Saver
from archiver.codecs.jax import shardings
from archiver.codecs.numpy import arrays
from archiver.container.format.records import CHUNK_BYTES
from archiver.container.write.plans import Piece, StorePlan

_Box = tuple[tuple[int, int], ...]
"""The start and the stop along each axis."""


def _reduce_array(array: Any, saver: Saver) -> Any:
    if isinstance(array, jax.core.Tracer):
        raise TypeError("it is being traced, and has no values yet. Save it outside of jax.jit")
    if array.is_deleted():
        raise ValueError("it has been deleted, or donated to a jitted function")
    sharding, data, impl = array.sharding, array, None
    # A replicated array is whole on each of its hosts, and release 1.0.0 saved it.
    is_whole_here = sharding.is_fully_replicated and sharding.addressable_devices
    if not array.is_fully_addressable and not is_whole_here:
        raise ValueError(
            "it is not fully addressable: some of its devices belong to other processes. Gather "
            "it first, with jax.experimental.multihost_utils.process_allgather"
        )
    if getattr(getattr(sharding, "spec", None), "unreduced", None):
        raise ValueError("its shards are partial sums. Reduce it first, with jax.reshard")
    if shardings.is_key(array):
        if type(impl := jax.random.key_impl(array)) is not str:
            return NotImplemented  # The user's own generator is code, which pickle saves.
        data = jax.random.key_data(array)
    if (dtype := data.dtype).hasobject:
        return NotImplemented
    data.block_until_ready()  # If its computation failed, the error then names its place.

    record, args = arrays.add_view(dtype, data.shape, saver)
    record["readonly"] = True
    if impl:
        record["type"], record["key"] = "jax.random.key", impl
    elif array.weak_type:
        record["weak"] = True
    if described := shardings.describe(sharding, array.committed):
        record["sharding"] = described
    if size := math.prod(data.shape) * dtype.itemsize:
        record["itemsize"], record["offset"] = dtype.itemsize, 0
        record["strides"] = [dtype.itemsize * count for count in _steps(data.shape)]
        record["store"] = saver.add_store(StorePlan("numpy", {}, size, _pieces(data), True))
    return kinds.jax_array, args


def _steps(shape: Sequence[int]) -> list[int]:
    """Return the strides of row-major order, in items."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _on_host(shard: Any) -> Any:
    """Return one device's items as unsigned integers. On a CPU, this seldom copies them."""
    # An array keeps its copy on the host for as long as it lives, so ask a short-lived twin.
    twin = jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])
    size = shard.dtype.itemsize
    return np.asarray(twin).view(f"u{size}" if size <= 8 else f"V{size}")


def _shards(array: Any) -> dict[_Box, Any]:
    """Return each distinct shard once."""
    if isinstance(array.sharding, jax.sharding.SingleDeviceSharding):
        return {tuple((0, count) for count in array.shape): _on_host(array)}
    found = {}
    for shard in array.addressable_shards:
        box = tuple(part.indices(count)[:2] for part, count in zip(shard.index, array.shape))
        if box not in found:
            found[box] = _on_host(shard.data)
    return found


def _pieces(array: Any) -> Iterator[Piece]:
    shape, itemsize, width = array.shape, array.dtype.itemsize, arrays.number_width(array.dtype)
    shards, steps, total = _shards(array), _steps(shape), math.prod(shape)
    # Some shards are one range of the whole array, and can be written from where they are.
    ranges = {
        sum(low * step for (low, _), step in zip(box, steps)): data.reshape(-1)
        for box, data in shards.items()
        if data.flags.c_contiguous and data.shape[1:] == shape[1:]
    }
    for start in range(0, total, CHUNK_BYTES // itemsize):
        stop = min(start + CHUNK_BYTES // itemsize, total)
        size = (stop - start) * itemsize
        piece = Piece(size, partial(_gather, shards, shape, start, stop), width, is_private=True)
        for first, items in ranges.items():
            if first <= start and stop <= first + len(items):
                piece = Piece(size, items[start - first : stop - first].view(np.uint8).data, width)
        yield piece


def _gather(shards: dict[_Box, Any], shape: Sequence[int], start: int, stop: int) -> memoryview:
    """Return a range of the whole array's items, copied from the shards that hold them."""
    out, filled = np.empty(stop - start, next(iter(shards.values())).dtype), 0
    for box in _boxes(shape, start, stop):
        sizes = [high - low for low, high in box]
        target = out[filled : (filled := filled + math.prod(sizes))].reshape(sizes)
        for held, data in shards.items():
            common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, held))
            if all(low < high for low, high in common):
                target[_within(common, box)] = data[_within(common, held)]
    return out.view(np.uint8).data


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[_Box]:
    """Cut a range of items in row-major order into a few boxes, in that order."""
    steps = _steps(shape)
    while start < stop:
        axis = next(n for n, step in enumerate(steps) if not start % step and step <= stop - start)
        *outer, first = (start // step % count for step, count in zip(steps[: axis + 1], shape))
        length = min((stop - start) // steps[axis], shape[axis] - first)
        inner = ((0, count) for count in shape[axis + 1 :])
        yield (*((index, index + 1) for index in outer), (first, first + length), *inner)
        start += length * steps[axis]


def _within(box: _Box, outer: _Box) -> tuple[slice, ...]:
    return tuple(slice(low - first, high - first) for (low, high), (first, _) in zip(box, outer))


def _reduce_device(device: Any, saver: Saver) -> Any:
    """A mesh or a sharding can be pickled, apart from its devices."""
    return kinds.jax_device, (shardings.name_of(device),)


REDUCERS = {jax.Array: _reduce_array, jax.Device: _reduce_device}
if jax.__version_info__ < (0, 6):  # Its shardings are different, so its arrays pickle themselves.
    REDUCERS.clear()
