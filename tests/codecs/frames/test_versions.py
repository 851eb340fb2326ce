"""Archives cross between this environment and one with the oldest libraries that are supported."""

import fcntl
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, python

SCRIPT = ROOT / "tests/codecs/frames/across_versions.py"
OLDEST = ["numpy==1.26.*", "pandas==2.2.*", "pyarrow==18.*", "scipy==1.13.*", "python-dateutil<3"]
NEEDED = ["cloudpickle", "fsspec", "xxhash", "zlib-ng", "zstandard"]


@pytest.fixture(scope="module")
def old_python():
    command = [ROOT / "scripts/environment", ".venv-oldest", "--only-binary=:all:"]
    with SCRIPT.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Two test processes may both come here.
        done = subprocess.run([*command, *OLDEST, *NEEDED], capture_output=True, text=True)
    if done.returncode:
        report = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        report(f"the oldest libraries cannot be installed: {done.stderr[-500:]}")
    return ROOT / ".venv-oldest/bin/python"


def test_archives_cross_in_both_directions(old_python, tmp_path):
    for name, executable in (("old", old_python), ("new", sys.executable)):
        python(SCRIPT, "write", tmp_path / name, executable=executable)

    new = python(SCRIPT, "check", tmp_path / "old").stdout.split()
    old = python(SCRIPT, "check", tmp_path / "new", executable=old_python).stdout.split()
    python(SCRIPT, "check", tmp_path / "old", executable=old_python)

    assert old[0].startswith("1.26.") and old[1].startswith("2.2.")
    assert int(new[0].split(".")[0]) >= 2 and int(new[1].split(".")[0]) >= 3


def test_pytz_zones_are_exact_where_pytz_is_installed(old_python):
    script = """
        import datetime, pytz, archiver

        berlin = pytz.timezone("Europe/Berlin")
        summer = berlin.localize(datetime.datetime(2020, 7, 1)).tzinfo
        zones = [pytz.utc, berlin, summer, pytz.timezone("Etc/GMT+1"), pytz.FixedOffset(90)]
        print([a is b for a, b in zip(zones, archiver.loads(archiver.dumps(zones)))])
    """
    assert python(script, executable=old_python).stdout.strip() == str([True] * 5)
