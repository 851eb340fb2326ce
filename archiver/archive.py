"""`Archive`: look at an archive, check it, and load from it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from archiver.errors import NoMoreDumpsError
from archiver.names import public
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.loading import Loading, LoadOptions, untrusted_names
from archiver.pickling.load.trust import Trusted
from archiver.runtime.gc_pause import gc_paused
from archiver.runtime.progress import Meter, Progress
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

    Only `load` builds objects or imports the archive's libraries. If the archive is overwritten,
    a call that needs data which is gone raises `ArchiveChangedError`.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents, self._manifest = contents, contents.manifest

    @property
    def metadata(self) -> dict[str, Any]:
        """What the writer passed as `metadata=`."""
        return copy.deepcopy(self._contents.metadata)

    @property
    def version(self) -> str | None:
        """The format's version, such as "2.0". None for a plain pickle."""
        return self._manifest.version if self._manifest else None

    @cached_property
    def stores(self) -> Sequence[StoreSummary]:
        """The bulk data: each store has a `kind`, `nbytes` and `stored_nbytes`."""
        stores = self._manifest.stores if self._manifest else ()
        return tuple(StoreSummary(each.kind, each.nbytes, each.stored_nbytes) for each in stores)

    def untrusted(self) -> list[str]:
        """Return the names that loading would need the caller to trust, sorted."""
        return untrusted_names(self._contents)

    def outline(self) -> Outline:
        """Return the tree of the first dump, with types, dtypes, shapes and sizes."""
        for outline in self._contents.outlines():
            return outline
        raise NoMoreDumpsError(f"{self._contents.url}: the archive holds no object.")

    def verify(self, *, progress: Progress = False) -> None:
        """Check every digest. Raise `CorruptArchiveError`, naming the objects that are damaged."""
        reader = self._contents.require_reader("be verified")
        with closing(Meter(progress, "Verifying")) as meter:
            damage = reader.find_damage(meter)
        if damage:
            raise self._contents.damage_error(sorted(damage.values()), damage)

    def load(
        self,
        *,
        trusted: Trusted = (),
        select: Any = None,
        mmap: bool = False,
        verify: bool = True,
        device: Any = None,
        rename: Mapping[str, Any] | None = None,
        progress: Progress = False,
    ) -> Any:
        """Return the first dump's object, new on each call. The options are those of `load`."""
        options = LoadOptions(
            trusted=trusted,
            select=select,
            mmap=mmap,
            verify=verify,
            device=device,
            rename=rename,
            progress=progress,
        )
        loading = Loading(self._contents, options)
        # One pause for all the steps, which ends when their records have been freed.
        with gc_paused() if self._manifest else nullcontext():
            with closing(loading):
                obj = loading.load(last=True)
            del loading
        return obj

    def scan(
        self,
        select: Any = None,
        *,
        columns: Iterable[Any] | None = None,
        rows: slice | None = None,
    ) -> pyarrow.RecordBatchReader:
        """Return a reader of a table's rows, which fetches and verifies only the chunks it needs.

        It needs no trust, and no library but pyarrow. Keep the archive open while it is read.

        Args:
            select: The way to a `Table`, or to one of pandas, Arrow or polars, as in `load`.
            columns: Names, in the order wanted. By default, all but those of Python objects.
            rows: A slice of row numbers.
        """
        from archiver.tree.scanning import scan

        return scan(self._contents, select, columns, rows)

    def close(self) -> None:
        self._contents.close()

    def __enter__(self) -> Archive:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Archive {self._contents.url!r}, {len(self.stores)} stores>"
