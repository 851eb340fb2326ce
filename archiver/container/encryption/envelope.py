"""Encrypt and decrypt the content of a manifest, as `docs/format.md` specifies.

An encrypted archive has two manifests. The outer one is what is stored: it describes the encrypted
chunks as any manifest describes plain ones, so whatever only checks, copies, signs or removes bytes
needs no key. The inner one describes the objects, and holds the key of each chunk.

Invariant: an archive's key is drawn at random in `hide`, and encrypts that one inner manifest.
"""

from __future__ import annotations

import dataclasses
import hmac
import json
import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from archiver import limits
from archiver.arguments import argument
from archiver.checks import malformed, require, require_version
from archiver.container.encryption.keys import (
    DecryptWith,
    EncryptTo,
    Identity,
    Recipient,
    identities,
    recipients,
)
from archiver.container.format import manifest
from archiver.container.format.chunk_codec import ChunkCodec
from archiver.container.format.cipher import KEY_BYTES, NONCE, TAG_BYTES
from archiver.container.format.manifest import Manifest
from archiver.container.format.records import (
    Chunk,
    ChunkSecret,
    Content,
    DumpEnd,
    Encrypted,
    Store,
)
from archiver.errors import DecryptionError, UsageError, printable
from archiver.runtime.gc_pause import gc_paused

VERSION = 1

_MOST_SHOWN = 8
_REMEMBERED_KEYS = 64


@dataclasses.dataclass(frozen=True)
class ArchiveKey:
    """The key of one archive. It opens that archive in place of a recipient's key."""

    raw: bytes = dataclasses.field(repr=False)

    def _derived(self, purpose: str) -> bytes:
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        return HKDF(SHA256(), KEY_BYTES, None, f"archiver {purpose} 1".encode()).derive(self.raw)

    @property
    def commitment(self) -> str:
        return self._derived("key commitment").hex()

    @property
    def cipher(self) -> Any:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return AESGCM(self._derived("inner manifest"))

    def opens(self, encrypted: Encrypted) -> bool:
        return hmac.compare_digest(self.commitment.encode(), encrypted.commitment.encode())


Keys = Sequence[Identity | ArchiveKey]

_own_keys: list[ArchiveKey] = []


def own_keys() -> Keys:
    """Return the keys of this process's latest writes. Each of those can serve as a base."""
    return _own_keys[::-1]


def _remember(key: ArchiveKey) -> None:
    _own_keys.append(key)
    del _own_keys[:-_REMEMBERED_KEYS]


class Audience(NamedTuple):
    """Who can read a new archive."""

    recipients: Sequence[Recipient]
    public_metrics: bool = False
    """Whether anyone can read a checkpoint's metrics."""
    base_keys: Keys = ()
    """For an encrypted base that another process wrote."""
    on_key: Callable[[ArchiveKey], object] = _remember
    """Gets the key of each archive that is written."""


def audience(
    encrypt_to: EncryptTo, decrypt_with: DecryptWith = None, public_metrics: bool = False
) -> Audience | None:
    """Return what a writer's arguments mean, or None if it does not encrypt."""
    found, keys = recipients(encrypt_to), identities(decrypt_with)
    limits.RECIPIENTS.check(len(found), "encrypt_to", UsageError)
    return Audience(found, bool(public_metrics), keys or ()) if found else None


class Outer(NamedTuple):
    """What the stored manifest is made of."""

    content: Content
    codec: ChunkCodec
    stream: Store
    stores: list[Store]
    recipients: list[Any]


def _text(data: bytes) -> str:
    return b64encode(data).decode()


def _records(key: ArchiveKey, readers: Sequence[Recipient]) -> list[dict[str, str]]:
    return [{"key": each.fingerprint, "age": _text(each.wrap(key.raw))} for each in readers]


@gc_paused()
def hide(
    content: Content, codec: ChunkCodec, stream: Store, stores: list[Store], to: Audience
) -> Outer:
    """Encrypt the description of chunks that `codec` has encrypted."""
    assert codec.outer_algorithm is not None
    secrets, chunks = [], []
    for chunk in (chunk for store in (stream, *stores) for chunk in store.chunks):
        if (secret := chunk.secret) is None:
            raise RuntimeError("a chunk of an encrypted archive was written as plain text")
        secrets.append([_text(secret.key), _text(secret.tag), chunk.compression])
        place = chunk.part, chunk.offset, chunk.stored_size
        chunks.append(Chunk(chunk.stored_size, secret.stored_digest, 0, *place, None))
    inner = b'{"content":%s,"chunks":%s}' % (
        manifest.encode_content(content, codec, stream, stores),
        json.dumps(secrets, separators=(",", ":")).encode(),
    )
    manifest.check_limits(inner, "the archive's content", UsageError)
    key, count = ArchiveKey(os.urandom(KEY_BYTES)), len(stream.chunks)
    to.on_key(key)
    outer_stream = Store("stream", {}, chunks[:count])
    outer = Content(
        metadata={},
        created=content.created,
        writer=content.writer,
        names=[],
        packages={},
        dumps=[DumpEnd(outer_stream.nbytes, 0)] if outer_stream.nbytes else [],
        views=[],
        metrics=content.metrics if to.public_metrics else None,
        encrypted=Encrypted(VERSION, key.commitment, _text(key.cipher.encrypt(NONCE, inner, None))),
    )
    return Outer(
        outer,
        ChunkCodec(codec.outer_algorithm),
        outer_stream,
        [Store("encrypted", {}, chunks[count:])],
        _records(key, to.recipients),
    )


