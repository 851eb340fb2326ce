"""`Checkpoints(process_group=...)`. Each `on_` function runs on every rank of a group."""

import gc
import itertools
import math
import os
import pickle
import random
import signal
import threading
import weakref
from collections import OrderedDict, namedtuple
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_map_only

import archiver
from archiver import Checkpoints, RankError, UnpicklableError, UsageError
from archiver.checkpoints import Best, Latest, PerRank
from archiver.checkpoints.distributed import Reader, Writer
from archiver.checkpoints.recovery import Recovery
from archiver.container.write.remote import RemotePartWriter
from tests.checkpoints.ranks import Pool, on_ranks
from tests.checkpoints.test_distributed import PLACEMENTS, whole
from tests.encryption.planted import WORD, assert_hidden, secret
from tests.fidelity.corpus import same
from tests.helpers import MIB, bytes_read
from tests.keys import ALICE, ALICE_PUB, BOB, BOB_PUB

Pair = namedtuple("Pair", "first second")


@dataclass
class Config:
    name: str
    tags: set
    extra: object = None


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = Pool(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()


def split(group, tensor, placement=PLACEMENTS["rows"]):
    mesh = DeviceMesh.from_group(group, "cpu")
    return distribute_tensor(tensor, mesh, [placement], src_data_rank=None)


def sharded(group, tensors, placements=PLACEMENTS):
    return {name: split(group, tensor, placements[name]) for name, tensor in tensors.items()}


def own(rank):
    return {"small": np.arange(rank + 2), "large": torch.full((MIB // 2,), float(rank))}


def common():
    weight = torch.nn.Parameter(torch.arange(float(MIB)))
    plain = OrderedDict(weight=weight, tied=weight, sparse=torch.eye(3).to_sparse())
    return {"plain": plain, 7: ("seven", [None]), "losses": [0.5] * 200, "empty": torch.ones(0, 2)}


def parts(step):
    return [part for part in Path(step).rglob("*.bin") if part.name != "stream.bin"]


def on_save(group, url, options, background):
    model = sharded(group, whole())
    state = {**common(), "model": model, "own": PerRank(own(group.rank()))}
    state["tied"] = Pair(model["rows"].detach(), 1)
    keep = [Latest(1), Best(1, "loss")]
    with Checkpoints(url, keep, process_group=group, storage_options=options) as checkpoints:
        assert checkpoints.restore() is None
        for step, loss in ((1, 0.1), (2, 0.3), (3, 0.2)):
            metrics = {"loss": loss + group.rank()}
            saving = checkpoints.save(step, state, metrics=metrics, background=background)
        for tensor in (model["rows"].to_local(), state["own"].value["large"]):
            tensor.zero_()
        state["plain"]["weight"].data.zero_()
        dist.all_reduce(torch.ones(1), group=group)  # Training goes on, on its own group.
        saving.result()
        assert checkpoints.metrics() == {1: {"loss": 0.1}, 3: {"loss": 0.2}}
        step, found = checkpoints.restore(trusted=[Pair])
    same((3, own(group.rank()), whole()), (step, found["own"].value, found["model"]))


@pytest.mark.parametrize(
    ("backend", "count", "background"),
    [("local", 2, False), ("local", 3, True), ("s3", 2, True), ("hdfs", 2, False)],
    indirect=["backend"],
)
def test_ranks_save_one_archive_of_whole_tensors(ranks, backend, count, background):
    url, options = backend.url("run"), {"storage_options": backend.options}
    ranks.run(count, on_save, url, backend.options, background)

    with archiver.open(Checkpoints(url, **options).path(3), **options) as archive:
        state, stored = archive.load(trusted=[Pair]), sum(each.nbytes for each in archive.stores)
    same(common(), {key: state[key] for key in common()})
    same(whole(), state["model"])
    same({"archiver.PerRank": [own(rank) for rank in range(count)]}, state["own"])
    assert state["tied"].first is state["model"]["rows"]
    once = sum(tensor.nbytes for tensor in whole().values()) + (4 + 2 * count) * MIB
    assert once < stored < once + 1000


def on_small_change(group, path):
    tensors = {name: torch.full((1024, 1024), float(name)) for name in range(4)}
    state = {name: split(group, tensor) for name, tensor in tensors.items()}
    state["copies"] = [split(group, tensor + 10, Replicate()) for tensor in tensors.values()]
    state["plain"] = torch.ones(MIB)
    checkpoints = Checkpoints(path, process_group=group, durable=False)
    checkpoints.save(1, state)
    state[0].to_local().add_(0.5 * group.rank())
    checkpoints.save(2, state, background=True).result()
    Checkpoints(path, process_group=group, durable=False).save(3, state)  # As after a restart.
    Checkpoints(path, process_group=group, durable=False, incremental=False).save(4, state)
    Checkpoints(path, Latest(3), process_group=group).prune()
    return checkpoints.steps()


def test_only_the_shard_that_changed_is_written_again(ranks, tmp_path):
    assert ranks.run(2, on_small_change, tmp_path) == [[2, 3, 4]] * 2
    steps = Checkpoints(tmp_path)
    inodes = {step: {p.stat().st_ino for p in parts(steps.path(step))} for step in (2, 3, 4)}
    assert inodes[2] == inodes[3] and not inodes[3] & inodes[4]
    # The ranks share the work of writing the replicated tensors.
    writers = [part.name.partition("-")[0] for part in parts(steps.path(4)) if "-" in part.name]
    assert [writers.count(each) for each in set(writers)] == [6, 6]
    assert steps.load(3)[0][:, 0].tolist() == [0.0] * 512 + [0.5] * 512


def on_differences(group, path):
    rank, mesh = group.rank(), DeviceMesh.from_group(group, "cpu")
    checkpoints = Checkpoints(path, process_group=group, durable=False)
    large = torch.zeros(MIB)
    large[-1] = rank == 2
    differing = {
        r"0 and 1 differ at \['a'\]\['b'\],": {"b": rank},
        r"0 and 2 differ at \['a'\],": large,
        r"at \['a'\]\[1\],": [1, torch.Generator().manual_seed(rank).get_state()],
        r"at \['a'\]\[0\],": [np.random.default_rng(rank)],
        r"at \['a'\]\['c'\],": {"c": Config("x", {rank})},
        r"at \['a'\]\['rng_0'\], \['a'\]\['rng_1'\],": {f"rng_{rank}": 1},
        r"at \['a'\]\['d'\],": {"d": DTensor.from_local(torch.ones(2) * rank, mesh, [Replicate()])},
        r"at \['a'\]\['e'\],": {"e": PerRank(1) if rank else 1},
        r"at \['a'\]\['f'\],": {"f": 1 if rank else 1.0},
    }
    for match, value in differing.items():
        with pytest.raises(UsageError, match=f"{match}.*PerRank"):
            checkpoints.save(1, {"a": value}, background=True)
    rows = split(group, torch.ones(6))
    refused = {
        "Partial": DTensor.from_local(torch.ones(2), mesh, [Partial()]),
        "meta device": split(group, torch.ones(6, device="meta")),
        "in dicts and lists only": Config("x", set(), rows),
        "holds a PerRank": Config("x", set(), PerRank(rank)),
        "no PerRank around it": PerRank(rows),
        "lock": PerRank(threading.Lock() if rank == 1 else None),
    }
    for match, value in refused.items():
        with pytest.raises(UnpicklableError, match=rf"cannot save \['a'\].*{match}"):
            checkpoints.save(1, {"a": value})
    cycle = [rows]
    cycle.append(cycle)
    with pytest.raises(UnpicklableError, match=r"list at \['a'\], because it holds itself"):
        checkpoints.save(1, {"a": cycle})
    with pytest.raises(UsageError, match="rank 0 saves step 0, but rank 1 saves step 1"):
        checkpoints.save(rank, {})
    with pytest.raises(UsageError, match="the metric 'loss' is a str"):
        checkpoints.save(1, {}, metrics={"loss": "x" if rank == 2 else 1})
    with pytest.raises(UsageError, match="rank 0 called save, but rank 1 called restore"):
        checkpoints.restore() if rank else checkpoints.save(1, {})
    assert not os.listdir(path)

    # Equal values are no error, however each rank has come by them.
    text = "x" * 20
    other, tags = (text, [8, 0]) if rank else ("".join(text), [0, 8])
    equal = {"c": Config(text, set(tags), other), "t": torch.eye(2).T if rank else torch.eye(2)}
    checkpoints.save(1, dict(reversed(equal.items())) if rank else equal)


def test_differences_between_ranks_raise_on_every_rank(ranks, tmp_path):
    ranks.run(3, on_differences, tmp_path)
    assert Checkpoints(tmp_path).steps() == [1]


def training(group, seed):
    """An FSDP2 model whose rows do not divide evenly, with tied weights and an unused layer."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(7, 7) for _ in range(2)), torch.nn.Linear(7, 1))
    model[1].weight = model[0].weight
    model[2].unused = torch.nn.Parameter(torch.ones(5))
    if group:
        fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + seed)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.arange(14.0).reshape(2, 7)).square().sum().backward()
        state["optimizer"].step()
        state["schedule"].step()


def gathered(state):
    dicts = {name: state[name].state_dict() for name in ("model", "optimizer", "schedule")}
    dicts["model"] = dict(dicts["model"])
    return tree_map_only(torch.Tensor, lambda t: getattr(t, "full_tensor", t.clone)(), dicts)


def on_first_run(group, path):
    state = {**training(group, 0), "rng": PerRank(torch.tensor([group.rank()])), "seen": [1, 2]}
    train(state, 2)
    Checkpoints(path, process_group=group).save(2, state)
    saved = gathered(state)
    train(state, 1)
    return pickle.dumps((saved, gathered(state)))


def on_resume(group, path, expected, as_dicts):
    saved, later = pickle.loads(expected)
    objects = training(group, 1)
    state = {name: each.state_dict() if as_dicts else each for name, each in objects.items()}
    state.update(rng=PerRank(torch.tensor([-1])), seen=[])
    is_same_size = group is not None and group.size() == 2
    with nullcontext() if is_same_size else pytest.warns(UserWarning, match=r"\['rng'\] were not"):
        assert Checkpoints(path, process_group=group).restore_into(state) == 2
    for name, each in objects.items() if as_dicts else ():
        each.load_state_dict(state[name])
    same(saved, gathered(objects))
    assert state["rng"].value.item() == (group.rank() if is_same_size else -1)
    assert state["seen"] == [1, 2]
    train(objects, 1)
    exactly = {"rtol": 0, "atol": 0} if is_same_size else {}
    torch.testing.assert_close(gathered(objects)["model"], later["model"], **exactly)


def test_fsdp2_is_saved_on_two_ranks_and_resumed_on_any_number(ranks, tmp_path):
    expected, _ = ranks.run(2, on_first_run, tmp_path)
    for as_dicts in (False, True):
        on_resume(None, tmp_path, expected, as_dicts)
        for count in (2, 3):
            ranks.run(count, on_resume, tmp_path, expected, as_dicts)


def on_torch_helpers(group, path, saves):
    objects = training(group, int(not saves))
    train(objects, 2 * saves)
    model, optimizer = objects["model"], objects["optimizer"]
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    if saves:
        Checkpoints(path, process_group=group).save(1, state)
    else:
        assert Checkpoints(path, process_group=group).restore_into(state) == 1
        options = StateDictOptions(strict=False)  # The unused layer has no state.
        set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)
    found = gathered(objects)
    return pickle.dumps([found["model"], found["optimizer"]["state"][0]])


def test_the_state_dicts_of_torchs_own_helpers_are_resharded(ranks, tmp_path):
    saved = ranks.run(3, on_torch_helpers, tmp_path, True)[0]
    same(pickle.loads(saved), pickle.loads(ranks.run(2, on_torch_helpers, tmp_path, False)[0]))


def on_any_layout(group, path, saves):
    choices = random.Random(saves)
    tensors, layouts = {}, {}
    for seed in range(30):
        sizes = random.Random(seed)
        shape = [sizes.randint(1, 6) for _ in range(sizes.randint(1, 3))]
        tensors[seed] = torch.arange(1.0, 1 + math.prod(shape)).reshape(shape)
        layouts[seed] = choices.choice([Replicate(), *map(Shard, range(len(shape)))])
    state = sharded(group, {key: each * saves for key, each in tensors.items()}, layouts)
    checkpoints = Checkpoints(path, process_group=group, durable=False)
    checkpoints.save(1, state) if saves else checkpoints.restore_into(state)
    for key, tensor in sharded(group, tensors, layouts).items():
        assert torch.equal(state[key].to_local(), tensor.to_local())


@pytest.mark.parametrize(("saving", "restoring"), [(2, 3), (3, 2)])
def test_any_layout_is_restored_into_any_other(ranks, tmp_path, saving, restoring):
    ranks.run(saving, on_any_layout, tmp_path, True)
    ranks.run(restoring, on_any_layout, tmp_path, False)


def on_two_axes(group, path):
    """FSDP2 with replicas, and FSDP2 on top of tensor parallelism, whose shards are strided."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def build(seed, is_parallel):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(*map(torch.nn.Linear, (5, 8, 7), (8, 7, 12)))
        expected = {name: each.clone() for name, each in model.state_dict().items()}
        if is_parallel:
            plan = {"0": ColwiseParallel(), "1": RowwiseParallel(), "2": ColwiseParallel()}
            parallelize_module(model, mesh["tensor"], plan)
        return fully_shard(model, mesh=mesh["data"] if is_parallel else mesh), expected

    def whole_of(state):
        return {name: each.full_tensor() for name, each in state.items()}

    checkpoints = Checkpoints(path, process_group=group, durable=False)
    for is_parallel in (False, True):
        (model, expected), (other, _) = build(0, is_parallel), build(1, not is_parallel)
        checkpoints.save(1, model)
        same(expected, dict(checkpoints.load(1)))
        checkpoints.restore_into(other)
        same(expected, whole_of(other.state_dict()))

    # Any other layout is saved rightly or refused.
    strided = _StridedShard(0, split_factor=2)
    layouts = list(itertools.product([Replicate(), Shard(0), Shard(1), strided], repeat=2))
    refused = set()
    for layout, rows in itertools.product(layouts, (1, 5, 8)):
        expected = torch.arange(rows * 3.0).reshape(rows, 3)
        tensor = distribute_tensor(expected, mesh, layout, src_data_rank=None)
        try:
            checkpoints.save(2, [tensor])
        except UnpicklableError:
            refused.add(layout)
        else:
            same([expected], checkpoints.load(2))
    assert refused and all(strided in layout for layout in refused)


def test_meshes_with_two_axes(ranks, tmp_path):
    ranks.run(4, on_two_axes, tmp_path)


def on_damage(group, path):
    def damage(step):
        if group.rank() == 0:
            own = (bytes([10 * step + 1]) * 8).__eq__
            (part,) = (each for each in parts(checkpoints.path(step)) if own(each.read_bytes()[:8]))
            part.write_bytes(b"?" + part.read_bytes()[1:])
        dist.barrier(group)

    def state_at(step):
        local = torch.full((MIB,), 10 * step + group.rank(), dtype=torch.uint8)
        mesh = DeviceMesh.from_group(group, "cpu")
        return {"w": DTensor.from_local(local, mesh, [Shard(0)]), "step": step}

    checkpoints, state = Checkpoints(path, process_group=group, durable=False), state_at(0)
    assert checkpoints.restore_into(state) is None
    for step in (1, 2):
        checkpoints.save(step, state_at(step))
    with bytes_read() as total:
        assert checkpoints.restore_into(state) == 2
    assert MIB < total[0] < 1.1 * MIB
    damage(2)
    with pytest.warns(UserWarning, match=r"step 2 is damaged, so step 1 .*Rank 1 found this"):
        assert checkpoints.restore_into(state) == state["step"] == 1
    assert torch.equal(state["w"].to_local(), state_at(1)["w"].to_local())
    with pytest.raises(archiver.CorruptArchiveError, match=r"step-00000002.*\['w'\]"):
        checkpoints.restore_into(state, step=2)
    with pytest.raises(archiver.MismatchError, match=r"\['other'\] was not saved"):
        checkpoints.restore_into({"other": 1} if group.rank() else {"step": 0})
    with pytest.raises(UsageError, match="different steps"):
        checkpoints.restore_into(state, step=1 + group.rank())
    damage(1)
    state["step"] = "unchanged"
    with pytest.raises(archiver.CorruptArchiveError, match="every checkpoint is damaged"):
        checkpoints.restore_into(state)
    assert state["step"] == "unchanged"


def test_all_ranks_go_back_when_only_one_meets_damage(ranks, tmp_path):
    ranks.run(2, on_damage, tmp_path)


def on_replaced_step(group, path):
    def attempt_late(recovery, step):
        """Once, another job saves the step again when rank 0 has read it, and rank 1 has not."""
        patch.undo()
        result = recovery._attempt(step) if group.rank() == 0 else None
        dist.barrier(group)
        if group.rank() == 0:
            return result
        Checkpoints(path, durable=False).save(1, {"age": "new"})
        return recovery._attempt(step)

    checkpoints, patch = Checkpoints(path, process_group=group, durable=False), pytest.MonkeyPatch()
    for in_place in (False, True):
        checkpoints.save(1, state := {"age": "old"})
        patch.setattr(Recovery, "_attempt", attempt_late)
        found = (checkpoints.restore_into(state), state) if in_place else checkpoints.restore()
        assert found == (1, {"age": "new"})


def test_the_ranks_never_read_two_saves_of_one_step(ranks, tmp_path):
    ranks.run(2, on_replaced_step, tmp_path)


def on_full_disk(group, path):
    def full(*args):
        write(*args)
        raise archiver.StorageError("the disk is full.")

    checkpoints = Checkpoints(path, Latest(1), process_group=group)
    state, write = {"w": split(group, torch.ones(9))}, RemotePartWriter.write
    checkpoints.save(1, state)
    before = sorted(path.rglob("*"))
    for failing in range(3):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RemotePartWriter, "write", full if group.rank() == failing else write)
            with pytest.raises(archiver.StorageError, match="disk is full"):
                checkpoints.save(1, state)
            assert "disk is full" in str(checkpoints.save(2, state, background=True).exception())
        if group.rank() == 1:
            with pytest.raises(archiver.StorageError):
                checkpoints.wait()
        with pytest.raises(archiver.StorageError, match="disk is full"):
            checkpoints.save(2, state)
        assert sorted(path.rglob("*")) == before
    checkpoints.save(2, state)
    return checkpoints.steps()


def test_a_rank_that_fails_leaves_the_previous_step_and_the_next_save_works(ranks, tmp_path):
    assert ranks.run(3, on_full_disk, tmp_path) == [[2]] * 3


def on_separate_disks(group, path):
    checkpoints = Checkpoints(path / str(group.rank()), process_group=group)
    with pytest.raises(archiver.StorageError, match="does not see the archive's folder"):
        checkpoints.save(1, split(group, torch.ones(4)))
    checkpoints.save(1, "small")
    with pytest.raises(archiver.StorageError, match="rank 1 does not see step 1"):
        checkpoints.restore()
    with pytest.raises(UsageError, match="not a group"):
        Checkpoints(path, process_group="world")


def test_ranks_must_share_a_folder(ranks, tmp_path):
    ranks.run(2, on_separate_disks, tmp_path)


def lose_a_rank(rank, path, victim):
    def die(*args):
        write(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    state = {"w": split(dist.group.WORLD, torch.ones(9))}
    checkpoints = Checkpoints(path, Latest(1), process_group=dist.group.WORLD)
    checkpoints.save(1, state)
    write = RemotePartWriter.write
    RemotePartWriter.write = die if rank == victim else write
    with pytest.raises(RankError, match=f"rank {victim} has died"):
        checkpoints.save(1, {"w": state["w"] * 2}, background=bool(victim)).result()
    with suppress(RankError):
        checkpoints.wait()
    with pytest.raises(RankError, match="Restart the job"):
        checkpoints.restore()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_leaves_the_previous_step(tmp_path, victim):
    assert on_ranks(3, lose_a_rank, tmp_path, victim).keys() == {0, 1, 2} - {victim}
    same({"w": torch.ones(9)}, Checkpoints(tmp_path).load(1))


def stay_away(rank, path):
    group = dist.new_group(timeout=timedelta(seconds=3))
    dist.barrier()
    checkpoints = Checkpoints(path, process_group=group)
    if rank == 0:
        with pytest.raises(RankError, match=r"rank 1 .* within the group's timeout"):
            checkpoints.save(1, {})
    dist.barrier()


def test_a_rank_that_never_calls_is_an_error_after_the_timeout(tmp_path):
    assert len(on_ranks(2, stay_away, tmp_path)) == 2
    assert not os.listdir(tmp_path)


def on_signals(group, path):
    def write_and_signal(*args):
        if senders and group.rank() in senders.pop():
            os.kill(os.getpid(), signal.SIGUSR1)
            assert delivered.wait(60)
        return write(*args)

    def save_in_handler(*_):
        delivered.set()
        checkpoints.save(2, state, background=True)

    def interrupt(*_):
        raise KeyboardInterrupt

    checkpoints = Checkpoints(path, process_group=group, durable=False)
    state, write = {"w": split(group, torch.ones(4))}, RemotePartWriter.write
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RemotePartWriter, "write", write_and_signal)
        senders, delivered = [{0, 1}], threading.Event()
        signal.signal(signal.SIGUSR1, save_in_handler)
        checkpoints.save(1, state)
        checkpoints.wait()

        signal.signal(signal.SIGUSR1, interrupt)
        for step, rank in ((3, 0), (4, 1)):
            senders, delivered = [{rank}], threading.Event()
            with pytest.raises(KeyboardInterrupt if rank == group.rank() else RankError):
                checkpoints.save(step, state)
            delivered.set()
            checkpoints.wait()
    checkpoints.save(5, state)
    return checkpoints.steps()


def test_a_signal_handler_may_save_and_ctrl_c_keeps_the_ranks_in_step(ranks, tmp_path):
    assert ranks.run(2, on_signals, tmp_path) == [[1, 2, 5]] * 2


def on_memory(group, path):
    gc.disable()
    with Checkpoints(path, process_group=group, durable=False) as checkpoints:
        state = {"w": split(group, torch.ones(4)), "plain": torch.ones(4)}
        alive = [weakref.ref(tensor) for tensor in state.values()]
        checkpoints.save(1, state, background=True).result()
        del state
    freed = [each() is None for each in alive]
    gc.enable()
    return freed


def test_a_save_does_not_keep_the_state_alive(ranks, tmp_path):
    assert ranks.run(2, on_memory, tmp_path) == [[True, True]] * 2


def planted_rows():
    rows = torch.from_numpy(secret()[WORD]).reshape(2, -1)
    rows[1, 0] = 0  # The two shards differ.
    return rows


def options_for(is_encrypted, is_signed, compression):
    writing = {"compression": compression, "sign_with": ALICE if is_signed else None}
    writing.update(encrypt_to=BOB_PUB if is_encrypted else None, durable=False)
    reading = {"signed_by": ALICE_PUB if is_signed else None, "decrypt_with": BOB}
    return writing, reading


def on_options(group, url, *choices):
    """Save with both interfaces, and restore into another layout."""
    writing, reading = options_for(*choices)
    rank, is_local = group.rank(), "://" not in url
    rows = planted_rows()
    state = {"w": split(group, rows), "own": PerRank(rank)}
    with pytest.raises(UsageError, match="cannot write one zip"):
        Checkpoints(url, process_group=group, format="zip", **writing)
    with Checkpoints(url, process_group=group, metadata={"run": "a"}, **writing) as checkpoints:
        checkpoints.save(1, state)
        with bytes_read() as total:
            checkpoints.save(2, state, metadata={"rank": rank}, background=True).result()
        assert not (is_local and total[0] > MIB // 2), "a rank verified what it had just written"

    filled = {"w": split(group, torch.zeros_like(rows), Shard(1)), "own": PerRank(None)}
    with pytest.raises(archiver.SignatureError):
        checkpoints.restore_into(filled, **{**reading, "signed_by": BOB_PUB})
    if writing["encrypt_to"]:
        with pytest.raises(archiver.DecryptionError):
            checkpoints.restore_into(filled, **{**reading, "decrypt_with": ALICE})
    assert not filled["w"].to_local().any()
    assert checkpoints.restore_into(filled, **reading) == 2
    step, found = checkpoints.restore(**reading)
    assert (step, found["own"].value, filled["own"].value) == (2, rank, rank)
    assert torch.equal(filled["w"].full_tensor(), rows) and torch.equal(found["w"], rows)

    path, target = checkpoints.path(3), {"w": torch.zeros_like(filled["w"])}
    dcp.save({"w": state["w"]}, storage_writer=Writer(path, **writing), process_group=group)
    dcp.load(target, storage_reader=Reader(path, **reading), process_group=group)
    assert torch.equal(target["w"].to_local(), filled["w"].to_local())


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("is_signed", [False, True], ids=["unsigned", "signed"])
@pytest.mark.parametrize("is_encrypted", [False, True], ids=["plain", "encrypted"])
@pytest.mark.parametrize("backend", ["local", "s3"], indirect=True)
def test_ranks_save_with_any_options(ranks, backend, is_encrypted, is_signed, compression):
    ranks.run(2, on_options, url := backend.url("run"), is_encrypted, is_signed, compression)
    _, reading = options_for(is_encrypted, is_signed, compression)

    files, step = {name: backend.read(name) for name in backend.files()}, Checkpoints(url).path(2)
    assert (sum(map(len, files.values())) < MIB) == bool(compression)
    if is_encrypted:
        assert_hidden(files)
    if "://" not in url:  # The shard of each rank is reused.
        assert [part.stat().st_nlink for part in parts(step) if "-" in part.name] == [2, 2]

    archiver.copy(step, zipped := backend.url("step.zip"))
    target = torch.zeros(2, MIB, dtype=torch.uint8)
    archiver.load_into(target, zipped, select="w", **reading)
    assert torch.equal(target, planted_rows())
    with archiver.open(zipped, **reading) as archive:
        assert archive.metadata == {"run": "a", "rank": 0}
        assert torch.equal(archive.lazy("w")[:, 3:9], target[:, 3:9])
