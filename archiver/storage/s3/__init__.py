"""The back end for Amazon S3 and the servers that speak its protocol. Paths are `bucket/key`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeVar

from archiver.errors import UsageError, printable
from archiver.storage.base import (
    AbandonedUpload,
    Buffer,
    ColdStorageError,
    DeniedError,
    Location,
    Sink,
    Source,
    Storage,
    WholeFile,
    shown_url,
)
from archiver.storage.ranges import Body, RangedSource
from archiver.storage.retries import repeated_only_if
from archiver.storage.s3.client import DIRECTORY_BUCKET, Client, RejectedError
from archiver.storage.s3.upload import Upload, abort_upload, etag_of

T = TypeVar("T")


def locate(url: str, options: Mapping[str, Any]) -> Location:
    scheme, _, path = url.partition("://")
    path, bucket = path.rstrip("/"), path.partition("/")[0]
    if "@" in bucket or ":" in bucket or re.search(r"\?.*=", path):
        raise UsageError(
            f"{shown_url(url)}: an S3 URL is s3://bucket/key, with no credentials, port or query "
            "string. Pass those in storage_options."
        )
    if not bucket:
        raise UsageError(f"{shown_url(url)}: the URL names no bucket. Use s3://bucket/key.")
    return Location(S3Storage(scheme, Client(printable(url.rstrip("/"), 2000), options)), path)


class S3Storage(Storage):
    stages = False
    deletes_at_once = 1000

    def __init__(self, scheme: str, client: Client) -> None:
        self._scheme, self._client = scheme, client
        self.requests_per_thread = min(4, -(-client.concurrency // 8))
        self.threads = client.concurrency // self.requests_per_thread

    def url(self, path: str) -> str:
        return printable(f"{self._scheme}://{path}", 2000)

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        # A key and a prefix can share a name. The prefix comes first, as it does for a reader.
        bucket, prefix = _as_prefix(path)
        pages = self._client.pages("ListObjectsV2", bucket, Prefix=prefix, MaxKeys=1)
        if any(page.get("Contents") for page in pages) or not prefix:
            return "folder"
        return None if self._client.retry(partial(self._client.look, path)) is None else "file"

    def entries(self, folder: str) -> dict[str, int | None]:
        bucket, prefix = _as_prefix(folder)
        found: dict[str, int | None] = {}
        for page in self._client.pages("ListObjectsV2", bucket, Prefix=prefix, Delimiter="/"):
            for file in page.get("Contents", ()):
                found[file["Key"][len(prefix) :]] = file["Size"]
            for child in page.get("CommonPrefixes", ()):
                found[child["Prefix"][len(prefix) : -1]] = None
        found.pop("", None)  # The marker that a console makes for an empty folder.
        return found

    def read(self, path: str, limit: int) -> WholeFile:
        return _Object(self._client, path).whole(limit)

    def open(self, path: str) -> Source:
        return _Object(self._client, path)

    def create(self, path: str, size: int | None) -> Sink:
        return Upload(self._client, path, size)

    def replace(
        self, path: str, staging: str, *, create_only: bool = False, revision: str | None = None
    ) -> Sink:
        options: Any = {"create_only": create_only, "revision": revision}
        return Upload(self._client, path, None, **options, replaces=not (create_only or revision))

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._client.call("DeleteObject", path)

    def delete_current(self, path: str, is_current: Callable[[], bool]) -> None:
        client = self._client

        def holds_the_same() -> bool:
            return (client.look(path) or {}).get("ETag") == etag if etag else is_current()

        def request() -> None:
            try:
                client.send_if({"IfMatch": etag} if etag else {}, "DeleteObject", path)
            except RejectedError:
                if not etag:
                    raise
                if holds_the_same():  # Then it is the condition that the server refuses.
                    client.send("DeleteObject", path)

        found: dict[str, Any] | None = {}
        with suppress(DeniedError):
            found = client.retry(partial(client.look, path))
        if found is not None:
            etag = found.get("ETag")
            with suppress(FileNotFoundError):
                client.retry(repeated_only_if(holds_the_same, request))

    def delete_all(self, paths: Sequence[str]) -> None:
        bucket = paths[0].partition("/")[0]
        keys = [{"Key": path.partition("/")[2]} for path in paths]
        try:
            reply = self._client.call(
                "DeleteObjects", bucket, Delete={"Objects": keys, "Quiet": True}
            )
        except RejectedError:  # Some servers lack the request, or want a checksum of another kind.
            super().delete_all(paths)
            return
        super().delete_all([f"{bucket}/{error['Key']}" for error in reply.get("Errors", ())])

    def copies_from(self, other: Storage) -> bool:
        if not isinstance(other, S3Storage):
            return False
        ours, theirs = self._client, other._client
        return ours.endpoint == theirs.endpoint or (ours.is_amazon and theirs.is_amazon)

    def copy(self, source: Location, path: str, size: int, revision: str | None) -> str | None:
        return self._copy(source, Upload(self._client, path, size), revision)

    def copy_over(self, source: Location, path: str, size: int, revision: str | None) -> bool:
        upload = Upload(self._client, path, size, replaces=True)
        return self._copy(source, upload, revision) is not None

    def _copy(self, source: Location, upload: Upload, revision: str | None) -> str | None:
        if not self.copies_from(source.storage):
            return None
        assert isinstance(source.storage, S3Storage)
        bucket, _, key = source.path.partition("/")
        try:
            upload.copy(
                CopySource={"Bucket": bucket, "Key": key},
                **({"CopySourceIfMatch": revision} if revision else {}),
                **source.storage._client.customer_key("CopySource"),
            )
        except (ColdStorageError, DeniedError, FileNotFoundError, RejectedError):
            return None
        finally:
            upload.abort()
        return upload.revision or ""

    def revision_of(self, content: Iterable[Sequence[Buffer]], size: int) -> str:
        return etag_of(content, size)

    def abandoned_uploads(self, path: str) -> list[AbandonedUpload]:
        bucket, _, key = path.partition("/")
        inside = _as_prefix(path)[1]
        # MinIO takes a prefix for a whole key, and lists more only when there is none.
        prefixes = [key] if self._client.is_amazon else [*dict.fromkeys((key, ""))]
        if bucket.endswith(DIRECTORY_BUCKET):
            prefixes = [key[: key.rfind("/") + 1]]
        uploads = {
            (upload["Key"], upload["UploadId"]): upload["Initiated"]
            for prefix in prefixes
            for page in self._client.pages("ListMultipartUploads", bucket, Prefix=prefix)
            for upload in page.get("Uploads", ())
            if upload["Key"] == key or upload["Key"].startswith(inside)
        }
        return [
            AbandonedUpload(
                name=f"{bucket}/{name}",
                started=started,
                abort=partial(abort_upload, self._client, f"{bucket}/{name}", upload_id),
            )
            for (name, upload_id), started in sorted(uploads.items())
        ]


def _as_prefix(folder: str) -> tuple[str, str]:
    """Return a folder's bucket and prefix. The slash keeps `run1` apart from `run10`."""
    bucket, _, key = folder.partition("/")
    return bucket, f"{key}/" if key else ""


class _Object(RangedSource):
    def __init__(self, client: Client, path: str) -> None:
        super().__init__(client.url)
        self._client, self._path = client, path

    def retry(self, request: Callable[[], T]) -> T:
        return self._client.retry(request)

    def get(self, span: str | None) -> Body:
        if "/" not in self._path:
            raise FileNotFoundError(self._path)
        try:
            reply = self._client.get(self._path, **({"Range": span} if span else {}))
        except RejectedError as error:
            if error.status == 416:
                raise EOFError from None
            raise
        return Body(reply["Body"].__enter__())  # That is how boto3 hands out urllib3's response.
