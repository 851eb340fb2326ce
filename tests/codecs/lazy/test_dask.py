"""dask's frames and bags save their results, and load lazily with no trust."""

import dataclasses
import pickle
import threading

import dask
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import archiver
from archiver.tables import Session
from tests.cluster import client  # noqa: F401
from tests.codecs.frames import pandas_data
from tests.codecs.labelled.commands import run
from tests.fidelity.corpus import same
from tests.helpers import archive_bytes, forged_manifest, round_trip


@dataclasses.dataclass
class Tag:
    text: str


CHANGED = threading.Event()


def once_changed(part):
    assert CHANGED.wait(60)
    return part


def people():
    columns = {"partner": list("AABBAB"), "note": ["a", "b", "PRIVATE", "PRIVATE", "c", "PRIVATE"]}
    names = pd.Index(["ann", "bob", "cPRIVATE", "dPRIVATE", "eve", "fPRIVATE"], name="name")
    return pd.DataFrame({"n": range(6), **columns}, names)


def of_partitions(parts):
    """Unlike `from_pandas`, this converts nothing."""
    graph = {("part", number): (lambda part=part: part,) for number, part in enumerate(parts)}
    return dd.from_graph(graph, parts[0][:0], [None] * (len(parts) + 1), list(graph), "parts")


def partitions(frame):
    return list(dask.get(frame.__dask_graph__(), frame.__dask_keys__()))


@pytest.mark.quick
def test_a_filter_leaves_its_rows_out_of_the_archive_and_of_the_divisions(path):
    lazy = dd.from_pandas(people(), npartitions=3)
    kept = lazy[lazy.partner == "A"]
    archiver.dump(kept, path)

    assert b"PRIVATE" not in archive_bytes(path)
    loaded = archiver.load(path)
    assert type(loaded) is dd.DataFrame and loaded.divisions == ("ann", "eve", "eve")
    same(kept.compute(), loaded.compute())
    assert loaded.loc["bob":"zed"].compute()["n"].tolist() == [1, 4]


def test_the_file_that_a_frame_reads_may_go(tmp_path):
    people().to_parquet(source := tmp_path / "source.parquet")
    archiver.dump(dd.read_parquet(source), tmp_path / "a")
    source.unlink()

    assert b"source.parquet" not in archive_bytes(tmp_path / "a")
    assert archiver.load(tmp_path / "a").compute()["n"].tolist() == list(range(6))


@pytest.mark.parametrize(
    "make",
    [
        lambda lazy: lazy,
        lambda lazy: lazy.n,
        lambda lazy: lazy.index,
        lambda lazy: lazy.reset_index().index,
        lambda lazy: lazy.n.sum(),
        lambda lazy: lazy.note.max(),
        lambda lazy: lazy[[]],
        lambda lazy: lazy[lazy.n > 99],
        lambda lazy: lazy.groupby(["partner", "note"]).n.sum(),
        lambda lazy: lazy.astype({"note": "category"}),
        lambda lazy: lazy.reset_index().set_index("n"),
    ],
)
def test_each_type_comes_back(make):
    original = make(dd.from_pandas(people(), npartitions=3))
    loaded = round_trip(original)
    assert type(loaded) is type(original)
    same(original.compute(), loaded.compute())


@pytest.mark.parametrize("seed", range(6))
def test_partitions_come_back_exactly_even_if_they_disagree(seed, tmp_path):
    rng, pool = np.random.default_rng(seed), pandas_data.samples()
    frames = [pandas_data.random_frame(rng, pool) for _ in range(3)]
    parts = [part for frame in frames for part in (frame[::2], frame[1::2])]
    archiver.dump(of_partitions(parts), tmp_path, durable=False)
    for part, loaded in zip(parts, partitions(archiver.load(tmp_path)), strict=True):
        same(part, loaded)


