import json
import os
import pickle
import shutil
from pathlib import Path

import dask
import dask.array as da
import numcodecs
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import archiver
import archiver.foreign
from archiver.errors import PathInUseError, SelectionError, UsageError
from archiver.xds import writing, xds_from_zarr, xds_to_zarr
from tests.cluster import client  # noqa: F401

DATA = Path(__file__).parent / "data"
SCHEMA = "__daskms_partition_schema__"


def partition(field=0):
    values = np.arange(14, dtype=np.complex64).reshape(7, 2) + field
    return xr.Dataset(
        {
            "DATA": (("row", "chan"), da.from_array(values, (3, 2)), {"unit": "Jy"}),
            "FLAG": ("row", da.zeros(7, dtype=bool, chunks=3)),
            "ANTENNA": ("row", np.arange(7, dtype=np.int32)),
        },
        {"ROWID": ("row", da.arange(7, chunks=3)), "chan": [1.5, 2.5]},
        {SCHEMA: [["FIELD_ID", "int32"]], "FIELD_ID": field, "observer": "Zoë"},
    )


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def same(found, expected):
    xr.testing.assert_identical(found, expected)
    for name, variable in expected.variables.items():
        assert (found[name].dtype, found[name].chunks) == (variable.dtype, variable.chunks)


@pytest.fixture
def store(tmp_path):
    dask.compute(xds_to_zarr(partition(), tmp_path / "a.zarr"))
    return tmp_path / "a.zarr"


@pytest.fixture
def strings(tmp_path):
    return shutil.copytree(DATA / "strings.zarr", tmp_path / "strings.zarr")


@pytest.mark.parametrize("name", ["store.zarr", "strings.zarr"])
def test_we_read_what_dask_ms_wrote(name, monkeypatch):
    monkeypatch.delattr(numcodecs.Pickle, "decode")
    expected = json.loads((DATA / "expected.json").read_bytes())[name]
    for dataset, wanted in zip(xds_from_zarr(DATA / name), expected, strict=True):
        assert dataset.attrs == wanted["attrs"]
        assert {dim: list(sizes) for dim, sizes in dataset.chunks.items()} == wanted["chunks"]
        for group in ("data_vars", "coords"):
            assert set(getattr(dataset, group)) == set(wanted[group])
            for column, about in wanted[group].items():
                found = dataset.variables[column]
                assert (list(found.dims), list(found.shape)) == (about["dims"], about["shape"])
                assert (found.dtype, found.attrs) == (about["dtype"], {})
                assert json.loads(json.dumps(found.chunks)) == about["chunks"]
                values = about["values"]
                if found.dtype.kind == "c":
                    values = [complex(float(real), float(imag)) for real, imag in values]
                np.testing.assert_array_equal(found.values.ravel(), np.array(values, found.dtype))


def test_a_store_is_written_and_changed_on_every_back_end(backend):
    url = backend.url("a.zarr")
    writes = xds_to_zarr([partition(0), partition(1)], url, table="SPECTRAL_WINDOW")
    assert [list(each.data_vars) for each in writes] == [["DATA", "FLAG", "ANTENNA"]] * 2
    assert writes[1].attrs == {SCHEMA: [["FIELD_ID", "int32"]], "FIELD_ID": 1}
    dask.compute(writes)
    assert "a.zarr/SPECTRAL_WINDOW/SPECTRAL_WINDOW_1/DATA/2.0" in backend.files()

    found = xds_from_zarr(url, table="SPECTRAL_WINDOW")
    changed = [each.assign(FLAG=~each.FLAG, DATA=each.DATA * 0) for each in found]
    dask.compute(xds_to_zarr(changed, url, "FLAG", table="SPECTRAL_WINDOW"))
    expected = partition(1)
    same(xds_from_zarr(url, table="SPECTRAL_WINDOW")[1], expected.assign(FLAG=~expected.FLAG))


@pytest.mark.usefixtures("client")
def test_workers_write_and_read(tmp_path):
    dask.compute(xds_to_zarr(partition(), tmp_path))
    same(xds_from_zarr(tmp_path)[0], partition())


def test_a_chained_url_and_xarray_itself_read_our_store(store):
    packed = shutil.make_archive(store.parent / "packed", "zip", store.parent, store.name)
    same(xds_from_zarr(f"zip://a.zarr::file://{packed}")[0], partition())
    opened = xr.open_zarr(store, group="MAIN/MAIN_0", consolidated=False)
    assert opened["DATA"].variable.equals(partition()["DATA"].variable)


