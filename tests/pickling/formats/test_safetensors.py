"""`archiver.open` and `load` take safetensors files, whole or in shards."""

import io
import json
import random
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import archiver
from tests.helpers import MIB, bytes_read

TENSORS = {
    "a.weight": torch.arange(12.0).reshape(3, 4).bfloat16(),
    "a.bias": torch.tensor([True, False]),
    "big": torch.arange(MIB),
    "empty": torch.ones(0, 3),
    "scalar": torch.tensor(2.5),
}
INDEX = "model.safetensors.index.json"


def sharded():
    """Return the files of a model in two shards."""
    places = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(TENSORS)}
    files = {INDEX: json.dumps({"metadata": {}, "weight_map": places}).encode()}
    for file in set(places.values()):
        tensors = {name: each for name, each in TENSORS.items() if places[name] == file}
        files[file] = safetensors.torch.save(tensors, {"format": "pt"})
    return files


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.quick
def test_a_file_has_the_interface_of_an_archive(tmp_path):
    safetensors.torch.save_file(TENSORS, path := tmp_path / "no suffix", {"note": "hello"})

    with bytes_read() as total, archiver.open(path) as archive:
        weight = archive.outline()["a.weight"]
        assert (weight.type, weight.dtype, weight.shape) == ("torch.Tensor", "bfloat16", (3, 4))
        assert (archive.metadata, archive.untrusted()) == ({"note": "hello"}, [])
        assert_same(archive.load(select="a.weight"), TENSORS["a.weight"])
        assert archive.lazy()["big"][5:7].tolist() == [5, 6]
        with pytest.raises(archiver.UsageError, match="safetensors file, with no stores"):
            archive.verify()

    assert total[0] < MIB
    for options in ({}, {"trusted": True}, {"mmap": True}):
        assert_same(archiver.load(path, **options), TENSORS)
    assert_same(archiver.loads(path.read_bytes()), TENSORS)


def test_shards_are_opened_by_their_index(backend):
    for name, data in sharded().items():
        backend.write(f"model/{name}", data)
    url, target = backend.url(f"model/{INDEX}"), {k: v.clone().zero_() for k, v in TENSORS.items()}

    with archiver.open(url) as archive:
        assert list(archive.outline()) == list(TENSORS)
        assert_same(archive.load(), TENSORS)
        big = archive.lazy("big")
    archiver.load_into(target, url)

    assert_same(target, TENSORS)
    assert big[[9, 2]].tolist() == [9, 2]
    backend.write("model/part-0.safetensors", safetensors.torch.save({"big": -TENSORS["big"]}))
    with pytest.raises(archiver.ArchiveChangedError):
        big[1]


def test_shards_may_be_links_as_in_the_cache_of_hugging_face(tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, (name, data) in enumerate(sharded().items()):
        (tmp_path / f"blobs/{number}").write_bytes(data)
        (tmp_path / name).symlink_to(f"blobs/{number}")

    assert_same(archiver.load(tmp_path / INDEX), TENSORS)
    with pytest.raises(archiver.ArchiveNotFoundError, match=f"name the file '{INDEX}'"):
        archiver.open(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("part-1.safetensors", None, "'part-1.safetensors' is missing"),
        ("part-1.safetensors", lambda data: data[:-1], "its tensors take"),
        ("part-1.safetensors", lambda data: b"", "part-1.safetensors"),
        ("part-1.safetensors", lambda data: sharded()["part-0.safetensors"], "another shard"),
        ("part-0.safetensors", lambda data: data.replace(b"[3,4]", b"[3,5]"), "takes 30 bytes"),
        (INDEX, lambda data: data.replace(b"part-1", b"../part-1"), "not a shard beside it"),
        (INDEX, lambda data: data.replace(b'"big"', b'"bog"'), "'bog' is in none of its shards"),
        (INDEX, lambda data: b'{"weight_map": 3}', "safetensors index"),
    ],
)
def test_a_faulty_model_is_explained(tmp_path, name, change, words):
    for file, data in sharded().items():
        if file != name or change:
            (tmp_path / file).write_bytes(change(data) if file == name else data)

    with pytest.raises(archiver.ArchiveError, match=words):
        archiver.open(tmp_path / INDEX)


@pytest.mark.parametrize("start", [b"PK", b"\x80\x04"])
def test_the_size_of_the_header_may_look_like_another_format(start):
    header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    data = start.ljust(8, b"\0") + header.ljust(int.from_bytes(start, "little")) + b"\7"

    assert archiver.loads(data)["w"].tolist() == [7]


def test_without_torch_the_tensors_are_numpy_arrays(tmp_path, monkeypatch):
    safetensors.torch.save_file(TENSORS, path := tmp_path / "model.safetensors")
    monkeypatch.setitem(sys.modules, "torch", None)

    with archiver.open(path) as archive:
        for name in TENSORS.keys() - {"a.weight"}:
            for found in (archive.load(select=name), archive.lazy(name).read()):
                np.testing.assert_array_equal(found, TENSORS[name].numpy(), strict=True)
        with pytest.raises(archiver.MissingLibraryError, match="torch"):
            archive.load(select="a.weight")


def test_a_mutated_header_is_read_or_raises_an_archive_error():
    whole, rng = safetensors.torch.save(TENSORS | {"big": torch.ones(2)}), random.Random(0)
    refused = 0
    for _ in range(400):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.choice(b'0189-[]{}",:.e ')
        try:
            with archiver.open(io.BytesIO(data)) as archive:
                assert_same({k: v.read() for k, v in archive.lazy().items()}, archive.load())
        except archiver.ArchiveError:
            refused += 1
    assert 200 < refused < 400
