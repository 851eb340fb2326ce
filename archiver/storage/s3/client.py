"""Send requests to S3, and turn its error replies into exceptions.

No message repeats the text of boto3's errors about requests, nor chains them: they quote URLs.
"""

from __future__ import annotations

import errno
import http.client
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any, TypeVar
from urllib.parse import urlsplit

import urllib3
from botocore import exceptions, xform_name
from botocore.parsers import ResponseParserError

from archiver.arguments import argument
from archiver.errors import AccessError, StorageError, UsageError, printable
from archiver.storage.base import ColdStorageError, DeniedError
from archiver.storage.buffers import BuffersFile
from archiver.storage.ranges import Body
from archiver.storage.retries import RETRIED_STATUSES, Retries, TransientError, no_answer
from archiver.storage.s3.settings import (
    Connection,
    checked_options,
    concurrency,
    connect,
    current_owner,
)

T = TypeVar("T")

_PAGE_MARKS = ("ContinuationToken", "KeyMarker", "UploadIdMarker", "PartNumberMarker")
DIRECTORY_BUCKET = "--x-s3"
"""Ends the name of a bucket of S3 Express, which lists only prefixes that end in a slash."""
_BAD_CREDENTIALS = {
    *("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId"),
    *("ExpiredToken", "TokenRefreshRequired", "InvalidClientTokenId"),
}
_TRANSIENT = {
    *("SlowDown", "Throttling", "ThrottlingException", "RequestTimeout", "InternalError"),
    *("ConditionalRequestConflict", "OperationAborted", "IncompleteBody", "BadDigest"),
}
_PERMISSIONS = {
    "GetObject": "s3:GetObject",
    "ListObjectsV2": "s3:ListBucket",
    "ListMultipartUploads": "s3:ListBucketMultipartUploads",
    "DeleteObject": "s3:DeleteObject",
    "DeleteObjects": "s3:DeleteObject",
    "AbortMultipartUpload": "s3:AbortMultipartUpload",
}
_REMEDIES = {
    "KeyTooLongError": "Choose a shorter path: with a part's name, a key may have 1,024 bytes",
    "RequestTimeTooSkewed": "Correct this machine's clock",
}
_PROOFS = {
    "ListObjectsV2": ("Name", "KeyCount", "IsTruncated", "Contents"),
    "CreateMultipartUpload": ("UploadId",),
    "UploadPart": ("ETag",),
    "PutObject": ("ETag",),
    "CompleteMultipartUpload": ("ETag", "Key"),
}
"""A reply from S3 has one of these. A gateway's page does not, though its status may be 200."""
_FOR_EVERY_REQUEST = {"RequestPayer", "ExpectedBucketOwner"}
_SECRET_VARIABLE = re.compile(r"AWS_\w*(KEY|KEY_ID|TOKEN)")
_ACCESS_KEY = re.compile(r"\bA[KS]IA[A-Z0-9]{16}\b")
_CUSTOMER_KEY = ("SSECustomerAlgorithm", "SSECustomerKey", "SSECustomerKeyMD5")
_NOT_THE_CALLERS = {"Bucket", "Key", "Body", "ContentLength", "IfMatch", "IfNoneMatch"}


class RejectedError(StorageError):
    """The server understood a request, and will not carry it out."""

    status = 0
    code = ""


class _BareNotFoundError(StorageError):
    """A 404 without S3's error in it. It may come from a gateway that has lost its server."""


class _BadCredentialsError(AccessError):
    pass


def _without_secrets(error: Exception) -> str:
    """boto3 quotes an endpoint that it finds malformed, with its password."""
    return printable(re.sub(r"[^\s`]*@", "", str(error)).partition("?")[0])


