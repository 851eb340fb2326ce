"""import and export. The formats' details are in tests/foreign."""

import json
import os
import pickle
import shutil
import time

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import archiver
from tests.helpers import MIB, ROOT
from tests.pickling.formats.test_load import MakesFolder, tensors


def assert_same_tensors(found, wanted):
    assert sorted(found) == sorted(wanted)
    for name, tensor in wanted.items():
        torch.testing.assert_close(found[name], tensor, rtol=0, atol=0)


def test_distilgpt2_goes_in_through_a_compressed_zip_and_out(cli):
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM

    os.mkdir("before"), os.mkdir("after")
    for name in ("model.safetensors", "config.json"):
        os.symlink(hf_hub_download("distilbert/distilgpt2", name), f"before/{name}")
    shutil.copy("before/config.json", "after")

    cli("import", "before/model.safetensors", "model.zip", "--compression", "zstd")
    cli("export", "model.zip", "-o", "after/model.safetensors")

    assert os.path.getsize("model.zip") < 0.9 * os.path.getsize("before/model.safetensors")
    tokens = torch.tensor([[464, 3290, 318]])
    logits = [
        AutoModelForCausalLM.from_pretrained(name)(tokens).logits for name in ("before", "after")
    ]
    assert torch.equal(*logits)


def test_a_torch_file_is_imported_and_exported_with_no_torch(cli):
    saved = tensors()
    saved["slice"] = torch.arange(1000)[10:12]
    torch.save({"model": saved, "step": 3}, "old.pt")

    cli("import", "old.pt", "a")
    cli("export", "a", "model", "-o", "out.safetensors")

    loaded = archiver.load("a", select="model")
    assert_same_tensors(loaded, saved)
    assert type(loaded["parameter"]) is torch.nn.Parameter and loaded["parameter"].requires_grad
    assert loaded["view"].untyped_storage().data_ptr() == loaded["base"].data_ptr()
    assert loaded["slice"].untyped_storage().nbytes() == 16
    assert_same_tensors(safetensors.torch.load_file("out.safetensors"), saved)
    assert cli("diff", "old.pt", "a").stdout == "no differences\n"
    assert cli("info", "a", "--requirements").stdout == "torch\n"
    assert "['step'] is a" in cli.error("export", "a", "-o", "all.safetensors")


def test_a_torch_file_of_other_objects_takes_torch_and_trust(cli):
    model = torch.nn.Linear(2, 2)
    torch.save(model, "old.pt")
    trust = "--trust", "torch.nn.modules.linear.Linear"

    assert trust[1] in cli.error("import", "old.pt", "a")
    assert "torch" in cli.error("import", "old.pt", "a", *trust)
    cli("import", "old.pt", "a", *trust, env={"PYTHONPATH": str(ROOT)})
    cli("export", "a", "-o", "out.safetensors")

    assert_same_tensors(safetensors.torch.load_file("out.safetensors"), model.state_dict())


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        joblib.dump,
        lambda obj, file: file.write(pickle.dumps(obj)),
        lambda obj, file: np.savez(file, a=np.array([obj])),
    ],
)
def test_import_runs_nothing_without_trust(cli, save):
    with open("old", "wb") as file:
        save(MakesFolder(cli.folder / "made"), file)

    assert "mkdir" in cli.error("import", "old", "a")
    assert os.listdir() == ["old"]


def test_trust_all_allows_anything(cli):
    joblib.dump([np.ones(2), MakesFolder(cli.folder / "made")], "old")

    cli("import", "old", "a", "--trust-all")

    assert os.path.isdir("made") and archiver.load("a", select=0).tolist() == [1, 1]


def test_several_files_become_a_dict_and_shards_count_as_one(cli):
    shards = {f"model-0000{n}-of-00002.safetensors": {f"w{n}": torch.ones(n)} for n in (1, 2)}
    for name, shard in shards.items():
        safetensors.torch.save_file(shard, name, metadata={"format": "pt"})
    index = {"weight_map": {key: name for name, shard in shards.items() for key in shard}}
    (cli.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    np.save("matrix.npy", matrix := np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)))
    np.savez_compressed("pair.npz", big=np.arange(3 * MIB), empty=np.ones((0, 2)))
    pq.write_table(table := pa.table({"n": [1, 2]}), "facts.parquet")
    (cli.folder / "sales.csv").write_text("Sales\n\nitem;price\ntea;1,5\n")

    done = cli("import", *shards, "matrix.npy", "pair.npz", "facts.parquet", "sales.csv", "a")
    cli("import", ".", "b", "--numpy")

    loaded = archiver.load("a")
    assert list(loaded) == ["model", "matrix", "pair", "facts", "sales"]
    assert_same_tensors(loaded["model"], {"w1": torch.ones(1), "w2": torch.ones(2)})
    np.testing.assert_array_equal(loaded["matrix"], matrix, strict=True)
    np.testing.assert_array_equal(loaded["pair"]["big"], np.arange(3 * MIB), strict=True)
    assert loaded["pair"]["empty"].shape == (0, 2) and loaded["facts"].equals(table)
    assert loaded["sales"].to_pylist() == [{"item": "tea", "price": 1.5}]
    assert "note:" in done.stderr and "'Sales'" in done.stderr
    np.testing.assert_array_equal(archiver.load("b")["w2"], np.ones(2, "f4"), strict=True)
    assert archiver.open("b").metadata == {"format": "pt"}
    assert "2 shards" in cli.error("import", next(iter(shards)), "c")


