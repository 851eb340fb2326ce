"""cp, import, export and shuffle: each reads one place and writes another."""

import os
from contextlib import closing
from typing import Annotated, Any

from typer import Argument, Option

from archiver import api
from archiver.cli import terminal
from archiver.cli.application import command
from archiver.cli.options import (
    STANDARD_STREAM,
    Compression,
    DecryptWith,
    Dump,
    EncryptTo,
    Force,
    Format,
    Keys,
    Metadata,
    Path,
    SignedBy,
    SignWith,
    Source,
    SourceSettings,
    Target,
    TargetSettings,
    TrustAll,
    Trusted,
    TrustProfiles,
    compression_of,
    metadata_of,
    size_of,
    source_of,
    storage_options_of,
    target_of,
    trusted_of,
)
from archiver.container.encryption.keys import identities, recipients
from archiver.container.signing.keys import private_key
from archiver.errors import UsageError
from archiver.pickling.load.contents import Contents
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
        str | None, Option(metavar="none|zstd|zstd:LEVEL", help="By default, as it is.")
    ] = None,
    container: Format = None,
    base: Annotated[
        str | None,
        Option(
            metavar="EARLIER",
            help="An archive on the target's side. What it already holds is not transferred.",
        ),
    ] = None,
    metadata: Metadata = None,
    sign_with: SignWith = None,
    encrypt_to: EncryptTo = None,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    force: Force = False,
    source_settings: SourceSettings = None,
    target_settings: TargetSettings = None,
) -> None:
    """Copy an archive: verified, and all or nothing. A copy that was killed resumes."""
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
    "import",
    "model.safetensors model.zip --compression zstd",
    "train.csv test.parquet data/",
    "orders/ README.md orders.zip --metadata license=MIT --sign-with alice.key",
    "model.joblib model.zip --trust-profile sklearn",
)
def _import(
    files: Annotated[list[str], Argument(metavar="FILE", help="Paths, URLs, or - for stdin.")],
    target: Target,
    metadata: Metadata = None,
    sign_with: SignWith = None,
    encrypt_to: EncryptTo = None,
    compression: Compression = "none",
    container: Format = None,
    force: Force = False,
    source_settings: SourceSettings = None,
    target_settings: TargetSettings = None,
    trust: Trusted = None,
    profiles: TrustProfiles = None,
    trust_all: TrustAll = False,
    as_numpy: Annotated[
        bool, Option("--numpy", help="Store safetensors as NumPy arrays, not torch tensors.")
    ] = False,
    text_format: Annotated[
        str | None, Option("--from", metavar="csv|tsv|jsonl", help="For text with another suffix.")
    ] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help="Of a text file.")] = None,
    delimiter: Annotated[
        str | None, Option(metavar="CHAR", help="CSV: a character, or tab.")
    ] = None,
    decimal: Annotated[str | None, Option(metavar=".|,", help="CSV: the decimal mark.")] = None,
    header: Annotated[
        int | None, Option(metavar="LINE", help="CSV: the header's line, or 0 for none.")
    ] = None,
    text: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="CSV, JSON: keep this column as text.")
    ] = None,
    pad: Annotated[bool, Option("--pad", help="CSV: fill short rows with missing values.")] = False,
    bare_quotes: Annotated[
        bool, Option("--bare-quotes", help="CSV: a quote is text, and encloses nothing.")
    ] = False,
) -> None:
    """Make an archive of other programs' files.

    It reads safetensors (sharded too), torch.save, joblib, pickle, npy, npz, Parquet, Feather, CSV,
    TSV, JSON Lines, zarr, and the archives of GraphLab and Turi Create. A folder of Parquet files
    is one table. One file becomes the object. Several become a dict by file stem, in which a file
    of no known format is kept as bytes, under its whole name.
    """
    from archiver.foreign.importing import import_files
    from archiver.foreign.text.text_files import TextOptions

    for_target = storage_options_of(target_settings)
    if files.count(STANDARD_STREAM) > 1:
        raise UsageError("- means stdin, which can be read only once. Name the other files.")
    if sign_with and any(_is_same_file(file, sign_with) for file in files):
        raise UsageError(f"{sign_with} is the private key. Leave it out of the files to import.")
    options = TextOptions(
        text_format=text_format,
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        header=header,
        text=text or (),
        pad=pad,
        bare_quotes=bare_quotes,
    )
    import_files(
        [*map(source_of, files)],
        target_of(target, force, for_target),
        metadata=metadata_of(metadata),
        sign_with=private_key(sign_with),  # A wrong key is refused before any file is read.
        encrypt_to=recipients(encrypt_to or None) or None,
        trusted=trusted_of(trust, profiles, trust_all),
        options=options,
        as_numpy=as_numpy,
        source_options=storage_options_of(source_settings),
        storage_options=for_target,
        format=container,
        compression=compression_of(compression),
        progress=terminal.shows_progress(),
    )


