"""`Unpickler`: load the objects of an archive in turn."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from archiver.container.encryption.keys import (
    DecryptWith,
)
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
    """Load what a `Pickler` dumped, in the same order and with one memo.

    The options are those of `load`, and apply to each object. Iterating yields the objects that
    are left.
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
        self._contents = Contents(path, storage_options, signed_by, decrypt_with)
        try:
            self._loading = Loading(self._contents, options)
        except BaseException:
            self._contents.close()
            raise

    def load(self) -> Any:
        """Return the next object, or raise EOFError if there is none."""
        return load_next(self._loading)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self._loading.has_more():
            raise StopIteration
        return self.load()

    def close(self) -> None:
        self._loading.close()
        self._contents.close()

    def __enter__(self) -> Unpickler:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