class Client:
    """Paths are `bucket/key`. Messages name `url`, which is what the caller asked for."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        options = checked_options(options, url)
        self.url, self.concurrency = url, concurrency(options)
        self.extras = dict(options.get("s3_additional_kwargs") or {})
        self._options = {k: v for k, v in options.items() if k != "s3_additional_kwargs"}
        self._retries = Retries()
        self._connection = self._connect()
        meta = self._connection.client.meta
        self._model = meta.service_model
        endpoint = urlsplit(meta.endpoint_url)
        self.endpoint = f"{endpoint.scheme}://{endpoint.netloc.rpartition('@')[2]}"
        self.is_amazon = (endpoint.hostname or "").endswith((".amazonaws.com", ".amazonaws.com.cn"))
        if unknown := set(self.extras) - (self._parameters("PutObject") - _NOT_THE_CALLERS):
            raise UsageError(
                f"{url}: s3_additional_kwargs cannot hold {printable(sorted(map(str, unknown)))}. "
                "Use arguments of boto3's put_object, such as StorageClass."
            )
        if self.is_amazon or meta.config.request_checksum_calculation == "when_supported":
            self.extras.setdefault("ChecksumAlgorithm", "CRC32")

    def _connect(self, stale: Connection | None = None) -> Connection:
        try:
            return connect(self._options, stale)
        except (exceptions.BotoCoreError, TypeError, ValueError) as error:
            cause = _without_secrets(error)
            raise UsageError(
                f"{self.url}: cannot set up an S3 client: {cause}. Check storage_options and "
                "the AWS settings."
            ) from None

    def _parameters(self, operation: str) -> set[str]:
        return set(self._model.operation_model(operation).input_shape.members)

    def customer_key(self, prefix: str = "") -> dict[str, Any]:
        return {prefix + name: self.extras[name] for name in _CUSTOMER_KEY if name in self.extras}

    def retry(self, request: Callable[[], T]) -> T:
        return self._retries.run(request, self.url, f"the endpoint {self.endpoint}")

    def call(self, operation: str, path: str, **arguments: Any) -> Any:
        return self.retry(lambda: self.send(operation, path, **arguments))

    def pages(self, operation: str, path: str, **arguments: Any) -> Iterator[dict[str, Any]]:
        """Any page may be empty, as after many deletions in a bucket that keeps versions."""
        following: dict[str, str] = {}
        while True:
            page = self.call(operation, path, **arguments, **following)
            self._connection.has_listed = True
            yield page
            if not page.get("IsTruncated"):
                return
            marks = {name: page[f"Next{name}"] for name in _PAGE_MARKS if page.get(f"Next{name}")}
            if marks in ({}, following):
                raise StorageError(
                    f"{self.url}: the server cut a listing short, and did not say where "
                    "it goes on. Check that the endpoint speaks S3."
                )
            following = marks

    def get(self, path: str, **arguments: Any) -> Any:
        """Make one attempt at a GET. A listing settles what an unclear refusal means.

        S3 answers 403 for a missing key to those who may list only some prefixes.
        """
        try:
            return self.send("GetObject", path, **arguments)
        except (DeniedError, _BareNotFoundError) as error:
            bucket, _, key = path.partition("/")
            try:
                listed = self.send("ListObjectsV2", bucket, Prefix=key, MaxKeys=1)
            except (DeniedError, _BareNotFoundError) as refusal:
                if self._connection.has_listed and isinstance(refusal, _BareNotFoundError):
                    raise TransientError("a 404 that is not S3's") from None
                # A server that never lists, such as a plain web server, has only this answer.
                listed = {"IsTruncated": isinstance(error, DeniedError)}
            files = listed.get("Contents", ())
            if files[0]["Key"] != key if files else not listed.get("IsTruncated"):
                raise FileNotFoundError(errno.ENOENT, "no such key") from None
            if isinstance(error, DeniedError):
                raise error from None
            raise TransientError("404 for a key that it lists") from None

    def look(self, path: str) -> dict[str, Any] | None:
        """Return what the server says of an object, if it is there. This makes one attempt.

        It is not a HEAD, because the refusal of a HEAD does not say why.
        """
        try:
            reply = self.get(path, Range="bytes=0-0")
        except FileNotFoundError:
            return None
        except ColdStorageError:
            return {}
        except RejectedError as error:
            if error.status != 416:  # It is empty.
                raise
            return {}
        with closing(Body(reply["Body"].__enter__())) as body:
            body.read(1)  # So that the connection can be used again.
        return reply

    def send_if(self, condition: Mapping[str, str], operation: str, path: str, **rest: Any) -> Any:
        """Make one attempt under a condition. Ceph takes an ETag only without its quotes."""
        etag, connection = condition.get("IfMatch", ""), self._connection
        if not (etag.startswith('"') and connection.wants_bare_etags):
            try:
                return self.send(operation, path, **rest, **condition)
            except RejectedError as error:
                is_odd = error.status == 412 and etag.startswith('"')
                if not is_odd or (self.look(path) or {}).get("ETag") != etag:
                    raise
        try:
            reply = self.send(operation, path, **rest, IfMatch=etag.strip('"'))
        except RejectedError:
            connection.wants_bare_etags = False
            raise
        connection.wants_bare_etags = True
        return reply

    def send(self, operation: str, path: str, **arguments: Any) -> Any:
        """Make one attempt. `Body` is a list of buffers."""
        bucket, _, key = path.partition("/")
        accepted = self._parameters(operation)
        creates = operation in ("PutObject", "CreateMultipartUpload", "CopyObject", "UploadPart")
        extras = {
            name: value
            for name, value in self.extras.items()
            if name in accepted and (creates or name in (*_FOR_EVERY_REQUEST, *_CUSTOMER_KEY))
        }
        arguments = {**extras, **arguments, "Bucket": bucket, **({"Key": key} if key else {})}
        connection = self._connection
        if connection.owner != current_owner():
            self._connection = connection = self._connect()
        try:
            return self._send(connection, operation, arguments)
        except _BadCredentialsError:
            # boto3 renews a role's credentials, but reads a file or the environment only once.
            self._connection = connection = self._connect(stale=connection)
            return self._send(connection, operation, arguments)

    def _send(self, connection: Connection, operation: str, arguments: dict[str, Any]) -> Any:
        method = getattr(connection.client, xform_name(operation))
        try:
            with closing(BuffersFile(arguments.get("Body", ()))) as body:
                reply = method(**arguments | ({"Body": body} if "Body" in arguments else {}))
        except exceptions.ClientError as error:
            raise self._refusal(error.response, operation, arguments["Bucket"]) from None
        except exceptions.NoCredentialsError:
            raise AccessError(
                f"{self.url}: no credentials were found. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, choose a profile, or, for a public bucket, pass "
                f"{argument('storage_options', {'anon': True})}."
            ) from None
        except exceptions.SSLError as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                raise no_answer(error) from None
            raise StorageError(
                f"{self.url}: the certificate of {self.endpoint} is not trusted. Name its "
                "authority's file in AWS_CA_BUNDLE."
            ) from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            # boto3 lets these escape while it reads the body of an error.
            urllib3.exceptions.HTTPError,
            http.client.HTTPException,
        ) as error:
            raise no_answer(error) from None
        except exceptions.ParamValidationError as error:
            cause = "the bucket's name is not valid"
            if "bucket name" not in str(error):
                cause = "a value in s3_additional_kwargs has the wrong type"
            raise UsageError(f"{self.url}: {cause}. Correct it, and try again.") from None
        except exceptions.BotoCoreError as error:
            raise StorageError(
                f"{self.url}: boto3 could not send a request: {_without_secrets(error)}. Check "
                "the AWS settings."
            ) from None
        except ResponseParserError:
            reply = {}
        if not reply or (operation in _PROOFS and reply.keys().isdisjoint(_PROOFS[operation])):
            raise TransientError("its reply is not S3's, and may be a gateway's page")
        return reply

    def _refusal(self, reply: Mapping[str, Any], operation: str, bucket: str) -> Exception:
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = printable(reply.get("Error", {}).get("Code") or status, 60)
        if code in _TRANSIENT or status in RETRIED_STATUSES:
            return TransientError(f"{status} {code}")
        if code in _BAD_CREDENTIALS:
            return _BadCredentialsError(
                f"{self.url}: the credentials are wrong or have expired ({code}). Check the key, "
                "the secret and the token."
            )
        if code == "NoSuchBucket":
            return StorageError(
                f"{self.url}: there is no bucket {bucket!r} at {self.endpoint}. Check its name "
                "and the endpoint, or create it."
            )
        if code == "NoSuchKey":
            return FileNotFoundError(errno.ENOENT, "no such key")
        if code == "404":
            return _BareNotFoundError(
                f"{self.url}: {self.endpoint} answered {operation} with a 404 that is not S3's. "
                "Check the endpoint, and any gateway in front of it."
            )
        if code == "InvalidObjectState":
            return ColdStorageError(
                f"{self.url}: one of its files is in an archival storage class, such as Glacier. "
                "Restore the files from there first."
            )
        text = self._reason(reply.get("Error", {}).get("Message"))
        if code in ("AccessDenied", "403"):
            return self._denied(operation, text)
        remedy = _REMEDIES.get(code, "Check the URL, storage_options and the bucket's settings")
        error = RejectedError(
            f"{self.url}: the server refused {operation} ({code}: {text}). {remedy}."
        )
        error.status, error.code = status, code
        return error

    def _reason(self, message: object) -> str:
        """Return the server's own words, without the query strings and credentials in them."""
        text, named = re.sub(r"\?\S*", "", str(message or "")), self._options
        own = [*map(named.get, ("key", "secret", "token")), *self.customer_key().values()]
        own += (named.get("client_kwargs") or {}).values()
        own += (value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name))
        for secret in own:
            text = text.replace(secret, "...") if type(secret) is str and len(secret) > 3 else text
        return printable(_ACCESS_KEY.sub("...", text), 600).rstrip(".")

    def _denied(self, operation: str, reason: str) -> DeniedError:
        advice = f"Ask for the permission {_PERMISSIONS.get(operation, 's3:PutObject')}."
        if reason.lower() not in ("", "access denied", "forbidden"):
            advice = f"The server says: {reason}. {advice[:-1]}, or for the one that this names."
        error = DeniedError(f"{self.url}: access denied. {advice}")
        error.errno = errno.EACCES
        return error
