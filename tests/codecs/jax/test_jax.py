"""JAX starts threads, so it stays out of the test processes, which fork."""

from pathlib import Path

from tests.helpers import ROOT, pytest_in_child, python

FOUR_DEVICES = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}


def test_in_a_process_with_jax(tmp_path):
    pytest_in_child(Path(__file__).with_name("with_jax.py"), tmp_path, FOUR_DEVICES)


def test_the_example():
    output = python(ROOT / "examples/resume_jax.py").stdout
    assert output.count("SIGKILL at step") == 2
    assert "The weights are those of the run never killed." in output
