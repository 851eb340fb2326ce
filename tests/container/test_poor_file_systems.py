"""Locks, links, renames and the Linux fast paths are optional."""

import errno
import fcntl
import itertools
import os
import stat
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import archiver
from archiver.storage import system
from tests.container.generations import generation, number_of
from tests.fidelity.corpus import same

pytestmark = pytest.mark.quick


def refuse(code):
    def call(*args):
        raise OSError(code, os.strerror(code))

    return call


def test_without_the_fast_paths(path, monkeypatch):
    for name in ("_sync_file_range", "_fallocate", "_madvise", "_mmap"):
        monkeypatch.setattr(system, name, None)
    for name in ("writev", "preadv", "pwrite"):
        monkeypatch.delattr(os, name)
    state = [np.arange(3e6), torch.arange(3e6), np.arange(5), np.arange(7)]
    archiver.dump(state, path)
    for mmap in (False, True):
        same(state, archiver.load(path, mmap=mmap))


def test_when_calls_move_only_some_bytes(path, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: pwrite(fd, data[:70_001], at))
    monkeypatch.setattr(os, "writev", lambda fd, buffers: os.write(fd, b"".join(buffers)[:70_001]))
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, at: preadv(fd, [buffers[0][:999]], at))
    archiver.dump(generation(1), path)
    assert number_of(archiver.load(path)) == 1


def test_without_locks_links_or_folder_syncs(path, monkeypatch):
    def fsync(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            refuse(errno.EINVAL)()

    monkeypatch.setattr(fcntl, "flock", refuse(errno.ENOLCK))
    monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    monkeypatch.setattr(os, "fsync", fsync)
    with archiver.Pickler(path) as unlocked:
        unlocked.dump(generation(1))
        monkeypatch.undo()
        archiver.dump(generation(2), path)  # It can take the lock, but that proves nothing.
    assert number_of(archiver.load(path)) == 1
    assert len(list(path.parent.rglob("w-*"))) == path.is_dir()


def test_without_rename_a_new_archive_commits_and_an_overwrite_is_refused(path, monkeypatch):
    monkeypatch.setattr(os, "replace", refuse(errno.ENOSYS))
    archiver.dump(generation(1), path)
    before = sorted(path.parent.rglob("*"))
    with pytest.raises(archiver.ArchiveError, match="cannot rename"):
        archiver.dump(generation(2), path)
    assert sorted(path.parent.rglob("*")) == before
    assert number_of(archiver.load(path)) == 1


def test_another_hosts_leftovers_are_not_swept(tmp_path):
    archiver.dump(1, path := tmp_path / "a")
    (other := path / f"w-20200101T000000Z-{'0' * 20}").mkdir()
    (other / "0.bin").write_bytes(b"its writer may still be alive")
    archiver.dump(2, path)
    assert (other / "0.bin").exists()


@pytest.mark.parametrize("refusals", [2, 100])
def test_where_an_open_file_cannot_be_replaced(path, monkeypatch, refusals):
    def replace(source, target, real=os.replace):
        if source.endswith("staged.tmp") and next(attempts) < refusals:
            error = PermissionError(errno.EACCES, "Access denied")
            error.winerror = 5
            raise error
        real(source, target)

    archiver.dump(1, path)
    attempts = itertools.count()
    monkeypatch.setattr(os, "replace", replace)
    with nullcontext() if refusals == 2 else pytest.raises(PermissionError, match="open or mapped"):
        archiver.dump(2, path)
    assert archiver.load(path) == (2 if refusals == 2 else 1)
