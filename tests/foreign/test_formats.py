"""`foreign.read` and `foreign.write`, against each format's own library."""

import datetime
import decimal
import gzip
import json
import os
import random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_of
from pyarrow import feather

import archiver
from archiver import foreign
from tests.pickling.formats.test_load import MakesFolder, arrays, tensors

pytestmark = pytest.mark.usefixtures("in_folder")

TABLE = pa.table(
    {
        "n": [1, None, 3],
        "text": ["a", "b,\n", None],
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
        "when": pa.array([0, 1, None], pa.timestamp("ns", "UTC")),
        "list": [[1], [], None],
    }
)


@pytest.fixture
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_safetensors_agree_with_their_library():
    saved = tensors()
    plain = {
        name: each.detach().resolve_conj().contiguous().clone() for name, each in saved.items()
    }
    safetensors.torch.save_file(plain, "theirs.safetensors")

    foreign.write(saved, "ours.safetensors")

    for found in (
        safetensors.torch.load_file("ours.safetensors"),
        foreign.read("theirs.safetensors"),
    ):
        torch.testing.assert_close(found, plain, rtol=0, atol=0)


def test_nested_names_are_joined_and_byte_order_is_undone():
    foreign.write({"a": [np.arange(3, dtype=">i4")], "m": torch.nn.Linear(1, 1)}, "x.safetensors")

    found = safetensors.numpy.load_file("x.safetensors")

    assert sorted(found) == ["a.0", "m.bias", "m.weight"] and found["a.0"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_reads_as_numpy_reads_it(save):
    save("x.npz", **arrays())

    found = foreign.read("x.npz")

    assert list(found) == list(arrays())
    for name, array in arrays().items():
        np.testing.assert_array_equal(found[name], array, strict=True)


@pytest.mark.filterwarnings("ignore:Stored array in format")
@settings(max_examples=60)
@given(
    arrays_of.arrays(
        arrays_of.scalar_dtypes() | arrays_of.array_dtypes(),
        arrays_of.array_shapes(min_dims=0, min_side=0),
    ),
    st.sampled_from([lambda a: a, np.transpose, lambda a: a[::-2] if a.ndim else a]),
)
def test_any_array_survives_npy(tmp_path_factory, array, view):
    file, array = tmp_path_factory.getbasetemp() / "any.npy", view(array)
    native = array.astype(array.dtype.newbyteorder("="))

    foreign.write(array, file)
    written = np.load(file)
    np.save(file, array)

    assert (written.dtype, written.shape, written.tobytes()) == (
        native.dtype,
        array.shape,
        native.tobytes(),
    )
    found = foreign.read(file)
    assert (found.dtype, found.shape, found.tobytes()) == (
        array.dtype,
        array.shape,
        array.tobytes(),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_types_that_numpy_lacks_go_out_as_float32(dtype):
    every = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(dtype)

    with pytest.warns(UserWarning, match="float32"):
        foreign.write({"every": every, "step": 3}, "x.npz")

    with np.load("x.npz") as found:
        np.testing.assert_array_equal(found["every"], every.float().numpy(), strict=True)
        assert found["step"] == 3


def test_an_array_of_objects_follows_the_trust_rules(tmp_path):
    np.save("x.npy", np.array([MakesFolder(tmp_path / "made")]))

    with pytest.raises(archiver.UntrustedError):
        foreign.read("x.npy")
    assert not os.path.exists("made")
    foreign.read("x.npy", trusted=[os.mkdir])
    assert os.path.exists("made")


@pytest.mark.parametrize(
    ("name", "write", "read"),
    [
        ("x.parquet", pq.write_table, pq.read_table),
        ("x.feather", feather.write_feather, feather.read_table),
    ],
)
def test_tables_agree_with_arrow(name, write, read):
    write(TABLE, "no-suffix")
    other = TABLE.set_column(2, "kind", pa.array(["z", None, "x"]).dictionary_encode())
    both = pa.concat_tables([TABLE, other])

    foreign.write(both, name)

    assert foreign.read("no-suffix").equals(read("no-suffix"))
    assert read(name).to_pandas().astype(str).equals(both.to_pandas().astype(str))


def test_frames_of_any_library_are_written():
    foreign.write(pd.DataFrame({"a": [1.5]}, pd.Index(["x"], name="key")), "pandas.parquet")
    foreign.write(pl.DataFrame({"a": ["=x"]}), "polars.tsv", raw=True)

    assert pd.read_parquet("pandas.parquet").loc["x", "a"] == 1.5
    assert foreign.read("polars.tsv").to_pylist() == [{"a": "=x"}]


def test_every_kind_of_text_column_is_guarded_in_csv():
    runs = ["=A1", "+A1", "-2+3", "@SUM(1)", "\t=1", "  =1"]
    text = pa.array([*runs, "-5", "a=b"])
    kinds = {"large": pa.large_string(), "view": pa.string_view()}
    table = pa.table(
        {"dictionary": text.dictionary_encode(), **{k: text.cast(v) for k, v in kinds.items()}}
    )

    with pytest.warns(UserWarning, match="18 cells"):
        foreign.write(table, "x.csv")

    for column in foreign.read("x.csv").columns:
        assert column.to_pylist() == [*(f"'{cell}" for cell in runs), "-5", "a=b"]


def test_csv_spells_the_types_that_it_lacks():
    row = {"d": decimal.Decimal("-1.50"), "s": {"a": [1]}, "b": b"\xff", "t": datetime.timedelta(1)}

    foreign.write(pa.Table.from_pylist([row]), "x.csv")

    with open("x.csv") as file:
        assert file.readlines()[1] == '-1.50,"{""a"": [1]}","ff","86400000000us"\n'


@pytest.mark.parametrize(
    ("obj", "name", "message"),
    [
        ({"a": np.ones(1)}, "x.h5", "must end in one of"),
        ({"a": np.ones(1), "b": None}, "x.npz", r"\['b'\] is a NoneType"),
        ({"a": np.ones(1)}, "x.npy", "holds one array"),
        ({"a": np.array(["x"])}, "x.safetensors", "cannot hold 'a'"),
        ({"a": {"b": np.ones(1)}, "a.b": np.ones(1)}, "x.npz", "two arrays"),
        ({"../a": np.ones(1)}, "x.npz", "outside the folder"),
        (np.ma.array([1], mask=[1]), "x.npy", "MaskedArray"),
        (np.ones(1), "x.csv", "holds one table"),
        (pd.DataFrame({"a": [1, "x"]}), "x.parquet", "cannot be written"),
    ],
)
def test_a_refused_write_leaves_the_old_file(obj, name, message, tmp_path):
    (tmp_path / name).write_text("old")

    with pytest.raises(archiver.ArchiveError, match=message):
        foreign.write(obj, name)

    assert os.listdir() == [name] and (tmp_path / name).read_text() == "old"


def test_an_index_cannot_name_a_file_elsewhere(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "../other.safetensors"}}))

    with pytest.raises(archiver.CorruptArchiveError, match="not a shard beside it"):
        foreign.read(index)


def test_a_compressed_table_is_read(tmp_path):
    (tmp_path / "x.csv.gz").write_bytes(gzip.compress(b"a,b\n1,x\n"))

    assert foreign.read("x.csv.gz").to_pylist() == [{"a": 1, "b": "x"}]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["safetensors", "npy", "npz", "parquet", "feather"])
def test_mutated_files_are_read_or_raise_an_archive_error(tmp_path, suffix):
    file, array = tmp_path / f"x.{suffix}", np.arange(6.0).reshape(2, 3)
    objects = {"npy": array, "parquet": TABLE, "feather": TABLE}
    foreign.write(objects.get(suffix, {"a": array, "b": array}), file)
    data, chance, refused = file.read_bytes(), random.Random(7), 0
    for _ in range(200):
        mutated = bytearray(data[: chance.choice([len(data), chance.randrange(1, len(data))])])
        mutated[chance.randrange(len(mutated))] ^= 1 << chance.randrange(8)
        file.write_bytes(mutated)
        try:
            foreign.read(file)
        except archiver.ArchiveError:
            refused += 1

    assert refused > 80
