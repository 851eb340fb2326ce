"""The objects that people pickle every day, against pickle: `scripts/benchmark everyday`.

Both sides run in this one process, on bytes in memory, with the garbage collector off. archiver
pauses it anyway, so leaving it on would slow only pickle.
"""

from __future__ import annotations

import collections
import dataclasses
import datetime
import decimal
import enum
import gc
import itertools
import pickle
import random
import statistics
import uuid
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import joblib
import numpy as np

import archiver
from benchmarks import harness
from benchmarks.harness import Row

TARGETS = {"dump": 1.2, "load": 2.0, "load, `trusted=True`": 1.3}
WORST_RATIO = 4
TINY_CALLS = 200
START = datetime.datetime(2026, 1, 1)


@dataclasses.dataclass
class Point:
    name: str
    x: float
    count: int


class Status(enum.Enum):
    OPEN, PAID = 1, 2


class Line(NamedTuple):
    item: str
    amount: int


@dataclasses.dataclass
class Order:
    key: uuid.UUID
    day: datetime.date
    status: Status
    total: decimal.Decimal
    lines: list[Line]


def dicts(count: int) -> Any:
    return [{"id": n, "name": f"user {n}", "score": n / 7, "tags": [n, 1]} for n in range(count)]


def datetimes(count: int) -> Any:
    return [START + datetime.timedelta(seconds=n) for n in range(count)]


def instances(count: int) -> Any:
    return [Point(f"point {n}", n / 7, n) for n in range(count)]


def scalars(count: int) -> Any:
    return list(np.arange(count) / 7)


def arrays(count: int) -> Any:
    return [np.arange(8.0) + n for n in range(count)]


def _columns(start: int) -> dict[str, Any]:
    numbers = np.arange(start, start + 10)
    return {"id": numbers, "score": numbers / 7, "name": [f"user {n}" for n in numbers]}


def pandas_frames(count: int) -> Any:
    import pandas as pd

    return [pd.DataFrame(_columns(n)) for n in range(count)]


def polars_frames(count: int) -> Any:
    import polars as pl

    return [pl.DataFrame(_columns(n)) for n in range(count)]


def forest(count: int) -> Any:
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier

    data = make_classification(1000, 20, random_state=0)
    return RandomForestClassifier(count, random_state=0).fit(*data)


def orders(count: int) -> Any:
    def order(n: int) -> Order:
        day = START.date() + datetime.timedelta(days=n % 1000)
        lines = [Line(f"item {n + line}", line) for line in range(3)]
        return Order(uuid.UUID(int=n), day, Status(1 + n % 2), decimal.Decimal(n) / 100, lines)

    return [order(n) for n in range(count)]


def runs(count: int) -> Any:
    def run(n: int) -> dict[str, Any]:
        return {
            "config": {"rate": 1 / (n + 1), "layers": (n, 64), "data": Path(f"data/{n}")},
            "started": START + datetime.timedelta(hours=n),
            "losses": [np.float32(1 / (n + step + 1)) for step in range(5)],
            "confusion": np.full((4, 4), n),
            "labels": {"cat", f"dog {n}"},
        }

    return collections.OrderedDict((f"run {n}", run(n)) for n in range(count))


def index(count: int) -> Any:
    places, chance = collections.defaultdict(list), random.Random(0)
    for n in range(count):
        places[f"word {chance.randrange(count // 10)}"].append((n // 100, n % 100))
    counts = collections.Counter({word: len(found) for word, found in places.items()})
    return {"places": places, "counts": counts, "weights": np.ones(len(places))}


COMMON = {
    "small dicts": (300_000, dicts),
    "datetimes": (100_000, datetimes),
    "dataclass instances of the script": (100_000, instances),
    "NumPy scalars": (100_000, scalars),
    "arrays of 8 items": (25_000, arrays),
    "DataFrames of 10 rows": (1_000, pandas_frames),
    "trees in a random forest": (200, forest),
}
MIXED = {
    "polars frames of 10 rows": (1_000, polars_frames),
    "orders, with UUIDs, enums and named tuples": (20_000, orders),
    "results of runs, with paths, scalars and arrays": (5_000, runs),
    "tuples in an index of words": (200_000, index),
}


def contenders(obj: Any) -> dict[str, tuple[Callable[[], object], Callable[[], object]]]:
    """Return our call and the peer's for each kind of work. The first load trusts the least."""
    ours, theirs = archiver.dumps(obj), cloudpickle.dumps(obj)
    try:
        archiver.loads(ours)
        names = []
    except archiver.UntrustedError as error:
        names = error.names
    unpickle = partial(pickle.loads, theirs)
    calls = (
        (partial(archiver.dumps, obj), partial(cloudpickle.dumps, obj)),
        (partial(archiver.loads, ours, trusted=names), unpickle),
        (partial(archiver.loads, ours, trusted=True), unpickle),
    )
    return dict(zip(TARGETS, calls))


def _in_turns(ours: Callable[[], object], theirs: Callable[[], object], rounds: int) -> list[float]:
    """Return both medians in milliseconds. The two take turns to go first."""
    times: dict[Any, list[float]] = {ours: [], theirs: []}
    for number in range(rounds):
        for call in (theirs, ours) if number % 2 else (ours, theirs):
            times[call].append(1000 * harness.timed(call))
    return [harness.median_of(each) for each in times.values()]


def compare(
    objects: Mapping[str, tuple[int, Callable[[int], Any]]], scratch: Path, rounds: int
) -> Iterator[Row]:
    ratios = collections.defaultdict(list)
    for name, (count, make) in objects.items():
        make(max(count // 100, 10))
        gc.collect()
        gc.freeze()  # The collection before each call then need not visit the imports.
        for what, calls in contenders(make(count)).items():
            ours, theirs = _in_turns(*calls, rounds)
            peer = "cloudpickle" if what == "dump" else "pickle"
            ratios[what].append(ours / theirs)
            yield Row(f"{count:,} {name}", what, ours, peer, theirs, WORST_RATIO, "ms")
    for what, target in TARGETS.items():
        mean = statistics.geometric_mean(ratios[what])
        yield Row("**geometric mean of the ratios**", what, mean, target=target, unit="×")


def tiny(scratch: Path, rounds: int) -> Iterator[Row]:
    obj, numbers = {"a": 1, "w": np.arange(10.0)}, itertools.count()

    def dumping(dump: Callable[[Any, Path], object]) -> Callable[[], object]:
        return lambda: [dump(obj, scratch / f"{next(numbers)}.pkl") for _ in range(TINY_CALLS)]

    def loading(load: Callable[[Path], object], path: Path) -> Callable[[], object]:
        return lambda: [load(path) for _ in range(TINY_CALLS)]

    archiver.dump(obj, ours := scratch / "ours.pkl")
    joblib.dump(obj, theirs := scratch / "theirs.pkl")
    for what, calls in {
        "dump to a file, `durable=False`": (
            dumping(partial(archiver.dump, durable=False)),
            dumping(joblib.dump),
        ),
        "load": (loading(archiver.load, ours), loading(joblib.load, theirs)),
    }.items():
        first, second = _in_turns(*calls, rounds)
        yield Row(f"a tiny object, {TINY_CALLS} times", what, first, "joblib", second, 3, "ms")


if __name__ == "__main__":
    parts = {"everyday": partial(compare, COMMON), "mixed": partial(compare, MIXED), "tiny": tiny}
    gc.disable()
    harness.main(parts, "performance.md", rounds=3)
