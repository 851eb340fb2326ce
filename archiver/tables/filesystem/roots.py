"""Where tables live: the root, the folder of a name, and whether LMDB is safe there."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from archiver.errors import UsageError, shown
from archiver.storage import locate, pin
from archiver.storage.local import LocalStorage

_LONGEST_NAME = 255
_NETWORK = re.compile(r"nfs\d?|cifs|smb\w*|lustre|gpfs|ceph|beegfs|afs|9p|glusterfs|fuse\..+")
_ESCAPED = re.compile(r"[^a-z0-9_.-]|^\.|\.\Z|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|\Z)).")


def default_root() -> str:
    if home := os.environ.get("ARCHIVER_HOME"):
        return home
    return user_folder()


def user_folder() -> str:
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base = "~/Library/Application Support"
    else:
        base = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return os.path.join(os.path.expanduser(base), "archiver")


def resolve(root: Any) -> str:
    """Return a root as an absolute path or a URL, which means the same to every worker."""
    found = locate(root)
    is_local = isinstance(found.storage, LocalStorage)
    return pin(found.path) if is_local else os.fspath(root).rstrip("/")


def is_local_disk(root: str) -> bool:
    """Whether a root is on a local disk. LMDB's locks and maps do not work across machines.

    Network mounts are detected only on Linux.
    """
    if "://" in root or root.startswith("//"):
        return False
    kind, longest = "", -1
    with suppress(OSError), open("/proc/mounts", encoding="utf-8", errors="replace") as mounts:
        for _, point, found, *_ in map(str.split, mounts):
            point = point.replace("\\040", " ").rstrip("/")
            if f"{root}/".startswith(f"{point}/") and len(point) >= longest:
                kind, longest = found, len(point)
    return not _NETWORK.fullmatch(kind)


def escape(name: Any, what: str) -> str:
    """Return a name as a folder name. No two names collide, even where case is ignored."""
    if not isinstance(name, str) or not name:
        raise UsageError(f"{what} must be a non-empty str, not {shown(name)}.")
    escaped = _ESCAPED.sub(
        lambda match: "".join(f"%{byte:02x}" for byte in match[0].encode("utf-8", "surrogatepass")),
        name,
    )
    if len(escaped) > _LONGEST_NAME:
        raise UsageError(f"the {what} {shown(name)} is too long for a folder. Use a shorter one.")
    return escaped


def unescape(folder: str) -> str:
    try:
        return unquote(folder, errors="surrogatepass")
    except UnicodeDecodeError:
        return folder
