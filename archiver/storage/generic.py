"""The back end for every other file system that fsspec knows.

A file is written to a staging path, then moved with the file system's own `mv`. On an object
store it is copied instead, since objects appear atomically. If neither method can replace an
existing file, an overwrite is refused.
"""

from __future__ import annotations

import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import fsspec

from archiver.errors import MissingLibraryError, StorageError, UsageError, printable
from archiver.storage import retries
from archiver.storage.base import Buffer, Location, Sink, shown_url, split
from archiver.storage.renaming import RenamingStorage, Status, no_overwrite_error
from archiver.storage.retries import Retries, TransientError, no_answer

T = TypeVar("T")

_OBJECT_STORES = {"memory", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci"}
_ALWAYS_FLAT = {"memory", "oss", "oci"}
"""Object stores that never have real folders. Their `rmdir` removes buckets."""
_REVISION_KEYS = (
    *("ino", "generation", "etag", "ETag", "mtime", "created"),
    *("updated", "modify", "last_modified", "LastModified", "blob_id", "xet_hash"),
)
_PIECE_BYTES = 8 << 20
_COPY_SECONDS = 3600
_LISTINGS = 5

_locks: dict[tuple[int, type], threading.RLock] = {}


def locate(
    url: str, options: Mapping[str, Any], special: type[GenericStorage] | None = None
) -> Location:
    """Use `special` if the scheme is served by the library that it was written for."""
    scheme, shown = url.partition("://")[0].partition("::")[0], shown_url(url)
    try:
        cls = fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise MissingLibraryError(f"{shown}: {printable(error).rstrip('.')}.") from error
    except ValueError:
        raise UsageError(
            f"{shown}: no back end serves the scheme {scheme!r}. Check the URL, or install the "
            "fsspec package for that scheme."
        ) from None
    login = re.match(r"[^/]*//[^/:]*:([^/]+)@", url)
    secrets = [*_option_strings(options), *(login.groups() if login else ())]
    try:
        with _os_errors(secrets):
            if re.search(r"::[a-zA-Z][a-zA-Z0-9+.-]+://", url):
                system, path = fsspec.core.url_to_fs(url, **options)
            else:
                system = cls(**{**cls._get_kwargs_from_urls(url), **options})
                path = system._strip_protocol(url)
            path = path.rstrip("/") or "/"
    except (OSError, TransientError) as error:
        raise UsageError(
            f"{shown}: cannot connect ({error}). Check the URL and storage_options."
        ) from None
    if any(mark in url and mark not in path for mark in "#?") and not re.search(r"\?.*=", url):
        raise UsageError(
            f"{shown}: this file system would cut the name at its # or ?. Choose another name."
        )
    if not special or special.serves not in (base.__name__ for base in type(system).__mro__):
        special = GenericStorage
    return Location(special(system, url, path, secrets), path)


def _option_strings(options: Mapping[str, Any]) -> Iterator[str]:
    for value in options.values():
        if isinstance(value, Mapping):
            yield from _option_strings(value)
        elif isinstance(value, str) and len(value) > 3:
            yield value


@contextmanager
def _os_errors(secrets: Sequence[str]) -> Iterator[None]:
    """Convert any library's exceptions to OSError or TransientError, and redact secrets in them."""
    try:
        yield
    except (StorageError, TransientError):
        raise
    except (ConnectionError, TimeoutError) as error:
        raise no_answer(error) from None
    except Exception as error:
        text = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        for secret in secrets:
            text = text.replace(secret, "...")
        number = error.errno if isinstance(error, OSError) else None
        for cls, implied in _ERRNOS.items():
            number = implied if isinstance(error, cls) else number
        text = printable(re.sub(r"\?\S*=\S*", "", text), 400).rstrip(".")
        raise (OSError(number, text) if number else OSError(text)) from None


_ERRNOS = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    NotADirectoryError: errno.ENOTDIR,
    IsADirectoryError: errno.EISDIR,
    PermissionError: errno.EACCES,
}


