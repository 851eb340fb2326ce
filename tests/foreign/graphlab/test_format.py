"""Stores of other sizes and mixes than the samples, and the forms that no sample has."""

import array
import datetime as dt
import struct
from random import Random

import numpy as np
import pandas as pd
import pytest

import archiver
from archiver.errors import UnsupportedVersionError
from archiver.foreign.graphlab import Image, SavedModel
from archiver.pickling.formats.graphlab import blocks, segments, streaming
from tests.foreign.graphlab import writer
from tests.foreign.graphlab.samples import cells, imported, tagged
from tests.foreign.graphlab.writer import Block, Id, u64, write_blocks, write_frame


def number(random):
    if random.random() < 0.3:
        return random.choice([0.0, -0.0, float("nan"), float("-inf"), 5e-324, 2.0**70])
    return random.uniform(-9, 9)


def text(random):
    return random.choice(["", "$dict", "café", "\0", "a\nb", f"k{random.randrange(10**6)}"])


def time(random, zones=(None, 0, -48, 22, 48)):
    moment = dt.datetime(2, 1, 1) + dt.timedelta(microseconds=random.randrange(3 * 10**17))
    zone = random.choice(zones)
    return (
        moment if zone is None else moment.replace(tzinfo=dt.timezone(zone * dt.timedelta(0, 900)))
    )


def vector(random):
    return array.array("d", [number(random) for _ in range(random.randrange(4))])


def ndarray(random):
    shape = [random.randint(0, 3) for _ in range(random.randint(1, 3))]
    values = np.arange(np.prod(shape), dtype=float).reshape(shape) / random.choice([1, 4])
    return values.transpose(random.sample(range(len(shape)), len(shape)))


def image(random):
    return Image(3, 2, 1, random.choice(["jpeg", "png", "raw"]), random.randbytes(6))


def nested(random, depth=2):
    makers = [number, text, time, vector, ndarray, image, lambda _: None, lambda _: -(2**63)]
    makers += [lambda _: b"\xff", listed, mapping] if depth else []
    make = random.choice(makers)
    return make(random, depth - 1) if make in (listed, mapping) else make(random)


def listed(random, depth=1):
    return [nested(random, depth) for _ in range(random.randrange(3))]


def mapping(random, depth=1):
    keys = random.sample(["a", "$float", "", 7, 1.5, None, b"\xfe", (1, "b")], random.randrange(3))
    return {key: nested(random, depth) for key in keys}


COLUMNS = {
    "float": (writer.FLOAT, number, "Float64"),
    "whole": (writer.FLOAT, lambda random: float(random.randint(-99, 99)), "Float64"),
    "text": (writer.STR, text, "string"),
    b"bytes \xe9": (writer.STR, lambda random: random.choice([*"abcdefgh", b"\xe9"]), None),
    "vector": (writer.VECTOR, vector, "object"),
    "list": (writer.LIST, listed, "object"),
    "dict": (writer.DICT, mapping, "object"),
    "naive": (writer.DATETIME, lambda random: time(random, [None]), "datetime64[us]"),
    "utc": (writer.DATETIME, lambda random: time(random, [0]), None),
    "one zone": (writer.DATETIME, lambda random: time(random, [-14]), None),
    "zones": (writer.DATETIME, time, None),
    "image": (writer.IMAGE, image, "object"),
    "ndarray": (writer.NDARRAY, ndarray, "object"),
    "mixed": (writer.MISSING, nested, "object"),
}


