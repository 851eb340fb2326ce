"""A LazyFrame saves the rows of its query, and loads with no trust."""

import datetime as dt
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import archiver
from tests.codecs.labelled.commands import run
from tests.helpers import archive_bytes, round_trip

SECRET = "PRIVATE, and too long to be inside its view"


class Query(pl.LazyFrame):
    pass


@pytest.mark.quick
def test_a_filter_leaves_its_rows_out(path):
    frame = pl.DataFrame({"n": [1, 2, 3], "note": ["mine, and also a long text", SECRET, SECRET]})
    archiver.dump(frame.lazy().filter(pl.col("n") == 1), path)

    assert b"PRIVATE" not in archive_bytes(path)
    loaded = archiver.load(path)
    assert type(loaded) is pl.LazyFrame
    assert_frame_equal(loaded.collect(), frame[:1])


def test_a_scanned_file_is_streamed_in_order_and_may_go(tmp_path):
    frame = pl.DataFrame({"n": np.arange(1_500_000)})
    frame.write_parquet(source := tmp_path / "source.parquet", row_group_size=50_000)
    archiver.dump({"rows": pl.scan_parquet(source)}, tmp_path / "a", durable=False)
    source.unlink()

    assert_frame_equal(archiver.load(tmp_path / "a")["rows"].collect(), frame)
    assert "polars.LazyFrame" in run("ls", tmp_path / "a")
    with archiver.open(tmp_path / "a") as archive:
        assert archive.outline()["rows"].shape == (1_500_000, 1)
        assert archive.scan("rows", rows=slice(-1, None)).read_all()["n"].to_pylist() == [1_499_999]


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_dtypes_are_kept(rows):
    columns = [
        pl.Series("enum", ["a", None, "b"], pl.Enum(["b", "a"])),
        pl.Series("category", ["a", None, "b"], pl.Categorical),
        pl.Series("wide", [1, None, 2**100], pl.Int128),
        pl.Series("nested", [[{"a": 1.5}], [], None]),
        pl.Series("decimal", [Decimal("1.10"), None, None]),
        pl.Series("time", [dt.datetime(2020, 1, 1)] * 3).dt.replace_time_zone("Europe/Oslo"),
        pl.Series("null", [None] * 3),
    ]
    lazy = pl.LazyFrame(columns).head(rows).with_columns(one=1)
    assert_frame_equal(round_trip(lazy).collect(), lazy.collect())


def test_objects_no_columns_and_a_subclass():
    objects = pl.LazyFrame([pl.Series("a", [{1}, SECRET], pl.Object)]).head(1)
    assert b"PRIVATE" not in archiver.dumps(objects)
    assert round_trip(objects).collect()["a"].to_list() == [{1}]
    assert round_trip(pl.LazyFrame()).collect().shape == (0, 0)
    assert type(round_trip(Query({"a": [1]}), trusted=[Query])) is Query


def test_a_failing_query_keeps_the_old_archive(path):
    archiver.dump("old", path)
    with pytest.raises(archiver.UnpicklableError, match=r"LazyFrame with the columns \['a'\]"):
        archiver.dump(pl.LazyFrame({"a": ["x"]}).cast(pl.Int8), path)
    assert archiver.load(path) == "old"


def test_a_background_save_has_read_its_file_when_it_returns(tmp_path):
    (source := tmp_path / "source.csv").write_text("n\n1\n2\n")
    with archiver.Checkpoints(tmp_path / "steps") as steps:
        steps.save(1, pl.scan_csv(source), background=True)
        source.write_text("n\n3\n4\n")
        steps.wait()
        assert steps.load(1).collect()["n"].to_list() == [1, 2]
