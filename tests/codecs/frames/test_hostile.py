"""Frame stores that pass their digests, and lie."""

import base64
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import archiver
from archiver import kinds
from tests.helpers import ROOT, digest, forge_stream, forged_manifest, python


def forge_bytes(folder, old, new):
    """Replace the first of some bytes in a raw archive's stores, and make the digests right."""
    with forged_manifest(folder) as manifest:
        layout = manifest["layout"]
        for store, places in zip(manifest["content"]["stores"], layout["stores"]):
            for chunk, (part, offset) in zip(store["chunks"], places):
                file = folder / layout["parts"][part][0]
                data = bytearray(file.read_bytes())
                if (at := data.find(old, offset, offset + chunk[0])) >= 0:
                    data[at : at + len(new)] = new
                    chunk[1] = digest(data[offset : offset + chunk[0]])
                    file.write_bytes(data)
                    return
    raise AssertionError("the bytes are not in the archive")


def assert_refused(folder, text):
    with archiver.open(folder) as archive:
        for read in (archive.load, lambda: archive.scan().read_all()):
            with pytest.raises(archiver.CorruptArchiveError, match=text) as caught:
                read()
            assert str(folder) in str(caught.value)


def i8(*numbers):
    return np.array(numbers, "i8").tobytes()


TEXT = ["abc", "defg", "hi"]
MAKERS = {
    "arrow": lambda: pa.table({"a": pa.array(TEXT, pa.large_string())}),
    "views": lambda: pa.table({"a": pa.array(TEXT, pa.string_view())}),
    "pandas": lambda: pd.DataFrame({"a": TEXT}),
    "objects": lambda: pd.DataFrame({"a": TEXT}, dtype=object),
    "polars": lambda: pl.DataFrame({"a": TEXT}),
}


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (i8(0, 3, 7, 9), i8(0, 3, 7, 2**40)),
        (i8(0, 3, 7, 9), i8(0, 2**40, 7, 9)),
        (i8(0, 3, 7, 9), i8(-8, 3, 7, 9)),
        (i8(0, 3, 7, 9), i8(0, 7, 3, 9)),
        (b"defg", b"d\xff"),
    ],
)
def test_bad_offsets_and_bad_text_are_refused(tmp_path, make, old, new):
    archiver.dump(MAKERS[make](), tmp_path, durable=False)
    forge_bytes(tmp_path, old, new)

    assert_refused(tmp_path, "Arrow data is invalid")


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.table, pl.from_pandas])
def test_code_without_a_category_is_refused(tmp_path, convert):
    frame = pd.DataFrame({"a": pd.Categorical(["a", "b", "c"] * 3)})
    archiver.dump(convert(frame), tmp_path)
    width = "u4" if convert is pl.from_pandas else "i1"
    forge_bytes(tmp_path, *(np.array([0, 1, code, 0], width).tobytes() for code in (2, 3)))

    assert_refused(tmp_path, "no category|out of bounds")


@pytest.mark.parametrize("make", [pa.table, pd.DataFrame, pl.DataFrame])
def test_rows_that_the_store_lacks_take_no_memory(tmp_path, make, either_read):
    archiver.dump(make({"a": [1.0, 2.0]}), tmp_path)
    with forged_manifest(tmp_path) as manifest:
        (partition,) = manifest["content"]["stores"][0]["meta"]["partitions"]
        partition.update(rows=2**40, cells=[[0, 2**40, 0, 2**43]])

    assert_refused(tmp_path, "its store")


def test_cells_that_overlap_cannot_multiply_a_store(tmp_path, either_read):
    archiver.dump(pa.table({"a": np.arange(1000)}), tmp_path)
    with forged_manifest(tmp_path) as manifest:
        manifest["content"]["stores"][0]["meta"]["partitions"] *= 1000

    assert_refused(tmp_path, "does not fit in its store")


class Trap(pa.ExtensionType):
    sprung = False

    def __init__(self):
        super().__init__(pa.int64(), "tests.trap")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, parameters):
        cls.sprung = True
        return cls()


@pytest.mark.parametrize("nested", [False, True])
def test_schema_cannot_run_a_registered_extension_type(tmp_path, nested):
    kinds = [pa.struct([("b", kind)]) if nested else kind for kind in (pa.int64(), Trap())]
    table = pa.table({"a": pa.nulls(1, kinds[0])})
    archiver.dump(table, tmp_path)
    with forged_manifest(tmp_path) as manifest:
        data = pa.schema([("a", kinds[1])]).serialize().to_pybytes()
        manifest["content"]["stores"][0]["meta"]["schema"] = base64.b64encode(data).decode()
    pa.register_extension_type(Trap())
    try:
        with archiver.open(tmp_path) as archive:
            assert archive.load().equals(table) and archive.scan().read_all().equals(table)
    finally:
        pa.unregister_extension_type("tests.trap")

    assert not Trap.sprung


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def _with_attribute(name):
    args = 0, {}, {}, Call(kinds.pandas_range, (0, 2, 1, None)), "name"
    return Call(
        kinds.pandas_series, args, ({}, {}, True, {name: 0}), None, None, kinds.pandas_state
    )


@pytest.mark.parametrize(
    "call",
    [
        Call(kinds.dateutil_zone, ("gettz", "/etc/passwd")),
        Call(kinds.dateutil_zone, ("gettz", "../../../etc/passwd")),
        Call(kinds.pytz_zone, ("../../../etc/passwd",)),
        Call(kinds.pandas_dtype, ("sparse", "object", None)),
        Call(kinds.arrow_extension, (dict, None, b"")),
        Call(kinds.arrow_table, (0,)),
        Call(kinds.polars_series, (0, [])),
        Call(kinds.pandas_series, (0, {}, {}, Call(kinds.pandas_range, (0, 9, 1, None)), None)),
        *map(_with_attribute, ["_mgr", "__array_interface__", "index"]),
    ],
)
def test_kind_refuses_arguments_that_no_dump_writes(tmp_path, call):
    archiver.dump(pd.Series([1, 2]), tmp_path)
    forge_stream(tmp_path, pickle.dumps(_with_attribute("source")))
    assert archiver.load(tmp_path).source == 0
    forge_stream(tmp_path, pickle.dumps(call))

    with pytest.raises(archiver.CorruptArchiveError, match="refuses it"):
        archiver.load(tmp_path)


def test_mutated_stores_are_refused_or_are_sound(tmp_path):
    """In a process of its own, because the failure that it looks for is a crash."""
    done = python(
        ROOT / "tests/codecs/frames/mutating.py", tmp_path, 0, 300, env={"RUST_BACKTRACE": "0"}
    )
    counts = json.loads(done.stdout)

    assert counts["refused"] > 150 and counts["sound"] > 150
