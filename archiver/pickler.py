"""`Pickler`: dump one object or several into an archive, and commit them together."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from archiver.container.encryption.envelope import audience
from archiver.container.encryption.keys import DecryptWith, EncryptTo
from archiver.container.files.opening import Format
from archiver.container.signing.keys import SignWith, private_key
from archiver.errors import UsageError, shown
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
    """Save several objects into one archive, and commit them together on `close`.

    Until then, and after any failure, the path holds what it held before. As in pickle, an object
    that is dumped twice is stored once. A `with` block closes the pickler, or discards the new
    archive if the block raises.

    Args:
        path: A path, a URL, or a binary file object.
        protocol: The pickle protocol that is passed to each object's `__reduce_ex__`. -1 means the
            highest, and 0 to 3 mean 4.
        min_bytes_to_save: A `bytes` value that is smaller than this may stay in the pickle stream,
            instead of getting a store of its own.
        format: `"directory"` or `"zip"`, as in `archiver.dump`.
        metadata: A dict of JSON values, as in `archiver.dump`.
        compression: `"zstd"`, or `"zstd:9"` to choose a level.
        base: An earlier directory archive whose unchanged parts are reused, as in `archiver.dump`.
        sign_with: A private key to sign the archive with.
        encrypt_to: The public keys of those who may read the archive.
        decrypt_with: A private key that opens an encrypted `base`.
        durable: False does not wait for the data to reach the disk, as in `archiver.dump`.
        progress: True for a progress bar, or a function, as in `archiver.dump`.
        storage_options: Credentials and settings for the URL's back end.

    Raises:
        PathInUseError: The path holds something that must not be replaced.
        StorageError: The disk or the server failed.
        UsageError: An option is wrong.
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
            raise UsageError(
                f"min_bytes_to_save must be a number of bytes, 0 or more, not "
                f"{shown(min_bytes_to_save)}."
            )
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
        """Add an object to the archive. If this fails, the whole new archive is discarded.

        Args:
            obj: Anything that cloudpickle can save. You may change it once this call returns.

        Raises:
            UnpicklableError: A part of the object cannot be saved. The message says which part.
            StorageError: The disk or the server failed.
            UsageError: The pickler is closed, or an earlier dump failed.
        """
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
        """Commit the archive. Closing it again does nothing.

        In a forked child process this only warns, because only the parent can commit.

        Raises:
            UsageError: A dump failed earlier, so nothing was saved.
            ConflictError: Another process saved to the same path first.
            StorageError: The disk or the server failed.
        """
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
