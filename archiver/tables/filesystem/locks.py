"""File locks, which the operating system releases when their holder dies."""

from __future__ import annotations

import os
import sys
from contextlib import suppress


class FileLock:
    """An exclusive lock against other processes and threads, held from creation until `close`.

    The holder may delete the file. Raises BlockingIOError if the lock is taken and `wait` is false,
    and FileNotFoundError if the file's folder is gone.
    """

    def __init__(self, path: str, *, wait: bool = True) -> None:
        while True:
            self.fd = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
            try:
                _lock(self.fd, wait)
                with suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(self.fd), os.stat(path)):
                        return
            except BaseException:
                os.close(self.fd)
                raise
            os.close(self.fd)

    def close(self) -> None:
        with suppress(OSError):  # After only a close, forked children would still hold the lock.
            _unlock(self.fd)
        os.close(self.fd)


if sys.platform == "win32":
    import msvcrt
    import time

    def _lock(fd: int, wait: bool) -> None:
        while True:
            try:
                return msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
            except PermissionError:
                if not wait:
                    raise BlockingIOError from None
            time.sleep(0.005)

    def _unlock(fd: int) -> None:
        os.lseek(fd, 0, os.SEEK_SET)
        msvcrt.locking(fd, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _lock(fd: int, wait: bool) -> None:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))

    def _unlock(fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_UN)
