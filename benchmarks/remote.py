"""Dump and load on S3 and HDFS, against torch.save and against bare transfers.

WITH_HDFS_STOCK=1 scripts/with-s3 scripts/with-hdfs python -m benchmarks.remote
"""

from __future__ import annotations

import io
import multiprocessing
import os
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import boto3
import torch
from botocore.config import Config

import archiver
from archiver.storage.buffers import BuffersFile
from benchmarks import harness, work
from benchmarks.harness import GIB, MIB, Row, fresh, medians, timed
from tests.release.released_code import check_out_release
from tests.storage.proxy import Proxy

State = dict[str, torch.Tensor]

THREADS = 8
USUAL = "the usual way"
# As archiver sends them: boto3's defaults would hash each body, and make the peer slower.
BARE = Config(
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    s3={"payload_signing_enabled": False},
)


class Bucket:
    """Each contender's way to S3 and back. The clients are connected before any timing."""

    def __init__(self, endpoint: str, prefix: str) -> None:
        self.name = os.environ["ARCHIVER_TEST_S3"].removeprefix("s3://")
        self.prefix, self.options = prefix, {"endpoint_url": endpoint}
        self.usual = boto3.client("s3", endpoint_url=endpoint)
        self.bare = boto3.client("s3", endpoint_url=endpoint, config=BARE)
        for client in (self.usual, self.bare):
            client.head_bucket(Bucket=self.name)
        with suppress(archiver.ArchiveNotFoundError):
            self.load("absent")

    def url(self, name: str) -> str:
        return f"s3://{self.name}/{self.prefix}/{name}"

    def dump(self, state: Any, name: str, **options: Any) -> None:
        archiver.dump(state, self.url(name), storage_options=self.options, **options)

    def load(self, name: str, **options: Any) -> Any:
        return archiver.load(self.url(name), storage_options=self.options, **options)

    def save_and_upload(self, state: State, name: str) -> None:
        file = io.BytesIO()
        torch.save(state, file)
        file.seek(0)
        self.usual.upload_fileobj(file, self.name, f"{self.prefix}/{name}")

    def download_and_load(self, name: str) -> State:
        file = io.BytesIO()
        self.usual.download_fileobj(self.name, f"{self.prefix}/{name}", file)
        file.seek(0)
        return torch.load(file)

    def put_each(self, state: State, name: str) -> None:
        def put(number: int, tensor: torch.Tensor) -> None:
            body = BuffersFile([tensor.numpy().data.cast("B")])
            self.bare.put_object(Bucket=self.name, Key=f"{self.prefix}/{name}/{number}", Body=body)

        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(put, range(len(state)), state.values()))

    def get_each(self, name: str, count: int) -> list[torch.Tensor]:
        def get(number: int) -> torch.Tensor:
            reply = self.bare.get_object(Bucket=self.name, Key=f"{self.prefix}/{name}/{number}")
            tensor = torch.empty(reply["ContentLength"], dtype=torch.uint8)
            rest = tensor.numpy().data
            while rest:
                rest = rest[reply["Body"].readinto(rest[:MIB]) :]
            return tensor

        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(get, range(count)))

    def clear(self, name: str = "") -> None:
        client = boto3.client("s3")
        found = client.list_objects_v2(Bucket=self.name, Prefix=f"{self.prefix}/{name}")
        for file in found.get("Contents", ()):
            client.delete_object(Bucket=self.name, Key=file["Key"])


@contextmanager
def _server(delay: float = 0, bytes_a_second: int | None = None) -> Iterator[Callable[[], Bucket]]:
    """Give a function that connects to a new prefix, through a proxy in a process of its own."""
    direct, prefix = os.environ["AWS_ENDPOINT_URL"], uuid.uuid4().hex
    proxy = Proxy(direct, delay, bytes_a_second)
    process = multiprocessing.get_context("fork").Process(target=proxy.serve_forever)
    process.start()
    try:
        yield partial(Bucket, proxy.url if delay else direct, prefix)
    finally:
        process.kill()
        proxy.server_close()
        Bucket(direct, prefix).clear()


