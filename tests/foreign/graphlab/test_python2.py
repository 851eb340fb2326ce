"""Streams as Python 2 wrote them, in a 1.0 directory and as plain files."""

import datetime as dt
import pickle
from random import Random

import numpy as np
import pytest

import archiver
from archiver.errors import UnsupportedVersionError
from tests.foreign.graphlab import writer
from tests.foreign.graphlab.samples import imported, tagged

pytestmark = pytest.mark.quick


def python2(*objects):
    """Pickle with one memo, with text and bytes both as Python 2's `str`, and NumPy 1's names."""

    class Pickler(pickle._Pickler):
        def save_string(self, value):
            data = writer.raw(value)
            self.write(pickle.BINSTRING + len(data).to_bytes(4, "little") + data)
            self.memoize(value)

        dispatch = {**pickle._Pickler.dispatch, str: save_string, bytes: save_string}

    pieces = []
    pickler = Pickler(type("File", (), {"write": pieces.append}), 2)
    for obj in objects:
        pickler.dump(obj)
    return b"".join(pieces).replace(b"numpy._core", b"numpy.core")


@pytest.fixture(params=["archive", "plain"])
def written(request, tmp_path):
    def write(stream):
        writer.write_archive(tmp_path, stream)
        (tmp_path / "plain.pkl").write_bytes(stream)
        return tmp_path if request.param == "archive" else tmp_path / "plain.pkl"

    return write


@pytest.mark.parametrize("trusted", [(), True])
@pytest.mark.parametrize(
    "raw", [b"\0\1", b"\xc3\xa9", b"\xff\xfe"], ids=["ascii", "utf8", "neither"]
)
def test_raw_data_stays_raw_whatever_it_looks_like(raw, trusted, written):
    moment = dt.datetime(2049, 1, 2, 3, 4, 5, int.from_bytes(raw, "big"))
    numbers = np.frombuffer(raw * 4, np.uint8)
    masked, times = np.ma.array(numbers, mask=[0, 1] * 4), np.array([7], "M8[s]")

    found = archiver.load(
        written(python2([moment, moment.time(), numbers, np.float64(2), masked, times])),
        trusted=trusted,
    )

    assert found[:2] == [moment, moment.time()]
    assert tagged(found[2]) == tagged(numbers)
    assert (type(found[3]), found[3], found[4].tolist()) == (np.float64, 2, masked.tolist())
    assert (found[5].dtype, found[5][0]) == (times.dtype, times[0])


def test_later_dump_with_bytes_still_sees_the_memo(written):
    shared = ["ascii"]

    with archiver.Unpickler(written(python2(shared, ["é", b"\xe9", shared]))) as unpickler:
        first, second = unpickler

    assert second == ["é", b"\xe9", ["ascii"]] and second[2] is first


HELPERS = [
    "sframe.util.cloudpickle",
    "graphlab.util.cloudpickle",
    "graphlab_util.cloudpickle",
    "turicreate.util._cloudpickle._cloudpickle_py27",
]


def builtin_type(module, name):
    return f"c{module}\n_builtin_type\n(S'{name}'\ntR".encode()


@pytest.mark.parametrize("trusted", [(), True])
@pytest.mark.parametrize("module", HELPERS)
def test_old_helper_names_data_types(module, trusted, written):
    number = builtin_type(module, "ComplexType") + b"(F1\nF2\ntR"
    stream = b"(" + number + builtin_type(module, "IntType") + b"l."

    assert archiver.load(written(stream), trusted=trusted) == [1 + 2j, int]


@pytest.mark.parametrize("trusted", [(), True])
@pytest.mark.parametrize("module", HELPERS)
def test_old_bytecode_is_named_and_the_data_beside_it_loads(module, trusted, written):
    code = builtin_type(module, "CodeType") + b"(I1\nS'|\\x00\\x00\\x83S'\ntR"
    function = f"c{module}\n_make_skel_func\n(".encode() + code + b"tR"
    path = written(b"(S'f'\n" + function + b"S'data'\n(I1\nld.")

    with pytest.raises(UnsupportedVersionError, match=r"bytecode of an old Python.*select="):
        archiver.load(path, trusted=trusted)
    assert archiver.load(path, trusted=trusted, select="data") == [1]


class Report:
    def __setstate__(self, state):
        self.total = int(state["rows"]["n"].sum())


def test_class_needs_trust_and_gets_a_real_frame_also_in_an_import(tmp_path):
    report = Report()
    report.rows = writer.Id("SFrame", "s")
    old = writer.write_archive(tmp_path / "old", {"report": report, "rows": report.rows})
    writer.write_frame(old / "s", {"n": (writer.INT, [1, 2])}, Random(0))

    with pytest.raises(archiver.UntrustedError) as refused:
        archiver.load(old)
    new = imported(old, tmp_path / "new", [Report])

    assert refused.value.names == archiver.open(old).untrusted() == [f"{__name__}.Report"]
    assert archiver.load(old, trusted=[Report])["report"].total == 3
    assert archiver.load(new, select="rows")["n"].tolist() == [1, 2]
    assert archiver.open(new).outline()["report"]["total"].value == 3


def test_old_stream_runs_nothing_without_trust(tmp_path):
    mark = tmp_path / "ran"
    old = writer.write_archive(tmp_path / "old", f"cos\nmkdir\n(S'{mark}'\ntR.".encode())

    with pytest.raises(archiver.UntrustedError, match=r"os\.mkdir"):
        archiver.load(old)

    assert not mark.exists()
