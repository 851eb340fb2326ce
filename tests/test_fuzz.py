"""A short, seeded run of each fuzz target, without atheris. `scripts/fuzz` runs them for long."""

import io
import pickle

import numpy as np
import pyarrow as pa
import pytest

import archiver
from fuzz import memory
from fuzz.mutations import Mutator
from fuzz.targets import TARGETS
from tests import expendable
from tests.helpers import forged_manifest
from tests.pickling.test_trust import Reduces

ROUNDS = 250
SLOW = (
    "ls",
    "show",
    "diff",
    "export",
    "folder",
    "safetensors",
    "lazy",
    "filters",
    "jax",
    "profiles",
)
"""Each of their rounds takes long, so they get few rounds and seeds here."""


def run(name, seeds):
    target = TARGETS[name]
    memory.cap(1 << 40)  # On first use, libraries reserve much memory that they never touch.
    taken = sum(map(target.run, seeds))
    memory.cap(1 << 30)
    outcomes = []
    for number in range(24 if name in SLOW else ROUNDS):
        expendable.note(f"{name}, round {number}")
        outcomes.append(target.run(target.mutate(b"", Mutator(number), seeds)))
    return taken, outcomes


@pytest.mark.parametrize("name", TARGETS)
def test_only_an_archive_error_comes_out(name):
    seeds = [memory.pack(files) for files in TARGETS[name].seeds()]
    seeds = seeds[:: len(seeds) // 8 + 1] if name in SLOW else seeds
    taken, outcomes = expendable.run(run, name, seeds)
    assert taken > len(seeds) / (4 if name == "export" else 2)  # Most are not arrays or tables.
    assert any(outcomes) and not all(outcomes)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": ["a", 2**40]},
        {"shape": [2**40], "itemsize": [0]},
        {"shape": [10**400]},
        {"shape": 1},
        {"nbytes": -1},
        {"store": 1},
        {"dtype": [[]]},
    ],
)
def test_a_view_that_an_outline_could_not_show_is_refused(change, tmp_path):
    archiver.dump(np.ones(1), tmp_path, durable=False)
    with forged_manifest(tmp_path) as manifest:
        manifest["content"]["views"][0].update(change)
    with pytest.raises(archiver.CorruptArchiveError, match="view"):
        archiver.open(tmp_path)


def test_an_outline_passes_over_a_plain_array_of_impossible_size():
    make, args, (version, _, *rest) = np.ones(1).__reduce__()
    data = pickle.dumps(Reduces(make, args, (version, (10**5000,), *rest)))
    with archiver.open(io.BytesIO(data)) as archive:
        assert archive.outline().shape is None
        assert "_reconstruct" in repr(archive.outline())


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: pa.record_batch({"a": array})])
def test_an_empty_array_of_runs_is_valid_or_refused(wrap, tmp_path):
    runs = pa.StructArray.from_arrays([pa.RunEndEncodedArray.from_arrays([2], [1])], ["a"])
    archiver.dump(wrap(runs[:0]), tmp_path, durable=False)
    archiver.load(tmp_path).validate(full=True)
    with forged_manifest(tmp_path) as manifest:
        manifest["content"]["stores"][0]["meta"]["partitions"] = []
    with pytest.raises(archiver.CorruptArchiveError, match="no partition"):
        archiver.load(tmp_path)
