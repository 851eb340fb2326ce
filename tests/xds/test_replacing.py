"""An export replaces only a zarr store's own files, keeps their access, and is all or nothing."""

import errno
import itertools
import os
import re
import stat
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

from archiver import foreign
from archiver.errors import ConversionWarning, PathInUseError, StorageError, UsageError
from archiver.storage import swapping, system
from archiver.xds import xds_to_zarr
from tests.xds.test_stores import files, partition

OLD, NEW = {"w": da.zeros((4, 4), chunks=2) + 1}, {"w": np.full(3, 2), "added": np.ones(2)}


@pytest.fixture
def store(tmp_path):
    foreign.write(OLD, tmp_path / "s.zarr")
    return tmp_path / "s.zarr"


@pytest.fixture(params=["one step", "two renames"])
def either_way(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(system, "_renameat2", None)


def add(store, name):
    (store / name).parent.mkdir(parents=True, exist_ok=True)
    (store / name).write_text("mine")


def calling(function):
    """Return an object whose export calls the function."""
    array = da.ones(2, chunks=2).map_blocks(lambda b: function() or b, meta=np.empty(0))
    return {"w": array}


def assert_replaced(store):
    assert foreign.read(store)["w"].compute().tolist() == [2, 2, 2]
    assert os.listdir(store.parent) == [store.name]


@pytest.mark.parametrize(
    "name",
    [
        *("notes/2024.01.05", "2024", "c", ".zshrc", ".my.partial", "zarr.json", ".zarray"),
        *("w/2.0", "w/0", "w/0.0.0", "w/00.1", "w/c.0.0", "w/0/0", "w/.zgroup", "notes/.zattrs"),
    ],
)
def test_a_file_that_the_metadata_does_not_name_stays(store, name):
    add(store, name)
    before = files(store.parent)
    shown = "notes/" if name.startswith("notes/") else name

    with pytest.raises(PathInUseError, match=re.escape(f"not a zarr store's: '{shown}'.")):
        foreign.write(NEW, store)

    assert files(store.parent) == before


@pytest.mark.parametrize(
    ("zarr_format", "name", "separator"),
    [(2, "v2", "."), (2, "v2", "/"), (3, "v2", "."), (3, "default", "/"), (3, "default", ".")],
)
def test_every_layout_of_zarr_is_replaced(tmp_path, zarr_format, name, separator):
    group = zarr.create_group(store := tmp_path / "s.zarr", zarr_format=zarr_format)
    options = {"dtype": "i4", "chunk_key_encoding": {"name": name, "separator": separator}}
    shards = {"shards": (4, 2)} if zarr_format == 3 else {}
    group.create_array("a/b", shape=(5, 3), chunks=(2, 2), **options, **shards)[...] = 1
    group.create_array("scalar", shape=(), **options)[...] = 1
    group.create_array("empty", shape=(0, 3), **options)

    foreign.write(NEW, store)

    assert_replaced(store)


def test_an_unfinished_store_of_dask_ms_is_replaced(tmp_path):
    xds_to_zarr([partition()], store := tmp_path / "s.zarr")  # It is never computed.
    foreign.write(NEW, store)
    assert_replaced(store)


def test_a_file_that_appears_during_the_export_stays(store):
    with pytest.raises(PathInUseError, match="'7'"):
        foreign.write(calling(lambda: add(store, "7")), store)
    assert (store / "7").read_text() == "mine"


def test_a_file_that_appears_just_before_the_swap_stays(store, either_way, monkeypatch):
    run = swapping.FolderSwap.run
    monkeypatch.setattr(swapping.FolderSwap, "run", lambda swap: add(store, "7") or run(swap))
    with pytest.raises(PathInUseError, match="'7'"):
        foreign.write(NEW, store)
    assert (store / "7").read_text() == "mine" and foreign.read(store / "w").shape == (4, 4)


@pytest.mark.parametrize("call", ["rename", "fsync", "chmod"])
@pytest.mark.parametrize("failure", [OSError(errno.EIO, "I/O error"), KeyboardInterrupt()])
def test_a_failure_at_any_step_keeps_the_old_store(store, either_way, monkeypatch, call, failure):
    real, before = getattr(os, call), files(store.parent)
    for step in itertools.count():
        calls = itertools.count()

        def failing(*args, step=step, calls=calls):
            if next(calls) != step:
                return real(*args)
            if isinstance(failure, KeyboardInterrupt):  # It comes just after the call.
                real(*args)
            raise failure

        with monkeypatch.context() as patch:
            patch.setattr(os, call, failing)
            try:
                foreign.write({"w": NEW["w"]}, store)
                break
            except (StorageError, KeyboardInterrupt):
                assert files(store.parent) == before
                assert os.listdir(store.parent) == [store.name]
    assert_replaced(store)


def test_an_old_store_that_cannot_be_put_back_is_kept_and_named(store, monkeypatch):
    def only_away(source, target, rename=os.rename):
        if target == str(store):
            raise OSError(errno.EIO, "I/O error")
        rename(source, target)

    before = files(store)
    monkeypatch.setattr(system, "_renameat2", None)
    monkeypatch.setattr(os, "rename", only_away)
    with pytest.raises(StorageError, match="Move it back") as caught:
        foreign.write(NEW, store)
    os.replace(re.search(r"now at (.*)\. Move", str(caught.value))[1], store)
    assert files(store) == before


def test_an_old_store_that_cannot_be_deleted_is_no_failure(store, monkeypatch):
    def refuse(*args, **options):
        raise OSError(errno.EBUSY, "busy")

    monkeypatch.setattr(os, "rmdir", refuse)
    with pytest.warns(ConversionWarning, match=r"was written, but the folder .*\.writing cannot"):
        foreign.write(NEW, store)
    assert sorted(foreign.read(store)) == ["added", "w"]


def test_a_task_that_outlives_a_failed_export_leaves_nothing(store):
    started, failed = threading.Event(), threading.Event()

    def late():
        started.set()
        failed.wait()

    def failing():
        started.wait()
        raise ValueError("no")

    with ThreadPoolExecutor(2) as pool, dask.config.set(pool=pool):
        try:
            with pytest.raises(UsageError, match="no"):
                foreign.write({"late": calling(late), "failing": calling(failing)}, store)
        finally:
            failed.set()
    assert os.listdir(store.parent) == [store.name]


def access(path):
    status = path.stat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


def test_modes_owner_and_group_stay_from_the_first_byte(store, either_way):
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for path in (store, *store.rglob("*")):
        os.chown(path, *owner)
        path.chmod(0o2750 if path.is_dir() else 0o640)
    (store / "w/.zattrs").chmod(0o600)
    during = []

    def look():
        during.extend(access(path)[0] & 0o777 for path in store.parent.glob(".*"))

    foreign.write({**calling(look), "added": np.ones(2)}, store)

    assert during == [0o700]
    assert {access(store / name) for name in ("", "w", "added")} == {(0o2750, *owner)}
    assert access(store / "w/.zarray") == (0o640, *owner)
    assert {access(store / name) for name in ("w/.zattrs", "added/0")} == {(0o600, *owner)}


def test_access_control_lists_are_neither_lost_nor_gained(store):
    def acl(user):
        entries = [(1, 7, -1), (2, 5, user), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
        return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)

    try:
        os.setxattr(store, "system.posix_acl_access", acl(1234))
    except (AttributeError, OSError):
        pytest.skip("this file system has no access control lists")
    os.setxattr(store.parent, "system.posix_acl_default", acl(4321))

    foreign.write(NEW, store)

    assert os.getxattr(store, "system.posix_acl_access") == acl(1234)
    assert not any("posix_acl" in name for p in store.rglob("*") for name in os.listxattr(p))


def test_an_empty_private_folder_stays_private(tmp_path):
    (store := tmp_path / "s.zarr").mkdir(0o700)
    foreign.write(NEW, store)
    assert (access(store)[0], access(store / "w/0")[0]) == (0o700, 0o600)


def test_a_new_column_does_not_replace_a_file_of_the_user(tmp_path):
    foreign.write([xr.Dataset({"a": ("row", [1])})], store := tmp_path / "s.zarr")
    add(store, "MAIN/MAIN_0/notes/0")
    before = files(store)

    with pytest.raises(PathInUseError, match="would replace its file '0'"):
        xds_to_zarr(xr.Dataset({"notes": ("row", [2])}), store)

    assert files(store) == before
