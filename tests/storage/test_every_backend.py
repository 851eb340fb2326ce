"""A URL works wherever a path does."""

import pickle
import tempfile

import numpy as np
import pyarrow as pa
import pytest

import archiver
from archiver.errors import PathInUseError, UsageError
from archiver.storage import locate
from tests import backends
from tests.backends import on_azure_too
from tests.container.generations import generation, number_of
from tests.fidelity.corpus import same
from tests.helpers import MIB


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_files_of_several_pieces(place, compression, monkeypatch):
    monkeypatch.setattr(tempfile, "_get_candidate_names", None)  # No temporary file is made.
    numbers = np.random.default_rng(0).integers(0, 128, 25 * MIB + 3, "u1")
    original = {"large": numbers, "strided": numbers[:MIB].copy()[::3], "empty": np.zeros(0)}
    place.dump(original, compression=compression, metadata={"step": 1})

    same(original, place.load())
    same(original["strided"], place.load(select="strided"))
    with place.open() as archive:
        archive.verify()
        assert archive.metadata == {"step": 1}


def test_scan(place):
    place.dump({"table": pa.table({"a": np.arange(300_000), "b": np.ones(300_000)})})
    with place.open() as archive:
        found = archive.scan("table", columns=["a"], rows=slice(5, 8)).read_all()
    assert found.to_pydict() == {"a": [5, 6, 7]}


@on_azure_too
def test_a_buffer_may_change_between_two_dumps(place):
    memory = np.zeros(2 * MIB, "u1")
    with archiver.Pickler(place.url, storage_options=place.options) as pickler:
        for number in range(3):
            memory[:] = number
            pickler.dump(memory.view())
        memory[:] = 9
    with archiver.Unpickler(place.url, storage_options=place.options) as unpickler:
        assert [set(np.unique(array)) for array in unpickler] == [{0}, {1}, {2}]


@pytest.mark.parametrize("name", ["a b+c#*[d]$HOME", "é 中?", "a%20b+é"])
def test_a_name_is_not_a_pattern(backend, container, name, monkeypatch):
    if isinstance(backend, backends.Local) and "://" not in backend.url(""):
        monkeypatch.delenv("HOME")  # In a path, unlike a URL, a variable expands.
    url = backend.url(name)
    if "%" in name and isinstance(backend, backends.WebHdfs):
        for each in (url, backend.url("a+é")):
            with pytest.raises(UsageError, match="another file"):
                archiver.dump(1, each, format=container)
        return
    for number in (1, 2):
        archiver.dump(number, url, format=container)
    assert archiver.load(url) == 2
    assert {file.partition("/")[0] for file in backend.files()} == {name}


@on_azure_too
def test_an_overwrite_touches_only_what_it_wrote(backend):
    for name in ("run1", "run10"):
        archiver.dump(name, backend.url(name))
    backend.write("run1/notes.txt", b"mine")
    neighbour = [name for name in backend.files() if name.startswith("run10/")]
    archiver.dump("again", backend.url("run1"))

    assert [archiver.load(backend.url(name)) for name in ("run1", "run10")] == ["again", "run10"]
    assert [name for name in backend.files() if name.startswith("run10/")] == neighbour
    assert backend.read("run1/notes.txt") == b"mine"
    assert len(backend.files()) == 7


@on_azure_too
def test_a_path_keeps_its_container_and_a_foreign_folder_is_refused(backend):
    backend.write("photos/cat.jpg", b"cat")
    archiver.dump(1, backend.url("file"), format="zip")
    for name, format in (("photos", None), ("photos", "zip"), ("file", "directory")):
        with pytest.raises(PathInUseError):
            archiver.dump(2, backend.url(name), format=format)
    assert backend.files() == ["file", "photos/cat.jpg"]

    with pytest.raises(archiver.ArchiveNotFoundError, match="not an archive"):
        archiver.load(backend.url("photos"))
    with pytest.raises(archiver.ArchiveNotFoundError, match="no such archive"):
        archiver.load(backend.url("absent"))


def test_a_plain_pickle_loads_from_a_url_but_is_not_mapped(s3):
    s3.write("old.pkl", pickle.dumps({"a": 1}))
    assert archiver.load(s3.url("old.pkl")) == {"a": 1}
    with pytest.raises(UsageError, match="mmap=True"):
        archiver.load(s3.url("old.pkl"), mmap=True)


def test_only_a_local_path_is_mapped(place):
    place.dump(generation(1))
    if "://" not in place.url:
        assert number_of(place.load(mmap=True)) == 1
        return
    with pytest.raises(UsageError, match=r"mmap=True.*archiver\.copy"):
        place.load(mmap=True)


@pytest.mark.parametrize("other", backends.BACKENDS)
def test_copy_between_any_two(backend, other, tmp_path_factory):
    there = backends.BACKENDS[other](tmp_path_factory.mktemp("other"))
    route = [backend.url("a"), there.url("b.zip"), backend.url("c.zip"), there.url("d")]
    archiver.dump(generation(1, large=1), route[0])
    for source, target in zip(route, route[1:]):  # noqa: RUF007
        archiver.copy(source, target)
    assert number_of(archiver.load(route[-1])) == 1


def put(sink, data):
    if job := sink.append([data]):
        job()
    sink.finish()
    return sink.revision


@on_azure_too
def test_a_create_only_commit_loses_to_a_file_that_is_there(backend):
    storage, folder = locate(backend.url("folder"))
    storage.make_folder(folder)
    put(storage.replace(f"{folder}/file", f"{folder}/a.tmp", create_only=True), b"first")
    with pytest.raises(archiver.ConflictError):
        put(storage.replace(f"{folder}/file", f"{folder}/b.tmp", create_only=True), b"second")
    assert backend.read("folder/file") == b"first"


@pytest.mark.parametrize("backend", ["local", "s3"], indirect=True)
def test_a_file_is_copied_only_at_its_revision(backend):
    source = locate(backend.url("a"))
    storage, folder = source.storage, source.path.rpartition("/")[0]
    revision = put(storage.create(source.path, 5), b"first")
    copied = storage.copy(source, f"{folder}/b", 5, revision)
    assert storage.copy(source._replace(path=f"{folder}/b"), f"{folder}/c", 5, copied)

    backend.remove("a")
    assert storage.copy(source, f"{folder}/d", 5, revision) is None
    backend.write("a", b"other")
    assert storage.copy(source, f"{folder}/d", 5, revision) is None
    assert backend.files() == ["a", "b", "c"]
    assert backend.read("c") == b"first"
