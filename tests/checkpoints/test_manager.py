import argparse
import copy
import gc
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from datetime import datetime, timedelta
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import torch

import archiver
from archiver.checkpoints import Best, Every, Latest, saver
from tests.backends import on_azure_too
from tests.container.generations import generation, number_of
from tests.fidelity.corpus import same
from tests.helpers import MIB, forged_manifest, python

pytestmark = pytest.mark.quick


@pytest.fixture
def root(tmp_path):
    return tmp_path / "run"


@on_azure_too
def test_save_list_restore_and_retain_on_every_back_end(backend):
    url, options = backend.url("run"), {"storage_options": backend.options}
    with archiver.Checkpoints(url, keep=[Latest(2)], metadata={"job": 1}, **options) as checkpoints:
        assert (checkpoints.restore(), checkpoints.steps()) == (None, [])
        for step in (8, 9, 10):
            checkpoints.save(step, generation(step, large=1), background=step == 10)

    again = archiver.Checkpoints(url, **options)
    step, state = again.restore()
    assert (again.steps(), step, number_of(state)) == ([9, 10], 10, 10)
    assert again.load(9, select="number") == 9
    assert archiver.open(again.path(9), **options).metadata == {"job": 1}
    assert {name.split("/")[1] for name in backend.files()} == {"step-00000009", "step-00000010"}


def test_retention_keeps_the_union(root, container):
    keep = [Latest(2), Best(2, "loss"), Best(1, "accuracy", mode="max"), Every(5)]
    checkpoints = archiver.Checkpoints(root, keep, format=container, durable=False)
    losses = {1: float("nan"), 2: torch.tensor(0.5), 3: np.float32(0.1), 4: 0.9, 6: 0.5, 7: 0.8}
    for step in range(1, 10):
        metrics = {"loss": losses[step], "accuracy": -abs(step - 4)} if step in losses else None
        checkpoints.save(step, step, metrics=metrics)
    assert checkpoints.steps() == [2, 3, 4, 5, 8, 9]
    assert len(list(root.iterdir())) == 6
    assert (checkpoints.best("loss"), checkpoints.best("loss", "max")) == (3, 4)


@pytest.mark.filterwarnings("error::UserWarning")
def test_best_warns_of_a_metric_that_no_step_has(root):
    checkpoints = archiver.Checkpoints(root)
    assert checkpoints.best("loss") is None
    checkpoints.save(1, 1, metrics={"eval_loss": 0.1})
    with pytest.warns(UserWarning, match=r"run: no step .* 'loss'.*\['eval_loss'\]") as caught:
        assert checkpoints.best("loss") is None
    assert caught[0].filename == __file__


def test_each_step_has_its_own_metrics_and_metadata(root):
    checkpoints = archiver.Checkpoints(root, metadata={"job": 1, "phase": "warm-up"})
    assert checkpoints.metrics() == {}
    added = {"phase": "main", "seen": [1]}
    checkpoints.save(10, 0, metrics={"loss": torch.tensor(0.5)}, metadata=added, background=True)
    added["seen"].append(2)
    checkpoints.save(9, 0)
    with pytest.raises(archiver.UsageError, match=r"metadata\['bad'\] is a set"):
        checkpoints.save(11, 0, metadata={"bad": {1}})

    checkpoints.metrics()[10].clear()
    assert list(checkpoints.metrics().items()) == [(9, {}), (10, {"loss": 0.5})]
    assert archiver.open(checkpoints.path(10)).metadata == {"job": 1, "phase": "main", "seen": [1]}
    assert archiver.open(checkpoints.path(9)).metadata == {"job": 1, "phase": "warm-up"}


def test_the_step_just_saved_is_never_removed(root):
    checkpoints = archiver.Checkpoints(root, Best(1, "loss"))
    checkpoints.save(1, 1, metrics={"loss": float("nan")})
    with pytest.warns(UserWarning, match="It is NaN"):
        assert (checkpoints.steps(), checkpoints.best("loss")) == ([1], None)
    checkpoints.save(2, 2, metrics={"loss": 1})
    checkpoints.save(3, 3, metrics={"loss": 2})
    assert checkpoints.steps() == [2, 3]


def test_a_rollback_holds_even_on_a_machine_whose_clock_is_behind(root, monkeypatch, tmp_path):
    class Behind(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) - timedelta(hours=1)

    for step in (10, 20, 30):
        archiver.Checkpoints(root).save(step, "first")
    monkeypatch.setattr(saver, "datetime", Behind)
    archiver.Checkpoints(root, Latest(2)).save(20, "again")

    moved = archiver.Checkpoints(shutil.copytree(root, tmp_path / "moved"))
    assert (moved.restore(), moved.steps()) == ((20, "again"), [20, 30])


