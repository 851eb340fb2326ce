"""The `archiver` command as a process: start-up, verification, and memory at 10 GiB."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import GIB, MIB, Row, fresh, medians

ARCHIVER = str(Path(sys.executable).with_name("archiver"))
BUDGET_MIB = 256
TENSORS = 64

Writer = Callable[[Path, int], None]


def run(folder: Path, *command: object) -> tuple[float, float]:
    """Return seconds and peak MiB. Bytecode is cached, as it is in an installation."""
    env = {**os.environ, "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    start = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), cwd=folder, env=env, stdout=subprocess.DEVNULL
    )
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def _times(folder: Path, commands: dict[str, list[object]], rounds: int) -> dict[str, float]:
    def seconds(name: str) -> float:
        return run(folder, *commands[name])[0]

    for name in commands:
        seconds(name)
    return medians({name: partial(seconds, name) for name in commands}, rounds)


def _write_floats(path: Path, header: bytes, size: int) -> None:
    import numpy as np

    block = np.random.default_rng(0).standard_normal(4 * MIB, np.float32).tobytes()
    with open(path, "wb") as file:
        file.write(header)
        for start in range(0, size, len(block)):
            file.write(block[: size - start])


def _write_safetensors(path: Path, size: int) -> None:
    each = size // TENSORS
    entries = {
        f"layer.{n}": {
            "dtype": "F32",
            "shape": [each // 4],
            "data_offsets": [n * each, (n + 1) * each],
        }
        for n in range(TENSORS)
    }
    header = json.dumps(entries).encode()
    _write_floats(path, len(header).to_bytes(8, "little") + header, size)


def _write_npy(path: Path, size: int) -> None:
    header = str({"descr": "<f4", "fortran_order": False, "shape": (size // 4,)}).ljust(117) + "\n"
    _write_floats(path, b"\x93NUMPY\1\0\x76\0" + header.encode(), size)


def _write_table(path: Path, size: int) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    rng, rows = np.random.default_rng(0), min(size // 64, 1 << 20)
    columns = {f"x{n}": rng.standard_normal(rows) for n in range(6)}
    numbers = rng.integers(0, 1 << 40, rows)
    table = pa.table({"id": numbers, "name": [f"item {n}" for n in numbers], **columns})
    if path.suffix == ".parquet":
        writer = pq.ParquetWriter(path, table.schema, compression="none", use_dictionary=False)
    else:
        writer = pyarrow.csv.CSVWriter(path, table.schema)
    with writer:
        writer.write_table(table)
        while path.stat().st_size < size:
            writer.write_table(table)


def _archive(folder: Path, name: str, size: int) -> None:
    fresh(_write_safetensors, folder / "in.safetensors", size)
    run(folder, ARCHIVER, "import", "in.safetensors", name)
    harness.remove(folder / "in.safetensors")


def listing(folder: Path, rounds: int) -> Iterator[Row]:
    _archive(folder, "small", 10 * MIB)
    _archive(folder, "large", 10 * GIB)
    commands: dict[str, list[object]] = {
        f"{command} {name}": [ARCHIVER, command, name]
        for command in ("ls", "info")
        for name in ("small", "large")
    }
    commands["python"] = [sys.executable, "-c", "pass"]
    commands["imports"] = [sys.executable, "-c", "import typer, rich.console"]
    times = _times(folder, commands, rounds)
    allowed = 8 * times["python"] + (times["imports"] - times["python"])
    for command in ("ls", "info"):
        row = partial(Row, "10 GiB, 64 tensors", f"`{command}`", times[f"{command} large"])
        yield row("on 10 MiB", times[f"{command} small"], 1.1)
        yield row("8 × `python -c pass`, plus importing typer and rich", allowed, 1)


def verify(folder: Path, rounds: int) -> Iterator[Row]:
    _archive(folder, "archive", 2 * GIB)
    commands: dict[str, list[object]] = {
        "ours": [ARCHIVER, "verify", "archive"],
        "sha256sum": ["sha256sum", *harness.files_of(folder / "archive")],
    }
    times = _times(folder, commands, rounds)
    yield Row("2 GiB, warm", "`verify`", times["ours"], "`sha256sum`", times["sha256sum"], 0.333)


def _convert(folder: Path, write: Writer, name: str, size: int, *steps: str) -> Iterator[Row]:
    """Run commands in turn, each on the last one's output, for a tiny file and a large one."""
    floors: list[float] = []
    for is_large in (False, True):
        fresh(write, folder / name, size if is_large else 4096)
        for number, step in enumerate(steps):
            seconds, peak = run(folder, ARCHIVER, *step.split())
            harness.remove(folder / step.split()[1])
            if is_large:
                what = f"`{step}`: {seconds:.0f} s, {peak:.0f} MiB in all"
                growth = peak - floors[number]
                yield Row(f"{size // GIB} GiB", what, growth, target=BUDGET_MIB, unit="MiB")
            floors.append(peak)
        for leftover in set(folder.iterdir()) - {folder / "bytecode"}:
            harness.remove(leftover)


def arrays(folder: Path, rounds: int) -> Iterator[Row]:
    steps = "import x.safetensors a", "cp a b.zip --compression zstd", "export b.zip -o y.npz"
    yield from _convert(folder, _write_safetensors, "x.safetensors", 10 * GIB, *steps)
    yield from _convert(folder, _write_npy, "x.npy", 10 * GIB, "import x.npy a")


def tables(folder: Path, rounds: int) -> Iterator[Row]:
    yield from _convert(folder, _write_table, "x.parquet", 10 * GIB, "import x.parquet a")
    steps = "import x.csv a", "export a -o y.feather", "import y.feather b"
    yield from _convert(folder, _write_table, "x.csv", GIB, *steps)


if __name__ == "__main__":
    harness.main(
        {"listing": listing, "verify": verify, "arrays": arrays, "tables": tables},
        "performance/cli.md",
    )
