"""Encode, check and decode `manifest.json`, as `docs/format.md` specifies it.

Invariant: a `Manifest` comes only from bytes that passed their digest, and every chunk in it lies
inside a part under its write id.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from archiver import limits
from archiver.checks import RESTORE, UPGRADE, malformed, require
from archiver.container.format import compression
from archiver.container.format.chunk_codec import DIGESTS, FAST, STRONG, ChunkCodec
from archiver.container.format.records import (
    MAX_CHUNK_BYTES,
    Chunk,
    Content,
    DumpEnd,
    Encrypted,
    Metadata,
    Store,
    View,
)
from archiver.errors import (
    ArchiveError,
    CorruptArchiveError,
    RefusedError,
    UnsupportedVersionError,
    printable,
)
from archiver.runtime.gc_pause import gc_paused

FORMAT = "2.0"
NAME = "manifest.json"
VERSION_NAME = "version"
STREAM_NAME = "pickle_archive"
ENCRYPTION = "encryption"
DASK_COLLECTIONS = "dask collections"
"""A frame store with sections. Release 1.0.0 knows the store's kind, and would call it damaged."""
KNOWN_FEATURES = frozenset({ENCRYPTION, DASK_COLLECTIONS})
WRITE_ID = re.compile(r"w-\d{8}T\d{6}Z-[0-9a-f]{20}")
FILE_NAME = re.compile(
    r"pickle_archive|([0-9a-f]{12}-)?\d+\.(bin|arrow)|(staged|probe|moved|signer)\.tmp"
)
"""Every name that a writer gives to a file in its folder. Other processes add a random prefix."""

_STORE_KEY = b'"chunks":'
_SEAL = re.compile(rb'\{"digest":"([a-z0-9-]{1,32}):([0-9a-f]{1,128})",')
_FORMAT = re.compile(rb'"format"\s*:\s*"(\d{1,9})\.(\d{1,9})"')
_OUR_LAYOUT = re.compile(rb'"layout":\{"write_id":"(%s)"' % WRITE_ID.pattern.encode())
_BEFORE_CONTENT = re.compile(r'"format":"(\d{1,9}\.\d{1,9})","content":')


@dataclass(frozen=True)
class Manifest:
    version: str
    content: Content
    content_bytes: bytes
    """The content exactly as written, which a copy keeps and a signature covers."""
    codec: ChunkCodec
    write_id: str
    parts: dict[str, int]
    """The size of each part, by its name in the archive."""
    stream: Store
    stores: list[Store]
    signatures: list[Any]
    recipients: Sequence[Any] = ()
    """For each recipient of an encrypted archive, its key as wrapped for that recipient."""
    outer: Manifest | None = None
    """If this is the inner manifest of an encrypted archive, the one that is stored."""

    @property
    def is_locked(self) -> bool:
        """Whether this describes only the encrypted bytes of an archive."""
        return self.content.encrypted is not None

    @property
    def content_digest(self) -> str:
        """Identifies the content. Unlike a write id, a forger cannot copy it to other content."""
        return DIGESTS[STRONG](self.content_bytes)

    def encoded(
        self, write_id: str, parts: dict[str, int], stream: Store, stores: list[Store]
    ) -> bytes:
        """Return the file for the same content, signatures and recipients under a new layout."""
        assert self.outer is None
        layout = write_id, parts, stream, stores
        return encode(self.content_bytes, *layout, self.signatures, self.recipients)


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), check_circular=False).encode("ascii")


