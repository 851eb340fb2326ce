"""The back end for Azure's blobs. adlfs logs in and uploads; reads and deletes use its client.

adlfs takes any 404 for a missing file, whether a container is misspelt or a gateway has answered.
It also deletes with no condition, so a request that arrived late could delete a newer file.
"""

from __future__ import annotations

import errno
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from fsspec.asyn import sync

from archiver.storage import generic, retries
from archiver.storage.base import Location
from archiver.storage.renaming import Status
from archiver.storage.retries import TransientError, no_answer

T = TypeVar("T")


def locate(url: str, options: Mapping[str, Any]) -> Location:
    names_a_version = "versionid=" in url  # Only adlfs's own calls know of versions.
    return generic.locate(url, options, None if names_a_version else AzureStorage)


def _check_sender(reply: Any) -> None:
    response = reply.http_response
    if "x-ms-request-id" not in response.headers:
        raise TransientError(f"{response.status_code}, from something that is not Azure")


class AzureStorage(generic.GenericStorage):
    serves = "AzureBlobFileSystem"

    @property
    def _options(self) -> dict[str, Any]:
        """The client's arguments for one attempt. The user's own timeouts come first."""
        ours = {
            "connection_timeout": retries.CONNECT_SECONDS,
            "read_timeout": retries.SILENCE_SECONDS,
        }
        timeouts = ours | getattr(self._system, "_timeout_kwargs", {})
        return {"raw_response_hook": _check_sender, "retry_total": 0, **timeouts}

    def _request(self, path: str, send: Callable[[Any, str], Awaitable[T]]) -> T:
        """Run `send(container's client, blob's name)` on adlfs's event loop, with retries."""
        from azure.core import exceptions

        container, name, _ = self._system.split_path(path)

        async def attempt() -> T:
            try:
                return await send(self._system.service_client.get_container_client(container), name)
            except (
                exceptions.IncompleteReadError,
                exceptions.ServiceRequestError,
                exceptions.ServiceResponseError,
            ) as error:
                raise no_answer(error) from None
            except exceptions.HttpResponseError as error:
                raise self._translated(error, container) from None

        return self._retry(lambda: sync(self._system.loop, attempt))

    def _translated(self, error: Any, container: str) -> Exception:
        status = error.status_code
        code = error.response.headers.get("x-ms-error-code", "") if error.response else ""
        if code == "ContainerNotFound":
            return self._no_such("container", container)
        if code in ("BlobNotFound", "PathNotFound"):
            return FileNotFoundError(errno.ENOENT, "no such blob")
        if status == 412:
            return FileExistsError(errno.EEXIST, "the blob has been replaced")
        if status == 416:
            return OSError(errno.ERANGE, "the blob is too short")
        if status in retries.RETRIED_STATUSES:
            return TransientError(f"{status} {code}")
        if status in (401, 403):
            return PermissionError(errno.EACCES, f"the server answered {status} {code}")
        return error

    def _blob(self, path: str) -> Status | None:
        def send(client: Any, name: str) -> Any:
            return client.get_blob_client(name).get_blob_properties(**self._options)

        with suppress(FileNotFoundError):
            found = self._request(path, send)
            return Status(_size(found), found.etag)
        return None

    def status(self, path: str) -> Status | None:
        async def has_children(client: Any, name: str) -> bool:
            async for _ in client.list_blobs(_prefix(name), results_per_page=1, **self._options):
                return True
            return not name

        if "/" in path.strip("/") and (found := self._blob(path)):
            return found
        return Status(None, "") if self._request(path, has_children) else None

    def entries(self, folder: str) -> dict[str, int | None]:
        async def send(client: Any, name: str) -> dict[str, int | None]:
            children = client.walk_blobs(prefix := _prefix(name), ["metadata"], **self._options)
            found = {
                child.name[len(prefix) :].rstrip("/"): _size(child) async for child in children
            }
            return {name: size for name, size in found.items() if name}

        with suppress(FileNotFoundError):
            return self._request(folder, send)
        return {}

    def _range(self, path: str, start: int, end: int) -> bytes:
        async def send(client: Any, name: str) -> bytes:
            return await (
                await client.download_blob(name, start, end - start, **self._options)
            ).readall()

        try:
            return self._request(path, send)
        except OSError as error:
            if error.errno == errno.ERANGE:
                raise EOFError from None
            raise

    def delete(self, path: str) -> None:
        self._delete(path)

    def delete_current(self, path: str, is_current: Callable[[], bool]) -> None:
        from azure.core import MatchConditions

        if found := self._blob(path):
            self._delete(path, etag=found.revision, match_condition=MatchConditions.IfNotModified)

    def _remove_empty_folder(self, path: str) -> None:
        """With a hierarchical namespace, a folder is deleted as a blob, and only if it is empty."""
        self.delete_current(path, lambda: True)

    def _delete(self, path: str, **only: Any) -> None:
        with suppress(FileNotFoundError, FileExistsError):
            self._request(
                path, lambda client, name: client.delete_blob(name, **only, **self._options)
            )


def _prefix(name: str) -> str:
    return f"{name}/" if name else ""


def _size(found: Any) -> int | None:
    """Return None for a folder: a prefix in a listing, or a blob that is marked as a folder."""
    marks = {key.lower(): value for key, value in (found.get("metadata") or {}).items()}
    is_folder = "true" in (marks.get("hdi_isfolder"), marks.get("is_directory"))
    return None if is_folder else found.get("size")
