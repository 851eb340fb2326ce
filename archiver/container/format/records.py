"""The typed records of a manifest. `docs/format.md` defines each of their fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict

CHUNK_BYTES = 8 << 20
"""The usual size of a chunk. The memory budget assumes it."""
MAX_CHUNK_BYTES = 32 << 20
"""A reader refuses a chunk that is larger than this."""
OWN_PART_BYTES = 1 << 20
"""A store of at least this size has a part of its own, and can be memory-mapped."""
ALIGNMENT = 64

Metadata = dict[str, Any]
"""The JSON object that a caller passed as `metadata=`."""


class ChunkSecret(NamedTuple):
    """What it takes to decrypt one chunk."""

    key: bytes
    tag: bytes
    stored_digest: str
    """Of the encrypted bytes. It alone is not secret."""

    def __repr__(self) -> str:
        return "<the key of a chunk>"


class Chunk(NamedTuple):
    """One written chunk. The first three fields say what it holds, and the others where it is."""

    size: int
    digest: str
    width: int
    part: str
    offset: int
    stored_size: int
    compression: str | None
    secret: ChunkSecret | None = None


class Store(NamedTuple):
    """The bulk data of one object, or of several that share memory."""

    kind: str
    meta: Mapping[str, Any]
    """JSON, whose keys depend on the kind. The kind's codec parses it."""
    chunks: Sequence[Chunk]

    @property
    def nbytes(self) -> int:
        """The size of the data."""
        return sum(chunk.size for chunk in self.chunks)

    @property
    def stored_nbytes(self) -> int:
        """The size that the data takes in the archive, after compression."""
        return sum(chunk.stored_size for chunk in self.chunks)


class View(TypedDict, total=False):
    """How one object lies in a store. Its index among the views is the object's persistent id.

    It stays the dict that JSON gives, because an archive can have millions of views. The manifest
    checks the types of the first group of keys. A codec checks the others where it uses them.
    """

    store: int
    type: str
    dtype: str
    shape: Sequence[Any]
    itemsize: int
    nbytes: int

    offset: int
    strides: Sequence[int]
    fields: Sequence[tuple[str, str, int]]
    order: Literal["C", "F"]
    readonly: bool
    conj: bool
    neg: bool
    device: str
    layout: str
    coalesced: bool
    weak: bool
    key: str
    sharding: Mapping[str, Any]
    scalar: bool
    library: str
    columns: Sequence[tuple[str, str]]
    forms: Sequence[Any]
    blocks: Sequence[Sequence[int]]
    partitions: int
    rests: str
    """A digest of what a dask collection's sections hold besides their cells."""
    names: Sequence[str]
    """The names that objects inside the store need trusted."""


class DumpEnd(NamedTuple):
    """Where one dump ends: its last byte of the stream, and its last view."""

    stream_end: int
    views_end: int


class Encrypted(NamedTuple):
    """The inner manifest of an encrypted archive."""

    version: int
    commitment: str
    """Only one key fits it."""
    data: str


@dataclass(frozen=True, kw_only=True)
class Content:
    """What a manifest's `content` says, apart from the stores and their chunks."""

    metadata: Metadata
    created: str
    writer: Mapping[str, str]
    names: Sequence[str]
    packages: Mapping[str, tuple[str, str]]
    dumps: Sequence[DumpEnd]
    views: list[View]
    metrics: dict[str, float] | None = None
    distributed_keys: Mapping[str, Sequence[Any]] | None = None
    encrypted: Encrypted | None = None
    unknown: Mapping[str, Any] = field(default_factory=dict)
    """Keys that a later release wrote. Signing an archive keeps them."""