@gc_paused()
def encode_content(
    content: Content, codec: ChunkCodec, stream: Store, stores: list[Store]
) -> bytes:
    def chunks(store: Store) -> list[tuple[Any, ...]]:
        return [chunk[:3] if chunk.width else chunk[:2] for chunk in store.chunks]

    optional: dict[str, Any] = {
        "metrics": content.metrics,
        "distributed_keys": content.distributed_keys,
    }
    if content.encrypted:
        optional["encrypted"] = content.encrypted._asdict()
    features = {
        ENCRYPTION: content.encrypted,
        DASK_COLLECTIONS: any("sections" in store.meta for store in stores),
    }
    fields = {
        "metadata": content.metadata,
        "created": content.created,
        "writer": content.writer,
        "requires": [name for name, is_used in features.items() if is_used],
        "names": content.names,
        "packages": content.packages,
        "dumps": [dump._asdict() for dump in content.dumps],
        "views": content.views,
        **{name: value for name, value in optional.items() if value is not None},
        **content.unknown,
        "algorithm": codec.algorithm,
        "stream": chunks(stream),
        "stores": [{"kind": s.kind, "meta": s.meta, "chunks": chunks(s)} for s in stores],
    }
    return _json(fields)


@gc_paused()
def encode(
    content: bytes,
    write_id: str,
    parts: dict[str, int],
    stream: Store,
    stores: list[Store],
    signatures: list[Any],
    recipients: Sequence[Any],
) -> bytes:
    numbers = {name: number for number, name in enumerate(parts)}

    def places(store: Store) -> list[tuple[Any, ...]]:
        return [
            (numbers[c.part], c.offset, c.stored_size, c.compression)
            if c.compression
            else (numbers[c.part], c.offset)
            for c in store.chunks
        ]

    layout = {
        "write_id": write_id,
        "parts": list(parts.items()),
        "stream": places(stream),
        "stores": [places(store) for store in stores],
    }
    optional = {"recipients": recipients} if recipients else {}
    rest = _json({"layout": layout, "signatures": signatures, **optional})
    return seal(b'"format":"%s","content":%s,%s' % (FORMAT.encode(), content, rest[1:]))


def seal(body: bytes) -> bytes:
    """Return the whole file: the digest of `body`, and then `body`."""
    digest = DIGESTS[FAST](body)
    return b'{"digest":"%s:%s",%s' % (FAST.encode(), digest.encode(), body)


def is_ours(data: bytes) -> bool:
    """Whether a file is a manifest, of any version and damaged or not, rather than a user's."""
    return bool(_SEAL.match(data) and _FORMAT.search(data, 0, 256))


def is_whole(data: bytes) -> bool:
    match = _SEAL.match(data)
    digest = match and DIGESTS.get(match[1].decode())
    return bool(match and digest and digest(memoryview(data)[match.end() :]) == match[2].decode())


def write_id_of(data: bytes, url: str) -> str:
    """Return the write id of a whole manifest, without the cost of decoding one of our own."""
    match = _OUR_LAYOUT.match(data, max(data.rfind(b'"layout":{'), 0))
    version = _FORMAT.search(data, 0, 256)
    if match and version and b".".join(version.groups()).decode() == FORMAT:
        return match[1].decode()
    return decode(data, url).write_id


def check_version(version: str, url: str, doubt: str = "") -> None:
    if version.partition(".")[0] != FORMAT.partition(".")[0]:
        raise UnsupportedVersionError(
            f"{url}: the archive is in format {printable(version, 20)}{doubt}, and this archiver "
            f"reads format {FORMAT}. {UPGRADE}"
        )


def check_limits(data: bytes, url: str, error: type[ArchiveError] = RefusedError) -> None:
    """Refuse a manifest before it is parsed, which takes some ten times its size."""
    limits.MANIFEST_BYTES.check(len(data), url, error)
    if len(data) > limits.STORES.most * len(_STORE_KEY):
        limits.STORES.check(data.count(_STORE_KEY), url, error)


def decode(data: bytes, url: str) -> Manifest:
    check_limits(data, url)
    whole = is_whole(data)
    if (version := _FORMAT.search(data, 0, 256)) and (whole or int(version[1]) > 2):
        doubt = "" if whole else " (or its manifest is damaged)"
        check_version(b".".join(version.groups()).decode(), url, doubt)
    if not whole:
        raise CorruptArchiveError(f"{url}: {NAME} is damaged: it fails its digest. {RESTORE}")
    with malformed(url, NAME):
        return _parse(data, url)