def _is_same_file(path: str, other: str) -> bool:
    try:
        return os.path.samefile(os.path.expanduser(path), os.path.expanduser(other))
    except OSError:  # Such as for a URL.
        return False


@command(
    "export",
    "checkpoint.zip model -o model.safetensors",
    "checkpoint.zip model -o upload/ --max-shard-size 5GB",
    "data.zip sales -o sales.csv",
    "data.zip sales -o - --to tsv",
)
def _export(
    path: Path,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="A path, a URL, or - for stdout.")
    ],
    keys: Keys = None,
    format: Annotated[
        str | None,
        Option(
            "--to", metavar="FORMAT", help="Such as parquet. By default the suffix, or csv for -."
        ),
    ] = None,
    max_shard_size: Annotated[
        str | None, Option(metavar="SIZE", help="safetensors: split into shards, such as of 5GB.")
    ] = None,
    dump: Dump = 0,
    force: Force = False,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    source_settings: SourceSettings = None,
    target_settings: TargetSettings = None,
    raw: Annotated[
        bool, Option("--raw", help="CSV: leave cells that a spreadsheet would run as they are.")
    ] = False,
    trust: Trusted = None,
    profiles: TrustProfiles = None,
    trust_all: TrustAll = False,
) -> None:
    """Write arrays or a table in another program's format.

    The suffix chooses it: .safetensors, .pt, .npz, .npy, .parquet, .feather, .csv, .tsv or .zarr.
    """
    from archiver.foreign import exporting

    for_source, for_target = map(storage_options_of, (source_settings, target_settings))
    limit = size_of(max_shard_size, "--max-shard-size", decimal=True) if max_shard_size else None
    if output == STANDARD_STREAM and format is None:
        format = "csv"
    target = target_of(output, force, for_target)
    with closing(
        Contents(source_of(path), for_source, signed_by or None, decrypt_with or None)
    ) as contents:
        exporting.write(
            exporting.value_at(contents, keys or (), dump, trusted_of(trust, profiles, trust_all)),
            target,
            format=format,
            raw=raw,
            max_shard_size=limit,
            progress=terminal.shows_progress(),
            storage_options=for_target,
        )


@command(
    "shuffle",
    "clicks/ shuffled/ --key id --salt train",
    "s3://bucket/data train.zip sales --key order --salt 1 --memory-limit 256M",
)
def _shuffle(
    source: Source,
    target: Target,
    key: Annotated[str, Option(metavar="COLUMN", help="Integers, text or bytes, none twice.")],
    salt: Annotated[str, Option(metavar="TEXT", help="Another salt gives another order.")],
    keys: Keys = None,
    memory_limit: Annotated[
        str, Option(metavar="SIZE", help="Such as 256M or 4G. The rest waits in TMPDIR.")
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
    """Write a table of any size as a new archive, in the order of a column's salted hashes."""
    from archiver.training import shuffle

    limit = size_of(memory_limit, "--memory-limit")
    for_source, for_target = map(storage_options_of, (source_settings, target_settings))
    options: dict[str, Any] = {"format": container, "progress": terminal.shows_progress()}
    new, added = target_of(target, force, for_target), metadata_of(metadata)
    own = identities(decrypt_with or None)  # Ask for a passphrase only once.
    with closing(Contents(source_of(source), for_source, signed_by or None, own)) as contents:
        select, node = [], first_dump(contents)
        for text in keys or ():
            step, node = typed_child(node, text)
            select.append(step)
        opened: Any = contents.reader.container if contents.reader else contents.plain
        shuffle(
            opened,  # Stdin can be opened only once.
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
