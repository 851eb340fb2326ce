"""Reading a folder names the files that it leaves out."""

import json
import re
import shutil
import warnings

import numpy as np
import pytest
import xarray as xr
import zarr

import archiver
from archiver import foreign
from archiver.errors import ConversionWarning
from tests.codecs.labelled.commands import run
from tests.helpers import ROOT

GRAPHLAB = ROOT / "tests/foreign/graphlab/data"


def notes(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        foreign.read(folder)
    return [str(each.message) for each in caught if each.category is ConversionWarning]


def model(folder, name="model.safetensors"):
    foreign.write({"w": np.ones(2)}, folder / name)


def sharded(folder):
    places = {key: f"model-0000{n}-of-00002.safetensors" for n, key in enumerate("ab", 1)}
    for key, name in places.items():
        foreign.write({key: np.ones(2)}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def dataset(folder):
    xr.Dataset({"a": ("x", [1, 2])}).to_zarr(folder, zarr_format=3, consolidated=False)


def copy_of(source):
    return lambda folder: shutil.copytree(source, folder)


def bare_store(folder):
    shutil.copytree(min((GRAPHLAB / "tc64_nested_shared").glob("*/objects.bin")).parent, folder)


FOLDERS = {
    "safetensors": model,
    "shards": sharded,
    "xarray": dataset,
    "array": lambda folder: zarr.save_array(folder, np.ones(2)),
    "dask-ms": copy_of(ROOT / "tests/xds/data/strings.zarr"),
    "graphlab": copy_of(GRAPHLAB / "tc64_nested_shared"),
    "graph": copy_of(GRAPHLAB / "tc64_graph"),
    "sframe": bare_store,
    "archive": lambda folder: archiver.dump({"w": np.ones(2)}, folder),
}


@pytest.mark.parametrize("make", FOLDERS.values(), ids=FOLDERS)
def test_every_kind_of_folder(make, tmp_path):
    make(folder := tmp_path / "folder")
    assert notes(folder) == []

    (folder / "config.json").write_text("{}")
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer/0").write_text("a")

    (text,) = notes(folder)
    assert text.startswith(f"{folder}: read only ")
    assert re.search("left out 'config.json', 'tokenizer/0?'[.]", text)


def test_the_command_says_so_and_imports_the_same(tmp_path):
    sharded(folder := tmp_path / "model")
    model(folder, "adapter.safetensors")
    for number in range(11):
        (folder / f".hidden{number}").touch()

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        text = run("import", folder, tmp_path / "a")

    assert "left out 'adapter.safetensors', '.hidden0'" in text and " and 2 more." in text
    assert list(archiver.load(tmp_path / "a")) == ["a", "b"]
    assert notes(folder / "model.safetensors.index.json") == []


def test_a_folder_with_one_shard_of_several(tmp_path):
    model(tmp_path, "model-00001-of-00003.safetensors")
    (text,) = notes(tmp_path)
    assert "is one of 3 shards" in text


def test_files_deep_in_a_store(tmp_path):
    FOLDERS["dask-ms"](folder := tmp_path / "a.zarr")
    for path in ("MAIN/extra", "MAIN/MAIN_0/inner"):
        zarr.create_group(folder / path, zarr_format=2)
    (folder / "MAIN/MAIN_0/NAME/7").touch()

    (text,) = notes(folder)
    assert "left out 'MAIN/MAIN_0/NAME/7', 'MAIN/MAIN_0/inner/', 'MAIN/extra/'." in text


def test_a_linked_array_is_read_and_so_is_not_left_out(tmp_path):
    dataset(folder := tmp_path / "a.zarr")
    (folder / "b").symlink_to("a")
    assert notes(folder) == [] and list(foreign.read(folder)) in (["a", "b"], ["b", "a"])
