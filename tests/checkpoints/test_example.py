from tests import backends
from tests.helpers import ROOT, python


def test_resume_training():
    output = python(ROOT / "examples/resume_training.py", backends.S3().url("runs")).stdout
    assert output.count("SIGKILL at step") == 6
    assert "The weights are those of the run never killed." in output


def test_resume_many_ranks():
    output = python(ROOT / "examples/resume_many_ranks.py").stdout
    assert output.count("then got SIGKILL") == 2
    assert output.count("ran steps 1 to") == 2  # The later runs have resumed.
    assert "The weights are those of the run never killed." in output
    assert "3 ranks ran steps 16 to 18." in output
