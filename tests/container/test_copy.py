"""Compression, and `archiver.copy`."""

import json

import numpy as np
import pytest
import torch
import zstandard

import archiver
from tests.fidelity.corpus import same
from tests.helpers import MIB, python


def sizes(path):
    with archiver.open(path) as archive:
        return [(store.nbytes, store.stored_nbytes) for store in archive.stores]


def test_compression_beats_plain_zstd_on_weights_and_never_grows_a_chunk(path):
    generator = np.random.default_rng(0)
    weights = torch.tensor(generator.normal(0, 0.02, MIB)).bfloat16()
    prices = generator.choice([9.99, 24.95, 100.1, 0.35], MIB)
    state = [generator.bytes(MIB), prices, weights]
    archiver.dump(state, path, compression="zstd")
    same(state, archiver.load(path, mmap=True))

    noise, few_values, normal = (stored for _, stored in sizes(path))
    assert noise == MIB
    assert few_values <= len(zstandard.compress(prices.tobytes(), 1))
    assert normal < 0.69 * weights.nbytes
    assert normal < 0.9 * len(zstandard.compress(weights.view(torch.uint8).numpy().tobytes(), 1))


def test_a_higher_level_is_smaller(tmp_path):
    text = " ".join(map(str, np.random.default_rng(0).zipf(1.5, 100_000))).encode()
    for level in (1, 12):
        archiver.dump(text, tmp_path / f"{level}", compression=f"zstd:{level}")
    assert sizes(tmp_path / "12")[0][1] < sizes(tmp_path / "1")[0][1]


STATE = {
    "large": np.arange(3.0 * MIB),
    "small": [np.full(2100, number) for number in range(50)],
    "objects": np.array([None, 1]),
}


def content_of(folder):
    return json.loads((folder / "manifest.json").read_text())["content"]


def test_to_a_zip_and_back_keeps_the_content_and_can_recompress(tmp_path):
    a, b, c, d = (tmp_path / name for name in ("a", "b.zip", "c", "d"))
    archiver.dump(STATE, a, metadata={"run": 1})
    archiver.copy(a, b, compression="zstd")
    archiver.copy(b, c)
    archiver.copy(c, d, compression=None)

    assert b.is_file()
    assert sum(stored for _, stored in sizes(b)) < 3 * MIB
    assert (sizes(c), sizes(d)) == (sizes(b), sizes(a))
    assert content_of(a) == content_of(c) == content_of(d)
    for each in (b, c, d):
        same(STATE, archiver.load(each))


def test_an_archive_can_be_compressed_in_place(path):
    archiver.dump(STATE, path)
    archiver.copy(path, path, compression="zstd")
    assert sizes(path)[0][1] < 3 * MIB
    same(STATE, archiver.load(path))


def test_copying_needs_no_trust_and_no_library(tmp_path):
    archiver.dump([torch.ones(MIB), lambda: 1], tmp_path / "a")
    script = """
        import sys, archiver
        archiver.copy("a", "b.zip")
        archiver.open("b.zip").verify()
        assert not {"torch", "numpy"} & set(sys.modules)
    """
    python(script, cwd=tmp_path)
    assert archiver.load(tmp_path / "b.zip", trusted=True)[1]() == 1


def test_a_damaged_source_leaves_the_target_as_it_was(tmp_path, path):
    archiver.dump(STATE, source := tmp_path / "source")
    part = max(source.rglob("*.bin"), key=lambda file: file.stat().st_size)
    part.write_bytes(part.read_bytes()[:-1] + b"!")
    archiver.dump("old", path)
    before = sorted(tmp_path.rglob("*"))

    with pytest.raises(archiver.CorruptArchiveError, match=r"source: .*\['large'\]"):
        archiver.copy(source, path)
    assert sorted(tmp_path.rglob("*")) == before
    assert archiver.load(path) == "old"
