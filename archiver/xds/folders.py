"""Access a zarr store's files on any of our back ends, directly or as a zarr-python `Store`.

Invariant: zarr-python sees no metadata that names a codec which could run code.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any, NamedTuple

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from archiver.codecs.zarr import CODECS, NUMCODECS
from archiver.errors import (
    ArchiveError,
    ConflictError,
    CorruptArchiveError,
    UntrustedError,
    UsageError,
    printable,
    shown,
    storage_errors,
)
from archiver.storage import StorageOptions, locate_folder
from archiver.storage.base import Buffer, Location, split

GROUP, ARRAY, ATTRIBUTES, CONSOLIDATED, NODE = (
    *(".zgroup", ".zarray", ".zattrs", ".zmetadata"),
    "zarr.json",
)
PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")
"""The name under which `Folder.put` stages a file."""

_MAX_FILE_BYTES = 1 << 40


def at(store: Any, options: StorageOptions) -> Folder:
    if not isinstance(store, str | os.PathLike):
        raise UsageError(f"store must be a path or a URL, not {type(store).__name__}.")
    return Folder(locate_folder(store, options))


class Folder(NamedTuple):
    """A folder of a zarr store. It can be pickled, for tasks in other processes."""

    location: Location

    @property
    def url(self) -> str:
        return printable(self.location.url, 2000)

    def child(self, name: str) -> Folder:
        return Folder(self.location._replace(path=self.location.child(name))) if name else self

    def entries(self) -> dict[str, int | None]:
        """Return a size for each file, and None for each folder."""
        with self._errors("read"):
            return self.location.storage.entries(self.location.path)

    def folders(self) -> list[str]:
        """Return the names of the folders inside. As in zarr, a link to a folder is one."""
        storage, child = self.location.storage, self.location.child
        with self._errors("read"):
            return sorted(
                name
                for name, size in self.entries().items()
                if size is None or (not storage.remote and storage.kind(child(name)) == "folder")
            )

    def files(self) -> Iterator[str]:
        for name, size in self.entries().items():
            inner = self.child(name).files() if size is None else None
            yield from [name] if inner is None else (f"{name}/{each}" for each in inner)

    def has(self, name: str) -> bool:
        with self._errors("read"):
            return self.location.storage.kind(self.location.child(name)) == "file"

    def get(self, name: str, span: slice | None = None) -> Buffer | None:
        storage, path = self.location.storage, self.location.child(name)
        with self._errors("read"), suppress(FileNotFoundError):
            if span is None:
                return storage.read(path, _MAX_FILE_BYTES).data
            with closing(storage.open(path)) as source:
                start, stop, _ = span.indices(source.size())
                return source.read(start, max(stop - start, 0))
        return None

    def get_json(self, name: str) -> dict[str, Any]:
        """Return the JSON object in a file, or an empty dict if the file is missing."""
        data = self.get(name)
        with self.malformed(name):
            found = {} if data is None else json.loads(bytes(data))
            if type(found) is not dict:
                raise ValueError("it is not a JSON object")
        return found

    def put(self, name: str, data: Buffer) -> None:
        """Write a file, atomically if the back end allows it."""
        with self._errors("write"):
            try:
                self._replace_file(name, data)
            except FileNotFoundError:
                self.location.storage.make_folder(split(self.location.child(name))[0])
                self._replace_file(name, data)
            except ConflictError:  # This file system cannot rename onto an existing file.
                self.delete(name)
                self._replace_file(name, data)

    def put_json(self, name: str, value: Any) -> None:
        self.put(name, json.dumps(value, indent=2).encode())

    def make(self) -> None:
        with self._errors("write"):
            self.location.storage.make_folder(self.location.path)

    def delete(self, name: str) -> None:
        with self._errors("write"):
            self.location.storage.delete(self.location.child(name))

    def remove(self) -> None:
        for name, size in self.entries().items():
            self.child(name).remove() if size is None else self.delete(name)
        self.location.storage.remove_folder(self.location.path)

    def _replace_file(self, name: str, data: Buffer) -> None:
        storage, path = self.location.storage, self.location.child(name)
        staging = f"{split(path)[0]}/.{os.urandom(8).hex()}.partial"
        sink = storage.replace(path, staging)
        try:
            sink.write_whole(data)
        except BaseException:
            with suppress(OSError):
                if storage.stages:
                    storage.delete(staging)
            raise

    def _errors(self, action: str) -> AbstractContextManager[None]:
        return storage_errors(self.url, f"{action} the zarr store")

    @contextmanager
    def malformed(self, what: str) -> Iterator[None]:
        """Turn any exception from parsing a damaged file into a CorruptArchiveError."""
        try:
            yield
        except (ArchiveError, MemoryError):
            raise
        except Exception as error:
            raise CorruptArchiveError(
                f"{self.url}: {printable(what)} is damaged ({printable(repr(error))}). "
                "Restore the store from a copy, or write it again."
            ) from error


def check_codecs(metadata: Any, url: str) -> None:
    """Refuse the metadata of an array or a group if it names a codec that could run code."""
    pending = [metadata]
    while pending:
        node = pending.pop()
        if type(node) is list:
            pending += node
        elif type(node) is dict:
            for key, value in node.items():
                if key in ("codecs", "index_codecs", "compressor", "filters") and value:
                    for codec in value if type(value) is list else [value]:
                        _check_codec(codec, url)
                pending.append(None if key == "attributes" and node is metadata else value)


def _check_codec(codec: Any, url: str) -> None:
    named = codec if type(codec) is dict else {"name": codec}
    for key, known in (("id", NUMCODECS), ("name", CODECS | {"sharding_indexed"})):
        if key in named and str(named[key]) not in known:
            raise UntrustedError(
                f"{url}: this array needs the codec {shown(named[key])}, which "
                "could run code. If you trust the writer, read it with zarr itself."
            )


def unfinished(folder: Folder, cause: str, remedy: str = "") -> CorruptArchiveError:
    return CorruptArchiveError(
        f"{folder.url}: a write of this column did not finish: {cause}. Write the "
        f"column again, or leave it out with the columns= of xds_from_zarr.{remedy}"
    )


class FolderStore(Store):
    """A `Folder` as a zarr store. With `strict`, a missing chunk is an error, not fill values."""

    supports_writes = supports_deletes = supports_listing = True
    supports_partial_writes = False

    def __init__(self, folder: Folder, *, read_only: bool, strict: bool = False) -> None:
        super().__init__(read_only=read_only)
        self._folder, self._strict = folder, strict

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FolderStore) and self._folder.url == other._folder.url

    def __repr__(self) -> str:
        return self._folder.url

    def with_read_only(self, read_only: bool = False) -> FolderStore:
        return FolderStore(self._folder, read_only=read_only, strict=self._strict)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data = await asyncio.to_thread(self._get, key, _span(byte_range))
        return None if data is None else prototype.buffer.from_bytes(data)

    def _get(self, key: str, span: slice | None) -> Buffer | None:
        parent, name = split(key)
        if name == CONSOLIDATED:  # It may be stale, and holds nothing that the other files lack.
            return None
        data = self._folder.get(key, span)
        if data is None and self._strict:
            raise unfinished(self._folder, f"the chunk {key} is missing")
        if data is not None and name in (ARRAY, NODE, GROUP):
            with self._folder.malformed(key):
                metadata = json.loads(bytes(data))
                metadata.pop("consolidated_metadata", None)
            check_codecs(metadata, self._folder.child(parent).url)
            return json.dumps(metadata).encode()
        return data

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> list[Any]:
        return [await self.get(key, prototype, span) for key, span in key_ranges]

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._folder.has, key)

    async def set(self, key: str, value: Any) -> None:
        self._check_writable()
        await asyncio.to_thread(self._folder.put, key, value.as_numpy_array().data.cast("B"))

    async def set_partial_values(self, key_start_values: Any) -> None:
        """Abstract in zarr before 3.1.3. Never called, as `supports_partial_writes` is False."""
        raise NotImplementedError

    async def delete(self, key: str) -> None:
        self._check_writable()
        await asyncio.to_thread(self._folder.delete, key)

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        prefix = prefix.strip("/")
        for name in await asyncio.to_thread(sorted, self._folder.child(prefix).files()):
            yield f"{prefix}/{name}" if prefix else name

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in sorted(await asyncio.to_thread(self._folder.child(prefix.strip("/")).entries)):
            yield name


def _span(request: Any) -> slice | None:
    if request is None:
        return None
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    return slice(
        request.offset if isinstance(request, OffsetByteRequest) else -request.suffix, None
    )
