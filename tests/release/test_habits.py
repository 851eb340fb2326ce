"""What programs could do with release 1.0.0, beyond the signatures that are pinned."""

import copy
import dataclasses
import json
import pickle

import numpy as np
import pandas as pd
import pytest

import archiver
from archiver import limits
from tests.codecs.labelled.commands import run
from tests.keys import ALICE, ALICE_PUB, BOB, BOB_PUB

DUPLICATES = [copy.copy, copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))]


@pytest.mark.parametrize("duplicate", DUPLICATES)
def test_a_copy_of_an_open_directory_reads_the_same_archive(duplicate, tmp_path):
    archiver.dump({"w": np.arange(100_000)}, tmp_path, sign_with=ALICE)
    with archiver.open(tmp_path, signed_by=ALICE_PUB) as archive:
        unused = duplicate(archive)
        archive.load(select="w")
        used = duplicate(archive)
        for twin in (unused, used):
            assert twin.load(select="w")[-1] == 99_999
            assert twin.outline()["w"].shape == (100_000,)

        archiver.dump({"w": np.zeros(100_000)}, tmp_path)
        with pytest.raises(archiver.ArchiveChangedError):
            used.load()


def test_the_keys_of_an_open_archive_are_not_pickled(tmp_path):
    archiver.dump(1, tmp_path, encrypt_to=BOB_PUB)
    with (
        archiver.open(tmp_path, decrypt_with=BOB) as archive,
        pytest.raises(archiver.UnpicklableError, match="holds keys"),
    ):
        pickle.dumps(archive)


def test_ls_names_each_of_many_equal_values_that_are_compressed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "WALK_STEPS", limits.WALK_STEPS._replace(most=1000))
    archiver.dump([0] * 5000, tmp_path, compression="zstd")
    (tree,) = json.loads(run("ls", tmp_path, "--json"))["dumps"]
    assert len(tree["members"]) == 5000


def test_a_dataclass_that_was_loaded_by_value_can_be_saved_again():
    @dataclasses.dataclass
    class Config:
        rate: float

    (field,) = dataclasses.fields(Config)
    field.default = copy.copy(dataclasses.MISSING)  # As an archive of 1.0.0 gives it.
    assert field.default is not dataclasses.MISSING
    assert archiver.loads(archiver.dumps(Config(0.5)), trusted=True).rate == 0.5


def test_cells_that_share_one_long_list_can_be_exported(tmp_path, monkeypatch):
    words = list(range(2000))
    archiver.dump(pd.DataFrame({"words": [words] * 500}), tmp_path / "a")
    export = "export", tmp_path / "a", "-o", tmp_path / "a.parquet"

    assert "$ARCHIVER_MAX_OBJECTS" in run(*export, status=2)

    monkeypatch.setenv("ARCHIVER_MAX_OBJECTS", "1000000")
    run(*export)
    assert pd.read_parquet(tmp_path / "a.parquet")["words"].map(list).tolist() == [words] * 500
