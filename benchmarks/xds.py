"""A dask-backed Dataset against xarray's `to_zarr` and `open_zarr`, both without compression."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
import zarr  # noqa: F401  (before any fork)

import archiver
from benchmarks import harness
from benchmarks.harness import GIB, MIB, Row, fresh, medians, remove, time_loads, timed

SIZE = int(os.environ.get("BENCHMARK_MIB", 4096)) * MIB
NAMES = ("heat", "wind")
BLOCKS, WIDTH = 64, 1024


def _block(shape: tuple[int, ...], first: int, block_id: tuple[int, ...] = ()) -> Any:
    """Values that are cheap to make, so that the time is the writer's."""
    row = np.arange(1, WIDTH + 1, dtype=np.float32) + first + block_id[0]
    return np.broadcast_to(row, shape).copy()


def dataset(size: int) -> xr.Dataset:
    """Two float32 variables of 64 blocks each: 32 MiB a block, at 4 GiB."""
    shape = 1, size // (len(NAMES) * BLOCKS * WIDTH * 4), WIDTH
    chunks = (1,) * BLOCKS, shape[1:2], (WIDTH,)
    meta = np.empty((0, 0, 0), np.float32)
    variables = {
        name: (("time", "y", "x"), da.map_blocks(_block, shape, number, chunks=chunks, meta=meta))
        for number, name in enumerate(NAMES)
    }
    return xr.Dataset(variables, {"time": np.arange(BLOCKS), "x": np.arange(WIDTH)})


def _to_zarr(data: xr.Dataset, path: Path) -> None:
    data.to_zarr(path, consolidated=False, encoding={name: {"compressors": None} for name in NAMES})


SAVERS = {"ours": partial(archiver.dump, durable=False), "zarr": _to_zarr}
OPENERS = {"ours": archiver.load, "zarr": partial(xr.open_zarr, consolidated=False)}


def _reduce(name: str, path: Path) -> list[float]:
    return [float(total) for total in OPENERS[name](path).sum().compute().values()]


def _warm_up(folder: Path) -> None:
    """Do the imports here, and start no thread: each timing is in a fork of this process."""
    with dask.config.set(scheduler="sync"):
        archiver.dump(dataset(MIB), folder / "small")
        _reduce("ours", folder / "small")
    xr.backends.list_engines()


def _peak_mib(function: Any) -> float:
    return harness.memory_mib("VmRSS") + harness.peak_growth_mib(function)


def dumps(folder: Path, rounds: int) -> Iterator[Row]:
    work, data = f"Dataset, {SIZE / GIB:g} GiB", dataset(SIZE)
    _warm_up(folder)

    def dump(name: str) -> float:
        elapsed = fresh(timed, partial(SAVERS[name], data, folder / name))
        remove(folder / name)
        os.sync()
        return elapsed

    times = medians({name: partial(dump, name) for name in SAVERS}, rounds)
    yield Row(work, "dump", times["ours"], "to_zarr", times["zarr"], 0.8)
    peak = fresh(_peak_mib, partial(SAVERS["ours"], data, folder / "ours"))
    yield Row(work, "peak memory of a dump", peak, target=1024, unit="MiB")


def loads(folder: Path, rounds: int) -> Iterator[Row]:
    work = f"Dataset, {SIZE / GIB:g} GiB"
    _warm_up(folder)
    for name, save in SAVERS.items():
        fresh(save, dataset(SIZE), folder / name)
    os.sync()
    loaders = {name: partial(_reduce, name, folder / name) for name in OPENERS}
    times = time_loads(loaders, rounds)
    yield Row(work, "load and sum", times["ours"], "open_zarr", times["zarr"], 0.8)
    peak = fresh(_peak_mib, loaders["ours"])
    yield Row(work, "peak memory of a load and sum", peak, target=1024, unit="MiB")

    fresh(SAVERS["ours"], dataset(SIZE // 10), folder / "tenth")
    opens = {n: partial(timed, partial(archiver.load, folder / n)) for n in ("ours", "tenth")}
    times = {name: 1000 * seconds for name, seconds in medians(opens, 7 * rounds).items()}
    yield Row(work, "open", times["ours"], "a tenth of the size", times["tenth"], unit="ms")


if __name__ == "__main__":
    harness.main({"dumps": dumps, "loads": loads}, "performance/xarray.md", rounds=3)
