"""`shuffle`: the rows of an archive's table, in a `Shuffler`'s order, as a new archive."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import pyarrow as pa

from archiver.arguments import argument, whole_number
from archiver.codecs.arrow.streams import Stream
from archiver.codecs.frames import encoding
from archiver.container.encryption.keys import DecryptWith, EncryptTo
from archiver.container.files.opening import Format
from archiver.container.signing.keys import SignedBy, SignWith
from archiver.container.write.reuse import warn_of_plain_text
from archiver.errors import (
    ArchiveError,
    DuplicatedKeysError,
    UnpicklableError,
    UsageError,
    printable,
    shown,
)
from archiver.names import public
from archiver.pickler import Pickler
from archiver.pickling.load.contents import Contents
from archiver.pickling.save.metadata import checked_metadata
from archiver.runtime.progress import Meter, Progress
from archiver.storage import PathOrFile, StorageOptions
from archiver.training import columns, hashing
from archiver.training.finding import find_tables
from archiver.training.sorting import RepeatedHashError, Sorter
from archiver.tree.scanning import Scan

_TRANSFER_BYTES = 96 << 20
"""The part of the memory limit that is kept for partitions being read or written."""
_PARTITION_BYTES = 8 << 20
"""Small, so that writing them takes little memory, and a reader's seed has more to shuffle."""
_KEY_TYPES = (
    pa.types.is_integer,
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_binary,
    pa.types.is_large_binary,
    pa.types.is_fixed_size_binary,
)


