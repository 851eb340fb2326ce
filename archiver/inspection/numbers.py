"""Statistics of arrays, a block at a time. NumPy alone reads bfloat16 and the usual float8."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from archiver.codecs.numpy.unloaded import NUMPY_HAS, Unloaded
from archiver.runtime.progress import Meter

_BINS = 10
FIRST_ITEMS = 8
WIDENED = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
"""Types that NumPy lacks, and that float32 holds exactly."""


@cache
def _e4m3fn() -> Any:
    codes = np.arange(128)
    exponent, fraction = codes >> 3, (codes & 7) / 8
    sizes = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction * 2.0**-6)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def decoded(array: Unloaded, block: Any) -> Any:
    """Return a block's items in a NumPy dtype that means the same, or None if there is none."""
    name = array.dtype_name
    if name == "bfloat16":
        return (block.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if name == "float8_e5m2":
        return (block.view(np.uint8).astype(np.uint16) << 8).view(np.float16).astype(np.float32)
    if name == "float8_e4m3fn":
        return _e4m3fn()[block.view(np.uint8)]
    return None if array.is_tensor and name not in NUMPY_HAS else block


def _kind(array: Unloaded) -> str:
    empty = decoded(array, np.empty(0, array.item_dtype))
    return "" if empty is None else empty.dtype.kind


def _values(array: Unloaded, meter: Meter) -> Iterator[Any]:
    for block in array.blocks():
        yield decoded(array, block)
        meter.advance(block.nbytes)


def _plain(item: Any) -> Any:
    if item.dtype.kind == "f":
        return float(str(item))  # A float32's shortest digits, not those of its double.
    return item.item() if item.dtype.kind in "biu" else str(item)


def summarise(array: Unloaded, meter: Meter) -> dict[str, Any]:
    """Return the first items and, for real numbers, the range, the mean and a histogram."""
    kind = _kind(array)
    if not kind or not array.nbytes:
        return {}
    first = decoded(array, next(array.blocks())[:FIRST_ITEMS])
    found: dict[str, Any] = {"first": [_plain(item) for item in first]}
    if kind not in "biufcmM":
        return found
    meter.expect(array.nbytes * (2 if kind in "biuf" else 1))
    lows, highs, nans, infinite, total = [], [], 0, 0, 0.0
    count = math.prod(array.shape)
    with np.errstate(all="ignore"):
        for block in _values(array, meter):
            if not (finite := np.isfinite(block)).all():
                nans += (missing := int(np.isnan(block).sum()))
                infinite += block.size - int(finite.sum()) - missing
                block = block[finite]
            if block.size and kind != "c":
                lows.append(block.min())
                highs.append(block.max())
                total += float(block.sum(dtype=float)) if kind in "biuf" else 0
        if kind in "fcmM":
            found |= {"nan": nans, "infinite": infinite}
        if lows:
            found |= {"min": _plain(min(lows)), "max": _plain(max(highs))}
        if lows and kind in "biuf":
            found["mean"] = total / (count - nans - infinite)
            found["histogram"] = _histogram(array, min(lows).item(), max(highs).item(), meter)
    return found


def _histogram(array: Unloaded, low: Any, high: Any, meter: Meter) -> list[dict[str, Any]]:
    """Bins of whole numbers include both ends. Others leave out the upper, but for the last."""
    if isinstance(low, int):
        width = (high - low) // _BINS + 1
        starts = list(range(low, high + 1, width))
        ends = [min(start + width - 1, int(high)) for start in starts]
    else:
        low, high = float(low), float(high)
        steps = (low * (1 - n / _BINS) + high * (n / _BINS) for n in range(1, _BINS))
        starts = sorted({low, *(step for step in steps if low < step < high)})
        ends = [*starts[1:], high]
    at_least = np.zeros(len(starts), np.int64)
    for block in _values(array, meter):
        block = block[np.isfinite(block)].astype(float) if block.dtype.kind == "f" else block
        at_least += [np.count_nonzero(block >= block.dtype.type(start)) for start in starts]
    counts = -np.diff(at_least, append=0)
    return [{"from": a, "to": b, "count": int(n)} for a, b, n in zip(starts, ends, counts)]


def compare(old: Unloaded, new: Unloaded, meter: Meter) -> dict[str, Any] | None:
    """Return how two arrays of one dtype and shape differ, or None if they have the same bits."""
    differing, nans, largest, kind = 0, 0, None, _kind(old)
    meter.expect(old.nbytes)
    for before, after in zip(old.blocks(), new.blocks()):
        meter.advance(before.nbytes)
        raw = f"u{old.itemsize}" if old.itemsize in (1, 2, 4, 8) else f"V{old.itemsize}"
        changed = before.view(raw) != after.view(raw)
        differing += (count := int(np.count_nonzero(changed)))
        if count and kind and kind in "iufc":
            a, b = decoded(old, before[changed]), decoded(new, after[changed])
            nans += int(np.count_nonzero(np.isnan(a) != np.isnan(b)))
            if (gaps := _gaps(a, b)).size:
                largest = max(largest or 0, gaps.max().item())
    if not differing:
        return None
    counts = {"items": math.prod(old.shape), "differing": differing, "nan_changes": nans}
    return {**counts, "largest_difference": largest}


def _gaps(a: Any, b: Any) -> Any:
    if a.dtype.kind in "iu":  # Unsigned, the larger less the smaller is exact.
        return np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
    with np.errstate(all="ignore"):
        gaps = np.abs(a.astype(np.result_type(a, float)) - b).astype(float)
    return gaps[~np.isnan(gaps)]
