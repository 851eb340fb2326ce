"""Ship five million rows with a fitted pipeline and a lambda, and take a part in another process.

Needs pandas and scikit-learn. The receiving process imports neither, and runs none of the code.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import archiver

ROWS = 5_000_000


def ship(path: Path) -> None:
    import numpy as np
    import pandas as pd
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rng = np.random.default_rng(0)
    distance = rng.gamma(2, 2, ROWS)
    trips = pd.DataFrame(
        {
            "trip": np.arange(ROWS),
            "start": pd.date_range("2026-01-01", periods=ROWS, freq="s", tz="Europe/Oslo"),
            "city": pd.Categorical.from_codes(
                rng.integers(3, size=ROWS), ["Bergen", "Bodø", "Oslo"]
            ),
            "distance": distance,
            "fare": 40 + 12 * distance + rng.standard_normal(ROWS),
        }
    )
    sample = trips[:50_000]
    pipeline = make_pipeline(StandardScaler(), LinearRegression())
    pipeline.fit(sample[["distance"]], sample["fare"])
    archiver.dump({"trips": trips, "model": pipeline, "with_tip": lambda fare: 1.1 * fare}, path)

    # The lambda is code, so it loads only for someone who trusts the writer: here, ourselves.
    with_tip = archiver.load(path, select="with_tip", trusted=True)
    model = archiver.load(
        path, select="model", trusted=[type(pipeline), StandardScaler, LinearRegression]
    )
    fare = with_tip(model.predict(pd.DataFrame({"distance": [5.0]})))[0]
    print(
        f"Shipped {ROWS:,} trips. The model says that 5 km cost {fare:.0f} with a tip.", flush=True
    )


def receive(path: Path) -> None:
    with archiver.open(path) as archive:
        trips = archive.outline()["trips"]
        print(f"\nThe receiver sees {trips}, with the columns:")
        for name, dtype in trips.columns:
            print(f"  {name}: {dtype}")
        reader = archive.scan("trips", columns=["trip", "fare"], rows=slice(3_000_000, 3_100_000))
        table = reader.read_all()

    first, last = table["trip"][0], table["trip"][-1]
    print(f"It took {table.column_names} of the trips {first} to {last}.")
    print(f"For that it read {table.get_total_buffer_size() / trips.nbytes:.0%} of the frame.")
    print(
        "It imported pandas or scikit-learn:", "pandas" in sys.modules or "sklearn" in sys.modules
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        receive(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            ship(Path(folder) / "trips")
            subprocess.run([sys.executable, __file__, f"{folder}/trips"], check=True)
