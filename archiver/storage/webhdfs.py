"""The back end for `webhdfs://`.

fsspec's client supplies the session and authentication, but this module sends its own requests.
fsspec's requests have no timeouts, and its `mv` onto an existing file silently does nothing.
"""

from __future__ import annotations

import errno
import getpass
import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from archiver.errors import MissingLibraryError, StorageError, UsageError, printable
from archiver.storage import retries
from archiver.storage.base import Access, Buffer, Location, Sink, check_option_names, shown_url
from archiver.storage.buffers import Backlog, BuffersFile
from archiver.storage.hadoop import java_error, split_url
from archiver.storage.pacing import pace_pools
from archiver.storage.ranges import Body
from archiver.storage.renaming import RenamingStorage, Status, no_overwrite_error
from archiver.storage.retries import Retries, TransientError, no_answer

T = TypeVar("T")

PIECE_BYTES = 16 << 20

_TRANSIENT = {
    *("RetriableException", "StandbyException", "SafeModeException"),
    *("AlreadyBeingCreatedException", "RecoveryInProgressException"),
}


def locate(url: str, options: Mapping[str, Any]) -> Location:
    authority, path = split_url(url)
    shown = shown_url(url)
    if "%" in path or ("+" in path and not path.isascii()):
        raise UsageError(
            f"{shown}: WebHDFS can change a path that holds a %, or both a + and a non-ASCII "
            "letter, and so reach another file. Choose another name, or use hdfs://."
        )
    try:
        from fsspec.implementations.webhdfs import WebHDFS

        known = list(inspect.signature(WebHDFS.__init__).parameters)[1:-1]
        check_option_names(options, known, shown)
        address = urlsplit(f"//{authority}")
        named = {
            "host": address.hostname,
            "port": address.port,
            "user": address.username,
            "password": address.password,
            "use_https": url.startswith("swebhdfs"),
        }
        options = {**{name: value for name, value in named.items() if value}, **options}
        if not any(options.get(name) for name in ("user", "token", "kerberos")):
            options["user"] = os.environ.get("HADOOP_USER_NAME") or getpass.getuser()
        client = WebHDFS(**options, skip_instance_cache=True)
    except ImportError as error:
        raise MissingLibraryError(
            f"{shown}: this URL needs the {error.name} package. Install it."
        ) from error
    except UsageError:
        raise
    except (TypeError, ValueError):
        raise UsageError(
            f"{shown}: the address or storage_options are not valid. Use webhdfs://host:port/path, "
            "with one of user, token and kerberos."
        ) from None
    server = f"{url.partition('://')[0]}://{authority.rpartition('@')[2]}"
    return Location(WebHdfsStorage(server, client), path)


