"""Loading a forest under its profile, against skops and joblib: `scripts/benchmark profiles`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import skops.io
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

import archiver
from benchmarks import harness
from benchmarks.harness import Row


def save_forest(folder: Path, rows: int) -> None:
    data, labels = make_classification(rows, 20, random_state=0)
    model = RandomForestClassifier(200, random_state=0).fit(data, labels)
    archiver.dump(model, folder / "archive")
    joblib.dump(model, folder / "joblib")
    skops.io.dump(model, folder / "skops")
    loaded = archiver.load(folder / "archive", trusted=[archiver.profiles.sklearn])
    np.testing.assert_array_equal(loaded.predict_proba(data), model.predict_proba(data))


def forest(scratch: Path, rounds: int) -> Iterator[Row]:
    checked = partial(archiver.load, trusted=[archiver.profiles.sklearn])
    for rows in (500, 5000):
        (folder := scratch / str(rows)).mkdir()
        harness.fresh(save_forest, folder, rows)
        trees = ["sklearn.tree._tree.Tree"]
        loaders = {
            "an archive": partial(checked, folder / "archive"),
            "a joblib file": partial(checked, folder / "joblib"),
            "joblib": partial(joblib.load, folder / "joblib"),
            "skops": partial(skops.io.load, folder / "skops", trusted=trees),
        }
        for load in loaders.values():  # Imports are not timed.
            load()
        ms = {name: 1000 * each for name, each in harness.time_loads(loaders, rounds).items()}
        work = f"200 trees, {(folder / 'joblib').stat().st_size / harness.MIB:.0f} MiB"
        for source in ("an archive", "a joblib file"):
            for peer, target in (("skops", 0.5), ("joblib", 2)):
                yield Row(work, f"load {source}", ms[source], peer, ms[peer], target, "ms")


if __name__ == "__main__":
    harness.main({"forest": forest}, "performance/profiles.md")
