"""Frames whose columns Arrow's files have no plain type for."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import archiver
from archiver import foreign
from archiver.pickling.load.contents import Contents
from archiver.tree.selection import find

pytestmark = pytest.mark.quick

MONTHS = pd.period_range("2024-01", periods=2, freq="M")
BINS = pd.cut([5, 99, 1], [0, 2, 9])


def stored(frame, folder):
    """Return a frame as `archiver export` gets it."""
    archiver.dump(frame, folder / "a")
    return find(Contents(folder / "a", None), ())


def test_categories_that_are_periods_go_out_as_text(tmp_path):
    months = pd.Categorical([MONTHS[1], None, MONTHS[0]])
    frame = pd.DataFrame({"month": months}, pd.CategoricalIndex(months, name="key"))

    foreign.write(stored(frame, tmp_path), tmp_path / "x.csv")

    rows = (tmp_path / "x.csv").read_text().splitlines()
    assert rows[1:] == ['"2024-02","2024-02"', ",", '"2024-01","2024-01"']


def test_periods_of_an_arrow_table_go_out_with_a_note(tmp_path):
    table = pa.Table.from_pandas(pd.DataFrame({"month": MONTHS}))
    with pytest.warns(UserWarning, match="'month' has pandas periods"):
        foreign.write(stored(table, tmp_path), tmp_path / "x.csv")


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
@pytest.mark.parametrize(
    "categories",
    [MONTHS, BINS.categories, pd.date_range("2024", periods=2, tz="Asia/Tokyo")],
    ids=["periods", "intervals", "zoned"],
)
def test_categories_keep_their_meaning(tmp_path, suffix, categories):
    column = pd.Categorical.from_codes([1, -1, 0], categories)
    frame = pd.DataFrame({"a": column, "key": column, "n": range(3)}).set_index(["key", "n"])

    foreign.write(frame, file := tmp_path / f"x.{suffix}")

    back = getattr(pd, f"read_{suffix}")(file).reset_index()
    for name in ("a", "key"):
        assert back[name].dropna().tolist() == [*categories[::-1]] and back[name].isna()[1]
    assert isinstance(frame["a"].dtype, pd.CategoricalDtype)


def test_stored_bins_go_to_parquet(tmp_path):
    foreign.write(stored(pd.DataFrame({"bin": BINS}), tmp_path), tmp_path / "x.parquet")

    bins = pq.read_table(tmp_path / "x.parquet")["bin"].to_pylist()
    assert bins == [{"left": 2, "right": 9}, None, {"left": 0, "right": 2}]
