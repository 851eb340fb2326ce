"""The manual's reference for the commands is complete, and so it pins the keys of `--json`."""

import json
import math
import os
import re
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import typer

import archiver
from archiver.checkpoints import Checkpoints
from archiver.cli.commands import app
from tests.codecs.labelled.commands import run
from tests.helpers import ROOT

SAMPLES = ROOT / "tests/release/samples"
COMMANDS = typer.main.get_command(app).commands
PAGES = {
    name: (ROOT / f"docs/{name}.md").read_text("utf-8")
    for name in ("cli", "inspecting", "managing", "importing", "exporting")
}
FLAG = r"(?<![\w-])--?[a-z][a-z-]*"
SCALARS = {"string": str, "integer": int, "boolean": bool, "null": type(None), "object": dict}


def flags_in_tables(text):
    return {*re.findall(FLAG, " ".join(re.findall(r"^\| (`-.*?) \|", text, re.MULTILINE)))}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_documented(name):
    options = [each for each in COMMANDS[name].params if each.param_type_name == "option"]
    sections = (part for page in PAGES.values() for part in page.split("\n## "))
    usage = re.compile(rf"```text\narchiver {name} (.*?)```", re.DOTALL)
    (section,) = filter(usage.search, sections)
    flags = {flag for each in options for flag in each.opts}

    assert {*re.findall(FLAG, usage.search(section)[1])} == {each.opts[0] for each in options}
    assert flags_in_tables(section) <= flags
    assert flags <= flags_in_tables(section) | flags_in_tables(PAGES["cli"])
    assert f"| [`{name}`](" in PAGES["cli"]
    assert all(each.help.endswith(".") for each in COMMANDS[name].params)


class Reference:
    """Checks reports against the tables of cli-json.md, and records which keys they had."""

    def __init__(self):
        self.types, self.seen = {}, defaultdict(set)
        for section in re.split(r"\n#+ ", (ROOT / "docs/cli-json.md").read_text("utf-8"))[1:]:
            rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", section, re.MULTILINE)
            self.types[section.partition("\n")[0].lower().replace(" ", "-")] = dict(rows)

    def check(self, report, record):
        for key, value in report.items():
            owner = "value" if record == "show" and key not in self.types["show"] else record
            assert key in self.types[owner], f"{key!r} is not documented under {owner}"
            kinds = self.types[owner][key].split(" or ")
            assert any(self._fits(value, kind) for kind in kinds), (owner, key, value)
            self.seen[owner].add(key)

    def _fits(self, value, kind):
        if (item := kind.removeprefix("list of ")) != kind:
            return type(value) is list and all(self._fits(each, item) for each in value)
        if link := re.fullmatch(r"\[.*\]\(#(.*)\)", kind):
            self.check(value, link[1])
            return True
        if kind == "number":
            return type(value) in (int, float) or value in ("NaN", "Infinity", "-Infinity")
        return kind == "any" or type(value) is SCALARS[kind]


def make_archives():
    Path("files").mkdir()
    Path("files/run").write_text("one\ntwo\n")
    Path("files/link").symlink_to("run")
    script = {"__name__": "__main__", "math": math}
    shared = {
        "files": archiver.Folder("files"),
        "code": eval("(lambda a: lambda: math.sqrt(a))(4)", script),
        "plain": [{"a": 1}] * 2,
    }
    old = {"w": np.array([1, 2, np.nan]), "t": pa.table({"n": [1]}), "p": torch.ones(1)}
    archiver.dump({**shared, **old, "gone": 1}, "old", compression="zstd")
    os.chmod("files/run", 0o755)
    new = {"w": np.arange(3.0), "t": pa.table({"n": [2]}), "p": torch.ones(1, requires_grad=True)}
    archiver.dump({**shared, **new, "added": 1}, "new")

    shutil.copytree("new", "damaged")
    for part in Path("damaged").rglob("*.bin"):
        part.write_bytes(bytes(part.stat().st_size))
    Path("new", f"w-20200101T000000Z-{'0' * 20}").mkdir()
    torch.save(torch.ones(2), "plain.pt")
    run("keygen", "alice")
    run("cp", "new", "sealed.zip", "--sign-with", "alice.key", "--encrypt-to", "alice.pub")
    with Checkpoints("steps", encrypt_to="alice.pub") as steps:
        steps.save(1, {}, metrics={"loss": 0.5})


RUNS = {
    0: [
        *("ls old", "ls steps", "ls steps --decrypt-with alice.key", "ls @1.1/shard.zip"),
        *("ls @2.0/libraries.zip", "ls @2.0/table.zip"),
        *(f"show old {keys}" for keys in ("w", "t", "plain", "files", "files run")),
        *("info old", "info sealed.zip", "info plain.pt", "info @1.1/shard.zip"),
        *("verify old", "verify sealed.zip --signed-by alice.pub"),
        *("diff old old", "gc new --dry-run"),
    ],
    1: ["verify damaged", "verify old --signed-by alice.pub", "diff old new"],
}


def test_json_has_exactly_the_documented_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_archives()
    reference = Reference()

    for status, lines in RUNS.items():
        for command, *words in map(str.split, lines):
            args = (SAMPLES / word[1:] if word[0] == "@" else word for word in words)
            reference.check(json.loads(run(command, *args, "--json", status=status)), command)

    assert reference.seen == {record: set(keys) for record, keys in reference.types.items()}
    with_json = {
        name for name, each in COMMANDS.items() if any("--json" in p.opts for p in each.params)
    }
    assert with_json <= reference.seen.keys()
    locked = json.loads(run("info", "sealed.zip", "--json"))
    assert locked["locked"] and not locked.keys() & {"metadata", "stores", "compression"}
