"""Time out an HTTP reply that arrives too slowly.

A socket's timeout starts again with every byte, so alone it never ends a reply that trickles in.
Only replies to GET are checked: S3 sends spaces, slowly, for as long as a copy or a commit runs.
"""

from __future__ import annotations

import socket
import time
from functools import cache
from typing import Any

from archiver.storage import retries


class _PacedSocket(socket.SocketIO):
    _waited, _received = 0.0, 0

    def readinto(self, buffer: Any) -> int | None:
        if self._waited > retries.SILENCE_SECONDS:
            raise TimeoutError("the reply came too slowly")
        start, count = time.monotonic(), super().readinto(buffer)
        self._waited += time.monotonic() - start
        self._received += count or 0
        if self._received >= retries.LEAST_BYTES:
            self._waited, self._received = 0.0, 0
        return count


def pace(response: Any) -> Any:
    """Check the speed of what an `http.client` response has yet to read. Return the response."""
    raw = getattr(getattr(response, "fp", None), "raw", None)
    if type(raw) is socket.SocketIO:
        raw.__class__ = _PacedSocket
    return response


def pace_pools(manager: Any) -> None:
    """Check the speed of headers and bodies on the new connections of a urllib3 pool manager."""
    pools = manager.pool_classes_by_scheme
    manager.pool_classes_by_scheme = {scheme: _paced(pool) for scheme, pool in pools.items()}


@cache
def _paced(pool: Any) -> type:
    class Connection(pool.ConnectionCls):
        response_class: Any

        def getresponse(self) -> Any:
            def paced(*arguments: Any, **options: Any) -> Any:
                return pace(plain(*arguments, **options))

            plain = self.response_class
            if self._method == "GET":
                self.response_class = paced
            try:
                return super().getresponse()
            finally:
                if self.response_class is paced:  # botocore changes it too.
                    self.response_class = plain

    return type(pool.__name__, (pool,), {"ConnectionCls": Connection})
