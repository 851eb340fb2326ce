"""A folder of Parquet files is one table."""

from datetime import date

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import archiver
from archiver import foreign
from archiver.errors import ConversionWarning

ORDERS = pa.table(
    {
        "id": [0, 1, 2, 3],
        "year": [2023, 2024, 2024, 2024],
        "city": ["São Paulo", "a/b=c%20", None, "a/b=c%20"],
        "day": [date(2024, 1, n) for n in (1, 2, 3, 2)],
    }
)
KEYS = ["year", "city", "day"]


def by_duckdb(path):
    duckdb.from_arrow(ORDERS).write_parquet(path, partition_by=KEYS)


WRITERS = {
    "pyarrow": lambda path: pq.write_to_dataset(ORDERS, path, KEYS),
    "polars": lambda path: pl.from_arrow(ORDERS).write_parquet(path, partition_by=KEYS),
    "duckdb": by_duckdb,
}


def put(folder, name, **columns):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), folder / name)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_the_partition_columns_come_back(tmp_path, write):
    write(str(tmp_path / "orders"))

    assert foreign.read(tmp_path / "orders").sort_by("id").to_pylist() == ORDERS.to_pylist()


def test_rows_come_in_the_order_of_the_numbers_in_the_paths(tmp_path):
    for number, name in enumerate(["n=2/part-9.parquet", "n=2/part-10.parquet", "n=10/000000_0"]):
        put(tmp_path, name, id=[number])

    assert foreign.read(tmp_path).to_pydict() == {"id": [0, 1, 2], "n": [2, 2, 10]}


@pytest.mark.parametrize("values", [["01", "10"], ["1.1", "1.10"], ["0x1", "2"], ["1", "true"]])
def test_a_partition_value_that_a_type_would_change_stays_text(tmp_path, values):
    for value in values:
        put(tmp_path, f"k={value}/0.parquet", id=[0])

    assert foreign.read(tmp_path)["k"].to_pylist() == values


def test_columns_that_only_some_files_have_are_kept(tmp_path):
    put(tmp_path, "k=1/0.parquet", a=pa.array([1], pa.int32()), b=[None])
    put(tmp_path, "k=2/0.parquet", c=[True], b=["x"], a=[2**40])

    with pytest.warns(ConversionWarning, match="lack the column 'c'"):
        table = foreign.read(tmp_path)

    assert table.to_pydict() == {"a": [1, 2**40], "b": [None, "x"], "c": [None, True], "k": [1, 2]}


def test_other_files_are_named_in_a_note(tmp_path):
    put(tmp_path, "k=1/0.parquet", a=[1])
    put(tmp_path, "_temporary/k=1/0.parquet", a=[2])
    for name in ("_SUCCESS", "k=1/.0.parquet.crc", "k=1/README.md"):
        (tmp_path / name).touch()

    with pytest.warns(ConversionWarning, match=r"left out '_temporary/', 'k=1/README.md'\. "):
        assert foreign.read(tmp_path)["a"].to_pylist() == [1]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("k=2/0.parquet", ["x"], "k=2/0.parquet: its columns do not fit"),
        ("k=2/0.parquet", [0.5], "k=1/0.parquet: its columns do not fit"),
        ("j=2/0.parquet", [1], "not partitioned by the same columns"),
        ("_delta_log/0.checkpoint.parquet", [1], "Delta Lake"),
    ],
)
def test_files_that_are_not_one_table_are_refused(tmp_path, name, values, message):
    put(tmp_path, "k=1/0.parquet", a=[2**62 + 1])
    put(tmp_path, name, a=values)

    with pytest.raises(archiver.ArchiveError, match=message):
        foreign.read(tmp_path)


def test_a_damaged_file_is_named(tmp_path):
    put(tmp_path, "k=1/0.parquet", a=[1])
    (tmp_path / "k=1/1.parquet").touch()

    with pytest.raises(archiver.CorruptArchiveError, match=r"1\.parquet: this is not a whole"):
        foreign.read(tmp_path)
