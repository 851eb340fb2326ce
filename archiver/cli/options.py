"""The arguments and options that several commands share, with their help texts."""

from typing import Annotated

from typer import Argument, Option

from archiver.pickling.profiles.catalog import PROFILES

Path = Annotated[
    str,
    Argument(
        metavar="PATH",
        help="An archive, or a pickle, joblib, torch.save or safetensors file. It may be a URL, "
        "or - for stdin.",
    ),
]
ArchivePath = Annotated[str, Argument(metavar="PATH", help="An archive: a path or a URL.")]
Source = Annotated[
    str, Argument(metavar="SOURCE", help="The archive to read: a path, a URL, or - for stdin.")
]
Keys = Annotated[
    list[str] | None,
    Argument(
        metavar="KEY",
        help="The keys, indices or attributes that lead to a part of the saved object. By "
        "default, the whole object.",
    ),
]
Target = Annotated[
    str, Argument(metavar="TARGET", help="The new archive: a path, a URL, or - for stdout.")
]
Dump = Annotated[
    int,
    Option(min=0, metavar="N", help="Which object to use, from 0, if the archive holds several."),
]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Force = Annotated[bool, Option("--force", help="Replace the target if it exists.")]
Format = Annotated[
    str | None,
    Option(
        "--format",
        metavar="directory|zip",
        help="The form of the new archive. By default it is a zip if its name ends in .zip.",
    ),
]
Compression = Annotated[
    str, Option(metavar="none|zstd|zstd:LEVEL", help="How to compress the new archive.")
]
Base = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="An earlier version of the archive, on the same disk or server as the target. "
        "Unchanged data is taken from it instead of being sent again.",
    ),
]
Trusted = Annotated[
    list[str] | None,
    Option(
        "--trust",
        metavar="NAME",
        help="Let the file call this class or function, such as package.Class. Can be repeated.",
    ),
]
TrustProfiles = Annotated[
    list[str] | None,
    Option(
        "--trust-profile",
        metavar="|".join(PROFILES),
        help="Let the file use this library's reviewed classes, whose state is checked first.",
    ),
]
TrustAll = Annotated[
    bool, Option("--trust-all", help="Let the file run any code. Use it only for your own files.")
]
Metadata = Annotated[
    list[str] | None,
    Option(
        "--metadata",
        metavar="KEY=VALUE",
        help="Add a text entry to the new archive's metadata. Can be repeated.",
    ),
]
SignWith = Annotated[
    str | None,
    Option("--sign-with", metavar="KEY", help="Sign the new archive with this private key file."),
]
SignedBy = Annotated[
    list[str] | None,
    Option(
        "--signed-by",
        metavar="KEY",
        help="Refuse the archive unless this public key signed it. Repeat the flag to accept any "
        "of several keys.",
    ),
]
"""Pass it on as `signed_by or None`, because the library refuses an empty list.

The same holds for `EncryptTo` and `DecryptWith`.
"""
EncryptTo = Annotated[
    list[str] | None,
    Option(
        "--encrypt-to",
        metavar="KEY",
        help="Encrypt the archive to this public key. Repeat the flag for each recipient.",
    ),
]
DecryptWith = Annotated[
    list[str] | None,
    Option(
        "--decrypt-with",
        metavar="KEY",
        help="Open an encrypted archive with this private key file. Can be repeated.",
    ),
]
StorageSettings = Annotated[
    list[str] | None,
    Option(
        "--storage-option",
        metavar="KEY=VALUE",
        help="A setting for the server of a URL, such as anon=true. Can be repeated.",
    ),
]
SourceSettings = Annotated[
    list[str] | None,
    Option(
        "--source-option",
        metavar="KEY=VALUE",
        help="A setting for the server that is read from, such as anon=true. Can be repeated.",
    ),
]
TargetSettings = Annotated[
    list[str] | None,
    Option(
        "--target-option",
        metavar="KEY=VALUE",
        help="A setting for the server that is written to, such as profile=ci. Can be repeated.",
    ),
]