def test_a_failed_save_removes_nothing(root):
    checkpoints = archiver.Checkpoints(root, Latest(1))
    checkpoints.save(1, "kept")
    for background in (False, True):
        with pytest.raises(archiver.UnpicklableError, match=r"step-00000002.*\['lock'\]"):
            checkpoints.save(2, {"lock": threading.Lock()}, background=background)
    assert checkpoints.restore() == (1, "kept")


def test_what_is_not_ours_survives_retention(root):
    checkpoints = archiver.Checkpoints(root, Latest(1))
    checkpoints.save(1, 1)
    mine = [root / "log.txt", root / "step-00000001" / "samples.png"]
    for file in mine:
        file.write_text("mine")
    archiver.dump("final", root / "final")
    checkpoints.save(2, 2)
    assert checkpoints.steps() == [2]
    assert all(file.exists() for file in mine)
    assert archiver.load(root / "final") == "final"


def test_removal_takes_the_manifest_first(root, monkeypatch):
    checkpoints, removed, unlink = archiver.Checkpoints(root, Latest(1)), [], os.unlink
    checkpoints.save(1, generation(1))
    monkeypatch.setattr(os, "unlink", lambda path: (removed.append(path), unlink(path)))
    checkpoints.save(2, generation(2))
    assert next(path for path in removed if "step-00000001" in path).endswith("/manifest.json")


def damage(checkpoints, step, pattern):
    file = next(Path(checkpoints.path(step)).glob(pattern))
    file.write_bytes(file.read_bytes()[:-1] + b"?")


@pytest.mark.parametrize("pattern", ["manifest.json", "*/0.bin", "*/pickle_archive"])
def test_restore_goes_back_past_damage(root, pattern):
    checkpoints = archiver.Checkpoints(root)
    for step in (1, 2):
        checkpoints.save(step, generation(step))
    damage(checkpoints, 2, pattern)

    with pytest.warns(UserWarning, match="step 2 is damaged, so step 1 was loaded"):
        assert number_of(checkpoints.load()) == 1
    with pytest.raises(archiver.CorruptArchiveError):
        checkpoints.load(2)
    damage(checkpoints, 1, pattern)
    with pytest.raises(archiver.CorruptArchiveError, match="every checkpoint is damaged"):
        checkpoints.restore()

    checkpoints.save(2, generation(2))
    assert checkpoints.restore()[0] == 2


def test_restore_does_not_go_back_for_other_errors(root, monkeypatch):
    checkpoints = archiver.Checkpoints(root)
    checkpoints.save(1, 1)
    checkpoints.save(2, lambda: 2)
    with pytest.raises(archiver.UntrustedError):
        checkpoints.restore()
    assert checkpoints.load(trusted=True)() == 2

    with forged_manifest(root / "step-00000002") as manifest:
        manifest["format"] = "3.0"
    with pytest.raises(archiver.UnsupportedVersionError):
        checkpoints.restore()


@pytest.mark.parametrize("call", ["scandir", "preadv"])
def test_a_failure_never_looks_like_a_fresh_start(root, monkeypatch, call):
    def fail(*args):
        raise OSError(5, "Input/output error")

    archiver.Checkpoints(root).save(1, 1)
    for wrong in (root / "step-00000001", root / "step-00000001" / "version"):
        with pytest.raises(archiver.ArchiveError, match="not a folder of checkpoints"):
            archiver.Checkpoints(wrong).restore()
    monkeypatch.setattr(os, call, fail)
    with pytest.raises(archiver.ArchiveError, match="cannot list the checkpoints: Input/output"):
        archiver.Checkpoints(root).restore()


def test_bad_input(root):
    checkpoints = archiver.Checkpoints(root)
    with pytest.raises(archiver.ArchiveNotFoundError, match="no checkpoint has been saved"):
        checkpoints.load()
    checkpoints.save(np.int64(5), 1)
    for action, message in [
        (lambda: checkpoints.load(6), r"no step 6. The nearest are \[5\]"),
        (lambda: checkpoints.save({"a": 1}, 5), "before the state"),
        (lambda: checkpoints.save(-1, 5), "whole number"),
        (lambda: checkpoints.save(1, 5, metrics={"loss": torch.ones(2)}), "'loss' is a Tensor"),
        (lambda: checkpoints.best("loss", "lowest"), "'min' or 'max'"),
        (lambda: archiver.Checkpoints(root, keep=3), r"Latest\(3\)"),
        (lambda: archiver.Checkpoints(root, compression="gzip"), "zstd"),
        (lambda: Latest(0), "at least 1"),
    ]:
        with pytest.raises(archiver.ArchiveError, match=message):
            action()


def mutable_state():
    base = torch.zeros(3 * MIB)
    return [base, base[5:], torch.zeros(900, 900).T[::2], np.zeros(3), bytearray(MIB), [0]]


