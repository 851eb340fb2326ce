"""Files of older libraries load as their writers saw them. `write.sh` makes the samples."""

import bz2
import copyreg
import gzip
import io
import json
import pickle
import random
import shutil
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import archiver
from archiver import foreign
from archiver.codecs.core import table
from archiver.codecs.pandas import saving
from archiver.pickling.parse import old_names
from tests.pickling.formats.old.write import describe
from tests.pickling.test_trust import Reduces

DATA = Path(__file__).with_name("data")
APART = "joblib-0.9.4-py3.6"

pytestmark = pytest.mark.filterwarnings("ignore:numpy.core.numeric is deprecated")


def samples(*patterns):
    found = sorted(path for pattern in patterns for path in DATA.glob(pattern))
    assert found
    return pytest.mark.parametrize("path", found, ids=lambda path: path.name)


def check(value, path):
    stem = path.name.removesuffix(".gz").rpartition(".")[0]
    expected = json.loads(gzip.decompress((DATA / f"{stem}.json.gz").read_bytes()))
    assert json.loads(json.dumps(describe(value))) == expected


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "folder").mkdir()
    for path in DATA.glob(f"{APART}.*"):
        shutil.copy(path, tmp_path / "folder")
    return tmp_path / "folder"


@samples("numpy-*.?.gz", "joblib-*.pkl", "joblib-*.inline", "joblib-*.apart")
def test_old_numpy_and_joblib_files_need_no_trust(path):
    for trusted in ((), True):
        check(values := archiver.load(path, trusted=trusted), path)
    check(archiver.loads(archiver.dumps(archiver.load(path))), path)
    with archiver.open(path) as archive:
        assert archive.untrusted() == []
        assert tuple(archive.outline()["fortran"].shape) == (2, 3)
        assert np.array_equal(archive.load(select="fortran"), values["fortran"])


