"""`sftp://`, against paramiko's own server on loopback."""

import os
import socket
import threading
from contextlib import suppress
from types import SimpleNamespace

import paramiko
import pytest
from fsspec.implementations.sftp import SFTPFileSystem

import archiver
from archiver.errors import StorageError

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

    def check_channel_request(self, kind, number):
        return paramiko.OPEN_SUCCEEDED


@pytest.fixture
def server(tmp_path):
    """`before(operation, path)` is called ahead of each listing and each write."""
    state = SimpleNamespace(transports=[], before=lambda operation, path: None)
    state.hang_up = lambda: state.transports[-1].close()

    class Handle(paramiko.SFTPHandle):
        def write(self, offset, data):
            state.before("write", self.path)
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
