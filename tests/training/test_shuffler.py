"""`tfds_orders.json` is what TensorFlow Datasets' own shuffler gave.

Releases 3.1.0 and 4.9.10 agree on all but the backslash cases, which are those of 3.1.0.
"""

import hashlib
import json
import os
import pickle
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from archiver.errors import StorageError, UsageError
from archiver.training import DuplicatedKeysError, Shuffler, get_bucket_number
from tests.helpers import MIB, python

CASES = json.loads(Path(__file__).with_name("tfds_orders.json").read_text())
both_ways = pytest.mark.parametrize("limit", [1 << 30, 0], ids=["in memory", "spilled"])


def decoded(value):
    return bytes.fromhex(value["bytes"]) if isinstance(value, dict) else value


def in_order(salt, keys):
    return sorted(keys, key=lambda key: hashlib.md5(f"{salt}{key}".encode()).digest())


@both_ways
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_order_is_that_of_tensorflow_datasets(case, limit, tmp_path):
    records = [(decoded(key), b"%d" % n) for n, key in enumerate(case["keys"])]
    random.Random(limit).shuffle(records)
    assert [get_bucket_number(int(h, 16), 1000) for h in case["hashes"]] == case["buckets"]
    with Shuffler(tmp_path, decoded(case["salt"]), memory_limit=limit) as shuffler:
        for record in records:
            shuffler.add(*record)
        assert shuffler.size == sum(len(data) for _, data in records)
        counts = Counter(case["buckets"])
        spilled = [counts[bucket] for bucket in range(1000)]
        assert shuffler.bucket_lengths == (spilled if records and not limit else [len(records)])
        for _ in range(2):
            seen, items = [], None
            try:
                seen.extend(map(int, shuffler))
            except DuplicatedKeysError as error:
                copy = pickle.loads(pickle.dumps(error))
                items = [int(copy.item1), int(copy.item2)]
            assert (seen, items) == (case["order"], case.get("error_items"))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("limit", [1 << 30, MIB], ids=["blocks in memory", "runs on disk"])
def test_many_records_of_uneven_sizes(limit, tmp_path):
    def data(key):
        return str(key).encode() * (key % 7)

    limit = min(limit, 4 * MIB)
    with Shuffler(tmp_path / "new" / "folder", "s", memory_limit=limit) as shuffler:
        for key in np.arange(40_000):
            shuffler.add(key, data(key))
        assert len(shuffler.bucket_lengths) == (1000 if limit == MIB else 1)
        expected = [data(key) for key in in_order("s", range(40_000))]
        assert list(zip(shuffler, shuffler)) == list(zip(expected, expected))


def test_buckets_and_records_that_are_larger_than_the_limit(tmp_path):
    keys = [key for key in range(4000) if not hashlib.md5(b"%d" % key).digest()[0]]
    with Shuffler(tmp_path, "", memory_limit=1000) as shuffler:
        for key in keys:
            shuffler.add(key, str(key).encode().ljust(MIB if key % 2 else 100_000))
        assert len(keys) > 10 and list(map(int, shuffler)) == in_order("", keys)


def test_one_key_for_more_than_fits_in_memory(tmp_path):
    with Shuffler(tmp_path, "", memory_limit=0) as shuffler:
        for number in range(6):
            shuffler.add("same", bytes([number]) * MIB)
        with pytest.raises(DuplicatedKeysError, match="key of its own") as caught:
            list(shuffler)
    assert caught.value.item1 != caught.value.item2 and len(caught.value.item1) == MIB


def test_the_limit_counts_more_than_the_payload(tmp_path):
    with Shuffler(tmp_path, "", memory_limit=100_000) as shuffler:
        for key in range(10_000):
            shuffler.add(key, b"")
        assert shuffler.size == 0 and len(shuffler.bucket_lengths) == 1000
        assert list(shuffler) == [b""] * 10_000


def test_misuse_is_refused_and_loses_nothing(tmp_path):
    with Shuffler(tmp_path, "") as shuffler:
        for key in (1.5, None, True, "\ud800", (1,)):
            with pytest.raises(UsageError, match="cannot be hashed"):
                shuffler.add(key, b"")
        for data in ("text", 1, None, bytearray(1)):
            with pytest.raises(UsageError, match="as bytes"):
                shuffler.add(1, data)
        shuffler.add(1, b"one")
        records = iter(shuffler)
        with pytest.raises(UsageError, match="iteration has begun"):
            shuffler.add(2, b"two")
        assert list(records) == [b"one"]
    with pytest.raises(UsageError, match="closed"):
        iter(shuffler)
    with pytest.raises(UsageError, match="memory_limit must be a whole number"):
        Shuffler(tmp_path, "", memory_limit="1G")
    with pytest.raises(UsageError, match="local folder"):
        Shuffler("memory://spill", "")
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="cannot make the folder"):
        Shuffler(tmp_path / "file" / "spill", "")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_few_files_bounded_memory_a_full_disk_and_no_torch(tmp_path):
    script = """
        import resource, signal, sys
        sys.modules["torch"] = None
        import archiver.training as training
        from archiver.errors import MissingLibraryError, StorageError
        from benchmarks.harness import MIB, peak_growth_mib

        def run(count, limit):
            failures = 0
            with training.Shuffler(sys.argv[1], "", memory_limit=limit) as shuffler:
                for key in range(count):
                    try:
                        shuffler.add(key, bytes(2000))
                    except StorageError as error:
                        assert "temporary file" in str(error)
                        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
                        failures += 1
                assert sum(map(len, shuffler)) == count * 2000
            return failures

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, -1))
        assert run(1000, 0) == 1
        assert (growth := peak_growth_mib(lambda: run(80_000, 32 * MIB))) < 48, growth
        assert training.slice_rows([3], 0, 1, 1) == [(0, 3)]
        try:
            training.BatchReader
        except MissingLibraryError as error:
            print(error)
    """
    assert "object-archiver[torch]" in python(script, tmp_path).stdout
