"""Ed25519 keys: read them from arguments and files, and generate new ones.

Keys are held as their 32 raw bytes, so that options with a key in them can be sent to another
process.
"""

from __future__ import annotations

import base64
import hashlib
import os
import re
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

from archiver.errors import (
    MissingLibraryError,
    PathInUseError,
    UsageError,
    printable,
    storage_errors,
)

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import (
        Ed25519PrivateKey,
        Ed25519PublicKey,
    )

    _Path: TypeAlias = str | os.PathLike[str]
    _Public: TypeAlias = "_Path | Ed25519PublicKey | PublicKey"
    SignWith: TypeAlias = "_Path | Ed25519PrivateKey | PrivateKey | None"
    SignedBy: TypeAlias = _Public | Iterable[_Public] | None
else:
    SignWith = SignedBy = Any

PASSPHRASE_VARIABLE = "ARCHIVER_PASSPHRASE"

_MAX_FILE_BYTES = 1 << 20
_PRIME, _A = 2**255 - 19, 486662
"""The field and the coefficient of Curve25519."""
_SSH_PREFIX = b"\0\0\0\x0bssh-ed25519\0\0\0\x20"
_PEM_BLOCK = re.compile(rb"-----BEGIN PUBLIC KEY-----[^-]+-----END PUBLIC KEY-----")
_MAKE_ONE = "Make a pair with `archiver keygen NAME`."


def _ed25519() -> ModuleType:
    try:
        from cryptography.hazmat.primitives.asymmetric import ed25519
    except ImportError as error:
        raise MissingLibraryError(
            "signatures need the cryptography package. Install object-archiver[signing]."
        ) from error
    return ed25519


def has_small_order(raw: bytes, *, edwards: bool) -> bool:
    """Whether a public key of Ed25519, or else of X25519, is one of the few that protect nothing.

    No private key has such a public key. Anyone can sign for it, or read what is encrypted to it.
    Its point becomes the neutral one when it is doubled three times, here in Montgomery's form.
    """
    number = int.from_bytes(raw, "little") % 2**255
    x, z = (1 + number, 1 - number) if edwards else (number, 1)
    for _ in range(3):
        x, z = (x * x - z * z) ** 2 % _PRIME, 4 * x * z * (x * x + _A * x * z + z * z) % _PRIME
    return z == 0


def weak_key_error(fingerprint: str) -> UsageError:
    return UsageError(
        f"{fingerprint} is not a safe public key: it is all zeros, or another value that no "
        "private key has, so it would protect nothing. Ask its owner for the real key."
    )


@dataclass(frozen=True)
class PublicKey:
    raw: bytes

    @property
    def is_weak(self) -> bool:
        return has_small_order(self.raw, edwards=True)

    @property
    def text(self) -> str:
        """The line of a `.pub` file."""
        return f"ssh-ed25519 {base64.b64encode(_SSH_PREFIX + self.raw).decode()}"

    @property
    def fingerprint(self) -> str:
        """The fingerprint, as `ssh-keygen -l` prints it."""
        digest = hashlib.sha256(_SSH_PREFIX + self.raw).digest()
        return f"SHA256:{base64.b64encode(digest).decode().rstrip('=')}"

    def made(self, signature: bytes, message: bytes) -> bool:
        """Whether `signature` is this key's valid signature of `message`."""
        key = _ed25519().Ed25519PublicKey.from_public_bytes(self.raw)
        from cryptography.exceptions import InvalidSignature

        try:
            key.verify(signature, message)
        except InvalidSignature:
            return False
        return not self.is_weak


@dataclass(frozen=True)
class PrivateKey:
    public: PublicKey
    raw: bytes = field(repr=False)

    def sign(self, message: bytes) -> bytes:
        return _ed25519().Ed25519PrivateKey.from_private_bytes(self.raw).sign(message)

    def openssh(self) -> bytes:
        """Return the text of a `.key` file."""
        from cryptography.hazmat.primitives import serialization as s

        key = _ed25519().Ed25519PrivateKey.from_private_bytes(self.raw)
        return key.private_bytes(s.Encoding.PEM, s.PrivateFormat.OpenSSH, s.NoEncryption())


def private_key(given: SignWith) -> PrivateKey | None:
    """Return the key that a `sign_with=` argument means."""
    if given is None or isinstance(given, PrivateKey):
        return given
    is_path = isinstance(given, str | os.PathLike)
    kind = _ed25519().Ed25519PrivateKey
    key: Any = _read_private(given) if is_path else given
    if not isinstance(key, kind):
        raise _wrong_key(given if is_path else None, key, "private")
    return PrivateKey(PublicKey(key.public_key().public_bytes_raw()), key.private_bytes_raw())


def public_keys(given: SignedBy) -> tuple[PublicKey, ...] | None:
    """Return the keys that `signed_by=` names. Only None means that no signature is required."""
    if given is None:
        return None
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes | bytearray)
    keys = [key for each in (given if several else [given]) for key in _public(each)]  # type: ignore[union-attr]
    if not keys:
        raise UsageError("signed_by names no key, so no archive could pass. Give one or more.")
    return tuple(dict.fromkeys(keys))


def _public(given: Any) -> list[PublicKey]:
    if isinstance(given, PublicKey):
        return [given]
    _ed25519()
    if isinstance(given, str | os.PathLike):
        return parse_public(read_key_file(given), given)
    return _checked_public([given], None)


