"""Arrays that are still in a file, and how they go into an archive without being loaded.

An `Unloaded` is saved as the NumPy array or the tensor that it stands for. torch is not needed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from archiver import kinds
from archiver.codecs.arrays import strided
from archiver.codecs.arrays.blocks import RowMajorSource
from archiver.codecs.arrays.tiles import Index, Tile, Tiled, Writer, c_strides, raw_dtype
from archiver.codecs.core import table
from archiver.codecs.core.saver import Saver
from archiver.codecs.numpy import arrays, dtypes
from archiver.container.format.records import CHUNK_BYTES, View
from archiver.storage.base import Buffer, Source
from archiver.storage.fileobj import MemorySource
from archiver.storage.system import new_buffer

NUMPY_HAS = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
"""The dtypes that torch and NumPy have under the same name."""


@dataclass(frozen=True, eq=False)
class Unloaded:
    source: Source
    dtype: Any
    """A NumPy dtype for an array. The name of a torch dtype for a tensor."""
    shape: Sequence[int]
    strides: Sequence[int]
    """In bytes, as the offset is."""
    offset: int = 0
    flags: dict[str, bool] = field(default_factory=dict)
    """Those of torch's "conj", "neg" and "requires_grad" that are set."""

    @classmethod
    def packed(cls, source: Source, dtype: Any, shape: Sequence[int], order: str = "C") -> Unloaded:
        """Return an array whose items lie end to end from the start of the source."""
        array = cls(source, dtype, tuple(shape), ())
        if order == "F":
            return replace(array, strides=c_strides(shape[::-1], array.itemsize)[::-1])
        return replace(array, strides=c_strides(shape, array.itemsize))

    @classmethod
    def of(cls, loaded: Any) -> Unloaded | None:
        """Wrap a NumPy array or a dense tensor. Return None for anything else."""
        if isinstance(loaded, np.ndarray | np.generic):
            if loaded.dtype.hasobject or np.ma.isMaskedArray(loaded):
                return None
            array, dtype = np.asarray(loaded, order="C"), loaded.dtype
            data = np.ndarray(array.nbytes, np.uint8, array)
        elif any(base.__module__ == "torch" for base in type(loaded).__mro__):
            import torch

            is_dense = isinstance(loaded, torch.Tensor) and loaded.layout is torch.strided
            if not is_dense or loaded.is_quantized or loaded.is_nested or loaded.is_meta:
                return None
            flat = loaded.detach().cpu().resolve_conj().resolve_neg().contiguous()
            data = flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy()
            dtype = str(loaded.dtype).removeprefix("torch.")
        else:
            return None
        return cls.packed(MemorySource(data.data if data.size else b""), dtype, loaded.shape)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.dtype, str)

    @property
    def dtype_name(self) -> str:
        """Such as "float32", whichever the library and the byte order."""
        return self.dtype if self.is_tensor else str(self.dtype.newbyteorder("="))

    @cached_property
    def itemsize(self) -> int:
        return table.torch_itemsize(self.dtype) if self.is_tensor else self.dtype.itemsize

    @property
    def item_dtype(self) -> Any:
        """The NumPy dtype of `blocks`. Where NumPy lacks the type, unsigned integers hold it."""
        if not self.is_tensor:
            return self.dtype.newbyteorder("=")
        return np.dtype(self.dtype if self.dtype in NUMPY_HAS else f"u{self.itemsize}")

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.itemsize

    @property
    def span(self) -> int:
        """The bytes from its first item in the source to the end of its last."""
        low, high = self._view({}).bounds() if self.nbytes else (0, 0)
        return high - low

    @property
    def is_packed(self) -> bool:
        """Whether its items lie end to end, in C order."""
        wanted = c_strides(self.shape, self.itemsize)
        return all(n < 2 or a == b for n, a, b in zip(self.shape, self.strides, wanted))

    @property
    def is_one_read(self) -> bool:
        """Whether it is small, and one range of its source holds it in C order."""
        return self.nbytes <= CHUNK_BYTES and self.is_packed

    @property
    def tiled(self) -> Tiled:
        """Where its items are stored."""
        if isinstance(self.source, RowMajorSource):
            return self.source.array
        tile = Tile([0] * len(self.shape), self.shape, self.strides, self.offset)
        return Tiled(self.source, [tile], self.itemsize)

    def with_source(self, source: Source) -> Unloaded:
        """Return the same array, with another way to the bytes of `tiled`."""
        if isinstance(self.source, RowMajorSource):
            source = RowMajorSource(self.tiled._replace(source=source), self.shape)
        return replace(self, source=source)

    @property
    def is_as_stored(self) -> bool:
        """Whether the stored bytes are the values, with no conjugation or negation to apply."""
        return not (self.flags.get("conj") or self.flags.get("neg"))

    def values(self, raw: Any) -> Any:
        """Turn an array of stored items into one of `item_dtype`."""
        typed = raw.view(self.item_dtype if self.is_tensor else self.dtype)
        return np.asarray(self._resolved(typed.astype(self.item_dtype, copy=False)))

    def writer(self, target: Any) -> Writer:
        """Return a writer that casts its items to a NumPy array's dtype."""
        if self.is_tensor:
            is_same = target.dtype.isnative and str(target.dtype) == self.dtype
        else:
            is_same = target.dtype == self.dtype
        # The padding of a record may be the fields that `array[["a", "b"]]` left out.
        if is_same and self.is_as_stored and dtypes.used_bytes(target.dtype) is None:
            raw = target.view(raw_dtype(self.itemsize)) if self.itemsize else target
            return Writer(raw.__setitem__, raw)

        def put(index: Index, items: Any) -> None:
            values = self.values(items)
            if self.is_tensor and self.dtype not in NUMPY_HAS:
                import torch  # Only torch knows what these bits mean.

                tensor = torch.from_numpy(np.array(values)).view(getattr(torch, self.dtype))
                values = tensor.to(torch.cfloat if tensor.is_complex() else torch.float).numpy()
            target[index] = values

        return Writer(put)

    def check(self) -> None:
        """Raise ValueError unless all of it lies inside its source."""
        if any(type(count) is not int or not 0 <= count < 2**63 for count in self.shape):
            raise ValueError("bad shape")
        if self.nbytes:
            record: View = {"shape": self.shape, "strides": self.strides, "offset": self.offset}
            strided.checked_view(record, self.itemsize, self.source.size())

    def blocks(self) -> Iterator[Any]:
        """Yield the items in C order, in flat arrays whose lengths depend on the item size alone.

        An array that is stored in another order is first read into memory in full.
        """
        if not self.nbytes:
            return
        stored = self.item_dtype if self.is_tensor else self.dtype
        count, step = self.count, max(CHUNK_BYTES // self.itemsize, 1)
        whole = None
        if not self.is_packed:
            low, high = self._view({}).bounds()
            data = self.source.read(low, high - low)
            whole = np.ndarray(self.shape, stored, data, self.offset - low, self.strides)
        for start in range(0, count, step):
            if whole is None:
                block = np.empty(min(step, count - start), stored)
                into = np.ndarray(block.nbytes, np.uint8, block).data
                self.source.read_into(self.offset + start * self.itemsize, [into])
            else:
                block = whole.flat[start : start + step]
            yield self._resolved(block.astype(self.item_dtype, copy=False))

    def _resolved(self, block: Any) -> Any:
        if self.flags.get("conj"):
            block = block.conj() if self.dtype in NUMPY_HAS else block ^ np.uint32(1 << 31)
        if self.flags.get("neg"):
            sign = 1 << (8 * self.itemsize - 1)
            block = -block if self.dtype in NUMPY_HAS else block ^ block.dtype.type(sign)
        return block

    def _view(self, record: View) -> strided.StridedView:
        width = self.itemsize
        alignment = width if self.is_tensor else self.dtype.alignment
        return strided.StridedView(
            self.offset, self.shape, self.strides, width, alignment, record, self
        )


@dataclass(frozen=True, eq=False)
class UnloadedParameter:
    data: Unloaded
    requires_grad: bool


class _SourceMemory(strided.HostMemory):
    """Treats offsets in a source as addresses. Reads run in order, on the thread that dumps."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def read(self, address: int, size: int) -> Buffer:
        data = new_buffer(size)
        self._source.read_into(address, [data])
        return data


class _Sources:
    def __init__(self) -> None:
        self.views: dict[Source, list[strided.StridedView]] = {}

    def plan(self, saver: Saver) -> None:
        for source, views in self.views.items():
            array = views[0].owner
            width = arrays.number_width(array.item_dtype)
            kind = "torch" if array.is_tensor else "numpy"
            store = saver.add_store(
                strided.plan_store(kind, {}, views, _SourceMemory(source), width)
            )
            for view in views:
                view.record["store"], view.record["itemsize"] = store, view.itemsize


def _reduce(array: Unloaded, saver: Saver) -> Any:
    if array.is_tensor:
        record: View = {"dtype": array.dtype, "shape": tuple(array.shape)}
        for flag in ("conj", "neg"):
            if array.flags.get(flag):
                record[flag] = True
        kind, args = kinds.torch_tensor, (saver.add_view(record),)
    else:
        record, args = arrays.add_view(array.dtype, tuple(array.shape), saver)
        kind = kinds.numpy_array
    if array.nbytes:
        saver.collector(_Sources).views.setdefault(array.source, []).append(array._view(record))
    elif array.is_tensor:
        kind = kinds.torch_empty
        record["strides"], record["device"] = list(array.strides), "cpu"
    return _with_gradient(kind, args, array.flags.get("requires_grad", False))


def _reduce_parameter(parameter: UnloadedParameter, saver: Saver) -> Any:
    return _with_gradient(kinds.torch_parameter, (parameter.data,), parameter.requires_grad)


def _with_gradient(kind: Any, args: Any, requires_grad: bool) -> Any:
    state = {"requires_grad": True}
    return (
        (kind, args, state, None, None, kinds.torch_attributes) if requires_grad else (kind, args)
    )


REDUCERS = {Unloaded: _reduce, UnloadedParameter: _reduce_parameter}
