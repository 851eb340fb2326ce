"""Measure the null count and the bounds of each cell. A filter uses them to skip partitions.

Invariant: every value that a scan gives for a cell lies within the cell's bounds. A cell for which
that cannot be promised, such as one that holds a NaN, has no bounds.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import pyarrow as pa

from archiver.codecs.frames import layouts
from archiver.codecs.frames.gather import allocate
from archiver.codecs.frames.layouts import Layout, layout_of

Statistics = list[Any] | None
"""`[nulls, lower, upper]`, or `[nulls]`, or None where nothing is known."""

_BOUND_LENGTH = 64
_SAMPLE_ROWS = 32
_SAMPLED_FROM_ROWS = 1 << 14
_SURROGATES = range(0xD800, 0xE000)
_NO_BITMAP = (Layout.SPARSE_UNION, Layout.DENSE_UNION, Layout.RUNS, Layout.EXTENSION)


def plain(kind: pa.DataType) -> pa.DataType:
    """Return the type of a column's bounds."""
    kind = kind.value_type if isinstance(kind, pa.DictionaryType) else kind
    return layouts.UNVIEWED.get(kind.id, kind)


def is_integral(kind: pa.DataType) -> bool:
    """Whether its values are stored as one integer each, in their order."""
    is_time = pa.types.is_temporal(kind) and not pa.types.is_interval(kind)
    return is_time or pa.types.is_integer(kind) or pa.types.is_decimal(kind)


def number_dtype(kind: pa.DataType) -> str | None:
    """Return the NumPy type that orders a column's bytes as Arrow orders its values."""
    if pa.types.is_floating(kind):
        return f"f{kind.byte_width}"
    if is_integral(kind) and kind.byte_width <= 8:
        return f"{'u' if pa.types.is_unsigned_integer(kind) else 'i'}{kind.byte_width}"
    return None


class Measurer:
    """Measures the cells of one column, in the order of their rows."""

    def __init__(self, kind: pa.DataType, marked: bool) -> None:
        """`kind` is the column's type in the store. `marked` is as in the store's metadata."""
        self._kind, self._marked = kind, marked
        self._coded = isinstance(self._kind, pa.DictionaryType)
        self.copies = self._coded or number_dtype(self._kind) is not None
        """Whether `measure` returns memory that nothing else can change."""
        self._last_median: Any = None

    def measure(self, values: Any) -> tuple[Any, Statistics]:
        """Return the values to store, with their statistics.

        Numbers are copied first. Otherwise another thread could move one out of its bounds between
        the measurement and the write, and no filter would find it.
        """
        if isinstance(values, np.ndarray):
            if not self.copies:
                return values, [0]
            copy = np.frombuffer(allocate(values.nbytes), values.dtype)
            copy[:] = values
            return copy, _of_numbers(layouts.from_numpy(self._kind, copy), self._marked)
        if layout_of(self._kind) in _NO_BITMAP:
            return values, None
        if layout_of(values.type) is Layout.EXTENSION:  # The store has only its storage.
            return self.measure(values.storage)
        if self._coded:
            codes = pa.concat_arrays([values.indices])
            buffers, dictionary = codes.buffers(), values.dictionary
            values = pa.DictionaryArray.from_buffers(values.type, len(codes), buffers, dictionary)
            return values, _of_codes(codes, dictionary, self._marked)
        if self.copies:
            values = pa.concat_arrays([values])
            return values, _of_numbers(values, self._marked)
        if layout_of(values.type) is Layout.VIEW:
            values = values.cast(plain(values.type))
        return values, [values.null_count] if self._is_shuffled(values) else _of_array(values)

    def _is_shuffled(self, array: pa.Array) -> bool:
        """Whether a sample of text lies on both sides of the median of the cell before it.

        Finding the bounds of text takes longer than writing it, and bounds so wide skip little.
        """
        if layout_of(array.type) is not Layout.BINARY or len(array) < _SAMPLED_FROM_ROWS:
            return False
        cells = (array[row] for row in range(0, len(array), len(array) // _SAMPLE_ROWS))
        sample = sorted(cell.as_py()[:_BOUND_LENGTH] for cell in cells if cell.is_valid)
        before, self._last_median = self._last_median, sample[len(sample) // 2] if sample else None
        return before is not None and bool(sample) and sample[0] < before < sample[-1]


def _of_numbers(array: pa.Array, marked: bool = False, codes: bool = False) -> list[Any]:
    values = layouts.numbers(array.buffers()[1], number_dtype(array.type), array.offset, len(array))
    if (valid := layouts.validity(array)) is not None:
        values = values[valid]
    if not len(values):
        return [len(array)]
    lower = values.min().item()
    if marked and (lower != lower or lower == layouts.NOT_A_TIME or (codes and lower < 0)):
        return _of_numbers(layouts.mark_nulls(array, codes))
    return [array.null_count] if lower != lower else [array.null_count, lower, values.max().item()]


def _of_codes(codes: pa.Array, dictionary: pa.Array, marked: bool) -> Statistics:
    if dictionary.null_count or layout_of(dictionary.type) in (*_NO_BITMAP, Layout.DICTIONARY):
        return None  # Its nulls may not be those of its codes.
    nulls, *ends = _of_numbers(codes, marked, codes=True)
    if not ends or dictionary.type.num_fields:
        return [nulls]
    first, last = ends
    if layout_of(dictionary.type) is Layout.VIEW:
        dictionary = dictionary.cast(plain(dictionary.type))
    if last - first > len(codes):
        used = dictionary.take(layouts.mark_nulls(codes, codes=True) if marked else codes)
    else:
        used = dictionary[first : last + 1]
    return [nulls, *_of_array(used)[1:]]


def _of_array(array: pa.Array) -> list[Any]:
    kind, nulls = array.type, array.null_count
    if number_dtype(kind):
        return _of_numbers(array)
    is_text = layout_of(kind) is Layout.BINARY
    if nulls == len(array) or not (is_text or is_integral(kind) or kind == pa.bool_()):
        return [nulls]
    import pyarrow.compute as pc

    ends = pc.min_max(array).values()
    if is_integral(kind):
        raw = (pa.repeat(end, 1).buffers()[1][: kind.byte_width] for end in ends)
        return [nulls, *(int.from_bytes(each, "little", signed=True) for each in raw)]
    lower, upper = (end.as_py() for end in ends)
    if not is_text:
        return [nulls, lower, upper]
    most = sys.maxunicode
    if isinstance(lower, bytes):
        lower, upper, most = lower.decode("latin-1"), upper.decode("latin-1"), 0xFF
    upper = _rounded_up(upper, most)
    return [nulls] if upper is None else [nulls, lower[:_BOUND_LENGTH], upper]


def _rounded_up(text: str, most: int) -> str | None:
    """Return a short text that sorts no lower. Code points sort as their UTF-8 bytes do."""
    if len(text) <= _BOUND_LENGTH:
        return text
    if not (start := text[:_BOUND_LENGTH].rstrip(chr(most))):
        return None
    code = ord(start[-1]) + 1
    return start[:-1] + chr(_SURROGATES.stop if code in _SURROGATES else code)