def _checked_public(keys: list[Any], path: Any) -> list[PublicKey]:
    for key in keys:
        if not isinstance(key, _ed25519().Ed25519PublicKey):
            raise _wrong_key(path, key, "public")
    found = [PublicKey(key.public_bytes_raw()) for key in keys]
    if weak := [key for key in found if key.is_weak]:
        raise weak_key_error(weak[0].fingerprint)
    return found


def _wrong_key(path: Any, key: Any, half: str) -> UsageError:
    where = f"{_shown(path)}: " if path else ""
    return UsageError(
        f"{where}expected an Ed25519 {half} key, as a path or a key object of cryptography, not "
        f"{type(key).__name__}. {_MAKE_ONE}"
    )


def _shown(path: Any) -> str:
    return printable(os.fsdecode(path), 2000)


def _expanded(path: Any) -> str:
    return os.path.expanduser(os.path.expandvars(os.fsdecode(path)))


def read_key_file(path: Any) -> bytes:
    # This looks like a key's text. It may be secret, so the error must not show it.
    if re.search(r"\n|-----BEGIN|^ssh-ed25519 |AGE-SECRET-KEY-", os.fsdecode(path)):
        raise UsageError("expected the path of a key, not its text. Pass a path or a key object.")
    try:
        with open(_expanded(path), "rb") as file:
            return file.read(_MAX_FILE_BYTES)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(
            f"{_shown(path)}: cannot read the key: {cause}. Give the path of a local file."
        ) from error


def parse_public(data: bytes, path: Any) -> list[PublicKey]:
    """Return every key in a file, from PEM blocks and from lines in OpenSSH's format."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization

    if b"PRIVATE KEY-----" in data or b"AGE-SECRET-KEY-" in data:
        raise UsageError(f"{_shown(path)}: this is a private key. Name its public key, NAME.pub.")
    lines = [line for line in map(bytes.strip, data.splitlines()) if line[:1] not in b"#"]
    try:
        keys: list[Any] = [*map(serialization.load_pem_public_key, _PEM_BLOCK.findall(data))]
        if keys:  # PEM allows any text around its blocks.
            lines = [line for line in lines if line.startswith(b"ssh-")]
        keys += map(serialization.load_ssh_public_key, lines)
    except (ValueError, UnsupportedAlgorithm):
        keys = []
    if keys:
        return _checked_public(keys, path)
    raise UsageError(
        f"{_shown(path)}: this is not a public key, in PEM or OpenSSH's form. {_MAKE_ONE}"
    )


def _read_private(path: Any) -> Any:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization

    data, shown = read_key_file(path), _shown(path)
    if b"PRIVATE KEY-----" not in data:
        raise UsageError(
            f"{shown}: this is not a private key, in PEM or OpenSSH's form. Name NAME.key, not "
            f"NAME.pub. {_MAKE_ONE}"
        )
    is_ssh = b"OPENSSH PRIVATE KEY" in data
    load = serialization.load_ssh_private_key if is_ssh else serialization.load_pem_private_key
    passphrase = None
    try:
        try:
            return load(data, None)
        except (TypeError, ValueError) as error:  # The type depends on cryptography's version.
            if "password" not in str(error).lower():
                raise
        passphrase = _passphrase(shown)
        return load(data, passphrase)
    except UsageError:
        raise
    except (ValueError, UnsupportedAlgorithm) as error:
        if "bcrypt" in str(error):
            raise MissingLibraryError(
                f"{shown}: an OpenSSH key with a passphrase needs the bcrypt package. Install "
                "object-archiver[signing]."
            ) from error
        cause = "the passphrase is wrong, or " if passphrase else ""
        raise UsageError(
            f"{shown}: {cause}the key is damaged or of an unknown kind ({printable(error, 80)}). "
            "Check that this is the right file."
        ) from None


def _passphrase(shown: str) -> bytes:
    text = os.environ.get(PASSPHRASE_VARIABLE)
    if not text and sys.stdin and sys.stdin.isatty():
        import getpass

        text = getpass.getpass(f"Passphrase for {shown}: ")
    if not text:
        raise UsageError(f"{shown}: the key has a passphrase. Put it in ${PASSPHRASE_VARIABLE}.")
    return os.fsencode(text)


def generate(name: str) -> tuple[str, str, PublicKey]:
    """Write `name.key` and `name.pub`, both or neither. Return their paths, and the public key."""
    key = _ed25519().Ed25519PrivateKey.generate()
    stem = _expanded(name)
    if "://" in stem or not os.path.basename(stem):
        raise UsageError(f"{_shown(name)!r} is not a name for local files. Use one such as alice.")
    public = PublicKey(key.public_key().public_bytes_raw())
    secret = PrivateKey(public, key.private_bytes_raw()).openssh()
    files = {f"{stem}.key": (secret, 0o600), f"{stem}.pub": (f"{public.text}\n".encode(), 0o666)}
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    with storage_errors(_shown(stem), "write the keys"), ExitStack() as undo:
        os.makedirs(os.path.dirname(stem) or ".", exist_ok=True)
        for path, (data, mode) in files.items():
            try:
                descriptor = os.open(path, flags, mode)
            except FileExistsError:
                raise PathInUseError(
                    f"{_shown(path)} exists, and a key is never replaced. Choose another name."
                ) from None
            undo.callback(os.unlink, path)
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
        undo.pop_all()
    return f"{stem}.key", f"{stem}.pub", public
