"""`Contents`: an opened archive or plain pickle, with its stream parsed on demand."""

from __future__ import annotations

import io
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import cached_property
from typing import IO, Any, NamedTuple

from archiver import limits
from archiver.checks import RESTORE, malformed, require
from archiver.container.encryption import envelope
from archiver.container.encryption.keys import (
    DecryptWith,
    identities,
)
from archiver.container.files.base import ContainerReader
from archiver.container.files.opening import OtherFile, OtherFolder, open_file, open_for_reading
from archiver.container.files.source_file import SourceFile
from archiver.container.files.zip_reader import ZipReader
from archiver.container.format.manifest import Manifest
from archiver.container.format.records import Metadata
from archiver.container.read.reader import ArchiveReader
from archiver.container.signing import signatures
from archiver.container.signing.keys import SignedBy, public_keys
from archiver.errors import (
    ArchiveError,
    CorruptArchiveError,
    NoMoreDumpsError,
    RefusedError,
    SignatureError,
    UnpicklableError,
    UsageError,
    printable,
    storage_errors,
)
from archiver.pickling.formats.pickle_files import PickleFile
from archiver.pickling.parse import object_limit
from archiver.pickling.parse.nesting import TooDeepError
from archiver.pickling.parse.parser import Parser
from archiver.pickling.parse.tally import is_too_short, tally_of
from archiver.runtime.gc_pause import gc_paused
from archiver.storage import StorageOptions
from archiver.storage.base import Buffer, Location
from archiver.storage.fileobj import MemorySource


class ParsedDump(NamedTuple):
    root: Any
    """The inert graph."""
    names: set[str]
    """All that the stream has named, up to the end of this dump or beyond."""
    ids: list[Any]
    """The persistent ids that this dump introduces."""