@gc_paused()
def _parse(data: bytes, url: str) -> Manifest:
    text = data.decode("ascii")
    opening = _BEFORE_CONTENT.match(text, text.index(",") + 1)
    if not opening:
        raise ValueError("its first keys are not digest, format and content")
    content, end = json.JSONDecoder().raw_decode(text, opening.end())
    outer = json.loads(f"{text[: opening.end()]}null{text[end:]}")
    require(outer["content"] is None, "it has the key content twice")
    _check_features(content, url)

    layout = outer["layout"]
    write_id, parts = layout["write_id"], dict(layout["parts"])
    require(
        WRITE_ID.fullmatch(write_id) and len(parts) == len(layout["parts"]),
        "its write id or its list of parts is invalid",
    )
    for name, size in parts.items():
        folder, _, file = name.partition("/")
        inside = folder == write_id and FILE_NAME.fullmatch(file)
        require(inside and _is_count(size), f"the part {name!r} is not under its write id")
    places = layout["stream"], layout["stores"]
    parsed, codec, stream, stores = parse_content(content, *places, parts, url)
    exact, signatures = data[opening.end() : end], list(outer["signatures"])
    recipients = outer["recipients"] if parsed.encrypted else []
    limits.RECIPIENTS.check(len(recipients), url)
    texts = [record[name] for record in recipients for name in ("key", "age")]
    require(all(type(text) is str for text in texts), "its list of recipients is invalid")
    fields = opening[1], parsed, exact, codec, write_id, parts
    return Manifest(*fields, stream, stores, signatures, recipients)


def _check_features(content: dict[str, Any], url: str) -> None:
    unknown = set(content["requires"]) - KNOWN_FEATURES
    if content["algorithm"] not in DIGESTS:
        unknown.add(f"{content['algorithm']} digests")
    _refuse_features(unknown, url)


def parse_content(
    content: dict[str, Any],
    stream_places: list[Any],
    store_places: list[Any],
    parts: dict[str, int],
    url: str,
) -> tuple[Content, ChunkCodec, Store, list[Store]]:
    """Check a `content` against its chunks' places. Use this under `malformed`."""
    _check_features(content, url)
    is_encrypted, codec = (
        ENCRYPTION in content.pop("requires"),
        ChunkCodec(content.pop("algorithm")),
    )
    require(is_encrypted == ("encrypted" in content), "its keys disagree about encryption")
    limits.STORES.check(len(content["stores"]), url)
    chunks = _ChunkParser(parts, url)
    stream = Store("stream", {}, chunks.parse(content.pop("stream"), stream_places))
    stores = [
        Store(record["kind"], record["meta"], chunks.parse(record["chunks"], places))
        for record, places in zip(content.pop("stores"), store_places, strict=True)
    ]
    _refuse_features({f"{name} compression" for name in chunks.unknown_compressions}, url)
    require(all(type(s.kind) is str and type(s.meta) is dict for s in stores), "a store is invalid")
    parsed = _parse_content(content, stream.nbytes)
    _check_views(parsed.views, len(stores))
    _check_depth(parsed.metadata, url)
    return parsed, codec, stream, stores


