import io
import os
import pickle
import threading
from dataclasses import dataclass
from datetime import date
from fractions import Fraction
from unittest import mock

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import archiver
from archiver import foreign
from archiver.container.read.store_source import StoreSource
from archiver.pickling.load.contents import Contents
from archiver.tables import Session, Table
from archiver.tables.archive import scanning
from archiver.tables.encoding import keys
from archiver.tree.selection import find
from tests.helpers import digest, forged_manifest, python, records, round_trip


@dataclass
class Point:
    x: int


@dataclass
class Moved:
    x: int


POINT = f"{__name__}.Point"


@pytest.fixture(scope="module")
def words(session):
    return session.parallelize({f"k{n:05}": (n, n / 2) for n in range(20_000)}, 3, True)


def test_a_table_is_one_store_and_is_memoized(session, words, path):
    archiver.dump({"a": words, "b": [words]}, path, compression="zstd")

    loaded = archiver.load(path)
    assert type(loaded["a"]) is Table and loaded["a"] is loaded["b"][0]
    assert (loaded["a"].partitions, loaded["a"].namespace) == (3, session.session_id)
    assert list(loaded["a"]) == list(words)
    with archiver.open(path) as archive:
        assert [(s.kind, len(s.meta["partitions"])) for s in records(archive)] == [("table", 3)]
        assert archive.outline()["a"].type == "archiver.tables.Table"


def test_a_later_dump_refers_to_the_first(words, path):
    with archiver.Pickler(path) as pickler:
        pickler.dump(words)
        pickler.dump([words])
    with archiver.Unpickler(path, trusted=True) as unpickler:
        assert unpickler.load() is unpickler.load()[0]


def test_a_checkpoint_in_the_background_has_the_table_as_it_was(session, tmp_path):
    table = session.parallelize("ab")
    with archiver.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {"table": table}, background=True)
        table.destroy()
        checkpoints.wait()
        assert list(checkpoints.load(1)["table"]) == [(0, "a"), (1, "b")]


def test_a_table_loads_into_the_innermost_session(session, tmp_path):
    data = archiver.dumps(session.parallelize("abc"))
    with Session("outer", root=tmp_path):
        with Session("inner", root=tmp_path):
            assert archiver.loads(data).namespace == "inner"
        assert archiver.loads(data).namespace == "outer"


def test_with_no_session_a_table_loads_into_a_default_one_that_cleans_up(words, tmp_path):
    archiver.dump(words, tmp_path / "archive")
    script = """
        import sys, archiver
        table = archiver.load(sys.argv[1])
        print(table.map_values(lambda v: v[0]).get("k00007"))
    """
    done = python(script, tmp_path / "archive", env={"ARCHIVER_HOME": str(tmp_path / "home")})
    assert (done.stdout, done.stderr) == ("7\n", "")
    assert os.listdir(tmp_path / "home/temporary") == []


def test_values_of_libraries_load_exactly_with_no_trust(session):
    cycle = []
    cycle.append(cycle)
    values = [np.arange(4.0), pd.Timestamp("2020-01-01", tz="UTC"), pa.array([1]), cycle]
    loaded = [value for _, value in round_trip(session.parallelize([*values, bytes(9 << 20)], 2))]

    assert list(map(type, loaded[:4])) == list(map(type, values))
    assert loaded[0].tolist() == [0, 1, 2, 3] and loaded[1:3] == values[1:3]
    assert loaded[3][0] is loaded[3] and loaded[4] == bytes(9 << 20)


def test_a_value_may_be_larger_than_a_chunk(session):
    assert round_trip(session.parallelize([b"x" * (33 << 20)], 1)).get(0) == b"x" * (33 << 20)


def test_values_pass_the_trust_check_during_the_load(session):
    table = session.parallelize([1, Point(2)], 1)
    data = archiver.dumps({"table": table, "other": Moved(1), "data": 3})

    with pytest.raises(archiver.UntrustedError) as caught:
        archiver.loads(data)
    assert caught.value.names == [f"{__name__}.Moved", POINT]
    assert archiver.open(io.BytesIO(data)).untrusted() == caught.value.names
    assert archiver.loads(data, select="data") == 3
    assert archiver.loads(data, select="table", trusted=[Point]).get(1) == Point(2)
    assert archiver.loads(data, trusted=[Moved], rename={POINT: Moved})["table"].get(1) == Moved(2)