@pytest.mark.filterwarnings("ignore:TypedStorage", "ignore:Sparse", "ignore:.*quantized")
@samples("torch-*.pt")
def test_old_torch_files_need_trust_only_for_their_own_class(path, monkeypatch):
    tagged = type("Tagged", (torch.Tensor,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Tagged", tagged, raising=False)
    for trusted in ([tagged], True):
        check(archiver.load(path, trusted=trusted), path)


def test_each_old_name_leads_to_an_allowed_one():
    storages = {f"torch.storage.{name}" for name in table.TORCH_STORAGES}
    assert set(old_names._PRESENT.values()) <= {*table.ALLOWED, *storages}


def test_a_recarray_needs_no_trust_if_its_writer_never_imported_numpy_rec(monkeypatch):
    records = np.zeros(2, [("a", "i1")]).view(np.recarray)
    monkeypatch.delitem(sys.modules, "numpy.rec", raising=False)
    assert type(archiver.loads(archiver.dumps(records))) is np.recarray


@samples("pandas-*.?.gz")
def test_old_pandas_pickles_load_and_convert_to_archives_that_need_no_trust(path):
    with archiver.open(path) as archive:
        names = archive.untrusted()
    with pytest.raises(archiver.UntrustedError):
        archiver.load(path)
    for trusted in (names, True):
        check(values := archiver.load(path, trusted=trusted), path)
    check(archiver.loads(archiver.dumps(values)), path)


def test_a_zone_is_kept_in_a_timestamp_of_old_pandas_after_another_dump():
    zone = pd.Timestamp(0, tz="UTC").tz
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dump(zone)
    pickler.dump(Reduces(pd.Timestamp, (5, None, zone)))
    for name in (b"pandas._libs.tslibs.timestamps", b"pandas"):
        old = b"c%b\nTimestamp\n(I5\nN%btR." % (name, pickle.dumps(zone, 0)[:-1])
        assert archiver.loads(old, trusted=True) == pd.Timestamp(5, tz=zone)
    with archiver.Unpickler(io.BytesIO(file.getvalue()), trusted=True) as unpickler:
        assert list(unpickler) == [zone, pd.Timestamp(5, tz=zone)]


def test_an_old_series_that_release_1_0_converted_loads(monkeypatch):
    state = pd.Series([1, 2], name="a").__getstate__()
    state["name"], state["_metadata"] = state.pop("_name"), ["name"]
    old = Reduces(copyreg._reconstructor, (pd.Series, object, None), state)
    series, with_state = archiver.loads(pickle.dumps(old), trusted=True), saving._with_state

    def as_it_was(*args):
        reduced = with_state(*args)
        assert reduced[2][3] == {}
        reduced[2][3]["name"] = "a"
        return reduced

    series.attrs["unit"] = "m"
    monkeypatch.setattr(saving, "_with_state", as_it_was)
    pd.testing.assert_series_equal(archiver.loads(archiver.dumps(series)), series)


def test_the_files_of_joblibs_own_tests_load():
    found = (Path(joblib.__file__).parent / "test" / "data").glob("joblib_*")
    paths = [path for path in found if ".npy" not in path.name]
    assert len(paths) > 40
    for path in paths:
        for trusted in ((), True):
            values = archiver.load(path, trusted=trusted)
            assert list(map(type, values)) == [*[np.ndarray] * 3, bytes, np.matrix, str], path
            assert values[0].tolist() == values[1].tolist() == [0, 1, 2, 3, 4], path


@samples(f"{APART}.pkl", f"{APART}.apart")
def test_an_import_finds_the_files_beside_a_pickle(path):
    check(foreign.read(path), path)


def test_arrays_beside_a_pickle_can_be_mapped(folder):
    path = folder / f"{APART}.pkl"
    check(values := archiver.load(path, mmap=True), path)
    values["c"][:] = 0
    check(archiver.load(path), path)


@pytest.mark.parametrize("trusted", [(), True])
def test_a_file_beside_a_pickle_is_read_only_within_its_folder(folder, trusted):
    path, outside = folder / "m.pkl", folder.parent / "outside.npy"
    np.save(outside, np.arange(3))
    (folder / "link.npy").symlink_to(outside)
    template = (
        "cjoblib.numpy_pickle\nNDArrayWrapper\n)\x81(Vfilename\nV{}\n"
        "Vsubclass\ncnumpy\nndarray\ndb."
    )
    for name in ("../outside.npy", outside, "link.npy", "..", ""):
        path.write_bytes(template.format(name).encode("latin-1"))
        with pytest.raises(archiver.RefusedError, match="outside its folder"):
            archiver.load(path, trusted=trusted)
    path.write_bytes(template.format("absent.npy").encode("latin-1"))
    with pytest.raises(archiver.CorruptArchiveError, match=r"absent\.npy, which is missing"):
        archiver.load(path, trusted=trusted)
    with pytest.raises(archiver.UsageError, match=r"old joblib.*pass the path"):
        archiver.loads((folder / f"{APART}.pkl").read_bytes(), trusted=trusted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["pkl", "apart"])
def test_damaged_files_beside_a_pickle_give_archive_errors(folder, suffix):
    rng, refused = random.Random(0), 0
    for beside in sorted(folder.glob(f"{APART}.{suffix}_*")):
        whole = beside.read_bytes()
        beside.write_bytes(whole[:-3])
        if suffix == "pkl" or len(whole) > 29:  # An empty array's file is never opened.
            with pytest.raises(archiver.CorruptArchiveError):
                archiver.load(folder / f"{APART}.{suffix}")
        for _ in range(4):
            changed = bytearray(whole)
            changed[rng.randrange(len(whole))] = rng.randrange(256)
            beside.write_bytes(changed)
            try:
                archiver.load(folder / f"{APART}.{suffix}")
            except archiver.ArchiveError:
                refused += 1
        beside.write_bytes(whole)
    assert refused > 5


def each_of(data, **options):
    with archiver.Unpickler(io.BytesIO(data), **options) as unpickler:
        return [np.asarray(each).tolist() for each in unpickler]


@pytest.mark.parametrize("trusted", [(), True])
@pytest.mark.parametrize("methods", ["zlib", "gzip", "bz2", "lzma", "xz", "zlib xz gzip", "bz2 "])
def test_every_compressed_dump_in_one_file_loads(methods, trusted):
    file, values = io.BytesIO(), [0, np.arange(3), ["a", "a"], np.arange(4.0), np.ones(2, object)]
    names = methods.split(" ")
    for place, value in enumerate(values):
        method = names[min(place, len(names) - 1)]
        joblib.dump(value, file, compress=(method, 3) if method else 0)
    assert each_of(file.getvalue(), trusted=trusted) == [np.asarray(v).tolist() for v in values]


def test_other_joined_streams_load_and_a_cut_one_is_refused():
    pickles = [pickle.dumps(number) for number in range(3)]
    for codec in ("lz4", "zstd"):
        assert each_of(b"".join(pa.compress(p, codec, asbytes=True) for p in pickles)) == [0, 1, 2]
    assert each_of(b"\0\0".join(map(gzip.compress, pickles)) + b"\0") == [0, 1, 2]
    with pytest.raises(archiver.CorruptArchiveError):
        each_of(b"".join(map(bz2.compress, pickles))[:-5])


def test_bytes_after_a_compressed_text_never_become_rows(tmp_path):
    (tmp_path / "a.csv.bz2").write_bytes(bz2.compress(b"n\n1\n") + b"2\n")
    assert len(foreign.read(tmp_path / "a.csv.bz2")) == 1
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"n\n1\n") + b"2\n")
    with pytest.raises(archiver.CorruptArchiveError, match="other bytes follow"):
        foreign.read(tmp_path / "a.csv.gz")