def fingerprints(outer: Manifest) -> list[str]:
    """Return who is said to be a recipient. No signature covers that."""
    return list(dict.fromkeys(record["key"] for record in outer.recipients))


def locked_error(outer: Manifest, url: str, keys: Keys | None = None) -> DecryptionError:
    names = [printable(name, 80) for name in fingerprints(outer)]
    more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
    given = " or ".join(key.fingerprint for key in keys or () if isinstance(key, Identity))
    remedy = f"Pass the private key of one of them with {argument('decrypt_with')}."
    if given:
        remedy = f"It is not encrypted to {given}. Ask a recipient to run `archiver share` for you."
    shown = ", ".join(names[:_MOST_SHOWN]) or "nobody"
    return DecryptionError(f"{url}: the archive is encrypted to {shown}{more}. {remedy}")


def unwrapped(outer: Manifest, keys: Keys | None, url: str) -> ArchiveKey:
    """Return the archive's key, which is the same for every recipient, or raise."""
    encrypted = outer.content.encrypted
    assert encrypted is not None
    require_version(encrypted.version, VERSION, url, "the encryption")
    for each in keys or ():
        if isinstance(each, ArchiveKey) and each.opens(encrypted):
            return each
    own = {each.fingerprint: each for each in keys or () if isinstance(each, Identity)}
    record = next((record for record in outer.recipients if record["key"] in own), None)
    if record is None:
        raise locked_error(outer, url, keys)
    with malformed(url, manifest.NAME):
        key = ArchiveKey(own[record["key"]].unwrap(b64decode(record["age"], validate=True)))
        is_right = len(key.raw) == KEY_BYTES and key.opens(encrypted)
        require(is_right, "the key that is wrapped for this recipient is not the archive's")
    return key


@gc_paused()
def revealed(outer: Manifest, key: ArchiveKey, url: str) -> Manifest:
    """Return the inner manifest. Its chunks lie where those of the outer one do."""
    from cryptography.exceptions import InvalidTag

    assert outer.content.encrypted is not None
    with malformed(url, f"the encrypted part of {manifest.NAME}"):
        try:
            data = key.cipher.decrypt(NONCE, b64decode(outer.content.encrypted.data), None)
        except InvalidTag:
            raise ValueError("it fails its authentication tag") from None
        manifest.check_limits(data, url)
        inner = _parse(json.loads(data.decode("ascii")), outer, url)
        said, known = outer.content, inner.content
        is_same = said.created == known.created and repr(said.metrics) in (
            "None",
            repr(known.metrics),
        )
        require(is_same and known.encrypted is None, "it contradicts the rest of the manifest")
    return inner


def opened(outer: Manifest, keys: Keys | None, url: str) -> Manifest:
    return revealed(outer, unwrapped(outer, keys, url), url)


def _parse(fields: dict[str, Any], outer: Manifest, url: str) -> Manifest:
    stored = [chunk for store in (outer.stream, *outer.stores) for chunk in store.chunks]
    numbers = {name: number for number, name in enumerate(outer.parts)}
    places, secrets = [], []
    for chunk, (key, tag, compression) in zip(stored, fields["chunks"], strict=True):
        secret = ChunkSecret(b64decode(key), b64decode(tag), chunk.digest)
        is_whole = len(secret.key) == KEY_BYTES and len(secret.tag) == TAG_BYTES
        require(is_whole and chunk.compression is None, "a chunk has a bad key")
        places.append((numbers[chunk.part], chunk.offset, chunk.size, compression))
        secrets.append(secret)
    rest, content = iter(places), fields["content"]
    lists = content["stream"], *(store["chunks"] for store in content["stores"])
    stream_places, *store_places = ([*islice(rest, len(chunks))] for chunks in lists)
    require(next(rest, None) is None, "it has too few chunks")
    parsed, codec, stream, stores = manifest.parse_content(
        content, stream_places, store_places, outer.parts, url
    )
    each = iter(secrets)
    stream, *stores = (
        store._replace(chunks=[chunk._replace(secret=next(each)) for chunk in store.chunks])
        for store in (stream, *stores)
    )
    codec = codec._replace(outer_algorithm=outer.codec.algorithm)
    return dataclasses.replace(
        outer, content=parsed, codec=codec, stream=stream, stores=stores, outer=outer
    )


def without_keys(inner: Manifest) -> Manifest:
    """Return a manifest that describes the archive, and cannot decrypt it."""
    if inner.outer is None:
        return inner
    stream, *stores = (
        store._replace(chunks=[chunk._replace(secret=None) for chunk in store.chunks])
        for store in (inner.stream, *inner.stores)
    )
    return dataclasses.replace(inner, stream=stream, stores=stores)


def shared(outer: Manifest, keys: Keys | None, new: Sequence[Recipient], url: str) -> Manifest:
    """Return the manifest with more recipients, or `outer` itself if none of them is new."""
    if outer.content.encrypted is None:
        raise UsageError(
            f"{url}: the archive is not encrypted, so anyone who has it can read it. To encrypt "
            "it, use `archiver cp --encrypt-to`."
        )
    key = unwrapped(outer, keys, url)
    revealed(outer, key, url)
    if not (new := [each for each in new if each.fingerprint not in fingerprints(outer)]):
        return outer
    limits.RECIPIENTS.check(len(outer.recipients) + len(new), url, UsageError)
    return dataclasses.replace(outer, recipients=[*outer.recipients, *_records(key, new)])
