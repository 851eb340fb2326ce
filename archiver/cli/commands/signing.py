"""keygen, sign and share: make a key, and add a signer or a recipient to an archive."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from archiver.cli import terminal
from archiver.cli.application import command
from archiver.cli.options import (
    ArchivePath,
    DecryptWith,
    EncryptTo,
    SignedBy,
    StorageSettings,
)
from archiver.cli.values import (
    storage_options_of,
)
from archiver.pickling.load.contents import Contents


@command("keygen", "alice")
def _keygen(
    name: Annotated[
        str, Argument(metavar="NAME", help="The path of the two files, without a suffix.")
    ],
) -> None:
    """Make a key pair for signing and encryption.

    The private key goes to NAME.key, and the public key to NAME.pub. No file is ever replaced.
    """
    from archiver.container.signing.keys import generate

    private, public, key = generate(name)
    rows = [(private, "keep this to yourself"), (public, f"give this to others: {key.fingerprint}")]
    terminal.show(terminal.aligned([[[(file, "bold")], [text]] for file, text in rows]))


@command("sign", "model.zip --key alice.key")
def _sign(
    path: ArchivePath,
    key: Annotated[
        str, Option("--key", metavar="KEY", help="The Ed25519 private key file to sign with.")
    ],
    signed_by: SignedBy = None,
    storage: StorageSettings = None,
) -> None:
    """Verify an archive, and add your signature to it.

    If the key has a passphrase, it is taken from $ARCHIVER_PASSPHRASE, or else you are asked for
    it.
    """
    from archiver.container.in_place import sign_archive
    from archiver.container.signing.keys import private_key

    signer = private_key(key)
    assert signer is not None
    with closing(Contents(path, storage_options_of(storage), signed_by or None)) as contents:
        reader = contents.require_stored("be signed")
        is_new = sign_archive(reader, signer, terminal.shows_progress())
    done = "signed" if is_new else "already signed"
    terminal.show([[(done, "green"), f"  {contents.url}: by {signer.public.fingerprint}"]])


@command("share", "data.zip --decrypt-with bob.key --encrypt-to eve.pub")
def _share(
    path: ArchivePath,
    decrypt_with: DecryptWith,
    encrypt_to: EncryptTo,
    signed_by: SignedBy = None,
    storage: StorageSettings = None,
) -> None:
    """Add recipients to an encrypted archive.

    You need the private key of one of its recipients. Its data and its signatures do not change.
    """
    from archiver.container.encryption.keys import identities, recipients
    from archiver.container.in_place import share_archive

    own, new = identities(decrypt_with), recipients(encrypt_to)
    with closing(Contents(path, storage_options_of(storage), signed_by or None)) as contents:
        reader = contents.require_stored("be shared")
        is_new = share_archive(reader, own, new, terminal.shows_progress())
    done, names = "shared" if is_new else "already shared", (key.fingerprint for key in new)
    terminal.show([[(done, "green"), f"  {contents.url}: with {', '.join(names)}"]])
