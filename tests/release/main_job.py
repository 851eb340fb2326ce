"""Use an installed archiver, in the current folder, on any system.

    python main_job.py [COMMAND]

It expects no extras, or the one that ARCHIVER_TEST_EXTRA names, which it then uses too.
With ARCHIVER_TEST_S3 set, it uses that bucket too.
"""

import datetime
import importlib
import json
import os
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

import archiver
from archiver.checkpoints import Latest
from archiver.federation import Federation, Party
from archiver.tables import Session
from archiver.training import Shuffler, shuffle

WEIGHTS = np.random.default_rng(0).standard_normal((3000, 1000), np.float32)
TABLE = pa.table({"id": range(1000), "name": [f"é{n}" for n in range(1000)]})
STATE = {"w": WEIGHTS, "tied": WEIGHTS.T, "table": TABLE, "day": datetime.date(2026, 1, 15)}


@contextmanager
def raises(kind, text):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} with {text!r}")


def check(state):
    assert np.array_equal(state["w"], WEIGHTS) and np.shares_memory(state["w"], state["tied"])
    assert state["table"].equals(TABLE) and state["day"] == STATE["day"]


def command(*arguments, status=0):
    program = sys.argv[1:] or [sys.executable, "-m", "archiver"]
    env = {**os.environ, "PYTHONIOENCODING": "utf-8"}
    done = subprocess.run([*program, *arguments], capture_output=True, encoding="utf-8", env=env)
    assert done.returncode == status, done
    return done.stdout + done.stderr


def saving_and_loading():
    places = ["deep/er/state", "state.zip"]
    if bucket := os.environ.get("ARCHIVER_TEST_S3"):
        places += [f"{bucket}/{uuid.uuid4().hex}{suffix}" for suffix in ("", ".zip")]
    for path in places:
        archiver.dump("old", path)
        archiver.dump(STATE, path, compression="zstd")
        archiver.dump(STATE, path, base=path, metadata={"step": 1})
        check(archiver.load(path))
        with archiver.open(path) as archive:
            archive.verify()
            assert archive.scan("table", columns=["id"]).read_all().num_rows == 1000
        archiver.copy(path, "copy.zip")
    check(archiver.load("deep/er/state", mmap=True))
    check(archiver.loads(archiver.dumps(STATE)))
    assert len(list(Path().rglob("w-*"))) == 1

    archiver.dump(lambda x: x + 1, "code")
    with raises(archiver.UntrustedError, "trusted=True"):
        archiver.load("code")
    assert archiver.load("code", trusted=True)(1) == 2


def checkpoints():
    with archiver.Checkpoints("run", keep=[Latest(2)]) as steps:
        for step in range(4):
            steps.save(step, STATE, background=True)
        assert steps.steps() == [2, 3]
        check(steps.restore()[1])


def tables_and_messages():
    guest, host = Party("guest", 1), Party("host", 2)
    with Session(max_workers=2, root="tables") as session:
        squares = session.parallelize(range(1000), partition=3).map_values(lambda n: n * n)
        squares.save_as("squares", "job").put("more", 0)
        Federation("mail", "job", guest).remote({"table": squares}, "numbers", "1", [host])
    with Session(max_workers=2, root="tables") as session:
        (message,) = Federation("mail", "job", host, session=session).get(
            "numbers", "1", [guest], 0
        )
        named = session.load("squares", "job")
        assert named.join(message["table"], lambda a, b: a - b).reduce(max) == 0
        assert (named.count(), named.get(9)) == (1001, 81)
        named.destroy()


def shuffling():
    shuffle("state.zip", "shuffled", key="id", salt="train")
    with Shuffler("spill", "train", memory_limit=1 << 12) as shuffler:
        for key in range(1000):
            shuffler.add(key, b"%d" % key)
        assert list(map(int, shuffler)) == archiver.load("shuffled")["id"].to_pylist()


