"""The back end that reads `http://` and `https://`. It sends only GET, as presigned URLs need."""

from __future__ import annotations

import errno
import os
import urllib.request
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NoReturn, TypeVar
from urllib.parse import unquote, urlsplit

import urllib3

from archiver.errors import StorageError, UsageError
from archiver.storage import retries
from archiver.storage.base import (
    DeniedError,
    Location,
    Source,
    Storage,
    WholeFile,
    check_option_names,
    shown_url,
)
from archiver.storage.pacing import pace_pools
from archiver.storage.ranges import Body, RangedSource
from archiver.storage.retries import Retries, TransientError, no_answer

T = TypeVar("T")

_ONLY_REDIRECTS = urllib3.Retry(total=None, connect=False, read=False, other=0, redirect=10)


def locate(url: str, options: Mapping[str, Any]) -> Location:
    check_option_names(options, ("headers",), shown_url(url))
    try:
        parts = urlsplit(url)
        headers = {"Accept-Encoding": "identity", **(options.get("headers") or {})}
        if not parts.hostname or parts.port == 0:
            raise ValueError
    except (TypeError, ValueError):
        raise UsageError(
            f"{shown_url(url)}: the URL or its headers are not valid. Check them."
        ) from None
    path = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return Location(HttpStorage(path, parts.query, {**_login(url, "basic_auth"), **headers}), path)


def _login(url: str, header: str) -> dict[str, str]:
    """Return the basic authentication header for the user and password in a URL, if any."""
    parts = urlsplit(url)
    if not parts.username:
        return {}
    login: dict[str, Any] = {header: unquote(f"{parts.username}:{parts.password or ''}")}
    return urllib3.make_headers(**login)


@lru_cache(8)
def _pool(proxy: str | None, process: int) -> urllib3.PoolManager:
    if not proxy:
        manager = urllib3.PoolManager(maxsize=HttpStorage.threads)
    else:
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        login = _login(proxy, "proxy_basic_auth")
        manager = urllib3.ProxyManager(proxy, proxy_headers=login, maxsize=HttpStorage.threads)
    pace_pools(manager)
    return manager


class HttpStorage(Storage):
    """A path is a URL without its query string, which is added to every request."""

    threads = 8

    def __init__(self, url: str, query: str, headers: dict[str, str]) -> None:
        self._url, self._headers = shown_url(url), headers
        self._query = f"?{query}" if query else ""
        self._retries = Retries()
        parts = urlsplit(url)
        direct = urllib.request.proxy_bypass(parts.netloc)
        self._proxy = None if direct else urllib.request.getproxies().get(parts.scheme)

    def url(self, path: str) -> str:
        return shown_url(path)

    def entries(self, folder: str) -> dict[str, int | None]:
        return {}

    def read(self, path: str, limit: int) -> WholeFile:
        return _Resource(self, path, allow_html=False).whole(limit)

    def open(self, path: str) -> Source:
        return _Resource(self, path, allow_html=True)

    def _read_only(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UsageError(
            f"{self._url}: an HTTP URL can only be read, not written or listed. Use the store's "
            "own URL, such as s3://bucket/key."
        )

    kind = create = replace = delete = _read_only

    def retry(self, request: Callable[[], T]) -> T:
        return self._retries.run(request, self._url, "the server")

    def get(self, path: str, span: str | None) -> Body:
        try:
            reply = _pool(self._proxy, os.getpid()).request(
                "GET",
                path + self._query,
                headers={**self._headers, **({"Range": span} if span else {})},
                retries=_ONLY_REDIRECTS,
                timeout=urllib3.Timeout(None, retries.CONNECT_SECONDS, retries.SILENCE_SECONDS),
                preload_content=False,
                decode_content=False,
            )
        except (urllib3.exceptions.HTTPError, OSError) as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                raise no_answer(error) from None
            raise StorageError(
                f"{self._url}: the server's certificate is not trusted. Name its authority's "
                "file in SSL_CERT_FILE."
            ) from None
        body = Body(reply)
        if reply.status in (200, 206):
            return body
        body.close()
        raise self._status_error(reply.status)

    def _status_error(self, status: int) -> Exception:
        if status in retries.RETRIED_STATUSES:
            return TransientError(str(status))
        if status in (404, 410):
            return FileNotFoundError(errno.ENOENT, "not found")
        if status == 416:
            return EOFError()
        if status in (400, 401, 403):  # Servers differ in the status for a bad signature.
            return DeniedError(
                f"{self._url}: access denied. If the URL is signed, it may have expired."
            )
        return StorageError(f"{self._url}: the server answered {status}. Check the URL.")


class _Resource(RangedSource):
    def __init__(self, storage: HttpStorage, path: str, *, allow_html: bool) -> None:
        super().__init__(storage.url(path))
        self._storage, self._path, self._allow_html = storage, path, allow_html

    def retry(self, request: Callable[[], T]) -> T:
        return self._storage.retry(request)

    def get(self, span: str | None) -> Body:
        body = self._storage.get(self._path, span)
        # Many sites answer any unknown path with an HTML page, which cannot be a manifest.
        if not self._allow_html and body.headers.get("Content-Type", "").startswith("text/html"):
            body.close()
            raise FileNotFoundError(errno.ENOENT, "not found")
        return body
