"""What encryption costs: against a plain archive, and against `torch.save` piped through age."""

from __future__ import annotations

import io
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import archiver
from archiver.container.signing.keys import generate
from benchmarks import harness, work
from benchmarks.harness import GIB, MIB, Row, fresh, peak_growth_mib, time_dumps, time_loads
from tests.helpers import bytes_read

PIPED = "`torch.save` through `age`"


def _savers(public: str) -> dict[str, Callable[[Path], object]]:
    def piped(path: Path) -> None:
        with subprocess.Popen(["age", "-R", public, "-o", path], stdin=subprocess.PIPE) as age:
            torch.save(state, age.stdin)

    state = work.tensors()
    return {
        "ours": partial(archiver.dump, state, durable=False, encrypt_to=public),
        "plain": partial(archiver.dump, state, durable=False),
        "piped": piped,
    }


def _dumps(folder: Path, public: str, rounds: int) -> tuple[dict[str, float], float]:
    savers = _savers(public)
    times = time_dumps(savers, folder, rounds)
    growths = {name: peak_growth_mib(partial(savers[name], folder / name)) for name in savers}
    return times, growths["ours"]


def encryption(folder: Path, rounds: int) -> Iterator[Row]:
    def piped() -> object:
        data = subprocess.check_output(["age", "-d", "-i", private, folder / "piped"])
        return torch.load(io.BytesIO(data))

    private, public, _ = generate(str(folder / "bob"))
    archiver.loads(archiver.dumps(torch.ones(1), encrypt_to=public), decrypt_with=private)
    row, load = partial(Row, "1 GiB in 64 tensors"), partial(archiver.load, decrypt_with=private)
    times, growth = fresh(_dumps, folder, public, rounds)
    yield row("dump, no sync", times["ours"], "not encrypted", times["plain"], 1.5)
    yield row("dump, no sync", times["ours"], PIPED, times["piped"], 1)
    yield row("dump, memory", growth, target=256, unit="MiB")

    loaders = {name: partial(load, folder / name) for name in ("ours", "plain")}
    times = time_loads({**loaders, "piped": piped}, rounds)
    yield row("load", times["ours"], "not encrypted", times["plain"], 1.5)
    yield row("load", times["ours"], "`age` and `torch.load`", times["piped"], 1)
    growth = fresh(peak_growth_mib, loaders["ours"]) - GIB / MIB
    yield row("load, memory beyond the tensors", growth, target=256, unit="MiB")
    with bytes_read() as count:
        size = loaders["ours"](select="layer7.weight").nbytes
    yield row("bytes read for one tensor", count[0] / MIB, "its size", size / MIB, 1.01, "MiB")


if __name__ == "__main__":
    harness.main({"encryption": encryption}, "performance/encryption.md", rounds=7)