class GenericStorage(RenamingStorage):
    threads = 4
    serves = ""
    """The name of the fsspec class that a subclass is written for."""

    def __init__(self, system: Any, url: str, path: str, secrets: Sequence[str]) -> None:
        self._systems, self._secrets = {os.getpid(): system}, secrets
        """By process. A child keeps its parent's, since freeing it could close the connection."""
        self._url, self._path = shown_url(url).rstrip("/"), path
        self._retries = Retries()
        self._scheme = url.partition("://")[0]
        self._is_object_store = self._scheme in _OBJECT_STORES
        self.shared = self._scheme != "memory"
        self._moves = self._is_object_store or type(system).mv is not fsspec.AbstractFileSystem.mv

    @property
    def _system(self) -> Any:
        """The file system of this process. Connections and event loops do not survive a fork."""
        if (process := os.getpid()) not in self._systems:
            assert self.reopen is not None
            reopened: Any = self.reopen()
            self._systems.setdefault(process, reopened._system)
        return self._systems[process]

    def url(self, path: str) -> str:
        if path.startswith(self._path):
            return self._url + printable(path[len(self._path) :])
        return f"{self._url.partition('://')[0]}://{printable(path)}"

    def _thread_lock(self) -> AbstractContextManager[Any]:
        """Return the lock to hold during a call. Only async file systems are thread-safe."""
        if self._system.async_impl:
            return nullcontext()
        return _locks.setdefault((os.getpid(), type(self._system)), threading.RLock())

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Surround each call of the library."""
        with self._thread_lock(), _os_errors(self._secrets):
            yield

    def _retry(self, function: Callable[[], T]) -> T:
        def attempt() -> T:
            with self._calling():
                return function()

        return self._retries.run(attempt, self._url, "the server")

    def once(self, function: Callable[..., T], *arguments: Any) -> T:
        """Make a call that cannot safely be repeated."""
        try:
            with self._calling():
                return function(*arguments)
        except TransientError as error:
            raise OSError(str(error)) from None

    def _attempt(self, method: str, path: str, **options: Any) -> Any:
        with self._calling():
            self._system.invalidate_cache()
            return getattr(self._system, method)(path, **options)

    def _call(self, method: str, path: str, **options: Any) -> Any:
        attempt = partial(self._attempt, method, path, **options)
        return self._retries.run(attempt, self._url, "the server")

    def status(self, path: str) -> Status | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            info = self._call("info", path)
            return Status(_size(info), repr([info.get(key) for key in _REVISION_KEYS]))
        return None

    def entries(self, folder: str) -> dict[str, int | None]:
        for _ in range(_LISTINGS):
            with suppress(FileNotFoundError, NotADirectoryError):
                children = self._call("ls", folder, detail=True)
                return {
                    split(child["name"].rstrip("/"))[1]: _size(child)
                    for child in children
                    if child["name"].strip("/") != folder.strip("/")
                }
            if self._is_absent(folder):
                return {}
        raise OSError("the folder is there, but the file system does not list it")

    def _is_absent(self, folder: str) -> bool:
        """Check a listing's "not found". Libraries also say it of a bucket, or of one child."""
        if not self._is_object_store:
            return self.kind(folder) != "folder"
        bucket = re.split(r"(?<=[^/])/", folder)[0]
        try:
            if self.shared and self.status(bucket) is None:
                raise self._no_such("bucket", bucket)
        except StorageError:
            raise
        except OSError:  # Credentials for the files need not cover the bucket itself.
            pass
        return True

    def _no_such(self, what: str, name: str) -> StorageError:
        return StorageError(
            f"{self._url}: there is no {what} {printable(name)!r} that these credentials can see. "
            "Check its name and storage_options, or create it."
        )

    def read_range(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        data = self._range(path, offset, offset + sum(map(len, buffers)))
        scatter(data, offset, buffers, lambda: self.open(path).size())

    def _range(self, path: str, start: int, end: int) -> bytes:
        return self._call("cat_file", path, start=start, end=end)

    def create(self, path: str, size: int | None) -> Sink:
        return Writer(self, self.once(self._system.open, path, "wb"))

    def prepare_replace(self, path: str, folder: str) -> None:
        if self.status(path) and not self._can_overwrite(folder):
            raise no_overwrite_error(self._url, "this file system")

    def _can_overwrite(self, folder: str) -> bool:
        if self._is_object_store or not self._moves:
            return self._is_object_store
        probe, moved = f"{folder}/probe.tmp", f"{folder}/moved.tmp"
        self._call("pipe_file", probe, value=b"new")
        self._call("pipe_file", moved, value=b"older")
        with suppress(OSError):
            self.once(self._system.mv, probe, moved)
        status = self.status(moved)
        self.delete_all([probe, moved])
        return status is not None and status.size == len(b"new")

    def rename(self, source: str, target: str, *, overwrite: bool) -> None:
        with self._thread_lock():
            if not (overwrite and self._moves) and self.status(target):
                raise FileExistsError(target)
            if self._is_object_store:  # Its `mv` would treat the names as glob patterns.
                self.once(self._system.cp_file, source, target)
                self._await_copy(source, target)
            elif self._moves:
                self.once(self._system.mv, source, target)
                if self.status(source):
                    raise OSError("the file system did not move a file when asked to")
                return
            else:
                self._copy_to_new(source, target)
            self.delete(source)

    def _await_copy(self, source: str, target: str) -> None:
        """adlfs only starts a copy. Until it ends, the target is empty and needs its source.

        If the target is missing, a reader has already consumed and deleted it.
        """
        deadline = time.monotonic() + _COPY_SECONDS
        while (found := self.status(target)) and not found.size and self.open(source).size():
            if time.monotonic() > deadline:
                raise OSError("the server did not finish copying the file into place")
            time.sleep(retries.FIRST_PAUSE_SECONDS)

    def _copy_to_new(self, source: str, target: str) -> None:
        file, sink = self.open(source), self.create(target, None)
        try:
            for start in range(0, file.size(), _PIECE_BYTES):
                sink.write(file.read(start, min(_PIECE_BYTES, file.size() - start)))
            sink.finish()
        except BaseException:
            sink.abort()
            self.delete(target)
            raise

    def delete(self, path: str) -> None:
        self.delete_current(path, lambda: True)

    def delete_current(self, path: str, is_current: Callable[[], bool]) -> None:
        attempt = retries.repeated_only_if(is_current, partial(self._attempt, "rm_file", path))
        try:
            self._retries.run(attempt, self._url, "the server")
        except OSError as error:  # Not every library has FileNotFoundError for a missing file.
            if not isinstance(error, FileNotFoundError) and self.status(path):
                raise

    def make_folder(self, path: str) -> list[str]:
        # An object store needs no folders, and its `makedirs` may create a bucket.
        return [] if self._is_object_store else super().make_folder(path)

    def make_folders(self, path: str) -> None:
        self._call("makedirs", path, exist_ok=True)

    def remove_folder(self, path: str) -> None:
        # A bucket with a hierarchical namespace has real folders, which outlive their files.
        is_bucket = self._is_object_store and "/" not in path.strip("/")
        if is_bucket or self._scheme in _ALWAYS_FLAT:
            return
        with suppress(OSError):
            if self.kind(path) == "folder" and not self.entries(path):
                self._remove_empty_folder(path)

    def _remove_empty_folder(self, path: str) -> None:
        self._call("rmdir", path)


def scatter(
    data: bytes, offset: int, buffers: Sequence[memoryview], file_size: Callable[[], int]
) -> None:
    """Copy the reply to a range request into its buffers.

    EOFError means that an archive is damaged, so it is raised only if the file really is too short.
    """
    rest, size = memoryview(data), sum(map(len, buffers))
    if len(rest) != size:
        if file_size() < offset + size:
            raise EOFError
        raise OSError(f"the server, or a gateway, sent {len(rest):,} bytes in place of {size:,}")
    for buffer in buffers:
        buffer[:], rest = rest[: len(buffer)], rest[len(buffer) :]


def _size(info: Mapping[str, Any]) -> int | None:
    return None if info["type"] == "directory" else int(info["size"])


class Writer(Sink):
    def __init__(self, storage: GenericStorage, file: Any) -> None:
        self._storage, self._file = storage, file

    def append(self, buffers: Sequence[Buffer]) -> None:
        self._storage.once(self._file.write, b"".join(buffers))  # A library may keep its argument.

    def finish(self) -> None:
        self._storage.once(self._file.close)

    def abort(self) -> None:
        with suppress(OSError):
            self.finish()
