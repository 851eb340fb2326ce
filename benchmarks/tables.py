"""Tables against PySpark's RDD, LMDB and pickle, and how they scale. PySpark needs Java."""

from __future__ import annotations

import multiprocessing
import operator
import os
import pickle
import random
import re
import statistics
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import lmdb

import archiver
from archiver.tables import Session, Table
from benchmarks import harness
from benchmarks.harness import Row, medians, timed

ROWS, PARTITIONS, WORKERS = 500_000, 4, 2
LOOKUPS = 100_000
WORK = f"{ROWS:,} rows"


def rows(count: int) -> Iterator[tuple[str, tuple[int, float, str]]]:
    """The keys are distinct, and in no order."""
    return ((f"user-{n * 2654435761 % 2**32:010}", (n, n / 7, "ab")) for n in range(count))


def ours(table: Table) -> dict[str, Callable[[], object]]:
    other = table.map_values(lambda v: (v[1], v[0]))
    return {
        "map_values": lambda: table.map_values(lambda v: (v[0] + 1, v[1])),
        "filter": lambda: table.filter(lambda k, v: v[0] % 2),
        "map": lambda: table.map(lambda k, v: (k[::-1], v)),
        "join": lambda: table.join(other, lambda a, b: (a[0], b[0])),
        "map_reduce_partitions": lambda: table.map_reduce_partitions(
            lambda pairs: ((k[-4:], v[0]) for k, v in pairs), operator.add
        ),
        "collect": lambda: list(table.collect()),
    }


def sparks(context: Any, data: list[Any], made: list[Any]) -> dict[str, Callable[[], object]]:
    from pyspark import StorageLevel

    def kept(rdd: Any) -> Any:
        made.append(rdd.persist(StorageLevel.DISK_ONLY))
        rdd._jrdd.count()  # Writes it, without the second pass through Python of `rdd.count()`.
        return rdd

    table = kept(context.parallelize(data, PARTITIONS).partitionBy(PARTITIONS))
    other = kept(table.mapValues(lambda v: (v[1], v[0])))
    made.clear()
    return {
        # A Table's rows are in their keys' partitions, so Spark's are put there too.
        "parallelize": lambda: kept(context.parallelize(data, PARTITIONS).partitionBy(PARTITIONS)),
        "parallelize, unpartitioned": lambda: kept(context.parallelize(data, PARTITIONS)),
        "map_values": lambda: kept(table.mapValues(lambda v: (v[0] + 1, v[1]))),
        "filter": lambda: kept(table.filter(lambda pair: pair[1][0] % 2)),
        "map": lambda: kept(table.map(lambda p: (p[0][::-1], p[1])).partitionBy(PARTITIONS)),
        "join": lambda: kept(table.join(other, PARTITIONS).mapValues(lambda v: (v[0][0], v[1][0]))),
        "map_reduce_partitions": lambda: kept(
            table.mapPartitions(lambda pairs: ((k[-4:], v[0]) for k, v in pairs)).reduceByKey(
                operator.add, PARTITIONS
            )
        ),
        "collect": lambda: sorted(table.collect(), key=operator.itemgetter(0)),
    }


def operators(folder: Path, rounds: int) -> Iterator[Row]:
    from pyspark import SparkConf, SparkContext

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.local.dir": str(folder),
    }
    conf = SparkConf().setAll(list(settings.items()))
    data, made, ratios = list(rows(ROWS)), list[Any](), []

    def spark_time(run: Callable[[], object]) -> float:
        elapsed = timed(run)
        while made:
            made.pop().unpersist(blocking=True)
        return elapsed

    with (
        SparkContext(f"local[{WORKERS}]", conf=conf) as context,
        Session(max_workers=WORKERS, root=folder) as session,
    ):
        context.setLogLevel("ERROR")
        make = partial(session.parallelize, data, PARTITIONS, include_key=True)
        mine, theirs = {"parallelize": make, **ours(make())}, sparks(context, data, made)
        for name, run in theirs.items():
            own = mine[name.partition(",")[0]]
            pair = {"ours": partial(timed, own), "peer": partial(spark_time, run)}
            medians(pair, 1)  # To warm both.
            times = medians(pair, rounds)
            target = 1.2 if name in mine else None
            row = Row(WORK, f"`{name}`", times["ours"], "PySpark", times["peer"], target)
            ratios += [row.score] * (name in mine)
            yield row
    yield Row(WORK, "geometric mean", statistics.geometric_mean(ratios), target=0.6, unit="×")


