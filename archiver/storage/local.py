"""The back end for disks and mounted file systems."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

from archiver.errors import AccessError, PathInUseError
from archiver.storage import system
from archiver.storage.base import (
    Access,
    Buffer,
    Job,
    Location,
    Sink,
    Source,
    Storage,
    WholeFile,
    conflict_error,
    split,
)

_MAX_BUFFERS = 1024  # IOV_MAX
_MAX_CALL_BYTES = 32 << 20  # macOS refuses a read or a write of 2 GiB or more.
_SPARE_DESCRIPTORS = 16
_PREALLOCATE_FROM_BYTES = 1 << 20
_BACKGROUND_DELETE_BYTES = 16 << 20
_WINDOWS_RETRY_SECONDS = (0.01, 0.03, 0.1, 0.3, 0.6)
_ACL = "system.posix_acl_access"
_UNSUPPORTED = {errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EPERM, errno.EINVAL}
"""The errors that network and bucket mounts return for a system call that they do not support."""


class LocalStorage(Storage):
    threads = min(8, max(2, os.cpu_count() or 1))  # Copying through the page cache takes a core.
    remote = False
    maps = True

    def __init__(self, *, durable: bool = True) -> None:
        self._durable = durable
        self._renames = self._seeks = True
        self._kernel = ""

    @property
    def lock_scope(self) -> str:  # type: ignore[override]
        self._kernel = self._kernel or system.kernel_identity()  # Only a writer needs it.
        return self._kernel

    def url(self, path: str) -> str:
        return path

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        try:
            return "folder" if stat.S_ISDIR(os.stat(path).st_mode) else "file"
        except (FileNotFoundError, NotADirectoryError):
            return None

    def entries(self, folder: str) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as children:
            for child in children:
                with suppress(FileNotFoundError):  # Another writer may be cleaning up.
                    is_folder = child.is_dir(follow_symlinks=False)
                    size = None if is_folder else child.stat(follow_symlinks=False).st_size
                    found[child.name] = size
        return found

    def read(self, path: str, limit: int) -> WholeFile:
        source = self.open(path)
        try:
            return WholeFile(bytes(source.read(0, min(source.size(), limit + 1))))
        finally:
            source.close()

    def open(self, path: str) -> Source:
        return _FileSource(path)

    def create(self, path: str, size: int | None) -> Sink:
        return _FileSink(path, size, self._durable)

    def create_with(self, path: str, size: int | None, access: Access | None) -> Sink:
        return self._create(path, size, access) if access else self.create(path, size)

    def _create(self, path: str, size: int | None, access: Access | None) -> _FileSink:
        # It starts private: whoever opens a file while it is empty can read all that comes later.
        sink = _FileSink(path, size, self._durable, 0o600 if access else 0o666)
        self._set_access_or_abort(sink, path, access)
        return sink

    def access(self, path: str) -> Access | None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        acl = None
        with suppress(OSError, AttributeError):  # It has none, or this is not Linux.
            acl = os.getxattr(path, _ACL)
        kept_bits = 0o3777 if stat.S_ISDIR(status.st_mode) else 0o777
        return Access(status.st_mode & kept_bits, status.st_uid, status.st_gid, acl)

    def _set_owner(self, path: str, owner: Any, group: Any) -> None:
        status = os.stat(path)
        if owner not in (None, status.st_uid) or group != status.st_gid:
            try:
                os.chown(path, -1 if owner is None else owner, group)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                raise PermissionError(error.errno, error.strerror) from None

    def _set_mode(self, path: str, access: Access) -> None:
        try:
            if access.acl:
                os.setxattr(path, _ACL, access.acl)
            else:
                with suppress(OSError, AttributeError):  # It may have inherited one.
                    os.removexattr(path, _ACL)
            os.chmod(path, access.mode)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise

    def replace(
        self, path: str, staging: str, *, create_only: bool = False, revision: str | None = None
    ) -> Sink:
        sink = self._create(staging, None, self.access(path))
        sink.then = lambda: self._move(staging, path, create_only, revision)
        sink.patches = self._seeks
        return sink

    def _move(self, staging: str, path: str, create_only: bool, revision: str | None) -> None:
        self.sync(staging)
        if revision and not (os.path.exists(path) and _revision(os.stat(path)) == revision):
            raise conflict_error(path)
        try:
            if not self._renames:
                self._copy_to_new(staging, path)
            elif create_only:
                _link_or_rename_new(staging, path)
            else:
                _replace(staging, path)
        except FileExistsError:
            raise conflict_error(path) from None
        self.delete(staging)

    def _copy_to_new(self, staging: str, path: str) -> None:
        # Mounts without rename are buckets, where a file appears only when it is closed.
        with open(staging, "rb") as source, open(path, "xb") as target:
            try:
                shutil.copyfileobj(source, target, 1 << 20)
                target.flush()
            except BaseException:
                self.delete(path)
                raise
        self.sync(path)

    def prepare_replace(self, path: str, folder: str) -> None:
        exists = os.path.exists(path)
        if exists and not os.access(path, os.W_OK) and not os.stat(path).st_mode & 0o222:
            raise PermissionError(errno.EACCES, "it is marked read-only")
        probe, moved = f"{folder}/probe.tmp", f"{folder}/moved.tmp"
        open(probe, "xb", buffering=0).close()
        try:
            os.replace(probe, moved)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            self._renames = False
        self.delete(moved if self._renames else probe)
        # Mounts without rename allow only sequential writes too.
        self._seeks = self._renames and self._can_write_out_of_order(probe)
        self.writes_anywhere = self._seeks and hasattr(os, "pwrite")
        if exists and not self._renames:
            raise PathInUseError(
                f"{path}: this file system cannot rename, so an overwrite could not be made "
                "safe. Dump to a new path, or use the bucket's own URL."
            )

    def _can_write_out_of_order(self, probe: str) -> bool:
        """Some mounts only append, such as DBFS. They may not say so until the file is closed."""
        try:
            with open(probe, "xb", buffering=0) as file:
                for offset in (1, 0):
                    file.seek(offset)
                    file.write(b"\0")
        except OSError:
            return False
        finally:
            self.delete(probe)
        return True

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def delete_current(self, path: str, is_current: Callable[[], bool]) -> None:
        """Delete a file. If it is large, a background thread frees its disk space.

        Freeing can take longer than reading the file. It happens at the last close, so the file is
        held open while it is unlinked, and the thread closes it.
        """
        held = None
        with suppress(OSError):
            if os.name == "posix" and os.path.getsize(path) >= _BACKGROUND_DELETE_BYTES:
                held = self.open(path)
        try:
            self.delete(path)
        finally:
            if held:
                try:
                    threading.Thread(target=held.close, name="archiver", daemon=True).start()
                except RuntimeError:  # The interpreter is exiting.
                    held.close()

    def copies_from(self, other: Storage) -> bool:
        return isinstance(other, LocalStorage)

    def copy(self, source: Location, path: str, size: int, revision: str | None) -> str | None:
        if not self.copies_from(source.storage):
            return None
        try:
            os.link(source.path, path, follow_symlinks=False)
        except (OSError, NotImplementedError):
            return None
        status = os.lstat(path)
        found = _revision(status)
        if stat.S_ISREG(status.st_mode) and status.st_size == size and revision in (None, found):
            return found
        self.delete(path)
        return None

    def make_folder(self, path: str) -> list[str]:
        missing = []
        while not os.path.isdir(path) and path not in missing:
            missing.append(path)
            path = split(path)[0]
        made: list[str] = []
        try:
            for folder in reversed(missing):
                made.append(folder)
                with suppress(FileExistsError):
                    os.mkdir(folder)
        except BaseException:
            for folder in reversed(made):
                self.remove_folder(folder)
            raise
        return made

    def remove_folder(self, path: str) -> None:
        with suppress(OSError):
            os.rmdir(path)

    def lock(self, folder: str) -> Job | None:
        if sys.platform == "win32":
            return None
        import fcntl

        fd = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.stat(folder)  # The last holder may have removed it.
        except BaseException as error:
            os.close(fd)
            if isinstance(error, BlockingIOError | FileNotFoundError):
                raise
            if isinstance(error, OSError):
                return None
            raise

        def unlock() -> None:
            with suppress(OSError):  # After only a close, forked children would still hold it.
                fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)

        return unlock

    def sync(self, path: str, *, flush: bool = True) -> None:
        if not self._durable:
            return
        is_folder = os.path.isdir(path)
        try:
            fd = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        except PermissionError:
            if is_folder:  # Windows, or a folder that we may write to but not list.
                return
            raise
        try:
            (system.full_sync if flush else os.fsync)(fd)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        finally:
            os.close(fd)


def _revision(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def _replace(staging: str, path: str) -> None:
    """Call `os.replace`, with retries on Windows.

    Windows cannot replace an open file, and a reader or a virus scanner may have it open briefly.
    """
    for pause in (*_WINDOWS_RETRY_SECONDS, None):
        try:
            return os.replace(staging, path)
        except PermissionError as error:
            if getattr(error, "winerror", None) is None:
                raise
            if pause is None:
                raise AccessError(
                    f"{path}: Windows cannot replace this file, so it was left as it is. Close "
                    "whatever has it open or mapped, or check the permissions."
                ) from error
            time.sleep(pause)


def _link_or_rename_new(staging: str, path: str) -> None:
    try:
        os.link(staging, path)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        # Without hard links, first claim the name with an empty file, then replace that file.
        # A reader may see the empty file, but two writers can never both succeed.
        open(path, "xb").close()
        os.replace(staging, path)


def _transfer(call: Callable[[list[Buffer], int], int], buffers: Sequence[Buffer]) -> int:
    """Repeat a vectored call, which may stop anywhere, until all buffers are done."""
    pending = [buffer for buffer in buffers if len(buffer)]
    first = total = 0
    while first < len(pending):
        some = pending[first : first + _MAX_BUFFERS]
        if sum(map(len, some)) > _MAX_CALL_BYTES:
            some = [memoryview(some[0])[:_MAX_CALL_BYTES]]
        count = call(some, total)
        if not count:
            raise EOFError
        total += count
        while count and count >= len(pending[first]):
            count -= len(pending[first])
            first += 1
        if count:
            pending[first] = memoryview(pending[first])[count:]
    return total


class _FileSource(Source):
    def __init__(self, path: str) -> None:
        # O_NONBLOCK: a FIFO that poses as a part must not hang the reader.
        flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
        is_file = False
        with suppress(NotADirectoryError):  # Not `isfile`, which takes any failure for "missing".
            is_file = stat.S_ISREG(os.stat(path).st_mode)
        if not is_file:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        self._file = open(os.open(path, flags), "rb", buffering=0)  # noqa: SIM115
        status = os.fstat(self._file.fileno())
        self._size, self.revision = status.st_size, _revision(status)
        self._seeking = threading.Lock()

    def size(self) -> int:
        return self._size

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if len(buffers) != 1 or not system.fill_in_blocks(
            buffers[0], offset, lambda start, block: self._read(start, [block])
        ):
            self._read(offset, buffers)

    def _read(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if hasattr(os, "preadv"):
            fd = self._file.fileno()
            _transfer(lambda some, done: os.preadv(fd, some, offset + done), buffers)
            return
        with self._seeking:
            self._file.seek(offset)
            _transfer(lambda some, _: self._file.readinto(some[0]) or 0, buffers)

    def map(self, offset: int, size: int) -> memoryview:
        if offset + size > self._size:  # Touching such a page would kill the process.
            raise EOFError
        return system.map_private(self._file.fileno(), offset, size)

    def can_stay_open(self) -> bool:
        # A new descriptor gets the lowest free number, so at least that many are in use.
        return self._file.fileno() + _SPARE_DESCRIPTORS < system.open_file_limit() // 2

    def close(self) -> None:
        self._file.close()


class _FileSink(Sink):
    """Writes sequentially: file systems allow only one buffered write per file at a time anyway."""

    def __init__(self, path: str, size: int | None, durable: bool, mode: int = 0o666) -> None:
        self._file = open(path, "xb", 0, opener=lambda at, how: os.open(at, how, mode))  # noqa: SIM115
        self._durable = durable
        self.then: Job | None = None
        self._length = 0
        if size and size >= _PREALLOCATE_FROM_BYTES:
            system.preallocate(self._file.fileno(), size)

    def append(self, buffers: Sequence[Buffer]) -> Job | None:
        fd, offset = self._file.fileno(), self._length
        if hasattr(os, "writev"):
            size = _transfer(lambda some, _: os.writev(fd, some), buffers)
        else:
            size = _transfer(lambda some, _: os.write(fd, some[0]), buffers)
        self._length += size
        if self._durable and size >= _PREALLOCATE_FROM_BYTES:
            return lambda: system.start_writeback(fd, offset, size)
        return None

    def skip(self, size: int) -> Callable[[int, Buffer], None]:
        start = self._length
        self._length += size
        self._file.seek(self._length)

        def write(offset: int, data: Buffer) -> None:
            fd = self._file.fileno()  # It raises after an abort, when the number may be reused.
            _transfer(lambda some, done: os.pwrite(fd, some[0], start + offset + done), [data])
            if self._durable and offset + len(data) == size:
                system.start_writeback(fd, start, size)

        return write

    def patch(self, offset: int, data: bytes) -> None:
        self._file.seek(offset)
        _transfer(lambda some, _: self._file.write(some[0]), [data])
        self._file.seek(self._length)

    def finish(self) -> None:
        self.revision = _revision(os.fstat(self._file.fileno()))
        self._file.close()
        if self.then:
            self.then()

    def abort(self) -> None:
        with suppress(OSError):
            self._file.close()
