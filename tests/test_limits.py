"""Past a limit, a dump and a load both refuse, and a load does so in little memory."""

import bz2
import io
import pickle
import struct
import zipfile
from collections import OrderedDict, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

import archiver
from archiver import limits
from archiver.checkpoints import Latest
from archiver.container.format import manifest
from fuzz import memory
from tests import expendable
from tests.helpers import forge_stream, forged_manifest, round_trip

DEPTH = limits.TUPLE_DEPTH.most
VALUES = limits.DEPTH.most // 10


def capped(path):
    expendable.run(load_and_drop, path)


def load_and_drop(path):
    archiver.load(path)


def lowered(monkeypatch, name, most):
    monkeypatch.setattr(limits, name, getattr(limits, name)._replace(most=most))


def chain(depth, link=lambda inner: (inner,)):
    """In a list, each link is pickled after the one that it holds, so pickle never recurses."""
    links = [link(None)]
    while len(links) < depth:
        links.append(link(links[-1]))
    return links


def repeated(start, link, count):
    """Return a stream in which `link` makes a value of the last, which is at memo index 0."""
    return b"\x80\x04]" + start + b"q\0a" + (link + b"q\0a") * count + b"."


SUBARRAY = b"carchiver.kinds\nnumpy_dtype\nh\0K\1\x85\x86\x85R"
HOLDING_ARRAY = (
    b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n\x85R"
    b"(K\1K\1\x85cnumpy\ndtype\nVO8\n\x85R\x89]h\0atb"
)
STREAMS = {
    "memo index": (b"Nr\xff\xff\xff\x7f.", "index of its memo"),
    "memo index as text": (b"Np2000000000\n.", "index of its memo"),
    "memo index after a frame's end": (
        b"\x80\x04\x95" + struct.pack("<Q", 3) + b"NM\0" + b"Kr\xff\xff\xff\x7f.",
        "index of its memo",
    ),
    "tuple as a key": (b"}N" + b"\x85" * 10**6 + b"Ns.", "tuples are nested"),
    "marked tuple in a set": (b"(" * 10**6 + b"t" * (10**6 - 1) + b"\x91.", "tuples are nested"),
    "tuple through the memo": (repeated(b"N", b"h\0N\x86", DEPTH + 1), "tuples are nested"),
    "tuple of a list": (
        repeated(b"N", b"cbuiltins\ntuple\n]h\0a\x85R", limits.DEPTH.most + 1),
        "values are nested",
    ),
    "slice": (repeated(b"N", b"cbuiltins\nslice\nh\0\x85R", 3 * DEPTH), "values are nested"),
    "dtype": (
        repeated(
            b"Vu1\n",
            SUBARRAY,
            VALUES + 1,
        ),
        "values are nested",
    ),
    "deque": (repeated(b"N", b"ccollections\ndeque\n)Rh\0a", VALUES + 2), "values are nested"),
    "defaultdict": (
        repeated(b"N", b"ccollections\ndefaultdict\n)RNh\0s", VALUES + 2),
        "values are nested",
    ),
    "array of objects": (repeated(b"N", HOLDING_ARRAY, VALUES + 2), "values are nested"),
    "long bytes": (b"\x8e" + struct.pack("<Q", 1 << 40) + b".", "cut short"),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_past_a_limit(name, tmp_path):
    stream, message = STREAMS[name]
    archiver.dump(None, tmp_path / "archive", durable=False)
    forge_stream(tmp_path / "archive", stream)
    (tmp_path / "plain").write_bytes(stream)
    for path in tmp_path.iterdir():
        with pytest.raises(archiver.CorruptArchiveError, match=message):
            capped(path)


def test_a_deep_key_in_a_pickle_of_python_2(tmp_path):
    (tmp_path / "a").write_bytes(b"U\1\xff}N" + b"\x85" * 10**6 + b"Ns.")
    with pytest.raises(archiver.CorruptArchiveError, match="tuples are nested"):
        capped(tmp_path / "a")


@pytest.mark.parametrize("beside", [None, range(1)])
def test_tuples_load_as_deep_as_they_are_dumped(beside):
    links, _ = round_trip([chain(DEPTH - 1), beside])
    assert all(outer[0] is inner for inner, outer in zip(links, links[1:]))  # noqa: RUF007
    assert len(round_trip([chain(DEPTH), beside])[0]) == DEPTH
    with pytest.raises(archiver.UnpicklableError, match="tuples are nested more than 10,000"):
        archiver.dumps([chain(DEPTH + 1), beside])


def test_lists_nest_without_a_limit():
    links = round_trip([chain(2 * DEPTH, lambda inner: ([inner],)), range(1)])[0]
    assert links[-1][0][0] is links[-2]


@pytest.mark.parametrize(
    "link",
    [
        lambda inner: SimpleNamespace(before=inner),
        lambda inner: OrderedDict(before=inner),
        lambda inner: defaultdict(list, before=[inner]),
    ],
)
def test_records_may_refer_to_the_one_before_without_a_limit(link):
    count = 2 * VALUES
    assert len(round_trip(chain(count, link))) == count


def test_a_manifest_that_is_too_large(tmp_path):
    archiver.dump(None, tmp_path / "a", durable=False)
    with open(tmp_path / "a" / "manifest.json", "r+b") as file:
        file.truncate(limits.MANIFEST_BYTES.most + 1)
    data = bytearray(memory.zipped({"manifest.json": b"{}"}, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, limits.MANIFEST_BYTES.most + 1)
    (tmp_path / "a.zip").write_bytes(data)
    for path in tmp_path.iterdir():
        with pytest.raises(archiver.CorruptArchiveError, match="manifest is larger"):
            capped(path)


def test_too_many_stores(tmp_path):
    stores = b'{"chunks":[]},' * (limits.STORES.most + 1)
    body = b'"format":"2.0","content":{"stores":[%s{}]}}' % stores
    (tmp_path / "manifest.json").write_bytes(manifest.seal(body))
    with pytest.raises(archiver.CorruptArchiveError, match="more than 4,000,000 stores"):
        capped(tmp_path)


@pytest.mark.parametrize(("name", "most"), [("STORES", 20), ("MANIFEST_BYTES", 6000)])
def test_a_dump_refuses_a_manifest_that_a_load_would(name, most, path, monkeypatch):
    arrays = [np.ones(3000) for _ in range(60)]
    too_large = archiver.dumps(arrays)
    lowered(monkeypatch, name, most)
    archiver.dump(arrays[:20], path, durable=False)

    with pytest.raises(archiver.UnpicklableError, match=r"limit.*several archives"):
        archiver.dump(arrays, path, durable=False)
    with pytest.raises(archiver.CorruptArchiveError, match=r"limit.*several archives"):
        archiver.loads(too_large)
    assert len(archiver.load(path)) == 20


def test_metadata_loads_as_deep_as_it_is_dumped(tmp_path):
    *_, deepest, too_deep = chain(limits.METADATA_DEPTH.most + 1, lambda inner: {"a": inner})
    archiver.dump(None, tmp_path, metadata=deepest, durable=False)
    with archiver.open(tmp_path) as archive:
        assert archive.metadata == deepest
    with pytest.raises(ValueError, match="100 levels"):
        archiver.dumps(None, metadata=too_deep)
    with forged_manifest(tmp_path) as record:
        record["content"]["metadata"] = too_deep
    with pytest.raises(archiver.CorruptArchiveError, match="100 levels"):
        archiver.open(tmp_path)


def test_object_arrays_share_one_allowance_of_unused_items(tmp_path, monkeypatch):
    wide = [np.empty(5000, object) for _ in range(2)]
    views = [view for each in wide for view in (each[:1], each[:: len(each) - 1])]
    archiver.dump(views, tmp_path, durable=False)
    with forged_manifest(tmp_path) as record:
        record["content"]["stores"][1]["meta"]["slots"] = limits.UNUSED_SLOTS.most
    with pytest.raises(archiver.CorruptArchiveError, match="items that are not saved"):
        capped(tmp_path)

    lowered(monkeypatch, "UNUSED_SLOTS", 6000)
    assert len(round_trip(views[:2])) == 2
    with pytest.raises(archiver.UnpicklableError, match="items that are not saved"):
        archiver.dumps(views)


def test_each_object_of_a_record_counts(tmp_path):
    archiver.dump(np.zeros(1, [("a", "O", 1000)]), tmp_path, durable=False)
    with forged_manifest(tmp_path) as record:
        record["content"]["views"][0]["shape"] = [1 << 20]
    with pytest.raises(archiver.CorruptArchiveError, match="items that are not saved"):
        capped(tmp_path)


def test_a_chunk_that_claims_to_inflate_too_far(tmp_path):
    archiver.dump(bytearray(8 << 20), tmp_path, compression="zstd:9", durable=False)
    capped(tmp_path)  # Nothing shrinks more than zeros do.
    with forged_manifest(tmp_path) as record:
        record["content"]["stores"][0]["chunks"] *= 200
        record["layout"]["stores"][0] = [[*record["layout"]["stores"][0][0][:2], 1, "zstd"]] * 200
    with pytest.raises(archiver.CorruptArchiveError, match="grow more than 32,768 times"):
        capped(tmp_path)


def test_a_compressed_file_that_inflates_too_far(tmp_path):
    (tmp_path / "a").write_bytes(bz2.compress(bytes(8 << 20)) * 20)
    with pytest.raises(archiver.CorruptArchiveError, match=r"32,768 times.*decompress it first"):
        capped(tmp_path / "a")


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_whose_method_has_no_bound(method):
    for files in (memory.unzipped(archiver.dumps(1)), {"a": pickle.dumps(1)}):
        with pytest.raises(archiver.CorruptArchiveError, match="Unzip it first"):
            archiver.load(io.BytesIO(memory.zipped(files, method)))


def test_more_than_there_is_memory_for(tmp_path):
    archiver.dump(bytes(8 << 20), tmp_path, compression="zstd", durable=False)
    with forged_manifest(tmp_path) as record:
        (place,) = record["layout"]["stores"][0]
        record["content"]["stores"][0]["chunks"] *= 200
        record["layout"]["stores"][0] *= 200
        record["layout"]["parts"][place[0]][1] *= 200
    with pytest.raises(archiver.ArchiveError, match="not enough memory") as caught:
        capped(tmp_path)
    assert isinstance(caught.value, MemoryError)


@pytest.mark.parametrize("background", [False, True])
def test_a_checkpoint_that_would_not_load_never_replaces_a_good_one(tmp_path, background):
    with archiver.Checkpoints(tmp_path, keep=Latest(1)) as checkpoints:
        checkpoints.save(1, "good")
        with pytest.raises(archiver.UnpicklableError, match="tuples are nested"):
            checkpoints.save(2, chain(DEPTH + 1), background=background)
        assert checkpoints.restore() == (1, "good")
