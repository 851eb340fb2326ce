"""Many small arrays share stores, and still load as the separate arrays that they were."""

import pickle

import numpy as np
import pytest

import archiver
from archiver import kinds
from tests.fidelity.corpus import same
from tests.helpers import forge_stream, forged_manifest, round_trip
from tests.pickling.test_trust import Reduces

CODES = ["f8", ">i4", "?", "c16", "M8[s]", "U3", "q", "V5", np.dtype("f4", metadata={"unit": "m"})]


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
        assert len(archive.stores) < 12
        assert archive.outline()[7].nbytes == 48
        same(arrays[47], archive.load(select=47))
        assert archive.lazy()[7][2:4].tolist() == [9, 10]
    target = [np.zeros(6) for _ in range(3)]
    archiver.load_into(target, tmp_path / "a", strict=False)
    assert target[2].tolist() == arrays[2].tolist()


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
    archiver.dump([np.ones(500) for _ in range(40)], tmp_path, durable=False)
    calls = [Reduces(kinds.numpy_array, (0, code)) for code in ("<i8", "<f8") * 500]
    forge_stream(tmp_path, pickle.dumps(calls))
    copies = {id(each) for each in archiver.load(tmp_path) if each.flags.owndata}
    assert len(copies) < 10
