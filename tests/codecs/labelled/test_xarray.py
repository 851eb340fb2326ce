import importlib.util
import shutil
import threading

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import archiver
from tests.fidelity import exact_tables  # noqa: F401  (registers the rules for xarray)
from tests.fidelity.exact import same
from tests.helpers import round_trip


def weather():
    heat = da.from_array(np.arange(12.0).reshape(4, 3), ((3, 1), 2))
    return xr.Dataset(
        {"heat": (("time", "site"), heat, {"units": "K"}), "height": ("site", [1, 2, 3])},
        {"time": pd.date_range("2020", periods=4, freq="D"), "site": ["a", "bb", "c"], "run": 7},
        {"history": ["measured", np.float32(2)]},
    )


def tree():
    return xr.DataTree.from_dict(
        {"/": weather(), "/a/b": xr.Dataset({"wind": ("time", da.ones(4, chunks=3))}), "/c": None},
        name="top",
    )


OBJECTS = {
    "dataset": weather,
    "array": lambda: weather()["heat"],
    "coordinate": lambda: weather()["site"],
    "stacked": lambda: weather().stack(sample=("time", "site")),
    "no index": lambda: weather().drop_indexes("site"),
    "other index": lambda: weather().set_coords("height").set_xindex("height"),
    "pandas types": lambda: xr.Dataset(
        {"kind": ("x", pd.Categorical(["a", "b"]))}, {"x": pd.interval_range(0, 2), "y": range(3)}
    ),
    "odd names": lambda: xr.Dataset({1: ((("a", 2),), [1.0])}),
    "tree": tree,
    "node": lambda: tree()["a/b"],
    "view": lambda: tree()["a"].dataset,
    "empty": xr.Dataset,
}


@pytest.mark.parametrize("name", OBJECTS)
def test_objects_come_back_exactly_with_no_trust(name):
    data = archiver.dumps(OBJECTS[name]())
    for trusted in ((), True):
        loaded = archiver.loads(data, trusted=trusted)
        same(OBJECTS[name](), loaded)
        assert loaded.identical(OBJECTS[name]()) and repr(loaded.dims) == repr(OBJECTS[name]().dims)


def test_indexes_select():
    index = xr.indexes.RangeIndex.arange(0.0, 1.0, 0.25, dim="level")
    loaded = round_trip(weather().assign_coords(xr.Coordinates.from_xindex(index)))
    assert loaded["heat"].sel(time="2020-01-02", site="bb").compute() == 4
    assert loaded.xindexes["level"].equals(index)
    assert loaded.sel(level=0.6, method="nearest")["level"] == 0.5


def test_sharing_and_cycles_hold():
    dataset, root = weather(), tree()
    dataset.attrs["self"] = dataset
    loaded = round_trip([root["a"], root, dataset["height"], dataset])
    assert loaded[0] is loaded[1]["a"] and loaded[3].attrs["self"] is loaded[3]
    assert loaded[2].variable is loaded[3].variables["height"]


def test_a_dimension_of_unknown_length_gets_its_length():
    values = da.arange(6, chunks=2)
    loaded = round_trip(xr.DataArray(values[values > 2], dims="x").to_dataset(name="a"))
    assert loaded.sizes == {"x": 3} and loaded["a"].values.tolist() == [3, 4, 5]


def test_what_cannot_be_saved_is_named():
    dataset = weather()
    dataset["heat"].attrs["lock"] = threading.Lock()
    with pytest.raises(archiver.UnpicklableError, match=r"\[0\]\.data_vars.*heat.*attrs.*lock"):
        archiver.dumps([dataset])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("zarr_format", "has_dask"), [(2, True), (3, True), (3, False)])
def test_lazily_opened_variables_are_saved_by_value(zarr_format, has_dask, tmp_path, monkeypatch):
    pytest.importorskip("zarr", "3")
    source, original = tmp_path / "source.zarr", weather().drop_vars("time").drop_attrs().compute()
    original.to_zarr(source, zarr_format=zarr_format)
    opened = xr.open_zarr(source, chunks=None)
    with monkeypatch.context() as patch:
        if not has_dask:
            patch.setattr(importlib.util, "find_spec", lambda name: None)
        archiver.dump(opened, tmp_path / "a")
    shutil.rmtree(source)

    loaded = archiver.load(tmp_path / "a")
    assert not opened["heat"].variable._in_memory
    assert isinstance(loaded["heat"].data, da.Array if has_dask else np.ndarray)
    assert loaded.identical(original)
    assert loaded["heat"].encoding["compressors"] == opened["heat"].encoding["compressors"] != ()


def test_a_codec_that_unpickles_is_not_data():
    numcodecs = pytest.importorskip("numcodecs")
    with pytest.raises(archiver.UntrustedError, match="Pickle"):
        round_trip(numcodecs.Pickle())

    class Forged:
        def __reduce__(self):
            return archiver.kinds.zarr_numcodec, ({"id": "pickle"},)

    with pytest.raises(archiver.CorruptArchiveError, match="not one of the allowed codecs"):
        round_trip(Forged())


@pytest.mark.parametrize("trusted", [(), True])
@pytest.mark.parametrize("start", ["/", "/a/b"])
def test_attributes_that_name_nodes_of_their_own_tree(start, trusted):
    top = tree()
    top.attrs["favourite"], top["c"].attrs["sibling"] = top["a/b"], [top["a"]]
    top["a/b"].attrs["self"] = top["a/b"]

    loaded = archiver.loads(archiver.dumps(top[start]), trusted=trusted)

    root = loaded.root
    assert loaded is root[start] and list(root.children) == list(top.children)
    assert root.attrs["favourite"] is root["a/b"] is root["a/b"].attrs["self"]
    assert root["c"].attrs["sibling"][0] is root["a"]
    xr.testing.assert_equal(root, top)
