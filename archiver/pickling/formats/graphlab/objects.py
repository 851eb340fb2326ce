"""The classes that replace GraphLab's images, graphs and models in a loaded archive."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from archiver.errors import (
    MissingLibraryError,
    PathInUseError,
    UsageError,
    shown,
    storage_errors,
)
from archiver.names import public
from archiver.pickling.formats.graphlab.files import stays_inside
from archiver.pickling.formats.graphlab.indexes import SOURCE_ID, TARGET_ID, VERTEX_ID
from archiver.storage import StorageOptions, locate
from archiver.storage.base import split

if TYPE_CHECKING:
    import pandas


@public("archiver.foreign.graphlab")
@dataclass(frozen=True)
class Image:
    """One value of an image column.

    Attributes:
        width: The width in pixels.
        height: The height in pixels.
        channels: The number of channels, such as 3 for RGB.
        format: One of "jpeg", "png", "raw" and "undefined".
        data: A whole JPEG or PNG file. If raw, a byte for each channel of each pixel, row by row.
    """

    width: int
    height: int
    channels: int
    format: str
    data: bytes = field(repr=False)


@public("archiver.foreign.graphlab")
@dataclass(eq=False, repr=False)
class Graph:
    """An SGraph: a directed graph that may have loops and parallel edges.

    Attributes:
        vertices: A DataFrame with the column `__id`, and the attributes.
        edges: A DataFrame with the columns `__src_id` and `__dst_id`, and the attributes.
    """

    vertices: pandas.DataFrame
    edges: pandas.DataFrame

    def to_networkx(self) -> Any:
        """Convert the graph to networkx. An attribute whose value is missing is left out.

        Returns:
            A `networkx.MultiDiGraph`.

        Raises:
            MissingLibraryError: networkx is not installed.
        """
        try:
            import networkx
        except ImportError:
            raise MissingLibraryError(
                "to_networkx needs networkx. Install it with `pip install networkx`."
            ) from None

        graph = networkx.MultiDiGraph()
        graph.add_nodes_from((row.pop(VERTEX_ID), row) for row in _rows(self.vertices))
        graph.add_edges_from(
            (row.pop(SOURCE_ID), row.pop(TARGET_ID), None, row) for row in _rows(self.edges)
        )
        return graph

    def __repr__(self) -> str:
        return f"<Graph of {len(self.vertices)} vertices and {len(self.edges)} edges>"


def _rows(frame: pandas.DataFrame) -> list[dict[Any, Any]]:
    import pandas as pd

    rows: list[dict[Any, Any]] = [{} for _ in range(len(frame))]
    for name, column in frame.items():
        for row, value in zip(rows, column.tolist()):
            if value is not None and value is not pd.NA and value is not pd.NaT:
                row[name] = value
    return rows


@public("archiver.foreign.graphlab")
@dataclass(repr=False)
class SavedModel:
    """A toolkit model, kept as its files. Only the old library can run it.

    Attributes:
        name: The toolkit's name for its class, or "" if the files do not say.
        files: The bytes of each file, by its path in the model's folder, with `/` between names.
    """

    name: str
    files: dict[str, bytes]

    def save(self, path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> None:
        """Write the model's files to a folder that `turicreate.load_model` can open.

        Args:
            path: A new or empty folder: a path or a URL.
            storage_options: Settings for the server of a URL, as in `archiver.dump`.

        Raises:
            PathInUseError: The path is a file, or a folder that is not empty.
            UsageError: A name in `files` leads outside the folder.
            StorageError: The disk or the server failed.
        """
        location = locate(path, storage_options)
        storage, url = location.storage, location.url
        for name in self.files:
            if not stays_inside(name):
                raise UsageError(
                    f"{url}: the model's file {shown(name)} would lie outside this "
                    "folder, so nothing was written. Rename it in `files`."
                )
        with storage_errors(url, "write the model"):
            if storage.kind(location.path) == "file" or storage.entries(location.path):
                raise PathInUseError(f"{url}: this path is in use. Use a new or empty folder.")
            for name, data in self.files.items():
                storage.make_folder(split(location.child(name))[0])
                storage.create(location.child(name), len(data)).write_whole(data)

    def __repr__(self) -> str:
        return f"<SavedModel {self.name!r} of {len(self.files)} files>"
