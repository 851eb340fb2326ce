"""The limit on objects lets equal records through, and refuses a bomb before it takes memory."""

import gzip
import os
import pickle
import subprocess
import sys
import warnings

import joblib
import numpy as np
import pytest
import zstandard

import archiver
from archiver import limits
from archiver.checkpoints import Checkpoints
from archiver.pickling.parse import object_limit
from fuzz import commands, memory
from tests import expendable
from tests.helpers import forge_stream
from tests.release.released_code import check_out_release

WRITE_EQUAL_VALUES = """
import archiver, datetime, decimal, collections, types
assert archiver.__version__ == "1.0.0"
kinds = {
    "instances": lambda: types.SimpleNamespace(x=0, y=0.5, name="a"),
    "dates": lambda: datetime.date(2020, 1, 1),
    "dicts": lambda: {"a": 1, "b": 0.5},
    "deques": collections.deque,
    "sets": set,
}
for name, make in kinds.items():
    archiver.dump([make() for _ in range(30_000)], name, compression="zstd", durable=False)
archiver.dump([None] * 1_000_000, "constants", compression="zstd", durable=False)
many = [types.SimpleNamespace(x=0) for _ in range(700_000)]
archiver.dump({"many": many}, "../many.zip", compression="zstd", durable=False)
"""


@pytest.fixture
def low_floor(monkeypatch):
    """Leave only the part of the limit that grows with the file, so that less data reaches it."""
    monkeypatch.setattr(limits, "OBJECTS", limits.OBJECTS._replace(most=1000))


def test_equal_values_that_the_first_release_compressed(tmp_path, request):
    (folder := tmp_path / "archives").mkdir()
    environment = {**os.environ, "PYTHONPATH": str(check_out_release(tmp_path))}
    script = [sys.executable, "-c", WRITE_EQUAL_VALUES]
    subprocess.run(script, cwd=folder, env=environment, check=True)
    assert (tmp_path / "many.zip").stat().st_size < 10_000
    with pytest.raises(archiver.RefusedError):
        archiver.load(tmp_path / "many.zip", max_objects=limits.OBJECTS.most)
    assert len(archiver.load(tmp_path / "many.zip")["many"]) == 700_000
    request.getfixturevalue("low_floor")
    assert sorted(len(archiver.load(path)) for path in folder.iterdir()) == [30_000] * 5 + [10**6]


def refusal(path):
    with pytest.raises(archiver.RefusedError) as caught:
        archiver.load(path)
    return str(caught.value)


def test_a_bomb_whose_limit_is_above_the_memory_to_spare(tmp_path):
    """Padding raises its limit to gigabytes, so only a count that comes first can refuse it."""
    padding = pickle.dumps(np.random.default_rng(0).bytes(4000), 3)[2:-1]
    (tmp_path / "a").write_bytes(zstandard.compress(b"\x80\4(" + padding + b"\x8f" * 10**7 + b"l."))
    assert "max_objects=, or trusted=True" in expendable.run(refusal, tmp_path / "a")


def test_a_stream_that_does_not_fit_in_memory_is_not_called_damaged(tmp_path):
    archiver.dump(None, tmp_path / "a", durable=False)
    forge_stream(tmp_path / "a", b"\x80\4(" + b"\x8f" * 10**6 + b"l.")
    with pytest.raises(archiver.OutOfMemoryError):
        expendable.run(load_in_little_memory, tmp_path / "a")


def load_in_little_memory(path):
    memory.cap(50 << 20)
    try:
        archiver.load(path, select=0)
    finally:
        memory.cap(1 << 30)


def test_a_dump_warns_if_a_load_would_not_fit_in_memory(tmp_path, low_floor, monkeypatch):
    value = {"sets": [set() for _ in range(100_000)], "text": "R" * 10**6}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        monkeypatch.setattr(object_limit, "_memory_bytes", lambda: 40 << 20)
        archiver.dump(value, tmp_path / "a", compression="zstd", durable=False)
        assert archiver.load(tmp_path / "a") == value
        monkeypatch.setattr(object_limit, "_memory_bytes", lambda: 20 << 20)
        archiver.dump(value, tmp_path / "b", durable=False)
        assert archiver.load(tmp_path / "b") == value
    with pytest.warns(UserWarning, match="is saved.*max_objects= or with trusted=True") as caught:
        archiver.dump(value, tmp_path / "c", compression="zstd", durable=False)
    assert caught[0].filename == __file__
    assert "327,680 objects" in refusal(tmp_path / "c")


def test_every_reader_can_pass_the_limit(tmp_path, monkeypatch):
    state = {"lists": [[] for _ in range(5000)], "w": np.ones(3)}
    with Checkpoints(tmp_path / "run") as run:
        run.save(1, state)
    path, target = run.path(1), {"w": np.zeros(3)}

    def opened(trusted=(), **options):
        with archiver.open(path, **options) as archive:
            return archive.load(select="lists", trusted=trusted)

    def unpickled(**options):
        with archiver.Unpickler(path, select="lists", **options) as unpickler:
            return unpickler.load()

    readers = [
        lambda **options: archiver.load(path, **options),
        lambda **options: archiver.load(path, select="lists", **options),
        lambda **options: archiver.load(path, placeholders=True, **options),
        lambda **options: archiver.load_into(target, path, strict=False, **options),
        opened,
        unpickled,
    ]
    restorers = [
        lambda **options: Checkpoints(tmp_path / "run").restore(**options),
        lambda **options: Checkpoints(tmp_path / "run").restore_into(target, **options),
    ]
    monkeypatch.setenv("ARCHIVER_MAX_OBJECTS", "1000")
    for read in [*readers, *restorers]:
        with pytest.raises(archiver.RefusedError, match=r"\$ARCHIVER_MAX_OBJECTS"):
            read()
        assert read(trusted=True) is not None
    assert all(read(max_objects=10_000) is not None for read in readers)
    monkeypatch.setenv("ARCHIVER_MAX_OBJECTS", "10000")
    assert all(read() is not None for read in [*readers, *restorers])
    commands.run("ls", path)


def test_the_arrays_in_a_file_of_joblib_are_not_taken_for_opcodes(tmp_path):
    joblib.dump(["a" * 70_000, np.full(10**6, ord("R"), "u1")], tmp_path / "a")
    data = gzip.compress((tmp_path / "a").read_bytes())
    assert len(archiver.loads(data, max_objects=5_000_000)[1]) == 10**6
