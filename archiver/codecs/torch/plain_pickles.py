"""Checked stand-ins for the private functions by which torch pickles itself."""

from __future__ import annotations

import io
import math
import pickletools
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch

from archiver.checks import require
from archiver.codecs.core import table
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule, expect
from archiver.codecs.torch import layouts, tensors
from archiver.codecs.torch.memory import as_bytes
from archiver.codecs.torch.values import constant, target_device
from archiver.container.format.records import View
from archiver.storage.system import memory_at, prefer_huge_pages


def read_storage(
    loader: Loader, dtype: str, saved: Any, size: int, fill: Callable[[memoryview], object]
) -> torch.TypedStorage:
    """Return a storage of `size` bytes that `fill` writes, on the device that the caller wants."""
    storage = torch.UntypedStorage(size, device="cpu")
    if size:
        prefer_huge_pages(storage.data_ptr(), size)
        fill(memory_at(storage.data_ptr(), size, storage))
    return _placed(loader, storage, dtype, saved)


def mapped_storage(loader: Loader, dtype: str, saved: Any, data: memoryview) -> torch.TypedStorage:
    storage = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
    return _placed(loader, storage, dtype, saved)


def _placed(loader: Loader, storage: torch.UntypedStorage, dtype: str, saved: Any) -> Any:
    if saved != "cpu" or loader.device is not None:
        storage = as_bytes(storage).to(target_device(saved, loader)).untyped_storage()
    return torch.TypedStorage(wrap_storage=storage, dtype=constant(dtype), _internal=True)


def _load_from_bytes(loader: Loader, data: Any) -> torch.TypedStorage:
    """Read the one storage in a legacy `torch.save` file, without unpickling it.

    The file is five pickles, then an item count and the bytes. The fourth pickle is the id
    `("storage", class, key, device, count, None)`.
    """
    file = io.BytesIO(expect(data, bytes))
    pickles = [[arg for _, arg, _ in pickletools.genops(file)] for _ in range(5)]
    _, cls, _, saved = (arg for arg in pickles[3] if type(arg) is str)
    dtype = table.TORCH_STORAGES[cls.rpartition(" ")[2]]
    size = int.from_bytes(file.read(8), "little") * table.torch_itemsize(dtype)
    require(size == len(data) - file.tell(), "bad storage")
    return read_storage(loader, dtype, saved, size, file.readinto)


def _view(
    loader: Loader, storage: Any, dtype: Any, offset: Any, shape: Any, steps: Any, bits: Any = None
) -> torch.Tensor:
    expect(storage, torch.TypedStorage, torch.UntypedStorage)
    memory, width = getattr(storage, "_untyped_storage", storage), dtype.itemsize
    record: View = {
        **(expect(bits, dict) if bits else {}),
        "shape": [expect(count, int) for count in expect(shape, tuple, torch.Size)],
        "strides": [expect(step, int) * width for step in expect(steps, tuple)],
        "offset": expect(offset, int) * width,
    }
    if math.prod(record["shape"]):
        return tensors.view_of(memory, dtype, record)
    empty = tensors.build_empty(loader, dtype, {**record, "device": "cpu"})
    return empty.to(memory.device)


def _tensor_v3(
    loader: Loader,
    storage: Any,
    offset: Any,
    shape: Any,
    steps: Any,
    requires_grad: Any,
    hooks: Any,
    dtype: Any,
    bits: Any = None,
) -> torch.Tensor:
    tensor = _view(loader, storage, expect(dtype, torch.dtype), offset, shape, steps, bits)
    return tensor.requires_grad_(bool(requires_grad))


def _tensor_v2(loader: Loader, storage: Any, *rest: Any) -> torch.Tensor:
    dtype = expect(storage, torch.TypedStorage).dtype
    return _tensor_v3(loader, storage, *(*rest[:5], dtype, *rest[5:]))


def _quantized(
    loader: Loader, storage: Any, offset: Any, shape: Any, steps: Any, quantizer: Any, *_: Any
) -> torch.Tensor:
    dtype = expect(storage, torch.TypedStorage).dtype
    raw = _view(loader, storage, layouts.INTEGERS[dtype], offset, shape, steps)
    return layouts.quantized(dtype, shape, raw, *expect(quantizer, tuple)[1:])


def _sparse(loader: Loader, layout: Any, data: Any) -> torch.Tensor:
    count = 2 if layout is torch.sparse_coo else 3
    shape, *coalesced = expect(data, tuple)[count:]
    return layouts.sparse(loader, layout, shape, data[:count], coalesced and coalesced[0])


def _meta(loader: Loader, dtype: Any, shape: Any, steps: Any, requires_grad: Any) -> torch.Tensor:
    strides = [
        expect(step, int) * expect(dtype, torch.dtype).itemsize for step in expect(steps, tuple)
    ]
    record: View = {"shape": shape, "strides": strides, "device": "meta"}
    return tensors.build_empty(loader, dtype, record).requires_grad_(bool(requires_grad))


def _parameter(loader: Loader, data: Any, requires_grad: Any, hooks: Any, state: Any = None) -> Any:
    parameter = tensors.build_parameter(loader, data)
    tensors.set_state(
        loader, parameter, {"requires_grad": requires_grad, "attributes": state or {}}
    )
    return parameter


def _from_type(loader: Loader, rebuild: Any, cls: Any, args: Any, state: Any) -> torch.Tensor:
    # No function is on the allow-list, so the caller has trusted any function that gets here.
    is_ours = type(expect(rebuild, _Rebuilder, FunctionType)) is _Rebuilder
    tensor = (partial(rebuild.function, loader) if is_ours else rebuild)(*expect(args, tuple))
    requires_grad = tensor.requires_grad
    if cls is not type(tensor):
        tensor = tensors.build_subclass(loader, cls, tensor)
    key = "own" if tensors.has_own_state(type(tensor)) else "attributes"
    has_slots = key == "attributes" and type(state) is tuple  # As a DTensor has.
    state, slots = state if has_slots else (state, {})
    whole = {"requires_grad": requires_grad, key: state or {}, "slots": expect(slots, dict)}
    tensors.set_state(loader, tensor, whole)
    return tensor


class _Rebuilder:
    """A function that `_rebuild_from_type_v2` gets as an argument. Nothing else can call it."""

    __slots__ = ("function",)

    def __init__(self, function: Any) -> None:
        self.function = function


_REBUILDERS: dict[str, Any] = {
    "_rebuild_tensor": lambda loader, *args: _tensor_v2(loader, *args, False, None),
    "_rebuild_tensor_v2": _tensor_v2,
    "_rebuild_tensor_v3": _tensor_v3,
    "_rebuild_qtensor": _quantized,
    "_rebuild_sparse_tensor": _sparse,
    "_rebuild_meta_tensor_no_storage": _meta,
}

RULES = {
    **{f"torch._utils.{name}": Rule(each, _Rebuilder(each)) for name, each in _REBUILDERS.items()},
    "torch._utils._rebuild_parameter": Rule(_parameter),
    "torch._utils._rebuild_parameter_with_state": Rule(_parameter),
    "torch._tensor._rebuild_from_type_v2": Rule(_from_type),
    "torch.storage._load_from_bytes": Rule(_load_from_bytes),
}
