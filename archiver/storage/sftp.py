"""The back end for `sftp://`: fsspec's, with a timeout, and a new connection when one is lost.

fsspec keeps one connection for the life of the process, and servers close idle ones.
"""

from __future__ import annotations

import errno
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from archiver.errors import printable
from archiver.storage import generic, retries
from archiver.storage.base import Buffer, Location, Sink
from archiver.storage.retries import NoAnswerError, no_answer

_PIECE_BYTES = 256 << 10
"""paramiko copies the rest of its argument for each 32 KiB that it sends."""


def locate(url: str, options: Mapping[str, Any]) -> Location:
    return generic.locate(url, options, SftpStorage)


class SftpStorage(generic.GenericStorage):
    serves = "SFTPFileSystem"

    def _is_closed(self) -> bool:
        channel = self._system.ftp.get_channel()
        return channel.closed or channel.eof_received or not channel.get_transport().is_active()

    def _reconnect(self) -> None:
        from paramiko import AuthenticationException, BadHostKeyException, SSHException

        self._system.client.close()
        try:
            self._system._connect()
        except (AuthenticationException, BadHostKeyException, FileNotFoundError) as error:
            # A missing key file must not be taken for a missing file on the server.
            cause = f"cannot connect again ({printable(error, 200)})"
            raise PermissionError(errno.EACCES, cause) from None
        except (OSError, EOFError, SSHException) as error:
            raise no_answer(error) from None

    @contextmanager
    def _calling(self) -> Iterator[None]:
        from paramiko import SSHException

        with super()._calling():
            if self._is_closed():
                self._reconnect()
            channel = self._system.ftp.get_channel()
            theirs = channel.gettimeout()  # The user's own code may share this connection.
            channel.settimeout(theirs or retries.SILENCE_SECONDS)
            try:
                yield
            except Exception as error:
                is_silent = isinstance(error, TimeoutError)
                is_lost = isinstance(error, ConnectionError | EOFError | SSHException)
                if not (is_silent or is_lost or self._is_closed()):
                    raise
                self._system.client.close()
                cause = "timed out" if is_silent else "the connection was closed"
                raise NoAnswerError(cause) from None
            finally:
                channel.settimeout(theirs)

    def create(self, path: str, size: int | None) -> Sink:
        return _Writer(self, self.once(self._system.open, path, "wb"), path)


class _Writer(generic.Writer):
    """paramiko's `close` hides a lost connection, so the file's length is checked after it."""

    def __init__(self, storage: SftpStorage, file: Any, path: str) -> None:
        super().__init__(storage, file)
        self._path, self._length = path, 0

    def append(self, buffers: Sequence[Buffer]) -> None:
        if data := b"".join(buffers):
            self._length += len(data)
            self._storage.once(self._write, data)

    def _write(self, data: bytes) -> None:
        """Send the data without waiting for each reply, and then check all the replies.

        paramiko discards a reply that is still due when another call is made, even if it reports
        an error. A write that is not pipelined makes it read all earlier replies first.
        """
        file, last = self._file, len(data) - 1
        file.set_pipelined(True)
        for start in range(0, last, _PIECE_BYTES):
            file.write(data[start : min(start + _PIECE_BYTES, last)])
        file.set_pipelined(False)
        file.write(data[last:])
        file.flush()

    def finish(self) -> None:
        super().finish()
        status = self._storage.status(self._path)
        if status is None or status.size != self._length:
            raise OSError("the server did not store all of a file")
