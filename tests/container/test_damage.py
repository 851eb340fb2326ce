"""Damage gives an error, or does no harm. It never gives a wrong object."""

import random

import numpy as np
import pytest

import archiver
from tests.backends import on_azure_too
from tests.container.generations import generation, number_of
from tests.fidelity.corpus import same


def flipped(data, position, bit):
    changed = bytearray(data)
    changed[position] ^= 1 << bit
    return bytes(changed)


def is_caught(original, load):
    try:
        loaded = load()
    except (archiver.CorruptArchiveError, archiver.UnsupportedVersionError):
        return True
    same(original, loaded)
    return False


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_flipped_bit_in_any_region_of_any_file(place, compression):
    original = {"large": np.random.default_rng(0).random(140_000), "small": np.arange(500), "n": 1}
    place.dump(original, compression=compression)
    choose, regions = random.Random(0), 6 if "://" in place.url else 40
    for name, data in place.snapshot().items():
        caught = 0
        edges = [len(data) * region // regions for region in range(regions + 1)]
        positions = {choose.randrange(a, b) for a, b in zip(edges, edges[1:]) if a < b}  # noqa: RUF007
        for position in sorted({0, len(data) - 1, *positions}):
            place.backend.write(name, flipped(data, position, choose.randrange(8)))
            caught += is_caught(original, place.load)
        place.backend.write(name, data)
        assert caught or name.endswith("/version")


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_flipped_bit_in_every_byte_of_a_zip(compression):
    original = {"array": np.arange(40.0), "text": "words"}
    data, choose = archiver.dumps(original, compression=compression), random.Random(0)
    damaged = [flipped(data, position, choose.randrange(8)) for position in range(len(data))]
    caught = [is_caught(original, lambda each=each: archiver.loads(each)) for each in damaged]
    assert sum(caught) > len(data) // 2


def test_a_zip_cut_at_any_length():
    data = archiver.dumps({"array": np.arange(40.0)})
    for length in range(len(data) - len("archiver")):
        with pytest.raises(archiver.CorruptArchiveError):
            archiver.loads(data[:length])


def test_a_truncated_file(place):
    place.dump(generation(1))
    for name, data in place.snapshot().items():
        if not name.endswith("/version"):
            for length in (0, len(data) // 2):
                place.backend.write(name, data[:length])
                with pytest.raises(archiver.CorruptArchiveError, match=r"empty|short|damaged"):
                    place.load()
            place.backend.write(name, data)


def largest_file(backend):
    return max(backend.files(), key=lambda name: len(backend.read(name)))


@on_azure_too
def test_a_missing_part_is_named_with_its_object(backend):
    url, options = backend.url("run"), {"storage_options": backend.options}
    archiver.dump({"model": {"weight": np.zeros(200_000)}, "step": np.arange(3)}, url, **options)
    backend.remove(largest_file(backend))

    with pytest.raises(archiver.CorruptArchiveError, match=r"is missing.*\['model'\]\['weight'\]"):
        archiver.load(url, **options)
    assert archiver.load(url, select="step", **options).tolist() == [0, 1, 2]


def test_a_missing_manifest_is_no_archive_and_can_be_dumped_to(backend):
    url, options = backend.url("run"), {"storage_options": backend.options}
    archiver.dump(generation(1), url, **options)
    backend.remove("run/manifest.json")

    with pytest.raises(archiver.ArchiveNotFoundError, match=r"no manifest\.json"):
        archiver.load(url, **options)
    archiver.dump(generation(2), url, **options)
    assert number_of(archiver.load(url, **options)) == 2


def test_verify_names_every_damaged_object_and_dumping_again_repairs(place):
    state = {name: np.full(200_000, ord(name), "u8") for name in "abc"}
    place.dump(state)
    with place.open() as archive:
        archive.verify()
    for name, data in place.snapshot().items():
        for letter in "ac":
            marker = state[letter][:4].tobytes()
            data = data.replace(marker, bytes(len(marker)), 1)
        place.backend.write(name, data)

    with place.open() as archive, pytest.raises(archiver.CorruptArchiveError) as caught:
        archive.verify()
    assert "affects ['a'], ['c'];" in str(caught.value)
    assert place.load(verify=False)["a"][0] == 0

    place.dump(state)
    same(state, place.load())


def test_the_stream_is_checked_even_without_verify(path):
    archiver.dump("original", path)
    for file in [path] if path.is_file() else path.rglob("pickle_archive"):
        file.write_bytes(file.read_bytes().replace(b"original", b"imposter"))
    with pytest.raises(archiver.CorruptArchiveError, match="digest"):
        archiver.load(path, verify=False)


def test_a_mapped_load_is_checked_too(path):
    archiver.dump(np.full(2 << 20, ord("x"), "u1"), path)
    for file in [path] if path.is_file() else path.rglob("*.bin"):
        file.write_bytes(file.read_bytes().replace(b"xxxxxxxx", b"xxxxxxxy", 1))
    with pytest.raises(archiver.CorruptArchiveError, match="digest"):
        archiver.load(path, mmap=True)