class Contents:
    def __init__(
        self,
        path: Any,
        storage_options: StorageOptions,
        signed_by: SignedBy = None,
        decrypt_with: DecryptWith = None,
        max_objects: int | None = None,
    ) -> None:
        self.max_objects = object_limit.chosen_limit(max_objects)
        self.is_trusted = False
        """Whether the caller has trusted everything in it. Its objects are then not counted."""
        keys = identities(decrypt_with)
        self.signed_by = public_keys(signed_by)
        """Whoever opens the archive again passes these on. They can be pickled."""
        is_open = isinstance(path, OtherFile | OtherFolder | ContainerReader | PickleFile)
        with signatures.demanded(self.signed_by):
            found = path if is_open else open_for_reading(path, storage_options)
        self.files: dict[SourceFile, Location] = {}
        """Of another format than an archive: the open files that can be opened again, and where."""
        self._metadata: Metadata = {}
        self._file_size = found.source.size() if isinstance(found, ZipReader) else sys.maxsize
        if self.signed_by and isinstance(found, OtherFile | OtherFolder):
            raise _not_signed(found)
        if isinstance(found, OtherFile | OtherFolder):
            from archiver.pickling.formats import compressed, detection, safetensors_files

            if isinstance(found, OtherFile):
                location = None if is_open else found.location
                self._file_size = compressed.stored_size(found.file)
                self.files = {found.file: location} if location else {}
                if tensors := safetensors_files.recognise(found, path, location):
                    found, self._metadata = tensors, tensors.metadata
                    self.files |= tensors.shards
            for file, location in self.files.items():
                file.requests = location.storage.requests_per_thread
            found = found if isinstance(found, PickleFile) else detection.recognise(found)
        opened = found
        self.url: str = opened.url
        self.plain = opened if isinstance(opened, PickleFile) else None
        self.reader = (
            None if isinstance(opened, PickleFile) else ArchiveReader(opened, self.signed_by, keys)
        )
        self._manifest = self.reader.manifest if self.reader else None
        self.is_nested = False
        self._closed = False
        self._parsing = threading.RLock()
        self._first: tuple[ParsedDump | None, bool] | None = None
        """The first dump, once it is parsed, and whether others follow it."""

    def __getstate__(self) -> dict[str, object]:
        """A copy is closed, and only describes the archive. That is all that an outline needs."""
        absent = dict.fromkeys(("plain", "reader", "signed_by", "_first"))
        names = ("url", "is_nested", "is_trusted", "max_objects", "_metadata")
        kept = {name: vars(self)[name] for name in names}
        kept |= {"stored_size": self.stored_size, "stream_size": self.stream_size}
        kept["_manifest"] = self._manifest and envelope.without_keys(self._manifest)
        return {**absent, **kept, "files": {}, "_closed": True}

    def open_state(self) -> dict[str, Any]:
        """Return what `from_open_state` needs to make a copy that can still read."""
        if self._manifest and self._manifest.outer:
            raise UnpicklableError(
                f"{self.url}: an open encrypted archive holds keys, so it cannot be copied or "
                "pickled. Pass its path instead, and open it again with decrypt_with=."
            )
        return {**vars(self), "_parsing": None, "_first": None}

    @classmethod
    def from_open_state(cls, state: dict[str, Any]) -> Contents:
        contents = cls.__new__(cls)
        vars(contents).update(state, _parsing=threading.RLock())
        return contents

    @property
    def is_locked(self) -> bool:
        """Whether it is encrypted, and no key was given. Its stored bytes can still be read."""
        return self._manifest is not None and self._manifest.is_locked

    def check_unlocked(self) -> None:
        if self._manifest and self._manifest.is_locked:
            raise envelope.locked_error(self._manifest, self.url)

    @property
    def manifest(self) -> Manifest | None:
        self.check_unlocked()
        return self._manifest

    def nested(self, data: Buffer) -> Contents:
        return open_nested(self.url, data)

    def names_in_stores(self, persistent_ids: Iterable[Any]) -> set[str]:
        """Return the names that objects inside stores need trusted, as the manifest lists them.

        One error can then list all that is missing. Loading the objects checks each name again.
        """
        views = self.manifest.content.views if self.manifest else []
        count = len(views)
        known = [views[n] for n in persistent_ids if type(n) is int and 0 <= n < count]
        with malformed(self.url, "a view"):
            names = {name for view in known if "names" in view for name in view["names"]}
            require(all(type(name) is str for name in names), "bad names")
        return names

    @property
    def metadata(self) -> Metadata:
        return self.manifest.content.metadata if self.manifest else self._metadata

    def close(self) -> None:
        self._closed, self._first = True, None
        vars(self).pop("_stream_bytes", None)
        for held in (self.plain, self.reader):
            if held:
                held.close()

    def check_open(self) -> None:
        if self._closed:
            raise UsageError(f"{self.url}: the archive has been closed. Open it again.")

    def require_reader(self, purpose: str) -> ArchiveReader:
        """Return the reader, for work that a plain pickle does not allow."""
        self.check_unlocked()
        return self.require_stored(purpose)

    def require_stored(self, purpose: str) -> ArchiveReader:
        """Return the reader, for work that can do with an archive's encrypted bytes."""
        self.check_open()
        if self.reader is None:
            assert self.plain is not None
            self.first_dump()  # If it is not even a pickle, say that instead.
            raise UsageError(
                f"{self.url}: this is a {self.plain.format}, with no stores or digests, so it "
                f"cannot {purpose}. Make an archive of it with `archiver import`, or load and "
                "dump it in Python."
            )
        return self.reader

    @cached_property
    def _stream_bytes(self) -> bytes:
        reader = self.require_reader("be read")
        with limits.memory_errors(self.url):
            return reader.read_bytes(reader.manifest.stream.chunks)

    def stream(self) -> IO[bytes]:
        """Return the verified stream, at its start, with a position of its own."""
        self.check_open()
        stream = self._uncounted_stream()
        if not self.is_trusted:
            to_count = 0 if self._is_within_limit else self.stream_size
            tally_of(stream).start(self.url, self.most_objects, to_count)
        return stream

    def _uncounted_stream(self) -> IO[bytes]:
        return self.plain.stream() if self.plain else io.BytesIO(self._stream_bytes)

    @cached_property
    def _is_within_limit(self) -> bool:
        """Whether the stream is known to make few enough objects. Raises if it makes too many."""
        if is_too_short(self.stream_size, self.most_objects):
            return True
        if self.plain and not self.plain.has_only_pickles:
            return False
        with storage_errors(self.url, "read the archive"):
            return object_limit.check_ahead(
                self._uncounted_stream(), self.url, self.most_objects, is_plain=bool(self.plain)
            )

    @cached_property
    def stream_size(self) -> int:
        if self._manifest:
            return 0 if self.is_locked else self._manifest.stream.nbytes
        return self.plain.stream_size() if self.plain else 0

    @cached_property
    def stored_size(self) -> int:
        """The bytes that the stream takes where it is stored, or those of a file that holds it."""
        if self._manifest and not self.is_locked:
            places = {(c.part, c.offset): c.stored_size for c in self._manifest.stream.chunks}
            return min(sum(places.values()), self._file_size)
        return self._file_size if self._file_size < sys.maxsize else self.stream_size

    @property
    def most_objects(self) -> int:
        return self.max_objects or object_limit.default_limit(self.stored_size)

    @property
    def most_copies(self) -> int:
        """The limit on the objects that rules make by copying parts of the stream."""
        in_proportion = limits.OBJECTS.most + 4 * self.stream_size
        return self.max_objects or min(self.most_objects, in_proportion)

    def parser(self, stream: IO[bytes]) -> Parser:
        with storage_errors(self.url, "read the archive"):
            return self.plain.parser(stream) if self.plain else Parser(stream)

    @cached_property
    def has_separate_memos(self) -> bool:
        """Whether the dumps come from separate calls of `pickle.dump`."""
        with storage_errors(self.url, "read the archive"):
            return self.plain is not None and self.plain.has_separate_memos(self.stream())

    def is_ordinary_pickle(self) -> bool:
        return self.plain is not None and self.plain.is_ordinary()

    def has_more(self, stream: IO[bytes], dumps_read: int) -> bool:
        if self.manifest:
            return dumps_read < len(self.manifest.content.dumps)
        return self.plain is not None and self.plain.has_more(stream, dumps_read)

    def parse(self, parser: Parser) -> ParsedDump:
        try:
            with storage_errors(self.url, "read the archive"), gc_paused():
                root = parser.parse()
        except ArchiveError:
            raise
        except TooDeepError:
            raise RefusedError(limits.TUPLE_DEPTH.message(self.url)) from None
        except Exception as error:  # MemoryError too: a damaged length can ask for any amount.
            parser.tally.add(0)  # The C unpickler turns the tally's own error into an EOFError.
            if isinstance(error, MemoryError) and parser.checks_lengths:
                parser.close()  # Free what it has made, so that the error can be reported.
                raise limits.out_of_memory(self.url) from error
            raise self.not_a_pickle(error) from error
        ids, parser.persistent_ids = parser.persistent_ids, []
        return ParsedDump(root, parser.names, ids)

    def not_a_pickle(self, error: Exception) -> CorruptArchiveError:
        cause = printable(f"{type(error).__name__}: {error}")
        if self.plain:
            return self.plain.unreadable(cause)
        return CorruptArchiveError(f"{self.url}: the stream is malformed ({cause}). {RESTORE}")

    def first_dump(self) -> ParsedDump | None:
        """Return the first dump. It is parsed only once, so the caller must not change it."""
        return self._cached()[0]

    def dumps(self) -> Iterator[ParsedDump]:
        """Yield each dump in turn. Where there are several, they are parsed anew and not kept."""
        is_long = self.manifest is not None and len(self.manifest.content.dumps) > 1
        first, is_long = (None, True) if is_long else self._cached()
        if is_long:  # A later dump can change an earlier one through their shared memo.
            yield from (dump for dump, _ in self._parse_all())
        elif first:
            yield first

    def _cached(self) -> tuple[ParsedDump | None, bool]:
        self.check_open()
        with self._parsing:
            if (found := self._first) is None:
                with closing(self._parse_all()) as parsed:
                    found = self._first = next(parsed, (None, False))
        return found

    def _parse_all(self) -> Generator[tuple[ParsedDump, bool], None, None]:
        """Yield each dump, and whether another follows."""
        stream = self.stream()
        parser, count = self.parser(stream), 0
        try:
            while self.has_more(stream, count):
                if count and self.has_separate_memos:
                    parser.close()
                    parser = self.parser(stream)
                count += 1
                yield self.parse(parser), self.has_more(stream, count)
        finally:
            parser.close()

    def no_more_dumps(self, count: int) -> NoMoreDumpsError:
        held = f"all {count} objects have been loaded" if count else "it is empty"
        return NoMoreDumpsError(f"{self.url}: there is no object to load: {held}.")

    def other_python(self) -> str | None:
        """Return the writer's version of Python, if its bytecode would not run here."""
        version = self.manifest.content.writer["python"] if self.manifest else sys.version
        return None if version.split(".")[:2] == sys.version.split(".")[:2] else version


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
        require(isinstance(found, ContainerReader), "it is not an archive")
        inner = Contents(found, None)
        require(not inner.is_locked, "it is encrypted")
        assert inner.manifest is not None
        size = sum(store.nbytes for store in (inner.manifest.stream, *inner.manifest.stores))
        require(size <= len(data), "it is compressed")
    inner.is_nested = True
    return inner
