"""Read each store once, and hand its value to the builders that a stream calls.

All the stores that a load needs are fetched in one parallel batch before anything is built. So a
`__setstate__` never sees a half-read array, and damage is found before any trusted code has run.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from archiver import limits
from archiver.checks import UPGRADE, malformed, require
from archiver.codecs.core import packages, registry
from archiver.container.format.records import OWN_PART_BYTES, Chunk, Store, View
from archiver.container.read.reader import ArchiveReader, ChunkReader, Read
from archiver.errors import UnsupportedVersionError, printable
from archiver.runtime.gc_pause import gc_paused, transferring
from archiver.runtime.progress import Meter


class Incoming(NamedTuple):
    """A plan for loading one store: its value, and the reads that will fill it."""

    value: Any
    """What builders get from `Loader.fetched`."""
    reads: Iterable[Read]
    mapped: bool = False
    """Whether the reads' buffers came from `Loader.map`, so only their digests need checking."""
    finish: Callable[[Any], Any] | None = None
    """Turns `value` into its final form, once all reads are done."""
    in_caller: bool = False
    """Whether the reads' callbacks must run on the thread that called `load`."""


class Loader:
    def __init__(
        self,
        url: str,
        reader: ArchiveReader | None,
        *,
        restricted: bool,
        mmap: bool = False,
        verify: bool = True,
        device: Any = None,
        meter: Meter | None = None,
    ) -> None:
        self.url, self.device = url, device
        self.restricted = restricted
        """False if the caller trusts everything."""
        self.mmap = mmap
        self._reader, self.verify = reader, verify
        self.load_nested: Callable[[bytes], Any] | None = None
        """Loads an archive that is nested in a store, with the trust of this load.

        It is None if this archive is itself nested. The function can be pickled, and still works
        after the archive is closed.
        """
        self.placements: dict[int, Any] = {}
        """Where `like=` wants JAX arrays to go, by their persistent ids."""
        self.saved_on: set[str] = set()
        """The types of the devices that tensors were saved on, once `device` is set."""
        self.count_copy: Callable[[int], None] = lambda size: None
        """Told the bytes that a rule is about to copy from its arguments. Raises past the limit."""
        self.field_counts: dict[int, tuple[int, Any]] = {}
        """By the id of a dtype with fields: their number at all levels, and the dtype."""
        self._released: set[int] = set()
        self._warned: set[str] = set()
        self._meter = meter or Meter()
        self._views = reader.manifest.content.views if reader else []
        self._stores = reader.manifest.stores if reader else []
        self.stream_size = reader.manifest.stream.nbytes if reader else 0
        self._detacher: Any = None
        self._object_slots = 0
        self._values: dict[int, Any] = {}
        """Keyed by `id(view)`, not by store: only the chunks that the views need may be read."""

    def view(self, persistent_id: Any) -> View:
        if type(persistent_id) is not int or not 0 <= persistent_id < len(self._views):
            raise ValueError("the stream refers to a view that is not in the manifest")
        return self._views[persistent_id]

    def fetched(self, view: View, kind: str) -> Any:
        """Return the value of a view's store, which must be of the given kind."""
        number = view["store"]
        if self._stores[number].kind != kind:
            raise ValueError(f"store {number} is not of kind {kind}")
        return self._values[id(view)]

    def release(self, view: View) -> None:
        """Forget the value of a store that belongs to one view alone, since it is being copied.

        A store is released only once, so a small file cannot fill memory with copies of it.
        """
        if (number := view.get("store")) is not None:
            require(number not in self._released, f"store {number} is used twice")
            self._released.add(number)
            self._values[id(view)] = None

    def warn(self, message: str) -> None:
        """Give a warning, once in a load."""
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"{self.url}: {message}", stacklevel=2)

    @property
    def reader(self) -> ArchiveReader:
        """The archive's reader, which works until the archive is closed."""
        assert self._reader is not None
        return self._reader

    def detached(self, chunks: Sequence[Chunk]) -> ChunkReader | None:
        """Return a reader of these chunks that still works after the archive is closed.

        Return None if the archive has no path from which to open it again.
        """
        if (location := self.reader.container.location) is None:
            return None
        from archiver.container.read.detached import Detacher

        self._detacher = self._detacher or Detacher(self.reader, location)
        return self._detacher.reader(chunks)

    def claim_slots(self, count: int) -> None:
        """Check the limit before allocating `count` more references to objects.

        Each saved object takes at least one byte of the stream, which bounds the honest total.
        """
        require(count >= 0, "an array has a negative size")
        self._object_slots += count
        limits.UNUSED_SLOTS.check(self._object_slots - self.stream_size, self.url)

    def version_note(self) -> str:
        """Return a sentence that lists the libraries whose versions are not the writer's, or ""."""
        return packages.differences(self._reader.manifest.content.packages) if self._reader else ""

    def map(self, store: Store) -> memoryview | None:
        """Memory-map a store, if the caller asked for that and the store allows it."""
        return self._reader.map(store) if self._reader and self.mmap else None

    def fetch(self, persistent_ids: Iterable[Any]) -> None:
        with malformed(self.url, "a store's record"):
            wanted: dict[int, list[View]] = defaultdict(list)
            for persistent_id in persistent_ids:
                view = self.view(persistent_id)
                number = view.get("store")
                if number is not None and id(view) not in self._values:
                    wanted[number].append(view)  # The manifest has checked the number.
            if self._reader and wanted and not self._fetch_one_chunk(self._reader, wanted):
                self._fetch(self._reader, wanted)

    def _fetch_one_chunk(self, reader: ArchiveReader, wanted: dict[int, list[View]]) -> bool:
        """Fast path for a small selection. One small chunk needs no threads or pinned parts."""
        number, views = next(iter(wanted.items()))
        store = self._stores[number]
        if len(wanted) > 1 or len(store.chunks) != 1 or store.chunks[0].size >= OWN_PART_BYTES:
            return False
        incoming = self._opener(store.kind)(store, views, self)
        for read in incoming.reads:
            self._meter.expect(read.chunk.size)
            reader.read_one(read, verify=self.verify, meter=self._meter)
            del read
        self._keep(views, incoming)
        return True

    def _fetch(self, reader: ArchiveReader, wanted: dict[int, list[View]]) -> None:
        stores = [self._stores[number] for number in wanted]
        openers = {kind: self._opener(kind) for kind in {store.kind for store in stores}}
        with reader.pinned(stores) as reader:
            with gc_paused():
                loadings = [
                    openers[store.kind](store, views, self)
                    for store, views in zip(stores, wanted.values())
                ]
                usual = (each for each in loadings if not (each.mapped or each.in_caller))
                reads = [read for each in usual for read in each.reads]
                ours = [read for each in loadings if each.in_caller for read in each.reads]
                mapped = [read for each in loadings if each.mapped for read in each.reads]
            checks = mapped if self.verify else []
            sizes = [read.chunk.size for read in (*reads, *ours, *checks)]
            self._meter.expect(sum(sizes))
            with transferring(sizes):
                reader.read(reads, verify=self.verify, meter=self._meter)
                reader.read_in_caller(ours, verify=self.verify, meter=self._meter)
                if checks:
                    reader.check_mapped(checks, self._meter)
        # Release the memoryviews: while one is alive, `BytesIO.getvalue` has to copy.
        del reads, ours, mapped, checks
        for views, incoming in zip(wanted.values(), loadings):
            self._keep(views, incoming)

    def _keep(self, views: list[View], incoming: Incoming) -> None:
        value = incoming.finish(incoming.value) if incoming.finish else incoming.value
        self._values.update(dict.fromkeys(map(id, views), value))

    def _opener(self, kind: str) -> Callable[[Store, list[View], Loader], Incoming]:
        if opener := registry.store_opener(kind):
            return opener
        raise UnsupportedVersionError(
            f"{self.url}: this archiver does not know stores of kind '{printable(kind)}'. {UPGRADE}"
        )
