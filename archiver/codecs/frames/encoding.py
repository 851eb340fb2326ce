"""Take an Arrow array apart into the buffers of a cell.

Invariant: the buffers hold the array's own rows, and nothing of the array that it was sliced from.
They are views of the array's memory wherever that allows it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from archiver.codecs.frames import layouts
from archiver.codecs.frames.layouts import Layout, layout_of, numbers

_WIDTHS = (2, 4, 8)
_GUESSED_ROW_BYTES = 16


class Encoder:
    """Collects one cell: `numbers` for the manifest, and `buffers` with their widths."""

    def __init__(self, number_dictionary: Callable[[pa.Array], int]) -> None:
        self.numbers: list[int] = []
        self.buffers: list[tuple[memoryview, int]] = []
        self._number_dictionary = number_dictionary

    def add(self, array: pa.Array) -> None:
        layout = layout_of(array.type)
        if add_values := _NULLABLE.get(layout):
            valid = layouts.validity(array)
            self.numbers.append(len(array))
            self._buffer(None if valid is None else layouts.pack_bits(valid))
            add_values(self, array, valid)
        elif layout is Layout.EXTENSION:
            self.add(array.storage)
        elif layout is Layout.VIEW:  # A view's buffers hold the values of its whole parent.
            self.add(array.cast(layouts.UNVIEWED[array.type.id]))
        else:
            self.numbers.append(len(array))
            if layout is Layout.RUNS:
                self._runs(array)
            elif layout is not Layout.NULL:
                self._union(array)

    def _buffer(self, values: Any) -> None:
        size = 0 if values is None else values.nbytes
        self.numbers.append(size)
        if size:
            width = values.itemsize if values.itemsize in _WIDTHS else 0
            self.buffers.append((values.view(np.uint8).data, width))

    def _bits(self, array: pa.Array, valid: Any) -> None:
        flags = layouts.unpack_bits(array.buffers()[1], array.offset, len(array))
        self._buffer(layouts.pack_bits(flags if valid is None else flags & valid))

    def _fixed(self, array: pa.Array, valid: Any) -> None:
        size = array.type.bit_width // 8
        unit = size if size in _WIDTHS else 1
        each = size // unit
        values = numbers(array.buffers()[1], f"u{unit}", array.offset * each, len(array) * each)
        if valid is not None:  # The old value may still be in the buffer under a null.
            values = (values.reshape(len(array), each) * valid[:, None]).reshape(-1)
        self._buffer(values)

    def _dictionary(self, array: pa.Array, valid: Any) -> None:
        self._fixed(array, valid)
        self.numbers.append(self._number_dictionary(array.dictionary))

    def _offsets(self, ends: Any, valid: Any) -> Any:
        """Add offsets that start at 0. If nulls cover items, return which items to keep."""
        if valid is not None and (lengths := np.diff(ends))[~valid].any():
            self._buffer(_ends_of(lengths * valid))
            return np.repeat(valid, lengths)
        self._buffer(ends - ends[0] if ends[0] else ends)
        return None

    def _binary(self, array: pa.Array, valid: Any) -> None:
        ends = layouts.offsets(array)
        kept, first = self._offsets(ends, valid), ends.item(0)
        data = numbers(array.buffers()[2], np.uint8, first, ends.item(-1) - first)
        self._buffer(data if kept is None else data[kept])

    def _list(self, array: pa.Array, valid: Any) -> None:
        ends = layouts.offsets(array)
        kept = self._offsets(ends, valid)
        items = _list_items(array, ends)
        if kept is not None:  # Not `filter`, which some types lack.
            edges = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2)
            items = pa.concat_arrays([items[:0], *(items[a:b] for a, b in edges.tolist())])
        self.add(items)

    def _list_view(self, array: pa.Array, valid: Any) -> None:
        dtype = layouts.offset_dtype(array.type)
        lengths = numbers(array.buffers()[2], dtype, array.offset, len(array))
        lengths = lengths if valid is None else lengths * valid
        self._buffer(_ends_of(lengths)[:-1])
        self._buffer(lengths)
        self.add(array.flatten() if lengths.any() else array.values[:0])

    def _nested(self, array: pa.Array, valid: Any) -> None:
        for child in _children(array):
            self.add(child)

    def _union(self, array: pa.Array) -> None:
        buffers, children = array.buffers(), _children(array)
        codes = numbers(buffers[1], np.int8, array.offset, len(array))
        self._buffer(codes)
        if array.type.mode == "dense":
            places = numbers(buffers[2], np.int32, array.offset, len(array)).copy()
            for number, code in enumerate(array.type.type_codes):
                used = places[codes == code]
                first, last = (used.min(), used.max()) if used.size else (0, -1)
                places[codes == code] -= first
                children[number] = children[number][first : last + 1]
            self._buffer(places)
        for child in children:
            self.add(child)

    def _runs(self, array: pa.Array) -> None:
        first = array.find_physical_offset()
        count = array.find_physical_length() if len(array) else 0
        runs = array.run_ends
        ends = numbers(runs.buffers()[1], f"i{runs.type.byte_width}", runs.offset + first, count)
        self.add(layouts.from_numpy(runs.type, np.minimum(ends - array.offset, len(array))))
        self.add(array.values.slice(first, count))


_NULLABLE: dict[Layout, Callable[[Encoder, pa.Array, Any], None]] = {
    Layout.BITS: Encoder._bits,
    Layout.FIXED: Encoder._fixed,
    Layout.DICTIONARY: Encoder._dictionary,
    Layout.BINARY: Encoder._binary,
    Layout.LIST: Encoder._list,
    Layout.LIST_VIEW: Encoder._list_view,
    Layout.FIXED_LIST: Encoder._nested,
    Layout.STRUCT: Encoder._nested,
}


def _ends_of(lengths: Any) -> Any:
    ends = np.zeros(len(lengths) + 1, lengths.dtype)
    np.cumsum(lengths, out=ends[1:])
    return ends


def _list_items(array: pa.Array, ends: Any) -> pa.Array:
    return array.values.slice(int(ends[0]), int(ends[-1] - ends[0]))


def _children(array: pa.Array) -> list[pa.Array]:
    """Return the children of a fixed list, a struct or a union: sliced, except a dense union's."""
    if isinstance(array.type, pa.FixedSizeListType):
        size = array.type.list_size
        return [array.values.slice(array.offset * size, len(array) * size)]
    return [array.field(number) for number in range(array.type.num_fields)]