def _s3_dumps(connect: Callable[[], Bucket], make: Callable[[], State], rounds: int) -> Any:
    state, bucket = make(), connect()
    savers = {
        "ours": bucket.dump,
        "zip": partial(bucket.dump, format="zip"),
        "usual": bucket.save_and_upload,
        **({"bare": bucket.put_each} if len(state) < 1000 else {}),
    }

    def run(name: str) -> float:
        bucket.clear(name)
        os.sync()
        return timed(partial(savers[name], state, name))

    return medians({name: partial(run, name) for name in savers}, rounds)


def s3(label: str, make: Callable[[], State], delay: float, _: Path, rounds: int) -> Iterator[Row]:
    def time_load(load: Callable[[Bucket], object]) -> float:
        return timed(partial(load, connect()))

    row = partial(Row, label)
    with _server(delay) as connect:
        t = fresh(_s3_dumps, connect, make, rounds)
        yield row("dump", t["ours"], USUAL, t["usual"], 0.65)
        if "bare" in t:
            yield row("dump", t["ours"], "bare PUTs", t["bare"], 1.15)
        yield row("dump to a zip", t["zip"], USUAL, t["usual"])
        loaders = {
            "ours": lambda bucket: bucket.load("ours"),
            "zip": lambda bucket: bucket.load("zip"),
            "usual": lambda bucket: bucket.download_and_load("usual"),
            "bare": lambda bucket: bucket.get_each("bare", 64),
        }
        os.sync()
        t = medians({name: partial(fresh, time_load, loaders[name]) for name in t}, rounds)
        yield row("load", t["ours"], USUAL, t["usual"], 0.3)
        if "bare" in t:
            yield row("load", t["ours"], "bare GETs", t["bare"], 1.25)
        yield row("load from a zip", t["zip"], USUAL, t["usual"])


_TIME_LOAD = """
import contextlib, sys, time, archiver, torch
url, options = sys.argv[1], {"storage_options": {"endpoint_url": sys.argv[2]}}
with contextlib.suppress(archiver.ArchiveNotFoundError):
    archiver.load(f"{url}-absent", **options)
start = time.perf_counter()
state = archiver.load(url, **options)
print(time.perf_counter() - start)
"""


def wide_link(folder: Path, rounds: int) -> Iterator[Row]:
    def time_load(code: Path, name: str) -> float:
        command = [
            sys.executable,
            "-c",
            _TIME_LOAD,
            bucket.url(name),
            bucket.options["endpoint_url"],
        ]
        return float(subprocess.check_output(command, cwd=code))

    versions = {"ours": harness.DOCS.parent, "released": check_out_release(folder)}
    with _server(0.05, 10_000_000) as connect:
        bucket = connect()
        for name, compression in (("load", None), ("load, compressed", "zstd:1")):
            fresh(
                lambda n=name, c=compression: archiver.dump(
                    work.tensors(), bucket.url(n), compression=c
                )
            )
            t = medians({v: partial(time_load, code, name) for v, code in versions.items()}, rounds)
            yield Row(LARGE, name, t["ours"], "1.0.0", t["released"], 0.35)


def requests(_: Path, rounds: int) -> Iterator[Row]:
    def count(action: Callable[[], object]) -> int:
        proxy.reset()
        action()
        return len(proxy.requests)

    def look(name: str) -> object:
        with archiver.open(bucket.url(name), storage_options=bucket.options) as archive:
            return archive.metadata

    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        bucket = Bucket(proxy.url, uuid.uuid4().hex)
        small, large = work.small_tensors(), work.tensors()
        for format, extra in (("directory", 0), ("zip", 2)):
            row = partial(Row, f"20,000 small tensors, {format}", unit="requests")
            name = f"small-{format}"
            yield row("dump", count(partial(bucket.dump, small, name, format=format)), target=40)
            yield row("load", count(partial(bucket.load, name)), target=40)
            yield row("`open` and `metadata`", count(partial(look, name)), target=2 + extra)

            row = partial(Row, f"1 GiB in 64 tensors, {format}", unit="requests")
            bucket.dump(large, format, format=format)
            yield row("`open` and `metadata`", count(partial(look, format)), target=2 + extra)
            one = partial(bucket.load, format, select="layer7.weight")
            yield row("one tensor", count(one), target=5 + extra)
        bucket.clear()