def test_every_dtype_comes_back_in_a_column_that_it_does_not_fit():
    columns = [pd.Series(each, dtype=each.dtype) for each in pandas_data.samples().values()]
    parts = [column.to_frame("a").set_index(pd.Index(column, name="i")) for column in columns]
    for part, loaded in zip(parts, partitions(round_trip(of_partitions(parts))), strict=True):
        same(part, loaded)


def test_a_scan_leaves_out_a_column_whose_type_varies(tmp_path):
    many = pd.Categorical(map(str, range(200)))
    first = pd.DataFrame({"a": [1, 2], "b": [1, 2], "c": pd.Categorical(["x", None])})
    second = pd.DataFrame({"a": 3, "b": np.nan, "c": many})
    archiver.dump(of_partitions([first, second]), tmp_path)

    with archiver.open(tmp_path) as archive:
        with pytest.warns(UserWarning, match="differs between partitions: 'b'"):
            found = archive.scan().read_all().to_pydict()
        with pytest.raises(archiver.SelectionError, match="several types"):
            archive.scan(columns=["b"])
    assert found == {"a": [1, 2] + [3] * 200, "c": ["x", None, *many]}


def test_the_commands_see_one_table(tmp_path):
    archiver.dump({"people": dd.from_pandas(people(), npartitions=3)}, tmp_path / "a")

    assert "dask.dataframe.DataFrame" in run("ls", tmp_path / "a")
    assert "eve" in run("show", tmp_path / "a", "people")
    run("export", tmp_path / "a", "people", "-o", tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet").to_pydict() == people().reset_index().to_dict(
        "list"
    )
    with archiver.open(tmp_path / "a") as archive:
        assert archive.outline()["people"].shape == (6, 3)
        assert archive.scan("people", rows=slice(1, 5)).read_all()["n"].to_pylist() == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:.*the scan leaves out")
def test_diff_sees_what_is_in_no_column(tmp_path):
    for name, number in zip("abc", (1, 1, 2)):
        archiver.dump(of_partitions([pd.DataFrame({"a": [[number]]})]), tmp_path / name)
    run("diff", tmp_path / "a", tmp_path / "b")
    run("diff", tmp_path / "a", tmp_path / "c", status=1)


def test_diff_compares_the_items_of_bags(tmp_path):
    for name, number in zip("abc", (1, 1, 2)):
        archiver.dump(db.from_sequence([number]), tmp_path / name)
    run("diff", tmp_path / "a", tmp_path / "b")
    run("diff", tmp_path / "a", tmp_path / "c", status=1)


def test_show_and_export_have_the_columns_that_a_scan_lacks(tmp_path):
    month = pd.Period("2020-01", "M")
    parts = [pd.DataFrame({"a": [[n]], "b": b, "c": month}) for n, b in enumerate([1, 2.5])]
    archiver.dump(of_partitions(parts), tmp_path / "a")

    assert all(text in run("show", tmp_path / "a") for text in ("[1]", "2.5", "2020-01"))
    run("export", tmp_path / "a", "-o", tmp_path / "a.parquet")
    found = pd.read_parquet(tmp_path / "a.parquet")
    assert [found["a"].map(list).tolist(), found["b"].tolist()] == [[[0], [1]], [1, 2.5]]
    assert found["c"].tolist() == [month] * 2


def test_shared_work_is_done_once():
    calls = []

    def draw(part):
        calls.append(len(part))
        return part.assign(n=np.random.default_rng().permutation(part.n.to_numpy()))

    lazy = dd.from_pandas(people(), npartitions=2)
    drawn = lazy.map_partitions(draw, meta=lazy._meta).shuffle("n")
    first, second = round_trip([drawn, drawn.assign(m=1)])

    assert calls == [3, 3]
    same(first.compute().sort_values("n"), second.compute().sort_values("n").drop(columns="m"))


def test_a_bag_saves_its_items():
    bag = db.from_sequence([{"a": 1}, "PRIVATE", (2, None)], 2).filter(lambda x: type(x) is not str)
    data = archiver.dumps(bag)
    assert b"PRIVATE" not in data
    loaded = archiver.loads(data)
    assert type(loaded) is db.Bag and loaded.compute(scheduler="sync") == [{"a": 1}, (2, None)]


