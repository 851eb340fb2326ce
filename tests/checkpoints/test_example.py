import pytest

from tests import backends
from tests.helpers import ROOT, python


@pytest.mark.parametrize("kind", [backends.Local, backends.S3])
def test_resume_training(kind, tmp_path):
    output = python(ROOT / "examples/resume_training.py", kind(tmp_path).url("runs")).stdout
    assert output.count("SIGKILL at step") == 6
    assert "The weights are those of the run never killed." in output
