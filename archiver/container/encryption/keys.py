"""The keys of `encrypt_to=` and `decrypt_with=`: Ed25519 keys, and age keys.

This is the only module that imports `pyrage`. A key is held as text, so that options with a key in
them can be sent to another process.
"""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, TypeAlias

from archiver.container.signing import keys as ed25519
from archiver.errors import MissingLibraryError, UsageError

EncryptTo: TypeAlias = Any
"""A public key or several. Each is a path, the text of a key, or a key object."""
DecryptWith: TypeAlias = Any
"""A private key or several. Each is a path or a key object."""

_AGE_PUBLIC = re.compile(r"age1[0-9a-z]{58}")
_PUBLIC_TEXT = re.compile(r"age1[0-9a-z]{40,}$|ssh-ed25519 ")
_AGE_PRIVATE = re.compile(r"AGE-SECRET-KEY-1[0-9A-Z]{58}")
_BECH32_TO_BASE32 = str.maketrans(
    "qpzry9x8gf2tvdw0s3jn54khce6mua7l", "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567"
)


def _pyrage() -> ModuleType:
    try:
        import cryptography  # noqa: F401
        import pyrage
    except ImportError as error:
        raise MissingLibraryError(
            f"encryption needs the {error.name} package. Install object-archiver[encryption]."
        ) from error
    return pyrage


@dataclass(frozen=True)
class Recipient:
    fingerprint: str
    """For an Ed25519 key, as `ssh-keygen -l` prints it. For an age key, the key's text."""
    text: str

    def _parsed(self) -> Any:
        kind = _pyrage().x25519 if _AGE_PUBLIC.fullmatch(self.text) else _pyrage().ssh
        return kind.Recipient.from_str(self.text)

    def wrap(self, key: bytes) -> bytes:
        """Return an age file that holds `key`."""
        return _pyrage().encrypt(key, [self._parsed()])


@dataclass(frozen=True)
class Identity:
    fingerprint: str
    text: str = field(repr=False)

    def unwrap(self, wrapped: bytes) -> bytes:
        """Return what an age file holds, or raise ValueError."""
        pyrage = _pyrage()
        if _AGE_PRIVATE.fullmatch(self.text):
            parsed = pyrage.x25519.Identity.from_str(self.text)
        else:
            parsed = pyrage.ssh.Identity.from_buffer(self.text.encode())
        try:
            return pyrage.decrypt(wrapped, [parsed])
        except (pyrage.DecryptError, OSError):
            raise ValueError(f"the key that is wrapped for {self.fingerprint} is damaged") from None


def recipients(given: EncryptTo) -> tuple[Recipient, ...]:
    """Return the keys that `encrypt_to=` names. Only None means that nothing is encrypted."""
    found = [key for each in _each(given, "encrypt_to") for key in _recipients(each)]
    for key in found:
        try:
            key._parsed()
        except _pyrage().RecipientError:
            raise UsageError(
                f"{key.fingerprint} is not a valid public key. Copy it again."
            ) from None
        is_age = _AGE_PUBLIC.fullmatch(key.text)
        if is_age and ed25519.has_small_order(_age_bytes(key.text), edwards=False):
            raise ed25519.weak_key_error(key.fingerprint)
    return tuple(dict.fromkeys(found))


def _age_bytes(text: str) -> bytes:
    """Decode a valid public key of age. Bech32 is Base32 with other digits, and a checksum."""
    digits = text.removeprefix("age1")[:-6]
    return base64.b32decode(digits.translate(_BECH32_TO_BASE32) + "====")


def identities(given: DecryptWith) -> tuple[Identity, ...] | None:
    """Return the keys that `decrypt_with=` names, or None if it is None."""
    found = [key for each in _each(given, "decrypt_with") for key in _identities(each)]
    return tuple(dict.fromkeys(found)) or None


def _each(given: Any, argument: str) -> list[Any]:
    if given is None:
        return []
    _pyrage()
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes | bytearray)
    keys = list(given) if several else [given]
    if not keys or any(key is None for key in keys):
        raise UsageError(f"{argument} names no key, or contains None. Give one or more keys.")
    return keys


def _recipients(given: Any) -> list[Recipient]:
    if isinstance(given, Recipient):
        return [given]
    if isinstance(given, _pyrage().x25519.Recipient):
        given = str(given)
    if isinstance(given, str) and _PUBLIC_TEXT.match(given.strip()):
        return _recipients_in(given.encode(), "encrypt_to")
    if isinstance(given, str | os.PathLike):
        return _recipients_in(ed25519.read_key_file(given), given)
    return [Recipient(key.fingerprint, key.text) for key in ed25519.public_keys([given]) or ()]


def _recipients_in(data: bytes, where: Any) -> list[Recipient]:
    """A file may list many keys, of both kinds."""
    lines = [line.strip() for line in data.decode("utf-8-sig", "replace").splitlines()]
    found = [Recipient(line, line) for line in lines if _AGE_PUBLIC.fullmatch(line)]
    rest = [line for line in lines if line[:1] not in "#" and not _AGE_PUBLIC.fullmatch(line)]
    if rest or not found:
        keys = ed25519.parse_public("\n".join(rest).encode(), where)
        found += [Recipient(key.fingerprint, key.text) for key in keys]
    return found


def _identities(given: Any) -> list[Identity]:
    if isinstance(given, Identity):
        return [given]
    texts = [str(given)] if isinstance(given, _pyrage().x25519.Identity) else []
    if isinstance(given, str | os.PathLike):
        texts = _AGE_PRIVATE.findall(ed25519.read_key_file(given).decode("ascii", "replace"))
    if not texts:
        key = ed25519.private_key(given)
        assert key is not None
        return [Identity(key.public.fingerprint, key.openssh().decode())]
    try:
        return [
            Identity(str(_pyrage().x25519.Identity.from_str(text).to_public()), text)
            for text in texts
        ]
    except _pyrage().IdentityError:
        raise UsageError(
            f"{os.fsdecode(given)}: the age key in this file is damaged. Restore it from a backup."
        ) from None
