"""Many small arrays or labels share stores, and still load as separate objects."""

import io
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import archiver
from archiver import kinds
from tests.fidelity.corpus import same
from tests.helpers import forge_stream, forged_manifest, python, round_trip
from tests.pickling.test_trust import Reduces
from tests.release.released_code import check_out_release

CODES = ["f8", ">i4", "?", "c16", "M8[s]", "U3", "q", "V5", np.dtype("f4", metadata={"unit": "m"})]
CODES += [np.dtype([("a", "i2"), ("b", "f4")])]


def small_arrays():
    arrays = [np.arange(n, n + 6).astype(code).copy() for code in CODES for n in range(40)]
    arrays += [np.array(1.5), np.ones((2, 3)), np.ones((2, 3), order="F"), np.ones(0)]
    arrays[3].flags.writeable = False
    return arrays


@pytest.mark.parametrize("trusted", [(), True])
def test_each_array_owns_its_memory_again(trusted, tmp_path):
    archiver.dump(arrays := small_arrays(), tmp_path / "a", durable=False)
    loaded = archiver.load(tmp_path / "a", trusted=trusted)
    same(arrays, loaded)
    assert all(each.flags.owndata for each in loaded if each.flags.c_contiguous)
    with archiver.open(tmp_path / "a") as archive:
        assert len(archive.stores) < 13
        assert archive.outline()[7].nbytes == 48
        same(arrays[47], archive.load(select=47))
        assert archive.lazy()[7][2:4].tolist() == [9, 10]
    target = [np.zeros(6) for _ in range(3)]
    archiver.load_into(target, tmp_path / "a", strict=False)
    assert target[2].tolist() == arrays[2].tolist()


def test_an_array_with_a_new_axis_holds_no_bytes_of_its_neighbours():
    arrays = [np.full(3, n)[None] for n in range(40)]
    data = archiver.dumps(arrays)
    same(arrays, loaded := archiver.loads(data))
    for each in (loaded[3], archiver.loads(data, select=3)):
        assert each.strides == arrays[3].strides and each.base.nbytes == each.nbytes


def test_arrays_that_share_memory_stay_out_of_packs():
    arrays = [np.full(4, n) for n in range(2000)]
    rows = list(np.arange(400).reshape(100, 4))
    loaded, loaded_rows, view, twice = round_trip((arrays, rows, arrays[5][1:], arrays[6]))
    view[0] = -1
    arrays[5][1] = -1
    assert np.array_equal(loaded, arrays) and np.array_equal(loaded_rows, rows)
    assert twice is loaded[6]


@pytest.mark.parametrize(
    "change",
    [{"offset": -8}, {"offset": 2**62}, {"shape": [10**6]}, {"strides": [4096]}, {"dtype": "|O"}],
)
def test_a_view_cannot_reach_outside_its_pack(change, tmp_path):
    archiver.dump([np.ones(4) for _ in range(40)], tmp_path, durable=False)
    with forged_manifest(tmp_path) as manifest:
        manifest["content"]["views"][3].update(change)
    with pytest.raises(archiver.CorruptArchiveError):
        archiver.load(tmp_path)


def test_a_stream_cannot_fill_memory_with_copies(tmp_path):
    archiver.dump([np.ones(500 + n) for n in range(40)], tmp_path, durable=False)
    calls = [Reduces(kinds.numpy_array, (0, code)) for code in ("<i8", "<f8") * 500]
    forge_stream(tmp_path, pickle.dumps(calls))
    copies = {id(each) for each in archiver.load(tmp_path) if each.flags.owndata}
    assert len(copies) < 20


def test_records_are_packed_without_the_fields_that_were_left_out():
    dtype = np.dtype([("a", "i2"), ("secret", "S6"), ("b", "f8"), ("c", "u1")], align=True)
    whole = [np.array([(n, b"hidden", 0.5, 1)] * 3, dtype) for n in range(80)]
    arrays = [*(each[["a", "b"]] for each in whole[:40]), *(each[["c"]] for each in whole[40:])]
    data = archiver.dumps(arrays)
    same(arrays, loaded := archiver.loads(data))
    assert b"hidden" not in data and all(each.flags.owndata for each in loaded)
    assert loaded[0].tobytes() == 3 * (bytes(8) + np.float64(0.5).tobytes() + bytes(8))
    with archiver.open(io.BytesIO(data)) as archive:
        assert len(archive.stores) == 2


def test_a_pack_is_freed_when_its_arrays_are_copied(tmp_path):
    archiver.dump([np.ones(2000) for _ in range(500)], tmp_path, durable=False)
    tracemalloc.start()
    try:
        size = sum(each.nbytes for each in archiver.load(tmp_path))
        assert tracemalloc.get_traced_memory()[1] < 1.5 * size
    finally:
        tracemalloc.stop()


def frames_with_equal_labels():
    labels = [["a", "b"], ["a", "b"], ["b", "a"], pd.Index(["a", "b"], dtype="string"), ["a", "b"]]
    frames = [pd.DataFrame([[n, 0.5]], columns=each) for n, each in enumerate(labels)]
    frames[-1].columns.name = "named"
    return frames


def test_equal_labels_share_a_store_and_load_apart():
    frames = frames_with_equal_labels()
    first, second, *_ = loaded = round_trip(frames)
    same(frames, loaded)
    first.columns.name = "changed"
    first.columns._values[0] = "changed"
    same(frames[1], second)


def test_the_first_release_reads_shared_stores(tmp_path):
    obj = small_arrays(), [np.float32(1.5), np.int64(2)], frames_with_equal_labels()
    archiver.dump(obj, tmp_path / "a", durable=False)
    script = """
        import archiver, pickle, sys
        assert not hasattr(archiver, "load_into")
        pickle.dump(archiver.load("a"), open("loaded.pkl", "wb"), 5)
    """
    python(script, cwd=check_out_release(tmp_path))
    same(pickle.loads(pickle.dumps(obj, 5)), pickle.loads((tmp_path / "loaded.pkl").read_bytes()))
