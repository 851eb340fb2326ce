"""pack and extract: save a folder of files as an archive, and write the files back."""

import os
from typing import Annotated, Any

from typer import Argument, Option

from archiver import api
from archiver.cli import terminal
from archiver.cli.application import command
from archiver.cli.options import (
    Base,
    Compression,
    DecryptWith,
    Dump,
    EncryptTo,
    Force,
    Format,
    Keys,
    Metadata,
    SignedBy,
    SignWith,
    Source,
    SourceSettings,
    Target,
    TargetSettings,
)
from archiver.cli.values import (
    STANDARD_STREAM,
    compression_of,
    metadata_of,
    opened,
    storage_options_of,
    target_of,
)
from archiver.container.encryption.keys import identities
from archiver.container.signing.keys import private_key
from archiver.errors import UsageError
from archiver.storage import locate


@command(
    "pack",
    "photos/ photos.zip --exclude '*.tmp'",
    "photos/ s3://bucket/photos --metadata license=CC0 --sign-with alice.key",
)
def _pack(
    folder: Annotated[str, Argument(metavar="FOLDER", help="The folder to save, on a local disk.")],
    target: Target,
    exclude: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN",
            help="Leave out the files and folders that match, such as '*.tmp' or raw/. Can be "
            "repeated.",
        ),
    ] = None,
    follow_links: Annotated[
        bool,
        Option(
            "--follow-links", help="If a link points outside the folder, save what it points to."
        ),
    ] = False,
    metadata: Metadata = None,
    sign_with: SignWith = None,
    encrypt_to: EncryptTo = None,
    base: Base = None,
    decrypt_with: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="Open an encrypted --base with this private key file."),
    ] = None,
    compression: Compression = "none",
    container: Format = None,
    force: Force = False,
    target_settings: TargetSettings = None,
) -> None:
    """Save a folder of files as an archive.

    Links, empty folders, modification times and executable bits are kept.
    """
    from archiver.codecs.folders import disk
    from archiver.codecs.folders.folder import folder_of, local_path

    if folder == STANDARD_STREAM:
        raise UsageError("a folder cannot be read from stdin. Name a folder on a disk.")
    for_target, root = storage_options_of(target_settings), local_path(folder)
    output = target_of(target, force, for_target)
    options: dict[str, Any] = {"metadata": metadata_of(metadata), "format": container}
    if isinstance(output, str):
        skip = disk.own_files(locate(output, for_target).url)
    else:
        skip = [os.fstat(output.fileno())]
    options |= {"sign_with": private_key(sign_with), "encrypt_to": encrypt_to or None}
    options["decrypt_with"] = identities(decrypt_with or None)
    for key in map(local_path, filter(None, [sign_with, *(decrypt_with or ())])):
        skip.append(os.stat(key))
        if key.startswith(f"{root}/"):
            terminal.complain(f"note: {key} is a private key, so it is left out.")
    files = disk.DiskFiles(root, exclude or (), "outside" if follow_links else "none", skip)
    api.dump(
        folder_of(files),
        output,
        base=base,
        compression=compression_of(compression),
        progress=terminal.shows_progress(),
        storage_options=for_target,
        **options,
    )


@command(
    "extract",
    "photos.zip -o photos/ --signed-by alice.pub",
    "s3://bucket/photos images/cats -o cats/",
    "photos.zip README.md -o -",
)
def _extract(
    source: Source,
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="FOLDER",
            help="The folder to write to. With -, a file's bytes go to stdout, and a folder goes "
            "there as a tar.",
        ),
    ],
    keys: Keys = None,
    dump: Dump = 0,
    force: Annotated[bool, Option("--force", help="Replace files that exist already.")] = False,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    source_settings: SourceSettings = None,
) -> None:
    """Write the files of a saved folder to a disk.

    With keys, it writes only the folder or the file that they lead to. After an error, nothing on
    the disk has changed.
    """
    from archiver.codecs.folders.extracting import extract
    from archiver.codecs.folders.folder import local_path
    from archiver.inspection import extraction
    from archiver.inspection.finding import find

    target, options = target_of(output, force=True), storage_options_of(source_settings)
    target = local_path(target) if isinstance(target, str) else target
    with opened(source, options, signed_by, decrypt_with) as contents:
        found = find(contents, keys or (), dump)
        files, is_one = extraction.files_of(found, keys[-1] if keys else None)
        if isinstance(target, str):
            extract(files, target, force, terminal.shows_progress())
        else:
            (extraction.write_bytes if is_one else extraction.write_tar)(files, target)
