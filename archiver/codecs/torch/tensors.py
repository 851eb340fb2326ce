"""Dense tensors, Parameters and subclasses, and the attributes that any tensor may carry."""

from __future__ import annotations

import copyreg
import math
import warnings
from typing import Any

import torch
from torch.nn import Parameter

from archiver import kinds
from archiver.checks import require
from archiver.codecs.arrays import strided
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, kind_rules, set_attributes
from archiver.codecs.core.saver import Saver
from archiver.codecs.torch import layouts, ranks
from archiver.codecs.torch.memory import Storages, as_bytes
from archiver.codecs.torch.values import NAMES, constant, target_device
from archiver.container.format.records import View

_WITHOUT_STORAGE = {"lazy", "maia", "mtia", "xla"}
"""Types of device whose memory cannot be addressed. Their tensors are saved as CPU tensors."""


def _reduce_tensor(tensor: torch.Tensor, saver: Saver) -> Any:
    cls = type(tensor)
    if cls is torch.Tensor or layouts.is_jagged(tensor):
        return _with_state(tensor, *_reduce_data(tensor, saver))
    if ranks.is_distributed(tensor):
        return ranks.reduce_distributed(tensor, saver)
    base = Parameter if isinstance(tensor, Parameter) else torch.Tensor
    if (
        cls.__reduce_ex__ is not base.__reduce_ex__
        or cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        return NotImplemented  # It has its own way to pickle, or has no memory of its own.
    with torch._C.DisableTorchFunctionSubclass():
        data = torch.Tensor.detach(tensor)
        if cls is Parameter:
            return _with_state(tensor, kinds.torch_parameter, (data,))
        return _with_state(tensor, kinds.torch_subclass, (cls, data))


def _reduce_data(tensor: torch.Tensor, saver: Saver) -> tuple[Any, tuple[Any, ...]]:
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return layouts.reduce_layout(tensor, saver)
    if not tensor.is_cpu and tensor.device.type in _WITHOUT_STORAGE:
        tensor = tensor.detach().cpu()
    record: View = {"dtype": NAMES[tensor.dtype], "shape": tuple(tensor.shape)}
    args = (saver.add_view(record),)
    if tensor.is_conj():
        record["conj"] = True
    if tensor.is_neg():
        record["neg"] = True
    if tensor.is_meta or not tensor.numel():
        record["strides"] = [step * tensor.element_size() for step in tensor.stride()]
        record["device"] = str(tensor.device)
        return kinds.torch_empty, args
    saver.collector(Storages).add(tensor, record)
    return kinds.torch_tensor, args


def _with_state(tensor: torch.Tensor, kind: Any, args: tuple[Any, ...]) -> Any:
    state: dict[str, Any] = {}
    cls = type(tensor)
    if tensor.requires_grad:
        state["requires_grad"] = True
        if tensor._backward_hooks:
            remedy = "Register them again after loading."
            warnings.warn(f"the backward hooks of a tensor are not saved. {remedy}", stacklevel=2)
    if tensor.requires_grad or type(tensor) is not torch.Tensor or tensor.grad is not None:
        state.update(_gradient(tensor))
    if kind is kinds.torch_subclass and has_own_state(cls):
        state["own"] = torch._utils._get_obj_state(tensor)
    elif kind is kinds.torch_subclass and (names := copyreg._slotnames(cls)):  # type: ignore[attr-defined]
        state["slots"] = {name: getattr(tensor, name) for name in names if hasattr(tensor, name)}
    if vars(tensor) and "own" not in state:
        state["attributes"] = layouts.own_attributes(tensor)
    return (kind, args, state, None, None, kinds.torch_attributes) if state else (kind, args)


def _gradient(tensor: torch.Tensor) -> dict[str, Any]:
    if not tensor.is_leaf:
        return {}
    dtype, grad = getattr(tensor, "grad_dtype", tensor.dtype), tensor.grad
    state: dict[str, Any] = {} if dtype is tensor.dtype else {"grad_dtype": dtype}
    if grad is None:
        return state
    fits = grad.is_nested or (grad.shape, grad.device) == (tensor.shape, tensor.device)
    if fits and dtype in (None, grad.dtype):
        return {**state, "grad": grad}
    warnings.warn(
        "a gradient that no longer fits its tensor is not saved. To avoid this warning, set .grad "
        "to None after you change a tensor's shape, dtype or device.",
        stacklevel=2,
    )
    return state


def has_own_state(cls: type) -> bool:
    hooks = "__getstate__", "__setstate__"
    return any(getattr(cls, hook, None) is not getattr(torch.Tensor, hook, None) for hook in hooks)


def _reduce_storage(storage: Any, saver: Saver) -> Any:
    if isinstance(storage, torch.UntypedStorage):
        return kinds.torch_storage, (as_bytes(storage), None)
    return kinds.torch_storage, (as_bytes(storage._untyped_storage), storage.dtype)


def dense_dtype(dtype: Any) -> torch.dtype:
    require(not NAMES[expect(dtype, torch.dtype)].startswith("q"), "a tensor lacks its scale")
    return dtype


def view_of(storage: torch.UntypedStorage, dtype: torch.dtype, record: View) -> Any:
    """Return a tensor on a storage, if the record's bytes lie inside it."""
    width = dense_dtype(dtype).itemsize
    shape, strides, offset = strided.checked_view(record, width, storage.nbytes())
    if offset % width or any(step % width or step < 0 for step in strides):
        raise ValueError("a tensor's strides are not whole items")
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    tensor.set_(storage, offset // width, shape, [step // width for step in strides])
    return _with_bits(tensor, record)


def _with_bits(tensor: torch.Tensor, record: View) -> torch.Tensor:
    if record.get("conj"):
        require(tensor.is_complex(), "a real tensor is marked as conjugate")
        torch._C._set_conj(tensor, True)
    if record.get("neg"):
        torch._C._set_neg(tensor, True)
    return tensor


def _build_tensor(loader: Loader, number: Any) -> torch.Tensor:
    view = loader.view(number)
    memory = loader.fetched(view, "torch")
    if type(memory) is torch.Tensor:
        return _with_bits(memory, view)
    return view_of(memory, constant(view["dtype"]), view)


def build_empty(loader: Loader, dtype: Any, record: View) -> torch.Tensor:
    """Return a tensor that has no bytes: it has no items, or is on the meta device."""
    is_meta = record["device"] == "meta"
    require(is_meta or not math.prod(record["shape"]), "a tensor has no store")
    device = "meta" if is_meta else target_device(record["device"], loader)
    strides = [step // dense_dtype(dtype).itemsize for step in record["strides"]]
    tensor = torch.empty_strided(record["shape"], strides, dtype=dtype, device=device)
    return _with_bits(tensor, record)


def _build_empty(loader: Loader, number: Any) -> torch.Tensor:
    view = loader.view(number)
    return build_empty(loader, constant(view["dtype"]), view)


def build_parameter(loader: Loader, data: Any) -> Parameter:
    require(isinstance(data, torch.Tensor), "not a tensor")
    return Parameter(data, requires_grad=False)


def build_subclass(loader: Loader, cls: Any, data: Any) -> torch.Tensor:
    require(isinstance(cls, type) and issubclass(cls, torch.Tensor), "not a class of tensors")
    return torch.Tensor._make_subclass(cls, expect(data, torch.Tensor))


def set_state(loader: Loader, tensor: Any, state: Any) -> None:
    require(isinstance(tensor, torch.Tensor), "not a tensor")
    if expect(state, dict).get("requires_grad"):
        tensor.requires_grad = True
    if "shard" in state:
        ranks.check_loaded(loader, state["shard"])
    if "grad_dtype" in state:
        tensor.grad_dtype = state["grad_dtype"]
    if "grad" in state:
        tensor.grad = state["grad"]
    if "attributes" in state:
        set_attributes(loader, tensor, state["attributes"])
    for name, value in state.get("slots", {}).items():
        require(name in copyreg._slotnames(type(tensor)), "no such slot")  # type: ignore[attr-defined]
        setattr(tensor, name, value)
    if "own" in state:
        require(has_own_state(type(tensor)), "this class of tensors has no state of its own")
        if type(tensor).__setstate__ is torch.Tensor.__setstate__:
            torch._utils._set_obj_state(tensor, state["own"])
        else:
            tensor.__setstate__(state["own"])


def _build_storage(loader: Loader, data: Any, dtype: Any) -> Any:
    storage = expect(data, torch.Tensor).untyped_storage()
    if dtype is None:
        return storage
    return torch.TypedStorage(
        wrap_storage=storage, dtype=expect(dtype, torch.dtype), _internal=True
    )


REDUCERS = {
    torch.Tensor: _reduce_tensor,
    torch.UntypedStorage: _reduce_storage,
    torch.TypedStorage: _reduce_storage,
}
RULES = kind_rules(
    torch_tensor=_build_tensor,
    torch_empty=_build_empty,
    torch_parameter=build_parameter,
    torch_subclass=build_subclass,
    torch_attributes=set_state,
    torch_storage=_build_storage,
)
