"""Mounts and systems that do less than a Linux disk, played by changing the system calls."""

import builtins
import errno
import io
import os
import pickle
import resource
import zipfile

import numpy as np
import pytest

import archiver
from archiver import foreign
from archiver.errors import ArchiveError, StorageError
from archiver.storage import local, system
from tests.helpers import MIB

pytestmark = pytest.mark.quick


def refuse(number):
    raise OSError(number, os.strerror(number))


@pytest.mark.parametrize("says_so_at", ["write", "close"])
def test_a_mount_that_renames_but_only_appends(path, says_so_at, monkeypatch):
    class AppendOnly(io.FileIO):
        is_spoiled = False

        def write(self, data):
            self.is_spoiled |= self.tell() != os.fstat(self.fileno()).st_size
            if self.is_spoiled and says_so_at == "write":
                refuse(errno.EOPNOTSUPP)
            return super().write(data)

        def close(self):
            was_open = not self.closed
            super().close()
            if was_open and self.is_spoiled:
                refuse(errno.EOPNOTSUPP)

    def mounted(file, mode="r", buffering=-1, **options):
        if (mode, buffering) == ("xb", 0):
            return AppendOnly(file, mode, **options)
        return builtins.open(file, mode, buffering, **options)

    monkeypatch.setattr(local, "open", mounted, raising=False)
    monkeypatch.setattr(os, "pwrite", lambda *_: refuse(errno.EOPNOTSUPP))
    for number in (1, 2):
        archiver.dump(np.full(2 * MIB, number, "u1"), path)
        assert set(np.unique(archiver.load(path))) == {number}
    assert path.is_dir() or zipfile.ZipFile(path).testzip() is None


def test_a_low_limit_on_open_files(tmp_path):
    arrays = [np.full(MIB, number, "u1") for number in range(48)]
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/dev/fd")))
    fillers = [os.open(tmp_path, os.O_RDONLY) for _ in range(highest)]  # Leave no lower one free.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(highest, *fillers) + 24, usual[1]))
    try:
        archiver.dump(arrays, tmp_path / "a", durable=False)
        loaded = archiver.load(tmp_path / "a")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
        for each in fillers:
            os.close(each)
    assert [array[-1] for array in loaded] == list(range(48))


def test_no_read_is_larger_than_macos_allows(tmp_path, monkeypatch):
    def preadv(fd, buffers, offset, real=os.preadv):
        return refuse(errno.EINVAL) if sum(map(len, buffers)) > MIB else real(fd, buffers, offset)

    assert local._MAX_CALL_BYTES < 2**31
    monkeypatch.setattr(local, "_MAX_CALL_BYTES", MIB)
    monkeypatch.setattr(os, "preadv", preadv)
    array = np.arange(MIB // 2 + 5)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(array, 5))
    np.save(tmp_path / "a.npy", array)
    archiver.dump([array, array[:9].copy()], tmp_path / "a")

    assert np.array_equal(archiver.load(tmp_path / "a.pkl"), array)
    assert np.array_equal(foreign.read(tmp_path / "a.npy"), array)
    assert np.array_equal(archiver.load(tmp_path / "a")[0], array)


def test_the_drive_is_flushed_once_before_the_commit_and_once_after(path, monkeypatch):
    def replace(source, target, real=os.replace):
        events.extend(["commit"] * target.endswith(("manifest.json", ".zip")))
        real(source, target)

    archiver.dump(None, path)
    events = []
    monkeypatch.setattr(system, "full_sync", lambda fd: events.append("flush"))
    monkeypatch.setattr(os, "fsync", lambda fd: events.append("fsync"))
    monkeypatch.setattr(os, "replace", replace)
    archiver.dump([np.ones(MIB, "u1") for _ in range(6)], path)

    assert events[-3:] == ["flush", "commit", "flush"]
    assert set(events[:-3]) <= {"fsync"} and (path.is_file() or len(events[:-3]) > 6)


@pytest.mark.parametrize("call", ["stat", "scandir"])
def test_a_mount_that_fails_at_any_call_is_not_a_fresh_start(tmp_path, container, call):
    archiver.Checkpoints(tmp_path, format=container, durable=False).save(1, "state")
    real, raised = getattr(os, call), 0
    for due in range(99):
        calls = []

        def failing(*arguments, calls=calls, due=due, **options):
            calls.append(arguments)
            return refuse(errno.ESTALE) if len(calls) == due + 1 else real(*arguments, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, call, failing)
            try:
                assert archiver.Checkpoints(tmp_path).restore() == (1, "state")
            except StorageError as error:
                raised += error.errno == errno.ESTALE
        if len(calls) <= due:
            break
    assert raised


def test_a_step_on_a_disk_that_is_not_mounted_is_not_a_fresh_start(tmp_path):
    (tmp_path / "step-00000001").symlink_to(tmp_path / "unmounted/step")
    with pytest.raises(ArchiveError, match="steps 1"):
        archiver.Checkpoints(tmp_path).restore()
