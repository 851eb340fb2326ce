"""`Archive`: look at an archive, check it, and load from it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from archiver.container.format.records import Metadata
from archiver.names import public
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.loading import untrusted_names
from archiver.pickling.load.options import LoadOptions
from archiver.pickling.load.trust import Trusted
from archiver.runtime.progress import Meter, Progress
from archiver.tree.loading import load_first, load_part
from archiver.tree.node import Node, damage_error, first_dump
from archiver.tree.outline import Outline

if TYPE_CHECKING:
    import pyarrow


@dataclass(frozen=True)
class StoreSummary:
    """One item of `Archive.stores`: the bulk data of an array, a tensor, a frame or the like."""

    kind: str
    """The type of the store, as the format names it."""
    nbytes: int
    """Its size in bytes, before compression."""
    stored_nbytes: int
    """Its size in the archive, after compression."""


@public("archiver")
class Archive:
    """An open archive, as `archiver.open` returns it.

    Looking at it builds no objects, and imports none of the libraries that its objects need. It
    shows the archive as it was when it was opened. If the archive is overwritten meanwhile, a call
    that needs data which is gone raises `ArchiveChangedError`.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._first: Node | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_contents": self._contents.open_state(), "_first": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _contents=Contents.from_open_state(state["_contents"]))

    def _root(self) -> Node:
        self._contents.check_open()
        self._first = self._first or first_dump(self._contents)
        return self._first

    @property
    def metadata(self) -> Metadata:
        """A copy of the dict that was saved with `metadata=`."""
        return copy.deepcopy(self._contents.metadata)

    @property
    def version(self) -> str | None:
        """The version of the format, such as "2.0". None for a file of another format."""
        reader = self._contents.reader
        return reader.manifest.version if reader else None

    @cached_property
    def stores(self) -> Sequence[StoreSummary]:
        """The kind and the size of each piece of bulk data."""
        manifest = self._contents.manifest
        stores = manifest.stores if manifest else ()
        return tuple(StoreSummary(each.kind, each.nbytes, each.stored_nbytes) for each in stores)

    def untrusted(self) -> list[str]:
        """List what a load would need in `trusted=`.

        Returns:
            The dotted names of the classes and functions, sorted. Empty if there is only data.

        Raises:
            CorruptArchiveError: The pickle stream is damaged.
            DecryptionError: The archive is encrypted, and was opened without a key.
        """
        return untrusted_names(self._contents)

    def outline(self) -> Outline:
        """Describe the saved object without loading it. Print the result to see its tree.

        Returns:
            The types, dtypes, shapes and sizes of the first saved object and of its parts.

        Raises:
            CorruptArchiveError: The pickle stream is damaged.
            DecryptionError: The archive is encrypted, and was opened without a key.
        """
        return Outline(self._root())

    def verify(self, *, progress: Progress = False) -> None:
        """Read the whole archive, and check it against its digests.

        Args:
            progress: True for a progress bar, or a function, as in `archiver.load`.

        Raises:
            CorruptArchiveError: The archive is damaged. The message names the damaged objects.
            UsageError: The file is of another format, which has no digests.
        """
        reader = self._contents.require_stored("be verified")
        with closing(Meter(progress, "Verifying")) as meter:
            damage = reader.find_damage(meter)
        if damage:
            raise damage_error(self._contents, sorted(damage.values()), damage)

    def load(
        self,
        *,
        trusted: Trusted = (),
        select: Any = None,
        like: Any = None,
        mmap: bool = False,
        verify: bool = True,
        device: Any = None,
        rename: Mapping[str, Any] | None = None,
        placeholders: bool = False,
        progress: Progress = False,
    ) -> Any:
        """Load the saved object, or a part of it. Each call returns new objects.

        Args:
            trusted: Classes and functions to allow besides data, as in `archiver.load`.
            select: The part to load, as in `archiver.load`.
            like: A JAX tree that gives the result its structure, as in `archiver.load`.
            mmap: True maps large arrays into memory instead of reading them.
            verify: False does not check the bulk data against its digests.
            device: Where tensors that were saved on an accelerator go, as in `archiver.load`.
            rename: New names for classes that have moved, as in `archiver.load`.
            placeholders: True gives a `Placeholder` for each object that cannot be built.
            progress: True for a progress bar, or a function, as in `archiver.load`.

        Returns:
            The first saved object, or the selected part of it.

        Raises:
            UntrustedError: The object needs classes or functions that are not in `trusted`.
            SelectionError: `select` names nothing that was saved.
            CorruptArchiveError: The archive is damaged, or exceeds a limit.
            ArchiveChangedError: The archive has been overwritten since it was opened.
            ArchiveError: Any other error of `archiver.load`.
        """
        options = LoadOptions(
            trusted=trusted,
            select=select,
            like=like,
            mmap=mmap,
            verify=verify,
            device=device,
            rename=rename,
            placeholders=placeholders,
            progress=progress,
        )
        if options.select is None:
            return load_first(self._contents, options)
        self._contents.is_trusted |= trusted is True
        return load_part(self._root(), options)

    def lazy(self, select: Any = None) -> Any:
        """Load the structure of the saved object, and leave its arrays to be read later.

        This reads no bulk data, and needs no trust. If the archive is at a path or a URL, the lazy
        arrays still work after `close`.

        Args:
            select: The part to load, as in `archiver.load`.

        Returns:
            The saved dicts, lists and tuples, with a `LazyArray` in place of each array. A torch
                module becomes the dict of its tensors. Any other value that has bulk data or needs
                trust, such as a frame, becomes its outline.

        Raises:
            SelectionError: `select` names nothing that was saved.
        """
        from archiver.tree.lazy import lazy_tree

        return lazy_tree(self._root(), select)

    def scan(
        self,
        select: Any = None,
        *,
        columns: Iterable[Any] | None = None,
        rows: slice | None = None,
        filters: Any = None,
    ) -> pyarrow.RecordBatchReader:
        """Read a saved table in batches, fetching only the columns and rows that are asked for.

        This needs no trust, and no library but pyarrow. Keep the archive open while you read.

        Args:
            select: The keys that lead to the table, as in `archiver.load`. It may be a table of
                pandas, Arrow, polars or `archiver.tables`.
            columns: The names of the columns, in the order wanted. By default, all columns except
                those that hold Python objects.
            rows: A slice of row numbers. The rows are counted before `filters` is applied.
            filters: The rows to keep. Give a list of conditions such as `("id", ">=", 100)`, all of
                which must hold; or a list of such lists, one of which must hold; or a
                `pyarrow.compute.Expression`.

        Returns:
            A reader that yields verified Arrow record batches.

        Raises:
            SelectionError: There is no such key or column.
            UsageError: The value is not a table, or `rows` or `filters` does not fit it.
        """
        from archiver.tree.scanning import scan

        self._contents.require_reader("be scanned")
        return scan(self._root(), select, columns, rows, filters)

    def dataset(self, select: Any = None) -> Any:
        """Offer a saved table to DuckDB or another query engine.

        Each query reads only the columns that it uses, and skips rows by its filter as `scan` does.
        Keep the archive open while the dataset is used.

        Args:
            select: The keys that lead to the table, as in `scan`.

        Returns:
            A `pyarrow.dataset.Dataset`.

        Raises:
            SelectionError: There is no such key.
            UsageError: The value is not a table.
        """
        from archiver.tree.queries import Dataset

        return Dataset(*self._table(select))

    def scan_polars(self, select: Any = None) -> Any:
        """Offer a saved table to polars, whose queries then read only what they need.

        Keep the archive open until the queries have run.

        Args:
            select: The keys that lead to the table, as in `scan`.

        Returns:
            A `polars.LazyFrame`.

        Raises:
            SelectionError: There is no such key.
            UsageError: The value is not a table, or polars cannot hold its columns.
        """
        from archiver.tree.queries import lazy_frame

        return lazy_frame(*self._table(select))

    def _table(self, select: Any) -> tuple[Node, pyarrow.Schema]:
        from archiver.tree.scanning import find_table, scan_table

        self._contents.require_reader("be scanned")
        node = find_table(self._root(), select)
        return node, scan_table(node).schema

    def close(self) -> None:
        """Close the archive's files. Closing it again does nothing."""
        self._first = None
        self._contents.close()

    def __enter__(self) -> Archive:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        about = "encrypted" if self._contents.is_locked else f"{len(self.stores)} stores"
        return f"<Archive {self._contents.url!r}, {about}>"
