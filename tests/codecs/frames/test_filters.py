"""`scan(filters=)`, and the datasets and lazy frames that hand their filters down to it."""

import datetime as dt
import operator
import pickle
import random
from decimal import Decimal
from zoneinfo import ZoneInfo

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import archiver
from archiver.codecs.frames import statistics, tiling
from archiver.errors import CorruptArchiveError, SelectionError, UsageError
from tests.codecs.frames.arrow_data import assert_same_values, random_array
from tests.helpers import bytes_read, forged_manifest

NAN, INF, LONG = float("nan"), float("inf"), "p" * 63
DAY = dt.datetime(2024, 10, 27, tzinfo=dt.timezone.utc)
TEXTS = [
    "",
    "a",
    "a\0",
    "b",
    LONG,
    LONG + "pa",
    LONG + "pz",
    LONG + "\ud7ffx",
    "é",
    "\U0010ffff" * 65,
]
FLOATS = [-INF, -1.5, -0.0, 0.0, 0.1, 2.0**53, INF, NAN]
TIMES = [DAY + dt.timedelta(minutes=30 * n) for n in range(6)]
COLUMNS = {
    "i8": (pa.int8(), [-128, -1, 0, 5, 127]),
    "i64": (pa.int64(), [-(2**63), -1, 0, 300, 2**53 + 1, 2**63 - 1]),
    "u64": (pa.uint64(), [0, 7, 2**63, 2**64 - 1]),
    "f32": (pa.float32(), FLOATS),
    "f64": (pa.float64(), FLOATS),
    "flag": (pa.bool_(), [False, True]),
    "text": (pa.string(), TEXTS),
    "raw": (pa.large_binary(), [b"", b"\0", b"a" * 70, b"a" + b"\xff" * 70, b"b", b"\xff" * 70]),
    "zoned": (pa.timestamp("ms", "Europe/Oslo"), TIMES),
    "naive": (pa.timestamp("ns"), [time.replace(tzinfo=None) for time in TIMES]),
    "day": (pa.date32(), [dt.date(1969, 12, 31), dt.date(1970, 1, 1), dt.date(2024, 2, 29)]),
    "span": (pa.duration("us"), [dt.timedelta(seconds=n) for n in (-1, 0, 1)]),
    "money": (pa.decimal128(30, 2), [*map(Decimal, ["-1e25", "-0.01", "0", "1.5", "1e25"])]),
    "kind": (pa.dictionary(pa.int8(), pa.string()), TEXTS),
    "level": (pa.dictionary(pa.int8(), pa.float64()), [-1.5, 0.0, 0.1, 7.0]),
}
RELATED = [["i8", "i64", "u64", "f32", "f64", "level", "money", "flag"], ["zoned", "naive", "day"]]
RELATED += [["text", "raw", "kind"]]
ORDERS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
ORDERS |= {">": operator.gt, ">=": operator.ge}
ROWS, TRIES = 96, 60