def test_order_is_numeric_and_the_last_chunks_are_reused(tmp_path):
    datasets = [xr.Dataset({"a": ("x", da.full(4, n))}) for n in range(11)]
    dask.compute(xds_to_zarr(datasets, tmp_path, "ALL"))
    found = xds_from_zarr(tmp_path, chunks=[{"x": (1, 3)}, {}, {"x": 2}])
    assert [int(each.a[3]) for each in found] == list(range(11))
    assert [each.chunks["x"] for each in found] == [(1, 3), (4,), *[(2, 2)] * 9]
    assert xds_from_zarr(tmp_path, chunks={"x": 3})[10].chunks["x"] == (3, 1)


def test_columns_bring_the_coordinates_that_they_need(tmp_path):
    (write,) = xds_to_zarr(partition(), tmp_path, ["FLAG"])
    write["FLAG"].compute()
    same(xds_from_zarr(tmp_path)[0], partition()[["FLAG"]])
    dask.compute(xds_to_zarr(partition().chunk(row=5), tmp_path, "DATA"))
    assert set(xds_from_zarr(tmp_path)[0].variables) == {"FLAG", "DATA", "ROWID", "chan"}
    same(xds_from_zarr(tmp_path, "DATA")[0], partition()[["DATA"]])
    with pytest.raises(SelectionError, match=r"no column 'FLAGS'\. The nearest: 'FLAG'"):
        xds_from_zarr(tmp_path, "FLAGS")


def test_odd_columns_come_back(tmp_path):
    words = np.array([["é", ""], ["a", "b\0"], ["c", "d"]], object)
    dataset = xr.Dataset(
        {
            "words": (("x", "y"), da.from_array(words, (2, 2))),
            "fixed": ("x", np.array(["a", "bc", ""])),
            "when": ("x", np.array(["2020", "NaT", "1969"], "M8[ns]")),
            "lone": ((), da.from_array(np.array(np.nan))),
            "name": ((), np.array("word", object)),
            "none": ("z", da.zeros(0)),
        },
        xr.Coordinates({"x": ("x", da.arange(3, chunks=2)), "orphan": ("w", [1])}, indexes={}),
        {"gain": np.float32(0.5), "passes": np.arange(2)},
    )
    dask.compute(xds_to_zarr(dataset, tmp_path))
    same(xds_from_zarr(tmp_path)[0], dataset.assign_attrs(gain=0.5, passes=[0, 1]))


@settings(max_examples=8)
@given(*[st.lists(st.integers(0, 5), min_size=1, max_size=4).map(tuple)] * 2)
def test_any_chunks_are_written_safely(tmp_path_factory, rows, columns):
    folder = tmp_path_factory.mktemp("chunks")
    values = np.arange(sum(rows) * sum(columns)).reshape(sum(rows), sum(columns))
    for chunks in ((rows, columns), (rows[::-1], -1)):
        values = values + 1
        dataset = xr.Dataset({"a": (("x", "y"), da.from_array(values, chunks))})
        dask.compute(xds_to_zarr(dataset, folder))
        assert np.array_equal(xds_from_zarr(folder)[0].a.values, values)


def test_chunks_too_large_for_the_compressor_are_cut(tmp_path):
    xds_to_zarr(xr.Dataset({"a": ("x", da.zeros(2**30, chunks=-1))}), tmp_path)
    (length,) = json.loads((tmp_path / "MAIN/MAIN_0/a/.zarray").read_bytes())["chunks"]
    assert 2**29 <= length * 8 <= writing.MOST_CHUNK_BYTES


def test_a_chunk_is_replaced_only_after_it_has_been_read(tmp_path):
    a, b = np.arange(12), -np.arange(12)
    dask.compute(xds_to_zarr(xr.Dataset({"a": ("x", a), "b": ("x", b)}).chunk(2), tmp_path))
    (old,) = xds_from_zarr(tmp_path, chunks={"x": 3})
    dask.compute(xds_to_zarr(old.assign(a=old.b[::-1], b=old.a), tmp_path), scheduler="sync")
    (new,) = xds_from_zarr(tmp_path)
    assert np.array_equal(new.a.values, b[::-1]) and np.array_equal(new.b.values, a)