@public("archiver.training")
def shuffle(
    source: PathOrFile,
    target: PathOrFile,
    *,
    key: Any,
    salt: str | bytes,
    select: Any = None,
    memory_limit: int = 1 << 30,
    format: Format | None = None,
    metadata: Mapping[str, Any] | None = None,
    compression: str | None = None,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    sign_with: SignWith = None,
    encrypt_to: EncryptTo = None,
    progress: Progress = False,
    source_options: StorageOptions = None,
    target_options: StorageOptions = None,
) -> None:
    """Shuffle the rows of a saved table into a new archive. The table need not fit in memory.

    The rows are ordered by the MD5 of the salt and the key, as in `Shuffler`. The new archive holds
    only that table, as a `pyarrow.Table`, with the source's metadata.

    Args:
        source: The archive that holds the table: a path, a URL or a file object.
        target: Where to write the new archive. It may be the same path as `source`.
        key: The name of a column of integers, text or bytes, with no nulls and no duplicates.
        salt: Text or bytes. A different salt gives a different order.
        select: The key of the table, as in `load`. It is needed if the archive has several.
        memory_limit: In bytes. Rows that exceed it are kept in the system's temporary folder.
        format: The target's format, as in `dump`.
        metadata: JSON values to add to the source's metadata.
        compression: The target's compression, as in `dump`.
        signed_by: Public keys, as in `load`. One of them must have signed the source.
        decrypt_with: The private key for an encrypted source, as in `load`.
        sign_with: A private key to sign the target with, as in `dump`.
        encrypt_to: The public keys to encrypt the target to, as in `dump`. Without it, the target
            is not encrypted, and there is a warning if the source is.
        progress: Whether and how to report progress, as in `dump`.
        source_options: Credentials and settings for the source's back end.
        target_options: Credentials and settings for the target's back end.

    Raises:
        DuplicatedKeysError: Two rows have the same key. They are its `item1` and `item2`.
        SelectionError: The archive has no such key, or the table has no such column.
        UsageError: The archive has no table or several, the key column has nulls or another type,
            or a column holds Python objects.
        ArchiveNotFoundError: There is no archive at `source`.
        CorruptArchiveError: The source is damaged.
        SignatureError: The source is not signed by one of the keys in `signed_by`.
        DecryptionError: The source is encrypted, and `decrypt_with` is missing or wrong.
        PathInUseError: `target` holds something that is not an archive.
        StorageError: A disk or a server failed, or the temporary folder is full.
    """
    salt_hash, limit = hashing.salted(salt), whole_number("memory_limit", memory_limit)
    with closing(Contents(source, source_options, signed_by, decrypt_with)) as contents:
        (store, where), *others = find_tables(contents, select)
        if others:
            first, second = (
                each.removeprefix(f"{contents.url}: ") for each in (where, others[0].where)
            )
            raise UsageError(
                f"{contents.url}: there are {len(others) + 1} tables, such as {first} and "
                f"{second}, so {argument('select')} the one to shuffle."
            )
        if objects := Scan(contents, store, where, []).objects:
            raise UsageError(
                f"{where}: the column {shown(objects[0])} holds Python objects, which a shuffle "
                "would lose. Drop it, or dump the frame as pyarrow.Table.from_pandas(frame)."
            )
        scan = Scan(contents, store, where, None)
        rows = _Rows(scan.schema, _key_column(contents, store, where, scan.schema, key), where)
        room = max(limit - _TRANSFER_BYTES, limit // 4)
        sorter = Sorter(rows.movable_schema, tempfile.gettempdir(), room, eager=True)
        pickler = Pickler(  # Before the long read, so that a wrong target is refused at once.
            target,
            format=format,
            metadata={**contents.metadata, **checked_metadata(metadata)},
            compression=compression,
            sign_with=sign_with,
            encrypt_to=encrypt_to,
            progress=progress,
            storage_options=target_options,
        )
        with pickler, closing(sorter):
            if encrypt_to is None and contents.manifest and contents.manifest.outer:
                warn_of_plain_text("the shuffled archive", f"its source {contents.url}")
            try:
                with closing(Meter(progress, "Reading")) as meter:
                    _fill(sorter, scan, rows, salt_hash, meter)
                _write(pickler, sorter, rows)
            except RepeatedHashError as repeat:
                raise rows.duplicate_error(repeat.rows) from None


def _key_column(contents: Contents, store: int, where: str, schema: pa.Schema, key: Any) -> int:
    found = Scan(contents, store, where, [key]).schema
    if len(found) > 1:
        raise UsageError(f"{where} has {len(found)} columns named {shown(key)}. Use another key.")
    if not any(is_type(columns.movable_type(found.types[0])) for is_type in _KEY_TYPES):
        raise UsageError(
            f"{where}: the column {shown(key)} has the type {printable(found.types[0])}. Choose "
            "a key of integers, text or bytes."
        )
    return schema.get_field_index(found.names[0])


class _Rows:
    """Turns a table's batches into the sorter's, and back."""

    def __init__(self, schema: pa.Schema, key: int, where: str) -> None:
        self._schema, self._key, self._where = schema, key, where
        self._categories: dict[int, columns.Categories] = {}
        kinds = [hashing.HASH]
        for number, field in enumerate(schema):
            if isinstance(field.type, pa.DictionaryType):
                self._categories[number] = columns.Categories(field.type)
                kinds.append(pa.int64())
            else:
                columns.check_movable(field, where)
                kinds.append(columns.movable_type(field.type))
        self.movable_schema = pa.schema([("", kind) for kind in kinds])

    def hashed(self, batch: pa.RecordBatch, salt_hash: Any) -> pa.RecordBatch:
        keys = columns.movable(batch.column(self._key))
        if keys.null_count:
            raise UsageError(
                f"{self._where}: the column {shown(self._schema.names[self._key])} has nulls. "
                "Fill them, or use another key."
            )
        keys = keys.cast(pa.large_string()) if pa.types.is_integer(keys.type) else keys
        arrays = [hashing.hash_keys(salt_hash, keys.cast(pa.large_binary()))]
        for number, array in enumerate(batch.columns):
            categories = self._categories.get(number)
            arrays.append(categories.encode(array) if categories else columns.movable(array))
        return pa.RecordBatch.from_arrays(arrays, schema=self.movable_schema)

    def final_schema(self) -> pa.Schema:
        """Call it when no more batches will be hashed."""
        for number, categories in self._categories.items():
            field = self._schema.field(number).with_type(categories.finish())
            self._schema = self._schema.set(number, field)
        return self._schema

    def restored(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        arrays = []
        for number, (array, kind) in enumerate(zip(batch.columns[1:], self._schema.types)):
            categories = self._categories.get(number)
            arrays.append(categories.decode(array) if categories else columns.restored(array, kind))
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema)

    def duplicate_error(self, batch: pa.RecordBatch) -> DuplicatedKeysError:
        name = self.final_schema().names[self._key]
        first, second = self.restored(batch[:2]).to_pylist()
        return DuplicatedKeysError(
            f"{self._where}: more than one row has {shown(first[name])} in the column "
            f"{shown(name)}. Choose a key that is different in every row.",
            first,
            second,
        )


def _fill(sorter: Sorter, scan: Scan, rows: _Rows, salt_hash: Any, meter: Meter) -> None:
    frame = scan.frame
    meter.expect(frame.chunk_starts[-1])
    for partition in frame.partitions:  # One at a time: a scan of them all would read ahead.
        span = frame.rows_of(partition)
        for batch in scan.batches(range(span.start, span.stop)):
            size = _weight(batch) + len(batch) * hashing.HASH.byte_width
            step = 1 + len(batch) * sorter.block_bytes // size
            for start in range(0, len(batch), step):
                hashed = rows.hashed(batch[start : start + step], salt_hash)
                sorter.add(hashed, _weight(hashed))
            if step < len(batch):  # The last slice would keep the whole partition in memory.
                sorter.seal(check=True)
            del batch, hashed
            pa.default_memory_pool().release_unused()  # Or it stays beside what comes next.
            before, after = (
                frame.chunk_starts[-1] * n // frame.rows for n in (span.start, span.stop)
            )
            meter.advance(after - before)


def _weight(batch: pa.RecordBatch) -> int:
    return sum(map(encoding.weight, batch.columns))


def _write(pickler: Pickler, sorter: Sorter, rows: _Rows) -> None:
    try:
        pickler.dump(Stream(rows.final_schema(), map(rows.restored, sorter), _PARTITION_BYTES))
    except UnpicklableError as error:  # How a dump reports any failure of a stream's source.
        if isinstance(error.__cause__, RepeatedHashError | ArchiveError):
            raise error.__cause__ from None
        raise