def test_code_among_the_values_needs_full_trust(session):
    data = archiver.dumps(session.parallelize([lambda: 5]))
    with pytest.raises(archiver.UntrustedError, match="trusted=True"):
        archiver.loads(data)
    assert archiver.loads(data, trusted=True).get(0)() == 5


def test_a_dump_is_of_one_moment(session, space, tmp_path):
    table, done = session.create_table("live", space, 4), threading.Event()
    table.put_all((key, 0) for key in range(40))

    def write():
        while not done.is_set():
            table.put_all(dict.fromkeys(range(40), table.get(0) + 1))

    writer = threading.Thread(target=write)
    writer.start()
    try:
        seen = [{value for _, value in round_trip(table)} for _ in range(15)]
    finally:
        done.set()
        writer.join()
    assert {len(values) for values in seen} == {1}


def test_scan_gives_keys_and_values_in_key_order(words, path):
    archiver.dump({"t": words}, path)
    with archiver.open(path) as archive:
        rows = archive.scan("t", rows=slice(9_998, 10_002, 2)).read_all()
        only_keys = archive.scan("t", columns=["key"]).read_all()
    assert rows.to_pydict() == {
        "key": ["k09998", "k10000"],
        "value": [[9998, 4999], [10_000, 5000]],
    }
    assert only_keys["key"].to_pylist() == [key for key, _ in words]


def test_a_scan_of_many_partitions_reads_several_blocks_at_a_time(session):
    with mock.patch("archiver.tables.encoding.grids.BATCH_ROWS", 5):
        data = archiver.dumps(session.parallelize(range(2000), 20))
    with (
        archiver.open(io.BytesIO(data)) as archive,
        mock.patch.object(scanning, "_AHEAD_BYTES", 20 * 1000),
        mock.patch.object(StoreSource, "read", autospec=True, side_effect=StoreSource.read) as read,
    ):
        assert archive.scan().read_all()["value"].to_pylist() == list(range(2000))
        assert read.call_count < sum(map(len, records(archive)[0].meta["partitions"])) / 2


@pytest.mark.filterwarnings("ignore:.*Arrow has no single type")
def test_scan_spells_what_arrow_cannot_hold_and_builds_nothing_untrusted(session):
    cycle = []
    cycle.append(cycle)
    tables = [{None: 1, "a": Fraction(1, 2)}, {1: Point(3)}, {1: cycle}, {1: {"a": date.min}}, {}]
    data = archiver.dumps([session.parallelize(rows, 2, True) for rows in tables])
    with archiver.open(io.BytesIO(data)) as archive:
        assert [archive.scan(number).read_all().to_pydict() for number in range(5)] == [
            {"key": [None, "a"], "value": ["1", "Fraction(1, 2)"]},
            {"key": [1], "value": [f"{POINT} .x: 3"]},
            {"key": [1], "value": ["<list>"]},
            {"key": [1], "value": [{"a": date.min}]},
            {"key": [], "value": []},
        ]


def forge(folder, blocks, **meta):
    """Write a table of one block a partition, from the format's description alone."""
    data = b"".join(encoded + values for _, encoded, values, _ in blocks)
    with forged_manifest(folder) as manifest:
        store, layout = manifest["content"]["stores"][0], manifest["layout"]
        part = layout["parts"][layout["stores"][0][0][0]]
        (folder / part[0]).write_bytes(data)
        part[1], store["chunks"] = len(data), [[len(data), digest(data)]]
        listed = [[[rows, len(encoded), len(v), form]] for rows, encoded, v, form in blocks]
        store["meta"] = {"version": 1, "partitions": listed, **meta}
    return folder


