"""The code of release 1.0.0, from this repository's history."""

import subprocess

from tests.helpers import ROOT

COMMIT = "91bf879"


def check_out_release(folder):
    """Put the released package in a folder, and return that. A process started there imports it."""
    package = subprocess.check_output(["git", "archive", COMMIT, "archiver"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=package, cwd=folder, check=True)
    return folder
