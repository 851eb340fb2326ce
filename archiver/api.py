"""The functions that most callers need: dump, load, open and copy."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from contextlib import closing
from types import EllipsisType
from typing import TYPE_CHECKING, Any

from archiver.archive import Archive
from archiver.container.copying.copier import copy_archive, copy_encrypted
from archiver.container.copying.revising import revised
from archiver.container.encryption.envelope import audience
from archiver.container.encryption.keys import (
    DecryptWith,
    EncryptTo,
    identities,
)
from archiver.container.files.opening import Format
from archiver.container.format.compression import parse_level
from archiver.container.signing.keys import SignedBy, SignWith, private_key, public_keys
from archiver.errors import ArchiveChangedError, UsageError
from archiver.names import public
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.options import LoadOptions
from archiver.pickling.load.trust import Trusted
from archiver.pickling.save import planner
from archiver.pickling.save.metadata import checked_metadata
from archiver.pickling.save.options import DumpOptions
from archiver.runtime.progress import Meter, Progress
from archiver.storage import PathOrFile, StorageOptions, locate_base
from archiver.storage.base import Buffer
from archiver.storage.fileobj import MemorySource
from archiver.tree.loading import load_first
from archiver.tree.node import first_dump, naming_damage

if TYPE_CHECKING:
    from archiver.tree.filling import IncompatibleKeys

_LOAD_ATTEMPTS = 50


@public("archiver")
def dump(
    obj: Any,
    path: PathOrFile,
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
    """Save an object. Whatever happens, the path holds the whole old archive or the whole new one.

    Args:
        obj: Anything that cloudpickle takes. It must not change until `dump` returns.
        path: A path (`~` and `$VAR` expand), a URL, or a binary file object.
        format: "directory" or "zip". By default, what is at the path; else a zip for a file
            object or a name such as `.zip`, `.pt` or `.pkl`; else a directory.
        metadata: JSON values that `open(path).metadata` gives back without loading anything.
        compression: "zstd", or "zstd:9" for a level.
        base: An earlier directory archive. Parts that have not changed are linked or copied from
            it on the server, and the new archive does not depend on it.
        sign_with: An Ed25519 private key, or the path of one, to sign the archive with.
        encrypt_to: A public key, or several, as paths, text or objects. Only the holders of their
            private keys can then read the archive.
        decrypt_with: A private key that opens an encrypted `base`. A base that this process wrote
            lately needs none.
        durable: False skips the syncs. The archive then survives a killed process, but not a
            power cut.
        progress: True for a bar, or a function that gets `(done, total)` in bytes.
        storage_options: Credentials and settings for the URL's back end.
    """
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
    planner.dump(obj, path, options, base)


@public("archiver")
def dumps(
    obj: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    compression: str | None = None,
    sign_with: SignWith = None,
    encrypt_to: EncryptTo = None,
    progress: Progress = False,
) -> bytes:
    """Return an object as the bytes of a zip archive. The options are those of `dump`."""
    file = io.BytesIO()
    dump(
        obj,
        file,
        metadata=metadata,
        compression=compression,
        sign_with=sign_with,
        encrypt_to=encrypt_to,
        progress=progress,
    )
    return file.getvalue()


@public("archiver")
def load(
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
) -> Any:
    """Load an archive or a plain pickle. With nothing trusted, this builds data and runs no code.

    Args:
        path: A path, a URL, or a binary file object.
        trusted: Classes, functions, dotted names or `archiver.profiles` to allow on top of the data
            types. True allows everything, as pickle does. Lambdas and local classes need that.
        select: A key, or a tuple of keys, indices and names of attributes. Only that value is
            read, and only what it uses must be trusted.
        like: A JAX tree, whose leaves may be `jax.ShapeDtypeStruct`. The result has its structure
            and shardings, and the saved leaves. Its node types need no trust. If it does not
            match, this raises a `MismatchError` that lists every difference.
        mmap: Map large arrays copy-on-write, instead of reading them.
        verify: False skips the digests of the bulk data.
        device: Where tensors that were saved on an accelerator go; or a dict, device by device.
        rename: `{"old.module.Class": "new.module.Class"}`, applied before the trust check.
        placeholders: Put an inert `Placeholder` in the place of each object that is not trusted,
            whose class is gone, or whose code is of another Python, instead of raising an error.
        signed_by: A public key, or several, as objects or paths. Unless one of them signed every
            byte that is read, this raises `SignatureError`. It grants no trust.
        decrypt_with: A private key, or several, as objects or paths, for an encrypted archive.
            Unless one of them is a recipient's, this raises `DecryptionError`.
        max_objects: How many objects a small compressed file may make. See docs/limits.md.
        progress: True for a bar, or a function that gets `(done, total)` in bytes.
        storage_options: Credentials and settings for the URL's back end.
    """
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
    keys, attempts_left = (public_keys(signed_by), identities(decrypt_with)), _LOAD_ATTEMPTS
    while True:
        try:
            with closing(Contents(path, storage_options, *keys, max_objects)) as contents:
                return load_first(contents, options)
        except ArchiveChangedError:  # Nothing has been built yet, so it is safe to start again.
            attempts_left -= 1
            if not attempts_left:
                raise


@public("archiver")
def load_into(
    target: Any,
    path: PathOrFile,
    *,
    select: Any = None,
    strict: bool = True,
    trusted: Trusted = (),
    verify: bool = True,
    device: Any = None,
    rename: Mapping[str, Any] | None = None,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> IncompatibleKeys:
    """Read saved arrays into ones that already exist, with no second copy of them in memory.

    Each array is cast to its target's dtype and moved to its device. The options that are not
    described here are those of `load`.

    Args:
        target: A torch module, a tensor, a NumPy array, or nested dicts and lists of them. A number
            or a string in a dict is replaced by the saved one.
        path: An archive, a safetensors file or its index, or a `torch.save` file.
        select: The way to the part of the saved object that matches the target.
        strict: False allows keys that only one side has. Shapes must match all the same.
        device: Where the target's tensors that are on `meta` go. By default, the CPU.

    Returns:
        A named tuple of two lists, `missing_keys` and `unexpected_keys`, as torch returns.

    Raises:
        MismatchError: Keys, shapes or dtypes do not fit, or a target cannot be written to.
        CorruptArchiveError: The file is damaged. No damaged chunk reaches the target, and the
            message says whether the target is partly filled.
    """
    from archiver.tree.filling import fill

    options = LoadOptions(
        trusted=trusted,
        select=select,
        verify=verify,
        device=device,
        rename=rename,
        progress=progress,
    )
    with closing(Contents(path, storage_options, signed_by, decrypt_with)) as contents:
        return fill(target, first_dump(contents, options.trusted), options, strict=strict)


@public("archiver")
def loads(
    data: Buffer,
    *,
    trusted: Trusted = (),
    select: Any = None,
    like: Any = None,
    verify: bool = True,
    device: Any = None,
    rename: Mapping[str, Any] | None = None,
    placeholders: bool = False,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    max_objects: int | None = None,
    progress: Progress = False,
) -> Any:
    """Load the bytes of a zip archive or a plain pickle. The options are those of `load`."""
    try:
        source = MemorySource(data)
    except TypeError:
        raise UsageError(
            f"loads takes bytes, not {type(data).__name__}. For a path, use load."
        ) from None
    options = LoadOptions(
        trusted=trusted,
        select=select,
        like=like,
        verify=verify,
        device=device,
        rename=rename,
        placeholders=placeholders,
        progress=progress,
    )
    with closing(Contents(source, None, signed_by, decrypt_with, max_objects)) as contents:
        return load_first(contents, options)


@public("archiver")
def open(
    path: PathOrFile,
    *,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    max_objects: int | None = None,
    storage_options: StorageOptions = None,
) -> Archive:
    """Open an archive to look at it. This reads the manifest, and nothing else yet.

    It also opens a pickle, a `torch.save` file, and a safetensors file or the index of its shards.
    With `signed_by`, as in `load`, the manifest is checked now, and the rest as it is read.
    An encrypted archive that is opened without `decrypt_with` can only be verified.
    """
    return Archive(Contents(path, storage_options, signed_by, decrypt_with, max_objects))


@public("archiver")
def copy(
    source: PathOrFile,
    target: PathOrFile,
    *,
    format: Format | None = None,
    compression: str | EllipsisType | None = ...,
    base: str | os.PathLike[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
    sign_with: SignWith = None,
    encrypt_to: EncryptTo = None,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    source_options: StorageOptions = None,
    target_options: StorageOptions = None,
    progress: Progress = False,
) -> None:
    """Copy an archive between containers and back ends: verified, all or nothing, never unpickled.

    A copy that was killed goes on from where it was, when it is run again. A copy to a new path on
    the same S3 server happens on the server, so its digests are checked by later reads.

    Args:
        compression: As in `dump`, where None stores the chunks raw. By default it is kept.
        base: An earlier archive on the target's side, which may be the target itself. Whatever it
            has in common with the source is taken from it, and not transferred. The copy does not
            depend on it afterwards. A base that is missing or of no use gives a warning.
        metadata: Added to the source's. The copy then loses its signatures, with a warning.
        sign_with: A private key, which signs the copy. The source is then read twice.
        signed_by: As in `load`: the source must have this signature.
        encrypt_to: As in `dump`. The copy gets new keys.
        decrypt_with: Decrypts the source, so the copy is plain unless it has `encrypt_to`. Without
            it, an encrypted source is copied as it is. A copy that is encrypted or decrypted loses
            the source's signatures, with a warning.

    Raises:
        CorruptArchiveError: The source is damaged. The target stays as it was.
        SignatureError: With `signed_by`, none of the keys signed the source.
        DecryptionError: The source is encrypted, and the options need a key that was not given.
    """
    level = None if compression is ... else parse_level(compression)
    added, key, to = checked_metadata(metadata), private_key(sign_with), audience(encrypt_to)
    with closing(Contents(source, source_options, signed_by, decrypt_with)) as contents:
        reader = contents.require_stored("be copied")
        if added or to or compression is not ...:
            contents.check_unlocked()
        opened = DumpOptions(format=format, storage_options=target_options).container(target)
        earlier = locate_base(base, target_options)
        with naming_damage(contents):
            manifest = revised(reader, added, key, progress, encrypts=to is not None)
            how = level, compression is ..., Meter(progress, "Copying"), manifest
            if to:
                copy_encrypted(reader, opened, *how, to, key, earlier)
            else:
                copy_archive(reader, opened, *how, base=earlier)
