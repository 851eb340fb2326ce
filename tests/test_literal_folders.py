"""`$VAR` and `~` expand once, in what the caller wrote, and never in the name of a real folder."""

import os
import pickle
from pathlib import Path

import pyarrow as pa
import pytest

import archiver
from archiver.checkpoints import Latest
from archiver.federation import Federation, Party
from archiver.tables import Session
from archiver.training import BatchReader
from tests.helpers import python


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "~" / "exp-$WHO"
    folder.mkdir(parents=True)
    monkeypatch.setenv("WHO", "alice")
    monkeypatch.chdir(folder)
    yield folder
    assert os.listdir(folder.parent) == [folder.name]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("root", ["run", "$ROOT", "file://{}/run"])
def test_checkpoints(folder, root, monkeypatch):
    monkeypatch.setenv("ROOT", str(folder / "run"))
    checkpoints = archiver.Checkpoints(root.format(folder), Latest(1))
    for step in (1, 2):
        checkpoints.save(step, step)
    assert os.listdir("run") == ["step-00000002"]
    assert checkpoints.restore() == (2, 2)

    path = checkpoints.path(2)
    assert archiver.load(path) == archiver.load(Path(path)) == 2
    archiver.dump(3, checkpoints.path(3), base=path)
    assert checkpoints.restore() == (3, 3)


def test_a_variable_that_the_caller_wrote_still_expands():
    archiver.Checkpoints("run-$WHO").save(1, 1)
    assert os.listdir() == ["run-alice"]


def test_a_batch_reader_in_another_process():
    archiver.dump(pa.table({"x": [1.0, 2.0]}), "rows")
    Path("reader").write_bytes(pickle.dumps(BatchReader("rows", 2)))
    script = "import pickle; print(len(list(pickle.load(open('reader', 'rb')))))"
    assert python(script).stdout == "1\n"


def test_tables(folder):
    with Session(root="tables", max_workers=1) as session:
        archiver.dump(session.parallelize([1, 2]), "table")
    script = "import archiver; print(archiver.load('table').count())"
    assert python(script, env={"ARCHIVER_HOME": "home"}).stdout == "2\n"
    assert sorted(os.listdir()) == ["home", "table", "tables"]


def test_federation():
    one, other = Party("guest", 1), Party("host", 2)
    Federation("box", "job", one).remote("hello", "name", "tag", [other])
    assert Federation("box", "job", other).get("name", "tag", [one], timeout=0) == ["hello"]
