"""Write stored items into the memory of tensors that already exist."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from archiver.codecs.arrays.tiles import Index, Writer, raw_dtype
from archiver.codecs.numpy.unloaded import Unloaded
from archiver.codecs.torch.memory import host_buffer, synchronize
from archiver.codecs.torch.values import constant
from archiver.storage.system import memory_at, prefer_huge_pages


def has_memory(tensor: Any) -> bool:
    """Whether something is a dense tensor whose items lie in a storage of its own."""
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return False
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def span(tensor: torch.Tensor) -> int:
    """Return the number of bytes from a tensor's first item to the end of its last."""
    reach = sum((count - 1) * step for count, step in zip(tensor.shape, tensor.stride()))
    return (reach + 1) * tensor.itemsize if tensor.numel() else 0


def dtype_of(saved: Unloaded) -> torch.dtype | None:
    """Return torch's dtype for an array's items, if it has one."""
    found = vars(torch).get(saved.dtype_name)
    return found if isinstance(found, torch.dtype) else None


def writer(saved: Unloaded, target: torch.Tensor) -> Writer:
    """Return a writer that casts an array's items to a tensor's dtype, and moves them there."""
    dtype, width = constant(saved.dtype_name, torch.dtype), saved.itemsize
    with torch._C.DisableTorchFunctionSubclass():
        target = torch.Tensor.detach(target)
    is_plain = target.is_cpu and not (target.is_conj() or target.is_neg())
    is_native = saved.is_tensor or saved.dtype.isnative
    if is_plain and is_native and saved.is_as_stored and dtype is target.dtype:
        memory = memory_at(target.data_ptr(), span(target), target)
        strides = [step * width for step in target.stride()]
        raw = np.ndarray(target.shape, raw_dtype(width), memory, 0, strides)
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


def wait_for(devices: Iterable[torch.device]) -> None:
    """The copies run on other threads, whose streams and the caller's do not wait for each other."""
    for device in devices:
        synchronize(device)


def new_tensor(shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a tensor that is about to be filled completely."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu:
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor
