"""Shared by `hdfs://` and `webhdfs://`: HDFS's rules for paths, and its Java exceptions."""

from __future__ import annotations

import errno
import posixpath
import re

from archiver.errors import UsageError, printable
from archiver.storage.base import shown_url

_ERRNOS = {
    "FileNotFoundException": errno.ENOENT,
    "FileAlreadyExistsException": errno.EEXIST,
    "AccessControlException": errno.EACCES,
    "SecurityException": errno.EACCES,
    "AuthorizationException": errno.EACCES,
    "InvalidToken": errno.EACCES,
    "ParentNotDirectoryException": errno.ENOTDIR,
    "PathIsNotEmptyDirectoryException": errno.ENOTEMPTY,
    "DSQuotaExceededException": errno.EDQUOT,
    "NSQuotaExceededException": errno.EDQUOT,
    "PathComponentTooLongException": errno.ENAMETOOLONG,
}


def split_url(url: str) -> tuple[str, str]:
    """Return a URL's authority and its path. The path is not percent-decoded."""
    authority, _, path = url.partition("://")[2].partition("/")
    if re.search(r"\?.*=", f"{authority}/{path}"):
        raise UsageError(f"{shown_url(url)}: the URL has a query string. Use storage_options.")
    if ":" in path:
        raise UsageError(f"{shown_url(url)}: HDFS allows no colon in a name. Choose another.")
    return authority, posixpath.normpath("/" + path.lstrip("/"))


def java_error(exception: str, message: str) -> OSError:
    """Convert a server's Java exception to the matching subclass of OSError."""
    text = printable(message.partition("\n")[0], 400).rstrip(".")
    number = _ERRNOS.get(exception.rpartition(".")[2])
    if "is not a directory" in text:
        number = errno.ENOTDIR
    return OSError(number, text) if number else OSError(text)
