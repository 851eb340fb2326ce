"""What "exact" means for NumPy arrays, torch tensors and SciPy sparse containers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy.lib.array_utils import byte_bounds

from tests.fidelity.exact import (
    Pair,
    Region,
    expect,
    expect_fields,
    fields,
    live_strides,
    parts,
    region,
    same,
)

TORCH_SPARSE_PARTS = {
    torch.sparse_coo: ("is_coalesced", "_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
SCIPY_PARTS = {
    "csr": ("data", "indices", "indptr"),
    "csc": ("data", "indices", "indptr"),
    "bsr": ("data", "indices", "indptr"),
    "coo": ("data", "coords"),
    "dia": ("data", "offsets"),
    "lil": ("data", "rows"),
}


def value_parts(a: np.ndarray, b: np.ndarray, path: str) -> Iterator[Pair]:
    """Compare dtype, shape and bits, but not layout, flags or struct padding."""
    _dtype(a.dtype, b.dtype, f"{path}.dtype")
    expect_fields(a, b, path, "shape")
    if a.dtype.names:
        for name in a.dtype.names:
            yield from value_parts(a[name], b[name], f"{path}[{name!r}]")
    elif a.dtype.hasobject:
        yield a.ravel().tolist(), b.ravel().tolist(), f"{path}.flat"
    elif (before := a.tobytes()) != (after := b.tobytes()):
        differs = np.frombuffer(before, "u1") != np.frombuffer(after, "u1")
        i = int(differs.argmax()) // a.itemsize
        raise AssertionError(f"{path}.flat[{i}] bits differ: {a.flat[i]!r} became {b.flat[i]!r}")


def same_values(a: Any, b: Any, path: str) -> None:
    for pair in value_parts(np.asarray(a), np.asarray(b), path):
        same(*pair)


def _same_layout(a: np.ndarray, b: np.ndarray, path: str) -> None:
    """Axis order and broadcasting must survive. Gaps and reversals may be packed away."""
    before, after = live_strides(a), live_strides(b)
    low, high = byte_bounds(a)
    if a.size and 0 in before:
        expect([s == 0 for s in before], [s == 0 for s in after], f"{path} broadcast axes")
    elif a.size and high - low == a.nbytes and all(step > 0 for step in before):
        expect(before, after, f"{path} strides")


@parts.register
def _dtype(a: np.dtype, b: Any, path: str) -> Iterable[Pair]:
    expect(a, b, path)
    expect_fields(a, b, path, "isalignedstruct", "metadata")
    if a.names:
        expect_fields(a, b, path, "type")
    return ()


@parts.register
def _scalar(a: np.generic, b: Any, path: str) -> Iterable[Pair]:
    return value_parts(np.asarray(a), np.asarray(b), path)


@parts.register
def _array(a: np.ndarray, b: Any, path: str) -> Iterator[Pair]:
    yield from value_parts(np.asarray(a), np.asarray(b), path)
    _same_layout(a, b, path)
    expect_fields(a, b, path, "flags.writeable")
    if a.flags.aligned:
        expect_fields(a, b, path, "flags.aligned")
    if hasattr(a, "__dict__") and not isinstance(a, np.memmap):
        yield vars(a), vars(b), f"vars({path})"


@parts.register
def _masked(a: np.ma.MaskedArray, b: Any, path: str) -> Iterable[Pair]:
    if a is np.ma.masked:
        return ()
    same(a.data, b.data, f"{path}.data")
    same_values(np.ma.getmaskarray(a), np.ma.getmaskarray(b), f"{path}.mask")
    same_values(a.fill_value, b.fill_value, f"{path}.fill_value")
    return fields(a, b, path, "hardmask")


@region.register
def _array_region(value: np.ndarray) -> Region | None:
    return Region(np.asarray(value)) if value.size else None


@parts.register
def _tensor(a: torch.Tensor, b: Any, path: str) -> Iterator[Pair]:
    expect_fields(a, b, path, "dtype", "layout", "device", "is_nested", "requires_grad")
    if a.layout is torch.jagged:
        yield from _calls(a, b, path, "values", "offsets", "lengths")
        return
    if a.is_nested:
        for i, (x, y) in enumerate(zip(a.unbind(), b.unbind())):
            same(x, y, f"{path}[{i}]")
        expect(a.size(0), b.size(0), f"{path} length")
        return
    expect_fields(a, b, path, "shape")
    yield vars(a), vars(b), f"vars({path})"
    if a.layout in TORCH_SPARSE_PARTS:
        for pair in _calls(a, b, path, *TORCH_SPARSE_PARTS[a.layout]):
            same(*pair)
    elif a.is_quantized:
        expect(a.qscheme(), b.qscheme(), f"{path}.qscheme()")
        if a.qscheme() is torch.per_tensor_affine:
            yield from _calls(a, b, path, "int_repr", "q_scale", "q_zero_point")
        else:
            names = ("q_per_channel_scales", "q_per_channel_zero_points", "q_per_channel_axis")
            yield from _calls(a, b, path, "int_repr", *names)
    elif a.is_meta:
        expect(a.stride(), b.stride(), f"{path} strides")
    elif a.numel():
        same_values(_tensor_bytes(a), _tensor_bytes(b), f"{path}.<bytes>")
        _same_layout(_footprint(a), _footprint(b), path)
        yield from _calls(a, b, path, "is_conj", "is_neg")


def _calls(a: Any, b: Any, path: str, *names: str) -> list[Pair]:
    return [(getattr(a, name)(), getattr(b, name)(), f"{path}.{name}()") for name in names]


def _tensor_bytes(tensor: torch.Tensor) -> np.ndarray:
    plain = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    packed = plain.clone(memory_format=torch.contiguous_format)
    return packed.reshape(-1).view(torch.uint8).numpy()


def _footprint(tensor: torch.Tensor) -> np.ndarray:
    """An array over the tensor's memory, for dtypes NumPy lacks too. Never read it."""
    width = tensor.element_size()
    interface = {
        "version": 3,
        "typestr": f"|V{width}",
        "shape": tuple(tensor.shape),
        "strides": tuple(step * width for step in tensor.stride()),
        "data": (tensor.data_ptr(), True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, tensor=tensor))


@region.register
def _tensor_region(value: torch.Tensor) -> Region | None:
    if value.layout is not torch.strided or value.is_nested or value.is_meta or not value.numel():
        return None
    return Region(_footprint(value), value.untyped_storage().data_ptr())


@parts.register
def _torch_generator(a: torch.Generator, b: Any, path: str) -> Iterable[Pair]:
    return _calls(a, b, path, "initial_seed", "get_state")


@parts.register(scipy.sparse.sparray)
@parts.register(scipy.sparse.spmatrix)
def _scipy_sparse(a: Any, b: Any, path: str) -> Iterable[Pair]:
    expect_fields(a, b, path, "shape", "dtype")
    if a.format == "dok":
        return [(sorted(a.items()), sorted(b.items()), f"{path}.items()")]
    return fields(a, b, path, *SCIPY_PARTS[a.format])