def weight(array: pa.Array | pa.ChunkedArray) -> int:
    """Estimate the size of an array's cell. Arrow's `nbytes` counts what a slice left out."""
    layout, rows = layout_of(array.type), len(array)
    if layout in (Layout.NULL, Layout.BITS):
        return rows // 8
    if layout in (Layout.FIXED, Layout.DICTIONARY):
        return rows * array.type.bit_width // 8
    if isinstance(array, pa.ChunkedArray):
        return sum(map(weight, array.chunks))
    if layout is Layout.EXTENSION:
        return weight(array.storage)
    if layout is Layout.VIEW:  # Each view is four numbers, of which the first is its length.
        views = numbers(array.buffers()[1], np.int32, 4 * array.offset, 4 * rows)
        return 8 * rows + max(0, int(views[::4].sum()))
    if layout is Layout.BINARY:
        first, last, width = layouts.offset_range(array)
        return (rows + 1) * width + last - first
    if layout is Layout.LIST:
        ends = layouts.offsets(array)
        return ends.nbytes + weight(_list_items(array, ends))
    if layout is Layout.LIST_VIEW:
        lengths = numbers(array.buffers()[2], layouts.offset_dtype(array.type), array.offset, rows)
        items = array.values
        return 2 * lengths.nbytes + int(lengths.sum()) * weight(items) // max(1, len(items))
    if layout in (Layout.FIXED_LIST, Layout.STRUCT, Layout.SPARSE_UNION):
        return sum(map(weight, _children(array)))
    return rows * _GUESSED_ROW_BYTES


def dictionaries(array: pa.Array) -> list[pa.Array]:
    """Return the dictionaries in an array, however deep they lie."""
    layout = layout_of(array.type)
    if layout is Layout.DICTIONARY:
        return [array.dictionary]
    if layout is Layout.EXTENSION:
        return dictionaries(array.storage)
    if layout in (Layout.LIST, Layout.LIST_VIEW, Layout.RUNS):
        return dictionaries(array.values)
    inner = _children(array) if array.type.num_fields else ()
    return [found for child in inner for found in dictionaries(child)]


def same_dictionary(first: pa.Array, second: pa.Array) -> bool:
    """Compare bits: to `equals`, 0.0 is -0.0, and NaN is not itself."""
    if first.type != second.type or len(first) != len(second):
        return False
    if same_memory(first, second):
        return True
    if first.type.num_fields or layout_of(first.type) in (Layout.DICTIONARY, Layout.EXTENSION):
        return False
    if pa.types.is_floating(first.type):
        bits = pa.binary(first.type.byte_width)
        first, second = first.view(bits), second.view(bits)
    return first.equals(second)


def same_memory(first: pa.Array, second: pa.Array) -> bool:
    return len(first) == len(second) and _memory_of(first) == _memory_of(second)


def _memory_of(array: pa.Array) -> list[Any]:
    inner = [_memory_of(each) for each in dictionaries(array)]
    nested = (
        [(len(c), c.offset) for c in _children(array)] if pa.types.is_struct(array.type) else []
    )
    buffers = [None if buffer is None else buffer.address for buffer in array.buffers()]
    return [array.offset, buffers, nested, inner]
