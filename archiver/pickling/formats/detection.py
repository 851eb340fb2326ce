"""Find out the format of a file or folder that is not an archive, by its content alone."""

from __future__ import annotations

import re

from archiver import limits
from archiver.container.files.base import ContainerReader
from archiver.container.files.opening import OtherFile, OtherFolder, open_file
from archiver.errors import storage_errors
from archiver.pickling.formats import compressed, torch_files
from archiver.pickling.formats.pickle_files import PickleFile
from archiver.storage.fileobj import FileObjectSource, MemorySource

_HEAD_BYTES = 64
_OLD_TORCH = rb"(\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20|L119547037146038801333356)"


def recognise(opened: OtherFile | OtherFolder) -> PickleFile | ContainerReader:
    """The result owns the file. It is a container if the file was a compressed archive."""
    if isinstance(opened, OtherFolder):
        from archiver.pickling.formats.graphlab import archives

        return archives.open_folder(opened)
    try:
        with storage_errors(opened.url, "read the archive"), limits.memory_errors(opened.url):
            return _open(opened)
    except BaseException:
        opened.file.close()
        raise


def _open(opened: OtherFile) -> PickleFile | ContainerReader:
    if opened.zip:
        from archiver.pickling.formats.graphlab import archives

        if found := torch_files.open_zip(opened, opened.zip) or archives.open_zip(opened.zip):
            return found
    elif re.match(_OLD_TORCH, opened.file.reopened().read(_HEAD_BYTES), re.DOTALL):
        return torch_files.LegacyFile(opened)
    if (source := compressed.unpacked(opened)) is not None:
        inner = open_file(source, opened.url, None)
        plain = recognise(inner) if isinstance(inner, OtherFile) else inner
    elif opened.zip:
        opened.zip.explain_absence()
    else:
        plain = PickleFile(opened)
    has_path = not isinstance(opened.file.source, FileObjectSource | MemorySource)
    if has_path and "://" not in opened.url and isinstance(plain, PickleFile):
        plain.set_path(opened.url)
    return plain
