"""pack and extract, and the files of a folder in the other commands."""

import io
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import archiver
from archiver import Folder
from tests.codecs.folders.trees import NOT_UTF_8, exactly, forge, held, make, page
from tests.helpers import MIB

FILES = {
    "README.md": b"# Pets\r\n\x1b[31mred\nthird\n",
    "empty": None,
    "images/cats/1.jpg": b"\xff\xd8" * MIB,
    "images/cats/best.jpg": "1.jpg",
    "images/dogs/2.jpg": b"\xff\xd9" * MIB,
    "images/dogs/friend.jpg": "../cats/1.jpg",
    "run.sh": b"#!/bin/sh\n",
    NOT_UTF_8: b"",
}


@pytest.fixture
def data(tmp_path):
    (make(tmp_path / "data", FILES) / "run.sh").chmod(0o755)
    archiver.dump(Folder(tmp_path / "data"), tmp_path / "a", durable=False)
    return tmp_path / "data"


@pytest.mark.quick
def test_pack_and_extract(cli, data):
    before = exactly(data)
    make(data, {"x.tmp": b"", ".git/config": b""})
    options = ["--exclude", "*.tmp", "--exclude", ".git", "--metadata", "version=1.10"]
    cli("pack", "data", "a.zip", *options, "--compression", "zstd")
    cli("extract", "a.zip", "-o", "out")
    assert exactly(Path("out")) == before
    assert cli.json("info", "a.zip")["metadata"] == {"version": "1.10"}

    assert "--force" in cli.error("pack", "data", "a.zip")
    cli("pack", "data", "a.zip", "--force")
    assert "Pass --force to" in cli.error("extract", "a.zip", "-o", "out")
    cli("extract", "a.zip", "-o", "out", "--force")
    assert held(Path("out")) == held(data)


def test_pack_takes_unchanged_parts_from_a_base(cli, data):
    cli("pack", "data", "b", "--base", "a")
    assert sum(p.stat().st_size for p in Path("b").glob("w-*/*") if p.stat().st_nlink > 1) > 4 * MIB


def test_the_refusals_of_pack_name_a_flag_that_helps(cli, data):
    make(data.parent, {"blob": b"1", "data/model": "../blob"})
    assert "data/model: this link points outside" in (error := cli.error("pack", "data", "b"))
    assert "Pass --follow-links to" in error and not os.path.exists("b")
    cli("pack", "data", "b", "--follow-links")
    assert archiver.load("b")["model"] == b"1"
    for source, cause in {"gone": "no such folder", "blob": "not a folder", "-": "stdin"}.items():
        assert cause in cli.error("pack", source, "c")


def test_keys_lead_into_the_object_and_then_into_the_folder(cli, data):
    obj = {"files": Folder(data), "note.txt": b"small", "big": bytes(MIB), "..": b"", "step": 1}
    archiver.dump(obj, "b", durable=False)
    for keys in (["files", "images", "cats"], ["files", "images/dogs/friend.jpg"], ["note.txt"]):
        cli("extract", "b", *keys, "-o", "out")
    cli("extract", "b", "big", "-o", "out")
    cat = FILES["images/cats/1.jpg"]
    expected = {"1.jpg": cat, "best.jpg": "1.jpg", "friend.jpg": cat, "note.txt": b"small"}
    assert held(Path("out")) == expected | {"big": bytes(MIB)}

    for keys, cause in [
        ([], "Name the keys of one that it holds: ['files']"),
        (["step"], "not a Folder"),
        ([".."], "cannot be the name of a file"),
        (["files", "imagez"], "The nearest: 'images/'"),
        (["files", "run.sh", "README.md"], "['files']['run.sh'] is not a folder"),
        (["files", "images/dogs"], "'images/dogs/friend.jpg' points outside 'images/dogs/'"),
    ]:
        assert cause in cli.error("extract", "b", *keys, "-o", "other")
    assert not os.path.exists("other")


def test_streams(cli, data):
    with cli.start("pack", "data", "-") as packer, open("out.tar", "wb") as file:
        cli("extract", "-", "-o", "-", stdin=packer.stdout, stdout=file, stderr=subprocess.PIPE)
    assert packer.returncode == 0
    with tarfile.open("out.tar") as tar:
        tar.extractall("out", filter="tar")
    assert held(Path("out")) == held(data) and os.access("out/run.sh", os.X_OK)
    assert cli("extract", "a", "run.sh", "-o", "-").stdout == "#!/bin/sh\n"

    archiver.copy("a", "a.zip")
    for command, *rest in (["ls"], ["info"], ["show", "run.sh"], ["verify"], ["diff", "a"]):
        expected = cli(command, "a.zip", *rest).stdout.replace(
            str(data.parent / "a.zip"), "<stdin>"
        )
        with open("a.zip") as file:
            assert cli(command, "-", *rest, stdin=file).stdout == expected
    assert "<stdin>" in cli("verify", "-", status=1).stdout
    assert "only once" in cli.error("diff", "-", "-")


