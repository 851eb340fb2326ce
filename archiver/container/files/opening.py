"""Find out what is at a path, and open the container that reads or writes it."""

from __future__ import annotations

import errno
import re
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

from archiver.arguments import argument
from archiver.checks import RESTORE
from archiver.container.files import old_format
from archiver.container.files.base import ContainerReader, ContainerWriter
from archiver.container.files.directory import DirectoryReader, DirectoryWriter, read_manifest
from archiver.container.files.source_file import SourceFile
from archiver.container.files.zip_writer import COMMENT, ZipFileWriter, ZipWriter
from archiver.container.format import manifest
from archiver.container.format.manifest import WRITE_ID
from archiver.errors import (
    ArchiveChangedError,
    ArchiveNotFoundError,
    CorruptArchiveError,
    PathInUseError,
    UsageError,
    shown,
    storage_errors,
)
from archiver.storage import StorageOptions, is_device, is_file_object, locate
from archiver.storage.base import DeniedError, Location, Source
from archiver.storage.fileobj import FileObjectSink, FileObjectSource, describe

if TYPE_CHECKING:
    from archiver.container.files.zip_reader import ZipFiles

Format = Literal["directory", "zip"]

_ZIP_SUFFIXES = (".zip", ".pkl", ".pickle", ".joblib", ".pt", ".pth", ".ckpt")
_OPEN_ATTEMPTS = 5


class OtherFile(NamedTuple):
    """A file that is not an archive. It may be a plain pickle, or of a foreign format."""

    url: str
    file: SourceFile
    zip: ZipFiles | None = None
    """Its files, if it is a zip."""
    location: Location | None = None
    """Where it was opened. Its neighbours are read through the same back end."""


class OtherFolder(NamedTuple):
    """A folder that GraphLab wrote: an archive of format 1.0, or else one bare store."""

    location: Location
    is_bare: bool


def check_format(format: Format | None) -> None:
    if format not in (None, "directory", "zip"):
        raise UsageError(f"{argument('format', format)} is unknown. Use 'directory' or 'zip'.")


class NewPath(str):
    """A path that must be new. The write fails if a file or an archive is there at the commit."""


def open_for_writing(
    path: Any,
    format: Format | None,
    storage_options: StorageOptions,
    *,
    durable: bool,
    remove_old: old_format.Remover,
) -> ContainerWriter:
    """Choose the container, and refuse a path that must not be written. Nothing changes yet."""
    check_format(format)
    if is_file_object(path):
        return _stream_writer(path, format)
    location = locate(path, storage_options, durable=durable)
    with storage_errors(location.url, "write the archive"):
        if is_device(location):
            return _stream_writer(open(location.path, "wb"), format, owned=True)
        found = location.storage.kind(location.path)
        if found:
            present: Format = "zip" if found == "file" else "directory"
            if format not in (None, present):
                raise PathInUseError(
                    f"{location.url}: a {found} is there, and a {format} archive cannot replace "
                    "it safely. Remove it first, choose another path, or use "
                    f"{argument('format', present)}."
                )
            format = present
        elif format is None:
            format = "zip" if location.path.lower().endswith(_ZIP_SUFFIXES) else "directory"
        if format == "zip":
            return ZipFileWriter(location, isinstance(path, NewPath))
        return DirectoryWriter(location, isinstance(path, NewPath), remove_old)


def _stream_writer(
    file: IO[bytes], format: Format | None, *, owned: bool = False
) -> ContainerWriter:
    if format == "directory":
        raise UsageError(
            f"{describe(file)}: a file object or a pipe can only hold a zip. "
            f"Leave out {argument('format')}, or dump to a path."
        )
    return ZipWriter(describe(file), FileObjectSink(file, owned=owned))


def open_for_reading(
    path: Any, storage_options: StorageOptions
) -> ContainerReader | OtherFile | OtherFolder:
    """Open what is at a path, in a file object or in a source, going by its content alone."""
    if isinstance(path, Source):
        return open_file(path, "<bytes>", None)
    if is_file_object(path):
        with storage_errors(describe(path), "read the archive"):
            return open_file(FileObjectSource(path), describe(path), None)
    location = locate(path, storage_options)
    with storage_errors(location.url, "read the archive"):
        if is_device(location):
            with open(location.path, "rb") as file:
                if file.seekable():
                    raise UsageError(
                        f"{location.url}: this is a device, which archiver does not read. "
                        "Give the path of an archive or of a pipe."
                    )
                return open_file(FileObjectSource(file), location.url, None)
        return open_location(location)


