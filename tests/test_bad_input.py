"""Each mistake gets its own clear error, and what was there before is intact."""

import errno
import io
import os
import pickle
import resource
import signal
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch

import archiver
from tests.backends import on_azure_too
from tests.helpers import MIB, forged_manifest, python

Pair = namedtuple("Pair", "left right")


@on_azure_too
def test_a_missing_path(place):
    with pytest.raises(archiver.ArchiveNotFoundError, match=place.name) as caught:
        place.load()
    assert isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b"name,age\nAda,36\n", "neither an archive nor a whole pickle"),
        (pickle.dumps(list(range(99)))[:-9], "neither an archive nor a whole pickle"),
        (b"PK\3\4 and no more", "cut short"),
    ],
)
@pytest.mark.parametrize("trusted", [(), True])
def test_a_file_that_is_no_archive(tmp_path, content, message, trusted):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(archiver.CorruptArchiveError, match=f"{tmp_path}/file: .*{message}"):
        archiver.load(tmp_path / "file", trusted=trusted)


def test_a_newer_format_is_neither_read_nor_overwritten(tmp_path):
    archiver.dump(1, path := tmp_path / "a")
    with forged_manifest(path) as manifest:
        manifest["format"] = "3.0"
    for action in (archiver.load, lambda path: archiver.dump(2, path)):
        with pytest.raises(archiver.UnsupportedVersionError, match=r"format 3\.0.*Upgrade"):
            action(path)

    (path / "manifest.json").unlink()
    (path / "version").write_text("3.0")
    with pytest.raises(archiver.UnsupportedVersionError, match=r"format 3\.0"):
        archiver.load(path)


def test_optional_keys_are_ignored_and_required_features_are_named(tmp_path):
    archiver.dump(np.arange(3), path := tmp_path / "a")
    with forged_manifest(path) as manifest:
        manifest["format"] = "2.7"
        for section in (manifest, manifest["content"], manifest["layout"]):
            section["novelty"] = 1
    assert archiver.load(path).tolist() == [0, 1, 2]

    with forged_manifest(path) as manifest:
        manifest["content"]["requires"] = ["telepathy"]
    with pytest.raises(archiver.UnsupportedVersionError, match="needs telepathy"):
        archiver.load(path)


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "version", "deep/file"])
def test_a_folder_of_the_users_own_files_is_refused(backend, name):
    backend.write(f"mine/{name}", b'{"mine": 1}')
    with pytest.raises(FileExistsError, match="not an archive's") as caught:
        archiver.dump(1, backend.url("mine"), storage_options=backend.options)
    assert isinstance(caught.value, archiver.ArchiveError)
    assert backend.files() == [f"mine/{name}"]


def test_a_users_files_inside_an_archive_survive_an_overwrite(backend):
    url, options = backend.url("run"), {"storage_options": backend.options}
    archiver.dump(np.zeros(3), url, **options)
    parts = next(name for name in backend.files() if "/w-" in name).rpartition("/")[0]
    mine = ["run/README", "run/plots/1.bin", f"{parts}/notes.txt", f"{parts}/weights-2.bin"]
    for name in mine:
        backend.write(name, b"mine")
    archiver.dump(2, url, **options)
    assert [backend.read(name) for name in mine] == [b"mine"] * 4
    assert archiver.load(url, **options) == 2


def test_a_path_keeps_its_container(place):
    place.dump("old")
    with pytest.raises(archiver.ArchiveError, match="Remove it first"):
        place.dump("new", format="zip" if place.container == "directory" else "directory")
    assert place.load() == "old"


def test_a_disk_that_fills(path):
    script = """
        import resource, sys, numpy, archiver
        resource.setrlimit(resource.RLIMIT_FSIZE, (10 << 20, 10 << 20))
        try:
            archiver.dump([numpy.ones(3 << 20) for _ in range(3)], sys.argv[1])
        except archiver.ArchiveError as error:
            print(error.errno, error)
    """
    archiver.dump("old", path)
    before = sorted(path.parent.rglob("*"))
    assert python(script, path).stdout.startswith(f"{errno.EFBIG} {path}: cannot write")
    assert sorted(path.parent.rglob("*")) == before
    assert archiver.load(path) == "old"


def test_a_device_that_is_full():
    with pytest.raises(archiver.ArchiveError, match=r"No space left.*Free some space") as caught:
        archiver.dump(np.zeros(MIB), "/dev/full")
    assert caught.value.errno == errno.ENOSPC


