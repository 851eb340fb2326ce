"""What each release wrote opens whole. The files in `samples/` are never regenerated."""

import datetime as dt
import json
import shutil
import sys
import zipfile

import dask
import dask.array as da
import pytest
import torch

import archiver
from archiver.codecs.core import registered, table
from archiver.federation import Federation, Party
from archiver.foreign.graphlab import Graph, Image, SavedModel
from archiver.tables import Session
from tests.fidelity.corpus import same
from tests.helpers import ROOT
from tests.keys import ALICE_PUB, BOB, CAROL
from tests.release import frozen

SAMPLES = ROOT / "tests/release/samples/2.0"
"""Written by 1.0.0, and named after the version of the format."""
NEWER = ROOT / "tests/release/samples/1.1"
"""What release 1.1.0 added."""
KEY = SAMPLES / "signer.pub"

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore")]


def computed(values):
    return [(v.chunks, v.compute()) if isinstance(v, da.Array) else v for v in values]


@pytest.fixture
def session(tmp_path):
    with Session(root=shutil.copytree(SAMPLES / "tables", tmp_path / "tables")) as session:
        yield session


@pytest.mark.parametrize("trusted", [frozen.TRUSTED, True], ids=["by name", "all"])
@pytest.mark.parametrize(("name", "signer"), [("libraries", None), ("libraries.zip", KEY)])
def test_the_objects_of_every_library(name, signer, trusted):
    with archiver.open(SAMPLES / name, signed_by=signer) as archive:
        archive.verify()
        assert (archive.version, archive.metadata) == ("2.0", {"note": "é", "step": 7})
        assert archive.scan(("pandas", 0), columns=["b"]).read_all()["b"].to_pylist() == [1, None]
        loaded = archive.load(trusted=trusted)

    assert list(loaded) == [make.__name__ for make in frozen.GROUPS]
    for make in frozen.GROUPS:
        same(computed(make()), computed(loaded[make.__name__]))


