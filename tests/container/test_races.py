"""Writers and readers at once."""

import gc
import os
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import torch

import archiver
from archiver.container.format import chunk_codec
from tests.backends import on_azure_too
from tests.container.generations import generation, number_of


def write(place, numbers):
    for number in numbers:
        with suppress(archiver.ConflictError):
            place.dump(generation(number), durable=False)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_writers_and_a_reader(place):
    count = 4 if "://" in place.url else 50
    place.dump(generation(0))
    turns = [range(start, start + count) for start in (1000, 2000)]
    processes = place.backend.processes
    writers = [processes.Process(target=write, args=(place, numbers)) for numbers in turns]
    for writer in writers:
        writer.start()
    seen = set()
    while any(writer.is_alive() for writer in writers):
        seen.add(number_of(place.load()))

    assert [writer.exitcode for writer in writers] == [0, 0]
    assert seen <= {0, *turns[0], *turns[1]}
    assert number_of(place.load()) >= 1000
    if "://" not in place.url:
        place.dump(generation(0))
        assert len(place.backend.files()) == (6 if place.container == "directory" else 1)


def test_a_dump_leaves_a_living_writer_alone(place):
    with archiver.Pickler(place.url, storage_options=place.options) as slow:
        slow.dump(generation(1))
        place.dump(generation(2))
        assert number_of(place.load()) == 2
    assert number_of(place.load()) == 1


def test_a_writer_whose_part_was_taken_does_not_commit(backend):
    url, options = backend.url("run"), {"storage_options": backend.options}
    archiver.dump(generation(1), url, **options)
    before = backend.files()
    pickler = archiver.Pickler(url, **options)
    pickler.dump(generation(2))
    backend.remove(next(name for name in backend.files() if name not in before))

    with pytest.raises(archiver.ConflictError, match="nothing was committed"):
        pickler.close()
    assert backend.files() == before


@on_azure_too
def test_an_open_archive_never_reads_its_successor(place):
    place.dump(generation(1))
    with place.open() as archive:
        place.dump(generation(2))
        if place.container == "zip" and "://" not in place.url:
            assert number_of(archive.load()) == 1  # The open file outlives its name.
        else:
            with pytest.raises(archiver.ArchiveChangedError, match="replaced"):
                archive.load()


def mappings_under(path):
    with open("/proc/self/maps") as maps:
        return [line for line in maps if str(path) in line]


def test_a_mapped_object_can_be_changed_and_dumped_over_its_own_archive(path):
    archiver.dump({"array": np.arange(3e6), "tensor": torch.arange(3e6)}, path)
    descriptors = len(os.listdir("/proc/self/fd"))
    state = archiver.load(path, mmap=True)
    assert len(mappings_under(path)) == 2
    assert len(os.listdir("/proc/self/fd")) <= descriptors

    state["array"][0] = state["tensor"][0] = -1
    assert archiver.load(path)["array"][0] == archiver.load(path)["tensor"][0] == 0
    archiver.dump(state, path)

    for each in (state, archiver.load(path)):
        assert each["array"][[0, -1]].tolist() == each["tensor"][[0, -1]].tolist() == [-1, 3e6 - 1]
    del state
    gc.collect()
    assert not mappings_under(path)


@pytest.mark.parametrize("size", [1000, 3_000_000])
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("has_base", [False, True])
def test_an_array_that_changes_during_a_dump_matches_its_digests(path, size, compression, has_base):
    """The change comes at the worst moment: after each digest is taken, and before the write."""
    array, real = np.zeros(size), chunk_codec.DIGESTS[chunk_codec.FAST]
    state = {"array": array, "tensor": torch.from_numpy(array), "strided": array[::2]}
    archiver.dump({**state, "array": array + 0.5}, path, compression=compression, durable=False)

    def digest_and_change(data):
        digest = real(data)
        np.add(array, 1, out=array)
        return digest

    def change_and_write(fd, data, offset, write=os.pwrite):
        array[::1000] += 1
        return write(fd, data, offset)

    with (
        mock.patch.dict(chunk_codec.DIGESTS, {chunk_codec.FAST: digest_and_change}),
        mock.patch("os.pwrite", change_and_write),
    ):
        base = path if has_base else None
        archiver.dump(state, path, compression=compression, base=base, durable=False)
    loaded = archiver.load(path)["array"]
    assert loaded.shape == array.shape and loaded.min() >= 0 and loaded.max() < array[0]