def open_location(location: Location) -> ContainerReader | OtherFile | OtherFolder:
    for _ in range(_OPEN_ATTEMPTS - 1):
        with suppress(ArchiveChangedError):  # A zip was replaced between two requests.
            return _open_either(location)
    return _open_either(location)


def _open_either(location: Location) -> ContainerReader | OtherFile | OtherFolder:
    denied = False
    try:
        if found := read_manifest(location):
            return DirectoryReader(location, found.data)
    except DeniedError:
        denied = True
    try:
        source = location.storage.open(location.path)
        opened = open_file(source, location.url, location)
        is_page = isinstance(opened, OtherFile) and _is_web_page(opened.file)
        if is_page and (folder := other_folder(location)):
            source.close()
            return folder
        return opened
    except DeniedError:
        denied = True
    except FileNotFoundError:
        pass
    if folder := other_folder(location):
        return folder
    if denied:
        error = DeniedError(
            f"{location.url}: the archive is missing, or access denied: the server does not say "
            "which. Check the URL, and that you may read it."
        )
        error.errno = errno.EACCES
        raise error
    _explain_absence(location)


def _is_web_page(file: SourceFile) -> bool:
    """A web server may answer a folder's URL with a listing. The tail costs no request."""
    return re.search(rb"</html>\s*$", file.tail[-64:], re.IGNORECASE) is not None


def other_folder(location: Location) -> OtherFolder | None:
    """It asks for files by name, since not every back end can list them."""
    if old_format.has_version(location):
        return OtherFolder(location, is_bare=False)
    return OtherFolder(location, is_bare=True) if old_format.is_store(location) else None


def open_file(source: Source, url: str, location: Location | None) -> ContainerReader | OtherFile:
    try:
        file = SourceFile(source)
        if not file.size:
            raise CorruptArchiveError(
                f"{url}: the file is empty, so whatever wrote or copied it did not finish. "
                + RESTORE
            )
        if not _is_zip(file):
            return OtherFile(url, file, None, location)
        from archiver.container.files.zip_reader import ZipFiles, ZipReader

        files = ZipFiles(file, url)
        if not files.folders_with(manifest.NAME):
            return OtherFile(url, file, files, location)
        return ZipReader(files, location)
    except BaseException:
        source.close()
        raise


def _is_zip(file: SourceFile) -> bool:
    if file.tail.endswith(len(COMMENT).to_bytes(2, "little") + COMMENT):
        return True
    start = file.read(9)
    file.seek(0)
    # A safetensors file begins with the size of its JSON header, which may happen to spell PK.
    return start[:2] == b"PK" and start[4:] != b"\0\0\0\0{"


def _explain_absence(location: Location) -> NoReturn:
    storage, url = location.storage, location.url
    try:
        entries = storage.entries(location.path)
    except PermissionError:
        if not storage.remote:
            raise
        entries = {}
    if entries.get(manifest.VERSION_NAME):
        text = storage.read(location.child(manifest.VERSION_NAME), 20).data.strip()
        if re.fullmatch(rb"\d+\.\d+", text):
            manifest.check_version(text.decode(), url)
    if any(WRITE_ID.fullmatch(name) for name in entries):
        cause = (
            f"the folder has no {manifest.NAME}: its first dump has not finished, or the file "
            "was removed. Dump again, or restore the archive from a copy."
        )
    elif models := sorted(name for name in entries if name.endswith(".safetensors")):
        indexes = (name for name in entries if name.endswith(".safetensors.index.json"))
        cause = (
            f"this folder is not an archive: it has no {manifest.NAME}. To open the tensors in "
            f"it, name the file {shown(min(indexes, default=models[0]))}."
        )
    elif entries or (not storage.remote and storage.kind(location.path) == "folder"):
        cause = f"this folder is not an archive: it has no {manifest.NAME}. Check the path."
    else:
        cause = "there is no such archive. Check the path."
    error = ArchiveNotFoundError(f"{url}: {cause}")
    error.errno = errno.ENOENT
    raise error
