"""`Pickler`: dump one object or several into an archive, and commit them together."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from archiver.container.encryption.envelope import audience
from archiver.container.encryption.keys import (
    DecryptWith,
    EncryptTo,
)
from archiver.container.files.opening import Format
from archiver.container.signing.keys import SignWith, private_key
from archiver.errors import UsageError
from archiver.names import public
from archiver.pickling.save.metadata import checked_metadata
from archiver.pickling.save.options import DumpOptions
from archiver.pickling.save.planner import MIN_BYTES, Planner
from archiver.runtime.gc_pause import transferring
from archiver.runtime.progress import Progress
from archiver.storage import PathOrFile, StorageOptions

_OLDEST_PROTOCOL = 4
"""Older protocols cannot name nested classes, nor hold more than 4 GiB."""


@public("archiver")
class Pickler:
    """Write objects in turn, with one memo, and commit them all on `close`.

    Until then, and after any failure, the path holds what it held before. `protocol` is passed to
    objects' `__reduce_ex__`; anything below 4 means 4. Bytes below `min_bytes_to_save` may stay in
    the pickle stream. The other options are those of `dump`.
    """

    def __init__(
        self,
        path: PathOrFile,
        protocol: int | None = -1,
        min_bytes_to_save: int = MIN_BYTES,
        *,
        format: Format | None = None,
        metadata: Mapping[str, Any] | None = None,
        compression: str | None = None,
        base: PathOrFile | None = None,
        sign_with: SignWith = None,
        encrypt_to: EncryptTo = None,
        decrypt_with: DecryptWith = None,
        durable: bool = True,
        progress: Progress = False,
        storage_options: StorageOptions = None,
    ) -> None:
        self._open = self._failed = False
        if not isinstance(min_bytes_to_save, int | float) or min_bytes_to_save < 0:
            raise UsageError(f"min_bytes_to_save={min_bytes_to_save!r} is not a size in bytes.")
        protocol = _checked_protocol(protocol)
        options = DumpOptions(
            format=format,
            metadata=checked_metadata(metadata),
            compression=compression,
            key=private_key(sign_with),
            audience=audience(encrypt_to, decrypt_with),
            durable=durable,
            progress=progress,
            storage_options=storage_options,
        )
        self._writer = options.writer(path, base)
        self._planner = Planner(self._writer.url, options.metadata, protocol, min_bytes_to_save)
        self._writer.begin()
        self._open = True

    def dump(self, obj: Any) -> None:
        """Add an object. On return, the caller may change it. A failure aborts the archive."""
        if not self._open:
            state = "aborted by a failed dump" if self._failed else "closed"
            raise UsageError(f"{self._writer.url}: this Pickler is {state}. Use a new one.")
        try:
            with self._planner.walk(obj) as stores, transferring([plan.size for plan in stores]):
                self._writer.write(stores)
        except BaseException:
            self._failed = True
            self._end()
            raise

    def close(self) -> None:
        """Commit. Closing again does nothing. A forked child leaves the commit to its parent."""
        if self._open and self._writer.is_inherited:
            self._end()
            warnings.warn(
                f"{self._writer.url}: this Pickler was opened before the process was forked, so "
                "only the parent can commit it. To save from the child, open a new Pickler there.",
                RuntimeWarning,
                stacklevel=2,
            )
        elif self._failed:
            self._failed = False
            raise UsageError(
                f"{self._writer.url}: nothing was saved, because a dump failed. Start again "
                "with a new Pickler."
            )
        elif self._open:
            try:
                self._planner.snapshot([]).write(self._writer)
            finally:
                self._end()

    def _end(self) -> None:
        self._open = False
        self._writer.abort()  # Does nothing after a commit.
        self._planner.close()

    def __enter__(self) -> Pickler:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._failed = False
            self._end()

    def __del__(self) -> None:
        if getattr(self, "_open", False) and not self._writer.is_inherited:
            self._end()
            warnings.warn(
                f"{self._writer.url}: a Pickler was never closed, so nothing was saved. Call "
                "close(), or use a with block.",
                RuntimeWarning,
                stacklevel=2,
            )


def _checked_protocol(protocol: int | None) -> int:
    if protocol is None or (isinstance(protocol, int) and protocol < 0):
        return pickle.HIGHEST_PROTOCOL
    if not isinstance(protocol, int) or protocol > pickle.HIGHEST_PROTOCOL:
        raise UsageError(f"protocol={protocol!r} is unknown. Use -1, for the highest.")
    return max(protocol, _OLDEST_PROTOCOL)
