"""`base=` reuses the unchanged columns and leading rows of a table."""

import subprocess
import sys

import dask.dataframe as dd
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import archiver
from archiver.codecs.frames import tiling
from archiver.container.write import part_plans
from tests.codecs.frames.arrow_data import assert_same_values, random_array
from tests.helpers import records
from tests.release.released_code import check_out_release

ROWS = 70_000


def shrink(monkeypatch, times):
    """Cut a small table as one that has so many times its rows would be cut."""
    for name in ("PARTITION_ROWS", "PARTITION_BYTES", "TILE_BYTES", "_MIN_CELL_BYTES"):
        monkeypatch.setattr(tiling, name, getattr(tiling, name) // times)
    for name in ("_PART_BYTES", "OWN_PART_BYTES"):
        monkeypatch.setattr(part_plans, name, getattr(part_plans, name) // times)


def make_table(rows=ROWS):
    numbers = np.arange(rows)
    columns = {"text": pa.array(numbers * 7919 % 10**6).cast("string")}
    return pa.table(columns | {f"c{n}": numbers * 1.5 + n / 16 for n in range(9)})


def new_share(path):
    """Return the share of an archive's bytes that lie in files of its own."""
    files = [file.stat() for file in path.glob("*/*.bin")]
    return sum(f.st_size for f in files if f.st_nlink == 1) / sum(f.st_size for f in files)


def rows_of(path):
    with archiver.open(path) as archive:
        return archive.scan().read_all().to_pandas()


SOURCES = {
    "arrow": lambda table: table,
    "pandas": lambda table: table.to_pandas(),
    "polars": pl.from_arrow,
    "stream": lambda table: table.to_reader(max_chunksize=len(table) // 70),
    "lazy": lambda table: pl.from_arrow(table).lazy(),
}


@pytest.mark.parametrize("source", SOURCES)
def test_appended_rows_and_a_changed_column_leave_most_parts(tmp_path, monkeypatch, source):
    shrink(monkeypatch, 64)
    table = make_table()
    longer = pc.binary_join_element_wise(table["text"], "xy", "")
    versions = {
        "same": (table, 0),
        "appended": (make_table(ROWS + 2000), 0.1),
        "changed": (table.set_column(3, "c2", pc.negate(table["c2"])), 0.5),
        "longer": (table.set_column(0, "text", longer), 0.5),
        "added": (table.append_column("more", table["c0"]), 0.5),
    }
    archiver.dump(SOURCES[source](table), tmp_path / "base", durable=False)
    for name, (version, most) in versions.items():
        path = tmp_path / name
        archiver.dump(SOURCES[source](version), path, base=tmp_path / "base", durable=False)
        assert new_share(path) <= most + 0.001, name
        assert rows_of(path).equals(version.to_pandas())


def test_a_checkpoint_in_the_background_and_a_dask_frame_reuse_parts(tmp_path):
    table = pa.table({name: np.arange(1 << 20) + n for n, name in enumerate("abc")})
    versions = table, table.set_column(1, "b", pc.negate(table["b"]))
    with archiver.Checkpoints(tmp_path / "run", durable=False) as checkpoints:
        for step, version in enumerate(versions):
            checkpoints.save(step, version, background=True)
        checkpoints.wait()
        assert 0.33 < new_share(tmp_path / checkpoints.path(1)) < 0.34
        assert checkpoints.load(1).equals(versions[1])
    path = tmp_path / "dask"
    for name, version in zip("ab", versions):
        frame = dd.from_pandas(version.to_pandas(), npartitions=1)
        archiver.dump(frame, path / name, base=None if name == "a" else path / "a", durable=False)
    assert 0.33 < new_share(path / "b") < 0.34
    assert archiver.load(path / "b").compute().equals(versions[1].to_pandas())


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_stream_is_saved_over_its_base_on_every_back_end(backend, monkeypatch, compression):
    shrink(monkeypatch, 64)
    url, options = backend.url("run"), {"storage_options": backend.options}
    for table in (make_table(9000), make_table(10_000)):
        archiver.dump(table.to_reader(700), url, base=url, compression=compression, **options)
    assert archiver.load(url, **options).equals(table)


def test_a_small_table_is_one_part_and_a_large_one_has_few(tmp_path):
    tables = [make_table(n) for n in (10, 100_000)] + [make_table(1 << 19).to_reader(1000)]
    archiver.dump(tables, tmp_path / "a", durable=False)
    with archiver.open(tmp_path / "a") as archive:
        assert [len({c.part for c in store.chunks}) for store in records(archive)] == [1, 1, 6]


def test_columns_of_every_layout_are_cut_and_joined_again(tmp_path, monkeypatch):
    shrink(monkeypatch, 1 << 14)
    rng = np.random.default_rng(0)
    for number in range(12):
        table = pa.table({f"c{n}": random_array(rng, 150) for n in range(4)})
        source = table.to_reader(int(rng.integers(1, 40))) if number % 3 else table
        archiver.dump(source, tmp_path / "a", durable=False)
        for saved, loaded in zip(table.columns, archiver.load(tmp_path / "a").columns, strict=True):
            assert_same_values(saved, loaded)


def test_the_first_release_reads_a_table_with_tiles_and_statistics(tmp_path, monkeypatch):
    shrink(monkeypatch, 64)
    table = make_table().append_column("far", pa.array(np.full(ROWS, -np.inf)))
    for name in ("a", "a.zip"):
        archiver.dump([table, table.to_reader(999)], tmp_path / name, durable=False)
    with pa.ipc.new_file(tmp_path / "expected", table.schema) as file:
        file.write(table)
    script = """
import archiver, pyarrow as pa
assert not hasattr(archiver.Archive, "dataset")
expected = pa.ipc.open_file("expected").read_all()
assert archiver.load("a") == archiver.load("a.zip") == [expected, expected]
assert archiver.open("a").scan(1).read_all() == expected
"""
    subprocess.run([sys.executable, "-c", script], cwd=check_out_release(tmp_path), check=True)
