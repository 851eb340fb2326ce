"""`dump(base=...)`."""

import os
import shutil

import numpy as np
import pyarrow as pa
import pytest

import archiver
from tests.fidelity.corpus import same
from tests.helpers import MIB, python, records

pytestmark = pytest.mark.quick


def make_state():
    random = np.random.default_rng(0).random
    return {
        "frozen": random(2 * MIB),
        "strided": random(4 * MIB)[::2],
        "trained": random(2 * MIB),
        "table": pa.table({"a": random(MIB), "b": random(MIB)}),
        "small": [random(100) for _ in range(5)],
    }


def linked(path):
    """Return the kind and size of each store whose part is shared with another archive."""
    with archiver.open(path) as archive:
        stores = [s for s in records(archive) if (path / s.chunks[0].part).stat().st_nlink > 1]
    return len(stores), len(archive.stores)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_only_what_changed_is_written_and_each_archive_stands_alone(tmp_path, compression):
    state, (a, b, c) = make_state(), (tmp_path / name for name in "abc")
    archiver.dump(state, a, compression=compression)
    archiver.dump(state, b, base=a, compression=compression)
    assert linked(b) == (9, 9)

    state["trained"][-1] = state["strided"][-1] = 7  # Their first chunks still match.
    state["table"] = state["table"].set_column(1, "b", pa.array(np.zeros(MIB)))
    archiver.dump(state, c, base=b, compression=compression)
    assert linked(c) == (6, 9)
    same(make_state(), archiver.load(b))
    for old in (a, b):
        shutil.rmtree(old)
    same(state, archiver.load(c))


def test_on_every_back_end_and_over_the_base_itself(backend):
    url, options = backend.url("run"), {"storage_options": backend.options}
    state = {"frozen": np.arange(200_000.0), "step": np.zeros(1)}
    for step in range(3):
        state["step"][0] = step
        archiver.dump(state, url, base=url, **options)
    same(state, archiver.load(url, **options))
    assert len(backend.files()) == 5


@pytest.mark.parametrize("in_another_process", [False, True])
def test_a_damaged_part_is_not_reused(tmp_path, in_another_process):
    state = [np.full(MIB, 1.0), np.full(MIB, 2.0)]
    archiver.dump(state, tmp_path / "a")
    part = next(tmp_path.glob("a/*/0.bin"))
    before = part.stat()
    with part.open("r+b") as file:
        file.write(b"damage")
    if in_another_process:  # It has no revision to go by, so it must read the part.
        os.utime(part, ns=(before.st_atime_ns, before.st_mtime_ns))
        state_code = "[numpy.full(1 << 20, n) for n in (1.0, 2.0)]"
        python(f"import numpy, archiver; archiver.dump({state_code}, 'b', base='a')", cwd=tmp_path)
    else:
        archiver.dump(state, tmp_path / "b", base=tmp_path / "a")
    assert linked(tmp_path / "b") == (1, 2)
    same(state, archiver.load(tmp_path / "b"))


def test_where_nothing_can_be_reused_all_is_written(tmp_path, monkeypatch):
    def no_links(*args, **options):
        raise PermissionError

    state, base = np.zeros(MIB), tmp_path / "base"
    with pytest.warns(UserWarning, match="written in full.*no such archive"):
        archiver.dump(state, base, base=tmp_path / "typo")
    archiver.dump(state, tmp_path / "a.zip", base=base)
    archiver.dump(state, tmp_path / "b", base=tmp_path / "a.zip")
    archiver.dump(state, tmp_path / "c", base=base, compression="zstd")
    monkeypatch.setattr(os, "link", no_links)
    archiver.dump(state, tmp_path / "d", base=base)

    assert linked(base) == (0, 1)
    for name in ("a.zip", "b", "c", "d"):
        same(state, archiver.load(tmp_path / name))


def test_a_frame_that_has_grown_keeps_the_parts_of_its_first_rows(tmp_path):
    def table(rows):
        return pa.table({"id": np.arange(rows), "name": pa.array(np.arange(rows)).cast("string")})

    archiver.dump(table(3_000_000), tmp_path / "a", durable=False)
    archiver.dump(grown := table(3_500_000), tmp_path / "b", base=tmp_path / "a", durable=False)

    links = [part.stat().st_nlink for part in (tmp_path / "b").rglob("*.bin")]
    assert links.count(2) >= 2 and links.count(1) >= 1
    assert archiver.load(tmp_path / "b").equals(grown)
