"""A Hugging Face dataset saves the rows that it shows, and loads with no trust."""

import shutil

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from datasets import Array2D, ClassLabel, Dataset, DatasetDict, Features, Image, List, Value

import archiver
from archiver import kinds
from archiver.codecs.huggingface import rows
from tests.codecs.labelled.commands import run
from tests.helpers import archive_bytes, round_trip
from tests.pickling.test_trust import Reduces


class Corpus(Dataset):
    pass


def doubled(batch):
    return {"n": [2 * n for n in batch["n"]]}


def notes(count=30):
    texts = ["PRIVATE" if n % 3 else f"note {n}" for n in range(count)]
    return Dataset.from_dict({"n": range(count), "text": texts})


def assert_same(original, loaded):
    assert type(loaded) is type(original)
    for name in ("features", "info", "split", "format", "_fingerprint"):
        assert getattr(loaded, name) == getattr(original, name), name
    assert loaded.with_format("arrow")[:].equals(original.with_format("arrow")[:])


@pytest.mark.quick
@pytest.mark.parametrize(
    "choose",
    [
        lambda data: data.filter(lambda row: row["n"] % 3 == 0).shuffle(seed=1),
        lambda data: data.select([27, 3, 3, 0]),
        lambda data: data.select(range(3, 4)),
        lambda data: data.select([]),
        lambda data: data.remove_columns("text"),
    ],
)
def test_only_the_chosen_rows_are_saved_and_the_cache_may_go(choose, tmp_path):
    notes().save_to_disk(tmp_path / "cache", num_shards=3)
    chosen = choose(datasets.load_from_disk(tmp_path / "cache"))
    archiver.dump(chosen, tmp_path / "a")
    shutil.rmtree(tmp_path / "cache")

    assert b"PRIVATE" not in archive_bytes(tmp_path / "a")
    assert b".arrow" not in archive_bytes(tmp_path / "a")
    assert_same(chosen, loaded := archiver.load(tmp_path / "a"))
    assert loaded.cache_files == [] and len(loaded.map(lambda row: row)) == len(chosen)


def test_features_info_and_split_are_kept():
    columns = {
        "label": (ClassLabel(names=["no", "yes"]), [1, 0, None]),
        "grid": (Array2D((1, 2), "float32"), [[[1, 2]], [[3, 4]], [[5, 6]]]),
        "nested": ({"_type": List({"at": Value("timestamp[ms, tz=UTC]")})}, [{"_type": []}] * 3),
        "pair": (List(Value("int8"), 2), [[1, 2], None, [3, 4]]),
        "large": (datasets.LargeList(Value("large_string")), [["a"], [], None]),
        "view": (Value("string_view"), ["a", "b", None]),
        "said": (datasets.Translation(["en", "no"]), [{"en": "a", "no": "b"}] * 3),
    }
    features = Features({name: feature for name, (feature, _) in columns.items()})
    splits = [{"name": "train", "num_examples": 3}]
    info = datasets.DatasetInfo("about", version="1.2.3", splits=splits, supervised_keys=("a", "b"))
    info.features = features
    values = {name: values for name, (_, values) in columns.items()}
    data = Dataset.from_dict(values, features, info, datasets.Split.TRAIN)
    for each in (data, data.select([2, 0]), data.remove_columns("view").select([2, 0])):
        assert_same(each, round_trip(each))


def test_the_format_is_kept():
    loaded = round_trip(notes().with_format("torch", ["n"], dtype=torch.float16))
    assert loaded[2] == {"n": 2} and loaded[2]["n"].dtype == torch.float16

    data = archiver.dumps(notes().with_transform(doubled))
    with pytest.raises(archiver.UntrustedError, match="doubled"):
        archiver.loads(data)
    assert archiver.loads(data, trusted=[doubled])[2] == {"n": 4}


def test_a_subclass_and_its_attributes():
    corpus = Corpus.from_dict({"n": [1]})
    corpus.language = "no"
    assert_same(corpus, loaded := round_trip(corpus, trusted=[Corpus]))
    assert loaded.language == "no"


