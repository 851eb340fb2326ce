"""One rank's shard of a distributed tensor, saved on its own."""

import json
import re
import warnings

import pytest
import torch
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import archiver
from archiver import foreign
from archiver.errors import RebuildError, UntrustedError, UsageError
from tests.checkpoints.ranks import on_ranks
from tests.codecs.labelled.commands import run
from tests.helpers import ROOT

WHOLE = torch.arange(12.0).reshape(4, 3)
SHARDS = ["rows", "uneven", "partial", "old_kind", "hybrid"]


def said(call, *args, **options):
    """Return a call's warnings about shards, and then its error if it has one."""
    errors = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            call(*args, **options)
        except (RebuildError, UsageError) as error:
            errors.append(f"{type(error).__name__}: {error}")
    return [text for each in caught if "the shard of" in (text := str(each.message))] + errors


def _job(rank, folder):
    mesh, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    spec = ChunkShardingSpec(0, [f"rank:{number}/cpu" for number in range(4)])
    tensors = {
        "rows": distribute_tensor(WHOLE, mesh, [Shard(0)]),
        "uneven": distribute_tensor(WHOLE, mesh, [Shard(1)]),
        "partial": DTensor.from_local(WHOLE, mesh, [Partial()]),
        "old_kind": sharded_tensor.ones(spec, 4, 3),
        "hybrid": distribute_tensor(WHOLE, grid, [Replicate(), Shard(0)]),
        "replicated": distribute_tensor(WHOLE, mesh, [Replicate()]),
        "on_rank_0": distribute_tensor(WHOLE, DeviceMesh("cpu", [0]), [Shard(0)]),
    }
    found = {}
    for name, tensor in tensors.items():
        path = folder / f"{name}{rank}"
        found["dump", name] = said(archiver.dump, {"w": tensor, "step": 7}, path)
        found["own", name] = said(archiver.load, path, trusted=True)
        found["write", name] = said(foreign.write, {"w": tensor}, f"{path}.npz")
        torch.save({"w": tensor}, f"{path}.pt")

    model = fully_shard(torch.nn.Linear(8, 32), mesh=mesh)
    with archiver.Checkpoints(folder / f"run{rank}") as steps:
        found["save"] = said(steps.save, 1, {"model": model.state_dict()}, background=True)
    with pytest.raises(UntrustedError) as caught:
        steps.load()
    for trusted in (True, caught.value.names):
        weight = steps.load(trusted=trusted)["model"]["weight"]
        assert torch.equal(weight.full_tensor(), model.weight.full_tensor())

    torch.distributed.barrier()
    for name in tensors:
        found["of rank 0", name] = said(archiver.load, folder / f"{name}0", trusted=True)
    first = archiver.Checkpoints(folder / "run0")
    found["restore"] = said(first.restore, trusted=True)
    found["restore by name"] = said(first.restore, trusted=caught.value.names)
    (folder / f"said{rank}.json").write_text(json.dumps([*found.items()]))
    return True


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    assert on_ranks(4, _job, folder) == dict.fromkeys(range(4), True)
    return folder


def on_rank(folder, rank, *key):
    pairs = json.loads((folder / f"said{rank}.json").read_text())
    return next(texts for found, texts in pairs if found in (key[0], [*key]))


def report(*args):
    return json.loads(run(*args, "--json"))


@pytest.mark.parametrize("name", SHARDS)
def test_a_shard_warns_at_the_dump_and_loads_quietly_on_its_own_rank(folder, name):
    for rank in range(4):
        (text,) = on_rank(folder, rank, "dump", name)
        assert f"{name}{rank}: this saves only the shard of rank {rank} of 4" in text
        assert "archiver.checkpoints.distributed.Writer" in text
        assert on_rank(folder, rank, "own", name) == []


def test_a_model_warns_once_when_it_is_saved_and_once_on_another_rank(folder):
    assert len(on_rank(folder, 0, "save")) == 1
    for call in ("restore", "restore by name"):
        assert on_rank(folder, 0, call) == []
        (text,) = on_rank(folder, 3, call)
        assert "shard of rank 0 of 4, and this process is rank 3 of 4" in text


