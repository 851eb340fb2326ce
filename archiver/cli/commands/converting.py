"""import and export: convert between archives and the files of other programs."""

import os
from typing import Annotated

from typer import Argument, Option

from archiver.cli import terminal
from archiver.cli.application import command
from archiver.cli.options import (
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
    SourceSettings,
    Target,
    TargetSettings,
    TrustAll,
    Trusted,
    TrustProfiles,
)
from archiver.cli.values import (
    STANDARD_STREAM,
    compression_of,
    metadata_of,
    opened,
    size_of,
    source_of,
    storage_options_of,
    target_of,
    trusted_of,
)
from archiver.container.encryption.keys import recipients
from archiver.container.signing.keys import private_key
from archiver.errors import UsageError


@command(
    "import",
    "model.safetensors model.zip --compression zstd",
    "train.csv test.parquet data/",
    "orders/ README.md orders.zip --metadata license=MIT --sign-with alice.key",
    "model.joblib model.zip --trust-profile sklearn",
)
def _import(
    files: Annotated[
        list[str],
        Argument(metavar="FILE", help="The files to import: paths, URLs, or - for stdin."),
    ],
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
        bool, Option("--numpy", help="safetensors: store NumPy arrays instead of torch tensors.")
    ] = False,
    text_format: Annotated[
        str | None,
        Option(
            "--from",
            metavar="csv|tsv|jsonl",
            help="The format of a text file whose suffix does not tell it.",
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        Option(metavar="NAME", help="The encoding of a text file. By default it is detected."),
    ] = None,
    delimiter: Annotated[
        str | None,
        Option(
            metavar="CHAR", help="CSV: one character, or the word tab. By default it is detected."
        ),
    ] = None,
    decimal: Annotated[
        str | None, Option(metavar=".|,", help="CSV: the decimal mark. By default it is detected.")
    ] = None,
    header: Annotated[
        int | None,
        Option(metavar="LINE", help="CSV: the header's line number, or 0 if there is no header."),
    ] = None,
    text: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="CSV, JSON: keep this column as text. Can be repeated."),
    ] = None,
    pad: Annotated[bool, Option("--pad", help="CSV: fill short rows with missing values.")] = False,
    bare_quotes: Annotated[
        bool, Option("--bare-quotes", help="CSV: treat the double quote as an ordinary character.")
    ] = False,
) -> None:
    """Convert the files of other programs to an archive.

    It reads safetensors (sharded too), torch.save, joblib, pickle, npy, npz, Parquet, Feather, CSV,
    TSV, JSON Lines, zarr, and the archives of GraphLab and Turi Create. A folder of Parquet files
    is read as one table.

    One file becomes the saved object. Several files become a dict, whose keys are their names
    without the suffix. Among several, a file of an unknown format is kept as bytes, under its full
    name.
    """
    from archiver.foreign.importing import import_files
    from archiver.foreign.text.options import TextOptions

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
        str,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The file to write: a path, a URL, or - for stdout.",
        ),
    ],
    keys: Keys = None,
    format: Annotated[
        str | None,
        Option(
            "--to",
            metavar="FORMAT",
            help="The format, such as parquet. By default the suffix of --output decides, and "
            "stdout gets csv.",
        ),
    ] = None,
    max_shard_size: Annotated[
        str | None,
        Option(
            metavar="SIZE", help="safetensors: split into files of at most this size, such as 5GB."
        ),
    ] = None,
    dump: Dump = 0,
    force: Force = False,
    signed_by: SignedBy = None,
    decrypt_with: DecryptWith = None,
    source_settings: SourceSettings = None,
    target_settings: TargetSettings = None,
    raw: Annotated[
        bool,
        Option("--raw", help="CSV: do not escape text that a spreadsheet would run as a formula."),
    ] = False,
    trust: Trusted = None,
    profiles: TrustProfiles = None,
    trust_all: TrustAll = False,
) -> None:
    """Write arrays or a table in another program's format.

    The suffix of --output chooses the format: .safetensors, .pt, .npz, .npy, .parquet, .feather,
    .csv, .tsv or .zarr.
    """
    from archiver.foreign import exporting

    for_source, for_target = map(storage_options_of, (source_settings, target_settings))
    limit = size_of(max_shard_size, "--max-shard-size", decimal=True) if max_shard_size else None
    if output == STANDARD_STREAM and format is None:
        format = "csv"
    target = target_of(output, force, for_target)
    with opened(path, for_source, signed_by, decrypt_with) as contents:
        exporting.write(
            exporting.value_at(contents, keys or (), dump, trusted_of(trust, profiles, trust_all)),
            target,
            format=format,
            raw=raw,
            max_shard_size=limit,
            progress=terminal.shows_progress(),
            storage_options=for_target,
        )