def test_several_dumps_with_classes_and_rarer_tensors(monkeypatch):
    config = type("Config", (), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Config", config, raising=False)
    saver = frozen.SavesItself
    archiver.register(saver, save=saver.save, load=saver.load)
    try:
        with archiver.Unpickler(SAMPLES / "several.zip", trusted=[*frozen.TRUSTED, config]) as each:
            first, (again, method), storage, blocked = each
    finally:
        del registered.REGISTERED[saver]

    assert (type(first[0]), first[0].rate, first[1]) == (config, 0.5, saver("kept"))
    assert again is first and method.__self__ is first[1] and method.__func__ is saver.save
    assert storage.tolist() == [1, 2] and blocked.to_dense().tolist() == [1, 1]


@pytest.mark.parametrize(("name", "rows"), frozen.TABLES.items())
def test_tables_in_an_archive_and_under_a_name(session, name, rows):
    archived = archiver.load(SAMPLES / "table.zip", select=name)
    for loaded in (archived, session.load(name, "lmdb"), session.load(name, "files")):
        assert loaded.partitions == 3 and dict(loaded.collect()) == rows
        assert [loaded.get(key) for key in rows] == list(rows.values())
        loaded.put(first := next(iter(rows)), "changed")
        assert (loaded.count(), loaded.get(first)) == (len(rows), "changed")


@pytest.mark.parametrize("layout", ["lmdb", "files"])
def test_named_tables_with_our_own_classes_and_a_script_s(session, layout):
    values = dict(session.load("objects", layout))
    assert (type(values["config"]).__name__, values["config"].rate) == ("Config", 0.5)
    assert values["party"] == Party("guest", 9999)
    assert values["batch"].to_dict()["tags.values"].tolist() == [7, 8, 9]
    assert values["batch"].reserves.get().to_pydict() == {"id": ["a", "b"]}


def test_a_frame_in_several_partitions():
    with archiver.open(SAMPLES / "partitions.zip") as archive:
        batches = list(archive.scan())
        assert len(batches) > 1 and archive.load().to_pydict() == {"n": list(range(1000))}


def test_a_signed_message(tmp_path):
    guest, host = Party("guest", 9999), Party("host", 10000)
    folder = shutil.copytree(SAMPLES / "messages", tmp_path / "messages")
    federation = Federation(folder, "job/1", host, peers={guest: KEY})
    assert federation.get("gradient", "epoch-1", [guest], timeout=0) == [[0.5, None]]


def test_a_folder_of_checkpoints_with_a_step_that_two_ranks_wrote():
    steps = archiver.Checkpoints(SAMPLES / "steps")
    assert (steps.steps(), steps.best("loss")) == ([1, 2], 1)
    same({"weight": torch.ones(2)}, steps.load(1))
    same((2, {"model": {"weight": torch.arange(12.0).reshape(4, 3)}}), steps.restore())


def test_a_batch():
    batch = archiver.load(SAMPLES / "batch.zip")
    assert {name: tensor.tolist() for name, tensor in batch.to_dict().items()} == {
        "price.values": [[0.5], [2.0]],
        "tags.values": [7, 8, 9],
        "tags.lengths": [2, 1],
        "path.values": [[1.0], [2.0]],
        "path.lengths": [0, 2],
        "click": [0, 1],
    }
    assert batch.reserves.get().to_pydict() == {"id": ["a", "b"]}


def test_what_came_from_graphlab():
    original = archiver.load(ROOT / "tests/foreign/graphlab/data/tc64_nested_shared")
    same(original, archiver.load(SAMPLES / "imported.zip"))

    image, model, graph = archiver.load(SAMPLES / "graphlab.zip")
    assert (image, model) == (Image(1, 1, 1, "raw", b"a"), SavedModel("a", {"b": b"c"}))
    assert type(graph) is Graph and graph.vertices["__id"].tolist() == [1, 2]


def test_what_the_oldest_libraries_wrote():
    summer, fixed, frame = archiver.load(SAMPLES / "oldest.zip")
    assert summer.isoformat() == "2020-07-01T00:00:00+02:00"
    assert fixed.utcoffset(None) == dt.timedelta(minutes=90)
    assert frame.to_dict("list") == {"a": [1, 2], "b": ["x", None]}


def test_lazy_frames_and_datasets():
    loaded, original = archiver.load(NEWER / "lazy.zip"), frozen.lazy()

    for name in ("dask", "mixed", "bag"):
        same(*(dask.compute(each[name], scheduler="sync") for each in (original, loaded)))
    assert loaded["dask"][0].divisions == (3, 7, 7)
    same(original["polars"].collect(), loaded["polars"].collect())
    before, after = original["splits"]["test"], loaded["splits"]["test"]
    for name in ("features", "format", "split"):
        assert getattr(after, name) == getattr(before, name)
    assert after.to_dict() == before.to_dict() and list(loaded["column"]) == [0, 1]


def test_a_folder_of_files(tmp_path):
    folder = archiver.load(NEWER / "folder.zip")
    assert folder == {"a/link": b"#!", "a/é.txt": b"text", "run": b"#!"}
    folder.extract(tmp_path)
    assert (tmp_path / "empty").is_dir() and (tmp_path / "a/link").is_symlink()
    status = (tmp_path / "run").stat()
    assert status.st_mode & 0o100 and status.st_mtime == 1_700_000_000


@pytest.mark.parametrize("trusted", [(), True])
def test_small_values_that_share_stores(trusted):
    same(frozen.small(), archiver.load(NEWER / "small.zip", trusted=trusted))


def test_a_table_with_the_bounds_of_its_partitions():
    table, day = frozen.bounded(), dt.date(2020, 1, 1) + dt.timedelta(299)
    with archiver.open(NEWER / "statistics.zip") as archive:
        assert archive.load().equals(table)
        for column, value in {"n": 299, "half": 149.5, "day": day, "name": "é299"}.items():
            assert archive.scan(filters=[(column, "==", value)]).read_all().equals(table[299:300])


def test_a_step_with_a_value_for_each_rank():
    steps = archiver.Checkpoints(NEWER / "ranks")
    expected = {"weight": torch.arange(12.0).reshape(4, 3), "seed": {"archiver.PerRank": [10, 11]}}
    same(expected, steps.load(1))
    assert steps.restore()[1]["seed"].value is None
    assert archiver.open(steps.path(1)).metadata == {"epoch": 3}


def test_signed_and_encrypted_steps_of_which_one_was_shared():
    steps = archiver.Checkpoints(NEWER / "encrypted-steps")
    assert steps.best("loss") == 1
    for step, key in (1, BOB), (2, BOB), (2, CAROL):
        state = archiver.load(steps.path(step), signed_by=ALICE_PUB, decrypt_with=key)
        assert state["weight"].tolist() == [step] * 1000


def test_an_encrypted_message(tmp_path):
    guest, host = Party("guest", 9999), Party("host", 10000)
    folder = shutil.copytree(NEWER / "messages", tmp_path / "messages")
    federation = Federation(folder, "job", host, peers={guest: ALICE_PUB}, decrypt_with=BOB)
    assert federation.get("gradient", "epoch-1", [guest], timeout=0) == [[0.5, None]]


def test_every_kind_has_a_sample():
    manifests = [file.read_bytes() for file in SAMPLES.parent.rglob("manifest.json")]
    manifests += [zipfile.ZipFile(f).read("manifest.json") for f in SAMPLES.parent.rglob("*.zip")]
    contents = [json.loads(manifest)["content"] for manifest in manifests]

    names = {name for content in contents for name in content["names"]}
    assert [kind for kind in table.KINDS if f"archiver.kinds.{kind}" not in names] == []
    kinds = {store["kind"] for each in contents for store in each["stores"]}
    assert kinds == {*table.STORE_KINDS, "encrypted"}
    for form in (b'"zstd"]', b'"zstd-planes"]', b'"extents"', b'"plain"]', b'"archive"]'):
        assert any(form in manifest for manifest in manifests)