def test_every_reading_command_checks_the_signer(cli, data):
    cli("keygen", "data/alice")
    cli("keygen", "bob")
    done = cli("pack", "data", "signed", "--sign-with", "data/alice.key")
    assert "private key" in done.stderr and "alice.key" not in archiver.load("signed")
    archiver.Checkpoints("run", sign_with="data/alice.key").save(1, "state")
    commands = [["ls"], ["info"], ["show", "run.sh"], ["extract", "-o", "out"], ["diff", "signed"]]
    for command in [*([name, "signed", *rest] for name, *rest in commands), ["ls", "run"]]:
        assert "sign" in cli.error(*command, "--signed-by", "bob.pub")
        cli(*command, "--signed-by", "bob.pub", "--signed-by", "data/alice.pub")
    assert "sign" in cli.error("diff", "signed", "a", "--signed-by", "data/alice.pub")


def test_ls(cli, data):
    assert cli("ls", "a", "--depth", "2").stdout.splitlines() == [
        "4.0 MiB  archiver.Folder (5 files)",
        "   23 B  ├─ README.md             file",
        "    0 B  ├─ caf\\udce9 \\udcff.txt  file",
        "    0 B  ├─ empty/                folder (0 files)",
        "4.0 MiB  ├─ images/               folder (2 files)",
        "2.0 MiB  │  ├─ cats/  folder (1 file)",
        "2.0 MiB  │  └─ dogs/  folder (1 file)",
        "   10 B  └─ run.sh                file (executable)",
    ]
    (cats,) = cli.json("ls", "a", "images/cats")["dumps"]
    assert [(each["place"], each["type"], each.get("target")) for each in cats["members"]] == [
        ("['images/cats/1.jpg']", "file", None),
        ("['images/cats/best.jpg']", "link", "1.jpg"),
    ]
    many = Folder(make(data / "many", {f"{n:02}/x": b"" for n in range(50)}))
    archiver.dump([many, many], "b", durable=False)
    lines = cli("ls", "b").stdout.splitlines()
    assert lines[-2].endswith("… 60 more") and lines[-1].endswith("same as [0]")
    assert len(cli("ls", "b", "0", "--all").stdout.splitlines()) == 101


def test_show(cli, data):
    pq.write_table(pa.table({"n": range(5)}), file := io.BytesIO(), row_group_size=2)
    make(data, {"t.parquet": file.getvalue(), "cut.parquet": file.getvalue()[:-9]})
    archiver.dump(Folder(data), "a", durable=False)
    assert cli("show", "a", "README.md", "-n", "2").stdout == "# Pets\n\\x1b[31mred\n… of 23 B\n"
    assert cli("show", "a", "images/cats/best.jpg").stdout.startswith("b'\\xff\\xd8\\xff")
    assert "dogs/  folder (1 file)" in cli("show", "a", "images").stdout
    table = cli.json("show", "a", "t.parquet", "-n", "3")
    assert (table["shape"], table["header"], table["rows"]) == ([5, 1], ["n"], [[0], [1], [2]])
    assert "['cut.parquet']: this is not a whole Parquet" in cli.error("show", "a", "cut.parquet")


@pytest.mark.parametrize("options", [[], ["--sign-with", "alice.key"]], ids=["fast", "strong"])
def test_diff(cli, data, options):
    cli("keygen", "alice")
    os.utime(data / "README.md", (0, 0))
    cli("pack", "data", "same", *options)
    assert cli("diff", "a", "same").stdout == "no differences\n"

    (data / "run.sh").chmod(0o644)
    (data / "empty").rmdir()
    (data / "images/cats/best.jpg").unlink()
    last_byte = FILES["images/dogs/2.jpg"][:-1] + b"!"
    make(data, {"A/new": b"1", "images/dogs/2.jpg": last_byte, "images/cats/best.jpg": "none"})
    cli("pack", "data", "b", *options)
    assert [
        " ".join(line.split()) for line in cli("diff", "a", "b", status=1).stdout.split("\n")
    ] == [
        "+ ['A/new'] file",
        "- ['empty/'] folder (0 files)",
        "~ ['images/cats/best.jpg'] link to 1.jpg → link to none",
        "~ ['images/dogs/2.jpg'] file: its content changed",
        "~ ['run.sh'] no longer executable",
        "1 added, 1 removed, 3 changed",
        "",
    ]


def test_verify_names_the_files_that_are_lost(cli, data):
    assert "(5 files, " in cli("verify", "a").stdout
    shutil.copytree("a", "b")
    next(p for p in Path("a").glob("w-*/*") if p.read_bytes().startswith(b"\xff\xd9")).unlink()
    found = cli.json("verify", "a", status=1)
    assert found["damaged"] == ["['images/dogs/2.jpg']"]
    assert {"['README.md']", "['images/cats/']", "['run.sh']"} < {*found["intact"]}
    cli("extract", "a", "images/cats", "-o", "cats")

    next(p for p in Path("b").glob("w-*/*") if b'"names"' in p.read_bytes()).unlink()
    assert cli.json("verify", "b", status=1)["damaged"] == [""]


def test_a_forged_index_fails_verify_and_reaches_no_stream(cli, tmp_path):
    forge(tmp_path / "a", [page([("a", "."), ("a/", None), ("a/b", "..")])])
    assert "also the name of" in cli("verify", "a", status=1).stdout
    assert "malformed" in cli.error("extract", "a", "-o", "-")