@pytest.fixture
def small(session, tmp_path):
    archiver.dump(session.parallelize([1], 1), tmp_path / "archive")
    return tmp_path / "archive"


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


A, B, ONE, TWO = b"0a\0", b"0b\0", pickle.dumps([1]), pickle.dumps([1, 2])


def test_a_store_made_from_the_description_loads(small):
    assert list(archiver.load(forge(small, [(2, A + B, TWO, "plain")]))) == [("a", 1), ("b", 2)]
    nested = archiver.dumps([date.max])
    assert list(archiver.load(forge(small, [(1, A, nested, "archive")]))) == [("a", date.max)]


@pytest.mark.parametrize(
    "blocks",
    [
        [(2, B + A, TWO, "plain")],
        [(2, A + A, TWO, "plain")],
        [(1, A + B, TWO, "plain")],
        [(2, A + B, ONE, "plain")],
        [(1, b"0a", ONE, "plain")],
        [(1, A, ONE, "plain")] * 2,
        [(1, A, pickle.dumps((1,)), "plain")],
        [(1, A, ONE[:-1], "plain")],
        [(1, A, ONE + ONE, "plain")],
        [(1, A, pickle.dumps([date.max]), "plain")],
        [(1, A, ONE, "archive")],
        [(1, A, archiver.dumps("a"), "archive")],
        [(1, A, archiver.dumps([bytes(1 << 20)], compression="zstd"), "archive")],
        [(1, A, ONE, "rows")],
        [(True, A, ONE, "plain")],
    ],
)
def test_a_malformed_store_is_refused(small, home, blocks):
    forge(small, blocks)
    with pytest.raises(archiver.CorruptArchiveError, match="malformed"):
        archiver.load(small, trusted=True)
    with pytest.raises(archiver.CorruptArchiveError), archiver.open(small) as archive:
        archive.scan().read_all()


def test_a_store_cannot_hide_what_its_values_need(small, tmp_path):
    trap = [Trap(tmp_path / "sprung")]
    with pytest.raises(archiver.CorruptArchiveError, match="names a class or a function"):
        archiver.load(forge(small, [(1, A, pickle.dumps(trap), "plain")]))
    with pytest.raises(archiver.UntrustedError, match="mkdir"):
        archiver.load(forge(small, [(1, A, archiver.dumps(trap), "archive")]))
    assert not (tmp_path / "sprung").exists()


def test_tables_do_not_nest(session, small):
    nested = archiver.dumps([session.parallelize([1])])
    with pytest.raises(archiver.CorruptArchiveError, match="holds a Table"):
        archiver.load(forge(small, [(1, keys.encode(0), nested, "archive")]))


def test_a_later_version_of_the_store_is_refused_by_name(small):
    with pytest.raises(archiver.UnsupportedVersionError, match="store is of version 2"):
        archiver.load(forge(small, [(1, A, ONE, "plain")], version=2))


def test_a_table_and_an_array_of_objects_in_one_another_are_refused_by_the_dump(session):
    objects = da.from_array(np.array(["a"], object), 1)
    box = np.empty(1, object)
    box[0] = session.parallelize([1])
    for nested in (session.parallelize([objects]), da.from_array(box, 1, name=False)):
        with pytest.raises(archiver.UnpicklableError, match="cannot be nested"):
            archiver.dumps(nested)

    loaded = round_trip(session.parallelize([da.arange(3)]))
    assert loaded.get(0).compute().tolist() == [0, 1, 2]


@pytest.mark.parametrize("values", [[np.eye(50)], [Point(1)], [1, "a"]])
def test_values_with_no_arrow_type_are_never_exported_as_their_repr(session, tmp_path, values):
    archiver.dump(session.parallelize(values), tmp_path / "a")

    with pytest.raises(ValueError, match="its values are not of one type"):
        foreign.write(find(Contents(tmp_path / "a", None), ()), tmp_path / "a.parquet")
    with archiver.open(tmp_path / "a") as archive, pytest.warns(match="for 'value'.*cut short"):
        archive.scan()
    assert not (tmp_path / "a.parquet").exists()
