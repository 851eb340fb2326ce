import io
import shutil
import threading
import zipfile
from decimal import Decimal

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import archiver
from archiver.codecs.arrays import blocks
from tests.helpers import MIB, archive_bytes, bytes_read, forged_manifest, round_trip

VALUES = np.arange(60.0).reshape(6, 10)
BIG = np.arange(4 * MIB // 8, dtype=np.float64)


class Station:
    def __init__(self, name):
        self.name = name


def uneven():
    return da.from_array(VALUES, ((1, 0, 5), (7, 3)))


def same(loaded, original):
    assert type(loaded) is da.Array
    assert (loaded.chunks, loaded.dtype) == (original.chunks, original.dtype)
    found, expected = loaded.compute(), original.compute()
    assert type(found) is type(expected) and found.dtype == expected.dtype
    assert repr(found.tolist()) == repr(expected.tolist())


def test_arrays_load_lazily_with_their_chunks_on_every_back_end(place):
    big = da.from_array(BIG, MIB // 4)
    place.dump({"lazy": uneven(), "big": big, "eager": VALUES})

    loaded = place.load()
    same(loaded["lazy"], uneven())
    assert type(loaded["eager"]) is np.ndarray and loaded["big"].chunks == big.chunks
    assert np.array_equal(loaded["big"].compute(), BIG)

    place.dump({"lazy": loaded["lazy"] + 1})  # Read from the archive that it replaces.
    same(place.load()["lazy"], uneven() + 1)
    with pytest.raises(archiver.ArchiveChangedError, match="replaced or removed"):
        loaded["lazy"].compute()


ARRAYS = {
    "scalar": lambda: uneven().sum(),
    "empty": lambda: da.zeros((0, 3), chunks=2),
    "broadcast": lambda: da.ones((4, 4), dtype=bool, chunks=3),
    "transposed": lambda: uneven().T,
    "big-endian": lambda: da.from_array(VALUES.astype(">i2"), -1),
    "times": lambda: da.from_array(np.array(["2020", "NaT", "1969"], "M8[ms]"), 2),
    "text": lambda: da.from_array(np.array(["a", "bcd", ""]), 2),
    "records": lambda: da.from_array(np.array([(1, 2.5)] * 3, "i1,f8"), 2),
    "objects": lambda: da.from_array(np.array(["é", None, Decimal(1)], object), 2),
    "masked": lambda: da.ma.masked_greater(uneven(), 40),
    "wrong dtype": lambda: uneven().map_blocks(np.int16, dtype=float),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_any_block_comes_back_exactly(name, tmp_path):
    archiver.dump(ARRAYS[name](), tmp_path / "a", compression="zstd", durable=False)
    same(archiver.load(tmp_path / "a"), ARRAYS[name]())


@pytest.mark.parametrize(
    ("value", "shape", "dtype"),
    [(1.5, (), int), ([1.5, 2.0], (2,), int), ("a", (), object), ([1, 2], (), object)],
)
def test_a_block_that_is_no_array_keeps_its_values(value, shape, dtype):
    array = da.from_delayed(dask.delayed(lambda: value)(), shape, dtype)
    found = round_trip(array).to_delayed().item().compute()
    assert (found.tolist() if shape else found) == value
    assert isinstance(found, np.ndarray) == bool(shape)


def test_unknown_chunks_load_as_the_sizes_that_they_had():
    array = da.arange(10, chunks=4)
    loaded = round_trip(array[(array > 4) & (array != 7)])
    assert loaded.chunks == ((0, 2, 2),) and loaded.compute().tolist() == [5, 6, 8, 9]


def test_the_values_are_saved_and_not_the_graph(tmp_path):
    source = tmp_path / "source.npy"
    np.save(source, VALUES)
    array = da.from_delayed(dask.delayed(np.load)(source), VALUES.shape, float)
    archiver.dump(array[:2], tmp_path / "a")
    source.unlink()

    assert np.array_equal(archiver.load(tmp_path / "a").compute(), VALUES[:2])
    assert b"source.npy" not in archive_bytes(tmp_path / "a")


def test_shared_work_is_done_once_and_a_repeated_array_is_stored_once(path):
    calls = []
    shared = uneven().map_blocks(lambda block: calls.append(1) or block, meta=VALUES)
    archiver.dump([shared + 1, {"twice": shared * 2}, shared, shared, shared.copy()], path)

    loaded = archiver.load(path)
    assert len(calls) == shared.npartitions and loaded[2] is loaded[3]
    same(loaded[1]["twice"], uneven() * 2)
    with archiver.open(path) as archive:
        assert len(archive.stores) == 3
        assert (archive.outline()[0].shape, archive.outline()[0].nbytes) == ((6, 10), 480)


def test_only_the_blocks_that_are_computed_are_read(path):
    archiver.dump(da.from_array(BIG, MIB // 8), path)
    with bytes_read() as total:
        array = archiver.load(path)
        assert total[0] < MIB // 4
        assert array[-1].compute() == BIG[-1]
    assert MIB < total[0] < 1.5 * MIB


def test_a_block_that_is_kept_is_never_read_into_again(tmp_path):
    archiver.dump(da.from_array(BIG, MIB // 8), tmp_path, durable=False)
    array, kept = archiver.load(tmp_path), []
    for block in array.to_delayed():
        kept.append(block.compute(scheduler="sync")[5:].reshape(-1, 1)[:1].T)
        assert array.sum().compute(scheduler="sync") == BIG.sum()
    assert [each.item() for each in kept] == BIG[5 :: MIB // 8].tolist()


def test_damage_is_found_in_the_block_that_is_read(path):
    archiver.dump({"a": da.from_array(BIG, MIB // 8)}, path)
    array, marker = archiver.load(path)["a"], BIG[1000:1002].tobytes()
    files = [path] if path.is_file() else path.glob("*/*.bin")
    (file,) = [file for file in files if marker in file.read_bytes()]
    file.write_bytes(file.read_bytes().replace(marker, bytes(16)))

    assert array[-1].compute() == BIG[-1]
    with pytest.raises(archiver.CorruptArchiveError, match="fails its digest"):
        array[0].compute()
    assert archiver.load(path, verify=False)["a"][1000].compute() == 0


def test_a_removed_or_replaced_archive_raises_even_unverified(path):
    archiver.dump(uneven(), path)
    array = archiver.load(path, verify=False)
    archiver.dump(uneven() + 1, path)
    with pytest.raises(archiver.ArchiveChangedError):
        array.compute()
    array = archiver.load(path)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(archiver.ArchiveChangedError):
        array.compute()


def test_an_array_outlives_its_file_object_and_reads_a_deflated_zip(tmp_path):
    with io.BytesIO() as file:
        archiver.dump(uneven(), file)
        file.seek(0)
        array = archiver.load(file)
        with (
            zipfile.ZipFile(file) as old,
            zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for name in old.namelist():
                new.writestr(f"top/{name}", old.read(name))
    same(array, uneven())
    same(archiver.load(tmp_path / "a.zip"), uneven())


def test_objects_in_blocks_need_the_callers_trust(path):
    archiver.dump(da.from_array(np.array([Station("a"), Station("b")]), 1), path)
    with archiver.open(path) as archive:
        assert archive.untrusted() == [f"{__name__}.Station"]
    with pytest.raises(archiver.UntrustedError, match="Station"):
        archiver.load(path)
    assert archiver.load(path, trusted=[Station]).compute()[1].name == "b"
    if path.is_dir():
        with forged_manifest(path) as manifest:
            del manifest["content"]["views"][0]["names"]
        with pytest.raises(archiver.UntrustedError, match="Station"):
            archiver.load(path).compute()


def failing(block):
    if block.size and block.max() == VALUES.max():
        raise ZeroDivisionError("no luck")
    return block


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (failing, "computing it failed: ZeroDivisionError"),
        (lambda block: block[:, :1], "its chunks say"),
        (lambda block: np.full(block.shape, threading.Lock()), "in block .* cannot save the lock"),
    ],
)
def test_a_failed_graph_keeps_the_old_archive(function, message, path):
    archiver.dump("old", path)
    before = sorted(path.parent.rglob("*"))
    with pytest.raises(archiver.UnpicklableError, match=message):
        archiver.dump(uneven().map_blocks(function, meta=VALUES), path)
    assert archiver.load(path) == "old" and sorted(path.parent.rglob("*")) == before


def test_progress_several_dumps_and_a_copy(path, tmp_path):
    reports = []
    with archiver.Pickler(path, progress=lambda *both: reports.append(both)) as pickler:
        pickler.dump([VALUES, uneven()])
        pickler.dump(da.from_array(BIG, MIB // 8))
    assert reports[-1][0] == reports[-1][1] > BIG.nbytes
    archiver.copy(path, tmp_path / "copy", compression="zstd")
    with archiver.Unpickler(tmp_path / "copy") as unpickler:
        first, second = unpickler
    same(first[1], uneven())
    assert np.array_equal(first[0], VALUES) and np.array_equal(second.compute(), BIG)


def test_checkpoints_take_lazy_arrays_and_reuse_unchanged_blocks(tmp_path):
    array, checkpoints = da.from_array(BIG, MIB // 8), archiver.Checkpoints(tmp_path / "run")
    checkpoints.save(1, {"a": array}, background=True).result()
    array[0] = -1
    archiver.dump({"a": array}, tmp_path / "next", base=checkpoints.path(1))

    links = sorted(part.stat().st_nlink for part in tmp_path.glob("next/*/*.bin"))
    assert links == [1, 2, 2, 2]
    assert np.array_equal(archiver.load(tmp_path / "next")["a"].compute(), array.compute())


@pytest.mark.parametrize(
    "change",
    [
        {"grid": [[1, 0, 5], [7, 4]]},
        {"grid": [[5, 0, 1], [7, 3]]},
        {"grid": [[7, 0, -1], [7, 3]]},
        {"grid": [[0] * 10_000 + [6], [0] * 10_000 + [10]]},
        {"counts": [2, 0, 0, 0, 1, 1]},
        {"counts": None},
        {"nested": [0]},
        {"version": 2},
    ],
)
def test_a_forged_grid_is_refused(change, tmp_path):
    archiver.dump(uneven(), tmp_path, durable=False)
    with forged_manifest(tmp_path) as manifest:
        manifest["content"]["stores"][0]["meta"].update(change)
    error = (
        archiver.UnsupportedVersionError if "version" in change else archiver.CorruptArchiveError
    )
    with pytest.raises(error):
        archiver.load(tmp_path).compute()


def test_raw_bytes_never_become_objects(tmp_path):
    archiver.dump(uneven(), tmp_path, durable=False)
    with forged_manifest(tmp_path) as manifest:
        manifest["content"]["views"][0]["dtype"] = "|O"
    with pytest.raises(archiver.CorruptArchiveError, match="raw bytes"):
        archiver.load(tmp_path)


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=3).map(tuple), max_size=3),
    st.sampled_from([1, 6, 40, MIB]),
)
def test_any_grid_loads_and_exports_in_row_major_order(tmp_path_factory, chunks, window):
    from archiver.foreign import exporting
    from archiver.pickling.load.contents import Contents
    from archiver.tree.selection import find

    folder, shape = tmp_path_factory.mktemp("grid"), [*map(sum, chunks)]
    values = np.arange(np.prod(shape), dtype="<u2").reshape(shape)
    archiver.dump(da.from_array(values, tuple(chunks)), folder / "a", durable=False)
    same(archiver.load(folder / "a"), da.from_array(values, tuple(chunks)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_WINDOW_BYTES", window)
        exporting.write(find(Contents(folder / "a", None), ()), folder / "a.npy")
    assert np.array_equal(np.load(folder / "a.npy"), values)
