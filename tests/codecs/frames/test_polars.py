import datetime as dt
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import archiver
from tests.helpers import round_trip

pytestmark = pytest.mark.quick

LEVEL = pl.Enum(["low", "unused", "high"])
TAGGED = pl.Extension("tests.tagged", pl.Int64, "metres")
SAMPLES = [
    (pl.Boolean, [True, False]),
    (pl.UInt8, [0, 255]),
    (pl.Int128, [-(2**100), 1]),
    (pl.UInt128, [2**127 + 1]),
    (pl.Float16, [0.5]),
    (pl.Float64, [-0.0, float("inf")]),
    (pl.Decimal(12, 2), [Decimal("1.10")]),
    (pl.String, ["", "naïve", "a value that is too long to lie inside a view"]),
    (pl.Binary, [b"\xff\0"]),
    (pl.Date, [dt.date(2020, 2, 29)]),
    (pl.Time, [dt.time(1, 2, 3, 4)]),
    (pl.Datetime("ns", "Asia/Tokyo"), [dt.datetime(2020, 1, 1)]),
    (pl.Duration("ms"), [dt.timedelta(seconds=1)]),
    (pl.Null, [None]),
    (pl.Categorical, ["Oslo", "Lima"]),
    (pl.Categorical(pl.Categories("cities", "tests", pl.UInt8)), ["Oslo", "Lima"]),
    (LEVEL, ["high", "low"]),
    (pl.List(LEVEL), [["high", None], []]),
    (pl.List(pl.Categorical), [["a", "b"], ["c"]]),
    (pl.List(pl.Int128), [[2**100], []]),
    (pl.List(pl.List(pl.String)), [[["a"], None, []]]),
    (pl.Array(pl.Int8, (2, 2)), [[[1, 2], [3, None]]]),
    (pl.Struct({"a": LEVEL, "b": pl.Int128}), [{"a": "low", "b": None}, {"a": None, "b": 1}]),
    (pl.Struct({}), [{}]),
    (pl.Map(pl.String, pl.Int8), [{"a": 1, "b": None}, {}]),
]


def _pool():
    pool = [pl.Series("", [*values, None], dtype) for dtype, values in SAMPLES]
    tagged = pl.Series([1, None]).ext.to(TAGGED)
    return [*pool, tagged, tagged.implode(), tagged.to_frame("a").to_struct()]


@pytest.mark.parametrize("series", _pool(), ids=lambda series: str(series.dtype))
def test_each_dtype_is_exact_and_needs_no_trust(series, short_partitions, either_read, tmp_path):
    long = series.gather(np.random.default_rng(0).integers(len(series), size=260))
    chunked = pl.concat([long[:30], long[30:]], rechunk=False)[3:]
    originals = [series, series[:0], chunked]
    archiver.dump([*originals, series.dtype], tmp_path / "a", durable=False)

    with archiver.open(tmp_path / "a") as archive:
        *loaded, dtype = archive.load()
        assert archive.scan(2).read_all()[0].is_null().to_pylist() == chunked.is_null().to_list()

    assert dtype == series.dtype
    for original, copy in zip(originals, loaded):
        assert (copy.name, copy.dtype) == (original.name, original.dtype)
        assert repr(copy.to_list()) == repr(original.to_list())


def test_frame_keeps_names_order_and_sorting():
    frame = pl.DataFrame({"": [3, 2, 1], "column_0": ["a", None, "c"], "^.*$": [1.0, 2.0, 3.0]})
    frame = frame.sort("", descending=True)

    loaded, schema, cls = round_trip([frame, frame.schema, pl.Int64])

    assert loaded.to_dict(as_series=False) == frame.to_dict(as_series=False)
    assert loaded.flags == frame.flags and loaded.schema == schema == frame.schema
    assert cls is pl.Int64


@pytest.mark.parametrize("frame", [pl.DataFrame(), pl.DataFrame({"a": [1, 2]}).drop("a")])
def test_frame_without_columns_keeps_its_height(frame):
    assert round_trip(frame).shape == frame.shape


def test_objects_stay_in_the_stream_and_out_of_a_scan(tmp_path):
    frame = pl.DataFrame([pl.Series("o", [{1}, None], pl.Object), pl.Series("n", [1, 2])])
    archiver.dump(frame, tmp_path / "a")

    with archiver.open(tmp_path / "a") as archive, pytest.warns(UserWarning, match="'o'"):
        assert archive.load().rows() == frame.rows()
        assert archive.outline().columns == [("o", "Object"), ("n", "Int64")]
        assert_frame_equal(pl.DataFrame(archive.scan()), frame.drop("o"))


class Report(pl.DataFrame):
    pass


def test_subclass_needs_only_its_own_name():
    loaded = round_trip(Report({"a": [1]}), trusted=Report)

    assert type(loaded) is Report and loaded.rows() == [(1,)]
