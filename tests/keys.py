"""Fixed key pairs, and a way to sign an archive that exists without starting the command."""

from contextlib import closing

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from archiver.container.in_place import sign_archive
from archiver.container.signing.keys import private_key
from archiver.pickling.load.contents import Contents

ALICE, BOB, CAROL = (Ed25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in (1, 2, 3))
ALICE_PUB, BOB_PUB, CAROL_PUB = (key.public_key() for key in (ALICE, BOB, CAROL))


def sign(path, key, progress=False):
    with closing(Contents(path, None)) as contents:
        return sign_archive(contents.reader, private_key(key), progress)
