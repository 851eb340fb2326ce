"""Write one object: in one request, or in equal pieces that are uploaded in parallel.

Invariant: when the reply to the request that completes an object is lost, the request is not
sent again until we have looked at what the key holds.
"""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from archiver.arguments import argument
from archiver.errors import ConflictError, StorageError
from archiver.runtime.threads import run_all
from archiver.storage.base import Buffer, DeniedError, Job, Sink, Storage, conflict_error
from archiver.storage.buffers import Backlog
from archiver.storage.retries import TransientError
from archiver.storage.s3.client import DIRECTORY_BUCKET, Client, RejectedError

PIECE_BYTES = Storage.piece_bytes
MOST_PIECES = 10_000
COPY_PIECE_BYTES = 256 << 20

_COPYING_THREADS = 4
_MOST_RACES = 4
_LARGEST_PIECE_BYTES = 5 << 30
_SLACK_BYTES = 2 << 20
"""A file that is this little over one piece still goes in one request."""
_MARK = "archiver-upload"


def _md5(buffers: Iterable[Buffer]) -> Any:
    hasher = hashlib.md5(usedforsecurity=False)
    for buffer in buffers:
        hasher.update(buffer)
    return hasher


def _is_piece(listed: dict[str, Any] | None, body: Sequence[Buffer]) -> bool:
    return listed is not None and listed["ETag"].strip('"') == _md5(body).hexdigest()


