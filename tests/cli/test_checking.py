"""verify, diff, cp and gc."""

import datetime
import math
import os
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch

import archiver
from tests import backends
from tests.helpers import MIB

OLD_WRITE = "w-20200101T000000Z-" + "0" * 20


def damage(folder, marker):
    (part,) = (file for file in folder.glob("w-*/*") if marker in file.read_bytes())
    part.write_bytes(part.read_bytes().replace(marker, marker[:-1] + b"!", 1))


def test_verify_names_what_is_lost_and_what_is_left(cli):
    bad = np.frombuffer(b"rotten" * 4, np.uint8)
    archiver.dump({"model": {"a": np.ones(3), "b": bad, "tied": bad}, "step": 7}, "a")
    assert cli("verify", "a").stdout.startswith("ok")
    damage(cli.folder / "a", b"rotten")

    found = cli.json("verify", "a", status=1)

    assert found["damaged"] == ["['model']['b']", "['model']['tied']"]
    assert found["intact"] == ["['model']['a']", "['step']"]
    assert "Lost:\n  ['model']['b']\n" in cli("verify", "a", status=1).stdout
    assert "['model']['b']" in cli.error("show", "a", "model", "b")
    assert "['model']['b']" in cli.error("cp", "a", "b.zip")
    assert "['model']['b']" in cli.error("export", "a", "model", "-o", "b.npz")
    assert os.listdir() == ["a"]


def test_verify_fails_on_a_damaged_stream_or_a_cut_zip(cli):
    archiver.dump({"stream": np.ones(3)}, "a")
    damage(cli.folder / "a", b"stream")
    (cli.folder / "cut.zip").write_bytes(archiver.dumps(np.ones(100))[:-40])

    for name in ("a", "cut.zip"):
        assert "No part of it can be loaded" in cli("verify", name, status=1).stdout
    assert "no such archive" in cli.error("verify", "missing")


def version(changed):
    layer = torch.nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, 2.0 + changed / 4]])
    obj = {
        "layer": layer,
        "half": torch.tensor([1, math.nan if changed else 2, 3 + changed]).bfloat16(),
        "integers": np.array([np.iinfo("i8").max if changed else np.iinfo("i8").min]),
        "grown": np.ones(2 + changed),
        "masked": np.ma.array([1, 2], mask=[0, changed]),
        "table": pa.table({"same": [math.nan, 1], "other": ["a", "ab"[changed]]}),
        "blob": bytes([changed]) * MIB,
        "zero": -0.0 if changed else 0.0,
        "days": {datetime.date(2024, 1, 1): 1, datetime.date(2024, 1, 2): 2 + changed},
        "added" if changed else "removed": None,
        # The rest is equal, though its bytes in the archive differ.
        "order": np.array([[1, 2], [3, 4]], order="CF"[changed]),
        "keys": dict(sorted({"a": math.nan, "b": {1, 9}}.items(), reverse=changed)),
    }
    return {**obj, "cycle": (cycle := []).append(cycle) or cycle}


def test_diff_reports_each_change_and_nothing_else(cli):
    archiver.dump(version(False), "a", metadata={"step": 1})
    archiver.dump(version(True), "b.zip", metadata={"step": 2}, compression="zstd")

    lines = [
        " ".join(line.split()) for line in cli("diff", "a", "b.zip", status=1).stdout.splitlines()
    ]

    assert lines == [
        "~ metadata['step'] 1 → 2",
        "~ ['layer'].weight 1 of 2 items changed, by at most 0.25",
        "~ ['half'] 2 of 3 items changed, by at most 1; 1 to or from NaN",
        f"~ ['integers'] 1 of 1 item changed, by at most {2**64 - 1}",
        "~ ['grown'] numpy.ndarray float64 [2] → numpy.ndarray float64 [3]",
        "~ ['masked'] numpy.ma.MaskedArray int64 [2]: its content changed",
        "~ ['table'] changed columns: other",
        "~ ['blob'] bytes: its content changed",
        "~ ['zero'] 0.0 → -0.0",
        "~ ['days'][datetime.date(2024, 1, 2)] 2 → 3",
        "- ['removed'] None",
        "+ ['added'] None",
        "1 added, 1 removed, 10 changed",
    ]


def test_diff_reads_no_data_whose_digests_are_equal(cli):
    for name, step in (("a", 1), ("b", 2)):
        archiver.dump({"w": torch.ones(MIB), "t": pa.table({"n": range(MIB)}), "step": step}, name)
        for part in (cli.folder / name).glob("w-*/*.bin"):
            part.unlink()

    (change,) = cli.json("diff", "a", "b", status=1)["changes"]

    assert (change["place"], change["old"]["value"], change["new"]["value"]) == ("['step']", 1, 2)


