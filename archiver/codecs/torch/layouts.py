"""Sparse, quantized, nested and oneDNN tensors, each as the dense tensors that it is made of."""

from __future__ import annotations

import math
import re
import warnings
from typing import Any

import torch

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, kind_rules
from archiver.codecs.core.saver import Saver
from archiver.codecs.torch.memory import as_bytes
from archiver.codecs.torch.values import NAMES, constant
from archiver.container.format.records import View

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_BY_COLUMN = (torch.sparse_csc, torch.sparse_bsc)
INTEGERS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_ITEMS_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}


def is_jagged(tensor: torch.Tensor) -> bool:
    return type(tensor).__module__ == "torch.nested._internal.nested_tensor"


def own_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the attributes that a user gave to a tensor."""
    if not is_jagged(tensor):
        return vars(tensor)
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_")}


def reduce_layout(tensor: torch.Tensor, saver: Saver) -> tuple[Any, tuple[Any, ...]]:
    layout = tensor.layout
    if layout is torch._mkldnn:
        return kinds.torch_mkldnn, (tensor.detach().to_dense(),)
    record: View = {"dtype": NAMES[tensor.dtype], "layout": NAMES[layout]}
    number = saver.add_view(record)
    if is_jagged(tensor):
        parts = tensor._values.detach(), tensor.offsets(), tensor.lengths(), tensor._ragged_idx
        return kinds.torch_nested, (number, *parts)
    tensor = tensor.detach()
    if tensor.is_nested:
        return kinds.torch_nested, (number, list(tensor.unbind()))
    record["shape"] = tuple(tensor.shape)
    if tensor.is_quantized:
        return kinds.torch_quantized, (number, _integers(tensor), *_quantizer(tensor))
    if layout is torch.sparse_coo:
        record["coalesced"] = tensor.is_coalesced()
        indices = [tensor._indices()]
    elif layout in _BY_ROW:
        indices = [tensor.crow_indices(), tensor.col_indices()]
    else:
        indices = [tensor.ccol_indices(), tensor.row_indices()]
    values = tensor._values() if layout is torch.sparse_coo else tensor.values()
    record["nbytes"] = sum(part.nbytes for part in (*indices, values))
    return kinds.torch_sparse, (number, *indices, values)


def _integers(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in _ITEMS_PER_BYTE:
        return tensor.int_repr()
    # Not int_repr(), which copies.
    raw = torch.empty(0, dtype=INTEGERS[tensor.dtype], device=tensor.device)
    return raw.set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _quantizer(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.qscheme() is torch.per_tensor_affine:
        return tensor.q_scale(), tensor.q_zero_point()
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return scales, zero_points, tensor.q_per_channel_axis()


def _dense(tensor: Any) -> torch.Tensor:
    expect(tensor, torch.Tensor)
    plain = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
    require(plain, "expected a dense tensor")
    return tensor


def sparse(loader: Loader, layout: Any, shape: Any, parts: Any, coalesced: Any) -> torch.Tensor:
    """Return a sparse tensor whose indices are all in range: torch's kernels rely on that.

    A caller who trusts everything gets it as it was saved.
    """
    *indices, values = map(_dense, parts)
    indices = [each.resolve_neg() for each in indices]  # A kernel may ignore the neg flag.
    options = {"size": shape, "device": values.device, "dtype": values.dtype}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse .* (beta state|invariant checks)")
        if layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(
                *indices,
                values,
                **options,
                check_invariants=loader.restricted,
                is_coalesced=bool(coalesced),
            )
        require(layout in _BY_ROW + _BY_COLUMN, "not a sparse layout")
        options["layout"] = layout
        try:
            return torch.sparse_compressed_tensor(
                *indices, values, **options, check_invariants=loader.restricted
            )
        except RuntimeError as error:
            if not re.search(r"sorted and distinct|\[\.\.\., :-1\] <= n", str(error)):
                raise
        # torch computes with unsorted and repeated indices, and SciPy produces them.
        tensor = torch.sparse_compressed_tensor(*indices, values, **options, check_invariants=False)
    _check_ranges(tensor, *indices)
    return tensor


def _check_ranges(tensor: torch.Tensor, starts: torch.Tensor, positions: torch.Tensor) -> None:
    axis = int(tensor.layout in _BY_ROW)
    batches, blocked = starts.dim() - 1, tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    block = tensor.values().shape[batches + 1 + axis] if blocked else 1
    limit = tensor.shape[batches + axis] // block
    require(0 <= positions.min() <= positions.max() < limit, "a sparse index is out of range")
    ends = (starts[..., 0] == 0).all() and (starts[..., -1] == positions.shape[-1]).all()
    ordered = (starts >= 0).all() and (starts.diff() >= 0).all()
    require(ends and ordered, "a sparse index is out of range")


def _build_sparse(loader: Loader, number: Any, *parts: Any) -> torch.Tensor:
    view = loader.view(number)
    return sparse(loader, constant(view["layout"]), view["shape"], parts, view.get("coalesced"))


def quantized(dtype: Any, shape: Any, raw: Any, scale: Any, zero: Any, axis: Any = None) -> Any:
    per_byte = _ITEMS_PER_BYTE.get(dtype)
    if per_byte:
        size = math.ceil(math.prod(shape) / per_byte)
        require(_dense(raw).dtype is torch.uint8 and raw.shape == (size,), "bad packed integers")
    else:
        require(_dense(raw).dtype is INTEGERS[dtype] and raw.shape == tuple(shape), "bad integers")
    options = {
        "size": shape if per_byte else [0] * len(shape),
        "dtype": dtype,
        "device": raw.device,
    }
    if axis is None:
        quantizer = {"scale": expect(scale, float), "zero_point": expect(zero, int)}
        tensor = torch._empty_affine_quantized(**options, **quantizer)
    else:
        channels = (shape[expect(axis, int)],)
        require(axis >= 0 and _dense(scale).shape == _dense(zero).shape == channels, "bad scales")
        quantizer = {"scales": scale, "zero_points": zero, "axis": axis}
        tensor = torch._empty_per_channel_affine_quantized(**options, **quantizer)
    if not per_byte:
        return tensor.set_(raw.untyped_storage(), raw.storage_offset(), raw.shape, raw.stride())
    as_bytes(tensor.untyped_storage()).zero_()[: len(raw)] = raw
    return tensor


def _build_quantized(loader: Loader, number: Any, *parts: Any) -> torch.Tensor:
    view = loader.view(number)
    return quantized(constant(view["dtype"]), view["shape"], *parts)


def _build_nested(loader: Loader, number: Any, values: Any, *jagged: Any) -> torch.Tensor:
    if not jagged:
        dtype = constant(loader.view(number)["dtype"], torch.dtype)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* prototype stage")
            return torch.nested.nested_tensor(list(map(_dense, expect(values, list))), dtype=dtype)
    offsets, lengths, axis = jagged
    require(1 <= expect(axis, int) <= _dense(values).dim(), "bad jagged axis")
    limit, starts = values.shape[axis - 1], _dense(offsets)[:-1]
    counts = offsets.diff() if lengths is None else _dense(lengths)
    require(offsets.dim() == 1 and counts.shape == starts.shape, "bad offsets")
    if not values.is_meta:
        inside = (starts >= 0) & (starts <= limit) & (counts >= 0) & (counts <= limit - starts)
        require(inside.all(), "a jagged row is out of range")
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim=axis)


RULES = kind_rules(
    torch_sparse=_build_sparse,
    torch_quantized=_build_quantized,
    torch_nested=_build_nested,
    torch_mkldnn=lambda loader, dense: _dense(dense).to_mkldnn(),
)