def commands():
    assert "archiver ls" in command("ls", "--help") and "verify" in command("--help")
    assert "No such option" in command("ls", "--colour", status=2)
    assert "float32 [3000, 1000]" in command("ls", "state.zip")
    assert json.loads(command("info", "state.zip", "--json"))["metadata"] == {"step": 1}
    assert "é9" in command("show", "state.zip", "table")
    command("diff", "state.zip", "deep/er/state")
    for name in ("table.csv", "table.parquet"):
        command("export", "state.zip", "table", "-o", name)
        command("import", name, "imported", "--force")
        assert archiver.load("imported").equals(TABLE)

    command("cp", "state.zip", "flipped")
    part = max(Path("flipped").rglob("*.bin"), key=os.path.getsize)
    part.write_bytes(b"?" + part.read_bytes()[1:])
    assert "['w']" in command("verify", "flipped", status=1)


def missing_extras():
    with raises(archiver.ArchiveError, "object-archiver[hdfs]"):
        archiver.load("hdfs://127.0.0.1:9/archive")
    assert "object-archiver[signing]" in command("keygen", "alice", status=2)
    for module, extra in {"lightning": "lightning", "distributed": "torch"}.items():
        with raises(ImportError, f"object-archiver[{extra}]"):
            importlib.import_module(f"archiver.checkpoints.{module}")
    with raises(ImportError, "object-archiver[xds]"):
        importlib.import_module("archiver.xds").xds_from_zarr("store")
    with raises(ImportError, "object-archiver[torch]"):
        archiver.training.BatchReader  # noqa: B018


def with_torch():
    import torch

    from archiver.training import BatchReader

    saved, filled = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    archiver.dump(saved.state_dict(), "model")
    archiver.load_into(filled, "model")
    assert torch.equal(saved.weight, filled.weight)
    (batch,) = BatchReader("imported", 1000, features={}, labels=["id"])
    assert batch.to_dict()["id"].tolist() == list(range(1000))


def with_jax():
    import jax

    archiver.dump(jax.numpy.arange(3, dtype="bfloat16"), "jax")
    assert isinstance(loaded := archiver.load("jax"), jax.Array) and loaded.tolist() == [0, 1, 2]


def with_hdfs():
    archiver.dump(STATE, url := f"{os.environ['ARCHIVER_TEST_HDFS']}/{uuid.uuid4().hex}")
    check(archiver.load(url))


def with_signing():
    command("keygen", "alice")
    archiver.dump(STATE, "signed", sign_with="alice.key")
    check(archiver.load("signed", signed_by="alice.pub"))


def with_encryption():
    command("keygen", "bob")
    archiver.dump(STATE, "encrypted", encrypt_to="bob.pub")
    check(archiver.load("encrypted", decrypt_with="bob.key"))


def with_dask():
    import dask.array
    import distributed

    with distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None):
        archiver.dump(dask.array.arange(100, chunks=10), "blocks")
        assert archiver.load("blocks").sum().compute() == 4950


def with_xds():
    import xarray

    from archiver.xds import xds_from_zarr, xds_to_zarr

    dataset = xarray.Dataset({"DATA": ("row", np.arange(10.0))}).chunk(5)
    for written in xds_to_zarr([dataset], "store.zarr"):
        written.compute()
    assert xds_from_zarr("store.zarr")[0]["DATA"].sum().compute() == 45


def with_lightning():
    import torch

    from archiver.checkpoints.lightning import ArchiverIO

    ArchiverIO().save_checkpoint({"state_dict": {"w": torch.ones(2)}}, "last.ckpt")
    assert ArchiverIO().load_checkpoint("last.ckpt")["state_dict"]["w"].tolist() == [1, 1]


def with_graphlab():
    assert len(archiver.load(os.environ["ARCHIVER_TEST_GRAPHLAB"])) > 0


if __name__ == "__main__":
    for job in saving_and_loading, checkpoints, tables_and_messages, shuffling, commands:
        job()
    extra = os.environ.get("ARCHIVER_TEST_EXTRA")
    globals()[f"with_{extra}" if extra else "missing_extras"]()
    print(f"ok: {Path(archiver.__file__).parent.parent}")
