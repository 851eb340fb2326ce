"""A dump over a 1.0 directory, and the picklers that old scripts use."""

import gc
import itertools
import os
import threading
from random import Random

import pytest

import archiver
from archiver.errors import ArchiveChangedError, PathInUseError
from archiver.foreign.graphlab import GLPickler, GLUnpickler
from archiver.storage.local import LocalStorage
from tests.foreign.graphlab import samples, writer
from tests.foreign.graphlab.samples import expected, files_of, tagged
from tests.helpers import python


def leftovers(names):
    return sorted(name for name in names if not name.startswith(("w-", "manifest.json")))


@pytest.mark.parametrize("name", ["sf21_several_dumps", "tc64_assembled_model"])
def test_dump_removes_only_what_the_old_archive_names(name, backend):
    url = samples.upload(name, backend)
    store = next(file for file in backend.files() if file.endswith(".sidx")).split("/")[1]
    mine = ["notes.txt", f"{store}/m_mine.0000", "unnamed/dir_archive.ini"]
    for file in mine:
        backend.write(f"{name}/{file}", b"mine")

    archiver.dump({"new": 1}, url, storage_options=backend.options)

    assert archiver.load(url, storage_options=backend.options) == {"new": 1}
    assert leftovers(f.partition("/")[2] for f in backend.files()) == sorted([*mine, "version"])
    assert backend.read(f"{name}/version") == b"2.0"


@pytest.mark.parametrize("name", ["sf21_graph", "tc64_empty", "sf21_assembled_multisegment"])
def test_import_onto_itself_leaves_only_the_new_archive(name, tmp_path):
    old = samples.copied(name, tmp_path)

    samples.imported(old, old)

    assert tagged([archiver.load(old)]) == expected(name)
    assert leftovers(os.listdir(old)) == ["version"]


def test_failed_dump_keeps_the_old_archive(tmp_path):
    old = samples.copied("tc64_frame", tmp_path)
    before = files_of(old)

    with pytest.raises(archiver.UnpicklableError):
        archiver.dump(threading.Lock(), old)

    assert files_of(old) == before


def test_old_archive_loads_until_the_commit_and_is_then_reported_as_replaced(tmp_path):
    old = samples.copied("tc64_frame", tmp_path)

    with archiver.Pickler(old) as pickler:
        pickler.dump(bytes(2 << 20))
        reader = archiver.open(old)
        assert tagged([reader.load()]) == expected("tc64_frame")

    with pytest.raises(ArchiveChangedError):
        reader.load()


def test_manifest_comes_first_and_the_next_dump_finishes_a_removal(tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def delete(self, path):
        if "/w-" not in path and not next(allowed):
            raise Killed
        real_delete(self, path)

    real_delete = LocalStorage.delete
    monkeypatch.setattr(LocalStorage, "delete", delete)
    for count in range(len(files_of(samples.FOLDER / "tc64_several_dumps")) - 1):
        old = samples.copied("tc64_several_dumps", tmp_path / str(count))
        allowed = itertools.chain([True] * count, [False], itertools.repeat(True))

        with pytest.raises(Killed):
            archiver.dump("new", old, durable=False)
        assert archiver.load(old) == "new"
        archiver.dump("newer", old, durable=False)

        assert leftovers(os.listdir(old)) == ["version"]


@pytest.mark.parametrize("store", ["../outside", "link", "s"])
def test_dump_deletes_nothing_outside_the_old_archive(store, tmp_path):
    outside = writer.write_frame(tmp_path / "outside", {"a": (writer.INT, [1])}, Random(0))
    old = writer.write_archive(tmp_path / "old", writer.Id("SFrame", store))
    (old / "link").symlink_to(outside)
    (old / "s").mkdir()
    writer.write_store(old / "s", "sframe", ["../../outside/m_0"])
    before = files_of(outside)

    archiver.dump(1, old)

    assert (archiver.load(old), files_of(outside)) == (1, before)


def test_folders_that_are_not_old_archives_are_left_alone(tmp_path):
    bare = samples.copied("tc64_bare_sframe", tmp_path)
    archiver.dump(1, new := tmp_path / "new")
    (new / "pickle_archive").write_bytes(b"mine")

    with pytest.raises(PathInUseError):
        archiver.dump(1, bare)
    archiver.dump(2, new)

    assert (new / "pickle_archive").read_bytes() == b"mine"


def test_old_script_runs_with_only_its_import_changed(tmp_path):
    path = str(samples.copied("tc64_frame", tmp_path))
    unpickler = GLUnpickler(filename=path)
    frame = unpickler.load()
    unpickler.close()

    pickler = GLPickler(filename=path, protocol=2, min_bytes_to_save=0)
    pickler.dump(frame)
    pickler.dump({"frame": frame, "double": lambda x: 2 * x})
    pickler.close()
    pickler.close()

    unpickler = GLUnpickler(path)
    first, second = unpickler.load(), unpickler.load()
    with pytest.raises(EOFError):
        unpickler.load()
    unpickler.close()
    assert tagged([first]) == expected("tc64_frame")
    assert second["frame"] is first and second["double"](2) == 4
    assert archiver.open(path).version == "2.0"


def test_pickler_writes_a_directory_unless_it_replaces_a_file(tmp_path):
    old = samples.copied("sf21_assembled_zip.zip", tmp_path)

    for path in (old, tmp_path / "model.pkl"):
        with GLPickler(path) as pickler:
            pickler.dump(path.name)
        assert archiver.load(path) == path.name

    assert old.is_file() and (tmp_path / "model.pkl").is_dir()


@pytest.mark.filterwarnings("error::UserWarning")
def test_collected_pickler_commits_unless_a_dump_failed(tmp_path):
    GLPickler(tmp_path).dump("kept")
    assert archiver.load(tmp_path) == "kept"

    pickler = GLPickler(tmp_path)
    pickler.dump("lost")
    with pytest.raises(archiver.UnpicklableError):
        pickler.dump(threading.Lock())
    del pickler
    gc.collect()

    assert archiver.load(tmp_path) == "kept"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_open_pickler_commits_at_exit_and_not_in_a_forked_child(tmp_path):
    script = """
        import os, sys
        from archiver.foreign.graphlab import GLPickler
        pickler = GLPickler(sys.argv[1])
        pickler.dump(1)
        if not os.fork():
            sys.exit()
        os.wait()
        assert "manifest.json" not in os.listdir(sys.argv[1])
        pickler.dump([bytes(2 << 20), bytearray(2 << 20)])
    """

    assert not python(script, tmp_path).stderr

    with archiver.Unpickler(tmp_path) as unpickler:
        assert list(unpickler) == [1, [bytes(2 << 20)] * 2]
