"""`Unpickler`: load the objects of an archive in turn."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from archiver.container.encryption.keys import DecryptWith
from archiver.container.signing.keys import SignedBy
from archiver.names import public
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.loading import Loading
from archiver.pickling.load.options import LoadOptions
from archiver.pickling.load.trust import Trusted
from archiver.runtime.progress import Progress
from archiver.storage import PathOrFile, StorageOptions
from archiver.tree.loading import load_next


@public("archiver")
class Unpickler:
    """Load the objects that a `Pickler` saved, one at a time and in the same order.

    Iterating over it yields the objects that are left. It also reads a plain file that holds
    several pickles. The options apply to each object.

    Args:
        path: A path, a URL, or a binary file object.
        trusted: Classes and functions to allow besides data, as in `archiver.load`.
        select: The part of each object to load, as in `archiver.load`.
        like: A JAX tree that gives each result its structure, as in `archiver.load`.
        mmap: True maps large arrays into memory instead of reading them.
        verify: False does not check the bulk data against its digests.
        device: Where tensors that were saved on an accelerator go, as in `archiver.load`.
        rename: New names for classes that have moved, as in `archiver.load`.
        placeholders: True gives a `Placeholder` for each object that cannot be built.
        signed_by: Public keys, one of which must have signed the archive.
        decrypt_with: Private keys for an encrypted archive.
        max_objects: The limit on Python objects, as in `archiver.load`.
        progress: True for a progress bar, or a function, as in `archiver.load`.
        storage_options: Credentials and settings for the URL's back end.

    Raises:
        ArchiveNotFoundError: There is no archive at the path.
        ArchiveError: Any other error of `archiver.open`.
    """

    def __init__(
        self,
        path: PathOrFile,
        *,
        trusted: Trusted = (),
        select: Any = None,
        like: Any = None,
        mmap: bool = False,
        verify: bool = True,
        device: Any = None,
        rename: Mapping[str, Any] | None = None,
        placeholders: bool = False,
        signed_by: SignedBy = None,
        decrypt_with: DecryptWith = None,
        max_objects: int | None = None,
        progress: Progress = False,
        storage_options: StorageOptions = None,
    ) -> None:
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
        self._contents = Contents(path, storage_options, signed_by, decrypt_with, max_objects)
        try:
            self._loading = Loading(self._contents, options)
        except BaseException:
            self._contents.close()
            raise

    def load(self) -> Any:
        """Load the next object.

        Returns:
            The object, or the selected part of it.

        Raises:
            NoMoreDumpsError: No object is left. This is an `EOFError`.
            ArchiveError: Any error of `archiver.load`.
        """
        return load_next(self._loading)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self._loading.has_more():
            raise StopIteration
        return self.load()

    def close(self) -> None:
        """Close the archive's files. Closing it again does nothing."""
        self._loading.close()
        self._contents.close()

    def __enter__(self) -> Unpickler:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
