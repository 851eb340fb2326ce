import datetime as dt
import gc
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import archiver
from archiver.checkpoints import Best
from archiver.checkpoints.distributed import Reader, Writer, reader, writer
from archiver.codecs.torch import boxes
from archiver.container.format.records import Chunk, Store
from tests.checkpoints.ranks import on_ranks
from tests.fidelity.corpus import same
from tests.helpers import bytes_read, forged_manifest

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "copies": Replicate(), "one_row": Shard(0)}


def whole():
    return {
        "rows": torch.arange(3001.0 * 500).reshape(3001, 500),
        "columns": torch.arange(70 * 101 * 9).reshape(70, 101, 9).to(torch.bfloat16),
        "copies": torch.arange(5),
        "one_row": torch.ones(1, 4),  # Some ranks hold none of it.
    }


def sharded(tensors, placements=PLACEMENTS):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {name: distribute_tensor(t, mesh, [placements[name]]) for name, t in tensors.items()}


def rng_state(rank):
    return torch.Generator().manual_seed(rank).get_state()


def save(rank, url, options, how):
    state = {
        "model": sharded(whole()),
        "optimizer": {"groups": [{"lr": 0.1, "step": torch.tensor(7.0)}], "none": torch.ones(0, 2)},
        "day": dt.date(2026, 1, 1),
        f"rng_{rank}": rng_state(rank),
    }
    storage = Writer(
        url, metrics={"loss": 0.5}, compression=how.get("compression"), storage_options=options
    )
    if how.get("async"):
        dcp.async_save(state, storage_writer=storage).result()
    else:
        dcp.save(state, storage_writer=storage)


def load(rank, url, options):
    zeros = {name: torch.zeros_like(tensor) for name, tensor in whole().items()}
    turned = {**PLACEMENTS, "columns": Shard(2), "one_row": Shard(1)}
    state = {"model": sharded(zeros, turned), "day": None}
    if rank < 2:
        state[f"rng_{rank}"] = rng_state(99)
    with bytes_read() as total:
        dcp.load(state, storage_reader=Reader(url, storage_options=options))
    same(whole(), {name: tensor.full_tensor() for name, tensor in state["model"].items()})
    assert state["day"] == dt.date(2026, 1, 1)
    assert rank == 2 or torch.equal(state[f"rng_{rank}"], rng_state(rank))
    return total[0]


def check_plain_load(state):
    same(whole(), state["model"])
    same(
        {"groups": [{"lr": 0.1, "step": torch.tensor(7.0)}], "none": torch.ones(0, 2)},
        state["optimizer"],
    )
    same([rng_state(0), rng_state(1)], [state["rng_0"], state["rng_1"]])


@pytest.mark.parametrize("backend", ["local", "s3", "hdfs"], indirect=True)
def test_saved_by_two_ranks_and_loaded_by_three_or_by_one_process(backend):
    url, options = backend.url("run"), backend.options
    assert len(on_ranks(2, save, url, options, {})) == 2
    check_plain_load(archiver.load(url, storage_options=options))

    totals = on_ranks(3, load, url, options)
    assert len(totals) == 3
    if "://" not in url:
        size = sum(tensor.nbytes for tensor in whole().values())
        assert all(0.3 * size < total < 0.42 * size for total in totals.values())


@pytest.mark.filterwarnings("ignore:.*a cast can lose")
def test_an_async_save_is_a_step_like_any_other(tmp_path):
    checkpoints = archiver.Checkpoints(tmp_path, Best(1, "loss"))
    checkpoints.save(1, "worse", metrics={"loss": 0.9})
    how = {"async": True, "compression": "zstd"}
    assert len(on_ranks(2, save, checkpoints.path(2), None, how)) == 2
    assert (checkpoints.steps(), checkpoints.best("loss")) == ([1, 2], 2)
    checkpoints.prune()
    assert checkpoints.steps() == [2]
    check_plain_load(checkpoints.load())
    with archiver.open(checkpoints.path(2)) as archive:
        lazy, target = archive.lazy("model"), {k: v.double() * 0 for k, v in whole().items()}
    same(whole()["rows"][[3000, 0, 1501], 1::7], lazy["rows"][[3000, 0, 1501], 1::7])
    same(whole()["columns"][3, 40:60].flip(0), lazy["columns"][3, 59:39:-1])
    archiver.load_into(target, checkpoints.path(2), select="model")
    same({name: tensor.double() for name, tensor in whole().items()}, target)
    del lazy  # A step is not deleted while this process has a lazy array of it.

    checkpoints.save(3, "better", metrics={"loss": 0.1})
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000003"]


class DyingWriter(Writer):
    def write_data(self, plan, planner):
        results = super().write_data(plan, planner)
        if dist.get_rank() == 1:
            os._exit(9)
        return results


def save_and_die(rank, path):
    with pytest.raises((RuntimeError, dcp.CheckpointException)):
        dcp.save(sharded(whole()), storage_writer=DyingWriter(path))
    gc.collect()


