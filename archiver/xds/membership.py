"""Tell from a zarr store's own metadata which files in its folder are not the store's."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from archiver.checks import require
from archiver.errors import AccessError, CorruptArchiveError
from archiver.xds.columns import UNFINISHED
from archiver.xds.folders import ARRAY, ATTRIBUTES, CONSOLIDATED, GROUP, NODE, PARTIAL, Folder

_FORMATS = {GROUP: 2, ARRAY: 2, NODE: 3}
_INDEX = re.compile(r"0|[1-9][0-9]{0,18}")
_MOST_LOCAL_CHUNKS = 100_000
_MOST_REMOTE_CHUNKS = 100


@dataclass(frozen=True)
class ChunkKeys:
    """The names that an array's chunks can have."""

    counts: list[int]
    """How many chunks there are along each axis."""
    separator: str
    prefix: list[str]

    def __contains__(self, key: str) -> bool:
        counts = self.counts or ([] if self.prefix else [1])  # A scalar's key is "c", or else "0".
        parts = key.split(self.separator)
        prefix, indices = parts[: len(self.prefix)], parts[len(self.prefix) :]
        return (prefix, len(indices)) == (self.prefix, len(counts)) and all(
            _INDEX.fullmatch(index) and int(index) < count for index, count in zip(indices, counts)
        )


def chunk_keys(metadata: dict[str, Any]) -> ChunkKeys:
    if metadata["zarr_format"] == 2:
        chunks, separator = metadata["chunks"], metadata.get("dimension_separator") or "."
        prefix: list[str] = []
    else:
        chunks = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        encoding = metadata["chunk_key_encoding"]
        encoding = encoding if type(encoding) is dict else {"name": encoding}
        prefix, default = {"default": (["c"], "/"), "v2": ([], ".")}[encoding["name"]]
        separator = encoding.get("configuration", {}).get("separator", default)
    require(separator in (".", "/"), "bad separator")
    pairs = zip(metadata["shape"], chunks, strict=True)
    return ChunkKeys([-(-size // max(length, 1)) for size, length in pairs], separator, prefix)


class _Node(NamedTuple):
    """What the metadata in one folder says. A converted store has that of both formats."""

    folder: Folder
    files: set[str]
    """The names of its metadata. It is empty if the folder is not a group or an array."""
    group_formats: set[int]
    arrays: list[ChunkKeys]


def _node(folder: Folder, formats: Collection[int]) -> _Node:
    node = _Node(folder, set(), set(), [])
    for name in (name for name, format in _FORMATS.items() if format in formats):
        with suppress(CorruptArchiveError), folder.malformed(name):  # Missing, or not zarr's.
            metadata = folder.get_json(name)
            require(metadata["zarr_format"] == _FORMATS[name], "another format")
            if name == GROUP or (name == NODE and metadata["node_type"] == "group"):
                node.group_formats.add(_FORMATS[name])
                node.files.update([] if name == NODE else [CONSOLIDATED])
            else:
                node.arrays.append(chunk_keys(metadata))
            node.files.update([name] if name == NODE else [name, ATTRIBUTES])
    if 2 in formats and folder.has(UNFINISHED):  # This marker is written before the metadata.
        node.files.update([UNFINISHED, ATTRIBUTES])
    return node


def other_files(store: Folder, *, reading: bool = False) -> list[str]:
    """Return the relative path of each file that is neither the store's metadata nor a chunk.

    A folder that is not a member of its group is listed as a whole, with a final slash.

    Args:
        store: The folder of the store.
        reading: List only what a reader would miss. A link to a member then counts as a member,
            and the folder of an array with very many chunks is skipped, to save time.
    """
    return sorted(_other_files(_node(store, _FORMATS.values()), reading))


def _other_files(node: _Node, reading: bool) -> Iterator[str]:
    folder = node.folder
    most = _MOST_REMOTE_CHUNKS if folder.location.storage.remote else _MOST_LOCAL_CHUNKS
    if reading and any(math.prod(keys.counts) > most for keys in node.arrays):
        return
    if node.arrays:
        paths = (path for path in folder.files() if not any(path in keys for keys in node.arrays))
        yield from (path for path in paths if not _is_own(node, path))
        return
    folders = {*folder.folders()}
    for name, size in folder.entries().items():
        if size is None or (reading and name in folders):
            yield from (f"{name}/{path}" for path in _in_child(node, name, reading))
        elif not _is_own(node, name):
            yield name


def _in_child(parent: _Node, name: str, reading: bool) -> list[str]:
    """Return the other files in a folder. The empty path stands for the whole folder."""
    child = parent.folder.child(name)
    try:
        if (member := _node(child, parent.group_formats)).files:
            is_link = child.location.storage.is_link(child.location.path)  # It may be a loop.
            return [] if is_link else [*_other_files(member, reading)]
        return [""] if any(child.files()) else []
    except AccessError:
        return [""]


def _is_own(node: _Node, path: str) -> bool:
    """Whether a file is metadata, or what a killed write of ours has left."""
    return path in node.files or bool(node.files and PARTIAL.fullmatch(path.rpartition("/")[2]))