def lookups(folder: Path, rounds: int) -> Iterator[Row]:
    data = list(rows(ROWS))
    wanted = [key for key, _ in random.Random(0).sample(data, LOOKUPS)]
    bare = lmdb.open(str(folder / "bare"), 1 << 30)
    with bare.begin(write=True) as transaction:
        pairs = sorted((key.encode(), pickle.dumps(value)) for key, value in data)
        transaction.cursor().putmulti(pairs, append=True)

    def peer() -> None:
        for key in wanted:
            with bare.begin() as transaction:
                pickle.loads(transaction.get(key.encode()))

    with Session(max_workers=WORKERS, root=folder) as session, bare:
        table = session.parallelize(data, PARTITIONS, include_key=True).save_as("users", "bench")

        def get() -> None:
            for key in wanted:
                table.get(key)

        times = medians({"ours": partial(timed, get), "peer": partial(timed, peer)}, rounds)
    each = {name: seconds / LOOKUPS * 1e6 for name, seconds in times.items()}
    yield Row(WORK, "`get`, named", each["ours"], "LMDB and `loads`", each["peer"], 3, "µs")


def archives(folder: Path, rounds: int) -> Iterator[Row]:
    data = list(rows(ROWS))

    def pickle_to(path: Path) -> None:
        with path.open("wb") as file:
            pickle.dump(data, file, 5)

    def unpickle() -> Any:
        with (folder / "peer").open("rb") as file:
            return pickle.load(file)

    def dump_changed(table: Table, path: Path) -> None:
        table._rows.close()  # Drops its copy for the operators, as writes would.
        archiver.dump(table, path, durable=False)

    with Session(max_workers=WORKERS, root=folder) as session:
        table = session.parallelize(data, PARTITIONS, include_key=True)
        savers = {
            "dump": partial(archiver.dump, table, durable=False),
            "dump, named": partial(dump_changed, table.save_as("users", "bench")),
            "peer": pickle_to,
        }
        times = harness.time_dumps(savers, folder, rounds)
        for name in ("dump", "dump, named"):
            yield Row(WORK, name, times[name], "pickle", times["peer"], 1)
        archiver.dump(table, folder / "ours")
        pickle_to(folder / "peer")
        loaders = {"ours": partial(archiver.load, folder / "ours"), "peer": unpickle}
        times = medians({name: partial(timed, load) for name, load in loaders.items()}, rounds)
        yield Row(WORK, "load", times["ours"], "pickle", times["peer"], 1)


def _steps(session: Session, folder: Path, count: int) -> dict[str, Callable[[], object]]:
    """Rows come from a generator and go nowhere, so all memory is the engine's."""

    def make() -> Table:
        return session.parallelize(rows(count), PARTITIONS, include_key=True)

    table = make()
    return {
        "parallelize": make,
        **ours(table),
        "collect": lambda: deque(table.collect(), 0),
        "dump": partial(archiver.dump, table, folder / str(count), durable=False),
        "load": partial(archiver.load, folder / str(count)),
    }


def _both_sizes(folder: Path, rounds: int) -> tuple[dict[str, dict[str, float]], float]:
    with Session(max_workers=WORKERS, root=folder) as session:
        small, large = (_steps(session, folder, count) for count in (ROWS, 10 * ROWS))

        def mean_of_ten(step: Callable[[], object]) -> float:
            """As long as the other's turn, so that both meet as much of the machine's noise."""
            return statistics.mean(timed(step) for _ in range(10))

        times = {
            name: medians(
                {"small": partial(mean_of_ten, step), "large": partial(timed, large[name])}, rounds
            )
            for name, step in small.items()
        }
        pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
        statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
        peaks = [int(kib) / 1024 for kib in re.findall(r"VmHWM:\s+(\d+)", statuses)]
        assert len(peaks) == 1 + WORKERS
    return times, max(peaks)


def scaling(folder: Path, rounds: int) -> Iterator[Row]:
    times, peak = harness.fresh(_both_sizes, folder, rounds)
    work = f"{10 * ROWS:,} rows"
    for name, t in times.items():
        yield Row(work, f"`{name}`", t["large"], WORK, t["small"], 12)
    large, small = (sum(t[size] for t in times.values()) for size in ("large", "small"))
    yield Row(work, "all of these", large, WORK, small, 12)
    yield Row(work, "peak memory of any process", peak, target=512, unit="MiB")


if __name__ == "__main__":
    parts = {"scaling": scaling, "operators": operators, "lookups": lookups, "archives": archives}
    harness.main(parts, "performance/tables.md", rounds=3)
