"""How each Arrow type lies in memory, and NumPy's views of that memory."""

from __future__ import annotations

from enum import IntEnum, auto
from struct import unpack_from
from typing import Any

import numpy as np
import pyarrow as pa


class Layout(IntEnum):
    NULL = auto()
    BITS = auto()
    FIXED = auto()
    BINARY = auto()
    VIEW = auto()
    LIST = auto()
    LIST_VIEW = auto()
    FIXED_LIST = auto()
    STRUCT = auto()
    SPARSE_UNION = auto()
    DENSE_UNION = auto()
    RUNS = auto()
    DICTIONARY = auto()
    EXTENSION = auto()


NOT_A_TIME = -(2**63)
_FEW_ROWS = 512
_ITEM = pa.int8()
_LARGE = (pa.large_binary(), pa.large_string(), pa.large_list(_ITEM), pa.large_list_view(_ITEM))
_LARGE_IDS = {kind.id for kind in _LARGE}
_EXAMPLES = {
    Layout.NULL: [pa.null()],
    Layout.BITS: [pa.bool_()],
    Layout.BINARY: [pa.binary(), pa.string(), pa.large_binary(), pa.large_string()],
    Layout.VIEW: [pa.binary_view(), pa.string_view()],
    Layout.LIST: [pa.list_(_ITEM), pa.large_list(_ITEM), pa.map_(_ITEM, _ITEM)],
    Layout.LIST_VIEW: [pa.list_view(_ITEM), pa.large_list_view(_ITEM)],
    Layout.FIXED_LIST: [pa.list_(_ITEM, 1)],
    Layout.STRUCT: [pa.struct([])],
    Layout.SPARSE_UNION: [pa.sparse_union([])],
    Layout.DENSE_UNION: [pa.dense_union([])],
    Layout.RUNS: [pa.run_end_encoded(pa.int32(), _ITEM)],
    Layout.DICTIONARY: [pa.dictionary(_ITEM, _ITEM)],
    Layout.EXTENSION: [pa.uuid()],
}
_BY_ID = {kind.id: layout for layout, examples in _EXAMPLES.items() for kind in examples}

UNVIEWED = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
"""By a view type's id: the type whose buffers a store holds in its place."""
TEXT_AS_BINARY = {pa.string().id: pa.binary(), pa.large_string().id: pa.large_binary()}


def layout_of(kind: pa.DataType) -> Layout:
    return _BY_ID.get(kind.id, Layout.FIXED)


def is_plain_number(kind: pa.DataType) -> bool:
    """Whether any bytes of the right size are a valid value of a type."""
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_timestamp(kind)


def offset_dtype(kind: pa.DataType) -> np.dtype[Any]:
    return np.dtype(np.int64 if kind.id in _LARGE_IDS else np.int32)


def numbers(buffer: pa.Buffer | None, dtype: Any, start: int, count: int) -> Any:
    """View `count` numbers of a buffer, which an empty array may lack."""
    if not count or buffer is None or not buffer.size:
        return np.zeros(count, dtype)
    return np.frombuffer(buffer, dtype, count, start * np.dtype(dtype).itemsize)


def offset_range(array: pa.Array) -> tuple[int, int, int]:
    """Return the first and last offset of a binary or list array, and the size of one offset."""
    width, code = (8, "q") if array.type.id in _LARGE_IDS else (4, "i")
    if not (rows := len(array)):
        return 0, 0, width
    start, buffer = array.offset * width, array.buffers()[1]
    (first,) = unpack_from(code, buffer, start)
    (last,) = unpack_from(code, buffer, start + rows * width)
    return first, last, width


def offsets(array: pa.Array) -> Any:
    """View the offsets of a binary or list array: one more than it has rows."""
    return numbers(array.buffers()[1], offset_dtype(array.type), array.offset, len(array) + 1)


def unpack_bits(buffer: pa.Buffer | None, start: int, count: int) -> Any:
    skipped = start % 8
    packed = numbers(buffer, np.uint8, start // 8, (skipped + count + 7) // 8 if count else 0)
    return np.unpackbits(packed, bitorder="little")[skipped : skipped + count].view(bool)


def pack_bits(flags: Any) -> Any:
    return np.packbits(flags, bitorder="little")


def validity(array: pa.Array) -> Any:
    """Return which rows are not null, or None if the array has no bitmap that says so."""
    bitmap = array.buffers()[0] if array.null_count else None
    return None if bitmap is None else unpack_bits(bitmap, array.offset, len(array))


def raw_bytes(values: Any) -> Any:
    """View a NumPy column as bytes, after a copy if it is strided."""
    return np.ascontiguousarray(values).view(np.uint8)


def from_numpy(kind: pa.DataType, values: Any, valid: Any = None) -> pa.Array:
    """Make an array of bits or of a fixed width. Unlike `pa.array`, this keeps every bit."""
    data = pack_bits(values) if layout_of(kind) is Layout.BITS else raw_bytes(values)
    bitmap = None if valid is None or valid.all() else pa.py_buffer(pack_bits(valid))
    return pa.Array.from_buffers(kind, len(values), [bitmap, pa.py_buffer(data)])


def mark_nulls(array: pa.Array, codes: bool = False) -> pa.Array:
    """Turn the values that pandas uses for missing data into nulls."""
    if layout_of(array.type) is not Layout.FIXED:
        raise ValueError("a column of this type cannot be marked")
    floating = pa.types.is_floating(array.type)
    dtype = f"{'f' if floating else 'i'}{array.type.byte_width}"
    values = numbers(array.buffers()[1], dtype, array.offset, len(array))
    missing = values != values if floating else values < 0 if codes else values == NOT_A_TIME
    return from_numpy(array.type, values, ~missing)


def validate(array: pa.Array) -> None:
    """Check an array in full, or raise ValueError."""
    array.validate()
    binary = TEXT_AS_BINARY.get(array.type.id) if len(array) > _FEW_ROWS else None
    if binary is not None and _is_ascii(array):
        array = array.view(binary)  # Arrow checks text value by value, which is far slower.
    array.validate(full=True)


def _is_ascii(array: pa.Array) -> bool:
    ends, data = offsets(array), array.buffers()[2]
    return data is None or np.frombuffer(data, np.uint8)[ends[0] : ends[-1]].max(initial=0) < 128
