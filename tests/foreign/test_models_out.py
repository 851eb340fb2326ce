"""Sharded safetensors and `.pt` files, as their own libraries load them."""

import json
import os
from collections import Counter, OrderedDict

import numpy as np
import pytest
import safetensors.numpy
import torch

import archiver
from archiver import foreign
from archiver.errors import ConversionWarning
from archiver.storage.local import LocalStorage
from tests.codecs.labelled.commands import run

INDEX = "model.safetensors.index.json"


@pytest.fixture(params=["command", "python"])
def export(request, tmp_path):
    def export(obj, path, max_shard_size=None):
        if request.param == "python":
            return foreign.write(obj, path, max_shard_size=max_shard_size)
        archiver.dump(obj, tmp_path / "saved", durable=False)
        flags = ["--max-shard-size", max_shard_size] if max_shard_size else []
        return run("export", tmp_path / "saved", "-o", path, *flags)

    return export


@pytest.mark.parametrize("name", ["", "pytorch_model.pt"], ids=["shards", "pt"])
def test_from_pretrained_loads_a_model_with_tied_weights(tmp_path, export, name):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    model, folder = GPT2LMHeadModel(config).eval(), tmp_path / "hub"
    config.save_pretrained(folder)

    export(model.state_dict(), folder / name, None if name else 8000)
    if name:
        (folder / name).rename(folder / "pytorch_model.bin")
    loaded, report = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)

    assert name or len([*folder.glob("model-0000?-of-0000?.safetensors")]) > 3
    assert not any(report.values()) and loaded.lm_head.weight is loaded.transformer.wte.weight
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def arrays(value, number=3):
    return {f"w{n}": np.full(100, value, np.uint8) for n in range(number)}


def values_in(folder):
    """Return the values that a reader finds, which prefers the single file as transformers does."""
    names = {"model.safetensors"}
    if not (folder / "model.safetensors").exists():
        names = {*json.loads((folder / INDEX).read_text())["weight_map"].values()}
    shards = (safetensors.numpy.load_file(folder / name) for name in names)
    return [int(array[0]) for shard in shards for array in shard.values()]


def test_shards_are_filled_in_order_up_to_the_limit(tmp_path):
    sizes = {"a": 600, "b": 400, "c": 10, "big": 3000, "d": 1}
    archiver.dump({name: np.zeros(n, np.uint8) for name, n in sizes.items()}, tmp_path / "a")

    run("export", tmp_path / "a", "-o", tmp_path / "x.safetensors", "--max-shard-size", "1KB")

    shards = [f"x-0000{n}-of-00004.safetensors" for n in (1, 1, 2, 3, 4)]
    assert json.loads((tmp_path / "x.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": 4011},
        "weight_map": dict(zip(sizes, shards)),
    }


def test_a_model_is_replaced_only_with_force(tmp_path):
    foreign.write(arrays(1), tmp_path / "hub", max_shard_size=100)
    archiver.dump(arrays(2), tmp_path / "a")
    command = ("export", tmp_path / "a", "-o", tmp_path / "hub", "--max-shard-size", "200")

    assert "Pass --force" in run(*command, status=2) and values_in(tmp_path / "hub") == [1] * 3
    run(*command, "--force")
    assert values_in(tmp_path / "hub") == [2] * 3


@pytest.mark.parametrize(("old", "new"), [(3, 3), (3, 2), (1, 2), (2, 1)])
def test_a_kill_at_any_step_leaves_one_whole_model(tmp_path, monkeypatch, old, new):
    foreign.write(arrays(1, old), tmp_path, max_shard_size=100)
    (tmp_path / "config.json").touch()
    seen = []

    def watched(call):
        def watching(*args, **options):
            result = call(*args, **options)
            seen.append(values_in(tmp_path))
            return result

        return watching

    for name in ("sync", "delete", "copy"):
        monkeypatch.setattr(LocalStorage, name, watched(getattr(LocalStorage, name)))
    foreign.write(arrays(2, new), tmp_path, max_shard_size=100)

    assert seen and all(values in ([1] * old, [2] * new) for values in seen)
    shards = [f"model-0000{n + 1}-of-0000{new}.safetensors" for n in range(new)]
    files = [*shards, INDEX] if new > 1 else ["model.safetensors"]
    assert sorted(os.listdir(tmp_path)) == ["config.json", *files]
    assert values_in(tmp_path) == [2] * new


