"""One write of an archive, from the first part to the commit."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from archiver.container.encryption.envelope import Audience, hide, own_keys
from archiver.container.files.base import ContainerWriter
from archiver.container.format import manifest
from archiver.container.format.chunk_codec import ChunkCodec
from archiver.container.format.records import Content, Store
from archiver.container.signing import signatures
from archiver.container.signing.keys import PrivateKey
from archiver.container.write import reuse
from archiver.container.write.parts import PartWriter
from archiver.container.write.plans import StorePlan
from archiver.container.write.remote import RemotePartWriter
from archiver.container.write.unordered import Plan, UnorderedPlan, UnorderedWriter
from archiver.errors import ArchiveError, UnpicklableError, UsageError, storage_errors
from archiver.runtime.forks import never_free_in_child
from archiver.runtime.progress import Meter
from archiver.storage.base import Location

_open_writers: set[ArchiveWriter] = set()
never_free_in_child(_open_writers.copy)


def forked_error(url: str) -> UsageError:
    return UsageError(
        f"{url}: this write began before the process was forked, and only the parent can go on "
        "with it. Begin a new write in the child, or end the child with os._exit."
    )


def new_manifest(
    content: Content,
    codec: ChunkCodec,
    write_id: str,
    parts: dict[str, int],
    stream: Store,
    stores: list[Store],
    key: PrivateKey | None,
    audience: Audience | None,
) -> bytes:
    """Encode a manifest. It is encrypted first, and then signed."""
    recipients: list[Any] = []
    if audience:
        content, codec, stream, stores, recipients = hide(content, codec, stream, stores, audience)
    encoded = manifest.encode_content(content, codec, stream, stores)
    records = [signatures.record(encoded, key)] if key else []
    return manifest.encode(encoded, write_id, parts, stream, stores, records, recipients)


class ArchiveWriter:
    """Any failure aborts the write, and leaves what was at the path.

    A `with` block begins the write, and aborts it unless it has been committed. Only the
    process that made the writer can write, commit or abort.
    """

    def __init__(
        self,
        container: ContainerWriter,
        codec: ChunkCodec,
        meter: Meter,
        base: Location | None = None,
        key: PrivateKey | None = None,
        audience: Audience | None = None,
    ) -> None:
        assert (audience is None) == (codec.outer_algorithm is None)
        self.url = container.url
        self._container, self._codec, self._meter = container, codec, meter
        self._base, self._key, self._audience = base, key, audience
        self.parts = PartWriter(container, codec, meter)
        self._stores: list[Store] = []
        self._ended, self._process = False, os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that is writing."""
        return os.getpid() != self._process

    @property
    def nbytes(self) -> int:
        """The size of the parts that are finished."""
        return sum(self.parts.parts.values())

    def begin(self) -> None:
        with self.aborting():
            _open_writers.add(self)
            self._container.begin()
            if self._base:
                keys = [*own_keys(), *(self._audience.base_keys if self._audience else ())]
                self.parts.base = reuse.open_base(self._base, self._container, self._codec, keys)

    def remote(self) -> RemotePartWriter:
        """Return the handle by which other processes write parts. A zip has no use for it."""
        container, key = self._container, self.parts.base.key if self.parts.base else None
        return RemotePartWriter(
            container.location, container.write_id, self._codec, container.access, key
        )

    def write(self, plans: Iterable[Plan]) -> None:
        """Add stores. On return, their buffers may change."""
        with self.aborting():
            self._stores += self._write(list(plans), last=False)

    def commit(self, plans: Iterable[Plan], stream: StorePlan, content: Content) -> Store:
        """Add the last stores and the stream, and commit. Return the stream as it is stored."""
        with self.aborting():
            *stores, written = self._write([*plans, stream], last=True)
            self.commit_written(self._stores + stores, written, content)
        return written

    def commit_written(
        self, stores: list[Store], stream: Store, content: Content | manifest.Manifest
    ) -> None:
        """A copy passes its source's manifest as `content`, to keep its bytes and signatures."""
        with self.aborting():
            parts, write_id = dict(sorted(self.parts.parts.items())), self._container.write_id
            if isinstance(content, manifest.Manifest):
                data = content.encoded(write_id, parts, stream, stores)
            else:
                layout = write_id, parts, stream, stores
                data = new_manifest(content, self._codec, *layout, self._key, self._audience)
            manifest.check_limits(data, self.url, UnpicklableError)
            self._check_process()
            self._container.commit(data, parts)
            self.end()
        reuse.remember(write_id, self.parts.revisions)
        self._meter.close()

    def _write(self, plans: list[Plan], *, last: bool) -> list[Store]:
        ordered = [plan for plan in plans if isinstance(plan, StorePlan)]
        if len(ordered) == len(plans):
            return self.parts.write(ordered, last=last)
        location = self._container.location
        is_shared = self._container.concurrent and location and location.storage.shared
        with closing(UnorderedWriter(self.parts, self.remote() if is_shared else None)) as writer:
            made = [
                Store(p.kind, p.meta, p.write(writer)) if isinstance(p, UnorderedPlan) else None
                for p in plans
            ]
        rest = iter(self.parts.write(ordered, last=last))
        return [store or next(rest) for store in made]

    def abort(self) -> None:
        """Remove what was written. After a commit, this does nothing."""
        if self._ended or self.is_inherited:
            return
        self.end()
        self._meter.close()
        self.parts.abort()
        with suppress(OSError, ArchiveError):  # The first failure is the one to report.
            self._container.abort()

    def end(self) -> None:
        """Note that the write is over, so that `abort` does nothing."""
        self._ended, self._stores = True, []
        _open_writers.discard(self)

    def _check_process(self) -> None:
        if self.is_inherited:
            raise forked_error(self.url)

    @contextmanager
    def aborting(self) -> Iterator[None]:
        self._check_process()
        try:
            with storage_errors(self.url, "write the archive"):
                yield
        except BaseException:
            self.abort()
            raise

    def __enter__(self) -> ArchiveWriter:
        self.begin()
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()