def test_a_background_save_holds_the_state_as_it_was(root):
    may_write = threading.Event()
    checkpoints = archiver.Checkpoints(root, progress=lambda *_: may_write.wait(60))
    state = mutable_state()
    future = checkpoints.save(1, state, background=True)
    for each in state:
        each[0] = each[-1] = 1
    assert not future.done()
    may_write.set()
    checkpoints.save(2, state, background=True)  # It must wait before it reuses the buffer.
    assert future.done()

    same(mutable_state(), checkpoints.load(1))
    same(state, checkpoints.load(2))


@pytest.mark.parametrize("then", ["save", "wait", "close"])
def test_a_background_failure_is_raised_by_the_future_and_by_the_next_call(root, then):
    (root / "step-00000001").mkdir(parents=True)
    (root / "step-00000001" / "in the way").touch()
    checkpoints = archiver.Checkpoints(root)
    future = checkpoints.save(1, 1, background=True)
    assert isinstance(future.exception(), FileExistsError)
    assert checkpoints.steps() == []
    with pytest.raises(FileExistsError):
        getattr(checkpoints, then)(*((2, 2) if then == "save" else ()))

    assert checkpoints.save(3, 3, background=True).result() is None
    checkpoints.close()


def test_the_interpreter_waits_at_exit_and_reports_a_failure(root):
    script = """
        import atexit, sys, time, numpy, archiver
        slow = archiver.Checkpoints(sys.argv[1], progress=lambda *_: time.sleep(0.05))
        atexit.register(slow.save, 2, numpy.ones(3 << 20), background=True)
        slow.save(1, numpy.ones(3 << 20), background=True)
        archiver.Checkpoints(sys.argv[2] + "/below/a/file").save(1, 1, background=True)
    """
    assert "a checkpoint was not saved" in python(script, root, __file__).stderr
    assert archiver.Checkpoints(root).steps() == [1, 2]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("incremental", [False, True])
def test_steps_share_unchanged_parts_and_outlive_each_other(root, incremental, background):
    state = {"frozen": torch.arange(3.0 * MIB), "head": torch.zeros(MIB)}
    for step in (1, 2, 3):
        state["head"] += 1
        with archiver.Checkpoints(root, incremental=incremental) as checkpoints:
            checkpoints.save(step, state, background=background)
    files = {file.stat().st_ino: file.stat().st_size for file in root.rglob("*.bin")}
    assert sum(files.values()) == (24 if incremental else 48) * MIB

    for step in (1, 2):
        shutil.rmtree(checkpoints.path(step))
    same(state, checkpoints.load())


def test_steps_that_a_dead_writer_left_are_swept_and_a_living_ones_are_not(root):
    script = """
        import os, sys, numpy, archiver
        archiver.Checkpoints(sys.argv[1], progress=lambda *_: os._exit(0)).save(1, numpy.ones(9))
    """
    python(script, root)
    from_another_host = [
        root / f"step-0000000{step}" / f"w-{stamp}-{'0' * 20}"
        for step, stamp in [
            (2, "20200101T000000Z"),
            (3, time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())),
        ]
    ]
    for folder in from_another_host:
        folder.mkdir(parents=True)
        (folder / "0.bin").write_bytes(b"part")
    checkpoints = archiver.Checkpoints(root)
    assert (len(list(root.iterdir())), checkpoints.restore()) == (3, None)

    with archiver.Pickler(checkpoints.path(4)) as living:
        living.dump(np.ones(MIB))
        checkpoints.save(5, 5)
    assert sorted(path.name[-1] for path in root.iterdir()) == ["3", "4", "5"]
    assert checkpoints.restore()[0] == 4


def test_a_save_reads_no_manifest_of_the_steps_that_it_knows(root, monkeypatch):
    checkpoints = archiver.Checkpoints(root, Latest(100), durable=False)
    for step in range(30):
        checkpoints.save(step, step)
    opened, real = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *args: opened.append(path) or real(path, *args))
    checkpoints.save(30, 30)
    assert {path.split("/step-")[1][:8] for path in opened} == {"00000029", "00000030"}


def test_ls_lists_the_steps(root):
    checkpoints = archiver.Checkpoints(root)
    for step, metrics in [(1000, {"loss": 0.25, "\x1b[2J": 1}), (20, {"loss": 1.5}), (3, None)]:
        checkpoints.save(step, np.zeros(MIB), metrics=metrics)
    damage(checkpoints, 3, "manifest.json")

    command = [sys.executable, "-m", "archiver", "ls", root]
    rows = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    assert rows[0] == ["step", "saved", "(UTC)", "size", "loss", r"\x1b[2J"]
    assert rows[1] == ["3", "unreadable"]
    assert [[row[0], *row[3:]] for row in rows[2:]] == [
        ["20", "8.0", "MiB", "1.5", "latest"],
        ["1000", "8.0", "MiB", "0.25", "1"],
    ]
    steps = json.loads(subprocess.check_output([*command, "--json"]))["steps"]
    assert steps[1]["metrics"] == {"loss": 1.5}