def test_a_failure_in_a_late_shard_leaves_the_old_model(tmp_path):
    foreign.write(arrays(1), tmp_path, max_shard_size=100)
    before = sorted(os.listdir(tmp_path))

    with pytest.raises(archiver.ArchiveError, match="cannot hold 'w2'"):
        foreign.write(arrays(2) | {"w2": np.array(["text"])}, tmp_path, max_shard_size=100)

    assert sorted(os.listdir(tmp_path)) == before and values_in(tmp_path) == [1] * 3


def test_new_shards_are_as_private_as_the_old_model(tmp_path):
    foreign.write(arrays(1), tmp_path, max_shard_size=100)
    for file in tmp_path.iterdir():
        file.chmod(0o600)

    foreign.write(arrays(2), tmp_path, max_shard_size=100)

    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


@pytest.mark.parametrize(("name", "size"), [("x.npz", 1), ("x", 0), ("x", "5GB")])
def test_a_wrong_shard_size_is_refused(tmp_path, name, size):
    with pytest.raises(archiver.ArchiveError, match="max_shard_size="):
        foreign.write(arrays(1), tmp_path / name, max_shard_size=size)


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_a_checkpoint_as_it_was(tmp_path, export, mmap):
    weight = torch.arange(6.0).reshape(2, 3)
    dtypes = (torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.bool, torch.complex64)
    tensors = [weight, weight.T, weight[1], weight[0, 1], weight[:0], *map(weight.to, dtypes)]
    plain = {
        "model": OrderedDict(b=1, a=2),
        "milestones": Counter({30: 1}),
        (1, "a"): [None, True, -(2**70), 0.1, 1j, "é", b"", b"\xff" * 70_000, bytearray(b"x"), ()],
        0.5: {number: {} for number in range(300)},
    }

    export({"tensors": tensors, "tied": weight.detach(), **plain}, tmp_path / "x.pt")
    found = torch.load(tmp_path / "x.pt", weights_only=True, mmap=mmap)

    assert found.pop("tied") is found["tensors"][0]
    for tensor, wanted in zip(found.pop("tensors"), tensors, strict=True):
        torch.testing.assert_close(tensor, wanted, rtol=0, atol=0)
        assert tensor.data_ptr() % 64 == 0
    assert repr(found) == repr(plain)


def test_a_module_goes_to_pt_as_its_state_dict(tmp_path, export):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

    export({"model": model, "step": np.int64(3)}, tmp_path / "x.pt")

    found = torch.load(tmp_path / "x.pt", weights_only=True)
    torch.testing.assert_close(found["model"], model.state_dict(), rtol=0, atol=0)
    assert repr(found["step"]) == "3"


def test_numpy_arrays_go_to_pt_as_tensors(tmp_path):
    with pytest.warns(ConversionWarning, match="1 NumPy array"):
        foreign.write([np.arange(3, dtype=">i4")], tmp_path / "x.pt")

    assert torch.load(tmp_path / "x.pt", weights_only=True)[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "value", [range(3), 2**4000, np.array(["x"]), torch.eye(2).to_sparse()], ids=type
)
def test_what_torch_would_refuse_is_not_written(tmp_path, value):
    with pytest.raises(archiver.ArchiveError, match=r"\['odd'\]"):
        foreign.write({"odd": value}, tmp_path / "x.pt")

    assert not os.listdir(tmp_path)
