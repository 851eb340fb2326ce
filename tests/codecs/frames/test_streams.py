import shutil

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import archiver
from tests.helpers import MIB, python, round_trip

TABLE = pa.table({"n": np.arange(1000), "s": [f"row {n}" for n in range(1000)]})


def test_reader_loads_as_a_table(place):
    reader = TABLE.replace_schema_metadata({"k": "v"}).to_reader(max_chunksize=7)
    place.dump({"rows": reader, "again": reader})

    loaded = place.load()

    assert loaded["rows"].equals(TABLE) and loaded["rows"].schema.metadata == {b"k": b"v"}
    assert loaded["again"] is loaded["rows"]
    assert loaded["rows"]["n"].num_chunks == 1
    with place.open() as archive:
        assert archive.outline()["rows"].shape == (1000, 2)


def test_reader_with_no_batches_keeps_its_schema():
    assert round_trip(pa.RecordBatchReader.from_batches(TABLE.schema, [])).equals(TABLE[:0])


def test_dataset_is_saved_by_value(tmp_path):
    (tmp_path / "source").mkdir()
    for start in range(0, 1000, 250):
        pq.write_table(TABLE[start : start + 250], tmp_path / f"source/{start:04}.parquet")
    dataset = ds.dataset(tmp_path / "source")
    views = [dataset, dataset.filter(ds.field("n") >= 600), dataset.scanner(columns=["s"])]
    archiver.dump([*views, ds.dataset(TABLE)], tmp_path / "a")
    shutil.rmtree(tmp_path / "source")

    assert archiver.load(tmp_path / "a") == [TABLE, TABLE[600:], TABLE.select(["s"]), TABLE]


def test_parquet_dataset_loads_as_arrow_would_scan_it(tmp_path):
    table = TABLE.append_column("day", pa.array([1, 2, None, 4] * 250, pa.int32()))
    table = table.append_column("kind", pa.array(["a", "b"] * 500).dictionary_encode())
    table = table.append_column("at", pa.array(range(1000), pa.timestamp("s", "Asia/Tokyo")))
    table = table.append_column("tags", pa.array([[{"a": 1}], None] * 500))
    pq.write_to_dataset(table, tmp_path, ["day"], row_group_size=100)
    plain = ds.dataset(tmp_path, partitioning="hive")
    changed = pa.schema([("day", pa.int32()), ("n", pa.float64()), ("new", pa.bool_())])
    coded = ds.ParquetFileFormat(dictionary_columns=["s"])
    some_groups = [next(plain.get_fragments()).subset(row_group_ids=[1])]
    datasets = [
        plain,
        plain.replace_schema(pa.schema([plain.schema.field(name) for name in ("s", "day", "n")])),
        plain.replace_schema(pa.schema([plain.schema.field("day")])),
        ds.dataset(tmp_path, changed, partitioning="hive"),
        ds.dataset(tmp_path, format=coded),
        ds.dataset(tmp_path, partitioning=ds.HivePartitioning.discover(infer_dictionary=True)),
        ds.FileSystemDataset(some_groups, plain.schema, plain.format, plain.filesystem),
    ]

    for dataset, loaded in zip(datasets, round_trip(datasets), strict=True):
        assert loaded.schema == dataset.schema
        assert loaded.to_pydict() == dataset.to_table().to_pydict()


def test_row_group_larger_than_the_budget_is_dumped_within_it(tmp_path):
    column = pa.chunked_array([np.zeros(1 << 19, np.int64)] * 2)
    pq.write_table(pa.table({f"c{n}": column for n in range(48)}), tmp_path / "wide.parquet")
    script = """
        import sys, pyarrow as pa, pyarrow.dataset as ds
        import archiver

        archiver.dump(ds.dataset(sys.argv[1]), sys.argv[2], compression="zstd", durable=False)
        print(pa.default_memory_pool().max_memory() >> 20)
    """
    assert int(python(script, tmp_path / "wide.parquet", tmp_path / "a").stdout) < 200


def test_dictionaries_count_against_the_budget(tmp_path):
    before, most = pa.total_allocated_bytes(), 0

    def batches():
        nonlocal most
        for number in range(80):
            most = max(most, pa.total_allocated_bytes() - before)
            values = pa.repeat(number, 1 << 19)
            yield pa.record_batch({"a": pa.DictionaryArray.from_arrays([0], values)})

    schema = next(batches()).schema
    reader = pa.RecordBatchReader.from_batches(schema, batches())
    archiver.dump(reader, tmp_path / "a", compression="zstd", durable=False)

    assert most < 200 * MIB


def test_source_that_fails_leaves_the_old_archive(path):
    def batches():
        yield from TABLE.to_batches()
        raise OSError("the database went away")

    archiver.dump("old", path)

    with pytest.raises(archiver.UnpicklableError, match=r"RecordBatchReader.*database went away"):
        archiver.dump(pa.RecordBatchReader.from_batches(TABLE.schema, batches()), path)

    assert archiver.load(path) == "old"


def test_reader_is_not_consumed_by_a_dump_that_fails_in_its_walk(path):
    reader = TABLE.to_reader()

    with pytest.raises(archiver.UnpicklableError, match="generator"):
        archiver.dump([reader, (n for n in ())], path)

    assert reader.read_all().equals(TABLE)


def test_stream_larger_than_the_budget_is_dumped_and_scanned_within_it(path):
    script = """
        import resource, sys
        import numpy as np, pyarrow as pa
        import archiver

        def peak_mib():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

        def batch(number):
            return pa.record_batch({name: np.full(1 << 16, number) for name in "abcd"})

        schema, before = batch(0).schema, peak_mib()
        reader = pa.RecordBatchReader.from_batches(schema, map(batch, range(320)))
        archiver.dump(reader, sys.argv[1], durable=False)
        with archiver.open(sys.argv[1]) as archive:
            total = sum(int(batch["d"].to_numpy().sum()) for batch in archive.scan())
            print(archive.stores[0].nbytes >> 20, total, peak_mib() - before)
    """
    size_mib, total, growth_mib = map(int, python(script, path).stdout.split())
    shutil.rmtree(path.parent)

    assert (size_mib, total) == (640, sum(range(320)) << 16)
    assert growth_mib < 256
