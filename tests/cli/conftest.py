import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

COMMAND = Path(sys.executable).with_name("archiver")
HEAVY = ("torch", "pandas", "polars", "scipy", "sklearn", "joblib", "safetensors", "ml_dtypes")


class Command:
    """Runs the installed command in a test's folder. The `HEAVY` libraries cannot be imported."""

    def __init__(self, folder, bytecode, blockers):
        self.folder = folder
        self.env = {**os.environ, "PYTHONPYCACHEPREFIX": str(bytecode), "PYTHONIOENCODING": "utf-8"}
        self.env["PYTHONPATH"] = f"{ROOT}{os.pathsep}{blockers}"
        for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "NO_COLOR"):
            self.env.pop(name, None)

    def start(self, *args, env=None, **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        env = {**self.env, **(env or {})}
        command = [COMMAND, *map(str, args)]
        return subprocess.Popen(command, cwd=self.folder, env=env, encoding="utf-8", **streams)

    def __call__(self, *args, status=0, **options):
        process = self.start(*args, **options)
        out, err = process.communicate(timeout=300)
        assert process.returncode == status, (out, err)
        assert "Traceback" not in err and "ARCHIVER_TRACEBACK" not in err, err
        return subprocess.CompletedProcess(args, status, out, err)

    def json(self, *args, **options):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self(*args, "--json", **options).stdout, parse_constant=refuse)

    def error(self, *args, **options):
        """Return the one line of a failure."""
        done = self(*args, status=2, **options)
        assert not done.stdout and done.stderr.count("\n") == 1, done
        return done.stderr


@pytest.fixture(scope="session")
def shared_folders(tmp_path_factory):
    blockers = tmp_path_factory.mktemp("absent")
    for name in HEAVY:
        error = f"ModuleNotFoundError({f'No module named {name!r}'!r}, name={name!r})"
        (blockers / f"{name}.py").write_text(f"raise {error}")
    return tmp_path_factory.mktemp("bytecode"), blockers


@pytest.fixture
def cli(tmp_path, shared_folders, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(tmp_path, *shared_folders)