def hdfs(label: str, make: Callable[[], State], _: Path, rounds: int) -> Iterator[Row]:
    """hdfs-native does not survive a fork, so this process never touches it."""
    import hdfs_native

    name = uuid.uuid4().hex
    url, folder = f"{os.environ['ARCHIVER_TEST_HDFS']}/{name}", f"/archiver-test/{name}"

    def connect() -> Any:
        with suppress(archiver.ArchiveNotFoundError):
            archiver.load(f"{url}/absent")
        client = hdfs_native.Client()
        client.mkdirs(folder, create_parent=True)
        return client

    def dumps() -> dict[str, float]:
        def save() -> None:
            with client.create(f"{folder}/torch") as file:
                torch.save(state, file)

        def run(name: str) -> float:
            client.delete(f"{folder}/{name}", recursive=True)
            os.sync()
            return timed(savers[name])

        state, client = make(), connect()
        savers = {
            "ours": partial(archiver.dump, state, f"{url}/ours"),
            "zip": partial(archiver.dump, state, f"{url}/zip", format="zip"),
            "torch": save,
        }
        return medians({name: partial(run, name) for name in savers}, rounds)

    def time_load(name: str) -> float:
        def read_into(buffer: memoryview) -> int:
            data = file.read(len(buffer))
            buffer[: len(data)] = data
            return len(data)

        client = connect()
        if name != "torch":
            return timed(partial(archiver.load, f"{url}/{name}"))
        file = client.read(f"{folder}/torch")
        file.readinto = read_into  # torch.load needs it, and the library's file has none.
        return timed(partial(torch.load, file))

    row = partial(Row, label)
    t = fresh(dumps)
    yield row("dump", t["ours"], "`torch.save`", t["torch"], 1)
    yield row("dump to a zip", t["zip"], "`torch.save`", t["torch"])
    os.sync()
    t = medians({name: partial(fresh, time_load, name) for name in t}, rounds)
    yield row("load", t["ours"], "`torch.load`", t["torch"], 1)
    yield row("load from a zip", t["zip"], "`torch.load`", t["torch"])
    fresh(lambda: connect().delete(folder, recursive=True))


def memory(server: str, _: Path, rounds: int) -> Iterator[Row]:
    def dump(name: str) -> float:
        # Every row skips its first number, so nothing can be sent in place.
        state = [t.reshape(4096, -1)[:, 1:] for t in work.tensors(8, 4 * GIB).values()]
        return harness.peak_growth_mib(partial(archiver.dump, state, f"{url}/{name}"))

    def load(name: str) -> float:
        size = sum(store.nbytes for store in archiver.open(f"{url}/{name}").stores)
        return harness.peak_growth_mib(partial(archiver.load, f"{url}/{name}")) - size / MIB

    url = f"{os.environ[f'ARCHIVER_TEST_{server.upper()}']}/memory"
    row = partial(Row, f"4 GiB, {server}", target=256, unit="MiB")
    yield row("dump, not contiguous", fresh(dump, "a"))
    yield row("load", fresh(load, "a"))
    copy = partial(archiver.copy, f"{url}/a", f"{url}/b.zip", compression="zstd:1")
    yield row("copy to a zip, compressing", fresh(harness.peak_growth_mib, copy))
    for name in ("a", "b.zip"):
        fresh(archiver.dump, None, f"{url}/{name}")


LARGE, SMALL = "1 GiB in 64 tensors", "20,000 tensors of 4 KiB"
PARTS = {
    "s3": partial(s3, LARGE, work.tensors, 0),
    "s3-delayed": partial(s3, f"{LARGE}, +20 ms", work.tensors, 0.02),
    "s3-small": partial(s3, SMALL, work.small_tensors, 0),
    "s3-small-delayed": partial(s3, f"{SMALL}, +20 ms", work.small_tensors, 0.02),
    "s3-wide": wide_link,
    "requests": requests,
    "hdfs": partial(hdfs, LARGE, work.tensors),
    "s3-memory": partial(memory, "S3"),
    "hdfs-memory": partial(memory, "HDFS"),
}

if __name__ == "__main__":
    harness.main(PARTS, "performance/storage.md")