def test_a_read_only_folder(path):
    script = """
        import os, sys, archiver
        os.chdir(sys.argv[1])
        if os.geteuid() == 0:  # Root may write anywhere, unless it gives up that right.
            import ctypes
            header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
            assert ctypes.CDLL(None).capset(header, none) == 0
        for name in (sys.argv[2], "new"):
            try:
                archiver.dump("new", name)
            except PermissionError as error:
                print(isinstance(error, archiver.ArchiveError), error)
        print(archiver.load(sys.argv[2]))
    """
    archiver.dump("old", path)
    for folder in (path, path.parent):
        folder.chmod(0o555)
    try:
        overwrite, create, loaded = python(script, path.parent, path.name).stdout.splitlines()
    finally:
        for folder in (path, path.parent):
            folder.chmod(0o755)
    assert overwrite.startswith(f"True {path}: cannot write")
    assert "Check the permissions" in create
    assert loaded == "old"


def test_a_parent_that_is_a_file(tmp_path, path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(archiver.ArchiveError, match="parent of the path is a file"):
        archiver.dump(1, tmp_path / "file" / path.name)
    assert (tmp_path / "file").read_text() == "mine"


def test_ctrl_c_leaves_the_old_archive_and_no_litter(path, request):
    # A shell's background job inherits SIGINT as ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupt(done, total):
        if not sent:
            sent.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))

    archiver.dump("old", path)
    before, sent, threads = sorted(path.parent.rglob("*")), [], threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        archiver.dump([np.zeros(MIB) for _ in range(20)], path, progress=interrupt)
    assert sorted(path.parent.rglob("*")) == before
    assert threading.active_count() == threads
    assert archiver.load(path) == "old"


def module_with_lock():
    model = torch.nn.Module()
    model.head = torch.nn.Linear(2, 2)
    model.head.lock = threading.Lock()
    return {"step": 1, "model": model}


def closure_over_lock():
    lock = threading.Lock()
    return [lambda: lock]


def tensor_with_lock():
    tensor = torch.zeros(2)
    tensor.guard = threading.Lock()
    return (tensor,)


@pytest.mark.parametrize(
    ("make", "place"),
    [
        (module_with_lock, "the lock at ['model'].head.lock"),
        (closure_over_lock, "the lock at [0].<closure lock>"),
        (tensor_with_lock, "the lock at [0].guard"),
        (lambda: [0, {(1, 2): Pair(1, (x for x in ()))}], "the generator at [1][(1, 2)].right"),
        (lambda: {"a": np.array([1, threading.Lock()])}, "the lock at ['a'].flat[1]"),
        (lambda: {"\x1b[2J": threading.Lock()}, r"the lock at ['\x1b[2J']"),
        (threading.Lock, "this lock"),
    ],
)
def test_an_unpicklable_member_is_named_by_its_place(path, make, place):
    archiver.dump("old", path)
    before = sorted(path.parent.rglob("*"))
    with pytest.raises(archiver.UnpicklableError) as caught:
        archiver.dump(make(), path)
    assert f"{path}: cannot save {place}:" in str(caught.value)
    assert isinstance(caught.value, pickle.PicklingError)
    assert sorted(path.parent.rglob("*")) == before


def test_an_open_file_is_refused_rather_than_changed():
    with open(__file__) as file, pytest.raises(archiver.UnpicklableError, match=r"\['log'\]"):
        archiver.dumps({"log": file})


def test_an_object_that_is_too_deep():
    value = []
    for _ in range(100_000):
        value = [value]
    with pytest.raises(archiver.UnpicklableError, match="nested too deeply"):
        archiver.dumps(value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "tar"}, "'directory' or 'zip'"),
        ({"compression": "gzip"}, "'zstd'"),
        ({"compression": "zstd:99"}, "zstd:22"),
        ({"metadata": ["a"]}, "must be a dict"),
        ({"metadata": {"a": {1: 2}}}, r"metadata\['a'\] has the key 1"),
        ({"metadata": {"a": [{1}]}}, r"metadata\['a'\]\[0\] is a set"),
        ({"storage_options": {"key": "k"}}, "URLs only"),
        ({"progress": "yes"}, "progress must be"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(archiver.ArchiveError, match=message) as caught:
        archiver.dump(1, tmp_path / "a", **options)
    assert isinstance(caught.value, ValueError)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("path", "message"),
    [(None, "expected a path"), ("", "not a path"), (io.StringIO(), "mode 'wb'"), ({}, "not dict")],
)
def test_something_that_is_no_path(path, message):
    with pytest.raises(archiver.ArchiveError, match=message):
        archiver.dump(1, path)


def test_a_file_object_that_is_not_at_its_start():
    archiver.dump(1, file := io.BytesIO())
    with pytest.raises(archiver.ArchiveError, match=r"archiver\.Pickler"):
        archiver.dump(2, file)
    with pytest.raises(archiver.ArchiveError, match="Seek to its start"):
        archiver.load(file)
    assert archiver.loads(file.getvalue()) == 1


def test_many_parts_need_few_descriptors(tmp_path):
    state = [np.full(MIB, number, "u1") for number in range(150)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 100, limits[1]))
    try:
        archiver.dump(state, tmp_path / "a", durable=False)
        loaded = archiver.load(tmp_path / "a", mmap=True)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [array[-1] for array in loaded] == list(range(150))
