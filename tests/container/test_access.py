"""An overwrite never lets anybody in who was kept out."""

import os
import stat
import struct

import dask
import dask.array as da
import numpy as np
import pytest

import archiver
from tests import backends
from tests.helpers import MIB
from tests.keys import ALICE, sign

STATE = {"large": np.ones(MIB), "small": np.ones(3)}
ACL = "system.posix_acl_access"
IS_ROOT = os.getuid() == 0
OWNER = (1234, 1235) if IS_ROOT else (os.getuid(), os.getgid())


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def access(path):
    status = path.stat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


def files(path):
    return [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]


def restrict(path, mode=0o640):
    for each in files(path):
        os.chown(each, *OWNER)
        each.chmod(mode)


def on_other_processes(path):
    with dask.config.set(scheduler="processes", num_workers=1):
        archiver.dump(da.ones(MIB, chunks=-1), path)


@pytest.mark.parametrize("how", ["dump", "base", "copy", "sign", "workers"])
def test_modes_owner_and_group_stay_from_the_first_byte(path, tmp_path_factory, how):
    public = tmp_path_factory.mktemp("public") / "archive"
    archiver.dump(STATE, public)
    archiver.dump(STATE, path)
    restrict(path)
    seen = set()

    def watch(done, total):
        for each in files(path.parent):
            if each.stat().st_size:
                seen.add(access(each))

    {
        "dump": lambda: archiver.dump(STATE, path, progress=watch),
        "base": lambda: archiver.dump(STATE, path, base=public, progress=watch),
        "copy": lambda: archiver.copy(public, path, progress=watch),
        "sign": lambda: sign(path, ALICE, watch),
        "workers": lambda: on_other_processes(path),
    }[how]()
    watch(0, 0)
    assert seen == {(0o640, *OWNER)}
    assert {access(each)[0] for each in files(public)} == {0o644}


def test_a_private_folder_or_one_private_part_stays_private(tmp_path):
    archiver.dump(STATE, tmp_path)
    (folder,) = tmp_path.glob("w-*")
    folder.chmod(0o710)
    (folder / "0.bin").chmod(0o600)
    archiver.dump(STATE, tmp_path)
    (folder,) = tmp_path.glob("w-*")
    assert access(folder)[0] == 0o710 and {access(each)[0] for each in files(folder)} == {0o600}
    assert access(tmp_path / "manifest.json")[0] == 0o644


def test_a_group_that_cannot_be_kept_passes_on_no_rights(path, monkeypatch):
    archiver.dump(STATE, path)
    restrict(path, 0o664)
    real = archiver.storage.local.LocalStorage.access

    def refuse(*args):
        raise PermissionError(1, "Operation not permitted")

    def of_strangers(storage, name):
        return (found := real(storage, name)) and found._replace(owner=4321, group=4322)

    monkeypatch.setattr(os, "chown", refuse)
    monkeypatch.setattr(archiver.storage.local.LocalStorage, "access", of_strangers)
    archiver.dump(STATE, path)
    assert {access(each)[0] for each in files(path) if each.name != "version"} == {0o644}


def test_an_access_control_list_stays(path):
    """The mode's group bits are then the list's mask, and would let the whole group in."""
    none = 0xFFFFFFFF
    entries = [(1, 6, none), (2, 4, 1234), (4, 0, none), (16, 4, none), (32, 0, none)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    archiver.dump(STATE, path)
    for each in files(path):
        os.setxattr(each, ACL, acl)
    archiver.dump(STATE, path)
    assert {os.getxattr(each, ACL) for each in files(path)} == {acl}


@pytest.mark.parametrize("kind", [backends.Hdfs, backends.WebHdfs])
def test_access_stays_on_hdfs(kind, container):
    place = backends.Place(backend := kind(), container)
    place.dump(STATE)
    for name in backend.files():
        backend.client.set_permission(f"{backend.folder}/{name}", 0o640)
        backend.client.set_owner(f"{backend.folder}/{name}", "alice", "team")
    place.dump(STATE)
    found = (backend.client.get_file_info(f"{backend.folder}/{name}") for name in backend.files())
    assert {(each.permission, each.owner, each.group) for each in found} == {
        (0o640, "alice", "team")
    }
