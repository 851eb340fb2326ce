"""ls, info and show."""

import datetime
import ipaddress
import json
import math
from fractions import Fraction

import joblib
import numpy as np
import pyarrow as pa
import torch
from sklearn.preprocessing import StandardScaler

import archiver
from tests.helpers import forged_manifest

SCALE = 3


def test_ls_shows_the_tree_folded_with_ties_and_cycles(cli):
    weight = torch.ones(4, 8).bfloat16()
    obj = {
        "model": {"wte": weight, "head": weight.detach()},
        "layer": torch.nn.Linear(2, 1),
        "losses": list(range(100, 600)),
        "table": pa.table({"id": [1, 2], "name": ["a", "b"]}),
        datetime.date(2024, 1, 2): np.float32(0.1),
    }
    obj["self"] = obj
    archiver.dump(obj, "a")

    lines = [line[5:].strip() for line in cli("ls", "a").stdout.splitlines()]

    assert lines == [
        "dict (6 items)",
        "├─ model                      dict (2 items)",
        "│  ├─ wte   torch.Tensor bfloat16 [4, 8]",
        "│  └─ head  torch.Tensor bfloat16 [4, 8]  same as ['model']['wte']",
        "├─ layer                      torch.nn.modules.linear.Linear",
        "│  ├─ .weight  torch.nn.Parameter float32 [1, 2]",
        "│  └─ .bias    torch.nn.Parameter float32 [1]",
        "├─ losses                     list (500 items)",
        *(f"│  ├─ {n}  {100 + n}" for n in range(5)),
        "│  └─ … 495 more",
        "├─ table                      pyarrow.Table [2, 2]",
        "│  ├─ id    int64",
        "│  └─ name  string",
        "├─ datetime.date(2024, 1, 2)  0.1",
        "└─ self                       dict (6 items)  same as the object",
    ]
    assert len(cli("ls", "a", "--depth", 1).stdout.splitlines()) == 7
    assert len(cli("ls", "a", "losses", "--all").stdout.splitlines()) == 501
    assert cli.json("ls", "a", "layer", "weight")["dumps"] == [
        {
            "place": "['layer'].weight",
            "type": "torch.nn.Parameter",
            "dtype": "float32",
            "shape": [1, 2],
            "nbytes": 8,
        }
    ]
    assert "The nearest: 'model'" in cli.error("ls", "a", "modle")


def test_every_dump_is_listed_and_can_be_chosen(cli):
    with archiver.Pickler("a") as pickler:
        pickler.dump({"x": 1})
        pickler.dump({7: ["first", "last"]})

    assert [line.split("  ")[0] for line in cli("ls", "a").stdout.splitlines()] == [
        *("dump 0", "└─ x", "dump 1", "└─ 7")
    ]
    assert cli("show", "a", "--dump", 1, "--", 7, -1).stdout == "last\n"
    assert "holds 2" in cli.error("show", "a", "--dump", 2)


