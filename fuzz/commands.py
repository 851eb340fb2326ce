"""Run the commands in this process. An error comes out as an exception."""

import os
import tempfile
import warnings
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from unittest import mock

import archiver

_KEYS = [(), ("0",), ("a",)]
_SUFFIXES = ("npz", "safetensors", "pt", "csv", "parquet")


@cache
def _application():
    from typer.main import get_command

    from archiver.cli.commands import app

    return get_command(app)


def run(*arguments, output=os.devnull):
    with (
        open(output, "w", encoding="utf-8") as out,
        redirect_stdout(out),
        warnings.catch_warnings(),  # A command sets its own way to show them.
        mock.patch.dict(os.environ, ARCHIVER_TRACEBACK="1"),
        suppress(SystemExit),
    ):
        _application().main([*map(str, arguments)], standalone_mode=False)


@contextmanager
def on_disk(files):
    """Yield the path of a file, or of a folder, in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="fuzz-") as top:
        folder = Path(top, "in")
        for name, data in files.items():
            if ".." not in name and not name.startswith("/"):
                with suppress(OSError, ValueError):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(data)
        yield folder / "file" if "file" in files else folder


def _any_of(commands):
    """Run them all, and raise the last refusal if none was taken."""
    refusals = []
    for arguments in commands:
        try:
            run(*arguments)
        except archiver.ArchiveError as error:
            refusals.append(error)
    if len(refusals) == len(commands):
        raise refusals[-1]


def ls(files):
    with on_disk(files) as path:
        _any_of([("ls", path), ("ls", path, "--json", "--depth", 100), ("info", path)])


def show(files):
    with on_disk(files) as path:
        _any_of([*(("show", path, *keys) for keys in _KEYS), ("show", path, "--json")])


def diff(files):
    """The other side is the input before it was changed, whose names begin with "old/"."""
    old = {name[4:]: data for name, data in files.items() if name.startswith("old/")}
    new = {name: data for name, data in files.items() if not name.startswith("old/")}
    with on_disk(old) as before, on_disk(new) as after:
        _any_of(
            [("diff", before, after), ("diff", after, before, "--json"), ("diff", after, after)]
        )


def export(files):
    with on_disk(files) as path:
        targets = [(keys, f"{path}.{suffix}") for keys in _KEYS[:2] for suffix in _SUFFIXES]
        _any_of([("export", path, *keys, "-o", target, "--force") for keys, target in targets])