def clustered(rng):
    """Each run of 8 rows draws on a few values, so that most filters can skip some runs."""
    columns = {"row": pa.array(range(ROWS))}
    for name, (kind, values) in COLUMNS.items():
        cells = []
        for _ in range(ROWS // 8):
            start = rng.randrange(len(values))
            some = rng.choice([values[start : start + rng.randint(1, 3)]] * 7 + [[None]])
            cells += rng.choices(some + [None] * (rng.random() < 0.3), k=8)
        columns[name] = pa.array(cells, kind)
    return pa.table(columns)


def random_condition(rng):
    name = rng.choice([*COLUMNS])
    related = next((names for names in RELATED if name in names), [name])
    others = rng.choice(related) if rng.random() < 0.3 else name
    values, op = COLUMNS[others][1], rng.choice([*ORDERS, "in", "not in"])
    if others == "u64":
        values = [pa.scalar(value, pa.uint64()) for value in values]
    return name, op, rng.choice(values) if op in ORDERS else rng.sample([*values, None], 2)


def random_expression(rng, depth=2):
    if depth and (how := rng.randrange(6)) < 4:
        left, right = (random_expression(rng, depth - 1) for _ in range(2))
        return [left & right, left | right, ~left, left.is_null() | right][how]
    column = pc.field(rng.choice([*COLUMNS]))
    tests = [column.is_null(), column.is_valid(), column.is_null(nan_is_null=True)]
    tests += pc.field("f64").is_nan(), pc.field("i64").cast(pa.int8(), safe=False) > 0
    tests += [pc.field("f64").cast(pa.float32(), safe=False) == pa.scalar(0.1, pa.float32())]
    tests += [pc.field("u64").cast(pa.int64(), safe=False) < 0]
    return rng.choice(tests + [pq.filters_to_expression([random_condition(rng)])] * 15)


def as_pandas(table):
    masked = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    kept = (pa.large_binary(), pa.uint64(), pa.date32(), COLUMNS["money"][0])
    return table.to_pandas(types_mapper=(masked | {k: pd.ArrowDtype(k) for k in kept}).get)


SOURCES = {
    "arrow": lambda table: table,
    "stream": lambda table: table.to_reader(max_chunksize=5),
    "pandas": as_pandas,
    "dask": lambda table: dd.from_map(lambda n: as_pandas(table[n : n + 32]), range(0, ROWS, 32)),
    "polars": lambda table: pl.from_arrow(table.drop_columns("level")).with_columns(level=1.0),
}
SOURCES["lazy"] = lambda table: SOURCES["polars"](table).lazy()


@pytest.fixture
def runs_of_eight(monkeypatch):
    monkeypatch.setattr(tiling, "PARTITION_ROWS", 8)


@pytest.mark.parametrize("source", SOURCES)
def test_a_filter_keeps_the_rows_that_pyarrow_keeps(tmp_path, runs_of_eight, source):
    rng, compared, skipping = random.Random(source), 0, 0
    archiver.dump(SOURCES[source](clustered(rng)), tmp_path / "a", durable=False)
    with archiver.open(tmp_path / "a") as archive:
        table = archive.scan().read_all()
        for number in range(TRIES):
            groups = [[random_condition(rng) for _ in range(rng.randint(1, 2))] for _ in "ab"]
            try:
                filters = random_expression(rng) if number % 2 else groups[: rng.randint(1, 2)]
                expected = table.filter(pq.filters_to_expression(filters))["row"]
            except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError):
                continue
            with bytes_read() as count:
                found = archive.scan(columns="row", filters=filters).read_all()["row"]
            assert found.to_pylist() == expected.to_pylist(), filters
            compared += 1
            if skipping < 10:
                everything = pq.filters_to_expression(filters) | pc.field("row").is_valid()
                with bytes_read() as whole:
                    archive.scan(columns="row", filters=everything).read_all()
                skipping += count[0] < whole[0]
    assert compared > TRIES * 0.7 and skipping == 10


def test_polars_keeps_the_rows_that_it_would_keep_in_memory(tmp_path, runs_of_eight):
    rng = random.Random(0)
    frame = SOURCES["polars"](clustered(rng)).with_columns(
        size=pl.Series(
            ["small", "medium", "large"] * 32, dtype=pl.Enum(["small", "medium", "large"])
        ).sort(),
        tick=pl.int_range(ROWS).cast(pl.Datetime("ns")),
        utc=pl.col("zoned").dt.convert_time_zone("UTC"),
    )
    archiver.dump(frame, tmp_path / "a", durable=False)
    predicates = [pl.col("size") > "small", pl.col("f64") > 0, pl.col("f32") <= 0.1]
    predicates += pl.col("tick") < np.datetime64(50, "ns"), pl.col("f64") < NAN
    predicates += [pl.col("zoned") < time.astimezone(ZoneInfo("Europe/Oslo")) for time in TIMES]
    predicates += [pl.col("utc") < time for time in TIMES]
    for _ in range(TRIES):
        name = rng.choice([name for name in COLUMNS if name != "zoned"])
        column, values = pl.col(name), rng.sample(COLUMNS[name][1], 2)
        among = pl.Series([*values, None], dtype=frame.schema[name]).implode()
        tests = [order(column, values[0]) for order in ORDERS.values()]
        test = rng.choice([*tests, column.is_in(among), column.is_in(among, nulls_equal=True)])
        predicates.append(rng.choice([test, ~test, test | column.is_null()]))
    with archiver.open(tmp_path / "a") as archive:
        lazy = archive.scan_polars()
        assert_frame_equal(lazy.collect(), frame)
        assert lazy.select(pl.len()).collect().item() == ROWS
        assert lazy.head(20).filter(pl.col("row") > 17).collect()["row"].to_list() == [18, 19]
        assert lazy.filter(pl.col("row") > 17).head(2).collect()["row"].to_list() == [18, 19]
        for predicate in predicates:
            found = lazy.filter(predicate).select("row").collect()
            assert found.rows() == frame.filter(predicate).select("row").rows(), predicate


