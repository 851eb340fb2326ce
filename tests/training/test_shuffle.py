import datetime
import decimal
import tempfile

import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import archiver
from archiver.errors import PathInUseError, SelectionError, UsageError
from archiver.training import DuplicatedKeysError, shuffle
from tests.training.test_shuffler import CASES, decoded, in_order


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    (tmp_path / "spill").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spill"))
    monkeypatch.chdir(tmp_path)
    yield
    assert not list((tmp_path / "spill").iterdir())


def shuffled(obj, **options):
    archiver.dump(obj, "source", durable=False)
    shuffle("source", "target", **{"key": "id", "salt": "s", **options})
    return archiver.load("target")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("int_keys", pa.uint8()),
        ("int_keys_bytes_salt", pa.dictionary(pa.int8(), pa.int64())),
        ("unicode", pa.string_view()),
        ("bytes_keys", pa.binary()),
        ("backslash_keys", pa.large_string()),
        ("no_records", pa.int64()),
        ("single_record", pa.int32()),
    ],
)
def test_rows_come_in_the_shufflers_order(name, kind):
    (case,) = (case for case in CASES if case["name"] == name)
    keys = pa.array(map(decoded, case["keys"]), kind)
    table = pa.table({"n": np.arange(len(keys)), "id": keys})
    result = shuffled(table, salt=decoded(case["salt"]))
    assert result.schema == table.schema and result["n"].to_pylist() == case["order"]


@pytest.mark.parametrize("limit", [1 << 30, 0], ids=["in memory", "spilled"])
def test_columns_of_every_layout_keep_their_types_and_values(limit):
    def column(values, kind=None):
        return pa.array(values * 6, kind)

    words = column(["a", None, "a rather long piece of text"])
    table = pa.table(
        {
            "id": np.arange(-9, 9),
            "nothing": column([None] * 3),
            "flag": column([True, None, False]),
            "money": column([decimal.Decimal("1.5"), None, decimal.Decimal(2)]),
            "day": column([datetime.date(2020, 1, n) for n in (1, 2, 3)]),
            "view": words.cast(pa.string_view()),
            "runs": pc.run_end_encode(words),
            "category": words.dictionary_encode(),
            "list": column([[1], None, [2, None]]),
            "list view": column([[1], None, [2, 3]], pa.list_view(pa.int8())),
            "vector": column([[1, 2], None, [3, 4]], pa.list_(pa.float32(), 2)),
            "map": column([{1: 2}, None, {}], pa.map_(pa.int8(), pa.int8())),
            "struct": column([{"a": "x"}, None, {}], pa.struct({"a": pa.string_view()})),
            "tags": column([["a"], [], ["b"]], pa.list_(pa.dictionary(pa.int8(), pa.string()))),
            "uuid": column([bytes(16), None, b"x" * 16], pa.uuid()),
        },
        metadata={"about": "all"},
    )
    result, rows = shuffled(table, memory_limit=limit), table.to_pylist()
    assert result.schema.equals(table.schema, check_metadata=True)
    assert result.to_pylist() == [rows[key + 9] for key in in_order("s", range(-9, 9))]


def test_a_table_many_times_the_limit_with_dictionaries_that_differ():
    def part(number):
        ids = np.arange(number * 20_000, (number + 1) * 20_000)
        names = [f"{number}-{n}" for n in range(100)]
        city = pa.DictionaryArray.from_arrays((ids % 100).astype("i1"), names)
        return pa.table({"id": ids, "city": city, "text": pa.array(ids).cast(pa.string())})

    table, progress = pa.concat_tables(map(part, range(3))), []
    result = shuffled(table, memory_limit=200_000, progress=lambda *both: progress.append(both))
    order = in_order("s", range(60_000))
    assert result["id"].to_pylist() == order == list(map(int, result["text"].to_pylist()))
    assert result["city"].cast(pa.string()) == table["city"].cast(pa.string()).take(order)
    assert progress[-1][0] == progress[-1][1] > 0


def test_frames_of_pandas_and_polars_and_the_choice_among_them():
    order = in_order("s", range(5))
    level = pd.Categorical(list("abcab"), categories=list("cbaz"), ordered=True)
    frame = pd.DataFrame({"level": level}, index=pd.Index([0, 1, 2, 3, 4], name="id"))
    both = {"a": frame, "b": [pl.DataFrame({"id": range(5), "x": list("vwxyz")})]}
    assert shuffled(both, select="a")["level"].to_pandas().array.equals(level[order])
    assert shuffled(both, select=("b", 0))["x"].to_pylist() == ["vwxyz"[n] for n in order]
    assert shuffled({"a": frame, "s": pd.Series([1]), "n": 1})["id"].to_pylist() == order
    with pytest.raises(UsageError, match=r"2 tables, such as \['a'\] and \['b'\]\[0\]"):
        shuffled(both)
    with pytest.raises(UsageError, match="'o' holds Python objects"):
        shuffled(frame.assign(o=[{}] * 5))


def test_a_dask_bag_or_scalar_is_not_a_table():
    frame = dd.from_pandas(pd.DataFrame({"id": range(5)}), npartitions=2)
    mixed = {"bag": db.from_sequence([1, 2]), "total": frame["id"].sum(), "frame": frame}
    assert shuffled(mixed)["id"].to_pylist() == in_order("s", range(5))
    with pytest.raises(UsageError, match=r"\['bag'\] is not a pandas"):
        shuffled(mixed, select="bag")


def test_any_back_end_and_onto_itself(place):
    place.dump(pa.table({"id": range(50)}), metadata={"licence": "MIT"})
    shuffle(place.url, place.url, key="id", salt="s", compression="zstd")
    with place.open() as archive:
        assert archive.metadata == {"licence": "MIT"}
        assert archive.load()["id"].to_pylist() == in_order("s", range(50))


def test_signatures():
    key, table = Ed25519PrivateKey.generate(), pa.table({"id": [1, 2]})
    with pytest.raises(archiver.SignatureError):
        shuffled(table, signed_by=key.public_key())
    shuffled(table, sign_with=key)
    shuffle("target", "again", key="id", salt="t", signed_by=key.public_key())


@pytest.mark.parametrize("limit", [1 << 30, 0], ids=["in memory", "spilled"])
def test_a_repeated_key_names_both_rows_and_the_target_stays(limit):
    archiver.dump("old", "target")
    table = pa.table({"id": [*range(20_000), 7], "n": range(20_001)})
    with pytest.raises(DuplicatedKeysError, match="has 7 in the column 'id'") as caught:
        shuffled(table, memory_limit=limit)
    assert {caught.value.item1["n"], caught.value.item2["n"]} == {7, 20_000}
    assert archiver.load("target") == "old"


@pytest.mark.parametrize(
    ("obj", "error", "message"),
    [
        (pa.table({"id": [1, None]}), UsageError, "has nulls"),
        (pa.table({"id": [1.5]}), UsageError, "type double"),
        (pa.table({"ids": [1]}), SelectionError, "nearest: 'ids'"),
        (pa.table([[1], [2]], ["id", "id"]), UsageError, "2 columns named"),
        ({"id": np.arange(3)}, UsageError, "is not a pandas, Arrow or polars table"),
    ],
)
def test_what_cannot_be_shuffled(obj, error, message, tmp_path):
    with pytest.raises(error, match=message):
        shuffled(obj)
    assert not (tmp_path / "target").exists()


def test_a_folder_that_is_not_ours_is_refused(tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "target" / "notes").touch()
    with pytest.raises(PathInUseError):
        shuffled(pa.table({"id": [1]}))
