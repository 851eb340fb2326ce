"""Mutate an encrypted archive, outside and inside: anyone can encrypt to a public key."""

import json
from base64 import b64decode, b64encode
from contextlib import suppress

import pyrage

from archiver.container.encryption.envelope import ArchiveKey
from archiver.container.encryption.keys import identities
from fuzz import forging
from tests.keys import BOB

(IDENTITY,) = identities(BOB)
_AGE_IDENTITY = pyrage.ssh.Identity.from_buffer(IDENTITY.text.encode())


def change_inner(files, mutator, donor):
    record = forging.read_manifest(files)
    with suppress(*forging.NONSENSE, pyrage.DecryptError, OSError):
        encrypted, wrapped = record["content"]["encrypted"], record["recipients"][0]["age"]
        cipher = ArchiveKey(pyrage.decrypt(b64decode(wrapped), [_AGE_IDENTITY])).cipher
        data = b64decode(encrypted["data"])
        # GCM is a stream cipher, so encrypting again decrypts, whatever has become of the tag.
        inner = json.loads(cipher.encrypt(bytes(12), data[:-16], None)[:-16])
        mutator.json(inner)
        data = cipher.encrypt(bytes(12), json.dumps(inner).encode(), None)
        encrypted["data"] = b64encode(data).decode()
        forging.write_manifest(files, record)
