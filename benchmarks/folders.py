"""`archiver pack` and `extract` against tar and sha256sum, and the bytes that an update sends."""

from __future__ import annotations

import os
import random
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import archiver
from benchmarks import harness
from benchmarks.cli import ARCHIVER, BUDGET_MIB, run
from benchmarks.harness import MIB, Row, medians
from tests.storage.proxy import Proxy

FILES = 12_000
TAR = "tar cf out/a.tar files && sha256sum out/a.tar > out/sum && sync out/a.tar out/sum out"
UNTAR = "sha256sum --quiet -c out/sum && tar xf out/a.tar -C unpacked"


def _add_files(root: Path, count: int, rng: random.Random) -> list[Path]:
    files = [root / f"{rng.randrange(100):02}/{rng.getrandbits(64):016x}.jpg" for _ in range(count)]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(rng.randbytes(rng.randrange(10_000, 70_000)))
    return files


def _time(folder: Path, output: str, command: list[str], peaks: list[float]) -> float:
    harness.remove(folder / output)
    (folder / output).mkdir()
    os.sync()
    seconds, peak = run(folder, *command)
    peaks.append(peak)
    return seconds


def packing(count: int, folder: Path, rounds: int) -> Iterator[Row]:
    run(folder, ARCHIVER, "--help")
    _add_files(folder / "files", count, random.Random(0))
    pack = "archive", [ARCHIVER, "pack", "files", "archive", "--force"]
    extract = "unpacked", [ARCHIVER, "extract", "archive", "-o", "unpacked"]
    tar, untar = ("out", ["sh", "-c", TAR]), ("unpacked", ["sh", "-c", UNTAR])
    for what, ours, peer_name, peer, target in (
        ("`pack`", pack, "`tar`, `sha256sum` and `sync`", tar, 1.0),
        ("`extract`", extract, "`sha256sum -c` and `tar x`", untar, 1.2),
    ):
        peaks: list[float] = []
        contenders = {
            "ours": partial(_time, folder, *ours, peaks),
            "peer": partial(_time, folder, *peer, []),
        }
        times, work = medians(contenders, rounds), f"{count:,} files"
        yield Row(work, what, times["ours"], peer_name, times["peer"], target)
        yield Row(work, f"{what}, peak memory", max(peaks), target=BUDGET_MIB, unit="MiB")


def reads(folder: Path, rounds: int) -> Iterator[Row]:
    """Count the bytes that cross the wire. They are the same in every round."""
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        yield from _reads(folder, proxy)


def _reads(folder: Path, proxy: Proxy) -> Iterator[Row]:
    rng, files = random.Random(0), list[Path]()
    options = {"endpoint_url": proxy.url}
    for count in (FILES, 10 * FILES):
        files += _add_files(folder / "files", count - len(files), rng)
        old, new = (f"{os.environ['ARCHIVER_TEST_S3']}/{uuid.uuid4().hex}" for _ in range(2))
        archiver.dump(archiver.Folder(folder / "files"), old)
        work = f"{count:,} files on S3"

        proxy.reset()
        loaded = archiver.load(old, storage_options=options)
        yield Row(work, "to open the archive", _received(proxy), unit="MiB")
        loaded[rng.choice(files).relative_to(folder / "files")]
        yield Row(work, "then to read one file", _received(proxy), target=2, unit="MiB")

        files += _add_files(folder / "files", 100, rng)
        rng.choice(files).write_bytes(rng.randbytes(40_000))
        archiver.dump(archiver.Folder(folder / "files"), folder / "new", durable=False)
        archiver.copy(folder / "new", new, base=old, target_options=options)
        sent = sum(request.size + request.reply_size for request in proxy.requests) / MIB
        whole = sum(file.stat().st_size for file in files) / MIB
        what = "to upload with 100 files added and one changed"
        yield Row(work, what, sent, "all files", whole, 0.15, "MiB")


def _received(proxy: Proxy) -> float:
    size = sum(request.reply_size for request in proxy.requests)
    proxy.reset()
    return size / MIB


if __name__ == "__main__":
    parts = {"packing": partial(packing, FILES), "packing-large": partial(packing, 10 * FILES)}
    harness.main({**parts, "folder-reads": reads}, "performance/folders.md", rounds=3)
