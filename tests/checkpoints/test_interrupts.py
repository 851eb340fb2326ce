"""Ctrl-C and a saving signal handler, at every Nth line of `save`, `wait` and `close`.

ARCHIVER_TEST_EVERY_LINE=1 stops at every line, which takes half an hour.
"""

import gc
import os
import signal
from contextlib import suppress
from functools import partial

import pytest

import archiver
from archiver.checkpoints import Latest
from tests.checkpoints.lines import at_line, ctrl_c, listed, state_of, value_of
from tests.helpers import python

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EVERY_LINE = bool(os.environ.get("ARCHIVER_TEST_EVERY_LINE"))
DELICATE = ("/checkpoints/turns.py", "/runtime/latch.py", "/runtime/threads.py")


def stops(lines):
    """Return every 211th line, every 17th of those in which threads meet, and a turn's end."""
    ends = [number for number, (_, name) in enumerate(lines, 1) if name in ("take", "leave")]
    return [
        number
        for number, (file, _) in enumerate(lines, 1)
        if EVERY_LINE or number in ends[-6:] or not number % (17 if file in DELICATE else 211)
    ]


class Job:
    """Step 1 is in flight when the job saves step 2, waits and closes."""

    def __init__(self, root, background, container):
        self.checkpoints = archiver.Checkpoints(root, Latest(1), format=container, durable=False)
        self._background, self._state = background, state_of(3)

    def run(self, line=None, handler=None):
        self.checkpoints.save(1, state_of(2), background=True)
        return at_line(line, handler, self._calls)

    def _calls(self):
        self.checkpoints.save(2, self._state, background=self._background)
        self.checkpoints.wait()
        self.checkpoints.close()


@pytest.fixture(params=[(True, "directory"), (False, "directory"), (False, "zip")], ids=str)
def job(request, tmp_path):
    job = Job(tmp_path / "run", *request.param)
    job.run()
    return job


def test_ctrl_c_at_any_line_leaves_no_hang_and_no_wrong_step(job):
    interrupted = 0
    for line in stops(job.run()):
        try:
            job.run(line, ctrl_c)
        except KeyboardInterrupt:
            interrupted += 1
        job.checkpoints.close()
        found = listed(job.checkpoints)
        assert found and found.items() <= {1: 2, 2: 3}.items(), line
        step, state = job.checkpoints.restore()
        assert value_of(state) == found[step], line
        assert gc.isenabled(), line
    assert interrupted > 5


@pytest.mark.parametrize("then", ["exits", "returns"])
def test_a_handler_that_saves_at_any_line_commits(job, then, tmp_path):
    checkpoints, handled = job.checkpoints, []

    def handler(step):
        checkpoints.save(step, state_of(4), background=True)
        checkpoints.close()
        latest, state = archiver.Checkpoints(tmp_path / "run").restore()
        handled.append((latest, value_of(state)))
        if then == "exits":
            raise SystemExit

    lines = stops(job.run())
    for line, step in zip(lines, (2, 3) * len(lines)):  # The loop's own step, or the next.
        handled.clear()
        with suppress(SystemExit):
            job.run(line, partial(handler, step))
        checkpoints.close()
        assert handled in ([], [(step, 4)]), line
        found = listed(checkpoints)
        assert found and found.items() <= {(1, 2), (2, 3), (2, 4), (3, 4)}, line
        if handled and then == "exits":
            assert value_of(checkpoints.load()) == 4, line


@pytest.mark.parametrize("step", [1, 2])
def test_the_handlers_step_stays_the_latest_when_the_stopped_save_goes_on(tmp_path, step):
    class Signals:
        def __reduce__(self):
            signal.raise_signal(signal.SIGUSR1)
            return complex, (0.0, 0.0)

    checkpoints = archiver.Checkpoints(tmp_path, Latest(1))
    before = signal.signal(signal.SIGUSR1, lambda *_: checkpoints.save(step, "handler"))
    try:
        for background in (False, True):
            checkpoints.save(1, Signals(), background=background)
            assert (checkpoints.restore(), checkpoints.steps()) == ((step, "handler"), [step])
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_sigterm_during_a_save_commits_before_the_process_ends(backend):
    script = """
        import os, signal, sys, threading, numpy, archiver

        def progress(done, total):  # This holds the meter's lock, and never returns.
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait()

        def on_sigterm(*_):
            checkpoints.save(2, numpy.full(1 << 20, 2), background=True)
            os._exit(0)

        signal.signal(signal.SIGTERM, on_sigterm)
        checkpoints = archiver.Checkpoints(sys.argv[1], progress=progress)
        checkpoints.save(1, numpy.full(1 << 20, 1))
    """
    python(script, backend.url("run"))
    step, state = archiver.Checkpoints(backend.url("run")).restore()
    assert (step, set(state)) == (2, {2})