@pytest.mark.parametrize("backend", ["s3", "hdfs"], indirect=True)
def test_cp_moves_between_containers_and_back_ends(cli, backend):
    obj = {"w": torch.zeros(MIB), "f": lambda: 1}
    archiver.dump(obj, "a", metadata={"step": 1})
    far = backend.url("small.zip")

    cli("cp", "a", far, "--compression", "zstd:3")
    cli("cp", far, "back", "--compression", "none")

    assert len(backend.read("small.zip")) < MIB / 10 and cli("verify", far).stdout.startswith("ok")
    assert cli("diff", far, "back").stdout == "no differences\n"
    assert torch.equal(archiver.load("back", select="w"), obj["w"])
    assert sum(store.stored_nbytes for store in archiver.open("back").stores) == 4 * MIB
    assert "--force" in cli.error("cp", "a", far)


def test_a_target_is_replaced_only_with_force(cli):
    archiver.dump("new", "a")
    archiver.dump("old", "b")

    assert "--force" in cli.error("cp", "a", "b")
    assert archiver.load("b") == "old"
    cli("cp", "a", "b", "--force")
    assert archiver.load("b") == "new"


@pytest.mark.parametrize("backend", ["local", "s3"], indirect=True)
def test_gc_removes_only_old_leftovers(cli, backend):
    url = backend.url("run")
    archiver.dump(np.ones(3), url, storage_options=backend.options)
    recent = OLD_WRITE.replace(
        "20200101T000000", f"{datetime.datetime.now(datetime.timezone.utc):%Y%m%dT%H%M%S}"
    )
    for name in (f"{recent}/0.bin", f"{OLD_WRITE}/notes.txt"):
        backend.write(f"run/{name}", b"x")
    kept = backend.files()
    backend.write(f"run/{OLD_WRITE}/0.bin", bytes(100))

    found = cli.json("gc", url, "--dry-run")["leftovers"]
    assert [(each["nbytes"], each["kept_because"]) for each in found] == [
        (100, None),
        (1, "recent"),
    ]
    assert len(backend.files()) == len(kept) + 1
    assert "removed 1 leftover, 100 B" in cli("gc", url).stdout
    assert backend.files() == kept
    cli("gc", url, "--older-than", 0)
    assert backend.files() == [name for name in kept if recent not in name]
    assert archiver.load(url, storage_options=backend.options).tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["run", "run.zip"])
def test_gc_spares_a_live_writer_and_sweeps_a_dead_one(cli, name):
    with archiver.Pickler(name) as pickler:
        pickler.dump(np.ones(MIB))
        assert "still being written" in cli("gc", name, "--older-than", "0s").stdout
        (live,) = cli.folder.glob("*/w-*")
        shutil.copytree(live, live.with_name(OLD_WRITE))

    assert "removed 1 leftover, 8.0 MiB" in cli("gc", name).stdout
    assert os.listdir() == [name] and archiver.load(name).sum() == MIB


def test_gc_leaves_all_when_in_doubt(cli):
    archiver.dump(np.ones(3), "a")
    (cli.folder / "a/manifest.json").write_text("{}")

    assert "manifest.json is damaged" in cli.error("gc", "a", "--older-than", 0)
    assert "not a folder above it" in cli.error("gc", ".")
    assert "not an age" in cli.error("gc", "a", "--older-than", "3")
    assert len(list(cli.folder.glob("a/w-*/*"))) == 2


def test_gc_aborts_abandoned_uploads_of_this_archive_alone(cli):
    s3 = backends.S3()
    names = [f"run/{OLD_WRITE}/0.bin", "run/theirs.csv", f"run2/{OLD_WRITE}/0.bin"]
    for name in names:
        s3.client.create_multipart_upload(Bucket=s3.bucket, Key=s3.prefix + name)

    assert "too recent" in cli("gc", s3.url("run")).stdout
    cli("gc", s3.url("run"), "--older-than", 0)

    assert sorted(s3.uploads()) == [s3.prefix + name for name in names[1:]]


def test_diff_sees_requires_grad_in_any_format(cli):
    def tensors(flag):
        same, plain = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=flag)
        return {"same": same, "tensor": plain, "weight": torch.nn.Parameter(torch.ones(2), flag)}

    torch.save(tensors(False), "old.pt")
    torch.save(tensors(True), "new.pt")
    archiver.dump(tensors(True), "new")

    for new in ("new.pt", "new"):
        assert cli("diff", "old.pt", new, status=1).stdout.splitlines() == [
            "~ ['tensor']  requires_grad is now True",
            "~ ['weight']  requires_grad is now True",
            "2 changed",
        ]
