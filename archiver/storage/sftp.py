"""The back end for `sftp://`: fsspec's, with a connection that is opened again when it is lost.

fsspec keeps one connection for the life of the process, and servers close idle ones.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from archiver.storage import generic
from archiver.storage.base import Buffer, Location, Sink
from archiver.storage.retries import NoAnswerError


def locate(url: str, options: Mapping[str, Any]) -> Location:
    return generic.locate(url, options, SftpStorage)


class SftpStorage(generic.GenericStorage):
    serves = "SFTPFileSystem"

    def _is_closed(self) -> bool:
        channel = self._system.ftp.get_channel()
        return channel.closed or channel.eof_received or not channel.get_transport().is_active()

    @contextmanager
    def _calling(self) -> Iterator[None]:
        from paramiko import SSHException

        with super()._calling():
            if self._is_closed():
                self._system.client.close()
                self._system._connect()
            try:
                yield
            except Exception as error:
                is_lost = isinstance(error, ConnectionError | EOFError | SSHException)
                if not is_lost and not self._is_closed():
                    raise
                self._system.client.close()
                raise NoAnswerError("the connection was closed") from None

    def create(self, path: str, size: int | None) -> Sink:
        file = self.once(self._system.open, path, "wb")
        file.set_pipelined(True)  # Or it would wait for a reply to each 32 KiB.
        return _Writer(self, file, path)


class _Writer(generic.Writer):
    """paramiko's `close` hides a lost connection, so the file's length is checked after it."""

    def __init__(self, storage: SftpStorage, file: Any, path: str) -> None:
        super().__init__(storage, file)
        self._path, self._length = path, 0

    def append(self, buffers: Sequence[Buffer]) -> None:
        self._length += sum(map(len, buffers))
        super().append(buffers)

    def finish(self) -> None:
        super().finish()
        status = self._storage.status(self._path)
        if status is None or status.size != self._length:
            raise OSError("a file did not arrive whole")
