"""Files that the old libraries wrote load as their own readers loaded them."""

import io
import operator
import shutil
import sys
import zipfile
from functools import reduce

import pandas as pd
import pytest

import archiver
from archiver.foreign.graphlab import GLUnpickler, Graph, Image, SavedModel
from tests.foreign.graphlab import samples
from tests.foreign.graphlab.samples import EXPECTED, FOLDER, expected, tagged
from tests.helpers import python, round_trip
from tests.storage.test_http import site  # noqa: F401


def all_dumps(path, **options):
    with archiver.Unpickler(path, **options) as unpickler:
        return list(unpickler)


def check(name, values):
    assert tagged(values) == expected(name)
    for paths in EXPECTED[name]["same_object"]:
        first, *others = (reduce(operator.getitem, path, values) for path in paths)
        assert all(other is first for other in others)


@pytest.mark.parametrize("name", EXPECTED)
def test_sample_loads_with_no_trust_and_survives_a_dump_and_an_import(name, tmp_path):
    values = all_dumps(FOLDER / name)
    converted = all_dumps(samples.imported(FOLDER / name, tmp_path / "new"))

    check(name, values)
    for copy in (round_trip(values), converted):
        if type(values[0]) is pd.DataFrame and len(values[0]) > 1000:  # BufferPool slow digests.
            pd.testing.assert_frame_equal(copy[0], values[0], check_exact=True)
        else:
            check(name, copy)


@pytest.mark.parametrize("name", [name for name in EXPECTED if "plain" in name or "dumps" in name])
def test_sample_loads_with_full_trust(name):
    with GLUnpickler(FOLDER / name) as unpickler:
        check(name, list(unpickler))


@pytest.mark.parametrize(
    "name", ["sf21_several_dumps", "tc64_assembled_zip.zip", "sf21_bare_sframe", "sf21_graph"]
)
def test_every_back_end_reads_each_layout(name, backend):
    url = samples.upload(name, backend)

    check(name, all_dumps(url, storage_options=backend.options))


@pytest.mark.parametrize(
    "name", ["sf21_several_dumps", "tc64_assembled_zip.zip", "sf21_bare_sframe"]
)
def test_web_server_that_lists_its_folders_serves_each_layout(name, site, tmp_path):  # noqa: F811
    samples.copied(name, tmp_path)

    check(name, all_dumps(f"{site.url}/{name}"))


def test_zip_loads_from_a_file_object_and_from_bytes():
    data = (FOLDER / "sf21_assembled_zip.zip").read_bytes()

    check("sf21_assembled_zip.zip", [archiver.load(io.BytesIO(data))])
    check("sf21_assembled_zip.zip", [archiver.loads(data)])


@pytest.mark.parametrize("name", ["tc64_nested_shared", "tc64_bare_sframe", "tc64_assembled_model"])
def test_folder_that_a_user_zipped_loads(name, tmp_path):
    zipped = shutil.make_archive(str(tmp_path / "old"), "zip", FOLDER, name)

    assert zipfile.ZipFile(zipped).infolist()[-1].compress_type == zipfile.ZIP_DEFLATED
    check(name, all_dumps(zipped))


@pytest.mark.parametrize(
    ("name", "cls"),
    [("sf21_arrays_int", pd.Series), ("sf21_graph", Graph), ("tc64_assembled_model", SavedModel)],
)
def test_each_kind_of_store_loads_bare(name, cls):
    inside = [tagged(each) for each in archiver.load(FOLDER / name).values() if type(each) is cls]

    bare = [archiver.load(path) for path in (FOLDER / name).iterdir() if path.is_dir()]

    found = [tagged(each) for each in bare if type(each) is cls]
    assert found
    assert sorted(found, key=samples.canonical) == sorted(inside, key=samples.canonical)


