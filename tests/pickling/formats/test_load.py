"""`archiver.load` on the files of torch.save and joblib, and on compressed pickles."""

import bz2
import copyreg
import gzip
import io
import lzma
import os
import pickle
import random
import zipfile
import zlib
from collections import OrderedDict
from functools import partial

import joblib
import numpy as np
import pyarrow as pa
import pytest
import torch
import zstandard
from sklearn.linear_model import LogisticRegression

import archiver
from tests.helpers import MIB, bytes_read, python

legacy_save = partial(torch.save, _use_new_zipfile_serialization=False)
TORCH_SAVES = [torch.save, legacy_save, partial(torch.save, pickle_protocol=4)]
TRUSTS = [(), True]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "saved"  # No suffix: only the content can tell.


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def tensors():
    base = torch.arange(24.0).reshape(4, 6)
    return OrderedDict(
        base=base,
        view=base[1:, ::2].t(),
        half=torch.randn(3).bfloat16(),
        tiny=torch.randn(3).to(torch.float8_e4m3fn),
        flag=torch.tensor(True),
        empty=torch.empty(0, 3),
        conjugate=torch.tensor([1 + 2j]).conj(),
        parameter=torch.nn.Parameter(torch.ones(2)),
    )


def arrays():
    return {
        "c": np.arange(12.0).reshape(3, 4),
        "fortran": np.asfortranarray(np.arange(6, dtype="i2").reshape(2, 3)),
        "swapped": np.arange(3, dtype=">u4"),
        "scalar": np.array(7),
        "empty": np.zeros((0, 2)),
        "text": np.array(["a", "bcd"]),
        "days": np.array(["2024-01-02"], "M8[D]"),
        "records": np.array([(1, 2.5)], [("a", "i1"), ("b", "f8")]),
        "objects": np.array([{"a": np.int64(1)}, None]),
        "mixed": np.array([(1, "x")], [("a", "i4"), ("b", "O")]),
        "large": np.arange(300_000),
    }


@pytest.mark.parametrize("trusted", TRUSTS)
@pytest.mark.parametrize("save", TORCH_SAVES)
def test_torch_files_load_with_their_sharing(file, save, trusted):
    saved = tensors()
    if save is legacy_save:
        del saved["tiny"]
    save({"model": saved, "sparse": torch.eye(3).to_sparse(), "tags": {"a"}}, file)

    loaded = archiver.load(file, trusted=trusted)

    assert loaded["tags"] == {"a"} and torch.equal(loaded["sparse"].to_dense(), torch.eye(3))
    assert type(loaded["model"]) is OrderedDict and list(loaded["model"]) == list(saved)
    for name, tensor in loaded["model"].items():
        torch.testing.assert_close(tensor, saved[name], rtol=0, atol=0, check_stride=True)
        assert (type(tensor), tensor.requires_grad) == (type(saved[name]), name == "parameter")
    loaded["model"]["base"][1, 0] = -1
    assert loaded["model"]["view"][0, 0] == -1


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
@pytest.mark.parametrize("save", TORCH_SAVES)
def test_a_whole_module_needs_its_classes_trusted(file, save):
    model = torch.nn.Linear(3, 2)
    save(model, file)

    with pytest.raises(archiver.UntrustedError) as caught:
        archiver.load(file)

    assert caught.value.names == ["torch.nn.modules.linear.Linear"]
    loaded = archiver.load(file, trusted=[torch.nn.Linear])
    assert torch.equal(loaded(torch.ones(3)), model(torch.ones(3)))


@pytest.mark.parametrize("trusted", TRUSTS)
@pytest.mark.parametrize(
    "options",
    [
        *({"protocol": protocol} for protocol in (0, 2, 3, 5)),
        *({"compress": method} for method in (0, 3, "gzip", "bz2", "lzma", "xz")),
    ],
    ids=str,
)
def test_joblib_files_load(file, options, trusted):
    saved = arrays()
    joblib.dump({"arrays": saved, "after": [1, "two"]}, file, **options)

    loaded = archiver.load(file, trusted=trusted)

    assert loaded["after"] == [1, "two"]
    for name, array in saved.items():
        found = loaded["arrays"][name]
        np.testing.assert_array_equal(found, array, strict=True)
        assert found.flags.writeable and found.flags.fnc == array.flags.fnc


@pytest.mark.parametrize("trusted", TRUSTS)
def test_a_joblib_array_may_come_late_in_the_file(file, trusted):
    joblib.dump([list(range(400_000)), np.arange(3)], file)

    numbers, array = archiver.load(file, trusted=trusted)

    assert numbers == list(range(400_000)) and array.tolist() == [0, 1, 2]


def test_joblib_files_load_while_an_extension_code_is_registered(file):
    joblib.dump([np.arange(3), "after"], file)
    copyreg.add_extension("decimal", "Decimal", 241)
    try:
        array, after = archiver.load(file)
    finally:
        copyreg.remove_extension("decimal", "Decimal", 241)

    assert (array.tolist(), after) == ([0, 1, 2], "after")


