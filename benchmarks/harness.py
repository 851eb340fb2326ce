"""Time contenders in turn, and publish the ratios as a table in a doc page."""

from __future__ import annotations

import argparse
import gc
import math
import multiprocessing
import os
import platform
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent.parent / "docs"
MIB, GIB = 1 << 20, 1 << 30
_RECLAIM_EVERY_SECONDS = 0.25
_TOUCH = f"""
import mmap
pages = mmap.mmap(-1, {3 * GIB}, mmap.MAP_PRIVATE)
pages.madvise(mmap.MADV_HUGEPAGE)
pages[:: 2 << 20] = bytes(len(pages) >> 21)
"""


class Median(float):
    """A median that remembers the lowest and the highest of its values."""

    spread: tuple[float, float]


def median_of(values: Sequence[float]) -> Median:
    median = Median(statistics.median(values))
    median.spread = min(values), max(values)
    return median


@dataclass(frozen=True)
class Row:
    """One comparison. With no peer, `ours` is held against `target` directly."""

    work: str
    what: str
    ours: float
    peer_name: str = ""
    peer: float | None = None
    target: float | None = None
    unit: str = "s"

    @property
    def score(self) -> float:
        return self.ours if self.peer is None else self.ours / self.peer

    def markdown(self) -> str:
        def number(value: float) -> str:
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

        def amount(value: float) -> str:
            text = f"{number(value)} {self.unit}"
            if isinstance(value, Median) and value.spread[0] < value.spread[1]:
                text += f" ({'–'.join(map(number, value.spread))})"
            return text

        peer = "" if self.peer is None else f"{self.peer_name}: {amount(self.peer)}"
        ratio = "" if self.peer is None else f"{self.score:.{2 if self.score >= 0.01 else 4}f}×"
        target = ""
        if self.target is not None:
            limit = amount(self.target) if self.peer is None else f"{self.target:g}×"
            target = f"≤ {limit.strip()}, {'met' if self.score <= self.target else '**missed**'}"
        return f"| {self.work} | {self.what} | {amount(self.ours)} | {peer} | {ratio} | {target} |"


def timed(function: Callable[[], object]) -> float:
    """Return the seconds that a call takes, without the freeing of its result."""
    gc.collect()
    start = time.perf_counter()
    result = function()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def fresh(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function in a new process, forked from this one, and return its result.

    The child has this process's imports. So keep data out of this process, and make it inside
    `fresh` too: then each load starts with an allocator that has no warm pages to hand back.
    """

    def run(pipe: Connection) -> None:
        pipe.send(function(*args))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=run, args=(sender,))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    finally:
        child.join()


def reclaim_memory() -> None:
    """Touch and free memory, so that the next contender gets pages that the machine really has.

    A virtual machine may hand its free pages back to the host within seconds. The first touch of
    such a page costs several times the usual, and which contender meets them is a matter of luck.
    """
    subprocess.run([sys.executable, "-S", "-c", _TOUCH], check=True)


def medians(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Run each contender once a round, in a new order: each leaves its mark on the next."""
    names = list(contenders)
    results: dict[str, list[float]] = {name: [] for name in names}
    order, reclaimed = random.Random(0), -math.inf
    for _ in range(rounds):
        for name in order.sample(names, len(names)):
            if time.monotonic() - reclaimed > _RECLAIM_EVERY_SECONDS:
                reclaim_memory()
                reclaimed = time.monotonic()
            results[name].append(contenders[name]())
    return {name: median_of(values) for name, values in results.items()}


def time_dumps(
    savers: Mapping[str, Callable[[Path], object]], folder: Path, rounds: int
) -> dict[str, float]:
    """Each dump goes to a new name, with no dirty pages left over from the one before."""

    def run(name: str) -> float:
        elapsed = timed(partial(savers[name], folder / "scratch"))
        remove(folder / "scratch")
        os.sync()
        return elapsed

    return medians({name: partial(run, name) for name in savers}, rounds)


def time_loads(loaders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    return medians({name: partial(fresh, timed, load) for name, load in loaders.items()}, rounds)


def memory_mib(field: str) -> float:
    """Return a figure of this process, such as VmRSS or VmHWM. Linux only."""
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) / 1024


def peak_growth_mib(function: Callable[[], object]) -> float:
    """Return how far a call raises this process's resident memory, at its peak."""
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_mib("VmRSS")
    result = function()
    peak = memory_mib("VmHWM")
    del result
    return peak - before


def files_of(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(p for p in path.rglob("*") if p.is_file())


def fsync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    os.fsync(fd)
    os.close(fd)


def drop_cache(path: Path) -> None:
    """Take a file, or a folder's files, out of the page cache."""
    for file in files_of(path):
        fd = os.open(file, os.O_RDONLY)
        os.fsync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(fd)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / GIB
    return (
        f"{os.cpu_count()} cores of {cpu[1] if cpu else platform.machine()}, {memory:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}"
    )


def publish(rows: Sequence[Row], page: str, marker: str, rounds: int) -> None:
    """Replace what stands between `<!-- marker -->` and `<!-- end -->` in a doc page."""
    head = "| work | what | archiver | peer | ratio | target |\n" + "| --- " * 6 + "|"
    runs = f"Medians and ranges of {rounds} interleaved rounds" if rounds > 1 else "One round"
    method = f"{runs}, on {machine()}."
    table = "\n".join([head, *(row.markdown() for row in rows), "", method])
    file = DOCS / page
    pattern = re.compile(rf"(<!-- {re.escape(marker)} -->\n).*?(<!-- end -->)", re.DOTALL)
    text, found = pattern.subn(lambda match: f"{match[1]}{table}\n{match[2]}", file.read_text())
    if not found:
        raise SystemExit(f"{file} has no <!-- {marker} --> ... <!-- end -->")
    file.write_text(text)


def main(
    parts: Mapping[str, Callable[[Path, int], Iterable[Row]]], page: str, rounds: int = 5
) -> list[Row]:
    """Run the parts named on the command line, or all. Each gets a scratch folder and the rounds.

    With `--write`, each part's table replaces the one under `<!-- its name -->` in the page.
    """
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--folder", help="where to write; by default, the temporary folder")
    parser.add_argument("--write", action="store_true", help=f"update docs/{page}")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    everything = []
    for name in args.parts or parts:
        rows = []
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            for row in parts[name](Path(scratch), args.rounds):
                print(row.markdown(), flush=True)
                rows.append(row)
        if args.write:
            publish(rows, page, name, args.rounds)
        everything += rows
    return everything
