"""Copy the bytes of tensors to stores and back. A device's data is staged on the host in pieces."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch

from archiver.codecs.arrays import strided
from archiver.codecs.arrays.strided import Copy, HostMemory, Memory, StridedView
from archiver.codecs.core.loader import Incoming, Loader
from archiver.codecs.core.saver import Saver
from archiver.codecs.torch.values import NAMES, target_device
from archiver.container.format.records import OWN_PART_BYTES, Store, View
from archiver.container.read.reader import Read
from archiver.container.write.plans import StorePlan
from archiver.storage.base import Buffer
from archiver.storage.system import memory_at, prefer_huge_pages

CPU = torch.device("cpu")
SINGLE_THREADED = {"mps"}
"""Types of device that crash if two threads use them. Only the caller's thread touches these."""
_SIZES = {d: d.itemsize // (1 + d.is_complex) for d in NAMES if isinstance(d, torch.dtype)}
NUMBER_WIDTHS = {dtype: size if size > 1 else 0 for dtype, size in _SIZES.items()}
"""The `width` of a `Piece` of each dtype."""
_DENSE = {NAMES[dtype]: dtype for dtype in _SIZES if not NAMES[dtype].startswith("q")}


class _TensorMemory(NamedTuple):
    """A tensor's memory at the time of the walk. A later `__getstate__` may replace its data."""

    storage: torch.UntypedStorage
    end: int
    width: int
    is_contiguous: bool


class Storages:
    """Collects the tensors of one dump by their storage."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, int], list[StridedView]] = {}

    def add(self, tensor: torch.Tensor, record: View) -> None:
        storage, width, address = tensor.untyped_storage(), tensor.itemsize, tensor.data_ptr()
        start, strides = storage.data_ptr(), [step * width for step in tensor.stride()]
        shape, is_contiguous = record["shape"], tensor.is_contiguous()
        span = tensor.nbytes if is_contiguous else width + sum(map(_reach, shape, strides))
        held = _TensorMemory(storage, address + span, NUMBER_WIDTHS[tensor.dtype], is_contiguous)
        view = StridedView(address, shape, strides, width, width, record, held, None, start)
        if not start or held.end > start + storage.nbytes():
            raise ValueError("its storage has been freed or shrunk")
        record["itemsize"] = width
        device = "cpu" if tensor.is_cpu else str(tensor.device)
        self._groups.setdefault((device, start), []).append(view)

    def plan(self, saver: Saver) -> None:
        for device in {device for device, _ in self._groups} - {"cpu"}:
            # The copies run on other threads, whose streams do not wait for the caller's.
            synchronize(torch.device(device))
        for (device, start), views in self._groups.items():
            for view in views:
                storage, end, width, is_contiguous = view.owner
                if storage.data_ptr() != start or end > start + storage.nbytes():
                    raise ValueError("a tensor's storage was resized while it was being saved")
            memory: Memory = HostMemory(views) if device == "cpu" else DeviceMemory(views)
            meta: strided.BufferMeta = {} if device == "cpu" else {"device": device}
            if len(views) == 1 and is_contiguous:
                view.record["offset"], view.record["strides"] = 0, view.strides
                size = end - view.address
                plan = strided.plan_contiguous("torch", meta, view.address, size, memory, width)
            else:
                plan = strided.plan_store("torch", meta, views, memory, width)
            if isinstance(memory, DeviceMemory):
                plan = for_device(plan, storage.device)
            number = saver.add_store(plan)
            for view in views:
                view.record["store"] = number


def for_device(plan: StorePlan, device: torch.device) -> StorePlan:
    """Where a device needs it, make each piece as it is asked for, on the thread that dumps."""
    if device.type not in SINGLE_THREADED:
        return plan
    return plan._replace(pieces=(piece._replace(data=piece.produce()) for piece in plan.pieces))


def _reach(count: int, stride: int) -> int:
    return (count - 1) * stride


def synchronize(device: torch.device) -> None:
    backend = torch.get_device_module(device)
    if device.type == "mps":
        backend.synchronize()
    else:
        backend.synchronize(device)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def host_buffer(size: int, device: torch.device) -> tuple[torch.Tensor, memoryview]:
    """Return staging memory. torch keeps a pool of pinned blocks, so they are reused."""
    host = torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=device.type == "cuda")
    return host, memory_at(host.data_ptr(), size, host)


class DeviceMemory:
    def __init__(self, views: list[StridedView]) -> None:
        storage = max((view.owner.storage for view in views), key=lambda s: s.nbytes())
        self._bytes, self._start = as_bytes(storage), storage.data_ptr()

    def read(self, address: int, size: int) -> partial[Buffer]:
        return partial(self._to_host, self._bytes.narrow(0, address - self._start, size))

    def gather(self, copies: Iterable[Copy], start: int, size: int) -> Buffer:
        out = self._bytes.new_zeros(size)
        for source, target, run, axes in copies:
            shape, steps, target_steps = zip(*axes, (run, 1, 1))
            origin = self._bytes.as_strided(shape, steps, source - self._start)
            out.as_strided(shape, target_steps, target - start).copy_(origin)
        return self._to_host(out)

    def _to_host(self, data: torch.Tensor) -> Buffer:
        host, buffer = host_buffer(len(data), data.device)
        host.copy_(data)
        return buffer


def _open(store: Store, views: list[View], loader: Loader) -> Incoming:
    if not store.meta and loader.device is None and (small := _open_small(store, views)):
        return small
    saved, stored = store.meta.get("device", "cpu"), strided.buffer_of(store)
    device = CPU if saved == "cpu" and loader.device is None else target_device(saved, loader)
    buffer = loader.map(store) if device == CPU and not stored.extents else None
    mapped = buffer is not None
    stored = stored if mapped else stored.narrowed(views)
    if device != CPU:
        return _open_on_device(stored, device)
    if stored.extents:  # Holes take no memory until they are touched.
        buffer = memoryview(mmap.mmap(-1, stored.size, access=mmap.ACCESS_COPY))
    if buffer is None:
        memory = _allocate(views, stored.size)
        prefer_huge_pages(address := memory.data_ptr(), stored.size)
        buffer = memory_at(address, stored.size, memory)
    else:
        memory = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    return Incoming(memory, stored.reads(buffer), mapped)


def _open_small(store: Store, views: list[View]) -> Incoming | None:
    """Fast path for one chunk that is too small to map, since a model may have very many."""
    if len(store.chunks) != 1:
        return None
    (chunk,) = store.chunks
    if (size := chunk.size) >= OWN_PART_BYTES:
        return None
    memory = _allocate(views, size)
    return Incoming(memory, (Read(chunk, memory_at(memory.data_ptr(), size, memory)),))


def _allocate(views: list[View], size: int) -> torch.Tensor | torch.UntypedStorage:
    """Return the finished tensor if it fills the store, which is faster. Else a storage."""
    dtype = _DENSE.get(views[0]["dtype"])
    if dtype and strided.is_whole(views, dtype.itemsize, size):
        return torch.empty(*views[0]["shape"] or [()], dtype=dtype, device=CPU)  # A list is slower.
    return torch.UntypedStorage(size, device=CPU)


def _open_on_device(stored: strided.StoredBuffer, device: torch.device) -> Incoming:
    def upload(start: int, data: memoryview) -> None:
        host, buffer = host_buffer(len(data), device)
        buffer[:] = data
        as_bytes(storage).narrow(0, start, len(data)).copy_(host)

    make = torch.zeros if stored.extents else torch.empty
    storage = make(stored.size, dtype=torch.uint8, device=device).untyped_storage()
    if device.type == "meta":
        return Incoming(storage, ())
    synchronize(device)
    reads = [Read(chunk, then=partial(upload, start)) for start, chunk in stored.places()]
    return Incoming(storage, reads, in_caller=device.type in SINGLE_THREADED)


STORES = {"torch": _open}
