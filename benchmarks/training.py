"""The shuffles against a sort in memory, and `BatchReader` against `datasets` and a bare scan."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

import archiver
from archiver.training import Shuffler, shuffle
from benchmarks import harness
from benchmarks.harness import MIB, Row, fresh, medians, peak_growth_mib, timed

RECORDS, LIMIT_MIB = 5_000_000, 128
ROWS, BATCH_SIZE, PEER_BATCHES = 1 << 21, 4096, 4


def _records() -> Iterator[tuple[int, bytes]]:
    return ((key, b"%100d" % key) for key in range(RECORDS))


def _with_shuffler(folder: Path) -> None:
    with Shuffler(folder, "train", memory_limit=LIMIT_MIB * MIB) as shuffler:
        for key, data in _records():
            shuffler.add(key, data)
        assert len(shuffler.bucket_lengths) > 1
        assert sum(map(len, shuffler)) == RECORDS * 100


def _in_memory() -> object:
    hashed = [(hashlib.md5(b"train%d" % key).digest(), data) for key, data in _records()]
    hashed.sort(key=lambda pair: pair[0])
    assert sum(len(data) for _, data in hashed) == RECORDS * 100
    return hashed


def _cpu_seconds(function: Callable[[], object]) -> float:
    """User and system time, without the freeing of the result. Both sides use one thread."""
    start = time.process_time()
    result = function()
    elapsed = time.process_time() - start
    del result
    return elapsed


def shuffler(folder: Path, rounds: int) -> Iterator[Row]:
    peaks = []

    def measured() -> tuple[float, float]:
        seconds: list[float] = []
        peak = peak_growth_mib(
            lambda: seconds.append(_cpu_seconds(partial(_with_shuffler, folder)))
        )
        return seconds[0], peak

    def ours() -> float:
        seconds, peak = fresh(measured)
        peaks.append(peak)
        return seconds

    times = medians({"ours": ours, "peer": partial(fresh, _cpu_seconds, _in_memory)}, rounds)
    work = "5M records of 100 bytes"
    yield Row(
        work, "CPU time to add and iterate", times["ours"], "sort in memory", times["peer"], 1.0
    )
    yield Row(work, "peak memory", max(peaks), "the limit", LIMIT_MIB, 1.5, "MiB")


def mixed(rows: int, first: int = 0) -> pa.Table:
    """An id, a label and 30 features: 12 numbers, 2 vectors, 12 ids, 3 bags and a sequence."""
    rng = np.random.default_rng(first)

    def lists(values: Callable[[int], np.ndarray], mean: int) -> pa.Array:
        ends = np.concatenate([[0], rng.integers(2 * mean + 1, size=rows).cumsum()])
        return pa.ListArray.from_arrays(ends, values(ends[-1]))

    floats, ids = partial(rng.random, dtype=np.float32), partial(rng.integers, 0, 10**6)
    return pa.table(
        {
            "id": np.arange(first, first + rows),
            "label": rng.integers(2, size=rows),
            **{f"number{n}": floats(rows) for n in range(12)},
            **{
                f"vector{n}": pa.FixedSizeListArray.from_arrays(floats(rows * 8), 8) for n in (0, 1)
            },
            **{f"id{n}": ids(rows) for n in range(12)},
            **{f"bag{n}": lists(ids, 5) for n in range(3)},
            "sequence": lists(floats, 5),
        }
    )


def _dump_mixed(path: Path, rows: int) -> None:
    step = 1 << 18
    batches = (mixed(step, first).to_batches()[0] for first in range(0, rows, step))
    archiver.dump(pa.RecordBatchReader.from_batches(mixed(1).schema, batches), path, durable=False)
    os.sync()


def frame(folder: Path, rounds: int) -> Iterator[Row]:
    source, target = folder / "source", folder / "target"
    fresh(_dump_mixed, source, 15 << 18)
    with archiver.open(source) as archive:
        size_mib = archive.stores[0].nbytes / MIB
    assert size_mib >= 10 * LIMIT_MIB
    archiver.dump(mixed(10), folder / "small")
    shuffle(folder / "small", target, key="id", salt="train")  # Imports are not its memory.

    def measured() -> tuple[float, float]:
        run = partial(shuffle, source, target, key="id", salt="s", memory_limit=LIMIT_MIB * MIB)
        seconds: list[float] = []
        return peak_growth_mib(lambda: seconds.append(timed(run))), seconds[0]

    peaks, seconds = zip(*(fresh(measured) for _ in range(rounds)))
    work = f"`shuffle` of {size_mib:,.0f} MiB in 32 columns"
    yield Row(work, "peak memory", max(peaks), "the limit", LIMIT_MIB, 1.0, "MiB")
    yield Row(work, "time", float(np.median(seconds)))


def reader(folder: Path, rounds: int) -> Iterator[Row]:
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets

    from archiver.training import BatchReader

    path, names = folder / "archive", mixed(1).schema.names[1:]
    datasets.disable_progress_bars()
    fresh(_dump_mixed, path, ROWS)

    def save_for_peer() -> None:
        with archiver.open(path) as archive:
            table = archive.scan(columns=names, rows=slice(PEER_BATCHES * BATCH_SIZE)).read_all()
        datasets.Dataset(table, fingerprint="mixed").save_to_disk(folder / "peer")

    def ours(seed: int | None) -> int:
        batches = BatchReader(path, BATCH_SIZE, features=names[1:], labels=["label"], seed=seed)
        return sum(len(batch.labels["label"]) for batch in batches)

    def scan() -> int:
        with archiver.open(path) as archive:
            return sum(map(len, archive.scan(columns=names)))

    def peer() -> int:
        batches = dataset.iter(BATCH_SIZE)
        return sum(len(batch["label"]) for batch in islice(batches, PEER_BATCHES))

    def ms_a_batch(read: Callable[[], int]) -> float:
        rows: list[int] = []
        return timed(lambda: rows.append(read())) * 1000 * BATCH_SIZE / rows[0]

    fresh(save_for_peer)
    dataset = datasets.load_from_disk(folder / "peer").with_format("torch")
    dataset[:2]  # Its first use imports modules.
    reads = {"ours": partial(ours, None), "seeded": partial(ours, 0), "scan": scan, "peer": peer}
    ms = medians({name: partial(fresh, ms_a_batch, read) for name, read in reads.items()}, rounds)
    work = "30 features, batch 4,096"
    yield Row(work, "a batch", ms["ours"], "`datasets`", ms["peer"], 0.333, "ms")
    yield Row(work, "a batch", ms["ours"], "bare scan", ms["scan"], 2, "ms")
    yield Row(work, "a batch, with a seed", ms["seeded"], "bare scan", ms["scan"], unit="ms")


if __name__ == "__main__":
    harness.main(
        {"shuffler": shuffler, "frame": frame, "reader": reader},
        "performance/training.md",
        rounds=3,
    )
