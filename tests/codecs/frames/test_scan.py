import datetime as dt
import pickle

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import archiver
from archiver.codecs.frames import tiling
from archiver.errors import SelectionError, UsageError
from tests.codecs.frames.arrow_data import assert_same_values, random_array
from tests.helpers import bytes_read

TABLE = pa.table(
    {
        "number": np.arange(1000),
        "text": [f"row {n}" for n in range(1000)],
        "kind": pa.array(["a", "b", None, "d"] * 250).dictionary_encode(),
    }
)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("scan") / "archive"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "PARTITION_ROWS", 100)
        archiver.dump({"data": [TABLE], dt.date(2020, 1, 1): TABLE[:3], "code": lambda: 0}, path)
    with archiver.open(path) as opened:
        yield opened


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_scan_gives_the_columns_and_rows_asked_for(place, compression, short_partitions):
    place.dump({"data": TABLE}, compression=compression)

    with place.open() as archive:
        found = archive.scan("data", columns=["kind", "number"], rows=slice(150, 420)).read_all()

    assert found.equals(TABLE.select(["kind", "number"])[150:420])


_BOUND = st.none() | st.integers(-1100, 1100) | st.sampled_from([100, 200, 999, 1000])


@given(
    _BOUND, _BOUND, st.none() | st.integers(1, 400), st.lists(st.sampled_from(TABLE.schema.names))
)
def test_rows_are_those_of_a_python_slice(archive, start, stop, step, columns):
    rows = slice(start, stop, step)

    found = archive.scan(("data", 0), columns=columns, rows=rows).read_all()

    assert (found.schema.names, found.num_rows) == (columns, len(range(1000)[rows]))
    assert [c.to_pylist() for c in found.columns] == [TABLE[c].to_pylist()[rows] for c in columns]


@pytest.mark.parametrize("step", [1, 7])
def test_every_layout_can_be_scanned(tmp_path, short_partitions, step):
    rng = np.random.default_rng(0)
    table = pa.table({str(n): random_array(rng, 250) for n in range(60)})
    archiver.dump(table, tmp_path / "a")

    with archiver.open(tmp_path / "a") as archive:
        found = archive.scan(rows=slice(33, 222, step)).read_all()

    for expected, column in zip(table.columns, found.columns, strict=True):
        rows = pa.chunked_array([expected.chunk(0)[n : n + 1] for n in range(33, 222, step)])
        assert_same_values(rows, column)


def test_key_may_be_an_object(archive):
    assert archive.scan(dt.date(2020, 1, 1)).read_all().num_rows == 3


def test_duckdb_and_polars_take_the_reader(archive):
    rows = archive.scan(("data", 0))
    query = "select sum(number), count(kind), max(text) from rows"

    assert duckdb.sql(query).fetchall() == [(499500, 750, "row 999")]
    assert rows.schema == TABLE.schema
    assert pl.DataFrame(archive.scan(("data", 0))).equals(pl.DataFrame(TABLE))


def _overhead(path):
    files = [*path.glob("manifest.json"), *path.glob("*/pickle_archive")]
    return sum(file.stat().st_size for file in files) if files else 100_000


@pytest.mark.parametrize("rows", [1000, 40_000])
def test_two_of_fifty_columns_cost_their_own_bytes(path, rows):
    rng = np.random.default_rng(0)
    table = pa.table({f"c{n}": rng.random(rows) for n in range(50)})
    archiver.dump(table, path, durable=False)

    with bytes_read() as count, archiver.open(path) as archive:
        found = archive.scan(columns=["c7", "c31"]).read_all()

    assert found.equals(table.select(["c7", "c31"]))
    assert 16 * rows <= count[0] <= 1.2 * 16 * rows + _overhead(path)


def test_range_of_rows_costs_its_own_partitions(path):
    rows = tiling.PARTITION_ROWS
    archiver.dump(pa.table({"n": np.arange(8 * rows)}), path, durable=False)

    with bytes_read() as count, archiver.open(path) as archive:
        found = archive.scan(rows=slice(3 * rows, 4 * rows + 1)).read_all()

    assert found["n"].to_numpy().tolist() == list(range(3 * rows, 4 * rows + 1))
    assert 16 * rows <= count[0] <= 16 * rows + _overhead(path)


def test_scan_after_an_overwrite_says_so(tmp_path, short_partitions):
    archiver.dump(TABLE, tmp_path / "a")
    with archiver.open(tmp_path / "a") as archive:
        reader = archive.scan()
        reader.read_next_batch()
        archiver.dump(TABLE[::-1], tmp_path / "a")

        with pytest.raises(archiver.ArchiveChangedError):
            reader.read_all()


def test_scan_of_a_closed_archive_says_so(path):
    archiver.dump(TABLE, path)
    with archiver.open(path) as archive:
        reader = archive.scan()

    with pytest.raises(UsageError, match="has been closed"):
        reader.read_all()


def test_damage_stops_only_the_scans_that_need_it(tmp_path):
    archiver.dump({"data": TABLE}, tmp_path / "a")
    (part,) = (tmp_path / "a").glob("*/*.bin")
    part.write_bytes(part.read_bytes().replace(b"row 500", b"row 005"))

    with archiver.open(tmp_path / "a") as archive:
        assert archive.scan("data", columns="number").read_all().equals(TABLE.select(["number"]))
        with pytest.raises(archiver.CorruptArchiveError, match=r"digest.*\['data'\]"):
            archive.scan("data").read_all()


@pytest.mark.parametrize(
    ("select", "options", "error", "text"),
    [
        (("data", 0), {"columns": ["numbr"]}, SelectionError, "'numbr'. The nearest: 'number'"),
        ("dta", {}, SelectionError, "The nearest: 'data'"),
        (None, {}, UsageError, r"is a dict.*tables in \['data'\]\[0\]"),
        ("code", {}, UsageError, r"\['code'\] is a function"),
        (("data", 0), {"rows": 5}, UsageError, "rows=5 is not a slice"),
        (("data", 0), {"rows": slice(None, None, -1)}, UsageError, "runs forwards"),
        (("data", 0), {"rows": slice(0, 9, 0)}, UsageError, "runs forwards"),
        (("data", 0), {"rows": slice("a", "b")}, UsageError, "row numbers"),
    ],
)
def test_bad_request_is_refused_at_once(archive, select, options, error, text):
    with pytest.raises(error, match=text):
        archive.scan(select, **options)


def test_plain_pickle_cannot_be_scanned(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(TABLE))

    with archiver.open(tmp_path / "a.pkl") as archive, pytest.raises(UsageError, match="scanned"):
        archive.scan()
