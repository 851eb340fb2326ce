"""keygen and sign: make a key, and add its signature to an archive."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from archiver.cli import terminal
from archiver.cli.application import command
from archiver.cli.options import ArchivePath, StorageSettings, storage_options_of
from archiver.pickling.load.contents import Contents


@command("keygen", "alice")
def _keygen(
    name: Annotated[str, Argument(metavar="NAME", help="The files' path, without a suffix.")],
) -> None:
    """Make a signing key, NAME.key, and its public key, NAME.pub. No file is ever replaced."""
    from archiver.container.signing.keys import generate

    private, public, key = generate(name)
    rows = [(private, "keep this to yourself"), (public, f"give this to others: {key.fingerprint}")]
    terminal.show(terminal.aligned([[[(file, "bold")], [text]] for file, text in rows]))


@command("sign", "model.zip --key alice.key")
def _sign(
    path: ArchivePath,
    key: Annotated[str, Option("--key", metavar="KEY", help="An Ed25519 private key's file.")],
    storage: StorageSettings = None,
) -> None:
    """Verify an archive, and add a signer to it.

    A key's passphrase comes from $ARCHIVER_PASSPHRASE, or is asked for on a terminal.
    """
    from archiver.container.add_signer import sign_archive
    from archiver.container.signing.keys import private_key

    signer = private_key(key)
    assert signer is not None
    with closing(Contents(path, storage_options_of(storage))) as contents:
        reader = contents.require_reader("be signed")
        is_new = sign_archive(reader, signer, terminal.shows_progress())
    done = "signed" if is_new else "already signed"
    terminal.show([[(done, "green"), f"  {contents.url}: by {signer.public.fingerprint}"]])
