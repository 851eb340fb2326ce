"""Background, incremental and many-rank saves, against torch's own."""

from __future__ import annotations

import itertools
import os
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import archiver
from archiver.checkpoints import Latest
from archiver.checkpoints.distributed import Reader, Writer
from benchmarks import harness, work
from benchmarks.harness import GIB, MIB, Row, fresh, medians, timed
from tests.checkpoints.ranks import on_ranks


def _change(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        tensor.detach().mul_(1.01)


def _blocking(make: Callable[[], Any], folder: Path, rounds: int) -> dict[str, float]:
    warnings.simplefilter("ignore")  # torch says that it found no process group.
    state, steps = make(), itertools.count()
    checkpoints = archiver.Checkpoints(folder / "ours", Latest(1))

    def blocked(start: Callable[[], Any]) -> float:
        futures = []
        elapsed = timed(lambda: futures.append(start()))
        if futures[0] is not None:
            futures[0].result()
        harness.remove(folder / "theirs")
        return elapsed

    starts = {
        "ours": lambda: checkpoints.save(next(steps), state, background=True),
        "torch": partial(torch.save, state, folder / "theirs"),
        "async": partial(dcp.async_save, state, checkpoint_id=folder / "theirs"),
    }
    for name in ("ours", "async"):  # The first save of each is not counted.
        blocked(starts[name])
    return medians({name: partial(blocked, start) for name, start in starts.items()}, rounds)


def background(folder: Path, rounds: int) -> Iterator[Row]:
    for label, make in (
        ("1 GiB of tensors", work.tensors),
        ("distilgpt2 with AdamW", work.gpt2_checkpoint),
    ):
        t, row = fresh(_blocking, make, folder, rounds), partial(Row, label, "time blocked")
        yield row(t["ours"], "`torch.save`", t["torch"], 0.25)
        yield row(t["ours"], "`async_save`", t["async"], 1)


def _tensors_mostly_frozen() -> tuple[Any, list[torch.Tensor]]:
    state = work.tensors()
    return state, list(state.values())[:3]


def _gpt2_mostly_frozen() -> tuple[Any, list[torch.Tensor]]:
    model = work.gpt2()
    trained = [p for name, p in model.named_parameters() if ".5.attn." in name or ".5.ln_" in name]
    trained += [model.transformer.h[4].attn.c_attn.weight]  # With the above, 5% of the weights.
    model.requires_grad_(False)
    optimizer = torch.optim.AdamW([parameter.requires_grad_() for parameter in trained])
    model(tokens := torch.arange(32).reshape(2, 16), labels=tokens).loss.backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    return state, [*trained, *work.flat(state["optimizer"]).values()]


def _incremental(make: Callable[[], Any], folder: Path, rounds: int) -> dict[str, float]:
    (state, changing), steps = make(), itertools.count()
    checkpoints = archiver.Checkpoints(folder / "steps")
    checkpoints.save(next(steps), state)

    def step() -> float:
        _change(changing)
        return timed(partial(checkpoints.save, next(steps), state))

    def full() -> float:
        elapsed = timed(partial(archiver.dump, state, folder / "full"))
        harness.remove(folder / "full")
        os.sync()
        return elapsed

    results = medians({"step": step, "full": full}, rounds)
    files = [file.stat() for file in harness.files_of(Path(checkpoints.path(rounds)))]
    results["written"] = sum(file.st_size for file in files if file.st_nlink == 1) / MIB
    results["changed"] = sum(tensor.nbytes for tensor in changing) / MIB
    results["size"] = sum(tensor.nbytes for tensor in work.flat(state).values()) / MIB
    harness.remove(folder / "steps")
    return results


def incremental(folder: Path, rounds: int) -> Iterator[Row]:
    for label, make in (
        ("1 GiB of tensors", _tensors_mostly_frozen),
        ("distilgpt2, 95% frozen", _gpt2_mostly_frozen),
    ):
        r = fresh(_incremental, make, folder, rounds)
        row = partial(Row, f"{label}; {r['changed'] / r['size']:.0%} of the state changes")
        yield row(
            "bytes written", r["written"], "changed + 2%", r["changed"] + 0.02 * r["size"], 1, "MiB"
        )
        yield row("save", r["step"], "a full durable save", r["full"], 0.25)


def _sharded_state() -> dict[str, DTensor]:
    mesh = init_device_mesh("cpu", (2,))
    shards = work.tensors(64, GIB // 2)
    return {name: DTensor.from_local(shard, mesh, [Shard(0)]) for name, shard in shards.items()}


def _together(function: Callable[[], object]) -> float:
    """Return the seconds until the call has ended on both ranks."""
    dist.barrier()
    return timed(lambda: (function(), dist.barrier()))


def _clear(path: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        harness.remove(path)
        os.sync()


def _on_a_rank(rank: int, folder: Path, rounds: int) -> dict[str, float]:
    state = _sharded_state()
    checkpoints = archiver.Checkpoints(folder / "ours", process_group=dist.group.WORLD)

    def save(name: str) -> float:
        _clear(folder / name)
        return _together(saves[name])

    saves = {
        "ours": partial(checkpoints.save, 1, state),
        "dcp": lambda: dcp.save(state, storage_writer=Writer(folder / "dcp")),
        "torch": lambda: dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "torch")),
    }
    loads = {
        "ours": partial(checkpoints.restore_into, state),
        "dcp": lambda: dcp.load(state, storage_reader=Reader(folder / "dcp")),
        "torch": lambda: dcp.load(state, storage_reader=dcp.FileSystemReader(folder / "torch")),
    }
    return {
        **medians({f"save {name}": partial(save, name) for name in saves}, rounds),
        **medians({f"load {n}": partial(_together, load) for n, load in loads.items()}, rounds),
    }


def ranks(folder: Path, rounds: int) -> Iterator[Row]:
    t, row = on_ranks(2, _on_a_rank, folder, rounds)[0], partial(Row, "1 GiB on 2 ranks")
    writer, reader = (
        ("`FileSystemWriter`", t["save torch"]),
        ("`FileSystemReader`", t["load torch"]),
    )
    yield row("`save`", t["save ours"], *writer, 1)
    yield row("`restore_into`", t["load ours"], *reader, 0.7)
    yield row("`Writer`", t["save dcp"], *writer, 1)
    yield row("`Reader`", t["load dcp"], *reader, 1)


def _blocking_a_rank(rank: int, folder: Path, rounds: int) -> dict[str, float]:
    state = _sharded_state()
    checkpoints = archiver.Checkpoints(folder / "ours", process_group=dist.group.WORLD)
    group = dist.new_group()  # `async_save` must not use the group that the barriers use.

    def blocked(name: str) -> float:
        futures = []
        elapsed = _together(lambda: futures.append(starts[name]()))
        futures[0].result()
        _clear(folder / name)
        return elapsed

    starts = {
        "ours": partial(checkpoints.save, 1, state, background=True),
        "torch": partial(
            dcp.async_save, state, checkpoint_id=folder / "torch", process_group=group
        ),
    }
    for name in starts:  # The first save of each is not counted.
        blocked(name)
    return medians({name: partial(blocked, name) for name in starts}, rounds)


def ranks_background(folder: Path, rounds: int) -> Iterator[Row]:
    t = on_ranks(2, _blocking_a_rank, folder, rounds)[0]
    yield Row("1 GiB on 2 ranks", "time blocked", t["ours"], "`async_save`", t["torch"], 1)


def scale(folder: Path, rounds: int) -> Iterator[Row]:
    def memory() -> list[float]:
        state, growth = work.tensors(), []
        Path("/proc/self/clear_refs").write_text("5")
        before = harness.memory_mib("VmRSS")
        with archiver.Checkpoints(folder / "memory", Latest(2), durable=False) as checkpoints:
            for step in range(100):
                _change([state[f"layer{step % 64}.weight"]])
                checkpoints.save(step, state, background=True).result()
                growth.append(harness.memory_mib("VmHWM") - before)
        return growth

    def many_steps() -> dict[str, float]:
        state, savers = work.tensors(4, MIB // 16), {}
        for count in (10, 1000):
            filling = archiver.Checkpoints(folder / str(count), durable=False)
            for step in range(count):
                filling.save(step, state)
            checkpoints, steps = (
                archiver.Checkpoints(folder / str(count), Latest(count)),
                itertools.count(count),
            )
            savers[str(count)] = partial(_median_save, checkpoints, steps, state)
        os.sync()
        return medians(savers, rounds)

    growth, row = fresh(memory), partial(Row, "background saves of 1 GiB", unit="MiB")
    yield row("peak memory over 100 saves", growth[-1], target=1024 + 256)
    yield row("peak memory over 100 saves", growth[-1], "over the first 10", growth[9])
    t = fresh(many_steps)
    yield Row("a 64 KiB state", "save, with 1,000 steps kept", t["1000"], "with 10", t["10"], 2)


def _median_save(checkpoints: Any, steps: Iterator[int], state: Any) -> float:
    return statistics.median(timed(partial(checkpoints.save, next(steps), state)) for _ in range(3))


if __name__ == "__main__":
    parts = {"background": background, "incremental": incremental, "ranks": ranks, "scale": scale}
    parts["ranks-background"] = ranks_background
    harness.main(parts, "performance/checkpoints.md")