def test_columns_of_every_layout_are_measured_and_filtered(tmp_path, runs_of_eight):
    rng = np.random.default_rng(0)
    table = pa.table({"n": np.arange(30), **{f"c{n}": random_array(rng, 30) for n in range(80)}})
    archiver.dump(table, tmp_path / "a", durable=False)
    wanted = [1, 2, 5, 20, 29]
    with archiver.open(tmp_path / "a") as archive:
        found = archive.scan(filters=[("n", "in", wanted)]).read_all()
        for name, column in zip(table.column_names, table.columns):
            rows = pa.chunked_array([column.chunk(0)[row : row + 1] for row in wanted])
            assert_same_values(rows, found[name])
            nulls = archive.scan(columns="n", filters=pc.field(name).is_null()).read_all()
            assert nulls["n"].to_pylist() == np.flatnonzero(column.is_null()).tolist()


@pytest.fixture(scope="module")
def ordered(tmp_path_factory):
    """Twenty partitions, in which every column rises."""
    path, number = tmp_path_factory.mktemp("filters") / "archive", np.arange(20_000)
    frame = pd.DataFrame(
        {
            "id": number,
            "small": number.astype("i2"),
            7: np.where(number % 2, number, np.nan),
            "name": [f"user {n:05}" + LONG * 2 for n in number],
            "month": pd.Categorical([f"m{n // 1000:02}" for n in number]),
            "at": pd.to_datetime(number + 10**18, utc=True).tz_convert("Asia/Tokyo"),
            "second": pd.to_datetime(number, unit="s").as_unit("s"),
            "money": pd.array([*map(Decimal, range(20_000))], pd.ArrowDtype(pa.decimal128(12, 2))),
            "note": pd.array([None if n < 100 else n for n in number], "Int32"),
        }
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "PARTITION_ROWS", 1000)
        archiver.dump({"rows": frame, "objects": pd.DataFrame({"a": [{}], "b": [1]})}, path)
    with archiver.open(path) as archive:
        archive.outline()
        yield archive


@pytest.mark.parametrize(
    "filters",
    [
        [("id", "<", 100)],
        [("id", "in", range(100))],
        [("small", "<", 100)],
        [("small", "<=", 99.5)],
        [[(7, "<", 100)], [("id", "<", 100)]],
        [("name", "<", "user 00100")],
        [("month", "=", "m00"), ("id", "not in", set(range(100, 1000)))],
        [("at", "<", pd.Timestamp(10**18 + 100, tz="America/Lima"))],
        [("second", "<", dt.datetime(1970, 1, 1, 0, 1, 40))],
        [("money", "<", Decimal("99.5"))],
        [("money", "<", 100)],
        pc.field("note").is_null(),
    ],
    ids=lambda filters: str(filters)[:30],
)
def test_a_filter_on_a_sorted_column_reads_one_partition(ordered, filters):
    with bytes_read() as count:
        found = ordered.scan("rows", columns=["name", "id"], filters=filters).read_all()

    assert found.column_names == ["name", "id"] and found["id"].to_pylist() == list(range(100))
    assert count[0] < ordered.stores[0].nbytes / 19


def test_duckdb_and_polars_hand_down_their_columns_and_filters(ordered):
    rows, lazy = ordered.dataset("rows"), ordered.scan_polars("rows")
    for query in (
        lambda: duckdb.from_arrow(rows).filter("id < 100").sum("small").fetchall()[0][0],
        lambda: lazy.filter(pl.col("id") < 100).select("small").sum().collect().item(),
        lambda: pc.sum(rows.to_table(columns=["small"], filter=pc.field("id") < 100)[0]).as_py(),
    ):
        with bytes_read() as count:
            assert query() == 4950
        assert count[0] == 1000 * (8 + 2)
    joined = "select count(*) from rows a join rows b on a.id = b.id + 19990"
    assert duckdb.sql(joined).fetchall() == [(10,)]


def test_a_dataset_gives_its_rows_or_fails_and_is_never_taken_for_empty(ordered, tmp_path):
    few = ordered.dataset("rows").filter(pc.field("id") < 3)
    assert few.count_rows() == 3 and few.count_rows(pc.field("id") > 0) == 2
    assert few.to_table(columns={"twice": pc.field("id") * 2})["twice"].to_pylist() == [0, 2, 4]
    assert few.sort_by([("id", "descending")]).head(1)["id"].to_pylist() == [2]
    archiver.dump(few, tmp_path / "a", durable=False)
    assert archiver.load(tmp_path / "a").equals(few.to_table())
    for use in (lambda: ds.Scanner.from_dataset(few).to_table(), lambda: pickle.dumps(few)):
        with pytest.raises(UsageError, match="this dataset"):
            use()