def test_a_dict_of_splits_works_with_the_commands(tmp_path):
    splits = notes().train_test_split(10, seed=0)
    archiver.dump(splits, tmp_path / "a")

    loaded = archiver.load(tmp_path / "a")
    assert type(loaded) is DatasetDict
    assert_same(splits["train"], loaded["train"])
    assert_same(splits["test"], archiver.load(tmp_path / "a", select="test"))
    assert "datasets.Dataset" in run("ls", tmp_path / "a")
    run("export", tmp_path / "a", "test", "-o", tmp_path / "test.parquet")
    assert pq.read_table(tmp_path / "test.parquet").to_pydict() == splits["test"].to_dict()


def test_a_column_leaves_the_others_out():
    data = Dataset.from_list([{"user": {"id": n, "key": "PRIVATE"}, "n": n} for n in range(3)])
    for column in (data.select([2, 0])["n"], data.select([2, 0])["user"]["id"]):
        assert b"PRIVATE" not in (saved := archiver.dumps(column))
        assert type(loaded := archiver.loads(saved)) is type(column) and list(loaded) == [2, 0]
    assert data[0] == {"user": {"id": 0, "key": "PRIVATE"}, "n": 0}


@pytest.fixture
def pictures(tmp_path):
    paths = [str(tmp_path / f"{n}.png") for n in range(3)]
    for shade, file in enumerate(paths):
        PIL.Image.new("L", (2, 2), shade).save(file)
    features = Features({"one": Image(), "more": List({"raw": Image(decode=False)})})
    files = [{"bytes": None, "path": file} for file in paths]
    more = [[{"raw": files[0]}], None, [{"raw": None}, {"raw": files[2]}]]
    table = pa.table({"one": [None, *files[1:]], "more": more}, features.arrow_schema)
    return Dataset(table)


def test_the_files_of_images_are_saved(pictures, tmp_path):
    data, last = archiver.dumps(pictures.select([2, 1, 0])), (tmp_path / "2.png").read_bytes()
    for file in tmp_path.glob("*.png"):
        file.unlink()

    loaded = archiver.loads(data)
    assert [row["one"] and np.array(row["one"]).max() for row in loaded] == [2, 1, None]
    raw = {"bytes": last, "path": str(tmp_path / "2.png")}
    assert loaded[0]["more"] == [{"raw": None}, {"raw": raw}]


def test_a_missing_file_stays_a_path_with_a_warning(pictures, tmp_path):
    (tmp_path / "1.png").unlink()
    with pytest.warns(UserWarning, match=r"cannot be read .*1\.png"):
        data = archiver.dumps(pictures)
    with pytest.raises(archiver.UntrustedError, match="names a file"):
        archiver.loads(data)
    _, lost, kept = archiver.loads(data, trusted=True).data.column("one").to_pylist()
    assert lost == {"bytes": None, "path": str(tmp_path / "1.png")}
    assert kept["bytes"] == (tmp_path / "2.png").read_bytes()


@pytest.mark.parametrize("column", ["one", "more"])
def test_an_archive_cannot_make_its_reader_open_a_file(pictures, column, monkeypatch):
    monkeypatch.setattr(rows, "_with_files", lambda table, *_: table)
    data = archiver.dumps(pictures.select_columns(column))
    with pytest.raises(archiver.UntrustedError, match="names a file"):
        archiver.loads(data)


@pytest.mark.parametrize(
    ("kind", "args"),
    [
        (kinds.datasets_feature, ("Value", {"dtype": "cpu_count"})),
        (kinds.datasets_feature, ("Array2D", {"shape": (1, 1), "dtype": "cpu_count"})),
        (kinds.datasets_feature, ("ClassLabel", {"names_file": __file__})),
        (kinds.datasets_feature, ("List", {"feature": int})),
        (kinds.datasets_features, ({"a": {"_type": "Value", "dtype": "cpu_count"}},)),
    ],
)
def test_a_hostile_feature_is_refused(kind, args):
    with pytest.raises(archiver.CorruptArchiveError):
        round_trip(Reduces(kind, args))
