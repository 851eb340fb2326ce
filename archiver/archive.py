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
    kind: str
    nbytes: int
    stored_nbytes: int
    """After compression."""


@public("archiver")
class Archive:
    """One state of an archive, from `archiver.open`.

    Listing it builds no objects, and imports none of the archive's libraries. Its stream is parsed
    once for all outlines, scans and selections. If the archive is overwritten, a call that needs
    data which is gone raises `ArchiveChangedError`.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._first: Node | None = None

    def _root(self) -> Node:
        self._contents.check_open()
        self._first = self._first or first_dump(self._contents)
        return self._first

    @property
    def metadata(self) -> Metadata:
        """What the writer passed as `metadata=`."""
        return copy.deepcopy(self._contents.metadata)

    @property
    def version(self) -> str | None:
        """The format's version, such as "2.0". None for a plain pickle."""
        reader = self._contents.reader
        return reader.manifest.version if reader else None

    @cached_property
    def stores(self) -> Sequence[StoreSummary]:
        """The bulk data: each store has a `kind`, `nbytes` and `stored_nbytes`."""
        manifest = self._contents.manifest
        stores = manifest.stores if manifest else ()
        return tuple(StoreSummary(each.kind, each.nbytes, each.stored_nbytes) for each in stores)

    def untrusted(self) -> list[str]:
        """Return the names that loading would need the caller to trust, sorted."""
        return untrusted_names(self._contents)

    def outline(self) -> Outline:
        """Return the tree of the first dump, with types, dtypes, shapes and sizes."""
        return Outline(self._root())

    def verify(self, *, progress: Progress = False) -> None:
        """Check every digest. Raise `CorruptArchiveError`, naming the objects that are damaged."""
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
        """Return the first dump's object, new on each call. The options are those of `load`."""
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
        return load_part(self._root(), options)

    def lazy(self, select: Any = None) -> Any:
        """Return the saved dicts, lists and tuples, with a `LazyArray` in place of each array.

        It reads no bulk data, and needs no trust. A torch module becomes the dict of its tensors.
        Any other value that has bulk data or needs trust, such as a frame, becomes its outline.
        The lazy arrays of an archive at a path or a URL still work after `close`.

        Args:
            select: The way to a part of the object, as in `load`.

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
        """Return a reader of a table's rows, which fetches and verifies only the chunks it needs.

        It needs no trust, and no library but pyarrow. Keep the archive open while it is read.

        Args:
            select: The way to a `Table`, or to one of pandas, Arrow or polars, as in `load`.
            columns: Names, in the order wanted. By default, all but those of Python objects.
            rows: A slice of row numbers, which count the table's rows before `filters`.
            filters: The rows to keep: a list of conditions such as `("id", ">=", 100)` that must
                all hold, a list of such lists of which one must, or a `pyarrow.compute.Expression`.

        Raises:
            SelectionError: There is no such key or column.
            UsageError: The value is not a table, or `rows` or `filters` does not fit it.
        """
        from archiver.tree.scanning import scan

        self._contents.require_reader("be scanned")
        return scan(self._root(), select, columns, rows, filters)

    def dataset(self, select: Any = None) -> Any:
        """Return a table as a `pyarrow.dataset.Dataset`, for DuckDB and other query engines.

        Each query reads only the columns that it uses, and skips by its filter as `scan` does.
        Keep the archive open while the dataset is used.

        Args:
            select: The way to the table, as in `scan`.

        Raises:
            SelectionError: There is no such key.
            UsageError: The value is not a table.
        """
        from archiver.tree.queries import Dataset

        return Dataset(*self._table(select))

    def scan_polars(self, select: Any = None) -> Any:
        """Return a table as a `polars.LazyFrame`, whose queries read only what they need.

        Keep the archive open until they have run.

        Args:
            select: The way to the table, as in `scan`.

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
        self._first = None
        self._contents.close()

    def __enter__(self) -> Archive:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        about = "encrypted" if self._contents.is_locked else f"{len(self.stores)} stores"
        return f"<Archive {self._contents.url!r}, {about}>"
