"""A handle stays a reference with a warning, or is refused. Each message names what does work."""

import contextlib

import dask
import dask.array as da
import dask.bag as db
import datasets
import duckdb
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import zarr

import archiver
from tests.helpers import round_trip

VALUES = [1, 2, 3]


class Reopened(h5py.File):
    def __reduce__(self):
        return Reopened, (self.filename,)


def zarr_group():
    group = zarr.open_group("store.zarr", mode="w")
    group.create_array("a", data=np.array(VALUES))
    return group


def parquet():
    pq.write_table(pa.table({"a": VALUES}), "a.parquet")
    return "a.parquet"


def on_disk():
    datasets.Dataset.from_dict({"a": VALUES}).save_to_disk("cache")
    return datasets.load_from_disk("cache")


def column(table):
    return table["a"].to_pylist()


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("make", "remedy", "values"),
    [
        (lambda: zarr_group()["a"], "from_zarr", lambda array: array[...].tolist()),
        (zarr_group, "from_zarr", lambda group: group["a"][...].tolist()),
        (lambda: dask.delayed(sorted)(VALUES), "compute", lambda task: task.compute()),
        (
            lambda: db.from_sequence([VALUES]).max(),
            "compute",
            lambda x: x.compute(scheduler="sync"),
        ),
        (lambda: on_disk().to_iterable_dataset(), "finite", lambda rows: [r["a"] for r in rows]),
        (lambda: on_disk().data, "table", column),
        (
            lambda: next(ds.dataset(parquet()).get_fragments()),
            "scanner",
            lambda f: column(f.to_table()),
        ),
    ],
)
def test_a_reference_stays_one_and_warns(make, remedy, values):
    handle = make()
    with pytest.warns(UserWarning, match=f"saved: the .* is saved as .*{remedy}") as caught:
        archiver.dump(handle, "saved")
    assert len(caught) == 1
    assert values(archiver.load("saved", trusted=True)) == VALUES


def test_what_cannot_be_pickled_is_refused_with_its_remedy():
    np.savez("a.npz", a=VALUES)
    with contextlib.ExitStack() as stack:
        file, arrays = stack.enter_context(h5py.File("a.h5", "w")), np.load("a.npz")
        stack.enter_context(arrays)
        file["a"] = VALUES
        query = duckdb.sql("select unnest([1, 2, 3]) as a")
        for handle, remedy in [
            (file, "from_array"),
            (file["a"], "from_array"),
            (arrays, "dict"),
            (query, "to_arrow_reader"),
            (stack.enter_context(pq.ParquetFile(parquet())), "read"),
        ]:
            with pytest.raises(archiver.UnpicklableError, match=rf"at \['data'\]: .*{remedy}"):
                archiver.dumps({"data": handle})

        assert round_trip(da.from_array(file["a"])).compute().tolist() == VALUES
        assert column(round_trip(query.to_arrow_reader())) == VALUES


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_remedies_save_the_data():
    assert round_trip(da.from_zarr(zarr_group()["a"])).compute().tolist() == VALUES
    assert column(round_trip(next(ds.dataset(parquet()).get_fragments()).scanner())) == VALUES
    rows = on_disk().to_iterable_dataset()
    assert round_trip(datasets.Dataset.from_list(list(rows)))["a"] == VALUES


def test_a_parquet_dataset_saves_the_rows_of_its_filters():
    assert column(round_trip(pq.ParquetDataset(parquet()))) == VALUES
    assert column(round_trip(pq.ParquetDataset(parquet(), filters=[("a", ">", 2)]))) == [3]


def test_a_subclass_that_pickles_itself_is_not_refused():
    with h5py.File("a.h5", "w") as file:
        file["a"] = VALUES
    with Reopened("a.h5") as file, pytest.warns(UserWarning, match="as it pickles itself"):
        data = archiver.dumps(file)
    with archiver.loads(data, trusted=[Reopened]) as loaded:
        assert loaded["a"][()].tolist() == VALUES