def test_import_refuses_what_would_lose_something(cli):
    np.save("a.npy", np.ones(2)), np.savez("a.npz", x=np.ones(2))
    (cli.folder / "two.pkl").write_bytes(pickle.dumps(1) + pickle.dumps(2))

    assert "--force" in cli.error("import", "a.npy", "two.pkl")
    assert "both become" in cli.error("import", "a.npy", "a.npz", "out")
    assert "would be lost" in cli.error("import", "two.pkl", "out")
    assert "export" in cli.error("import", "a.npy", "out.csv")
    assert sorted(os.listdir()) == ["a.npy", "a.npz", "two.pkl"]


def test_a_flag_settles_an_ambiguous_csv_from_a_pipe(cli):
    def piped(*flags):
        reading, writing = os.pipe()
        os.write(writing, b"item;weight\ntea;1.250\n")
        os.close(writing)
        with open(reading) as stdin:
            run = cli if flags else cli.error
            return run("import", "/dev/stdin", "a", "--from", "csv", *flags, stdin=stdin)

    assert "--decimal" in piped()
    piped("--decimal", ",")

    assert archiver.load("a")["weight"].to_pylist() == [1250]


def test_exported_cells_do_not_run_as_formulas(cli):
    archiver.dump(pa.table({"=name": ["=1+1", "ok"], "n": [-1, 2]}), "a")

    assert "2 cells" in cli("export", "a", "-o", "out.csv").stderr
    assert (cli.folder / "out.csv").read_text() == '"\'=name","n"\n"\'=1+1",-1\n"ok",2\n'
    assert "--force" in cli.error("export", "a", "-o", "out.csv", "--raw")
    cli("export", "a", "-o", "out.csv", "--raw", "--force")
    assert (cli.folder / "out.csv").read_text() == '"=name","n"\n"=1+1",-1\n"ok",2\n'


def test_a_frame_is_shown_and_exported_with_or_without_pandas(cli):
    plain = pd.DataFrame({"n": [1, 2]}, pd.Index(["a", "b"], name="key"))
    odd = pd.DataFrame({"o": [{"a": 1}, None]}, pd.period_range("2024-01", periods=2, freq="M"))
    archiver.dump({"plain": plain, "odd": odd}, "a")
    with_pandas = {"PYTHONPATH": str(ROOT)}

    assert cli.json("show", "a", "plain")["rows"] == [[1, "a"], [2, "b"]]
    cli("export", "a", "plain", "-o", "plain.feather")
    assert "without pandas" in cli("show", "a", "odd").stderr
    assert "pandas" in cli.error("export", "a", "odd", "-o", "odd.csv")
    cli("export", "a", "odd", "-o", "odd.csv", env=with_pandas)

    assert pd.read_feather("plain.feather").to_dict("list") == {"n": [1, 2], "key": ["a", "b"]}
    rows = (cli.folder / "odd.csv").read_text().splitlines()
    assert rows[1:] == ['"{\'a\': 1}","2024-01"', ',"2024-02"']


def test_a_target_that_appears_meanwhile_is_not_replaced(cli):
    os.mkfifo("slow.csv")
    process = cli.start("import", "slow.csv", "a")

    with open("slow.csv", "w") as pipe:  # The command has looked at its target by now.
        archiver.dump("theirs", "a")
        pipe.write("a,b\n1,2\n")

    assert "already there" in process.communicate()[1] and process.returncode == 2
    assert archiver.load("a") == "theirs"


@pytest.mark.parametrize("backend", ["s3", "hdfs"], indirect=True)
def test_files_are_imported_from_urls_and_exported_to_them(cli, backend):
    weights = {"w": torch.randn(3 * MIB).bfloat16()}
    backend.write("in/model.safetensors", safetensors.torch.save(weights))
    backend.write("in/rows.csv", b"a,b\n1,x\n")
    url = backend.url

    cli("import", url("in/model.safetensors"), url("in/rows.csv"), url("run"))
    cli("export", url("run"), "model", "-o", url("out/model.safetensors"))
    cli("export", url("run"), "rows", "-o", url("out/rows.parquet"))

    assert_same_tensors(safetensors.torch.load(backend.read("out/model.safetensors")), weights)
    rows = pq.read_table(pa.BufferReader(backend.read("out/rows.parquet")))
    assert rows.to_pylist() == [{"a": 1, "b": "x"}]
    assert len([name for name in backend.files() if name.startswith("out/")]) == 2


def peak_mib(cli, *args):
    process = cli.start(*args, stdout=None, stderr=None)
    peak = 0
    while time.sleep(0.01) or process.poll() is None:
        with open(f"/proc/{process.pid}/status") as status:
            peak = max([peak, *(int(line.split()[1]) for line in status if "VmHWM" in line)])
    assert process.returncode == 0
    return peak / 1024


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's /proc")
def test_an_array_larger_than_the_budget_passes_through(cli):
    np.lib.format.open_memmap("big.npy", "w+", "f4", (128 * MIB,))

    assert peak_mib(cli, "import", "big.npy", "a", "--compression", "zstd") < 256
    assert peak_mib(cli, "export", "a", "-o", "big.safetensors") < 256
    assert peak_mib(cli, "import", "big.safetensors", "b", "--compression", "zstd") < 256

    assert archiver.open("b").outline()["array"].shape == (128 * MIB,)
    os.remove("big.safetensors")
