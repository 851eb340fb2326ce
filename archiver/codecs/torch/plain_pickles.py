"""Checked stand-ins for the private functions by which torch pickles itself."""

from __future__ import annotations

import io
import math
import pickletools
from typing import Any

import torch

from archiver.codecs.loader import Loader
from archiver.codecs.rules import Rule, expect
from archiver.codecs.torch import layouts, tensors
from archiver.codecs.torch.memory import as_bytes
from archiver.codecs.torch.values import target_device
from archiver.container.manifest import require
from archiver.storage.system import memory_at

_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "QInt32Storage": torch.qint32,
    "QInt8Storage": torch.qint8,
    "QUInt8Storage": torch.quint8,
    "ShortStorage": torch.int16,
    "UntypedStorage": torch.uint8,
}


def _load_from_bytes(loader: Loader, data: Any) -> torch.TypedStorage:
    """Read the one storage in a legacy `torch.save` file, without unpickling it.

    The file is five pickles, then an item count and the bytes. The fourth pickle is the id
    `("storage", class, key, device, count, None)`.
    """
    file = io.BytesIO(expect(data, bytes))
    pickles = [[arg for _, arg, _ in pickletools.genops(file)] for _ in range(5)]
    _, cls, _, saved = (arg for arg in pickles[3] if type(arg) is str)
    dtype = _STORAGE_DTYPES[cls.rpartition(" ")[2]]
    raw = memoryview(data)[file.tell() + 8 :]
    require(len(raw) == int.from_bytes(file.read(8), "little") * dtype.itemsize, "bad storage")
    storage = torch.UntypedStorage(len(raw), device="cpu")
    if raw:
        memory_at(storage.data_ptr(), len(raw), storage)[:] = raw
    storage = as_bytes(storage).to(target_device(saved, loader)).untyped_storage()
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _view(
    loader: Loader, storage: Any, dtype: Any, offset: Any, shape: Any, steps: Any, bits: Any = None
) -> torch.Tensor:
    expect(storage, torch.TypedStorage, torch.UntypedStorage)
    memory, width = getattr(storage, "_untyped_storage", storage), dtype.itemsize
    record = {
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
    return layouts.sparse(layout, shape, data[:count], coalesced and coalesced[0])


def _meta(loader: Loader, dtype: Any, shape: Any, steps: Any, requires_grad: Any) -> torch.Tensor:
    strides = [
        expect(step, int) * expect(dtype, torch.dtype).itemsize for step in expect(steps, tuple)
    ]
    record = {"shape": shape, "strides": strides, "device": "meta"}
    return tensors.build_empty(loader, dtype, record).requires_grad_(bool(requires_grad))


def _parameter(loader: Loader, data: Any, requires_grad: Any, hooks: Any, state: Any = None) -> Any:
    parameter = tensors.build_parameter(loader, data)
    tensors.set_state(
        loader, parameter, {"requires_grad": requires_grad, "attributes": state or {}}
    )
    return parameter


def _from_type(loader: Loader, rebuild: Any, cls: Any, args: Any, state: Any) -> torch.Tensor:
    tensor = expect(rebuild, _Rebuilder).function(loader, *expect(args, tuple))
    requires_grad = tensor.requires_grad
    if cls is not torch.Tensor:
        tensor = tensors.build_subclass(loader, cls, tensor)
    key = "own" if tensors.has_own_state(type(tensor)) else "attributes"
    tensors.set_state(loader, tensor, {"requires_grad": requires_grad, key: state or {}})
    return tensor


class _Rebuilder:
    """A function that `_rebuild_from_type_v2` gets as an argument. Nothing else can call it."""

    __slots__ = ("function",)

    def __init__(self, function: Any) -> None:
        self.function = function


_REBUILDERS: dict[str, Any] = {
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