def test_a_rank_that_dies_leaves_the_previous_archive_whole(tmp_path):
    archiver.dump("previous", path := tmp_path / "a")
    before = sorted(path.rglob("*"))
    assert list(on_ranks(2, save_and_die, path)) == [0]
    assert archiver.load(path) == "previous"
    assert sorted(path.rglob("*")) == before


class Settings:
    pass


def test_values_need_trust_and_damage_is_named(tmp_path):
    state = {"weight": torch.full((400, 400), 3.0).T, "settings": Settings()}
    dcp.save(state, storage_writer=Writer(tmp_path / "a"))
    target = {"weight": torch.zeros(400, 400), "settings": None}
    with pytest.raises(dcp.CheckpointException, match="not trusted"):
        dcp.load(target, storage_reader=Reader(tmp_path / "a"))
    assert not target["weight"].any()
    dcp.load(target, storage_reader=Reader(tmp_path / "a", trusted=[Settings]))
    same(state["weight"].contiguous(), target["weight"])

    part = next(tmp_path.rglob("*.bin"))
    part.write_bytes(b"?" + part.read_bytes()[1:])
    with pytest.raises(dcp.CheckpointException, match=r"affects \['weight'\]"):
        dcp.load(target, storage_reader=Reader(tmp_path / "a", trusted=[Settings]))


class Casting(dcp.DefaultSavePlanner):
    def resolve_data(self, item):
        return super().resolve_data(item).to(torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.filterwarnings("ignore:.*a cast can lose")
def test_a_planner_may_cast_what_it_saves(tmp_path, dtype, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_CAST_BYTES", 30)
    state = {name: torch.arange(3, 12).to(dtype) * scale for scale, name in enumerate("abc", 1)}
    dcp.save(state, storage_writer=Writer(tmp_path / "a"), planner=Casting())
    same({name: each.bfloat16() for name, each in state.items()}, archiver.load(tmp_path / "a"))
    target = {name: torch.zeros(9, dtype=dtype) for name in state}
    dcp.load(target, storage_reader=Reader(tmp_path / "a"))
    same(state, target)


def test_the_reader_waits_for_the_device_before_and_after_its_copies(tmp_path, monkeypatch):
    dcp.save({"weight": torch.ones(3)}, storage_writer=Writer(tmp_path / "a"))
    target, seen = {"weight": torch.zeros(3)}, []
    monkeypatch.setattr(reader, "CPU", torch.device("meta"))  # The CPU now counts as a device.
    monkeypatch.setattr(reader, "synchronize", lambda _: seen.append(target["weight"].tolist()))
    dcp.load(target, storage_reader=Reader(tmp_path / "a"))
    assert seen == [[0, 0, 0], [1, 1, 1]]


def test_an_archive_of_another_writer_is_refused(tmp_path):
    archiver.dump({"weight": torch.ones(1)}, tmp_path / "a")
    with pytest.raises(dcp.CheckpointException, match=r"archiver\.load"):
        dcp.load({"weight": torch.ones(1)}, storage_reader=Reader(tmp_path / "a"))


@pytest.mark.parametrize("second", [[[0, 0], [2, 2]], [[0, 3], [2, 2]], [[0, 2], [2, 1]]])
def test_boxes_that_do_not_tile_their_tensor_are_refused(tmp_path, second):
    dcp.save({"weight": torch.ones(2, 4)}, storage_writer=Writer(path := tmp_path / "a"))
    with forged_manifest(path) as manifest:
        meta = {"boxes": [[[0, 0], [2, 2]], second]}
        manifest["content"]["stores"][0].update(kind="torch-boxes", meta=meta)
    with pytest.raises(archiver.CorruptArchiveError, match="box"):
        archiver.load(path)


@settings(max_examples=100)
@given(st.lists(st.integers(1, 7), max_size=4), st.data())
def test_any_box_of_any_chunks(shape, data):
    tensor = torch.arange(torch.Size(shape).numel()).reshape(shape[::-1])
    tensor = tensor.permute(list(range(len(shape)))[::-1])
    corner = [data.draw(st.integers(0, size - 1)) for size in shape]
    wanted = boxes.Box(corner, [data.draw(st.integers(1, n - c)) for n, c in zip(shape, corner)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "CHUNK_BYTES", 64)
        pieces = [p.data() if callable(p.data) else p.data for p in boxes.plan_shard(tensor).pieces]
    store = Store("torch", {}, [Chunk(len(p), "", 0, "", n, 0, None) for n, p in enumerate(pieces)])
    everything, target = boxes.Box([0] * len(shape), shape), torch.full(wanted.shape, -1)
    for read in boxes.box_reads(store, [everything], tensor.dtype, wanted, target):
        if read.then:
            read.then(pieces[read.chunk.offset])
        else:
            read.into[:] = pieces[read.chunk.offset]
    assert torch.equal(target, tensor[wanted.within(everything)])
