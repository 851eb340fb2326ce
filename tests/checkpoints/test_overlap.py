"""Several threads on one `Checkpoints`, a reader beside a writer, and links among the steps."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import archiver
from archiver.checkpoints import Best, Latest
from tests.checkpoints.lines import at_line

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_threads_do_not_mix_their_states(tmp_path):
    checkpoints, together = archiver.Checkpoints(tmp_path, durable=False), threading.Barrier(4)

    def save(step):
        state = np.full(2_500_000, step)
        together.wait()
        checkpoints.save(step, state, background=step % 4 > 0).result()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(save, range(8)))
    assert checkpoints.steps() == list(range(8))
    assert all((checkpoints.load(step) == step).all() for step in range(8))


@pytest.mark.parametrize("background", [False, True])
def test_callbacks_may_use_the_checkpoints(tmp_path, background):
    seen, chained = [], threading.Event()
    checkpoints = archiver.Checkpoints(
        tmp_path, progress=lambda *_: seen.append(checkpoints.steps())
    )
    future = checkpoints.save(1, np.ones(9000), background=background)
    future.add_done_callback(lambda _: (checkpoints.save(2, 2, background=True), chained.set()))
    chained.wait()
    assert (checkpoints.restore(), seen[0], seen[-1]) == ((2, 2), [], [1])


@pytest.mark.parametrize(
    ("container", "keep"), [("directory", [Latest(1), Best(1, "loss")]), ("zip", Latest(1))]
)
def test_restore_finds_the_latest_step_whenever_the_writer_moves_on(tmp_path, container, keep):
    writer = archiver.Checkpoints(tmp_path, keep, format=container, durable=False)
    reader, saved = archiver.Checkpoints(tmp_path), []

    def save():
        writer.save(len(saved), len(saved), metrics={"loss": len(saved)})
        saved.append(len(saved))

    def restore():
        at_start = saved[-1]
        step, state = reader.restore()
        assert step == state >= at_start

    save()
    save()
    lines = at_line(None, None, restore)
    for line, (file, _) in enumerate(lines, 1):
        if not line % (11 if file == "/checkpoints/steps.py" else 151):
            at_line(line, save, restore)


def test_restore_finds_no_damage_wherever_the_writer_has_stopped(tmp_path):
    writer = archiver.Checkpoints(tmp_path, Latest(1), durable=False)
    reader, found = archiver.Checkpoints(tmp_path), []
    writer.save(999, 999)
    lines = at_line(None, None, lambda: writer.save(998, 998))
    step = 998
    for line, (file, _) in enumerate(lines, 1):
        if file == "/container/files/removal.py" or not line % 401:
            step -= 1
            at_line(line, lambda: found.append(reader.restore()), lambda s=step: writer.save(s, s))
            assert found.pop() in [(step, step), (step + 1, step + 1)]


def test_a_removal_that_was_cut_short_is_no_damage_and_is_finished_later(tmp_path, monkeypatch):
    def unlink(path, real=os.unlink):
        if path.endswith("/version"):
            raise KeyboardInterrupt
        real(path)

    checkpoints = archiver.Checkpoints(tmp_path, Latest(1))
    checkpoints.save(1, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "unlink", unlink)
        checkpoints.save(2, 2)
    assert checkpoints.restore() == (2, 2)
    checkpoints.prune()
    assert os.listdir(tmp_path) == ["step-00000002"]


@pytest.mark.parametrize("target", ["step-00000005", "./step-00000005/", "../run/step-00000005"])
def test_a_link_to_another_step_is_not_a_step(tmp_path, target):
    checkpoints = archiver.Checkpoints(tmp_path / "run", Latest(1))
    checkpoints.save(5, "real")
    os.symlink(target, tmp_path / "run/latest")
    os.symlink(target, checkpoints.path(9))
    os.symlink("latest", checkpoints.path(10))
    checkpoints.prune()
    assert (checkpoints.steps(), checkpoints.restore()) == ([5], (5, "real"))

    archiver.Checkpoints(tmp_path / "run").save(9, "its own")
    assert [checkpoints.load(step) for step in checkpoints.steps()] == ["real", "its own"]


def test_a_link_to_another_folder_does_not_push_out_a_real_step(tmp_path):
    checkpoints = archiver.Checkpoints(tmp_path / "run", Latest(1))
    checkpoints.save(5, "real")
    archiver.dump("borrowed", tmp_path / "other")
    os.symlink(tmp_path / "other", checkpoints.path(9))
    checkpoints.prune()
    assert (checkpoints.steps(), checkpoints.restore()) == ([5, 9], (9, "borrowed"))