def test_a_fitted_estimator_loads_once_its_class_is_trusted(file):
    rows = np.arange(8.0).reshape(4, 2)
    model = LogisticRegression().fit(rows, ["a", "a", "b", "b"])
    joblib.dump(model, file, compress=True)

    with archiver.open(file) as opened:
        assert opened.untrusted() == ["sklearn.linear_model._logistic.LogisticRegression"]
    loaded = archiver.load(file, trusted=[LogisticRegression])

    np.testing.assert_array_equal(loaded.predict_proba(rows), model.predict_proba(rows))


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("frame.pkl", data)
    return buffer.getvalue()


def lz4(data):
    return pa.compress(data, "lz4", asbytes=True)


COMPRESSORS = [gzip.compress, zlib.compress, bz2.compress, lzma.compress, zstandard.compress]
COMPRESSORS += [lz4, zipped]


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_compressed_pickles_load_and_cut_ones_are_refused(compress):
    data = compress(pickle.dumps({"a": list(range(5000))}))

    assert archiver.loads(data) == {"a": list(range(5000))}
    with pytest.raises(archiver.CorruptArchiveError, match="cut short"):
        archiver.loads(data[:-3] if compress is not zipped else data[:-30])


def test_a_compressed_torch_file_or_archive_loads():
    torch.save(torch.ones(2), buffer := io.BytesIO())

    assert archiver.loads(gzip.compress(buffer.getvalue())).tolist() == [1, 1]
    assert archiver.loads(gzip.compress(archiver.dumps([1, 2]))) == [1, 2]


@pytest.mark.parametrize(
    "save",
    [
        *TORCH_SAVES,
        joblib.dump,
        lambda obj, file: joblib.dump(np.array([obj, None]), file),
        lambda obj, file: file.write_bytes(gzip.compress(pickle.dumps(obj))),
    ],
)
def test_nothing_runs_without_trust(file, tmp_path, save):
    save({"first": np.ones(2), "then": MakesFolder(tmp_path / "made")}, file)

    with pytest.raises(archiver.UntrustedError, match="mkdir"):
        archiver.load(file)

    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("save", [torch.save, legacy_save, joblib.dump])
def test_select_reads_one_array(file, save):
    make = np.full if save is joblib.dump else torch.full
    save({n: make((MIB,), float(n)) for n in range(8)}, file)

    with bytes_read() as total:
        assert archiver.load(file, select=5)[-1] == 5

    assert total[0] < file.stat().st_size / 3


@pytest.mark.parametrize("save", [torch.save, joblib.dump])
def test_mmap_maps_and_leaves_the_file_as_it_is(file, save):
    save(np.ones(MIB) if save is joblib.dump else torch.ones(MIB * 2), file)

    with bytes_read() as total:
        mapped = archiver.load(file, mmap=True)
    mapped[0] = 5

    assert total[0] < 2 * MIB and mapped[-1] == 1 and archiver.load(file)[0] == 1


def test_outlines_need_neither_torch_nor_numpy(tmp_path):
    torch.save({"w": torch.nn.Parameter(torch.ones(2, 3).bfloat16())}, tmp_path / "a")
    joblib.dump({"w": np.ones(4, "f4")}, tmp_path / "b")
    (tmp_path / "c").write_bytes(pickle.dumps({"w": np.ones(5, "i8")}))
    script = """
        import sys, archiver
        for path in sys.argv[1:]:
            print(archiver.open(path).outline()["w"])
        assert not {"torch", "numpy", "joblib"} & set(sys.modules)
    """

    assert python(script, *(tmp_path / name for name in "abc")).stdout.splitlines() == [
        "torch.nn.Parameter bfloat16 [2, 3] 12 B",
        "numpy.ndarray float32 [4] 16 B",
        "numpy.ndarray int64 [5] 40 B",
    ]


def test_a_flipped_bit_in_a_torch_zip_is_found(file):
    torch.save(torch.full((100,), 0x41, dtype=torch.uint8), file)
    file.write_bytes(file.read_bytes().replace(b"A" * 100, b"A" * 99 + b"C"))

    with pytest.raises(archiver.CorruptArchiveError, match=r"data/0 .* checksum"):
        archiver.load(file)
    assert archiver.load(file, verify=False)[-1] == 0x43


def test_tensors_from_a_gpu_go_where_device_says(file):
    legacy_save(torch.ones(2), file)
    file.write_bytes(file.read_bytes().replace(b"\3\0\0\0cpu", b"\7\0\0\0cuda:99"))

    with pytest.raises(archiver.ArchiveError, match='device="cpu"'):
        archiver.load(file)
    assert archiver.load(file, device="cpu").tolist() == [1, 1]


@pytest.mark.parametrize("save", [torch.save, legacy_save, joblib.dump])
def test_mutated_files_load_or_raise_an_archive_error(save):
    small = {name: array for name, array in arrays().items() if name != "large"}
    save(small if save is joblib.dump else tensors(), buffer := io.BytesIO())
    data, chance, refused = buffer.getvalue(), random.Random(5), 0
    for _ in range(400):
        mutated = bytearray(data[: chance.choice([len(data), chance.randrange(1, len(data))])])
        mutated[chance.randrange(len(mutated))] ^= 1 << chance.randrange(8)
        try:
            archiver.loads(mutated)
        except archiver.ArchiveError:
            refused += 1

    assert refused > 200
