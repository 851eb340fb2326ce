"""The Trainer takes seconds to import, so its tests share one process, which forks its ranks."""

from pathlib import Path

from tests import backends
from tests.helpers import ROOT, pytest_in_child, python


def test_in_a_process_with_the_trainer(tmp_path):
    pytest_in_child(Path(__file__).with_name("with_trainer.py"), tmp_path)


def test_the_example():
    output = python(ROOT / "examples/resume_trainer.py", backends.S3().url("runs")).stdout
    assert output.count("SIGKILL at step") == 2
    assert "The weights are those of the run never killed." in output