class WebHdfsStorage(RenamingStorage):
    has_owners = True
    threads = 6

    def __init__(self, server: str, client: Any) -> None:
        self._server, self._client = server, client
        self._retries = Retries()
        self._process = os.getpid()
        for adapter in client.session.adapters.values():
            pace_pools(adapter.poolmanager)

    def url(self, path: str) -> str:
        return printable(self._server + path, 2000)

    def retry(self, request: Callable[[], T], path: str) -> T:
        return self._retries.run(request, self.url(path), "the WebHDFS server")

    def send(self, method: str, operation: str, path: str, body: Any = None, **query: Any) -> Any:
        """Make one attempt. The NameNode redirects requests for data to a DataNode."""
        query = {"op": operation, **self._client.pars, **query}
        reply = self._exchange(method, self._client.url + quote(path, safe="/="), params=query)
        if reply.is_redirect:
            reply.close()
            location = reply.headers["Location"]
            with closing(BuffersFile(body or ())) as file:
                headers = {"Content-Type": "application/octet-stream"}
                reply = self._exchange(method, location, data=file or None, headers=headers)
        elif body is not None:
            raise OSError("the server did not say where to send the data")
        return reply

    def _exchange(self, method: str, url: str, **arguments: Any) -> Any:
        if self._process != os.getpid():
            self._process = os.getpid()
            self._client.session.close()  # After a fork, do not share the parent's sockets.
        try:
            reply = self._client.session.request(
                method,
                self._client._apply_proxy(url),
                allow_redirects=False,
                stream=True,
                timeout=(retries.CONNECT_SECONDS, retries.SILENCE_SECONDS),
                **arguments,
            )
        except OSError as error:  # The exceptions of `requests` are OSErrors too.
            raise no_answer(error) from None
        if reply.status_code < 400:
            return reply
        try:
            remote = _json(reply)["RemoteException"]
        except (LookupError, TypeError, ValueError):
            remote = {}
        exception, status = remote.get("exception", ""), reply.status_code
        if exception in _TRANSIENT or status in retries.RETRIED_STATUSES:
            raise TransientError(printable(f"{status} {exception}".strip()))
        if not exception and status in (401, 403):
            raise PermissionError(errno.EACCES, "the server wants other credentials")
        raise java_error(exception, remote.get("message") or f"the server answered {status}")

    def _field(self, name: str, reply: Any, path: str) -> Any:
        """Return the field that WebHDFS answers with. A gateway's page, even with 200, raises."""
        try:
            return _json(reply)[name]
        except (LookupError, TypeError, ValueError):
            raise StorageError(
                f"{self.url(path)}: this is not a WebHDFS server, or a gateway has answered in its "
                "place. Use the NameNode's HTTP port, or check the gateway."
            ) from None

    def _ask(self, name: str, method: str, operation: str, path: str, **query: Any) -> Any:
        def request() -> Any:
            return self._field(name, self.send(method, operation, path, **query), path)

        return self.retry(request, path)

    def status(self, path: str) -> Status | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return _status(self._ask("FileStatus", "GET", "GETFILESTATUS", path))
        return None

    def entries(self, folder: str) -> dict[str, int | None]:
        with suppress(FileNotFoundError, NotADirectoryError):
            children = self._ask("FileStatuses", "GET", "LISTSTATUS", folder)["FileStatus"]
            return {c["pathSuffix"]: _status(c).size for c in children if c["pathSuffix"]}
        return {}

    def read_range(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        size = sum(map(len, buffers))

        def attempt() -> None:
            try:
                reply = self.send("GET", "OPEN", path, offset=offset, length=size)
                with closing(Body(reply.raw)) as body:
                    if int(body.headers.get("Content-Length", size)) != size:
                        raise TransientError("its reply is not the range that was asked for")
                    if "html" in body.headers.get("Content-Type", ""):
                        raise TransientError("it answers with a web page")
                    body.fill(buffers)
            except (OSError, TransientError):
                found = self.send("GET", "GETFILESTATUS", path)
                if self._field("FileStatus", found, path)["length"] < offset + size:
                    raise EOFError from None
                raise

        self.retry(attempt, path)

    def create(self, path: str, size: int | None) -> Sink:
        return _Writer(self, path)

    def create_with(self, path: str, size: int | None, access: Access | None) -> Sink:
        return _Writer(self, path, access)

    def _set_owner(self, path: str, owner: Any, group: Any) -> None:
        query = {"group": group, **({"owner": owner} if owner else {})}
        self.retry(lambda: self.send("PUT", "SETOWNER", path, **query).close(), path)

    def _set_mode(self, path: str, access: Access) -> None:
        mode = f"{access.mode:o}"
        self.retry(lambda: self.send("PUT", "SETPERMISSION", path, permission=mode).close(), path)

    def prepare_replace(self, path: str, folder: str) -> None:
        if self.status(path):
            # Rename a missing file. A NameNode raises; a gateway, which never overwrites, does not.
            with suppress(FileNotFoundError):
                absent = f"{folder}/absent"
                self.retry(lambda: self._move(absent, f"{absent}.tmp", overwrite=True), path)
                raise no_overwrite_error(self.url(path), "this gateway")

    def _move(self, source: str, target: str, *, overwrite: bool) -> bool:
        """Send one RENAME request, and return whether it succeeded.

        Given `renameoptions`, a NameNode replies with an empty body or an error. An HttpFS gateway
        ignores that option, never overwrites, and replies only true or false.
        """
        option = "OVERWRITE" if overwrite else "NONE"
        reply = self.send("PUT", "RENAME", source, destination=target, renameoptions=option)
        return not _content(reply) or self._field("boolean", reply, source)

    def rename(self, source: str, target: str, *, overwrite: bool) -> None:
        sent = False

        def attempt() -> None:
            nonlocal sent
            resent, sent = sent, True
            try:
                if not self._move(source, target, overwrite=overwrite):
                    self.send("GET", "GETFILESTATUS", source).close()
                    if self.status(target):
                        raise FileExistsError(target)
                    raise OSError("the gateway did not move a file when asked to")
            except FileNotFoundError:
                if not resent:  # Otherwise the attempt whose reply was lost has moved it.
                    raise

        self.retry(attempt, target)
        if self.status(source):  # Success is an empty reply, which a gateway may send too.
            raise OSError("the server, or a gateway, did not move a file when asked to")

    def delete(self, path: str) -> None:
        self._ask("boolean", "DELETE", "DELETE", path, recursive="false")

    def delete_current(self, path: str, is_current: Callable[[], bool]) -> None:
        def request() -> None:
            self._field("boolean", self.send("DELETE", "DELETE", path, recursive="false"), path)

        self.retry(retries.repeated_only_if(is_current, request), path)

    def make_folders(self, path: str) -> None:
        self._ask("boolean", "PUT", "MKDIRS", path)

    def remove_folder(self, path: str) -> None:
        with suppress(OSError):
            self.delete(path)


def _content(reply: Any) -> bytes:
    try:
        return reply.content
    except OSError as error:
        raise no_answer(error) from None


def _json(reply: Any) -> Any:
    return json.loads(_content(reply))


def _status(record: Mapping[str, Any]) -> Status:
    size = None if record["type"] == "DIRECTORY" else record["length"]
    access = Access(int(record["permission"], 8) & 0o1777, record["owner"], record["group"])
    return Status(size, f"{record.get('fileId')}-{record['modificationTime']}", access)


class _Writer(Sink):
    """The first piece creates the file, and later pieces are appended. Each is safe to retry.

    CREATE never overwrites, or a request that arrived late would cut a committed file short.
    """

    def __init__(self, storage: WebHdfsStorage, path: str, access: Access | None = None) -> None:
        self._storage, self._path, self._access = storage, path, access
        self._backlog = Backlog()
        self._length = 0

    def append(self, buffers: Sequence[Buffer]) -> None:
        self._backlog.add(buffers)
        if self._backlog.size >= PIECE_BYTES:
            self._flush()

    def _flush(self) -> None:
        storage, path, start = self._storage, self._path, self._length
        self._length += self._backlog.size
        views = self._backlog.take(self._backlog.size)
        sent = False

        def attempt() -> None:
            nonlocal sent
            resent, sent = sent, True
            found = storage.status(path) if resent else None
            if not start and not found:
                private = {"permission": "600"} if self._access else {}
                try:
                    storage.send("PUT", "CREATE", path, views, overwrite="false", **private).close()
                except FileExistsError:
                    if resent:
                        raise TransientError("an earlier request has created the file") from None
                    raise
                return
            rest = Backlog()
            rest.add(views)
            arrived = min(rest.size, max(0, (found.size or 0) - start)) if found else 0
            # These bytes could also be an earlier piece, which has arrived a second time.
            if arrived and storage.open(path).read(start, arrived) != b"".join(rest.take(arrived)):
                raise OSError("a request arrived twice, and has damaged a new file")
            if rest.size:
                storage.send("POST", "APPEND", path, rest.take(rest.size)).close()

        storage.retry(attempt, path)

    def _length_on_server(self) -> int:
        status = self._storage.status(self._path)
        return (status and status.size) or 0

    def finish(self) -> None:
        if self._backlog.size or not self._length:
            self._flush()
        if self._length_on_server() != self._length:
            raise OSError("the server stored a file with the wrong length, or under another name")
        self._storage.set_access(self._path, self._access)

    def abort(self) -> None:
        self._backlog.clear()
