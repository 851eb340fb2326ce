"""Messages against polling and against dump plus load, and what a signature costs."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import archiver
from archiver.federation import Federation, Party
from benchmarks import harness
from benchmarks.harness import GIB, Row, fresh, medians, time_dumps, time_loads, timed

GUEST, HOST = Party("guest", 9999), Party("host", 10000)
KEY = Ed25519PrivateKey.generate()
SIGNED = {"sign_with": KEY, "peers": dict.fromkeys((GUEST, HOST), KEY.public_key())}
TRIPS = 10


class Polling:
    """The least that an exchange by polling every 100 ms can do."""

    def __init__(self, folder: Path, job_id: str, party: Party) -> None:
        self._folder, self._party = folder, party

    def remote(self, value: Any, name: str, tag: str, parties: list[Party]) -> None:
        staged = self._folder / f"{self._party.role}.tmp"
        staged.write_bytes(pickle.dumps(value))
        staged.rename(self._folder / f"{parties[0].role}-{name}-{tag}")

    def get(self, name: str, tag: str, parties: list[Party]) -> list[Any]:
        file = self._folder / f"{self._party.role}-{name}-{tag}"
        while not file.exists():
            time.sleep(0.1)
        value = pickle.loads(file.read_bytes())
        file.unlink()
        return [value]


def _round_trip(make: Callable[..., Any], folder: Path) -> float:
    def echo() -> None:
        host = make(folder, "job", HOST)
        for tag in map(str, range(TRIPS + 1)):
            host.remote(*host.get("ping", tag, [GUEST]), "pong", tag, [GUEST])

    def trips(numbers: range) -> None:
        for number in numbers:
            guest.remote({"epoch": number, "loss": 0.25}, "ping", str(number), [HOST])
            assert guest.get("pong", str(number), [HOST]) == [{"epoch": number, "loss": 0.25}]

    other = multiprocessing.get_context("fork").Process(target=echo)
    other.start()
    guest = make(folder, "job", GUEST)
    trips(range(1))
    start = time.perf_counter()
    trips(range(1, TRIPS + 1))
    elapsed = time.perf_counter() - start
    other.join()
    return elapsed / TRIPS * 1000


def _large() -> np.ndarray:
    return np.random.default_rng(0).integers(1 << 62, size=GIB // 8)


def _many() -> dict[str, np.ndarray]:
    return {f"layer{n}": np.full(1024, n, np.float32) for n in range(10_000)}


def _large_message(folder: Path, rounds: int) -> dict[str, float]:
    value = _large()
    guest, host = (Federation(folder, "job", party) for party in (GUEST, HOST))

    def both(write: Callable[[], object], read: Callable[[], object]) -> float:
        elapsed = timed(write) + fresh(timed, read)
        harness.remove(folder / "archive")
        os.sync()
        return elapsed

    contenders = {
        "ours": (
            partial(guest.remote, value, "model", "1", [HOST]),
            partial(host.get, "model", "1", [GUEST]),
        ),
        "peer": (
            partial(archiver.dump, value, folder / "archive"),
            partial(archiver.load, folder / "archive"),
        ),
    }
    return medians({name: partial(both, *pair) for name, pair in contenders.items()}, rounds)


def messages(folder: Path, rounds: int) -> Iterator[Row]:
    makers = {"unsigned": Federation, "signed": partial(Federation, **SIGNED), "peer": Polling}
    times = medians({k: partial(_round_trip, make, folder) for k, make in makers.items()}, rounds)
    for name in ("unsigned", "signed"):
        work = f"a small message, {name}"
        yield Row(work, "round trip", times[name], "polling", times["peer"], 0.2, "ms")
    times = fresh(_large_message, folder, rounds)
    yield Row("1 GiB", "`remote`, `get`", times["ours"], "`dump`, `load`", times["peer"], 1.2)


def signing(folder: Path, rounds: int) -> Iterator[Row]:
    keys = {"signed": KEY, "unsigned": None}

    def dumps(make: Callable[[], Any]) -> dict[str, float]:
        value = make()
        savers = {name: partial(archiver.dump, value, sign_with=key) for name, key in keys.items()}
        for name, save in savers.items():
            save(folder / name)
        return time_dumps(savers, folder, rounds)

    archiver.loads(
        archiver.dumps(np.ones(1), sign_with=KEY), signed_by=KEY.public_key()
    )  # Imports.
    loaders = {
        name: partial(archiver.load, folder / name, signed_by=key and key.public_key())
        for name, key in keys.items()
    }
    for work, make in (("1 GiB", _large), ("10,000 arrays", _many)):
        for what, times in (("dump", fresh(dumps, make)), ("load", time_loads(loaders, rounds))):
            yield Row(work, f"signed {what}", times["signed"], "unsigned", times["unsigned"], 1.6)


if __name__ == "__main__":
    harness.main({"messages": messages, "signing": signing}, "performance/federation.md")
