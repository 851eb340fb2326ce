"""Write stored items into the memory of tensors that already exist."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from archiver.codecs.arrays.footprints import Footprint
from archiver.codecs.arrays.tiles import Index, Writer, raw_dtype
from archiver.codecs.numpy.unloaded import Unloaded
from archiver.codecs.torch.memory import CPU, host_buffer, synchronize
from archiver.codecs.torch.values import constant
from archiver.errors import UsageError, shown
from archiver.storage.system import memory_at, prefer_huge_pages


def has_memory(tensor: Any) -> bool:
    """Whether something is a dense tensor whose items lie in a storage of its own."""
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return False
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def footprint(tensor: torch.Tensor) -> Footprint:
    width, space, address = tensor.itemsize, tensor.device, tensor.data_ptr()
    strides = tuple(step * width for step in tensor.stride())
    if tensor.is_meta:
        space, address = tensor.untyped_storage(), int(tensor.storage_offset()) * width
    meaning = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    where = None if tensor.is_cpu else space
    return Footprint(where, address, tuple(tensor.shape), strides, width, meaning)


def dtype_of(saved: Unloaded) -> torch.dtype | None:
    """Return torch's dtype for an array's items, if it has one."""
    found = vars(torch).get(saved.dtype_name)
    return found if isinstance(found, torch.dtype) else None


@cache
def can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    if source.is_complex and not target.is_complex:
        return False
    try:
        torch.empty(2, dtype=source, device=CPU).to(target)
    except RuntimeError:  # Packed dtypes, such as two floats in one byte, have no casts.
        return False
    return True


def writer(saved: Unloaded, target: torch.Tensor) -> Writer:
    """Return a writer that casts an array's items to a tensor's dtype, and moves them there."""
    dtype, width = constant(saved.dtype_name, torch.dtype), saved.itemsize
    with torch._C.DisableTorchFunctionSubclass():
        target = torch.Tensor.detach(target)
    is_plain = target.is_cpu and not (target.is_conj() or target.is_neg())
    is_native = saved.is_tensor or saved.dtype.isnative
    if is_plain and is_native and saved.is_as_stored and dtype is target.dtype:
        place = footprint(target)
        memory = memory_at(place.address, place.bounds()[1] - place.address, target)
        raw = np.ndarray(place.shape, raw_dtype(width), memory, 0, place.strides)
        return Writer(raw.__setitem__, raw)

    def put(index: Index, items: Any) -> None:
        values = saved.values(items)
        is_odd = any(step < 0 or step % width for step in values.strides)
        if is_odd or not (values.flags.aligned and values.flags.writeable):
            values = np.array(values, order="C")
        source = torch.from_numpy(values.view("c16" if width == 16 else f"i{width}")).view(dtype)
        with torch.inference_mode(target.is_inference()):
            # This waits for the copy to a device, while the other threads go on reading.
            target[index].copy_(source.to(target.device))

    return Writer(put)


def scratch(device: torch.device, size: int) -> memoryview:
    """Return a read buffer from which a device can copy directly."""
    return host_buffer(size, device)[1]


@contextmanager
def changing(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Write to tensors from other threads, whose streams are not the caller's."""
    torch.autograd.graph.increment_version(tensors)  # A graph that used the old values must fail.
    devices = {tensor.device for tensor in tensors} - {CPU}
    for device in devices:
        synchronize(device)
    yield
    for device in devices:
        synchronize(device)


def new_tensor(shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a tensor that is about to be filled completely."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu:
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def checked_device(device: Any) -> torch.device:
    """Return the device that a caller names. None is the CPU."""
    try:
        found = torch.device("cpu" if device is None else device)
        if found.type not in ("cpu", "meta"):
            torch.empty(0, device=found)
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"device={shown(device)} is not a torch device of this machine: {cause}"
        ) from error
    return found


class MetaTensors:
    """Gives memory to tensors on the meta device. Those that share a storage go on sharing one."""

    def __init__(self, tensors: Iterable[Any], device: Any) -> None:
        self._device = checked_device(device)
        if self._device.type == "meta":
            raise UsageError("device='meta' cannot hold data. Name a real device, or leave it out.")
        self._sharing: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = {}
        self._real: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        for tensor in tensors:
            if has_memory(tensor) and tensor.is_meta:
                self._sharing.setdefault(tensor.untyped_storage(), {})[id(tensor)] = tensor

    def materialise(self, tensor: torch.Tensor) -> None:
        """Give a tensor memory if it has none. The caller must then fill all its items."""
        if not tensor.is_meta:
            return
        if (old := tensor.untyped_storage()) not in self._real:
            memory = new_tensor([old.nbytes()], torch.uint8, self._device)
            if tensor.nbytes < old.nbytes():
                memory.zero_()
            self._real[old] = memory.untyped_storage()
        for each in {**self._sharing.pop(old, {}), id(tensor): tensor}.values():
            with torch.inference_mode(each.is_inference()):
                new = torch.empty(0, dtype=each.dtype, device=self._device)
                new.set_(self._real[old], each.storage_offset(), each.shape, each.stride())
                new.requires_grad = each.requires_grad
            # The object stays the same, so every reference to it sees the memory. The public
            # `swap_tensors` refuses a tensor that has views, or a weak reference as an LSTM's has.
            torch._C._swap_tensor_impl(each, new)