def unknown_length():
    values = da.arange(7, chunks=3)
    return xr.DataArray(values[values > 1], dims="other").to_dataset(name="NEW")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.isel(row=slice(5)), "dtype and shape"),
        (lambda d: d.assign(FLAG=d.FLAG.astype(int)), "dtype and shape bool"),
        (lambda d: xr.Dataset({"NEW": ("row", [1])}), "row is 1 long, not 7"),
        (lambda d: d.assign_attrs(FIELD_ID=3), "partition with FIELD_ID = 0"),
        (lambda d: d.assign_attrs(when=np.datetime64("2020")), r"\['when'\] is a datetime64"),
        (lambda d: d.assign({"../up": 1}), "cannot name a column"),
        (lambda d: d.assign(NEW=("new", np.array([{}, "a"]))), "only strings"),
        (lambda d: d.assign(NEW=("new", np.zeros(2, "i1,f8"))), "cannot hold"),
        (lambda d: [d, unknown_length()], r"compute_chunk_sizes\(\)"),
        (lambda d: [d, d.DATA], "must be an xarray Dataset"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_write(store, change, message):
    before = files(store)
    with pytest.raises(UsageError, match=message):
        xds_to_zarr(change(partition().assign(EXTRA=1)), store)
    assert files(store) == before


def test_bad_paths_and_options_get_a_remedy(store, tmp_path):
    with pytest.raises(PathInUseError, match="left as it is"):
        xds_to_zarr(partition(), tmp_path)
    with pytest.raises(archiver.ArchiveNotFoundError, match="no such zarr store"):
        xds_from_zarr(tmp_path / "absent")
    with pytest.raises(archiver.ArchiveNotFoundError, match=r"table= one of \['MAIN'\]"):
        xds_from_zarr(store, table="ANTENNA")
    for chunks in (3, {"row": (1, 1)}, {"row": 0}, {"row": "some"}):
        with pytest.raises(UsageError, match="chunks"):
            xds_from_zarr(store, chunks=chunks)


def fail_at_the_end(block):
    return block if len(block) == 3 else 1 / 0


def test_an_unfinished_write_is_reported(store):
    xds_to_zarr(partition().assign(NEW=lambda d: d.FLAG), store)  # Never computed.
    with pytest.raises(archiver.CorruptArchiveError, match=r"NEW: .* did not finish"):
        xds_from_zarr(store)
    same(xds_from_zarr(store, ["DATA", "FLAG", "ANTENNA"])[0], partition())

    flags = da.ones(7, dtype=bool, chunks=3)
    late = da.concatenate([flags[:6], flags[6:].map_blocks(fail_at_the_end, meta=flags._meta)])
    (write,) = xds_to_zarr(partition().assign(FLAG=("row", late)), store, "FLAG")
    compute_first_chunks(write)
    with pytest.raises(ZeroDivisionError):
        write.compute(scheduler="sync")
    with pytest.raises(archiver.CorruptArchiveError, match=r"FLAG: .* did not finish"):
        xds_from_zarr(store, "FLAG")

    dask.compute(xds_to_zarr(partition().assign(NEW=lambda d: d.FLAG), store))
    assert not xds_from_zarr(store)[0].FLAG.any()


def compute_first_chunks(write):
    graph = dict(write.__dask_graph__())
    dask.get(graph, [key for key in graph if str(key[0]).endswith("-chunk") and key[1] == 0])


def test_a_half_done_write_spares_what_it_does_not_change_and_is_not_built_upon(store):
    (old,) = xds_from_zarr(store)
    (write,) = xds_to_zarr(old.assign(FLAG=~old.FLAG), store)
    compute_first_chunks(write)
    same(xds_from_zarr(store, ["DATA", "ANTENNA"])[0], partition()[["DATA", "ANTENNA"]])

    with pytest.raises(archiver.CorruptArchiveError, match=r"FLAG: .* did not finish"):
        write.compute(scheduler="sync")  # It would flip the first chunk back.
    with pytest.raises(archiver.CorruptArchiveError, match="FLAG: "):
        xds_from_zarr(store)


def test_a_change_that_compares_equal_is_written(tmp_path):
    for value in (0.0, -0.0):
        dask.compute(xds_to_zarr(xr.Dataset({"a": ("x", [value])}), tmp_path))
    assert np.signbit(xds_from_zarr(tmp_path)[0].a.item())


@pytest.mark.parametrize("inner", ["MAIN", "MAIN/MAIN_0", "MAIN/MAIN_0/DATA"])
def test_a_part_of_an_unfinished_store_is_not_imported(inner, tmp_path):
    xds_to_zarr(partition(), tmp_path)
    with pytest.raises(archiver.CorruptArchiveError, match="did not finish"):
        archiver.foreign.read(tmp_path / inner)


@pytest.mark.parametrize("inner", ["MAIN/MAIN_0", "MAIN/MAIN_0/DATA"])
def test_a_link_to_a_folder_is_a_folder(inner, store, tmp_path):
    (store / inner).symlink_to((store / inner).rename(tmp_path / "other disk"))
    same(xds_from_zarr(store)[0], partition())
    with pytest.raises(UsageError, match="dtype and shape"):
        xds_to_zarr(partition().assign(DATA=lambda d: d.DATA.real), store)


def test_a_list_read_across_a_gap_is_not_written_to_other_groups(tmp_path):
    dask.compute(xds_to_zarr([xr.Dataset({"a": ("x", [n])}) for n in range(3)], tmp_path))
    shutil.rmtree(tmp_path / "MAIN/MAIN_1")
    before = files(tmp_path)
    with pytest.raises(UsageError, match="MAIN_2: this group is read as item 1"):
        xds_to_zarr(xds_from_zarr(tmp_path), tmp_path)
    assert files(tmp_path) == before


def test_a_missing_or_damaged_chunk_is_no_fill_value(store):
    (dataset,) = xds_from_zarr(store)
    (store / "MAIN/MAIN_0/DATA/1.0").unlink()
    (store / "MAIN/MAIN_0/FLAG/0").write_bytes(b"junk" * 10)
    for read in (dataset.DATA.compute, lambda: xds_from_zarr(store)):
        with pytest.raises(archiver.CorruptArchiveError, match=r"chunk 1\.0 is missing"):
            read()
    with pytest.raises(archiver.CorruptArchiveError, match="a chunk is damaged"):
        dataset.FLAG.compute()


def test_a_pickled_column_is_written_back_as_dask_ms_reads_it(strings):
    (dataset,) = xds_from_zarr(strings)
    names = dataset.NAME.values + "!"
    (strings / "MAIN/MAIN_0/.zmetadata").write_text("{}")
    dask.compute(xds_to_zarr(dataset.assign(NAME=("row", names), NEW=1), strings))

    assert xds_from_zarr(strings)[0].NAME.values.tolist() == names.tolist()
    chunk = numcodecs.Blosc().decode((strings / "MAIN/MAIN_0/NAME/0").read_bytes())
    assert pickle.loads(chunk).tolist() == names[:2].tolist()
    summary = json.loads((strings / "MAIN/MAIN_0/.zmetadata").read_bytes())["metadata"]
    assert {"NEW/.zarray", "POSITION/.zattrs"} <= summary.keys()


def test_a_pickled_column_takes_nothing_that_could_not_be_read_again(strings):
    (dataset,), before = xds_from_zarr(strings), files(strings)
    others = np.full(dataset.NAME.shape, Path("a"))
    with pytest.raises(UsageError, match="only strings"):
        xds_to_zarr(dataset.assign(NAME=("row", others)), strings)
    assert files(strings) == before


def test_a_store_runs_no_code(strings, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    group = strings / "MAIN/MAIN_0"
    (group / "NAME/0").write_bytes(numcodecs.Blosc().encode(pickle.dumps(Payload())))
    with pytest.raises(archiver.UntrustedError, match="mkdir"):
        xds_from_zarr(strings)[0].compute()

    (group / "POSITION/0.0").write_bytes(pickle.dumps(Payload()))
    metadata = json.loads((group / "POSITION/.zarray").read_bytes())
    (group / "POSITION/.zarray").write_text(json.dumps(metadata | {"compressor": {"id": "pickle"}}))
    for read in (xds_from_zarr, lambda _: archiver.foreign.read(group / "POSITION")):
        with pytest.raises(archiver.UntrustedError, match="codec 'pickle'"):
            read(strings)[0].compute()
    assert not (tmp_path / "ran").exists()
