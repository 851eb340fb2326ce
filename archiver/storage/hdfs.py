"""The back end for `hdfs://`, on hdfs-native: it speaks HDFS's own protocol, with no JVM."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from archiver.errors import ArchiveError, GaveUpError, MissingLibraryError, UsageError, printable
from archiver.runtime.forks import never_free_in_child
from archiver.storage import relay, retries
from archiver.storage.base import Access, Buffer, Location, Sink, check_option_names, shown_url
from archiver.storage.buffers import Backlog
from archiver.storage.hadoop import java_error, split_url
from archiver.storage.renaming import RenamingStorage, Status

_KEYWORDS = ("config_dir", "kerberos_principal", "kerberos_keytab", "kerberos_cache")
_WRITE_OPTIONS = {"dfs.replication": "replication", "dfs.blocksize": "block_size"}
"""Hadoop settings that hdfs-native accepts only as arguments of `WriteOptions`."""
_PIECE_BYTES = 1 << 20
_RPC_ERROR = re.compile(r'\w*RPCError\("([^"]*)", "(.*?)(\\n|"\)$)')
_JAVA_NAMES: dict[type, str] = {
    FileNotFoundError: "FileNotFoundException",
    FileExistsError: "FileAlreadyExistsException",
    PermissionError: "AccessControlException",
}

_clients: dict[str, Any] = {}
_first_process: int | None = None
never_free_in_child(_clients.values)


def locate(url: str, options: Mapping[str, Any]) -> Location:
    authority, path = split_url(url)
    if "@" in authority:
        raise UsageError(f"{shown_url(url)}: the URL names a user. Set HADOOP_USER_NAME instead.")
    own = {name: value for name, value in options.items() if "." not in str(name)}
    check_option_names(own, (*_KEYWORDS, "Hadoop's own, such as dfs.replication"), shown_url(url))
    for name in _WRITE_OPTIONS:
        if not str(options.get(name, 1)).isdecimal():
            raise UsageError(f"{shown_url(url)}: storage_options[{name!r}] must be a whole number.")
    return Location(HdfsStorage(f"{url.partition('://')[0]}://{authority}", options), path)


def _is_forked() -> bool:
    """Whether this process was forked after using hdfs-native. Without its threads, calls hang."""
    return _first_process not in (None, os.getpid())


def _check_process(url: str) -> None:
    global _first_process
    _first_process = _first_process or os.getpid()
    if _is_forked():
        raise UsageError(
            f"{url}: hdfs-native cannot write in a process that was forked after its first use. "
            "Start processes with 'spawn' or 'forkserver', or use webhdfs://."
        )


def _connect(server: str, options: Mapping[str, Any], url: str) -> Any:
    try:
        import hdfs_native
    except ImportError as error:
        raise MissingLibraryError(
            f"{url}: this URL needs the hdfs-native package. Install object-archiver[hdfs]."
        ) from error
    settings = sorted(item for item in os.environ.items() if item[0].startswith("HADOOP_"))
    key = repr((server, options, settings))
    if key not in _clients:
        config = {
            name: str(value).lower() if isinstance(value, bool) else str(value)
            for name, value in options.items()
            if name not in _KEYWORDS
        }
        keywords = {name: options[name] for name in _KEYWORDS if name in options}
        client = hdfs_native.Client(None if server == "hdfs://" else server, config, **keywords)
        _await_answer(client, url)
        _clients[key] = client
    return _clients[key]


def _await_answer(client: Any, url: str) -> None:
    """Raise if the NameNode does not answer the first request soon.

    The client retries for minutes. That suits a failover, but not a mistyped address.
    """

    def ask() -> None:
        with suppress(Exception):  # The first real call reports it.
            client.get_file_info("/")

    asking = threading.Thread(target=ask, name="archiver", daemon=True)
    try:
        asking.start()
    except RuntimeError:  # No new threads at exit.
        return
    asking.join(retries.SILENCE_SECONDS)
    if asking.is_alive():
        raise GaveUpError(
            f"{url}: the NameNode does not answer. Check the address, the network and "
            "HADOOP_CONF_DIR."
        )


@contextmanager
def _os_errors() -> Iterator[None]:
    try:
        yield
    except ArchiveError:
        raise
    except (OSError, RuntimeError, NotImplementedError) as error:
        if remote := _RPC_ERROR.match(str(error)):
            raise java_error(remote[1], remote[2].replace('\\"', '"')) from None
        raise java_error(_JAVA_NAMES.get(type(error), ""), str(error)) from None


class HdfsStorage(RenamingStorage):
    threads = 8
    has_owners = True

    def __init__(self, server: str, options: Mapping[str, Any]) -> None:
        self._server, self._options = server, options
        self._connected: Any = None
        self._write_options: dict[str, Any] = {
            keyword: int(options[name])
            for name, keyword in _WRITE_OPTIONS.items()
            if name in options
        }

    @contextmanager
    def _client(self, path: str) -> Iterator[Any]:
        _check_process(self.url(path))
        with _os_errors():
            if self._connected is None:
                self._connected = _connect(self._server, self._options, self.url(path))
            yield self._connected

    def _unconnected(self) -> HdfsStorage:
        """Return the same back end with no connection, to be sent to another process."""
        return HdfsStorage(self._server, self._options)

    def url(self, path: str) -> str:
        return printable(self._server + path, 2000)

    def status(self, path: str) -> Status | None:
        if _is_forked():
            return relay.call(self._unconnected().status, path)
        with suppress(FileNotFoundError, NotADirectoryError), self._client(path) as client:
            found = client.get_file_info(path)
            size = None if found.isdir else found.length
            access = Access(found.permission & 0o1777, found.owner, found.group)
            return Status(size, str(found.modification_time), access)
        return None

    def entries(self, folder: str) -> dict[str, int | None]:
        if _is_forked():
            return relay.call(self._unconnected().entries, folder)
        with suppress(FileNotFoundError, NotADirectoryError), self._client(folder) as client:
            return {
                child.path.rpartition("/")[2]: None if child.isdir else child.length
                for child in client.list_status(folder)
                if child.path != folder
            }
        return {}

    def read_range(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        size = sum(map(len, buffers))
        if _is_forked():
            _scatter(iter([relay.call(self._unconnected()._range, path, offset, size)]), buffers)
            return
        try:
            with self._client(path) as client:
                file = client.read(path)
                if offset + size > len(file):  # The library would panic.
                    raise EOFError
                _scatter(file.read_range_stream(offset, size), buffers)
        except OSError as error:
            # The blocks of a file that was deleted just now fail in many ways.
            if error.errno is None and self.status(path) is None:
                raise FileNotFoundError(path) from None
            raise

    def _range(self, path: str, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_range(path, offset, [memoryview(data)])
        return data

    def create(self, path: str, size: int | None) -> Sink:
        with self._client(path) as client:
            from hdfs_native import WriteOptions

            return _Writer(client.create(path, WriteOptions(**self._write_options)))

    def _set_owner(self, path: str, owner: Any, group: Any) -> None:
        with self._client(path) as client:
            client.set_owner(path, owner, group)

    def _set_mode(self, path: str, access: Access) -> None:
        with self._client(path) as client:
            client.set_permission(path, access.mode)

    def rename(self, source: str, target: str, *, overwrite: bool) -> None:
        with self._client(target) as client:
            client.rename(source, target, overwrite)

    def delete(self, path: str) -> None:
        with self._client(path) as client:
            client.delete(path)

    def make_folders(self, path: str) -> None:
        with self._client(path) as client:
            client.mkdirs(path, create_parent=True)

    def remove_folder(self, path: str) -> None:
        with suppress(OSError):
            self.delete(path)


def _scatter(pieces: Iterator[Buffer], buffers: Sequence[memoryview]) -> None:
    piece = memoryview(b"")
    for buffer in buffers:
        while buffer:
            if not piece and not (piece := memoryview(next(pieces, b""))):
                raise EOFError
            count = min(len(piece), len(buffer))
            buffer[:count] = piece[:count]
            buffer, piece = buffer[count:], piece[count:]


class _Writer(Sink):
    def __init__(self, file: Any) -> None:
        self._file = file

    def append(self, buffers: Sequence[Buffer]) -> None:
        backlog = Backlog()
        backlog.add(buffers)
        with _os_errors():
            while backlog.size:
                # The library takes `bytes` at once, and any other buffer one byte at a time.
                self._file.write(b"".join(backlog.take(min(backlog.size, _PIECE_BYTES))))

    def finish(self) -> None:
        with _os_errors():
            self._file.close()

    def abort(self) -> None:
        with suppress(OSError):
            self.finish()
