"""Reading GraphLab's frames, against Parquet: `scripts/benchmark graphlab`."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

import archiver
from archiver.foreign.importing import import_files
from archiver.foreign.text.options import TextOptions
from benchmarks import harness
from benchmarks.harness import Row, medians, timed

SAMPLES = Path(__file__).parent.parent / "tests" / "foreign" / "graphlab" / "data"
SAMPLE_ROWS = 50_000
NUMBERS, ALL = ("id", "level", "value"), ("id", "level", "kind", "key", "value")


def make_store(folder: Path, sample: str, names: tuple[str, ...], copies: int) -> Path:
    """Copy a sample frame, with only some of its columns, and with its segment repeated."""
    (source,) = (path for path in (SAMPLES / sample).iterdir() if path.is_dir())
    shutil.copytree(source, folder)
    (group,) = folder.glob("*.sidx")
    index = json.loads(group.read_text())
    index["sarray"]["num_segments"] = copies
    index["segment_files"] = {f"{n:04}": f"{group.stem}.{n:04}" for n in range(copies)}
    for column in index["columns"]:
        column["segment_sizes"] = dict.fromkeys(index["segment_files"], str(SAMPLE_ROWS))
    group.write_text(json.dumps(index))
    first, *others = index["segment_files"].values()
    for name in others:
        shutil.copyfile(folder / first, folder / name)
    lines = [
        f"[sframe]\nnum_columns={len(names)}\nnrows={copies * SAMPLE_ROWS}\n[column_names]",
        *(f"{n:04}={name}" for n, name in enumerate(names)),
        "[column_files]",
        *(f"{n:04}={group.name}:{ALL.index(name)}" for n, name in enumerate(names)),
    ]
    group.with_suffix(".frame_idx").write_text("\n".join(lines) + "\n")
    return folder


def against_parquet(work: str, store: Path, rounds: int, target: float | None = None) -> Row:
    parquet = store.with_suffix(".parquet")
    frame = archiver.load(store)
    frame.to_parquet(parquet)
    pd.testing.assert_frame_equal(pd.read_parquet(parquet), frame)
    readers = {"ours": partial(archiver.load, store), "peer": partial(pd.read_parquet, parquet)}
    times = medians({name: partial(timed, read) for name, read in readers.items()}, rounds)
    ours, peer = 1000 * times["ours"], 1000 * times["peer"]
    return Row(work, "load", ours, "pandas.read_parquet", peer, target, "ms")


def reading(scratch: Path, rounds: int) -> Iterator[Row]:
    for sample, writer in (("tc64_frame_50k", "Turi Create"), ("sf21_frame_50k", "SFrame 2.1")):
        store = make_store(scratch / sample, sample, NUMBERS, 1)
        yield against_parquet(f"{writer}, 50,000 rows, 3 numeric columns", store, rounds, 10)
    sample = "tc64_frame_50k"
    whole = make_store(scratch / "whole", sample, ALL, 1)
    yield against_parquet("Turi Create, 50,000 rows, with 2 text columns", whole, rounds)

    stores = {n: make_store(scratch / f"times-{n}", sample, NUMBERS, n) for n in (10, 100)}
    work = "5,000,000 rows, 3 numeric columns"
    yield against_parquet(work, stores[100], rounds, 10)
    loads = {str(n): partial(timed, partial(archiver.load, store)) for n, store in stores.items()}
    row_ns = {n: 1e9 * s / (int(n) * SAMPLE_ROWS) for n, s in medians(loads, rounds).items()}
    yield Row(work, "time for a row", row_ns["100"], "at 500,000 rows", row_ns["10"], 1.5, "ns")


def importing(scratch: Path, rounds: int) -> Iterator[Row]:
    def growth_mib(store: Path) -> float:
        options = {"trusted": (), "options": TextOptions(), "as_numpy": False}
        convert = partial(import_files, [str(store)], str(scratch / "new"), **options)
        return harness.fresh(harness.peak_growth_mib, convert)

    store = make_store(scratch / "old", "tc64_frame_50k", ALL, 400)
    peak = medians({"ours": partial(growth_mib, store)}, rounds)["ours"]
    with archiver.open(scratch / "new") as archive:
        work = f"20,000,000 rows, {archive.outline().nbytes / harness.GIB:.1f} GiB"
    yield Row(work, "memory that an import takes", peak, target=256, unit="MiB")


if __name__ == "__main__":
    harness.main({"reading": reading, "importing": importing}, "performance/graphlab.md")
