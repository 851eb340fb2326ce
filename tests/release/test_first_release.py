"""Release 1.0.0 reads what this code writes, or asks for an upgrade. It removes none of it."""

import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import dask.bag
import pytest

import archiver
from archiver.federation import Federation, Party
from archiver.pickling.load.contents import Contents
from archiver.tables import Session
from tests.encryption.planted import files_below
from tests.fidelity.cases import CASES
from tests.helpers import ROOT, python
from tests.keys import BOB_PUB
from tests.release.released_code import check_out_release

SAMPLES = ROOT / "tests/release/samples/1.1"

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    code = check_out_release(tmp_path_factory.mktemp("release"))

    def run(job, folder):
        script = Path(__file__).with_name("in_first_release.py")
        python(script, job, folder, env={"PYTHONPATH": f"{code}{os.pathsep}{ROOT}"}, cwd=code)
        return json.loads((code / "result.json").read_text())

    return run


def test_it_loads_the_fidelity_corpus_exactly(first_release, tmp_path):
    for number, (name, case) in enumerate(CASES.items()):
        path = tmp_path / (name + ".zip" * (number % 2))
        archiver.dump(case.make(), path, compression=None if number % 3 else "zstd", durable=False)

    outcomes = first_release("corpus", tmp_path)

    assert outcomes.keys() == CASES.keys()
    assert {name: outcome for name, outcome in outcomes.items() if outcome != "done"} == {}


def held(path):
    """Return what an archive holds: its stream, its views and each of its stores."""
    archiver.open(path).verify()
    with closing(Contents(path, None)) as contents:
        manifest = contents.reader.manifest
        stores = [(s.kind, s.meta, s.nbytes) for s in (manifest.stream, *manifest.stores)]
        return manifest.content, stores


def test_it_reads_each_new_sample_or_asks_for_an_upgrade(first_release, tmp_path):
    (folder := tmp_path / "archives").mkdir()
    for sample in SAMPLES.glob("*.zip"):
        shutil.copy(sample, folder)
    for name in ("ranks", "encrypted-steps"):
        shutil.copytree(SAMPLES / name / "step-00000001", folder / name)
    archiver.copy(SAMPLES / "folder.zip", folder / "folder")
    before = files_below(folder)

    outcomes = first_release("archives", folder)

    read, copied, refused = ["done"] * 3, ["upgrade", "upgrade", "done"], ["upgrade"] * 3
    by_name, *others = outcomes.pop("shard.zip")  # 1.0.0 builds no DTensor from trusted names.
    assert "pass trusted=True" in by_name and others == read[1:]
    assert outcomes == {
        **dict.fromkeys(["enum.zip", "ranks", "small.zip", "statistics.zip"], read),
        **dict.fromkeys(["folder", "folder.zip", "jax.zip"], copied),
        **dict.fromkeys(["encrypted-steps", "encrypted.zip", "lazy.zip"], refused),
    }
    assert files_below(folder) == before
    for name in [name for name, outcome in outcomes.items() if outcome != refused]:
        assert held(tmp_path / "copies" / name) == held(folder / name), name


def test_it_does_not_go_back_to_an_older_step_that_it_can_read(first_release, tmp_path):
    (files := tmp_path / "files").mkdir()
    newest = {
        "folder": (archiver.Folder(files), None),
        "bag": (dask.bag.from_sequence([1]), None),
        "encrypted": (2, BOB_PUB),
    }
    for name, (state, key) in newest.items():
        archiver.Checkpoints(tmp_path / "runs" / name).save(1, "older")
        archiver.Checkpoints(tmp_path / "runs" / name, encrypt_to=key).save(2, state)
    before = files_below(tmp_path)

    assert first_release("steps", tmp_path / "runs") == dict.fromkeys(newest, "upgrade")
    assert files_below(tmp_path) == before


def test_it_reads_named_tables_and_messages(first_release, tmp_path):
    rows = [[n, n * n] for n in range(100)]
    with Session(root=tmp_path / "tables") as session:
        table = session.parallelize(map(tuple, rows), include_key=True, partition=3)
        table.save_as("squares", "job")
        federation = Federation(tmp_path / "mail", "job", Party("guest", 1))
        federation.remote(table, "table", "1", [Party("host", 2)])

    assert first_release("tables_and_messages", tmp_path) == [rows, rows]
