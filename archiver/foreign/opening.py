"""Open a file or a folder of any format as an object. Its arrays and tables may stay unread."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np

from archiver.arguments import argument
from archiver.codecs.numpy.unloaded import NUMPY_HAS, Unloaded
from archiver.container.files.opening import OtherFile, open_file, open_location, other_folder
from archiver.container.files.source_file import SourceFile, Window
from archiver.container.format import manifest
from archiver.errors import (
    ArchiveNotFoundError,
    CorruptArchiveError,
    SelectionError,
    UsageError,
    shown,
    storage_errors,
)
from archiver.foreign import left_out
from archiver.foreign.arrays import numpy_files, safetensors_files, unloaded_tensors
from archiver.foreign.detection import TEXT_SUFFIXES, claims_a_format, format_of
from archiver.foreign.kept_files import KeptFile
from archiver.foreign.notes import note, note_left_out
from archiver.foreign.text.options import TextOptions
from archiver.foreign.text.text_files import utf8_path
from archiver.pickling.formats import compressed
from archiver.pickling.formats.raw_data import RawData
from archiver.pickling.formats.safetensors_files import in_order_of, merged, read_index
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.loading import Loading
from archiver.pickling.load.options import LoadOptions
from archiver.pickling.load.trust import Trusted, listed
from archiver.storage import (
    is_device,
)
from archiver.storage.base import Location, Source, split
from archiver.storage.fileobj import FileObjectSource, describe
from archiver.tree.loading import load_next
from archiver.tree.selection import nearest
from archiver.xds import libraries

_INDEX_SUFFIX = ".safetensors.index.json"
_ZARR_FILES = frozenset([".zgroup", ".zarray", "zarr.json"])
SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|bz2|xz|lzma|zst|lz4|z)$", re.IGNORECASE)

File = Location | IO[bytes]


class _AlreadyArchiveError(UsageError):
    pass


class Dumps(list[Any]):
    """The objects of a file with several dumps. If other files are imported too, it is a list."""


def url_of(file: File) -> str:
    return file.url if isinstance(file, Location) else describe(file)


def name_of(file: File) -> str:
    return (
        split(file.url.rstrip("/"))[1] if isinstance(file, Location) else url_of(file).strip("<>")
    )


def _stem(file: File) -> str:
    name = _COMPRESSED_SUFFIX.sub("", name_of(file))
    if shard := SHARD.fullmatch(name):
        return shard[1]
    return name.removesuffix(".index.json").rpartition(".")[0] or name


class Opener:
    """With `lazy`, arrays and tables stay unread until a dump streams them."""

    def __init__(
        self,
        trusted: Trusted,
        options: TextOptions,
        cleanup: ExitStack,
        *,
        lazy: bool,
        as_numpy: bool,
    ) -> None:
        self.metadata: dict[str, Any] = {}
        self._trusted, self._options, self._cleanup = listed(trusted), options, cleanup
        self._lazy, self._as_numpy = lazy, as_numpy
        self._opened: set[str] = set()
        self._columns: dict[str, None] = {}
        """The names of the columns of every table so far."""
        self._csv_url: str | None = None

    def open_entries(self, groups: list[list[File]]) -> dict[str, Any]:
        entries, urls = {}, dict[str, str]()
        for group in groups:
            obj, key, url = self.open_group(group, may_keep=True), _stem(group[0]), url_of(group[0])
            if type(obj) is KeptFile:
                obj, key = obj.for_dump(), name_of(group[0])
            if key in urls:
                raise UsageError(
                    f"{urls[key]} and {url} would both become the entry {key!r}. "
                    "Rename one, or import them into separate archives."
                )
            entries[key], urls[key] = [*obj] if type(obj) is Dumps else obj, url
        return entries

    def add_metadata(self, metadata: Mapping[str, Any], url: str) -> None:
        for key, value in metadata.items():
            if (old := self.metadata.get(key, value)) != value:
                note(url, f"the metadata {shown(key)} is now {shown(value)}, not {shown(old)}.")
            self.metadata[key] = value

    def check_text_columns(self) -> None:
        """Refuse a column to keep as text that no file has, since it is probably misspelled."""
        for name in self._options.text if self._csv_url else ():
            if name not in self._columns:
                hint = nearest(name, self._columns)
                raise SelectionError(f"{self._csv_url}: there is no column {name!r}. {hint}")

    def open_group(self, files: list[File], *, may_keep: bool = False) -> Any:
        """Open one file, or the shards of one model."""
        shards = [shard for file in files if (shard := SHARD.fullmatch(name_of(file)))]
        if not shards:
            return self.open(files[0], may_keep=may_keep)
        count = max(int(shard[3]) for shard in shards)
        if len(set(map(name_of, files))) != count:
            raise UsageError(
                f"{url_of(files[0])}: the model has {count} shards. Name each of them once, or "
                f"its {_INDEX_SUFFIX} file."
            )
        return self._merged([file for file in files if isinstance(file, Location)])

    def open(self, location: File, *, may_keep: bool = False) -> Any:
        """With `may_keep`, a file of no known format gives a `KeptFile` instead of an error."""
        url = url_of(location)
        open_as_object = self._open_or_keep if may_keep else self._open_file
        with storage_errors(url, "read the file"):
            if not isinstance(location, Location):
                return open_as_object(self._held(FileObjectSource(location)), url, None)
            storage = location.storage
            self._opened.add(location.path)
            if is_device(location):
                with open(location.path, "rb") as pipe:
                    return open_as_object(self._held(FileObjectSource(pipe)), url, None)
            try:
                file = self._held(storage.open(location.path))
            except FileNotFoundError:
                return self._open_folder(location)
            if name_of(location).endswith(_INDEX_SUFFIX):
                return self._open_index(file, location)
            return open_as_object(file, url, None if storage.remote else location.path)

    def _open_or_keep(self, file: SourceFile, url: str, local: str | None) -> Any:
        whole = partial(Window, file, 0, file.size)  # A failed reader closes only this window.
        name = _COMPRESSED_SUFFIX.sub("", url.lower())
        try:
            return self._open_file(SourceFile(whole()), url, local)
        except (CorruptArchiveError, UsageError) as error:
            is_text = format_of(file, name) is not None
            is_known = isinstance(error, _AlreadyArchiveError) or claims_a_format(file, name)
            if is_known or self._options.text_format:
                raise
            reason = f"not a table: {str(error).removeprefix(f'{url}: ')}" if is_text else ""
        note(
            url,
            f"kept as bytes, because it is {reason or 'not in a format that archiver can import.'}",
        )
        return KeptFile(RawData(url, "the file", file.size, whole))

    def _held(self, source: Source) -> SourceFile:
        self._cleanup.callback(source.close)
        return self._cleanup.enter_context(SourceFile(source))

    def _open_folder(self, location: Location) -> Any:
        names = location.storage.entries(location.path)
        if manifest.NAME in names:
            obj = self._load(Contents(open_location(location), None))
            note_left_out(location.url, "the archive", left_out.beside_archive(names))
            return obj
        if not _ZARR_FILES.isdisjoint(names):
            libraries.require()
            from archiver.foreign.zarr import importing

            return importing.read(location)
        if folder := other_folder(location):
            obj = self._load(contents := Contents(folder, None))
            note_left_out(location.url, "GraphLab's files", left_out.beside_graphlab(contents))
            return obj
        for suffix in (_INDEX_SUFFIX, ".safetensors"):
            if len(found := [name for name in names if name.endswith(suffix)]) == 1:
                return self._open_model(location, found[0], names)
        if not names:
            raise ArchiveNotFoundError(f"{location.url}: there is no such file. Check the path.")
        from archiver.foreign import parquet_folders

        if (table := parquet_folders.read(location)) is None:
            raise UsageError(
                f"{location.url}: this folder is not in a format that archiver can import. Name "
                "the files in it, or save it as it is with `archiver pack`."
            )
        return self._rows(table)

    def _open_model(self, folder: Location, name: str, entries: dict[str, int | None]) -> Any:
        """Open the one safetensors file or index of a folder."""
        obj = self.open(folder._replace(path=folder.child(name)))
        if (shard := SHARD.fullmatch(name)) and int(shard[3]) > 1:
            missing = "and the folder lacks the others. Copy or download the model again"
            note(folder.url, f"{shown(name)} is one of {int(shard[3])} shards, {missing}.")
        unread = {each: n for each, n in entries.items() if folder.child(each) not in self._opened}
        note_left_out(folder.url, "the tensors", left_out.paths_of(unread))
        return obj

    def _open_index(self, file: SourceFile, location: Location) -> Any:
        folder = location._replace(path=split(location.path)[0])
        places = read_index(file, location.url)
        names = sorted(set(places.values()))
        tensors = self._merged([folder._replace(path=folder.child(name)) for name in names])
        return in_order_of(places, tensors, location.url)

    def _merged(self, shards: list[Location]) -> dict[str, Any]:
        return merged((shard.url, self._open_shard(shard)) for shard in shards)

    def _open_shard(self, shard: Location) -> dict[str, Any]:
        if not isinstance(found := self.open(shard), dict):
            raise UsageError(f"{shard.url}: this shard is not safetensors. Check the file.")
        return found

    def _open_file(self, file: SourceFile, url: str, local: str | None) -> Any:
        name, path = url.lower(), local
        format = format_of(file, name)
        if format is None and (inner := compressed.unpacked(OtherFile(url, file))):
            file, local, name = self._held(inner), None, _COMPRESSED_SUFFIX.sub("", name)
            format = format_of(file, name)
        if self._options.text_format and format in (None, *TEXT_SUFFIXES.values()):
            format = self._options.text_format
        if format == "safetensors":
            tensors, metadata = safetensors_files.read(file, url)
            self.add_metadata(metadata, url)
            return {key: self._array(self._typed(each, key, url)) for key, each in tensors.items()}
        if format == "npy":
            data = RawData(url, "the array", file.size, partial(Window, file, 0, file.size))
            return self._array(numpy_files.read_npy(data, url, partial(self._unpickle, url)))
        if format is not None:
            return self._rows(self._table(format, file, url, local))
        opened = open_file(file.source, url, None)
        self._cleanup.callback(opened.file.close if isinstance(opened, OtherFile) else opened.close)
        if isinstance(opened, OtherFile) and opened.zip and numpy_files.is_npz(opened.zip):
            arrays = numpy_files.read_npz(opened.zip, partial(self._unpickle, url))
            return {key: self._array(each) for key, each in arrays.items()}
        if isinstance(opened, OtherFile) and opened.zip and "xl/workbook.xml" in opened.zip.infos:
            raise UsageError(f"{url}: this is an Excel workbook. Save the sheet as CSV first.")
        if not isinstance(opened, OtherFile) or claims_a_format(file, name):
            return self._load(Contents(opened, None), path)
        try:
            return self._load(Contents(opened, None), path)
        except CorruptArchiveError as error:
            # Anything else is tried as a pickle, because the old protocols have no marker.
            if not re.search("neither an archive nor|this zip has no", str(error)):
                raise
            raise CorruptArchiveError(
                f"{url}: this file is damaged, or not in a format that archiver can import. If it "
                f"is a table in text, name its format (csv, tsv or jsonl) with "
                f"{argument('text_format')}. To save the file as it is, use `archiver pack` on its "
                "folder."
            ) from error

    def _rows(self, table: Any) -> Any:
        self._columns |= dict.fromkeys(table.schema.names)
        return table if self._lazy else table.read_all()

    def _table(self, format: str, file: SourceFile, url: str, local: str | None) -> Any:
        from archiver.foreign import arrow_files

        if format == "Parquet":
            return arrow_files.read_parquet(file, url)
        if format == "Feather":
            return arrow_files.read_feather(file, url)
        from archiver.foreign.text import csv_files, json_lines

        path = utf8_path(file, url, local, self._options.encoding, self._cleanup)
        if format == "jsonl":
            return json_lines.read(path, url, self._options.text)
        self._csv_url = self._csv_url or url
        return csv_files.read(path, url, self._options, "\t" if format == "tsv" else ",")

    def _typed(self, tensor: Unloaded, name: str, url: str) -> Unloaded:
        if not self._as_numpy:
            return tensor
        if tensor.dtype not in NUMPY_HAS:
            remedy = "Leave out --numpy" if self._lazy else "Install torch"
            raise UsageError(
                f"{url}: NumPy has no {tensor.dtype}, the dtype of {shown(name)}. {remedy}."
            )
        return replace(tensor, dtype=np.dtype(tensor.dtype).newbyteorder("<"))

    def _array(self, array: Any) -> Any:
        """Read a contiguous array into memory, unless a dump will stream it."""
        if self._lazy or not isinstance(array, Unloaded):
            return array
        if not array.is_tensor:
            data = np.empty(array.nbytes, np.uint8)
            array.source.read_into(0, [data.data])
            return np.ndarray(array.shape, array.dtype, data, 0, array.strides)
        import torch

        tensor = torch.empty(array.nbytes, dtype=torch.uint8, device="cpu")
        array.source.read_into(0, [tensor.numpy().data])
        dtype = getattr(torch, array.dtype)
        return (
            tensor.view(dtype).reshape(array.shape)
            if array.nbytes
            else tensor.new_empty(array.shape, dtype=dtype)
        )

    def _unpickle(self, url: str, source: Source) -> Any:
        return self._load(Contents(OtherFile(url, SourceFile(source)), None))

    def _load(self, contents: Contents, path: str | None = None) -> Any:
        self._cleanup.callback(contents.close)
        if contents.plain and path:  # It may have been unpacked to another place.
            contents.plain.set_path(path)
        if self._lazy and contents.reader:
            raise _AlreadyArchiveError(
                f"{contents.url}: this is an archive already. To copy it, use `archiver cp`."
            )
        if self._lazy and (found := unloaded_tensors.opened(contents)):
            return found[0]
        options = LoadOptions(trusted=self._trusted, device="cpu" if self._lazy else None)
        if self._lazy and contents.plain:
            contents.plain.leave_tables_unloaded(dump.root for dump in contents.dumps())
        with closing(Loading(contents, options)) as loading:
            if self._lazy and contents.plain and contents.plain.has_one_memo:
                dumps = Dumps()
                while loading.has_more():
                    dumps.append(load_next(loading))
                return dumps[0] if len(dumps) == 1 else dumps
            obj = load_next(loading, last=True)
            if self._lazy and loading.has_more():
                raise UsageError(
                    f"{contents.url}: the file has more data after its first pickle, which would "
                    "be lost. Load the objects in Python, and dump them with archiver.Pickler."
                )
            return obj