def _refuse_features(names: set[str], url: str) -> None:
    if names:
        raise UnsupportedVersionError(
            f"{url}: the archive needs {printable(', '.join(sorted(names)))}, which this archiver "
            f"does not know. {UPGRADE}"
        )


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _parse_content(fields: dict[str, Any], stream_size: int) -> Content:
    metrics, keys = fields.pop("metrics", None), fields.pop("distributed_keys", None)
    encrypted = None
    if "encrypted" in fields:
        encrypted = Encrypted(*map(fields.pop("encrypted").__getitem__, Encrypted._fields))
        require([*map(type, encrypted)] == [int, str, str], "its encryption record is invalid")
    content = Content(
        **{name: fields.pop(name) for name in ("metadata", "writer", "names", "packages", "views")},
        created=fields.pop("created", ""),
        dumps=[DumpEnd(dump["stream_end"], dump["views_end"]) for dump in fields.pop("dumps")],
        metrics=None if metrics is None else {name: float(n) for name, n in metrics.items()},
        distributed_keys=None if keys is None else {name: tuple(k) for name, k in keys.items()},
        encrypted=encrypted,
        unknown=fields,
    )
    views = content.views
    require(type(content.metadata) is dict, "the metadata is not an object")
    require(
        type(views) is list and all(type(view) is dict for view in views),
        "its list of views is invalid",
    )
    texts = [content.created, *content.names, *content.writer.values(), content.writer["python"]]
    texts += [text for name, version in content.packages.values() for text in (name, version)]
    require(all(type(text) is str for text in texts), "a name or a version is not text")
    ends = [(0, 0), *content.dumps]
    for before, after in zip(ends, ends[1:]):  # noqa: RUF007
        require(all(map(_is_count, after)) and before[0] < after[0], "its list of dumps is invalid")
        require(before[1] <= after[1], "its list of dumps is invalid")
    require(ends[-1] == (stream_size, len(views)), "the dumps do not add up to the stream")
    return content


def _check_views(views: list[View], store_count: int) -> None:
    """Check the keys that mean the same for every kind, which listings read without a codec."""

    def values(*keys: str) -> list[Any]:
        return [value for key in keys for view in views if (value := view.get(key)) is not None]

    shapes, stores = values("shape"), values("store")
    require({*map(type, shapes)} <= {list}, "a view has a bad shape")
    require({*map(type, values("type", "dtype"))} <= {str}, "a view has a bad type")
    counts = [count for shape in shapes for count in shape if count is not None]
    counts += 0, *values("itemsize", "nbytes"), *stores
    are_whole = {*map(type, counts)} == {int}
    require(
        are_whole and _is_count(min(counts)) and _is_count(max(counts)),
        "a view has an invalid size",
    )
    require(max(stores, default=-1) < store_count, "a view has a bad store number")


def _check_depth(metadata: Metadata, url: str) -> None:
    level, depth = [metadata], 0
    while level := [item for node in level for item in _items(node)]:
        limits.METADATA_DEPTH.check(depth := depth + 1, f"{url}: metadata")


def _items(value: Any) -> Any:
    return value.values() if type(value) is dict else value if type(value) is list else ()


class _ChunkParser:
    def __init__(self, parts: dict[str, int], url: str) -> None:
        self._parts, self._url = list(parts.items()), url
        # Chunks that overlap would let a small file claim any amount of memory.
        self._room = list(parts.values())
        self.unknown_compressions: set[str] = set()

    def parse(self, records: list[Any], places: list[Any]) -> list[Chunk]:
        chunks = []
        number: Any
        stored: Any
        method: Any
        for record, place in zip(records, places, strict=True):
            size, digest, width = record if len(record) == 3 else (*record, 0)
            number, offset, stored, method = place if len(place) == 4 else (*place, size, None)
            name, part_size = self._parts[number]
            self._room[number] -= stored
            if not (
                type(size) is type(width) is type(offset) is type(stored) is int
                and type(digest) is str
                and 0 <= stored <= size <= MAX_CHUNK_BYTES
                and 0 <= offset <= part_size - stored
                and 0 <= width <= 16
                and self._room[number] >= 0
                and (stored == size if method is None else type(method) is str)
            ):
                raise ValueError(f"a chunk of {size!r} bytes does not fit its place in {name}")
            if method is not None and method not in compression.METHODS:
                self.unknown_compressions.add(method)
            elif size > stored * limits.INFLATION.most:
                raise RefusedError(limits.INFLATION.message(self._url))
            chunks.append(Chunk(size, digest, width, name, offset, stored, method))
        return chunks
