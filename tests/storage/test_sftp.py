"""`sftp://`, against paramiko's own server on loopback."""

import itertools
import os
import socket
import threading
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import paramiko
import pytest
from fsspec.implementations.sftp import SFTPFileSystem

import archiver
from archiver.errors import StorageError
from archiver.storage import locate, retries
from tests import backends
from tests.helpers import MIB

LOGIN = {"username": "me", "password": "secret", "look_for_keys": False, "allow_agent": False}
OPTIONS = {"storage_options": LOGIN}


def served(function):
    def method(self, *arguments):
        try:
            result = function(*arguments)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return method


def describe(path):
    return paramiko.SFTPAttributes.from_stat(os.stat(path), os.path.basename(path))


class Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL

    check_auth_publickey = check_auth_password

    def check_channel_request(self, kind, number):
        return paramiko.OPEN_SUCCEEDED


@pytest.fixture
def server(tmp_path):
    """`before(operation, path)` is called ahead of each listing and write. True fails a write."""
    state = SimpleNamespace(transports=[], before=lambda operation, path: None)
    state.hang_up = lambda: state.transports[-1].close()

    class Handle(paramiko.SFTPHandle):
        def write(self, offset, data):
            if state.before("write", self.path):
                return paramiko.SFTP_FAILURE
            return super().write(offset, data) if state.transports[-1].active else 4

    def open_file(path, flags, attributes):
        handle = Handle(flags)
        handle.path, mode = path, "wb" if flags & os.O_WRONLY else "rb"
        handle.readfile = handle.writefile = os.fdopen(os.open(path, flags), mode, 0)
        return handle

    def children(path):
        state.before("list", path)
        return [describe(f"{path}/{name}") for name in os.listdir(path)]

    class Files(paramiko.SFTPServerInterface):
        stat = lstat = served(describe)
        open, list_folder = served(open_file), served(children)
        remove, rmdir, posix_rename = served(os.remove), served(os.rmdir), served(os.replace)
        mkdir = served(lambda path, attributes: os.mkdir(path))

    def serve():
        with suppress(OSError):
            while True:
                connection = listener.accept()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                state.transports.append(transport := paramiko.Transport(connection))
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files)
                transport.start_server(threading.Event(), Login())

    key = paramiko.ECDSAKey.generate()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        state.url = f"sftp://127.0.0.1:{listener.getsockname()[1]}{tmp_path}"
        yield state
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)
    SFTPFileSystem.clear_instance_cache()
    for transport in state.transports:
        transport.close()


def hang_up_at(server, wanted):
    def before(operation, path):
        if wanted(operation, path):
            server.before = lambda *_: None
            server.hang_up()

    server.before = before


def test_a_connection_that_was_closed_is_opened_again(server):
    checkpoints = archiver.Checkpoints(f"{server.url}/run", **OPTIONS)
    checkpoints.save(1, "first")
    server.hang_up()
    checkpoints.save(2, "second")
    hang_up_at(server, lambda operation, path: operation == "list")

    assert archiver.Checkpoints(f"{server.url}/run", **OPTIONS).restore() == (2, "second")
    assert len(server.transports) == 3


def test_a_connection_that_is_lost_in_a_write_commits_nothing(server):
    archiver.dump("old", url := f"{server.url}/a.zip", **OPTIONS)
    hang_up_at(server, lambda operation, path: path.endswith("staged.tmp"))
    with pytest.raises(StorageError):
        archiver.dump("new", url, **OPTIONS)
    assert archiver.load(url, **OPTIONS) == "old"


def test_a_write_that_the_server_refuses_commits_nothing(server):
    """As on a disk that is full for a moment. Later writes give the file its full length."""
    archiver.dump("old", url := f"{server.url}/a.zip", **OPTIONS)
    writes = itertools.count()
    server.before = lambda operation, path: operation == "write" and next(writes) == 4
    with pytest.raises(StorageError):
        archiver.dump(np.ones(MIB, "u1"), url, **OPTIONS)
    assert archiver.load(url, **OPTIONS) == "old"


@pytest.mark.timeout(60)
def test_files_that_are_written_in_turns_do_not_wait_for_each_others_replies(server, tmp_path):
    storage, root = locate(server.url, LOGIN)
    first, second = (storage.create(f"{root}/{name}", None) for name in "ab")
    for sink in (first, second, first):
        sink.write(bytes(3 * MIB))
        assert storage.kind(root) == "folder"
    for sink in (first, second):
        sink.finish()
    assert storage.entries(root) == {"a": 6 * MIB, "b": 3 * MIB}


@pytest.mark.timeout(60)
def test_a_server_that_falls_silent_gets_a_new_connection(server, monkeypatch):
    def stall(operation, path):
        server.before = lambda *_: None
        done.wait()

    checkpoints, done = archiver.Checkpoints(f"{server.url}/run", **OPTIONS), threading.Event()
    checkpoints.save(1, "state")
    monkeypatch.setattr(retries, "SILENCE_SECONDS", 1)
    server.before = stall
    try:
        assert checkpoints.restore() == (1, "state") and len(server.transports) > 1
    finally:
        done.set()


def test_a_key_file_that_has_gone_is_not_a_fresh_start(server, tmp_path):
    paramiko.ECDSAKey.generate().write_private_key_file(key := str(tmp_path / "key"))
    login = {**LOGIN, "password": None, "key_filename": key}
    checkpoints = archiver.Checkpoints(f"{server.url}/run", storage_options=login)
    checkpoints.save(1, "state")
    os.remove(key)
    server.hang_up()
    with pytest.raises(StorageError, match="cannot connect again"):
        checkpoints.restore()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_its_own_connection(server):
    def read():
        assert storage.read(path, 10).data == b"text"

    storage, path = locate(f"{server.url}/file", LOGIN)
    storage.create(path, 4).write_whole(b"text")
    child = backends.Backend.processes.Process(target=read, daemon=True)
    child.start()
    child.join(15)
    child.kill()
    assert child.exitcode == 0
    read()
    assert len(server.transports) == 2
