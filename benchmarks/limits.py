"""Time and memory at the usual size and at ten times that, for each thing that has a limit."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import archiver
from benchmarks import harness
from benchmarks.harness import MIB, Row, fresh

SCALE = 10
TARGET = 1.5 * SCALE


def stores(count: int) -> Any:
    return {f"layer{index}.weight": np.full(64, index, "f4") for index in range(count)}


def dicts(count: int) -> Any:
    return [{"id": i, "name": f"item-{i}", "span": (i, i + 1)} for i in range(count)]


def nested(depth: int) -> Any:
    """A hundred chains of tuples, each listed from the inside out."""
    links: list[Any] = []
    for number in range(100 * depth):
        links.append((links[-1] if number % depth else None, number))
    return links


def zeros(size: int) -> Any:
    return np.zeros(size, "u1")


WORK: list[tuple[str, Callable[[int], Any], int, str | None]] = [
    ("20,000 stores", stores, 20_000, None),
    ("100,000 dicts with a tuple each", dicts, 100_000, None),
    ("tuples 1,000 deep", nested, 1_000, None),
    ("100 MiB of zeros, zstd", zeros, 100 * MIB, "zstd"),
]


def _cost(function: Callable[[], object]) -> tuple[float, float]:
    """Return the seconds that a call takes, and how far it raises memory."""
    seconds = []

    def timed() -> object:
        start, result = time.perf_counter(), function()
        seconds.append(time.perf_counter() - start)
        return result

    growth = harness.peak_growth_mib(timed)
    return seconds[0], growth


def _dump(make: Callable[[int], Any], size: int, path: Path, compression: str | None) -> Any:
    return _cost(partial(archiver.dump, make(size), path, compression=compression, durable=False))


def growth(folder: Path, rounds: int) -> Iterator[Row]:
    path = folder / "archive"
    archiver.loads(archiver.dumps(stores(1), compression="zstd"))  # Imports are not the work.
    for label, make, size, compression in WORK:
        costs = np.empty((rounds, 2, 2, 2))
        for number in range(rounds):
            for index, scale in enumerate((1, SCALE)):
                costs[number, 0, :, index] = fresh(_dump, make, scale * size, path, compression)
                costs[number, 1, :, index] = fresh(_cost, partial(archiver.load, path))
                harness.remove(path)
        for what, measures in zip(("dump", "load"), np.median(costs, axis=0)):
            for unit, (usual, larger) in zip(("s", "MiB"), measures):
                yield Row(f"{SCALE} × {label}", what, larger, "1 ×", usual, TARGET, unit)


if __name__ == "__main__":
    harness.main({"growth": growth}, "performance/growth.md", rounds=3)
