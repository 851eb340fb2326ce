"""Open an old archive: a folder or a zip that holds a pickle and its stores, or one bare store.

Each persistent id becomes a node that knows its store. So listing reads only index files, and
`select` only the stores that it needs.
"""

from __future__ import annotations

import io
import pickle
import posixpath
import re
from collections.abc import Iterable
from functools import cached_property
from typing import IO, Any

from archiver.checks import require
from archiver.codecs.core import table
from archiver.codecs.core.rules import expect
from archiver.container.files.old_format import STORE_INDEX, STREAM
from archiver.container.files.opening import OtherFolder
from archiver.container.files.zip_reader import ZipFiles
from archiver.container.format.manifest import VERSION_NAME
from archiver.errors import CorruptArchiveError, printable
from archiver.pickling.formats.graphlab import nodes
from archiver.pickling.formats.graphlab.files import Files, Folder, Zip, beside
from archiver.pickling.formats.graphlab.indexes import Store
from archiver.pickling.formats.pickle_files import PickleFile
from archiver.pickling.parse.graph import Call, Supplied, Symbol, reachable
from archiver.pickling.parse.parser import Parser, is_old_protocol

_STREAM_POINTER = "pickle_file"
"""In a zip, it holds the name of the stream's member."""

_BARE_ID = "."
_BARE_STREAM = pickle.PERSID + f"{_BARE_ID}\n".encode() + pickle.STOP
_TEXT_ID = re.compile(r"\((?:u?'(\w+)', u?'([^']*)'|None, None)(?:, (\d+)L?)?\)")
"""Protocol 0 prints the tuple."""


def open_folder(found: OtherFolder) -> OldArchive:
    return OldArchive(Folder(found.location), None if found.is_bare else STREAM)


def open_zip(zipped: ZipFiles) -> OldArchive | None:
    """Return None for a zip of another format."""
    if len(tops := zipped.folders_with(_STREAM_POINTER)) == 1:
        files = Zip(zipped, tops[0])
        with files.parsing(_STREAM_POINTER):
            return OldArchive(files, beside("", files.read(_STREAM_POINTER).decode()))
    # The other two are folders that a user zipped.
    if len(tops := zipped.folders_with(STREAM)) == 1 and tops[0] + VERSION_NAME in zipped.infos:
        return OldArchive(Zip(zipped, tops[0]), STREAM)
    for top in zipped.folders_with(STORE_INDEX)[:1]:
        if all(name.startswith(top) for name in zipped.infos):
            return OldArchive(Zip(zipped, top), None)
    return None


class OldArchive(PickleFile):
    has_one_memo = True

    def __init__(self, files: Files, stream_name: str | None) -> None:
        """With no stream, the files are one bare store."""
        self.url, self.files = files.url, files
        self._stream_name = stream_name
        self._stores: dict[str, Store] = {}
        self._unloaded: set[Store] = set()
        self._owners: dict[Supplied, Store] = {}
        self.format = "GraphLab archive" if stream_name else "GraphLab store"

    @cached_property
    def _stream_bytes(self) -> bytes:
        if not self._stream_name:
            return _BARE_STREAM
        if data := self.files.read(self._stream_name):
            return data
        raise self.files.damaged(self._stream_name, "is empty: its writer did not finish")

    def size(self) -> int:
        return sum(self.files.walk("").values())

    def stream(self) -> IO[bytes]:
        return io.BytesIO(self._stream_bytes)

    def parser(self, stream: IO[bytes]) -> Parser:
        return _OldParser(stream, self)

    def has_more(self, stream: IO[bytes], dumps_read: int) -> bool:
        return stream.tell() < len(self._stream_bytes)

    def is_ordinary(self) -> bool:
        return False

    def unreadable(self, cause: str) -> CorruptArchiveError:
        return self.files.damaged(self._stream_name or STORE_INDEX, f"is malformed ({cause})")

    def close(self) -> None:
        self.files.close()

    @property
    def stores(self) -> Iterable[Store]:
        """Those that the stream has named so far."""
        return self._stores.values()

    def node(self, parser: Parser, kind: str, folder: str) -> Call:
        require(kind in nodes.CONTENTS, f"a store is of the unknown kind {printable(kind)}")
        folder = beside("", posixpath.normpath(folder))
        return self._node(parser, self._store(folder), nodes.CONTENTS[kind])

    def bare_node(self, parser: Parser) -> Call:
        require(not self._stream_name, "a persistent id is malformed")
        store = self._store("")
        if store.contents not in nodes.CONTENTS.values():
            raise self.files.damaged(STORE_INDEX, "does not say what the folder holds")
        return self._node(parser, store, store.contents)

    def _node(self, parser: Parser, store: Store, contents: str) -> Call:
        node = nodes.node(parser, store, contents, self._unloaded)
        self._owners |= {each.callee: store for each in reachable(node) if _is_supplied(each)}
        return node

    def _store(self, folder: str) -> Store:
        return self._stores.setdefault(folder, Store(self.files, folder))

    def leave_tables_unloaded(self, roots: Iterable[Any]) -> None:
        # A trusted class may look at what it is given, so it gets the real thing.
        given = reachable([each for each in reachable([*roots]) if _runs_code(each)])
        needed = {self._owners[each.callee] for each in given if _is_supplied(each)}
        self._unloaded |= set(self.stores) - needed


def _is_supplied(node: Any) -> bool:
    return type(node) is Call and type(node.callee) is Supplied


def _runs_code(node: Any) -> bool:
    return type(node) is not Symbol and not _is_supplied(node) and node.name not in table.ALLOWED


class _OldParser(Parser):
    in_python = True

    def __init__(self, stream: IO[bytes], archive: OldArchive) -> None:
        super().__init__(stream, python2_names=is_old_protocol(stream))
        self._archive = archive
        self._remembered: dict[int, Call] = {}

    def persistent_load(self, reference: Any) -> Any:
        self.has_symbols = True  # So the graph is not the object itself.
        if reference == _BARE_ID:
            return self._archive.bare_node(self)
        if type(reference) is str and (match := _TEXT_ID.fullmatch(reference)):
            reference = (match[1], match[2], *([int(match[3])] if match[3] else []))
        require(len(expect(reference, tuple)) in (2, 3), "a persistent id is malformed")
        kind, folder, *keys = reference
        key = expect(keys[0], int) if keys else None
        if key in self._remembered:
            return self._remembered[key]
        require(kind is not None, "it refers back to a store that it never named")
        node = self._archive.node(self, expect(kind, str), expect(folder, str))
        if key is not None:
            self._remembered[key] = node
        return node
