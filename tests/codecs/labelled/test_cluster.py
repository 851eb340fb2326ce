"""Under a client, the workers write and read the parts."""

import json
import os
from functools import partial
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from distributed import get_worker

import archiver
from archiver.container.read.reader import ChunkReader
from archiver.container.write.unordered import UnorderedWriter
from archiver.storage.local import _FileSink
from tests.cluster import client  # noqa: F401
from tests.helpers import MIB

pytestmark = pytest.mark.usefixtures("client")

COUNT = 4 * MIB // 8
TOTAL = COUNT * (COUNT - 1) // 2


def numbers():
    return da.arange(COUNT, chunks=COUNT // 4)


def test_the_data_never_passes_through_the_caller(backend):
    url, key = backend.url("archive"), Ed25519PrivateKey.generate()
    dataset = xr.Dataset({"n": ("x", numbers().persist()), "odd": ("y", numbers()[1::2])})
    with mock.patch.object(UnorderedWriter, "write", side_effect=AssertionError):
        archiver.dump(dataset, url, sign_with=key, compression="zstd")
    loaded = archiver.load(url, signed_by=key.public_key())
    with mock.patch.object(ChunkReader, "_fetch", side_effect=AssertionError):
        assert loaded["n"].sum().compute() == TOTAL

    archiver.dump("something else", url)
    with pytest.raises(archiver.ArchiveChangedError):
        loaded["n"].sum().compute()


def test_what_only_the_caller_can_write_goes_through_it(tmp_path):
    archiver.dump([numbers(), numbers() + 1], tmp_path / "a.zip")
    assert [each.sum().compute() for each in archiver.load(tmp_path / "a.zip")] == [
        *(TOTAL, TOTAL + COUNT)
    ]
    archiver.dump(numbers(), url := f"memory://{tmp_path}")
    assert archiver.load(url).sum().compute(scheduler="sync") == TOTAL


def test_a_dump_may_itself_be_a_task(request, tmp_path):
    def job():
        # The only thread that may compute the blocks is the one that runs this.
        with dask.annotate(workers=[get_worker().address]):
            array = da.ones(4, chunks=2)
        with dask.config.set({"optimization.fuse.active": False}):
            archiver.dump(array, tmp_path)

    request.getfixturevalue("client").submit(job).result(timeout=120)
    assert archiver.load(tmp_path).sum().compute() == 4


def die_in_the_next_write(flag, block):
    if block[0] == COUNT // 2 and not flag.exists():
        flag.touch()
        _FileSink.finish = lambda self: os._exit(1)
    return block


def test_a_worker_that_dies_while_writing_costs_a_retry(tmp_path):
    flag, path = tmp_path / "died", tmp_path / "archive"
    array = numbers().map_blocks(partial(die_in_the_next_write, flag), meta=np.empty(0, int))
    archiver.dump(array, path)

    assert flag.exists() and archiver.load(path).sum().compute() == TOTAL
    parts = json.loads((path / "manifest.json").read_bytes())["layout"]["parts"]
    assert {file.relative_to(path).as_posix() for file in path.glob("*/*")} == dict(parts).keys()


def test_a_failure_on_a_worker_keeps_the_old_archive(tmp_path):
    archiver.dump("old", tmp_path)
    with pytest.raises(archiver.UnpicklableError, match="ZeroDivisionError"):
        archiver.dump(numbers().map_blocks(lambda _: 1 / 0, meta=np.empty(0)), tmp_path)
    assert archiver.load(tmp_path) == "old"
