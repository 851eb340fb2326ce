"""Make and check the records in a manifest's `signatures`, as `docs/format.md` specifies them.

Invariant: a signature holds only for content whose chunks have BLAKE3 digests. Anyone can make
other bytes that pass an XXH3 digest.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from archiver.container.format.chunk_codec import DIGESTS, STRONG
from archiver.container.format.manifest import Manifest
from archiver.container.signing.keys import PrivateKey, PublicKey
from archiver.errors import (
    AlteredError,
    CorruptArchiveError,
    SignatureError,
    UnsupportedVersionError,
    translates_errors,
)

MOST = 256
"""A reader looks at no more records than this."""

_SCHEME = "ed25519"
_CONTEXT = b"archiver content signature 1\n"
_HEX_DIGITS = {"key": 64, "signature": 128}
_MOST_SHOWN = 3


def _message(content: bytes) -> bytes:
    return _CONTEXT + DIGESTS[STRONG](content).encode()


def record(content: bytes, key: PrivateKey) -> dict[str, str]:
    signature = key.sign(_message(content))
    return {"scheme": _SCHEME, "key": key.public.raw.hex(), "signature": signature.hex()}


def claims(manifest: Manifest) -> list[tuple[PublicKey, bytes]]:
    """Return who is said to have signed, and how. Records of other forms are passed over."""
    return [
        (PublicKey(bytes.fromhex(each["key"])), bytes.fromhex(each["signature"]))
        for each in manifest.signatures[:MOST]
        if _is_ours(each)
    ]


def _is_ours(each: Any) -> bool:
    return (
        type(each) is dict
        and each.get("scheme") == _SCHEME
        and all(
            type(text := each.get(name)) is str and re.fullmatch(f"[0-9a-f]{{{count}}}", text)
            for name, count in _HEX_DIGITS.items()
        )
    )


def signers(manifest: Manifest, among: Sequence[PublicKey] | None = None) -> list[PublicKey]:
    """Return the keys whose signatures are valid."""
    claimed = [claim for claim in claims(manifest) if among is None or claim[0] in among]
    if not claimed or (manifest.outer or manifest).codec.algorithm != STRONG:
        return []
    message = _message(manifest.content_bytes)
    return list(dict.fromkeys(key for key, signature in claimed if key.made(signature, message)))


def check(manifest: Manifest, keys: Sequence[PublicKey], url: str) -> PublicKey:
    """Return one of the keys that signed the manifest, or raise."""
    if found := signers(manifest, keys):
        return found[0]
    claimed = [key for key, _ in claims(manifest)]
    if broken := [key for key in keys if key in claimed]:
        raise SignatureError(
            f"{url}: the signature of {_some(broken)} is not valid: the archive was changed "
            "after it was signed. Do not load it; ask its sender for another copy."
        )
    if claimed:
        raise SignatureError(
            f"{url}: the archive is not signed by {_some(keys)}. It names {_some(claimed)} "
            "instead. Check with its sender which key is theirs."
        )
    raise SignatureError(
        f"{url}: the archive is not signed. Ask its sender to pass sign_with=, or to run "
        "`archiver sign`."
    )


def _some(keys: Sequence[PublicKey]) -> str:
    more = len(keys) - _MOST_SHOWN
    shown = " or ".join(key.fingerprint for key in keys[:_MOST_SHOWN])
    return shown + (f" or {more} more" if more > 0 else "")


@translates_errors
def demanded(keys: Sequence[PublicKey] | None) -> Iterator[None]:
    """If the caller wants a signature, report an unreadable archive as a `SignatureError`."""
    try:
        yield
    except (CorruptArchiveError, UnsupportedVersionError) as error:
        if keys is None or isinstance(error, SignatureError):
            raise
        if isinstance(error, CorruptArchiveError):
            raise AlteredError(str(error)) from error
        raise SignatureError(f"{error} Until then its signature cannot be checked.") from error
