"""An archive holds no value that its object left out."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import archiver

SECRET = "the row that was left out"
NUMBER = int.from_bytes(b"LEFT OUT", "little")
TEXT = [SECRET, "a row that is kept, and is long", "and another one of those", SECRET]
NUMBERS = [NUMBER, 1, 2, NUMBER]
HIDDEN = np.array([True, False, False, True])
ENDS = pa.array(range(5), pa.int32())


def _arrow_arrays():
    text, views, numbers = pa.array(TEXT), pa.array(TEXT, pa.string_view()), pa.array(NUMBERS)
    codes = pa.array([0] * 4, pa.int8())
    yield from (text, views, numbers, pa.array(TEXT, pa.binary_view()))
    for values in (views, numbers):
        yield pa.ListArray.from_arrays(ENDS, values)
        yield pa.ListViewArray.from_arrays(ENDS[:4], pa.array([1] * 4, pa.int32()), values)
        yield pa.FixedSizeListArray.from_arrays(values, 1)
        yield pa.StructArray.from_arrays([values], ["a"])
        yield pa.MapArray.from_arrays(ENDS, text, values)
        yield pa.UnionArray.from_sparse(codes, [values])
        yield pa.UnionArray.from_dense(codes, ENDS[:4], [values])
        yield pa.RunEndEncodedArray.from_arrays(ENDS[1:], values)


def _pandas_frames():
    for dtype in ("str", object, "string[python]", pd.ArrowDtype(pa.string_view())):
        yield pd.DataFrame({"a": pd.Series(TEXT, dtype=dtype)})
    for dtype in ("i8", "Int64", "M8[ns]", "Sparse[int64]"):
        yield pd.DataFrame({"a": pd.Series(NUMBERS).astype(dtype)})
    yield pd.DataFrame(np.array([NUMBERS, NUMBERS]).T, index=TEXT)
    yield pd.DataFrame(
        {"a": [(text,) for text in TEXT]}, pd.Index([(n,) for n in NUMBERS], tupleize_cols=False)
    )
    yield pd.DataFrame({"a": pd.arrays.IntervalArray.from_arrays(NUMBERS, NUMBERS)})


def _polars_series():
    yield from (pl.Series(TEXT), pl.Series(NUMBERS), pl.Series(TEXT, dtype=pl.Categorical))
    yield pl.Series([[text] for text in TEXT])
    yield pl.Series([[text] for text in TEXT], dtype=pl.List(pl.Categorical))
    yield pl.Series([{"a": text} for text in TEXT], dtype=pl.Struct({"a": pl.Categorical}))


def _holds_secret(obj):
    data = archiver.dumps(obj)
    return SECRET.encode() in data or b"LEFT OUT" in data


@pytest.mark.parametrize("whole", [*_arrow_arrays(), *_pandas_frames(), *_polars_series()])
def test_slice_holds_none_of_its_parents_rows(whole):
    assert _holds_secret(whole)
    assert not _holds_secret(whole[1:3])


def test_filtered_views_hold_none_of_the_rows_that_were_dropped():
    assert not _holds_secret(pl.DataFrame({"a": TEXT}).filter(pl.col("a") != SECRET))


def test_stream_of_slices_holds_none_of_their_parents_rows():
    table = pa.table({"a": pa.array(TEXT, pa.string_view()), "n": NUMBERS})

    assert not _holds_secret(pa.concat_tables([table[1:2], table[2:3]]).to_reader())


def test_null_holds_none_of_the_value_that_it_covers():
    text, mask = pa.array(TEXT), pa.array(HIDDEN)
    covered = [
        pd.arrays.IntegerArray(np.array(NUMBERS), HIDDEN),
        pa.array(np.array(NUMBERS), mask=HIDDEN),
        pa.Array.from_buffers(text.type, 4, [pa.array(~HIDDEN).buffers()[1], *text.buffers()[1:]]),
        pa.ListArray.from_arrays(ENDS, text, mask=mask),
    ]

    assert not _holds_secret(covered)


def test_sparse_matrix_holds_none_of_its_spare_room():
    matrix = scipy.sparse.csr_array(np.array([[1, 2, NUMBER]]))
    matrix.indptr[-1] = 2

    assert not _holds_secret(matrix)


def test_unused_categories_are_part_of_the_type():
    assert _holds_secret(pd.Series(TEXT, dtype="category")[1:3])
