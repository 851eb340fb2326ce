"""The functions that most callers need: `dump`, `load`, `open`, `copy` and their variants."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from contextlib import closing
from types import EllipsisType
from typing import TYPE_CHECKING, Any

from archiver.archive import Archive
from archiver.container.copying.copier import copy_archive
from archiver.container.copying.revising import revised
from archiver.container.encryption.envelope import audience
from archiver.container.encryption.keys import DecryptWith, EncryptTo, identities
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
    """Save an object as an archive.

    After any failure, the path holds either the whole old archive or the whole new one.

    Args:
        obj: Anything that cloudpickle can save. Do not change it until `dump` returns.
        path: A path, a URL, or a binary file object. `~` and `$VAR` in a path are expanded.
        format: `"directory"` or `"zip"`. By default, an existing archive keeps its format. A new
            one is a zip for a file object or a name such as `.zip`, `.pt` or `.pkl`, and a
            directory otherwise.
        metadata: A dict of JSON values. `open(path).metadata` returns it without loading the
            object.
        compression: `"zstd"`, or `"zstd:9"` to choose a level. By default, nothing is compressed.
        base: An earlier directory archive. Parts that have not changed are linked from it, or
            copied on the server, instead of being written again. The new archive does not depend
            on it afterwards.
        sign_with: An Ed25519 private key, or the path of one, to sign the archive with.
        encrypt_to: One or more public keys, as paths, text or key objects. Only the holders of the
            matching private keys can read the archive.
        decrypt_with: A private key that opens an encrypted `base`. It is not needed for a base that
            this process wrote recently.
        durable: False does not wait for the data to reach the disk (`fsync`). The archive then
            survives a killed process, but not a power cut.
        progress: True shows a progress bar. A function is called with `(done, total)` in bytes.
        storage_options: Credentials and settings for the URL's back end.

    Raises:
        UnpicklableError: A part of the object cannot be saved. The message says which part.
        PathInUseError: The path holds something that must not be replaced, such as a folder of
            other files.
        ConflictError: Another process saved to the same path first.
        StorageError: The disk or the server failed.
        UsageError: An option is wrong.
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
    """Save an object as the bytes of a zip archive.

    Args:
        obj: Anything that cloudpickle can save.
        metadata: A dict of JSON values, as in `dump`.
        compression: `"zstd"`, or `"zstd:9"` to choose a level.
        sign_with: A private key to sign the archive with, as in `dump`.
        encrypt_to: The public keys of those who may read the archive, as in `dump`.
        progress: True for a progress bar, or a function, as in `dump`.

    Returns:
        The archive, which `loads` reads.

    Raises:
        UnpicklableError: A part of the object cannot be saved. The message says which part.
        UsageError: An option is wrong.
    """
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
    """Load an archive, or a pickle, joblib, `torch.save` or safetensors file.

    By default, this builds only data, such as containers, arrays and frames, and runs no code from
    the file. Other classes must be listed in `trusted`.

    Args:
        path: A path, a URL, or a binary file object.
        trusted: What to allow besides data: a list of classes, functions, dotted names or
            `archiver.profiles`. True allows any code to run, as pickle does. Lambdas and local
            classes need True.
        select: The part to load: a key, or a tuple of keys, indices and attribute names that leads
            to it. Only that part is read, and only its classes must be trusted.
        like: A JAX tree, whose leaves may be `jax.ShapeDtypeStruct`. The result has the structure
            and the shardings of this tree, and the saved values. Its node types need no trust.
        mmap: True maps large arrays into memory, copy-on-write, instead of reading them.
        verify: False does not check the bulk data against its digests.
        device: The device for tensors that were saved on an accelerator, or a dict that maps saved
            devices to new ones.
        rename: New names for classes that have moved: `{"old.module.Class": "new.module.Class"}`.
            `trusted` must list the new names.
        placeholders: True gives a `Placeholder`, instead of an error, for each object whose class
            is not trusted or not installed, or whose code is for another version of Python.
        signed_by: One or more public keys, as paths or key objects. One of them must have signed
            the archive. A signature does not replace `trusted`.
        decrypt_with: One or more private keys, as paths or key objects, for an encrypted archive.
        max_objects: The most Python objects that the load may make, unless `trusted` is True. By
            default, `$ARCHIVER_MAX_OBJECTS`, or else a limit that grows with the size of the file.
        progress: True shows a progress bar. A function is called with `(done, total)` in bytes.
        storage_options: Credentials and settings for the URL's back end.

    Returns:
        The saved object, or the selected part. Of several saved objects, the first.

    Raises:
        ArchiveNotFoundError: There is no archive at the path.
        UntrustedError: The object needs classes or functions that are not in `trusted`.
        CorruptArchiveError: The archive is damaged, or exceeds a limit.
        SelectionError: `select` names nothing that was saved.
        MismatchError: The saved tree does not match `like`.
        SignatureError: No key in `signed_by` signed the archive.
        DecryptionError: The archive is encrypted, and no key in `decrypt_with` opens it.
        RebuildError: An object cannot be rebuilt here, for example because a library is missing.
        UnsupportedVersionError: The archive needs a newer archiver, or another version of Python.
        StorageError: The disk or the server failed.
        UsageError: An option is wrong.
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
    max_objects: int | None = None,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> IncompatibleKeys:
    """Read saved arrays into existing ones, without holding a second copy of them in memory.

    Each array is cast to its target's dtype and moved to its target's device. A cast that can lose
    precision or range gives a warning.

    Args:
        target: A torch module, a tensor, a NumPy array, or nested dicts and lists of them. A number
            or a string in a dict is replaced by the saved one.
        path: An archive, a safetensors file or its index, or a `torch.save` file.
        select: The part of the saved object that matches the target, as in `load`.
        strict: False allows keys that only the target or only the file has. Shapes must still
            match.
        trusted: Classes and functions to allow besides data, as in `load`.
        verify: False does not check the bulk data against its digests.
        device: Where the target's tensors on the `meta` device go. By default, the CPU.
        rename: New names for classes that have moved, as in `load`.
        signed_by: Public keys, one of which must have signed the archive.
        decrypt_with: Private keys for an encrypted archive.
        max_objects: The limit on Python objects, as in `load`.
        progress: True for a progress bar, or a function, as in `load`.
        storage_options: Credentials and settings for the URL's back end.

    Returns:
        A named tuple of two lists, `missing_keys` and `unexpected_keys`, as torch returns.

    Raises:
        MismatchError: Keys, shapes or dtypes do not match, or a target cannot be written to.
        CorruptArchiveError: The file is damaged. No damaged data reaches the target, and the
            message says whether the target is partly filled.
        ArchiveError: Any other error of `load`.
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
    with closing(Contents(path, storage_options, signed_by, decrypt_with, max_objects)) as contents:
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
    """Load an object from the bytes of a zip archive or of a pickle.

    Args:
        data: What `dumps` or `pickle.dumps` returned, as bytes or another buffer.
        trusted: Classes and functions to allow besides data, as in `load`.
        select: The part to load, as in `load`.
        like: A JAX tree that gives the result its structure, as in `load`.
        verify: False does not check the bulk data against its digests.
        device: Where tensors that were saved on an accelerator go, as in `load`.
        rename: New names for classes that have moved, as in `load`.
        placeholders: True gives a `Placeholder` for each object that cannot be built.
        signed_by: Public keys, one of which must have signed the archive.
        decrypt_with: Private keys for an encrypted archive.
        max_objects: The limit on Python objects, as in `load`.
        progress: True for a progress bar, or a function, as in `load`.

    Returns:
        The saved object, or the selected part.

    Raises:
        UsageError: `data` is not bytes, or an option is wrong.
        UntrustedError: The object needs classes or functions that are not in `trusted`.
        CorruptArchiveError: The bytes are damaged, or exceed a limit.
        ArchiveError: Any other error of `load`.
    """
    try:
        source = MemorySource(data)
    except TypeError:
        raise UsageError(
            f"loads takes bytes, not {type(data).__name__}. To read a path or a file, use load."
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
    """Open an archive, to look inside it or to read parts of it.

    Only the manifest is read now. This also opens a pickle, a `torch.save` file, and a safetensors
    file or the index of its shards.

    Args:
        path: A path, a URL, or a binary file object.
        signed_by: Public keys, one of which must have signed the archive. The manifest is checked
            now, and the data when it is read.
        decrypt_with: Private keys for an encrypted archive. Without one, an encrypted archive can
            only be verified.
        max_objects: The limit on Python objects, as in `load`.
        storage_options: Credentials and settings for the URL's back end.

    Returns:
        The open archive. Close it, or use it in a `with` block.

    Raises:
        ArchiveNotFoundError: There is no archive at the path.
        CorruptArchiveError: The manifest is damaged, or exceeds a limit.
        SignatureError: No key in `signed_by` signed the archive.
        DecryptionError: `decrypt_with` was given, and none of its keys opens the archive.
        UnsupportedVersionError: The archive needs a newer archiver.
        StorageError: The disk or the server failed.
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
    """Copy an archive to another path, back end or format, without loading it.

    The data is checked against its digests on the way, and the target gets the whole copy or stays
    as it was. If a copy is killed, running it again resumes it. A copy to a new path on the same S3
    server is made by the server, so its digests are only checked when it is read.

    Args:
        source: The archive, as a path, a URL or a binary file object.
        target: Where the copy goes. An archive that is there is replaced.
        format: `"directory"` or `"zip"`, with the same default as in `dump`.
        compression: `"zstd"`, `"zstd:9"`, or None for no compression. By default, the copy keeps
            the source's compression.
        base: An earlier archive on the target's side, which may be the target itself. Data that it
            shares with the source is taken from it and not transferred. The copy does not depend on
            it afterwards. A base that is missing or cannot be used gives a warning.
        metadata: Entries to add to the source's metadata. The copy then loses the source's
            signatures, with a warning.
        sign_with: A private key to sign the copy with. The source is then read twice.
        encrypt_to: The public keys of those who may read the copy. It is encrypted with new keys.
        signed_by: Public keys, one of which must have signed the source.
        decrypt_with: A private key that decrypts the source. The copy is then not encrypted, unless
            `encrypt_to` is given. Without a key, an encrypted source is copied as it is. Encrypting
            or decrypting a copy drops the source's signatures, with a warning.
        source_options: The `storage_options` for the source.
        target_options: The `storage_options` for the target and the base.
        progress: True for a progress bar, or a function, as in `dump`.

    Raises:
        ArchiveNotFoundError: There is no archive at `source`.
        CorruptArchiveError: The source is damaged. The target stays as it was.
        SignatureError: No key in `signed_by` signed the source.
        DecryptionError: The source is encrypted, and the options need a key that was not given.
        PathInUseError: The target holds something that must not be replaced.
        StorageError: A disk or a server failed.
        UsageError: The source is a file of another format, or an option is wrong.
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
            copy_archive(reader, opened, *how, base=earlier, to=to, key=key)
