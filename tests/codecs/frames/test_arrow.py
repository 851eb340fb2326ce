import io

import numpy as np
import pyarrow as pa
import pytest

import archiver
from archiver.container.format.records import MAX_CHUNK_BYTES
from tests.codecs.frames.arrow_data import assert_same_values, random_array
from tests.fidelity.cases_columnar import Celsius
from tests.fidelity.exact import same
from tests.helpers import MIB, round_trip


@pytest.mark.parametrize("seed", range(12))
def test_arrays_of_every_layout_come_back(seed, short_partitions):
    rng = np.random.default_rng(seed)
    arrays = [random_array(rng, rng.choice([0, 1, 9, 250])) for _ in range(40)]
    chunked = [pa.chunked_array([array[:5], array[5:5], array[5:]]) for array in arrays]

    for original, loaded in zip([*arrays, *chunked], round_trip([*arrays, *chunked])):
        assert type(loaded) is type(original)
        assert_same_values(original, loaded)


@pytest.mark.parametrize("seed", range(4))
def test_types_fields_schemas_and_scalars_need_no_trust(seed):
    rng = np.random.default_rng(seed)
    arrays = [random_array(rng, 1) for _ in range(40)]
    schema = pa.schema([pa.field("a", each.type, True, {"k": "v"}) for each in arrays], {"m": "1"})
    arrays = [each for each in arrays if "run_end" not in str(each.type)]  # Arrow cannot repeat.

    loaded, scalars = round_trip([schema, [each[0] for each in arrays]])

    assert loaded.equals(schema, check_metadata=True)
    for array, scalar in zip(arrays, scalars):
        assert (scalar.type, repr(scalar.as_py())) == (array.type, repr(array[0].as_py()))


def test_buffer_needs_no_trust():
    assert round_trip(pa.py_buffer(b"abcdef")[1:3]) == pa.py_buffer(b"bc")


def test_chunks_keep_dictionaries_that_could_not_be_merged():
    codes = pa.array(np.arange(100), pa.int8())
    words = [[f"{chunk}-{n}" for n in range(100)] for chunk in range(3)]
    column = pa.chunked_array([pa.DictionaryArray.from_arrays(codes, each) for each in words])

    assert [chunk.dictionary.to_pylist() for chunk in round_trip(column).chunks] == words


def test_dictionary_is_stored_once_for_all_partitions(short_partitions):
    words = pa.array([f"word number {n}" for n in range(5000)])
    column = pa.DictionaryArray.from_arrays(pa.array(np.arange(5000), pa.int16()), words)

    assert len(archiver.dumps(column)) < 1.2 * column.nbytes


@pytest.mark.parametrize("make", [pa.table, pa.record_batch])
def test_rows_without_columns_are_kept(make):
    empty = make({"a": [1, 2, 3]}).replace_schema_metadata({"k": "v"})
    empty = empty.select([])

    same(empty, round_trip(empty))


def test_nested_extension_type_needs_only_its_class():
    heat = pa.ExtensionArray.from_storage(Celsius(), pa.array([1.0, None, 3.0]))
    table = pa.table({"heat": heat, "days": pa.ListArray.from_arrays([0, 2, 2, 3], heat)})

    with pytest.raises(archiver.UntrustedError) as caught:
        round_trip(table)

    assert caught.value.names == ["tests.fidelity.cases_columnar.Celsius"]
    same(table, round_trip(table, trusted=[Celsius]))


def test_unknown_extension_stays_in_the_metadata_of_its_field():
    tag = {"ARROW:extension:name": "geoarrow.wkb", "ARROW:extension:metadata": "{}"}
    ids = pa.ExtensionArray.from_storage(pa.uuid(), pa.array([bytes(16)], pa.binary(16)))
    schema = pa.schema([pa.field("shape", pa.binary(), metadata=tag), ("id", pa.uuid())])
    table = pa.table([[b"x"], ids], schema=schema)

    same(table, round_trip(table))


def test_value_larger_than_a_chunk_is_cut(tmp_path):
    table = pa.table({"blob": [b"a", bytes(MAX_CHUNK_BYTES + MIB), b"z"]})
    archiver.dump(table, tmp_path / "a", durable=False)

    with archiver.open(tmp_path / "a") as archive:
        assert archive.load().equals(table)
        assert archive.scan(rows=slice(2, 3)).read_all().equals(table[2:])


def test_invalid_data_is_refused_when_it_is_dumped(tmp_path):
    text = pa.array([b"\xff"]).view(pa.string())

    with pytest.raises(archiver.UnpicklableError, match=r"\['t'\].*column 'name' is not valid"):
        archiver.dump({"t": pa.table({"name": text})}, tmp_path / "a")


def test_outline_shows_a_table():
    table = pa.table({"n": [1, 2], "s": ["a", "b"]})

    with archiver.open(io.BytesIO(archiver.dumps([table, table["n"]]))) as archive:
        whole, column = archive.outline().children.values()

    assert (whole.type, whole.shape) == ("pyarrow.Table", (2, 2))
    assert whole.columns == [("n", "int64"), ("s", "string")]
    assert (column.type, column.dtype, column.shape) == ("pyarrow.ChunkedArray", "int64", (2,))