def test_a_whole_step_that_cannot_be_loaded_is_not_passed_over(root):
    class Opener:
        def __reduce__(self):
            return archiver.load, (str(root / "elsewhere"),)

    checkpoints = archiver.Checkpoints(root)
    checkpoints.save(1, 1)
    unsorted = torch.sparse_coo_tensor([[1, 0]], [1, 2], is_coalesced=True, check_invariants=False)
    for state, options, error, message in [
        (argparse.Namespace(__version__=1), {}, archiver.UntrustedError, "trusted=True"),
        (unsorted, {}, archiver.ArchiveError, "trusted=True"),
        (np.ones(3), {"progress": lambda done: None}, TypeError, "argument"),
        (Opener(), {"trusted": True}, archiver.ArchiveNotFoundError, "elsewhere"),
    ]:
        checkpoints.save(2, state)
        for call in (checkpoints.restore, lambda **options: checkpoints.load(2, **options)):
            with pytest.raises(error, match=message):
                call(**options)


def test_a_step_that_lost_its_manifest_is_damaged_and_can_be_saved_again(root):
    checkpoints = archiver.Checkpoints(root)
    checkpoints.save(2, 2)
    (root / "step-00000002/manifest.json").unlink()
    with pytest.raises(archiver.CorruptArchiveError, match="every checkpoint is damaged"):
        checkpoints.restore()
    for step in (1, 2):
        checkpoints.save(step, step)
    (root / "step-00000002/manifest.json").unlink()
    with pytest.warns(UserWarning, match="step 2 is damaged, so step 1"):
        assert checkpoints.restore() == (1, 1)
    checkpoints.save(3, 3)
    assert sorted(path.name[-1] for path in root.iterdir()) == ["1", "3"]


def test_retention_does_not_follow_a_link(root, tmp_path):
    archiver.dump("seed", tmp_path / "earlier")
    root.mkdir()
    (root / "step-00000000").symlink_to(tmp_path / "earlier")
    checkpoints = archiver.Checkpoints(root, Latest(1))
    assert checkpoints.restore() == (0, "seed")
    checkpoints.save(1, 1)
    assert (checkpoints.steps(), archiver.load(tmp_path / "earlier")) == ([1], "seed")


def test_retention_sees_a_step_that_another_process_saved_again(root):
    checkpoints = archiver.Checkpoints(root, [Latest(1), Best(1, "loss")])
    checkpoints.save(2, 2, metrics={"loss": 0.5})
    checkpoints.save(3, 3, metrics={"loss": 0.7})
    archiver.Checkpoints(root).save(2, 2, metrics={"loss": 9})
    checkpoints.save(4, 4, metrics={"loss": 8})
    assert checkpoints.best("loss") == 3


def test_a_policy_for_an_unknown_metric_warns(root):
    checkpoints = archiver.Checkpoints(root, Best(1, "los"))
    checkpoints.save(1, 1, metrics={"loss": 1})
    with pytest.warns(UserWarning, match=r"only the metrics \['loss'\]"):
        checkpoints.save(2, 2, metrics={"loss": 2})


@pytest.mark.parametrize("format", ["directory", "zip"])
def test_a_step_stays_while_a_restored_dask_array_reads_from_it(root, format):
    checkpoints = archiver.Checkpoints(root, Latest(1), format=format)
    checkpoints.save(1, {"x": da.arange(4)})
    _, state = checkpoints.restore()

    for step in (2, 3):
        checkpoints.save(step, state)
    assert checkpoints.steps() == [1, 3]

    del state
    gc.collect()
    checkpoints.prune()
    assert checkpoints.steps() == [3] and checkpoints.load()["x"].sum().compute() == 6


def test_restore_goes_back_past_a_damaged_dask_array(root):
    checkpoints = archiver.Checkpoints(root)
    for step in (1, 2):
        checkpoints.save(step, da.full(1000, step))
    (part,) = Path(checkpoints.path(2)).glob("*/*.bin")
    part.write_bytes(bytes(part.stat().st_size))

    with pytest.warns(UserWarning, match="step 2 is damaged"):
        step, state = checkpoints.restore()
    assert (step, state.sum().compute()) == (1, 1000)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))])
def test_a_copy_made_after_a_background_save_works_and_holds_no_state(duplicate, tmp_path):
    with archiver.Checkpoints(tmp_path, keep=Latest(1)) as original:
        original.save(1, np.ones(1 << 20), background=True)
        original.wait()
        assert len(pickle.dumps(original)) < 10_000

        with duplicate(original) as other:
            other.save(2, "later", background=True)

        assert original.steps() == [2] and original.restore() == (2, "later")
