"""Dump and load on local disk, against safetensors, torch.save and pickle."""

from __future__ import annotations

import os
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import zstandard

import archiver
from benchmarks import harness, work
from benchmarks.harness import GIB, MIB, Row, fresh, medians, time_dumps, time_loads, timed

Savers = dict[str, Callable[[Path], object]]


def _tensor_dumps(make: Callable[[], Any], folder: Path, rounds: int) -> dict[str, float]:
    state = make()
    flat = work.flat(state)

    def save_and_sync(path: Path) -> None:
        safetensors.torch.save_file(flat, path)
        harness.fsync(path)

    savers: Savers = {
        "ours": partial(archiver.dump, state, durable=False),
        "ours zip": partial(archiver.dump, state, durable=False, format="zip"),
        "ours durable": partial(archiver.dump, state),
        "safetensors": partial(safetensors.torch.save_file, flat),
        "safetensors durable": save_and_sync,
        "torch": partial(torch.save, state),
    }
    times = time_dumps(savers, folder, rounds)
    for name in ("ours", "safetensors", "torch"):
        savers[name](folder / name)
    os.sync()
    return times


def _safetensors_into_own_memory(path: Path) -> object:
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


def _cold(path: Path, load: Callable[[Path], object]) -> float:
    harness.drop_cache(path)
    return fresh(timed, partial(load, path))


def _large(label: str, make: Callable[[], Any], folder: Path, rounds: int) -> Iterator[Row]:
    row = partial(Row, label)
    t = fresh(_tensor_dumps, make, folder, rounds)
    yield row("dump, `durable=False`", t["ours"], "safetensors", t["safetensors"], 1)
    yield row("dump, `durable=False`", t["ours"], "`torch.save`", t["torch"], 0.5)
    yield row("dump to a zip, `durable=False`", t["ours zip"], "`torch.save`", t["torch"])
    yield row("dump", t["ours durable"], "safetensors + fsync", t["safetensors durable"], 1)

    ours, theirs = folder / "ours", folder / "safetensors"
    loaders = {
        "ours": partial(archiver.load, ours),
        "mapped": partial(archiver.load, ours, mmap=True, verify=False),
        "safetensors": partial(_safetensors_into_own_memory, theirs),
        "torch": partial(torch.load, folder / "torch"),
    }
    t = time_loads(loaders, rounds)
    yield row("load, warm", t["ours"], "safetensors + clone", t["safetensors"], 0.8)
    yield row("load, warm", t["ours"], "`torch.load`", t["torch"])
    yield row("load, `mmap=True, verify=False`", t["mapped"], "`torch.load`", t["torch"], 0.1)
    cold = {"ours": (ours, archiver.load), "read": (theirs, Path.read_bytes)}
    t = medians({name: partial(_cold, *args) for name, args in cold.items()}, rounds)
    yield row("load, cold", t["ours"], "plain read", t["read"], 1.15)


def small_tensors(folder: Path, rounds: int) -> Iterator[Row]:
    row = partial(Row, "20,000 tensors of 4 KiB")
    t = fresh(_tensor_dumps, work.small_tensors, folder, rounds)
    yield row("dump, `durable=False`", t["ours"], "`torch.save`", t["torch"], 0.7)
    yield row("dump", t["ours durable"], "`torch.save`, which does not sync", t["torch"], 0.7)
    yield row("dump, `durable=False`", t["ours"], "safetensors", t["safetensors"])
    loaders = {
        "ours": partial(archiver.load, folder / "ours"),
        "safetensors": partial(_safetensors_into_own_memory, folder / "safetensors"),
        "torch": partial(torch.load, folder / "torch"),
    }
    t = time_loads(loaders, rounds)
    yield row("load", t["ours"], "`torch.load`", t["torch"], 0.7)
    yield row("load", t["ours"], "safetensors + clone", t["safetensors"])


def selections(folder: Path, rounds: int) -> Iterator[Row]:
    def one_by_one() -> object:
        with archiver.open(folder / "ours") as archive:
            return [archive.load(select=key) for key in archive.outline()]

    count, size = 2000, 256 << 10
    fresh(lambda: archiver.dump(OrderedDict(work.tensors(count, count * size)), folder / "ours"))
    t = time_loads({"each": one_by_one, "whole": partial(archiver.load, folder / "ours")}, rounds)
    what = "`select` each in turn, from an open archive"
    yield Row("2,000 tensors of 256 KiB", what, t["each"], "one whole load", t["whole"], 3)

    def running() -> dict[str, float]:
        loads = {"each": one_by_one, "whole": partial(archiver.load, folder / "ours")}
        for load in loads.values():
            load()
        return medians({name: partial(timed, load) for name, load in loads.items()}, rounds)

    t, what = fresh(running), "the same, in a process that has loaded before"
    yield Row("2,000 tensors of 256 KiB", what, t["each"], "one whole load", t["whole"], 3)


