"""pandas frames against Feather and Parquet, the bytes that a scan reads, and streaming."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

import archiver
from benchmarks import harness
from benchmarks.harness import MIB, Row, fresh, peak_growth_mib, time_dumps, time_loads

ROWS = 5_000_000
BUDGET_MIB = 256

SAVERS = {
    "ours": partial(archiver.dump, durable=False),
    "Feather": partial(pd.DataFrame.to_feather, compression="uncompressed"),
    "Parquet": pd.DataFrame.to_parquet,
}
LOADERS = {"ours": archiver.load, "Feather": pd.read_feather, "Parquet": pd.read_parquet}


def mixed(copies: int = 1) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    users = pa.array(rng.integers(10**9, size=ROWS)).cast(pa.string())
    frame = pd.DataFrame(
        {
            "id": np.arange(ROWS),
            "count": rng.integers(1000, size=ROWS, dtype=np.int32),
            "price": rng.random(ROWS),
            "score": rng.standard_normal(ROWS, np.float32),
            "user": pc.binary_join_element_wise("user", users, "-").to_pandas(),
            "city": pd.Categorical.from_codes(
                rng.integers(100, size=ROWS), [f"city {n}" for n in range(100)]
            ),
            "at": pd.to_datetime(rng.integers(2 * 10**15, size=ROWS), unit="us", utc=True),
        }
    )
    return pd.concat([frame] * copies, ignore_index=True) if copies > 1 else frame


def wide() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    return pd.DataFrame({f"c{n}": rng.random(1000) for n in range(5000)})


def _times(
    make: Callable[[], pd.DataFrame], names: list[str], folder: Path, rounds: int
) -> dict[str, dict[str, float]]:
    def dumps() -> dict[str, float]:
        frame = make()
        savers = {name: partial(SAVERS[name], frame) for name in names}
        for name, save in savers.items():
            save(folder / name)
        os.sync()
        return time_dumps(savers, folder, rounds)

    for name in names:  # Each load then starts with its imports done.
        SAVERS[name](pd.DataFrame({"a": ["b"]}), folder / name)
        LOADERS[name](folder / name)
    times = {"dump": fresh(dumps)}
    loaders = {name: partial(LOADERS[name], folder / name) for name in names}
    return {**times, "load": time_loads(loaders, rounds)}


def _against(
    work: str,
    make: Callable[[], pd.DataFrame],
    targets: dict[str, float],
    folder: Path,
    rounds: int,
) -> Iterator[Row]:
    for what, times in _times(make, ["ours", *targets], folder, rounds).items():
        for peer, target in targets.items():
            yield Row(work, what, times["ours"], peer, times[peer], target)


def scaling(folder: Path, rounds: int) -> Iterator[Row]:
    small, large = (_times(partial(mixed, n), ["ours"], folder, rounds) for n in (1, 10))
    for what in small:
        yield Row("50M mixed rows", what, large[what]["ours"], "5M rows", small[what]["ours"], 11)


def _bytes_read() -> int:
    """Return what this process has had from the kernel's read calls."""
    match = re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())
    assert match
    return int(match[1])


def columns(folder: Path, rounds: int) -> Iterator[Row]:
    rows, path = 1_000_000, folder / "archive"
    archiver.dump(pd.DataFrame(np.ones((rows, 50))).add_prefix("c"), path, durable=False)

    def scan() -> float:
        before = _bytes_read()
        with archiver.open(path) as archive:
            archive.scan(columns=["c7", "c31"]).read_all()
        return (_bytes_read() - before) / MIB

    scan()  # Imports read files too.
    what = "bytes read, with manifest and stream"
    yield Row("2 of 50 columns, 1M rows", what, scan(), "asked for", 16 * rows / MIB, 1.2, "MiB")


def filters(folder: Path, rounds: int) -> Iterator[Row]:
    path, first = folder / "archive", 12_345_678

    def scan(archive: archiver.Archive) -> int:
        wanted = [("id", ">=", first), ("id", "<", first + 100)]
        return archive.scan(filters=wanted).read_all().num_rows

    def query(archive: archiver.Archive) -> int:
        rows = duckdb.connect().from_arrow(archive.dataset())
        return len(rows.filter(f"id >= {first} and id < {first + 100}").select("price").fetchall())

    def mib_read(find: Callable[[archiver.Archive], int]) -> float:
        for _ in range(2):  # The first time, imports read files too.
            before = _bytes_read()
            with archiver.open(path) as archive:
                assert find(archive) == 100
        return (_bytes_read() - before) / MIB

    fresh(lambda: archiver.dump(mixed(4).assign(id=np.arange(4 * ROWS)), path, durable=False))
    size = sum(file.stat().st_size for file in harness.files_of(path)) / MIB
    for what, find in {"bytes read by `scan`": scan, "bytes read by DuckDB": query}.items():
        yield Row("100 of 20M sorted rows", what, fresh(mib_read, find), "table", size, 0.1, "MiB")


def memory(folder: Path, rounds: int) -> Iterator[Row]:
    path, source = folder / "archive", folder / "parquet"
    dump = partial(archiver.dump, path=path, durable=False)

    def write_parquet() -> None:
        source.mkdir()
        pq.write_table(pa.Table.from_pandas(mixed()), source / "0.parquet")
        for number in range(1, 10):
            os.link(source / "0.parquet", source / f"{number}.parquet")

    def scan() -> None:
        with archiver.open(path) as archive:
            for _ in archive.scan():
                pass

    def copy_by_scan() -> None:
        with archiver.open(path) as archive:
            archiver.dump(archive.scan(), folder / "copy", durable=False)
        harness.remove(folder / "copy")

    def load() -> float:
        loaded: list[pd.DataFrame] = []
        growth = peak_growth_mib(lambda: loaded.append(archiver.load(path)))
        return growth - loaded[0].memory_usage().sum() / MIB

    def row(what: str, growth: float) -> Row:
        return Row("50M mixed rows", what, growth, target=BUDGET_MIB, unit="MiB")

    fresh(write_parquet)
    yield row("dump of a Parquet dataset", fresh(peak_growth_mib, lambda: dump(ds.dataset(source))))
    yield row("dump of a frame", fresh(lambda: peak_growth_mib(partial(dump, mixed(10)))))
    yield row("load, beyond the frame", fresh(load))
    yield row("scan", fresh(peak_growth_mib, scan))
    yield row("dump of that scan", fresh(peak_growth_mib, copy_by_scan))


PARTS = {
    "mixed": partial(_against, "5M mixed rows", mixed, {"Feather": 0.9, "Parquet": 0.4}),
    "wide": partial(_against, "5,000 columns of 1,000 rows", wide, {"Feather": 1.0}),
    "scaling": scaling,
    "columns": columns,
    "filters": filters,
    "memory": memory,
}

if __name__ == "__main__":
    harness.main(PARTS, "performance/frames.md")