@pytest.mark.parametrize("seed", range(14))
def test_any_mix_of_columns_blocks_and_segments_loads_and_imports(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_BATCH_BYTES", 200_000)
    random, rows, columns = Random(seed), [0, 1, 2, 64, 65, 129, 300][seed % 7], {}
    for name, (code, make, _) in COLUMNS.items():
        missing = random.choice([0, 0, 0.1, 0.9, 1])
        values = [None if random.random() < missing else make(random) for _ in range(rows)]
        columns[name] = code, values
    old = write_frame(tmp_path / "old", columns, random)

    frame, converted = archiver.load(old), archiver.load(imported(old, tmp_path / "new"))

    assert list(frame) == list(converted) == list(columns)
    assert list(frame.dtypes) == list(converted.dtypes)
    for name, (_, values) in columns.items():
        assert tagged(cells(frame[name])) == tagged(cells(converted[name])) == tagged(values), name
        assert COLUMNS[name][2] in (None, str(frame[name].dtype))


@pytest.mark.parametrize("bits", [0, 1, 2, 3, 7, 8, 15, 16, 31, 33, 55, 56, 64])
def test_integers_of_every_width_mode_and_length(bits, tmp_path):
    random, wanted, found = Random(bits), [], []
    for rows in [*range(1, 18), 127, 128, 129, 256, 1000]:
        values = [random.choice([0, -1, 2**63 - 1, random.getrandbits(random.randrange(63))])]
        rises = random.random() < 0.5
        for _ in range(rows - 1):
            step = random.getrandbits(bits)
            values.append((values[-1 if rises else 0] + step + 2**63) % 2**64 - 2**63)
        wanted += values
        found.append(writer.block(writer.INT, values, random))

    frame = archiver.load(write_blocks(tmp_path, {"n": writer.INT}, [[found]], random))

    assert (str(frame["n"].dtype), frame["n"].tolist()) == ("Int64", wanted)


def one_block(folder, code, data, rows=1):
    return archiver.load(write_blocks(folder, {"c": code}, [[[Block(data, rows)]]]))["c"].tolist()


def test_examples_of_the_format_description(tmp_path):
    data = bytes.fromhex("0100 0c 3108 1032")  # Base 524, and the 4-bit fields 1, 2, 3.

    assert one_block(tmp_path, writer.INT, data, 3) == [525, 526, 527]


def test_oldest_forms_of_tags_and_times(tmp_path):
    old_time = struct.pack("<q", 86400)[:7] + struct.pack("<b", -7)
    data = b"\1\4" + u64(2) + b"\0skip" + u64(5) + b"\6skip" + old_time

    ((five, moment),) = one_block(tmp_path, writer.LIST, data)

    assert (five, moment.isoformat()) == (5, "1970-01-01T20:30:00-03:30")


def test_times_of_one_zone_get_its_dtype(tmp_path):
    times = [time(Random(n), [22]) for n in range(3)]

    frame = archiver.load(
        write_frame(tmp_path, {"t": (writer.DATETIME, [*times, None])}, Random(0))
    )

    assert str(frame["t"].dtype) == "datetime64[us, UTC+05:30]"
    assert cells(frame["t"]) == [*times, None]


def test_bits_of_a_nan_survive_an_import(tmp_path):
    bits = bytes.fromhex("0123000000 00f8ff")
    (nan,) = struct.unpack("<d", bits)
    columns = {"float": (writer.FLOAT, [nan]), "list": (writer.LIST, [[nan]])}
    old = write_frame(tmp_path / "old", columns, Random(0))

    frame = archiver.load(imported(old, tmp_path / "new"))

    assert struct.pack("<dd", frame["float"].array._data[0], frame["list"][0][0]) == bits * 2
    assert not frame["float"].isna()[0]


def test_long_repeated_string_is_held_once(tmp_path):
    rows, word = 2048, b"x" * (blocks._MOST_EXPANDED_BYTES // 1024)
    data = b"\1\2\1" + writer.varint(1) + writer.varint(len(word)) + word + bytes(2 * rows // 128)

    values = one_block(tmp_path, writer.STR, data, rows)

    assert values[0] == word.decode()
    assert len(values) == rows and len(set(map(id, values))) == 1


def test_names_lose_their_padding_unless_that_merges_them(tmp_path):
    def names(*written):
        columns = dict.fromkeys(written, (writer.INT, [1]))
        return list(archiver.load(write_frame(tmp_path, columns, Random(0))))

    assert names(" pad ", "[x]", "#=;") == ["pad", "[x]", "#=;"]
    assert names("a", "a ") == ["a", "a "]


def test_segment_name_may_choose_the_column(tmp_path):
    found = [[writer.block(writer.INT, [n], Random(0))] for n in (1, 2)]
    index = write_blocks(tmp_path, {"a": writer.INT, "b": writer.INT}, [found]) / "m_0.sidx"
    index.write_text(index.read_text().replace("m_0.0000", "m_0.0000:1"))

    assert archiver.load(tmp_path).to_dict("list") == {"a": [2], "b": [2]}


def test_first_version_of_the_format_is_named(tmp_path):
    write_frame(tmp_path, {"a": (writer.INT, [1])}, Random(0))
    (tmp_path / "m_0.sidx").write_text("[sarray]\nversion=1\n")

    with pytest.raises(UnsupportedVersionError, match=r"m_0\.sidx.*version 1"):
        archiver.load(tmp_path)


def test_blocks_that_straddle_pages_load_from_each_back_end(tmp_path, backend, monkeypatch):
    monkeypatch.setattr(segments, "_PAGE_BYTES", 3000)
    random = Random(0)
    values = [random.getrandbits(60) for _ in range(2000)]
    found = [writer.block(writer.INT, values[n : n + 250], random) for n in range(0, 2000, 250)]
    old = write_blocks(tmp_path / "old", {"n": writer.INT}, [[found]], random)
    for file in old.iterdir():
        backend.write(f"old/{file.name}", file.read_bytes())

    assert (
        archiver.load(backend.url("old"), storage_options=backend.options)["n"].tolist() == values
    )


def write_graph(folder, target_row=0):
    def edges(sources, targets, **more):
        return {"__dst_id": (writer.INT, targets), "__src_id": (writer.INT, sources), **more}

    frames = [
        {"__id": (writer.STR, ["a", b"\xff"])},
        {"size": (writer.INT, [5]), "__id": (writer.STR, ["c"])},
        edges([0, 0], [1, 1], key=(writer.STR, ["k", "k"])),
        edges([1], [target_row]),
        edges([], [], key=(writer.FLOAT, [])),
        edges([0], [0], key=(writer.STR, [None])),
    ]
    for number, columns in enumerate(frames):
        write_frame(folder, columns, Random(number), f"m_{number}")
    objects = b"GLSGRAPH" + u64(2, 2, 1, 3, 4) + b"\2"
    return writer.write_store(folder, "graph", [f"m_{n}" for n in range(6)], objects)


def test_graph_matches_columns_by_name_and_keeps_loops_and_parallel_edges(tmp_path):
    old = write_graph(tmp_path / "old")

    for graph in (archiver.load(old), archiver.load(imported(old, tmp_path / "new"))):
        network = graph.to_networkx()
        assert dict(network.nodes(data=True)) == {"a": {}, b"\xff": {}, "c": {"size": 5}}
        parallel = [("a", b"\xff", {"key": "k"})] * 2
        assert list(network.edges(data=True)) == [*parallel, (b"\xff", "c", {}), ("c", "c", {})]
        assert graph.edges["key"].dtype == "string"


@pytest.mark.parametrize("row", [1, -1, None])
def test_edge_to_no_vertex_is_refused(row, tmp_path):
    with pytest.raises(archiver.CorruptArchiveError, match=r"m_3\.000\d.*edge"):
        archiver.load(write_graph(tmp_path, row))


def test_model_that_was_written_in_python_keeps_its_folders(tmp_path):
    old = writer.write_archive(tmp_path / "old", [Id("Model", "m")])
    (old / "m" / "inner").mkdir(parents=True)
    (old / "m" / "inner" / "state").write_bytes(b"\0")

    (model,) = archiver.load(old)
    model.save(tmp_path / "out")

    assert model == SavedModel("", {"inner/state": b"\0"})
    assert (tmp_path / "out" / "inner" / "state").read_bytes() == b"\0"


def test_ids_that_protocol_0_printed(tmp_path):
    write_frame(tmp_path / "s", {"a": (writer.INT, [1])}, Random(0))
    stream = b"(P('SFrame', 's', 140L)\nP(None, None, 140L)\nP('SFrame', u's')\nl."

    first, again, other = archiver.load(writer.write_archive(tmp_path, stream))

    assert first is again and other is not first
    pd.testing.assert_frame_equal(first, other)