def test_ls_and_info_import_no_array_library(cli):
    archiver.dump([torch.ones(2), np.ones(2), pa.table({"a": [1]}), Fraction(1, 3)], "a.zip")

    for command in ("ls", "info"):
        log = cli(command, "a.zip", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        imported = {line.split("|")[-1].strip() for line in log.splitlines()}
        assert "typer" in imported and not imported & {"torch", "pandas", "numpy", "pyarrow"}


def test_info_names_what_a_load_would_trust_and_run(cli):
    offset = 1
    obj = {"scaler": StandardScaler(), "f": lambda x: math.sqrt(x) * SCALE + offset}
    archiver.dump(
        {**obj, "w": torch.zeros(10_000)}, "a", metadata={"loss": math.nan}, compression="zstd"
    )

    facts = cli.json("info", "a")
    text = cli("info", "a").stdout

    assert (facts["format"], facts["container"], facts["signers"]) == ("2.0", "directory", [])
    assert facts["metadata"] == {"loss": "NaN"}
    assert facts["stored_nbytes"] < 40_000 < facts["nbytes"]
    assert facts["untrusted"] == ["sklearn.preprocessing._data.StandardScaler"]
    (code,) = facts["code"]
    assert facts["needs_full_trust"] and code["closure"] == ["offset"]
    assert [each["name"] for each in code["globals"]] == ["SCALE", "math"]
    assert "<lambda>" in text and "captures math (module math)" in text
    pins = cli("info", "a", "--requirements").stdout.split()
    assert f"torch=={torch.__version__.partition('+')[0]}" in pins
    assert any(pin.startswith("scikit-learn==") for pin in pins)


def test_info_does_not_take_a_manifest_at_its_word(cli):
    archiver.dump(StandardScaler(), "a")
    with forged_manifest(cli.folder / "a") as manifest:
        manifest["content"]["names"] = []
        manifest["content"]["packages"] = {"a": ["--index-url=x", "1"], "b": ["b", "1\n-e ."]}

    facts = cli.json("info", "a")

    assert facts["untrusted"] == ["sklearn.preprocessing._data.StandardScaler"]
    assert facts["requirements"] == ["b"]


def test_show_summarises_arrays_tables_and_values(cli):
    table = pa.table({"n": range(50), "day": [datetime.date(2024, 1, 2), None] * 25})
    weights = torch.tensor([[-2, 0.5, math.nan], [8, math.inf, 1.5]]).bfloat16().t()
    archiver.dump({"w": weights, "t": table, "config": {"betas": (0.9, 0.99)}}, "a")

    found = cli.json("show", "a", "w")

    assert [found[name] for name in ("min", "max", "mean", "nan", "infinite")] == [-2, 8, 2, 1, 1]
    assert found["first"] == [-2, 8, 0.5, "Infinity", "NaN", 1.5]
    assert [each["count"] for each in found["histogram"]] == [1, 0, 1, 1, 0, 0, 0, 0, 0, 1]
    assert "NaN       1\n" in cli("show", "a", "w").stdout
    assert cli("show", "a", "t", "-n", 2).stdout.splitlines()[1:] == [
        *("n  day", "0  2024-01-02", "1  null", "… 48 more rows")
    ]
    assert cli("show", "a", "config").stdout == "{'betas': (0.9, 0.99)}\n"


def test_show_builds_an_object_only_with_trust(cli):
    archiver.dump({"host": ipaddress.IPv4Address("127.0.0.1")}, "a")

    assert "--trust NAME" in cli.error("show", "a", "host")
    shown = cli("show", "a", "host", "--trust", "ipaddress.IPv4Address").stdout
    assert shown == "IPv4Address('127.0.0.1')\n"


def test_foreign_pickles_are_listed_and_shown_as_they_are(cli):
    torch.save({"w": torch.arange(6.0).reshape(2, 3)[:, 1]}, "old.pt")
    joblib.dump([np.asfortranarray([[1, 2], [3, 4]]), StandardScaler()], "old.joblib", compress=3)

    assert "torch.Tensor float32 [2]" in cli("ls", "old.pt").stdout
    assert cli.json("show", "old.pt", "w")["first"] == [1, 4]
    assert cli.json("show", "old.joblib", 0)["first"] == [1, 2, 3, 4]
    assert "StandardScaler" in cli("info", "old.joblib").stdout
    assert "`archiver import`" in cli.error("verify", "old.pt")


def test_safetensors_are_listed_shown_and_compared_without_torch(cli):
    import safetensors.numpy

    state = {"bias": np.arange(3, dtype="f4"), "weight": np.eye(2)}
    safetensors.numpy.save_file(state, "whole.safetensors")
    for name in state:
        safetensors.numpy.save_file({name: state[name]}, f"{name}.safetensors")
    with open("model.safetensors.index.json", "w") as index:
        json.dump({"weight_map": {name: f"{name}.safetensors" for name in state}}, index)
    archiver.dump({key: torch.from_numpy(each) for key, each in state.items()}, "run")

    assert "float64" in cli("ls", index.name).stdout
    assert "safetensors file" in cli("info", index.name).stdout
    assert "0  1  2" in cli("show", index.name, "bias").stdout
    cli("diff", "whole.safetensors", index.name)
    cli("diff", "run", index.name)
    safetensors.numpy.save_file({"bias": state["bias"] + 1}, "bias.safetensors")
    assert "bias" in cli("diff", "run", index.name, status=1).stdout