def test_dtypes_keep_missing_values_apart():
    frame = archiver.load(FOLDER / "tc64_frame_50k")
    floats = pd.concat(archiver.load(FOLDER / "tc64_arrays_float").values())
    times = archiver.load(FOLDER / "sf21_arrays_datetime")

    assert [*map(str, frame.dtypes)] == ["Int64", "Int64", "string", "string", "Float64"]
    assert frame["level"].isna().sum() == 991
    assert {"nan", "<NA>", "-0.0", "inf"} <= set(map(str, floats.tolist()))
    assert (str(times["naive"].dtype), str(times["zoned"].dtype)) == ("datetime64[us]", "object")


def test_loaded_frame_is_writable():
    frame = archiver.load(FOLDER / "tc64_frame_50k")

    frame.loc[0, ["id", "kind", "value"]] = [-1, "new", 0.5]

    assert frame.loc[0].tolist() == [-1, 0, "new", "k5493/x", 0.5]


def test_image_holds_its_file():
    columns = archiver.load(FOLDER / "tc64_arrays_image").values()
    images = {image.format: image for column in columns for image in column if type(image) is Image}

    assert images["png"].data.startswith(b"\x89PNG")
    raw = images["raw"]
    assert len(raw.data) == raw.width * raw.height * raw.channels


@pytest.mark.parametrize("name", ["sf21_graph", "tc64_graph"])
def test_graph_goes_to_networkx_with_every_edge(name):
    loaded = archiver.load(FOLDER / name)
    graph = loaded if type(loaded) is Graph else loaded["graph"]

    network = graph.to_networkx()

    assert sorted(network.nodes) == sorted(graph.vertices["__id"])
    ends = zip(graph.edges["__src_id"], graph.edges["__dst_id"], graph.edges["weight"])
    assert sorted(network.edges(data="weight")) == sorted(ends)
    present = graph.vertices.drop(columns="__id").notna().sum().sum()
    assert sum(len(data) for _, data in network.nodes(data=True)) == present


def test_model_keeps_its_files_through_a_dump_and_writes_them_out(backend):
    store = FOLDER / "tc64_assembled_model" / "aade9a09-3307-4668-adab-a75c75911962"
    old = samples.upload("tc64_assembled_model", backend)
    model = round_trip(archiver.load(old, select="model", storage_options=backend.options))

    model.save(backend.url("model"), storage_options=backend.options)

    assert model.name == "regression_linear_regression"
    names = [name for name in backend.files() if name.startswith("model/")]
    written = {name.removeprefix("model/"): backend.read(name) for name in names}
    assert written == samples.files_of(store)
    with pytest.raises(FileExistsError, match="new or empty"):
        model.save(backend.url("model"), storage_options=backend.options)


def test_model_writes_nothing_outside_its_folder(tmp_path):
    with pytest.raises(archiver.ArchiveError, match="outside"):
        SavedModel("m", {"a": b"", "../b": b""}).save(tmp_path / "model")

    assert not list(tmp_path.iterdir())


def test_new_streams_name_only_kinds():
    objects = [Image(1, 1, 1, "raw", b"\0"), SavedModel("m", {}), Graph(*[pd.DataFrame()] * 2)]

    data = archiver.dumps(objects)

    stream = next(n for n in zipfile.ZipFile(io.BytesIO(data)).namelist() if "pickle_" in n)
    assert b"foreign" not in zipfile.ZipFile(io.BytesIO(data)).read(stream)
    assert archiver.loads(data)[:2] == objects[:2]


def test_outline_reads_no_value_and_imports_no_library():
    script = """
        import sys, archiver
        outline = archiver.open(sys.argv[1]).outline()
        print(outline.type, outline.shape, outline.columns[1:3])
        print({"numpy", "pandas", "pyarrow", "lz4"} & set(sys.modules))
    """

    lines = python(script, FOLDER / "tc64_frame_50k").stdout.splitlines()

    assert lines == ["pandas.DataFrame (50000, 5) [('level', 'int'), ('kind', 'str')]", "set()"]


@pytest.mark.parametrize("package", ["lz4", "pandas"])
def test_missing_package_names_the_extra(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)

    with pytest.raises(ImportError, match=rf"{package}.*object-archiver\[graphlab\]"):
        archiver.load(FOLDER / "tc64_frame_50k")
