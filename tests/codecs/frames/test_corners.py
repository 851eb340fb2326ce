"""Rare tables that must load as they were, or be refused by the dump."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from dateutil import tz

import archiver

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("dtype", ["Int64", "Float64", "int64[pyarrow]"])
def test_intervals_of_nullable_numbers(dtype):
    series = pd.Series(pd.arrays.IntervalArray.from_breaks(pd.array([1, 2, 3], dtype)))

    pd.testing.assert_series_equal(archiver.loads(archiver.dumps(series)), series)


def test_decimal_past_its_precision_is_refused_by_dump():
    series = pl.from_arrow(pa.array([1000], pa.decimal128(5, 0)).view(pa.decimal128(3, 0)))

    with pytest.raises(archiver.UnpicklableError, match="precision"):
        archiver.dumps(series)


class Measured(pl.DataFrame):
    def __getstate__(self):
        return super().__getstate__(), self.unit

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.unit = state[1]


def test_subclass_keeps_what_its_own_hooks_save():
    frame = Measured({"a": [1]})
    frame.unit = "m"

    loaded = archiver.loads(archiver.dumps(frame), trusted=True)

    assert (loaded.unit, loaded["a"].to_list()) == ("m", [1])


def test_key_that_pandas_turned_into_a_range_is_scanned(tmp_path):
    frame = pd.DataFrame({"v": [1.0, 2.0, 3.0]}, pd.RangeIndex(100, 103, name="id"))
    archiver.dump(frame, tmp_path / "a")

    with archiver.open(tmp_path / "a") as archive:
        found = archive.scan(rows=slice(1, None)).read_all()
        pd.testing.assert_frame_equal(archive.load(), frame, check_index_type=True)

    assert found.to_pydict() == {"v": [2.0, 3.0], "id": [101, 102]}


def test_two_values_for_one_row_are_refused_by_dump():
    matrix = scipy.sparse.csr_matrix(([1.0, 2.0], [0, 0], [0, 2]), shape=(1, 1))

    with pytest.raises(archiver.UnpicklableError, match="two values"):
        archiver.dumps(pd.DataFrame.sparse.from_spmatrix(matrix))


@pytest.mark.parametrize("zone", [tz.tzoffset("BRST", -10800), tz.tzoffset("EST", 36000)])
def test_named_offset_is_scanned_as_its_offset(tmp_path, zone):
    series = pd.Series(pd.date_range("2020", periods=1, tz=zone))
    archiver.dump(series, tmp_path / "a")

    with archiver.open(tmp_path / "a") as archive:
        (found,) = archive.scan().read_all()["values"].to_pylist()

    assert found.isoformat() == series[0].isoformat()


def test_arrow_tables_from_pandas_need_no_trust():
    frame = pd.DataFrame({"p": pd.period_range("2020", periods=3), "cut": pd.cut([1, 2, 3], 2)})
    table = pa.Table.from_pandas(frame)

    assert archiver.loads(archiver.dumps(table)).equals(table)


def test_a_sparse_matrix_keeps_a_private_attribute():
    matrix = scipy.sparse.csr_array([[1]])
    matrix._mine = 3

    assert archiver.loads(archiver.dumps(matrix))._mine == 3


def test_a_nested_dictionary_with_nan_and_null():
    labels = pa.DictionaryArray.from_arrays([0, 1, 2, 3], [float("nan"), None, -0.0, 5.0, 5.0])
    column = pa.chunked_array([pa.StructArray.from_arrays([labels], ["label"])] * 2)

    assert repr(archiver.loads(archiver.dumps(column)).to_pylist()) == repr(column.to_pylist())
