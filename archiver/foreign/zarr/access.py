"""Give a new store the modes, owners and groups of the store that it replaces."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import reduce
from operator import and_

from archiver.storage.base import Access, Storage

_DEFAULT_ACL = "system.posix_acl_default"


def tree(root: str) -> Iterator[tuple[str, bool]]:
    """Yield each path under a folder and whether it is a folder. A folder follows its content."""
    with os.scandir(root) as found:
        children = [(child.path, child.is_dir(follow_symlinks=False)) for child in found]
    for path, is_folder in children:
        yield from tree(path) if is_folder else [(path, False)]
    yield root, True


def copy_access(storage: Storage, old: str, new: str) -> None:
    """A path that both stores have keeps its access. Others get what all the old ones allowed."""
    if os.name != "posix":
        return
    found = ((path, is_folder, storage.access(path)) for path, is_folder in tree(old))
    known = {(path.removeprefix(old), is_folder): each for path, is_folder, each in found if each}
    root = known["", True]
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
        storage.set_access(
            path, known.get((path.removeprefix(new), is_folder), narrowest[is_folder])
        )


def _narrowest(found: Collection[Access], root: Access) -> Access:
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
