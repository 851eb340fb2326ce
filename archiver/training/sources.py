"""Describe a reader's tables once, and open them again in each process that reads them.

Invariant: rows come only from an archive whose content is the one that was first opened.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import pyarrow as pa

from archiver.container.encryption.keys import DecryptWith
from archiver.container.format.chunk_codec import DIGESTS, FAST
from archiver.container.signing.keys import SignedBy
from archiver.errors import (
    ArchiveChangedError,
    ArchiveNotFoundError,
    DecryptionError,
    SignatureError,
)
from archiver.pickling.load.contents import Contents
from archiver.storage import StorageOptions, locate
from archiver.storage.local import LocalStorage
from archiver.training.features import Feature
from archiver.training.finding import find_tables
from archiver.training.recipe import Recipe
from archiver.tree.scanning import Scan

_MOST_OPEN = 16

Keys = tuple[SignedBy, DecryptWith]


class Origin(NamedTuple):
    """How to open an archive again, and to tell that it is the same."""

    path: str
    options: StorageOptions
    keys: Keys
    content_digest: str

    def open(self) -> Contents:
        try:
            contents = Contents(self.path, self.options, *self.keys)
        except (ArchiveNotFoundError, DecryptionError, SignatureError) as error:
            raise self._changed() from error
        if _content_digest(contents) != self.content_digest:
            contents.close()
            raise self._changed()
        return contents

    def _changed(self) -> ArchiveChangedError:
        return ArchiveChangedError(
            f"{locate(self.path, self.options).url}: the archive was replaced or removed after "
            "the BatchReader had opened it. Make a new BatchReader."
        )


class Table(NamedTuple):
    origin: Origin
    store: int
    where: str
    row_starts: list[int]
    """Each partition's first row, and then the number of rows."""
    digest: str
    """A digest of its data. A copy, or a second dump of the same table, has the same one."""


def _content_digest(contents: Contents) -> str:
    return contents.reader.manifest.content_digest if contents.reader else ""


def describe(
    path: str, select: Any, options: StorageOptions, keys: Keys, recipe: Recipe
) -> Iterator[Table]:
    """Yield an archive's tables, and bind the recipe to them."""
    location = locate(path, options)
    is_local = isinstance(location.storage, LocalStorage)  # Then a later chdir must not matter.
    path = f"file://{location.path}" if is_local else path  # In a URL, `$` is not expanded again.
    with closing(Contents(path, options, *keys)) as contents:
        origin = Origin(path, options, keys, _content_digest(contents))
        for store, where in find_tables(contents, select):
            if recipe.wants_all:
                recipe.add_other_columns(Scan(contents, store, where, None).schema.names)
            scan = Scan(contents, store, where, recipe.columns)
            recipe.bind(scan.schema, where)
            for feature in recipe.lacking_widths:
                _measure(feature, Scan(contents, store, where, [feature.column]), where)
            data = repr((scan.frame.row_starts, [chunk.digest for chunk in scan.frame.chunks]))
            digest = DIGESTS[FAST](data.encode())
            yield Table(origin, store, where, scan.frame.row_starts, digest)


def _measure(feature: Feature, scan: Scan, where: str) -> None:
    """Find the first vector now, since a worker's own first rows may have none."""
    for rows in scan.batches(range(scan.frame.rows)):
        feature.measure(rows.column(0), where)
        if not feature.lacks_width:
            return


class OpenTables:
    """Reads partitions for one iteration. Only the archives that were used last stay open."""

    def __init__(self, columns: list[str]) -> None:
        self._columns = columns
        self._open: dict[tuple[str, str], Contents] = {}
        self._last: tuple[Table, Scan] | None = None

    def read(self, table: Table, partition: int) -> pa.RecordBatch:
        if self._last is None or self._last[0] is not table:
            contents = self._contents(table.origin)
            self._last = table, Scan(contents, table.store, table.where, self._columns)
        (rows,) = self._last[1].batches(range(*table.row_starts[partition : partition + 2]))
        return rows

    def close(self) -> None:
        self._last = None
        while self._open:
            self._open.popitem()[1].close()

    def _contents(self, origin: Origin) -> Contents:
        key = origin.path, origin.content_digest
        self._open[key] = contents = self._open.pop(key, None) or origin.open()
        if len(self._open) > _MOST_OPEN:
            self._open.pop(next(iter(self._open))).close()
        return contents
