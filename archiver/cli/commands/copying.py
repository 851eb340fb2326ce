"""cp and shuffle: make a new archive from another one."""

from typing import Annotated, Any

from typer import Option

from archiver import api
from archiver.cli import terminal
from archiver.cli.application import command
from archiver.cli.options import (
    Base,
    Compression,
    DecryptWith,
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
    compression_of,
    metadata_of,
    opened,
    size_of,
    source_of,
    storage_options_of,
    target_of,
)
from archiver.container.encryption.keys import identities
from archiver.tree.node import first_dump
from archiver.tree.selection import typed_child


@command(
    "cp",
    "run/ s3://bucket/run.zip",
    "run/ small.zip --compression zstd",
    "march/ s3://bucket/march --base s3://bucket/february",
)
def _cp(
    source: Source,
    target: Target,
    compression: Annotated[
        str | None,
        Option(
            metavar="none|zstd|zstd:LEVEL",
            help="How to compress the copy. By default, like the source.",
        ),
    ] = None,
    container: Format = None,
    base: Base = None,
    metadata: Metadata = None,
    sign_with: SignWith = None,
    encrypt_to: EncryptTo = None,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    force: Force = False,
    source_settings: SourceSettings = None,
    target_settings: TargetSettings = None,
) -> None:
    """Copy an archive to another disk, server or format.

    The data is verified on the way, and the target changes only when the copy is complete. If a
    copy is killed, run the same command again to resume it.
    """
    for_target = storage_options_of(target_settings)
    options: dict[str, Any] = {"format": container}
    if compression is not None:
        options["compression"] = compression_of(compression)
    api.copy(
        source_of(source),
        target_of(target, force, for_target),
        base=base,
        metadata=metadata_of(metadata),
        sign_with=sign_with,
        signed_by=signed_by or None,
        encrypt_to=encrypt_to or None,
        decrypt_with=decrypt_with or None,
        source_options=storage_options_of(source_settings),
        target_options=for_target,
        progress=terminal.shows_progress(),
        **options,
    )


@command(
    "shuffle",
    "clicks/ shuffled/ --key id --salt train",
    "s3://bucket/data train.zip sales --key order --salt 1 --memory-limit 256M",
)
def _shuffle(
    source: Source,
    target: Target,
    key: Annotated[
        str, Option(metavar="COLUMN", help="A column of unique integers, text or bytes.")
    ],
    salt: Annotated[
        str, Option(metavar="TEXT", help="Any text. The same salt gives the same order.")
    ],
    keys: Keys = None,
    memory_limit: Annotated[
        str,
        Option(
            metavar="SIZE",
            help="The most memory to use, such as 256M or 4G. Data beyond that goes to temporary "
            "files in $TMPDIR.",
        ),
    ] = "1G",
    compression: Compression = "none",
    container: Format = None,
    force: Force = False,
    metadata: Metadata = None,
    sign_with: SignWith = None,
    encrypt_to: EncryptTo = None,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    source_settings: SourceSettings = None,
    target_settings: TargetSettings = None,
) -> None:
    """Save a table's rows in a repeatable random order.

    The rows are sorted by a hash of --salt and the column --key. The table may be larger than
    memory.
    """
    from archiver.training import shuffle

    limit = size_of(memory_limit, "--memory-limit")
    for_source, for_target = map(storage_options_of, (source_settings, target_settings))
    options: dict[str, Any] = {"format": container, "progress": terminal.shows_progress()}
    new, added = target_of(target, force, for_target), metadata_of(metadata)
    own = identities(decrypt_with or None)  # Ask for a passphrase only once.
    with opened(source, for_source, signed_by, own) as contents:
        select, node = [], first_dump(contents)
        for text in keys or ():
            step, node = typed_child(node, text)
            select.append(step)
        already_open: Any = contents.reader.container if contents.reader else contents.plain
        shuffle(
            already_open,  # Stdin can be opened only once.
            new,
            key=key,
            salt=salt,
            select=select or None,
            memory_limit=limit,
            metadata=added,
            compression=compression_of(compression),
            signed_by=contents.signed_by,
            decrypt_with=own,
            sign_with=sign_with,
            encrypt_to=encrypt_to or None,
            target_options=for_target,
            **options,
        )