def _piece_bytes(size: int) -> int:
    mebibytes = -(-(size * 5 // 4) // (MOST_PIECES << 20))
    return min(max(PIECE_BYTES, mebibytes << 20), _LARGEST_PIECE_BYTES)


def etag_of(content: Iterable[Sequence[Buffer]], size: int) -> str:
    """Return the ETag that `Upload` gives an object, unless a KMS or customer key encrypts it."""
    if size <= PIECE_BYTES + _SLACK_BYTES:
        return f'"{_md5(buffer for buffers in content for buffer in buffers).hexdigest()}"'
    backlog, step, digests = Backlog(), _piece_bytes(size), []
    for buffers in content:
        backlog.add(buffers)
        while backlog.size >= step:
            digests.append(_md5(backlog.take(step)).digest())
    if backlog.size:
        digests.append(_md5(backlog.take(backlog.size)).digest())
    return f'"{_md5(digests).hexdigest()}-{len(digests)}"'


class Upload(Sink):
    def __init__(
        self,
        client: Client,
        path: str,
        size: int | None,
        *,
        create_only: bool = False,
        revision: str | None = None,
        replaces: bool = False,
    ) -> None:
        """With `replaces`, the key may be taken, and the last writer wins."""
        self._replaces = replaces
        self._client, self._path, self._size = client, path, size
        self._condition = {"IfMatch": revision} if revision else {}
        if create_only:
            self._condition = {"IfNoneMatch": "*"}
        self._mark = os.urandom(12).hex()
        self._metadata = {**client.extras.get("Metadata", {}), _MARK: self._mark}
        self._backlog = Backlog()
        self._piece_bytes = PIECE_BYTES
        self._pieces: list[dict[str, Any]] = []
        self._upload_id: str | None = None
        self._starting = threading.Lock()
        self._resumes = False
        self._sent: dict[int, dict[str, Any]] = {}
        """The pieces that an earlier process sent for this upload, by number."""
        self.preallocate(size or 0)

    def preallocate(self, size: int) -> None:
        if not self._pieces:  # Some servers insist that all pieces but the last are equal.
            self._piece_bytes = max(self._piece_bytes, _piece_bytes(self._backlog.size + size))

    def resume(self, name: str) -> None:
        self._resumes = True
        self._mark = self._metadata[_MARK] = name

    def append(self, buffers: Sequence[Buffer]) -> Job | None:
        self._backlog.add(buffers)
        known = max(self._size or 0, self._backlog.size)
        if not self._pieces and known <= PIECE_BYTES + _SLACK_BYTES:
            return None
        ready = []
        while self._backlog.size >= self._piece_bytes:
            ready.append(self._cut(self._piece_bytes))
        return (lambda: [job() for job in ready]) if ready else None

    def _cut(self, size: int) -> Job:
        body = self._backlog.take(size)
        if self._resumes and not self._pieces:
            with suppress(DeniedError, RejectedError):
                self._adopt(body)
        return partial(self._send_piece, self._new_piece(), "UploadPart", Body=body)

    def _adopt(self, first: Sequence[Buffer]) -> None:
        bucket, _, key = self._path.partition("/")
        prefix = key[: key.rfind("/") + 1] if bucket.endswith(DIRECTORY_BUCKET) else key
        for page in self._client.pages("ListMultipartUploads", bucket, Prefix=prefix):
            for upload in (each for each in page.get("Uploads", ()) if each["Key"] == key):
                pages = self._client.pages("ListParts", self._path, UploadId=upload["UploadId"])
                sent = {
                    part["PartNumber"]: part for each in pages for part in each.get("Parts", ())
                }
                if len(sent) > len(self._sent) and _is_piece(sent.get(1), first):
                    self._upload_id, self._sent = upload["UploadId"], sent

    def _new_piece(self) -> dict[str, Any]:
        if len(self._pieces) == MOST_PIECES:
            raise StorageError(
                f"{self._client.url}: a file whose size is not known in advance can hold "
                f"{MOST_PIECES * self._piece_bytes / 2**30:.3g} GiB on S3, and this one is "
                f"larger. Use {argument('format', 'directory')}, where the limit is for each array "
                "or table."
            )
        self._pieces.append({"PartNumber": len(self._pieces) + 1})
        return self._pieces[-1]

    def _send_piece(self, piece: dict[str, Any], operation: str, **arguments: Any) -> None:
        with self._starting:
            if self._upload_id is None:
                begun = self._client.call(
                    "CreateMultipartUpload", self._path, Metadata=self._metadata
                )
                self._upload_id = begun["UploadId"]
        reply: Any = self._sent.get(piece["PartNumber"])
        if not _is_piece(reply, arguments.get("Body", ())):
            try:
                reply = self._client.call(
                    operation, self._path, UploadId=self._upload_id, **piece, **arguments
                )
            except RejectedError as error:
                # Another copy of the same archive may have resumed this upload, and completed it.
                if error.code != "NoSuchUpload" or not self._client.retry(self._has_won):
                    raise
                reply = {"ETag": '"0"'}
        reply = reply.get("CopyPartResult", reply)
        checksum = f"Checksum{self._client.extras.get('ChecksumAlgorithm', '')}"
        piece.update({name: reply[name] for name in ("ETag", checksum) if name in reply})

    def finish(self) -> None:
        if not self._pieces:
            body = self._backlog.take(self._backlog.size)
            commit = partial(self._commit, "PutObject", Body=body, Metadata=self._metadata)
            if not (self._replaces and self._commit_in_turn(commit)):
                commit()
            return
        if self._backlog.size:
            self._cut(self._backlog.size)()
        self._complete()

    def _commit_in_turn(self, commit: Job) -> bool:
        """Replace exactly what the key holds now, so that a late request undoes no later write.

        Return False, with nothing done, if the server or the credentials do not allow that. An
        upload in pieces needs none of this: only one request can ever complete it.
        """
        for _ in range(_MOST_RACES):
            try:
                found = self._client.retry(partial(self._client.look, self._path))
                if found is not None and "ETag" not in found:
                    break
                self._condition = {"IfMatch": found["ETag"]} if found else {"IfNoneMatch": "*"}
                commit()
            except ConflictError:
                continue
            except (DeniedError, RejectedError):
                break
            return True
        self._condition = {}
        return False

    def copy(self, **source: Any) -> None:
        """Fill and finish the object on the server, from boto3's `CopySource` arguments."""
        assert self._size is not None
        if self._size <= COPY_PIECE_BYTES and not self._replaces:
            own = {"Metadata": self._metadata, "MetadataDirective": "REPLACE"}
            if "Tagging" in self._client.extras:  # Otherwise the copy gets the source's tags.
                own["TaggingDirective"] = "REPLACE"
            self._commit("CopyObject", **source, **own)
            return
        step = max(self._piece_bytes, COPY_PIECE_BYTES)
        spans = [
            (self._new_piece(), f"bytes={start}-{min(start + step, self._size) - 1}")
            for start in range(0, self._size, step)
        ]

        def send(span: tuple[dict[str, Any], str]) -> None:
            # Amazon allows no range of a source below 5 MB.
            part = {"CopySourceRange": span[1]} if len(spans) > 1 else {}
            self._send_piece(span[0], "UploadPartCopy", **source, **part)

        run_all((partial(send, span) for span in spans), _COPYING_THREADS)
        self._complete()

    def _complete(self) -> None:
        pieces = {"Parts": self._pieces}
        self._commit("CompleteMultipartUpload", UploadId=self._upload_id, MultipartUpload=pieces)
        self._upload_id = None

    def _commit(self, operation: str, **arguments: Any) -> None:
        def attempt() -> None:
            if self.in_doubt and self._has_won():
                return
            resent, self.in_doubt = self.in_doubt, True
            try:
                reply = self._send_conditionally(operation, arguments)
            except OSError as error:
                self.in_doubt = resent  # This attempt, at least, was refused.
                # Amazon answers If-Match with 404 once the object has been deleted.
                failed = isinstance(error, FileNotFoundError) or getattr(error, "status", 0) == 412
                code = error.code if resent and isinstance(error, RejectedError) else None
                if code == "InvalidPart":  # The earlier attempt may be joining the pieces now.
                    raise TransientError(code) from None
                if not ((failed and self._condition) or code == "NoSuchUpload"):
                    raise
                if not self._has_won():  # An earlier attempt may have arrived just now.
                    raise conflict_error(self._client.url) from None
            else:
                self.revision = reply.get("CopyObjectResult", reply).get("ETag")

        try:
            self._client.retry(attempt)
        except ConflictError:
            self.in_doubt = False  # An attempt that is still on its way will lose as well.
            raise

    def _send_conditionally(self, operation: str, arguments: dict[str, Any]) -> Any:
        try:
            return self._client.send_if(self._condition, operation, self._path, **arguments)
        except RejectedError as error:
            if not self._condition or (error.status != 501 and error.code != "NotImplemented"):
                raise
        self._has_won()  # The server has no conditional writes. A look comes closest.
        return self._client.send(operation, self._path, **arguments)

    def _has_won(self) -> bool:
        """Whether the key holds this upload. Raise ConflictError if it never can."""
        found = self._client.look(self._path)
        marks = {name.lower(): text for name, text in (found or {}).get("Metadata", {}).items()}
        if found and marks.get(_MARK) == self._mark:
            self.revision = found.get("ETag")
            return True
        expected = self._condition.get("IfMatch")
        if ("IfNoneMatch" in self._condition and found is not None) or (
            expected and (found is None or found.get("ETag", expected) != expected)
        ):
            raise conflict_error(self._client.url)
        return False

    def abort(self) -> None:
        self._backlog.clear()
        upload_id, self._upload_id = self._upload_id, None
        if upload_id and not self._sent:  # The process that began it may still be running.
            with suppress(OSError):  # `archiver gc` finds it.
                abort_upload(self._client, self._path, upload_id)


def abort_upload(client: Client, path: str, upload_id: str) -> None:
    try:
        client.call("AbortMultipartUpload", path, UploadId=upload_id)
    except RejectedError as error:
        if error.code != "NoSuchUpload":
            raise
