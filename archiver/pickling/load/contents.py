"""An opened archive or plain pickle: its stream, parsed on demand, and errors that name places."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import IO, Any

from archiver import limits
from archiver.checks import RESTORE, malformed, require
from archiver.container.files.base import ContainerReader
from archiver.container.files.opening import OtherFile, OtherFolder, open_file, open_for_reading
from archiver.container.format.manifest import Manifest
from archiver.container.format.records import Chunk
from archiver.container.read.reader import ArchiveReader
from archiver.container.signing import signatures
from archiver.container.signing.keys import SignedBy, public_keys
from archiver.errors import (
    AlteredError,
    ArchiveError,
    CorruptArchiveError,
    RefusedError,
    SignatureError,
    UsageError,
    printable,
    storage_errors,
)
from archiver.pickling.formats.pickle_files import PickleFile, recognise
from archiver.pickling.parse.nesting import TooDeepError
from archiver.pickling.parse.parser import Parser
from archiver.runtime.gc_pause import gc_paused
from archiver.storage import StorageOptions
from archiver.storage.base import Buffer
from archiver.storage.fileobj import MemorySource
from archiver.tree.outline import Outline, places_of

_MOST_PLACES_SHOWN = 10


class Contents:
    def __init__(
        self, path: Any, storage_options: StorageOptions, signed_by: SignedBy = None
    ) -> None:
        self.signed_by = public_keys(signed_by)
        """Whoever opens the archive again passes these on. They can be pickled."""
        is_open = isinstance(path, OtherFile | OtherFolder | ContainerReader)
        with signatures.demanded(self.signed_by):
            found = path if is_open else open_for_reading(path, storage_options)
        if self.signed_by and isinstance(found, OtherFile | OtherFolder):
            raise _not_signed(found)
        opened = recognise(found) if isinstance(found, OtherFile | OtherFolder) else found
        self.url = opened.url
        self.plain = opened if isinstance(opened, PickleFile) else None
        self.reader = (
            None if isinstance(opened, PickleFile) else ArchiveReader(opened, self.signed_by)
        )
        self.manifest: Manifest | None = self.reader.manifest if self.reader else None
        self.is_nested = False
        self._closed = False

    def nested(self, data: Buffer) -> Contents:
        return open_nested(self.url, data)

    def names_in_stores(self, persistent_ids: Iterable[Any]) -> set[str]:
        """Return what the objects inside stores need trusted, by their writer's word.

        That lets one error list all that is missing. Loading them checks each name again.
        """
        views = self.manifest.content.views if self.manifest else []
        known = (views[n] for n in persistent_ids if type(n) is int and 0 <= n < len(views))
        with malformed(self.url, "a view"):
            names = {name for view in known if "names" in view for name in view["names"]}
            require(all(type(name) is str for name in names), "bad names")
        return names

    @property
    def metadata(self) -> dict[str, Any]:
        return self.manifest.content.metadata if self.manifest else {}

    def close(self) -> None:
        self._closed = True
        for held in (self.plain, self.reader):
            if held:
                held.close()

    def check_open(self) -> None:
        if self._closed:
            raise UsageError(f"{self.url}: the archive has been closed. Open it again.")

    def require_reader(self, purpose: str) -> ArchiveReader:
        """Return the reader, for work that a plain pickle does not allow."""
        self.check_open()
        if self.reader is None:
            assert self.plain is not None
            next(self.graphs())  # If it is not even a pickle, say that instead.
            raise UsageError(
                f"{self.url}: this is a {self.plain.format}, with no stores or digests, so it "
                f"cannot {purpose}. Make an archive of it: load and dump, or `archiver import`."
            )
        return self.reader

    @cached_property
    def _stream_bytes(self) -> bytes:
        assert self.reader is not None
        with limits.memory_errors(self.url):
            return self.reader.read_bytes(self.reader.manifest.stream.chunks)

    def stream(self) -> IO[bytes]:
        """Return the verified stream, at its start, with a position of its own."""
        self.check_open()
        return self.plain.stream() if self.plain else io.BytesIO(self._stream_bytes)

    def parser(self, stream: IO[bytes]) -> Parser:
        with storage_errors(self.url, "read the archive"):
            return self.plain.parser(stream) if self.plain else Parser(stream)

    @cached_property
    def has_separate_memos(self) -> bool:
        """Whether the dumps come from separate calls of `pickle.dump`."""
        with storage_errors(self.url, "read the archive"):
            return self.plain is not None and self.plain.has_separate_memos()

    def is_ordinary_pickle(self) -> bool:
        return self.plain is not None and self.plain.is_ordinary()

    def has_more(self, stream: IO[bytes], dumps_read: int) -> bool:
        if self.manifest:
            return dumps_read < len(self.manifest.content.dumps)
        return self.plain is not None and self.plain.has_more(stream, dumps_read)

    def parse(self, parser: Parser) -> Any:
        try:
            with storage_errors(self.url, "read the archive"), gc_paused():
                return parser.parse()
        except ArchiveError:
            raise
        except TooDeepError:
            raise RefusedError(limits.TUPLE_DEPTH.message(self.url)) from None
        except Exception as error:  # MemoryError too: a damaged length can ask for any amount.
            raise self.not_a_pickle(error) from error

    def not_a_pickle(self, error: Exception) -> CorruptArchiveError:
        cause = printable(f"{type(error).__name__}: {error}")
        if self.plain:
            return self.plain.unreadable(cause)
        return CorruptArchiveError(f"{self.url}: the stream is malformed ({cause}). {RESTORE}")

    def graphs(self) -> Iterator[tuple[Any, Parser]]:
        """Yield the inert graph of each dump in turn."""
        stream = self.stream()
        parser, count = self.parser(stream), 0
        try:
            while self.has_more(stream, count):
                if count and self.has_separate_memos:
                    parser.close()
                    parser = self.parser(stream)
                yield self.parse(parser), parser
                count += 1
        finally:
            parser.close()

    def outlines(self) -> Iterator[Outline]:
        return (Outline(root, self.manifest, self.url) for root, _ in self.graphs())

    def damage_error(
        self, causes: Collection[str], chunks: Collection[Chunk]
    ) -> CorruptArchiveError:
        """Return an error that names the objects which damaged chunks belong to."""
        assert self.manifest is not None
        damaged = set(chunks)
        stores = {n for n, s in enumerate(self.manifest.stores) if not damaged.isdisjoint(s.chunks)}
        places: list[str] = []
        with suppress(ArchiveError):  # The stream may be damaged too.
            for number, outline in enumerate(self.outlines() if stores else ()):
                prefix = f"dump {number}: " if number else ""
                places += [prefix + place for place in places_of(outline, stores)]
        text = f"{self.url}: {_some(list(dict.fromkeys(causes)), '; ')}."
        if self.signed_by:
            text += " That is not what was signed."
        if places:
            text += f" That affects {_some(places, ', ')}; select= still reaches the rest."
        return (AlteredError if self.signed_by else CorruptArchiveError)(f"{text} {RESTORE}")


def _not_signed(found: OtherFile | OtherFolder) -> SignatureError:
    """No reader of another format, and no decompressor, gets to see the file."""
    if isinstance(found, OtherFile):
        found.file.close()
    return SignatureError(
        f"{found.url if isinstance(found, OtherFile) else found.location.url}: this is not a "
        "signed archive: a pickle or a file of another format has no signature. Ask its sender "
        "for a signed archive, or unpack it first if it is a compressed one."
    )


def open_nested(url: str, data: Buffer) -> Contents:
    """Open an archive that lies in a store of the one at `url`. No other format may."""
    with malformed(url, "an archive inside a store"):
        found = open_file(MemorySource(data), url, None)
        require(isinstance(found, ContainerReader), "it is not one")
        inner = Contents(found, None)
        assert inner.manifest is not None
        size = sum(store.nbytes for store in (inner.manifest.stream, *inner.manifest.stores))
        require(size <= len(data), "it is compressed")
    inner.is_nested = True
    return inner


def _some(texts: list[str], separator: str) -> str:
    more = len(texts) - _MOST_PLACES_SHOWN
    return separator.join(texts[:_MOST_PLACES_SHOWN]) + (f" and {more} more" if more > 0 else "")
