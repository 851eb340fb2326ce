"""Load the dumps of an opened archive in turn: parse, check trust, fetch stores, then build."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from archiver import limits
from archiver.codecs.core import packages, table
from archiver.codecs.core.loader import Loader
from archiver.container.read.reader import DamagedChunksError
from archiver.errors import (
    ArchiveError,
    NoMoreDumpsError,
    RebuildError,
    RefusedError,
    UnsupportedVersionError,
    UsageError,
    printable,
)
from archiver.pickling.load.builder import Builder
from archiver.pickling.load.contents import Contents, open_nested
from archiver.pickling.load.direct import DirectUnpickler
from archiver.pickling.load.order import Order
from archiver.pickling.load.trust import Trust, Trusted, is_by_value, listed
from archiver.pickling.parse import python2
from archiver.pickling.parse.graph import MAIN_CLASS, Symbol, persistent_id, reachable
from archiver.pickling.parse.nesting import TooDeepError
from archiver.pickling.parse.parser import Parser, RawDataAhead
from archiver.runtime.gc_pause import gc_paused
from archiver.runtime.progress import Meter, Progress
from archiver.storage.base import Buffer
from archiver.tree import containers as selection


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    trusted: Trusted = ()
    select: Any = None
    mmap: bool = False
    verify: bool = True
    device: Any = None
    rename: Mapping[str, Any] | None = None
    progress: Progress = False


def _is_known(trust: Trust, symbol: Symbol) -> bool:
    """Whether a symbol is found by its name, so that its definition is not built."""
    return symbol.name is not None and trust.has_class(symbol.name)


def needs(node: Any, trust: Trust) -> tuple[set[str], list[Any]]:
    """Return the names and the persistent ids that building a node would use."""
    names, persistent_ids = set(), []
    for each in reachable(node, partial(_is_known, trust)):
        if type(each) is Symbol and each.name is not None:
            names.add(each.name)
        elif (number := persistent_id(each)) is not None:
            persistent_ids.append(number)
    return names, persistent_ids


def needs_of_dump(root: Any, parser: Parser, trust: Trust) -> tuple[set[str], list[Any]]:
    """Like `needs`, but with no walk if nothing is left out."""
    if MAIN_CLASS in parser.names:
        return needs(root, trust)
    persistent_ids, parser.persistent_ids = parser.persistent_ids, []
    return parser.names, persistent_ids


def untrusted_names(contents: Contents) -> list[str]:
    """Return what loading every dump would need the caller to trust."""
    trust, names = Trust(), set()
    for root, parser in contents.graphs():
        in_stream, persistent_ids = needs_of_dump(root, parser, trust)
        names |= in_stream | contents.names_in_stores(persistent_ids)
    return trust.missing(names)


def _load_nested(url: str, options: LoadOptions, data: Buffer) -> Any:
    with (
        closing(open_nested(url, data)) as contents,
        closing(Loading(contents, options)) as loading,
    ):
        return loading.load(last=True)


class Loading:
    """One pass over an archive's dumps, with one memo. It does not own `contents`."""

    def __init__(self, contents: Contents, options: LoadOptions) -> None:
        options = replace(options, trusted=listed(options.trusted))
        self._contents, self._options, self._url = contents, options, contents.url
        self._trust = Trust(options.trusted, options.rename)
        self._meter = Meter(options.progress, "Loading")
        if contents.signed_by and (options.mmap or not options.verify):
            option = "mmap=True" if options.mmap else "verify=False"
            raise UsageError(
                f"{self._url}: {option} cannot go with signed_by, since you could get bytes that "
                "were not signed. Leave it out."
            )
        maps = contents.reader.maps if contents.reader else "://" not in self._url
        if options.mmap and not maps:
            raise UsageError(
                f"{self._url}: mmap=True needs an archive at a local path. Leave it out, or "
                "fetch the archive first with archiver.copy."
            )
        self._loader = Loader(
            self._url,
            contents.reader,
            restricted=not self._trust.everything,
            mmap=options.mmap,
            verify=options.verify,
            device=options.device,
            meter=self._meter,
        )
        if not contents.is_nested:
            whole = replace(options, select=None, mmap=False, progress=False)
            self._loader.load_nested = partial(_load_nested, self._url, whole)
        self._count, self._broken = 0, False
        self._stream = contents.stream()
        self._begin_memo()

    def _begin_memo(self) -> None:
        self._parser = self._contents.parser(self._stream)
        self._builder = Builder(self._trust, self._loader)
        self._order = Order(partial(_is_known, self._trust))
        self._direct = (
            DirectUnpickler(self._stream, self._trust, self._loader) if self._is_direct() else None
        )

    def _is_direct(self) -> bool:
        if not self._trust.everything or self._options.select is not None:
            return False
        if (manifest := self._contents.manifest) is None:
            # Only our stand-ins can move a pickle's tensors.
            return self._options.device is None and self._contents.is_ordinary_pickle()
        return MAIN_CLASS not in manifest.content.names and self._other_python() is None

    def _other_python(self) -> str | None:
        manifest = self._contents.manifest
        version = manifest.content.writer["python"] if manifest else sys.version
        return None if version.split(".")[:2] == sys.version.split(".")[:2] else version

    def has_more(self) -> bool:
        self._contents.check_open()
        return self._broken or self._contents.has_more(self._stream, self._count)

    def load(self, *, last: bool = False) -> Any:
        """Return the next dump's object. `last` promises that no other will be asked for."""
        if not self.has_more():
            held = f"all {self._count} objects have been loaded" if self._count else "it is empty"
            raise NoMoreDumpsError(f"{self._url}: there is no object to load: {held}.")
        if self._broken:
            raise UsageError(f"{self._url}: an earlier load failed. Open the archive again.")
        self._broken = True
        with self._failures():
            if self._count and self._contents.has_separate_memos:
                self._parser.close()
                self._begin_memo()
            obj = self._load_direct(self._direct) if self._direct else self._load_graph(last)
        self._count, self._broken = self._count + 1, False
        return obj

    def build(self, node: Any) -> Any:
        """Return the object for a node of any graph of these contents."""
        with self._failures():
            return self._build(node)

    def close(self) -> None:
        self._parser.close()

    def _load_direct(self, unpickler: DirectUnpickler) -> Any:
        if manifest := self._contents.manifest:
            first = manifest.content.dumps[self._count - 1].views_end if self._count else 0
            self._loader.fetch(range(first, manifest.content.dumps[self._count].views_end))
        start = self._stream.tell()
        try:
            with gc_paused():
                return unpickler.load()
        except (RawDataAhead, UnicodeDecodeError):  # The second is a string of Python 2.
            if manifest:
                raise
            self._stream.seek(start)
            self._direct = None
            return self._load_graph(False)
        except (pickle.UnpicklingError, EOFError) as error:
            if isinstance(error, ArchiveError):
                raise
            raise self._contents.not_a_pickle(error) from error

    def _load_graph(self, last: bool) -> Any:
        root = self._contents.parse(self._parser)
        if self._options.select is not None:
            self._order.add(root)
            return self._build(selection.follow(root, self._options.select, self._url, self._build))
        if last and not self._count and not self._parser.has_symbols:
            return root  # It names nothing, so its graph is the object itself.
        return self._build(root, needs_of_dump(root, self._parser, self._trust))

    def _build(self, node: Any, needed: tuple[set[str], list[Any]] | None = None) -> Any:
        names, persistent_ids = needed or needs(node, self._trust)
        names = names | self._contents.names_in_stores(persistent_ids)
        self._check_old_code(names)
        self._trust.check(names, self._url)
        self._check_python(names)
        self._loader.fetch(persistent_ids)
        with gc_paused():
            # Only a trusted class can mind the order.
            if needed is None and any(name not in table.ALLOWED for name in names):
                for earlier in self._order.before(node):
                    self._builder.build(earlier)
            return self._builder.build(node)

    def _check_old_code(self, names: Collection[str]) -> None:
        """No trust would help, so this comes before the advice to give some."""
        if any(map(python2.is_old_pickler, names)):
            raise UnsupportedVersionError(
                f"{self._url}: the archive holds a function or a class that GraphLab pickled by "
                "value, as bytecode of an old Python, which this one cannot run. Use select= to "
                "reach the data beside it."
            )

    def _check_python(self, names: Collection[str]) -> None:
        has_code = any(is_by_value(name) and name.endswith("._make_function") for name in names)
        if has_code and (version := self._other_python()):
            raise UnsupportedVersionError(
                f"{self._url}: the archive holds code that was pickled by value, as bytecode of "
                f"Python {printable(version, 20)}, and this is Python {sys.version.split()[0]}. "
                "Load it under the writer's version, or select= the data beside the code."
            )

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            with limits.memory_errors(self._url):
                yield
        except DamagedChunksError as error:
            raise self._contents.damage_error([error.cause], error.chunks) from None
        except ArchiveError:
            raise
        except TooDeepError:
            raise RefusedError(limits.TUPLE_DEPTH.message(self._url)) from None
        except ImportError as error:
            manifest = self._contents.manifest
            written = manifest.content.packages if manifest else {}
            raise packages.missing(self._url, error, written) from error
        except Exception as error:
            raise RebuildError(
                f"{self._url}: an object could not be rebuilt: {printable(repr(error), 400)}."
                f"{self._loader.version_note()} Load it with the writer's versions of its "
                "libraries, or select= the parts that you need."
            ) from error
        finally:
            self._meter.close()
            if self._meter.failure:
                raise self._meter.failure from None
