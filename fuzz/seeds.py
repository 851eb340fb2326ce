"""The inputs that fuzzing starts from: small objects as they are really dumped, each as files."""

import io
import pickle
import zipfile
from contextlib import suppress
from functools import cache, partial

import numpy as np

import archiver
from fuzz import forging, graphlab, memory, tables
from tests.foreign.graphlab import samples
from tests.helpers import ROOT


def _dumped(*objects, **options):
    with archiver.Pickler(file := io.BytesIO(), min_bytes_to_save=0, **options) as pickler:
        for obj in objects:
            pickler.dump(obj)
    return file.getvalue()


def _small_zips(**options):
    dumped = partial(_dumped, **options)
    ramp = np.arange(1024, dtype="f4")
    return [
        dumped({"a": [1, 2.5], "b": ramp[:4], "c": ramp[2:9]}, metadata={"loss": [0.5]}),
        dumped([ramp, np.zeros(64, "u1")], compression="zstd"),
        dumped(ramp[:3], "second", np.array([None, "a"])),
    ]


def containers(**options):
    return [memory.unzipped(data) for data in _small_zips(**options)]


def zips():
    files = containers()[0]
    methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
    again = [memory.zipped(files, method, top) for method in methods for top in ("", "top/")]
    return [{"file": data} for data in (*_small_zips(), *again)]


@cache
def archives():
    from fuzz import objects

    dumped = [memory.unzipped(_dumped(obj)) for obj in (*objects.plain(), *objects.by_codec())]
    return [*dumped, *table_stores()[::3], _boxes(), _imported_graph(), jax()]


def _boxes():
    """Only several processes write such a store, so this one is made of an ordinary tensor's."""
    import torch

    files = memory.unzipped(_dumped(torch.ones(2, 2)))
    record = forging.read_manifest(files)
    store = record["content"]["stores"][0]
    store.update(kind="torch-boxes", meta={"boxes": [[[0, 0], [2, 2]]]})
    forging.write_manifest(files, record)
    forging.write_stream(files, b"carchiver.kinds\ntorch_boxes\nK\0\x85R.")
    return files


def jax():
    """This one is read from a file, since JAX must not start in a process that forks."""
    return memory.unzipped((ROOT / "tests/release/samples/1.1/jax.zip").read_bytes())


def _imported_graph():
    with archiver.open(samples.FOLDER / "sf21_graph") as archive:
        return memory.unzipped(graphlab.imported(archive))


def table_stores():
    return [memory.unzipped(_dumped(table)) for table in tables.objects()]


def stores():
    return [files for files in archives() if forging.read_manifest(files)["content"]["views"]]


def _pickles():
    from fuzz import objects

    found = []
    for number, obj in enumerate(objects.plain()):
        for protocol in (number % 3, 3 + number % 3):
            with suppress(TypeError, RuntimeError, pickle.PicklingError):
                found.append(pickle.dumps(obj, protocol))
    return [*({"file": data} for data in found), *other_files()]


@cache
def other_files():
    from fuzz import objects

    return [{"file": data} for data in objects.other_files()]


def shared():
    """Return values that repeat their parts, so that a small change can make them repeat more."""
    doubled = np.ones(2)
    for _ in range(3):
        doubled = {"a": [doubled, doubled], ("a", (1,)): (doubled,)}
    return [memory.unzipped(_dumped(doubled)), {"file": pickle.dumps(doubled)}]


def for_commands():
    return [*streams(), *shared()]


def pairs():
    """Return each file twice. The copy under "old/" is never changed."""
    return [files | {f"old/{n}": data for n, data in files.items()} for files in for_commands()]


def streams():
    return [*archives(), *_pickles()]
