"""Give a new store the modes, owners and groups of the store that it replaces."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import reduce
from operator import and_
from typing import NamedTuple

_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
_UNSUPPORTED = {errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EPERM, errno.EINVAL}


class _Access(NamedTuple):
    mode: int
    owner: int
    group: int
    acl: bytes | None

    def without_group(self) -> _Access:
        """Return the rights for a file of another group, under which nobody gains any."""
        common = 0 if self.acl else (self.mode >> 3) & self.mode & 0o7
        return self._replace(mode=self.mode & 0o700 | common << 3 | common, acl=None)


def _access(path: str) -> _Access:
    status, acl = os.stat(path), None
    with suppress(OSError, AttributeError):  # It has none, or this is not Linux.
        acl = os.getxattr(path, _ACL)
    bits = 0o3777 if stat.S_ISDIR(status.st_mode) else 0o777
    return _Access(status.st_mode & bits, status.st_uid, status.st_gid, acl)


def _set_access(path: str, access: _Access) -> None:
    for owner in (access.owner, -1):  # Only a superuser may give a file away.
        with suppress(OSError):
            os.chown(path, owner, access.group)
            break
    if os.stat(path).st_gid != access.group:
        access = access.without_group()
    with suppress(OSError, AttributeError):  # It may have inherited one.
        os.removexattr(path, _ACL)
    try:
        if access.acl:
            os.setxattr(path, _ACL, access.acl)
        os.chmod(path, access.mode)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def tree(root: str) -> Iterator[tuple[str, bool]]:
    """Yield each path under a folder and whether it is a folder. A folder follows its content."""
    with os.scandir(root) as found:
        children = [(child.path, child.is_dir(follow_symlinks=False)) for child in found]
    for path, is_folder in children:
        yield from tree(path) if is_folder else [(path, False)]
    yield root, True


def copy_access(old: str, new: str) -> None:
    """A path that both stores have keeps its access. Others get what all the old ones allowed."""
    if os.name != "posix":
        return
    root, known = _access(old), {}
    for path, is_folder in tree(old):
        with suppress(FileNotFoundError):  # It is a link to nothing.
            known[path.removeprefix(old), is_folder] = _access(path)
    narrowest = {
        is_folder: _narrowest({each for key, each in known.items() if key[1] is is_folder}, root)
        for is_folder in (True, False)
    }
    for path, is_folder in tree(new):
        if is_folder:  # What its future files inherit must be as before, too.
            with suppress(OSError, AttributeError):
                os.removexattr(path, _DEFAULT_ACL)
            with suppress(OSError, AttributeError):
                inherited = os.getxattr(old + path.removeprefix(new), _DEFAULT_ACL)
                os.setxattr(path, _DEFAULT_ACL, inherited)
        _set_access(path, known.get((path.removeprefix(new), is_folder), narrowest[is_folder]))


def _narrowest(found: Collection[_Access], root: _Access) -> _Access:
    if not found:  # The old folder had no files.
        return root._replace(mode=root.mode & 0o644, acl=None)
    if len({(each.owner, each.group, each.acl) for each in found}) > 1:
        found = [
            each.without_group()._replace(owner=root.owner, group=root.group)
            if each.acl or each.group != root.group
            else each._replace(owner=root.owner)
            for each in found
        ]
    return next(iter(found))._replace(mode=reduce(and_, (each.mode for each in found)))