def test_rows_are_counted_before_the_filter_and_columns_may_be_named_in_any_way(tmp_path):
    words = pa.array(["a", "b", "c", "d"], pa.string_view())
    table = pa.table({"n": [0, 1, 2, 3], "x (y)": words, "s": [{"n": -n} for n in range(4)]})
    archiver.dump(table, tmp_path / "a", durable=False)
    with archiver.open(tmp_path / "a") as archive:

        def found(filters, **options):
            return archive.scan(filters=filters, **options).read_all()["x (y)"].to_pylist()

        assert found([("n", ">", 1)], rows=slice(1, None, 2)) == ["d"]
        assert found([("x (y)", "!=", "b")]) == ["a", "c", "d"]
        assert found([(("s", "n"), "<", -2)]) == found(pc.field(0) == 3, columns="x (y)") == ["d"]
        assert found([("n", "in", [])]) == found(pc.scalar(False)) == []
        assert archive.scan(columns=[], filters=pc.scalar(True)).read_all().num_rows == 4
        with pytest.warns(UserWarning, match="is_null"):
            assert found([("n", "==", None)]) == []


@pytest.mark.parametrize(
    ("select", "filters", "error", "match"),
    [
        ("rows", [("idd", "<", 1)], SelectionError, "no column 'idd'.*id"),
        ("rows", pc.field("gone", "x") < 1, SelectionError, "no column 'gone'"),
        ("objects", [("a", "<", 1)], SelectionError, "holds Python objects"),
        ("rows", [], UsageError, "is not a filter"),
        ("rows", "id < 1", UsageError, "is not a filter"),
        ("rows", [("id", "like", 1)], UsageError, "operators are"),
        ("rows", [("name", "in", "abc")], UsageError, "a list or a set"),
        ("rows", [("id", "<", "1")], UsageError, "cannot apply"),
        ("rows", [("at", "<", dt.datetime(2020, 1, 1))], UsageError, "tz=Asia/Tokyo"),
        ("rows", pc.field("id") + 1, UsageError, "must be boolean"),
    ],
)
def test_a_bad_filter_is_refused_at_once(ordered, select, filters, error, match):
    with pytest.raises(error, match=match):
        ordered.scan(select, columns=[], filters=filters)


def test_bad_statistics_are_damage_and_none_are_no_harm(tmp_path, runs_of_eight):
    def found(change):
        archiver.dump(pa.table({"n": np.arange(16, dtype="i1")}), tmp_path / "a", durable=False)
        with forged_manifest(tmp_path / "a") as manifest:
            first, _ = manifest["content"]["stores"][0]["meta"]["partitions"]
            assert first.pop("statistics") == [[0, 0, 7]]
            first.update(change)
        with archiver.open(tmp_path / "a") as archive:
            return archive.scan(filters=[("n", "<", 2)]).read_all()["n"].to_pylist()

    assert found({}) == [0, 1]
    for bad in ([], [[]], [[9]], [[0, 1]], [[0, 7, 0]], [[0, 0, 128]], [[0, "a", "b"]], 3):
        with pytest.raises(CorruptArchiveError, match="frame store"):
            found({"statistics": bad})


def test_a_value_that_changes_during_the_dump_is_found_as_it_was_saved(tmp_path, monkeypatch):
    values, measure = np.zeros(20_000), statistics.Measurer.measure

    def measure_and_change(*args):
        measured = measure(*args)
        values[:] += 1
        return measured

    monkeypatch.setattr(tiling, "PARTITION_ROWS", 10_000)
    monkeypatch.setattr(statistics.Measurer, "measure", measure_and_change)
    archiver.dump(pd.DataFrame({"x": values}, copy=False), tmp_path / "a", durable=False)
    with archiver.open(tmp_path / "a") as archive:
        assert (
            archive.scan(filters=[("x", "in", archive.load()["x"])]).read_all().num_rows == 20_000
        )


def test_a_value_that_arrow_rounds_to_the_column_is_not_skipped(tmp_path, runs_of_eight):
    table = pa.table({"x": np.full(16, 0.1, "f4"), "day": [DAY.date()] * 16})
    archiver.dump(table, tmp_path / "a", durable=False)
    noon = dt.datetime(2024, 10, 27, 12)
    with archiver.open(tmp_path / "a") as archive:
        for filters in ([("x", "in", [0.1])], [("day", "in", [noon])], ~(pc.field("x") > NAN)):
            assert archive.scan(filters=filters).read_all().equals(table)


def test_text_in_no_order_is_still_found(tmp_path, monkeypatch):
    monkeypatch.setattr(tiling, "PARTITION_ROWS", 1 << 14)
    names = pa.array(np.random.default_rng(0).permutation(3 << 14)).cast("string")
    archiver.dump(pa.table({"name": names}), tmp_path / "a", durable=False)
    with archiver.open(tmp_path / "a") as archive:
        assert archive.scan(filters=[("name", "in", names[::5000])]).read_all().num_rows == 10
