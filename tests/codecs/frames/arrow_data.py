"""Arrow arrays of every layout, nested at random."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa

_TEXT = ["", "a", "naïve", "a value that is too long to lie inside a view"]
_LEAVES = [
    (pa.null(), [None]),
    (pa.bool_(), [True, False]),
    (pa.int8(), [-128, 0, 7]),
    (pa.uint64(), [2**64 - 1, 3]),
    (pa.float32(), [-0.0, 1.5, float("inf")]),
    (pa.date32(), [dt.date(2020, 2, 29)]),
    (pa.time64("ns"), [1, 2]),
    (pa.timestamp("ms", "Europe/Oslo"), [0, 10**12]),
    (pa.decimal128(9, 2), [Decimal("1.10"), Decimal("-3")]),
    (pa.month_day_nano_interval(), [(1, 2, 3)]),
    (pa.binary(3), [b"abc", b"\0\0\0"]),
    (pa.binary(), [b"", b"\xff\0"]),
    (pa.binary_view(), [text.encode() for text in _TEXT]),
    (pa.string(), _TEXT),
    (pa.large_string(), _TEXT),
    (pa.string_view(), _TEXT),
]


def _leaf(rng, rows):
    kind, values = _LEAVES[rng.integers(len(_LEAVES))]
    values = [*values, None] if rng.integers(2) else values
    return pa.array([values[n] for n in rng.integers(len(values), size=rows)], kind)


def _mask(rng, rows):
    return pa.array(rng.random(rows) < 0.3, pa.bool_()) if rng.integers(2) else None


def _ends(rng, rows, dtype="i4"):
    return np.concatenate([[0], rng.integers(4, size=rows).cumsum()]).astype(dtype)


def _list(rng, rows, inner):
    cls, dtype = [(pa.ListArray, "i4"), (pa.LargeListArray, "i8")][rng.integers(2)]
    ends = _ends(rng, rows, dtype)
    return cls.from_arrays(ends, inner(ends[-1]), mask=_mask(rng, rows))


def _list_view(rng, rows, inner):
    starts, sizes = (rng.integers(4, size=rows).astype("i4") for _ in range(2))
    return pa.ListViewArray.from_arrays(starts, sizes, inner(8), mask=_mask(rng, rows))


def _fixed_list(rng, rows, inner):
    return pa.FixedSizeListArray.from_arrays(inner(2 * rows), 2, mask=_mask(rng, rows))


def _map(rng, rows, inner):
    ends = _ends(rng, rows)
    return pa.MapArray.from_arrays(ends, pa.array(np.arange(ends[-1])), inner(ends[-1]))


def _struct(rng, rows, inner):
    return pa.StructArray.from_arrays([inner(rows), inner(rows)], ["a", "b"], mask=_mask(rng, rows))


def _union(rng, rows, inner):
    choice = rng.integers(2, size=rows)
    codes, names = pa.array(np.array([5, 2], "i1")[choice]), ["a", "b"]
    if rng.integers(2):
        return pa.UnionArray.from_sparse(codes, [inner(rows), inner(rows)], names, [5, 2])
    places = np.where(choice, choice.cumsum(), (1 - choice).cumsum()).astype("i4") - 1
    children = [inner(rows - choice.sum()), inner(choice.sum())]
    return pa.UnionArray.from_dense(codes, pa.array(places), children, names, [5, 2])


def _runs(rng, rows, inner):
    ends = np.arange(3, rows + 3, 3, dtype="i4")
    return pa.RunEndEncodedArray.from_arrays(ends, _leaf(rng, len(ends)))[:rows]


def _dictionary(rng, rows, inner):
    codes = pa.array(rng.integers(5, size=rows), pa.int8(), mask=rng.random(rows) < 0.2)
    return pa.DictionaryArray.from_arrays(codes, _leaf(rng, 5), ordered=bool(rng.integers(2)))


def _extension(rng, rows, inner):
    storage = pa.array([rng.bytes(16) for _ in range(rows)], pa.binary(16))
    return pa.ExtensionArray.from_storage(pa.uuid(), storage)


_NESTED = [_list, _list_view, _fixed_list, _map, _struct, _union, _runs, _dictionary, _extension]


def random_array(rng, rows, depth=2):
    """Return an array that is, at every level, a slice of a longer one."""
    before, rows = int(rng.integers(11)), int(rows)
    total = before + rows + int(rng.integers(3))
    if not depth or not rng.integers(4):
        return _leaf(rng, total).slice(before, rows)
    make = _NESTED[rng.integers(len(_NESTED))]
    return make(rng, total, lambda count: random_array(rng, count, depth - 1)).slice(before, rows)


def assert_same_values(expected, found):
    found.validate(full=True)
    assert found.type.equals(expected.type, check_metadata=True)
    assert repr(found.to_pylist()) == repr(expected.to_pylist())
