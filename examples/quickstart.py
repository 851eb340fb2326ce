"""Save a mixed object, look inside, load a part, and see how damage and code are refused."""

import datetime
import tempfile
from pathlib import Path

import numpy as np

import archiver


def main(path: Path) -> None:
    embedding = np.random.default_rng(0).standard_normal((50_000, 256), dtype=np.float32)
    state = {
        "model": {"embedding": embedding, "head": embedding.T, "bias": np.zeros(256)},
        "saved": datetime.date(2026, 1, 15),
        "activation": lambda x: x * (x > 0),
    }
    archiver.dump(state, path, metadata={"step": 1200})

    with archiver.open(path) as archive:
        print(f"Saved, with the metadata {archive.metadata}:\n\n{archive.outline()}\n")

    model = archiver.load(path, select="model")
    print("The tied weights are still tied:", np.shares_memory(model["embedding"], model["head"]))

    try:
        archiver.load(path)
    except archiver.UntrustedError as error:
        print(f"\nNo code runs unless you say so:\n  {error}")
    print(
        "  With trusted=True, activation(3) is", archiver.load(path, trusted=True)["activation"](3)
    )

    part = max(path.rglob("*.bin"), key=lambda file: file.stat().st_size)
    data = bytearray(part.read_bytes())
    data[1234] ^= 1
    part.write_bytes(data)
    try:
        archiver.load(path, select="model")
    except archiver.CorruptArchiveError as error:
        print(f"\nOne flipped bit does not go unnoticed:\n  {error}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "checkpoint"))