def memory(folder: Path, rounds: int) -> Iterator[Row]:
    def dump(size: int, step: int, **options: Any) -> float:
        # With a step, every row skips its first number, so nothing can be written in place.
        state = [t.reshape(4096, -1)[:, step:] for t in work.tensors(8, size).values()]
        harness.remove(path)
        return harness.peak_growth_mib(partial(archiver.dump, state, path, **options))

    def load() -> float:
        size = sum(store.nbytes for store in archiver.open(path).stores)
        return harness.peak_growth_mib(partial(archiver.load, path)) - size / MIB

    path = folder / "archive"
    for size in (GIB, 10 * GIB):
        row = partial(Row, f"{size // GIB} GiB", target=256, unit="MiB")
        yield row("dump", fresh(dump, size, 0))
        yield row("load", fresh(load))
        yield row("dump, not contiguous", fresh(dump, size, 1))
    row = partial(Row, "1 GiB", target=256, unit="MiB")
    yield row("dump, not contiguous, zstd", fresh(partial(dump, GIB, 1, compression="zstd")))
    yield row("load, zstd", fresh(load))
    copy = partial(archiver.copy, path, folder / "copy.zip", compression="zstd:2")
    yield row("copy, compressing anew", fresh(harness.peak_growth_mib, copy))


def compression(folder: Path, rounds: int) -> Iterator[Row]:
    def measure(dtype: torch.dtype) -> tuple[dict[str, float], int, int, int]:
        weights = {
            name: tensor.to(dtype) for name, tensor in work.flat(work.gpt2().state_dict()).items()
        }
        buffers = [tensor.reshape(-1).view(torch.uint8).numpy() for tensor in weights.values()]
        raw = np.concatenate(buffers)
        savers: Savers = {
            "ours": partial(archiver.dump, weights, compression="zstd", durable=False),
            "zstd": lambda path: path.write_bytes(
                zstandard.ZstdCompressor(1, threads=2).compress(raw)
            ),
        }
        times, sizes = time_dumps(savers, folder, rounds), []
        for name, save in savers.items():
            save(folder / f"{name}-{dtype}")
            sizes.append(
                sum(f.stat().st_size for f in harness.files_of(folder / f"{name}-{dtype}"))
            )
        return times, raw.nbytes, sizes[0], sizes[1]

    for dtype, target in ((torch.float32, 0.85), (torch.bfloat16, 0.69)):
        row = partial(Row, f"distilgpt2, {str(dtype).removeprefix('torch.')}")
        t, raw, ours, plain = fresh(measure, dtype)
        yield row("size", ours / MIB, "raw", raw / MIB, target, "MiB")
        yield row("size", ours / MIB, "zstd -1", plain / MIB, unit="MiB")
        yield row("dump", t["ours"], "zstd -1, two threads", t["zstd"], 1.3)


def import_time(folder: Path, rounds: int) -> Iterator[Row]:
    def run(modules: str) -> float:
        code = f"from time import perf_counter as t; s = t(); import {modules}; print(t() - s)"
        return float(subprocess.check_output([sys.executable, "-c", code]))

    t = medians({name: partial(run, name) for name in ("archiver", "cloudpickle, fsspec")}, rounds)
    peer = "`import cloudpickle, fsspec`"
    yield Row("start-up", "`import archiver`", t["archiver"], peer, t["cloudpickle, fsspec"], 2)


PARTS = {
    "tensors": partial(_large, "1 GiB in 64 tensors", work.tensors),
    "gpt2": partial(_large, "distilgpt2 with AdamW", work.gpt2_checkpoint),
    "array": partial(_large, "one 2 GiB array", partial(work.tensors, 1, 2 * GIB)),
    "small-tensors": small_tensors,
    "selections": selections,
    "compression": compression,
    "memory": memory,
    "import": import_time,
}

if __name__ == "__main__":
    harness.main(PARTS, "performance/tensors.md")
    if "--write" in sys.argv:
        from benchmarks import plot

        plot.draw()