def test_objects_in_partitions_need_trust_at_the_load(tmp_path):
    archiver.dump(of_partitions([pd.DataFrame({"a": [Tag("x")]})]), tmp_path)
    with pytest.raises(archiver.UntrustedError, match="Tag"):
        archiver.load(tmp_path)
    assert archiver.load(tmp_path, trusted=[Tag]).compute()["a"][0] == Tag("x")

    with forged_manifest(tmp_path) as manifest:
        for view in manifest["content"]["views"]:
            view.pop("names", None)
    with pytest.raises(archiver.UntrustedError, match="Tag"):
        archiver.load(tmp_path).compute()


def test_a_failing_graph_keeps_the_old_archive(path):
    archiver.dump("old", path)
    lazy = dd.from_pandas(people(), npartitions=3)
    with pytest.raises(archiver.UnpicklableError, match=r"dask DataFrame.*ZeroDivisionError"):
        archiver.dump(lazy.map_partitions(lambda part: 1 / 0, meta=lazy._meta), path)
    assert archiver.load(path) == "old"


def test_a_loaded_frame_can_be_dumped_over_its_archive_and_then_says_so(path):
    archiver.dump(dd.from_pandas(people(), npartitions=3), path)
    loaded = archiver.load(path)
    archiver.dump(loaded.assign(n=loaded.n * 2), path)

    assert archiver.load(path).n.sum().compute() == 30
    with pytest.raises(archiver.ArchiveChangedError):
        loaded.compute()


def test_a_background_save_has_the_frame_as_it_was(tmp_path):
    source = people()
    lazy = dd.from_pandas(source, npartitions=2)
    lazy = lazy.map_partitions(once_changed, meta=lazy._meta)
    with archiver.Checkpoints(tmp_path) as steps:
        steps.save(1, lazy, background=True)
        source.iloc[0, 0], lazy["n"] = 7, 7
        CHANGED.set()
        steps.wait()
        assert steps.load(1).n.compute().tolist() == list(range(6))


@pytest.mark.usefixtures("client")
def test_a_cluster_computes_and_reads_the_partitions(tmp_path):
    lazy = dd.from_pandas(people(), npartitions=3).shuffle("partner")
    archiver.dump([lazy, db.range(4, 2).map(str)], tmp_path)
    frame, bag = archiver.load(tmp_path)
    assert sorted(frame.n.compute()) == list(range(6)) and bag.compute() == list("0123")


def test_a_loaded_frame_can_be_pickled_without_its_rows(tmp_path):
    archiver.dump(dd.from_pandas(people(), npartitions=3), tmp_path)
    data = pickle.dumps(archiver.load(tmp_path)[["n"]])
    assert pickle.loads(data).n.sum().compute() == 15


@pytest.mark.parametrize(
    "sections",
    [[], [[0, 0, 1]], [[1, 0, 0]] * 2, [[-1, 1, 1]] * 2, [[1, 99, 1]], "a", [[1.0, 1, 1]]],
)
def test_forged_sections_are_refused(sections, tmp_path):
    archiver.dump(dd.from_pandas(people(), npartitions=1), tmp_path, durable=False)
    with forged_manifest(tmp_path) as manifest:
        manifest["content"]["stores"][0]["meta"]["sections"] = sections
    with pytest.raises(archiver.CorruptArchiveError):
        archiver.load(tmp_path)


def test_a_collection_among_a_tables_values_stays_a_plan_with_a_warning(tmp_path):
    with Session(root=tmp_path, max_workers=1) as session:
        table = session.parallelize([db.from_sequence([1, 2, 3])])
        with pytest.warns(UserWarning, match="as its plan"):
            data = archiver.dumps(table)
        assert archiver.loads(data, trusted=True).get(0).compute(scheduler="sync") == [1, 2, 3]
