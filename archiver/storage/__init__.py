"""Read and write files by path or URL. `locate` picks a back end; `base` has their interface."""

from __future__ import annotations

import importlib
import os
import re
import stat
from collections.abc import Mapping, Sequence
from functools import partial
from typing import IO, Any

from archiver.errors import UsageError
from archiver.storage.base import Location, Storage, shown_url
from archiver.storage.local import LocalStorage

PathOrFile = str | os.PathLike[str] | IO[bytes]
StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
_CHAINED = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)::.*://")
_ONE_SLASH_URL = re.compile(r"(s3[an]?|(web)?hdfs|gs|az|abfss?|https?):[/\\](?!/)")
_MODULES = {
    **dict.fromkeys(("s3", "s3a", "s3n"), "s3"),
    **dict.fromkeys(("hdfs", "viewfs"), "hdfs"),
    **dict.fromkeys(("webhdfs", "swebhdfs"), "webhdfs"),
    **dict.fromkeys(("http", "https"), "http"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
    **dict.fromkeys(("sftp", "ssh"), "sftp"),
    "hf": "hub",
}
_pinned: set[str] = set()


def is_file_object(path: object) -> bool:
    named = isinstance(path, str | os.PathLike)
    return not named and (hasattr(path, "read") or hasattr(path, "write"))


def options_by_path(paths: Sequence[str], options: StorageOptions) -> list[StorageOptions]:
    """Return the storage options for each path: `options` for a URL, and None for a local path.

    If no path is a URL, they all get `options`, so that `locate` reports the mistake.
    """
    has_url = any(map(_URL.match, paths))
    return [options if _URL.match(path) or not has_url else None for path in paths]


def is_device(location: Location) -> bool:
    """Whether the path is a pipe or a device, which is written to directly, never replaced."""
    if not isinstance(location.storage, LocalStorage):
        return False
    try:
        mode = os.stat(location.path).st_mode
    except OSError:
        return False
    return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)


def locate(path: Any, options: StorageOptions = None, *, durable: bool = True) -> Location:
    """Return the back end for a path or URL, and the path within it. Nothing is read yet."""
    if not isinstance(path, str | os.PathLike):
        hint = " For an archive in memory, use loads or dumps." if isinstance(path, bytes) else ""
        raise UsageError(
            f"expected a path, a URL or a binary file object, not {type(path).__name__}.{hint}"
        )
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a path. Name the archive's file or folder.")
    if url := _URL.match(text):
        return _remote(url[1].lower(), text[url.end() :], options, durable)
    if chain := _CHAINED.match(text):
        raise UsageError(
            f"{chain[1]}::...: chained URLs are not supported, because a cache could return an "
            "old manifest. Use only the last URL of the chain."
        )
    if one_slash := _ONE_SLASH_URL.match(text):
        raise UsageError(
            f"{one_slash[0]}...: this looks like a URL that has lost a slash, as pathlib does. "
            "Pass a URL as a str. For a local folder of that name, put ./ in front."
        )
    if options:
        raise UsageError(f"{text}: storage_options apply to URLs only. Leave them out.")
    return _local(_expanded(text), durable)


def locate_base(base: Any, options: StorageOptions) -> Location | None:
    """Locate a `base=`, which shares its target's options if it is a URL."""
    return None if base is None else locate(base, options if "://" in str(base) else None)


def pin(folder: str) -> str:
    """Make `locate` take a resolved local folder literally, so that it is not expanded twice.

    This holds in this process for every path that starts with the folder, so it survives joining
    and `pathlib`. Return the folder. For another process, write the path as a `file://` URL.
    """
    if "$" in folder or "%" in folder:  # Windows expands %VAR% too.
        _pinned.add(folder.replace(os.sep, "/"))
    return folder


def _expanded(text: str) -> str:
    if _pinned:
        path = f"{text.replace(os.sep, '/')}/"
        if found := [len(folder) for folder in _pinned.copy() if path.startswith(f"{folder}/")]:
            return text[: max(found)] + os.path.expandvars(text[max(found) :])
    return os.path.expanduser(os.path.expandvars(text))


def locate_folder(path: Any, options: StorageOptions = None) -> Location:
    """Like `locate`, for a folder that is not an archive, such as a zarr store.

    Chained URLs are allowed here. They go to fsspec, and so do HTTP URLs, which it can list.
    """
    text = os.fsdecode(path)
    if _CHAINED.match(text) or re.match(r"(?i)https?://|[a-z][a-z0-9+.-]+://.*::.*://", text):
        return _connect("generic", text, dict(options or {}))
    return locate(path, options, durable=False)


def _remote(scheme: str, rest: str, options: StorageOptions, durable: bool) -> Location:
    url = f"{scheme}://{rest}"
    if not isinstance(options, Mapping | None):
        raise UsageError(f"{shown_url(url)}: storage_options must be a dict.")
    if scheme == "file":
        if options or not rest:
            raise UsageError(f"{shown_url(url)}: a file URL takes a path, and no storage_options.")
        return _local(os.path.expanduser(re.sub(r"^localhost/", "/", rest)), durable)
    return _connect(_MODULES.get(scheme, "generic"), url, dict(options or {}))


def _connect(module: str, url: str, options: dict[str, Any]) -> Location:
    location = importlib.import_module(f"{__name__}.{module}").locate(url, dict(options))
    location.storage.reopen = partial(_storage, module, url, options)
    return location


def _storage(module: str, url: str, options: dict[str, Any]) -> Storage:
    return _connect(module, url, options).storage


def _local(path: str, durable: bool) -> Location:
    location = Location(LocalStorage(durable=durable), path)
    if is_device(location):  # /dev/stdout is a link to a name that cannot be opened.
        return location
    # Links are followed, as open() does, and a later chdir does not move the archive.
    return location._replace(path=os.path.realpath(path).replace(os.sep, "/"))