def test_a_tensor_that_is_all_on_this_rank_is_no_shard(folder):
    for name in ("replicated", "on_rank_0"):
        assert on_rank(folder, 0, "dump", name) == on_rank(folder, 1, "of rank 0", name) == []
        assert report("info", folder / f"{name}0")["shards"] == []
        assert "shard" not in run("ls", folder / f"{name}0")
    assert len(on_rank(folder, 1, "dump", "on_rank_0")) == 1


def test_a_replica_may_load_the_same_shard(folder):
    assert [len(on_rank(folder, rank, "of rank 0", "hybrid")) for rank in range(4)] == [0, 1, 0, 1]


def test_torch_itself_refuses_a_sharded_tensor_of_another_rank(folder):
    (text,) = on_rank(folder, 1, "of rank 0", "old_kind")
    assert re.match("RebuildError.*rank at save time was 0", text)


def _load(rank, path):
    return said(archiver.load, path, trusted=True)


def test_another_world_size_warns(folder):
    ((text,),) = on_ranks(1, _load, folder / "rows0").values()
    assert "shard of rank 0 of 4, and this process is rank 0 of 1" in text


def test_a_process_with_no_group_is_warned_only_if_it_loads_the_shard(folder, tmp_path):
    assert said(archiver.load, folder / "rows1", select="step") == []
    with pytest.warns(UserWarning, match="rank 1 of 4, and this process is in no process group"):
        state = archiver.load(folder / "rows1", trusted=True)
    assert torch.equal(state["w"].to_local(), WHOLE[1:2])

    with pytest.warns(UserWarning, match="saves only the shard of rank 1 of 4"):
        archiver.dump(state, tmp_path / "again")


@pytest.mark.parametrize(
    ("name", "held"),
    [("rows", [1, 3]), ("uneven", [4, 0]), ("partial", [4, 3]), ("old_kind", [1, 3])],
)
def test_ls_and_info_say_which_shard_it_is(folder, name, held):
    path, rank = folder / f"{name}3", {"rank": 3, "world_size": 4}

    listing = report("ls", path)
    entry = listing["dumps"][0]["members"][0]
    assert (entry["shape"], entry["shard"]) == ([4, 3], {**rank, "shapes": [held]})
    assert listing["shards"] == report("info", path)["shards"] == [{**rank, "tensors": 1}]
    assert f"Tensor float32 [4, 3]  shard of rank 3 of 4: {held}" in run("ls", path)
    for text in (run("ls", path, "--depth", 0), run("info", path)):
        assert "only the shard of rank 3 of 4, in 1 tensor" in text
    assert "shard" not in run("ls", path, "step")
    assert f"shard of one rank: {held}" in run("ls", f"{path}.pt")


def test_the_sample_of_a_shard():
    sample = ROOT / "tests/release/samples/1.1/shard.zip"
    assert report("info", sample)["shards"] == [{"rank": 1, "world_size": 4, "tensors": 1}]
    with pytest.warns(UserWarning, match="shard of rank 1 of 4"):
        assert torch.equal(archiver.load(sample, trusted=True)["w"].to_local(), WHOLE[1:2])


def test_ls_says_so_of_a_folder_of_checkpoints(folder):
    assert "step holds only the shard of rank 2 of 4, in 2 tensors" in run("ls", folder / "run2")


@pytest.mark.parametrize("name", SHARDS)
def test_a_shard_is_not_exported_as_a_whole_tensor(folder, name, tmp_path):
    (text,) = on_rank(folder, 0, "write", name)
    assert re.match(r"UsageError.*is a shard.*full_tensor", text)
    for source in (f"{name}0", f"{name}0.pt"):
        text = run("export", folder / source, "-o", tmp_path / "a.npz", status=2)
        assert "['w'] is a shard" in text
    assert not (folder / f"{name}0.npz").exists() and not (tmp_path / "a.npz").exists()


def test_a_replicated_tensor_is_exported(folder, tmp_path):
    run("export", folder / "replicated1", "-o", tmp_path / "a.npz")
    for path in (tmp_path / "a.npz", folder / "replicated1.npz"):
        assert foreign.read(path)["w"].tolist() == WHOLE.tolist()
