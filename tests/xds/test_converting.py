"""zarr in `import` and `export`."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

import archiver
from archiver import foreign
from archiver.errors import PathInUseError, UsageError
from archiver.xds import xds_from_zarr
from tests.codecs.labelled.commands import run
from tests.xds.test_stores import DATA, files, partition, same

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore:Consolidated metadata")]


def weather():
    heat = da.from_array(np.arange(12.0).reshape(4, 3), ((1, 3), 2))
    times = np.arange("2020-01-01", "2020-01-05", dtype="M8[D]").astype("M8[ns]")
    return xr.Dataset({"heat": (("time", "x"), heat, {"units": "K"})}, {"time": times}, {"a": 1})


def test_stores_of_dask_ms_go_in_and_come_out(tmp_path):
    run("import", DATA / "store.zarr", DATA / "strings.zarr", tmp_path / "a.zip")
    run("export", tmp_path / "a.zip", "strings", "-o", tmp_path / "out.zarr")
    same(xds_from_zarr(tmp_path / "out.zarr")[0], xds_from_zarr(DATA / "strings.zarr")[0])
    same(archiver.load(tmp_path / "a.zip")["store"][2], xds_from_zarr(DATA / "store.zarr")[2])


def test_several_tables_are_a_dict(tmp_path):
    foreign.write({"MAIN": [partition()], "FIELD": [partition(1)]}, tmp_path / "a.zarr")
    found = foreign.read(tmp_path / "a.zarr")
    assert list(found) == ["FIELD", "MAIN"]
    same(found["FIELD"][0], partition(1))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_stores_of_xarray_go_in_and_come_out(zarr_format, tmp_path):
    sharding = {"heat": {"chunks": (2, 3), "shards": (4, 3)}} if zarr_format == 3 else {}
    weather().compute().to_zarr(tmp_path / "in.zarr", zarr_format=zarr_format, encoding=sharding)
    run("import", tmp_path / "in.zarr", tmp_path / "a")
    xr.testing.assert_identical(archiver.load(tmp_path / "a"), weather())
    run("export", tmp_path / "a", "-o", tmp_path / "out.zarr")
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "out.zarr"), weather())


def test_trees_and_plain_arrays(tmp_path):
    tree = xr.DataTree.from_dict({"/": weather(), "/a/b": xr.Dataset({"n": ("time", range(4))})})
    foreign.write(tree, url := f"memory://{tmp_path}/tree.zarr")
    xr.testing.assert_identical(foreign.read(url), tree)
    with pytest.raises(PathInUseError, match="Remove it first"):
        foreign.write(tree, url)

    foreign.write({"a": {"b": weather().heat.data}, "c": np.zeros(3)}, tmp_path / "plain.zarr")
    assert zarr.open_array(tmp_path / "plain.zarr/a/b")[3, 2] == 11
    assert foreign.read(tmp_path / "plain.zarr")["c"].compute().tolist() == [0, 0, 0]
    foreign.write(np.eye(2), tmp_path / "one.zarr")
    zarr.open_array(tmp_path / "one.zarr").attrs["unit"] = "m"
    with pytest.warns(UserWarning, match="attributes were left out"):
        assert foreign.read(tmp_path / "one.zarr").compute().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda block: np.ma.masked_equal(block, 1), "masked"), (lambda block: block / 2, "float64")],
)
def test_an_export_neither_unmasks_nor_casts_a_block(function, message, tmp_path):
    array = da.arange(4, chunks=2).map_blocks(function, meta=np.empty(0, int))
    for obj in (array, xr.Dataset({"a": ("x", array)})):
        with pytest.raises(UsageError, match=message):
            foreign.write(obj, tmp_path / "a.zarr")


def test_an_export_replaces_only_a_store_and_only_when_it_succeeds(tmp_path):
    archiver.dump(weather(), tmp_path / "a")
    foreign.write([partition()], out := tmp_path / "out.zarr")
    before = files(tmp_path)
    assert "--force" in run("export", tmp_path / "a", "-o", out, status=2)
    with pytest.raises(UsageError, match=r"\['b'\] is a str"):
        foreign.write({"a": np.ones(2), "b": "text"}, out)
    assert files(tmp_path) == before

    run("export", tmp_path / "a", "-o", out, "--force")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "out.zarr"]
    xr.testing.assert_identical(foreign.read(out), weather())
    (out / "notes.txt").write_text("mine")
    assert "not a zarr store's" in run("export", tmp_path / "a", "-o", out, "--force", status=2)
