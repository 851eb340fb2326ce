"""Follow the keys of a command, which may lead on into the files of a `Folder`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from archiver.pickling.load.contents import Contents
from archiver.pickling.load.trust import Trusted
from archiver.pickling.parse.graph import ATOMS
from archiver.tree import selection
from archiver.tree.node import Node

if TYPE_CHECKING:
    from archiver.inspection.files import Inside


def folder_at(value: Node) -> Inside | None:
    """Open a value if it is a `Folder`. Only then is the code for folders imported."""
    if type(value.raw) in ATOMS or (store := value.store()) is None or store.kind != "files":
        return None
    from archiver.inspection import files

    return files.opened(value)


def find(
    contents: Contents, keys: Sequence[str], dump: int = 0, trusted: Trusted = ()
) -> Node | Inside:
    """Return the value that the keys lead to, or what they lead to inside a `Folder`."""
    value = selection.find(contents, (), dump, trusted)
    for number, key in enumerate(keys):
        if folder := folder_at(value):
            return folder.find(keys[number:])
        _, value = selection.typed_child(value, key)
    return value
