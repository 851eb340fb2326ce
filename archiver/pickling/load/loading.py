"""Make the objects of an opened archive: check their trust, fetch their stores, then build them."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

from archiver import limits
from archiver.arguments import argument
from archiver.codecs.core import table
from archiver.codecs.core.loader import Loader
from archiver.container.read.reader import DamagedChunksError
from archiver.errors import (
    ArchiveError,
    CorruptArchiveError,
    RebuildError,
    UnsupportedVersionError,
    UsageError,
    printable,
)
from archiver.pickling.load import devices, old_pandas, sealed
from archiver.pickling.load.builder import Builder
from archiver.pickling.load.contents import Contents, ParsedDump, open_nested
from archiver.pickling.load.direct import DirectUnpickler
from archiver.pickling.load.failures import OtherPythonError, explained
from archiver.pickling.load.options import LoadOptions
from archiver.pickling.load.order import Order
from archiver.pickling.load.trust import NotInScriptError, Trust, is_by_value
from archiver.pickling.parse import python2
from archiver.pickling.parse.graph import MAIN_CLASS, Symbol, persistent_id, reachable
from archiver.pickling.parse.parser import RawDataAhead
from archiver.pickling.parse.tally import Tally
from archiver.runtime.gc_pause import gc_paused
from archiver.runtime.progress import Meter
from archiver.storage.base import Buffer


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


def needs_of_dump(dump: ParsedDump, trust: Trust) -> tuple[set[str], list[Any]]:
    """Like `needs`, but without walking the graph if all of it is built."""
    return needs(dump.root, trust) if MAIN_CLASS in dump.names else (dump.names, dump.ids)


def untrusted_names(contents: Contents) -> list[str]:
    """Return what loading every dump would need the caller to trust."""
    trust, names = Trust(), set()
    for dump in contents.dumps():
        in_stream, persistent_ids = needs_of_dump(dump, trust)
        names |= in_stream | contents.names_in_stores(persistent_ids)
    return trust.missing(names)


class Building:
    """Builds any number of nodes with one memo, so that they share their objects.

    The objects are new, and the graph stays as it is. With `owns_graph`, the graph's own lists and
    dicts may be handed out instead, which is faster.
    """

    def __init__(
        self, contents: Contents, options: LoadOptions, *, owns_graph: bool = False
    ) -> None:
        self._contents, self._url = contents, contents.url
        self._placeholders = options.placeholders
        # A later dump must not be able to add to a list that trusted code holds.
        self._owns_graph = owns_graph and not options.placeholders
        self.trust = old_pandas.FollowsMoves(options.trusted, options.rename, options.withheld)
        self._meter = Meter(options.progress, "Loading")
        if contents.signed_by and (options.mmap or not options.verify):
            option = "mmap=True" if options.mmap else "verify=False"
            raise UsageError(
                f"{self._url}: {option} cannot be used with signed_by=, since you could get bytes "
                "that were not signed. Leave it out."
            )
        maps = contents.reader.maps if contents.reader else "://" not in self._url
        if options.mmap and not maps:
            raise UsageError(
                f"{self._url}: mmap=True needs an archive at a local path. Leave it out, or "
                "fetch the archive first with archiver.copy."
            )
        self.loader = Loader(
            self._url,
            contents.reader,
            restricted=not self.trust.everything,
            mmap=options.mmap,
            verify=options.verify,
            device=options.device,
            meter=self._meter,
        )
        if not contents.is_nested:
            self.loader.load_nested = partial(_load_nested, self._url, options.for_nested())
        self._tally = Tally()
        if self.loader.restricted:
            self._tally.start(self._url, contents.most_copies)
            self.loader.count_copy = self._tally.add
        else:
            contents.is_trusted = True
        self.begin_memo()

    def begin_memo(self) -> None:
        self._builder = Builder(self.trust, self.loader, self._tally, copies=not self._owns_graph)
        if self._contents.plain:
            self._builder.invoke = old_pandas.invoke
        self.order = Order(partial(_is_known, self.trust))
        if self._placeholders:
            from archiver.pickling.load.substitution import Substitution

            self._substitution = Substitution(
                self._contents, self.trust, self.loader, self._builder, self._explain
            )

    @property
    def _explain(self) -> Callable[[Exception], ArchiveError]:
        manifest = self._contents.manifest
        return partial(explained, self._url, manifest.content.packages if manifest else {})

    def build(self, node: Any, needed: tuple[set[str], list[Any]] | None = None) -> Any:
        """Return a node's object. `needed` is what `needs` would return, for a whole dump."""
        with self.failures():
            if self._placeholders:
                earlier = self.order.before(node) if needed is None else ()
                return self._substitution.build(node, earlier)
            names, persistent_ids = needed or needs(node, self.trust)
            names = names | self._contents.names_in_stores(persistent_ids)
            self._check_old_code(names)
            self.trust.check(names, self._url)
            self._check_python(names)
            self.loader.fetch(persistent_ids)
            plain = self._contents.plain
            with plain.building() if plain else nullcontext(), gc_paused():
                # Only a trusted class can depend on the order.
                if needed is None and any(name not in table.ALLOWED for name in names):
                    for each in self.order.before(node):
                        self._builder.build(each)
                return self._builder.build(node)

    def _check_old_code(self, names: Collection[str]) -> None:
        """No trust would help, so this comes before the advice to give some."""
        if any(map(python2.is_old_pickler, names)):
            raise UnsupportedVersionError(
                f"{self._url}: the archive holds a function or a class that GraphLab pickled by "
                "value, as bytecode of an old Python, which this one cannot run. You can still "
                f"{argument('select')} the data beside it."
            )

    def _check_python(self, names: Collection[str]) -> None:
        has_code = any(is_by_value(name) and name.endswith("._make_function") for name in names)
        if has_code and (version := self._contents.other_python()):
            raise OtherPythonError(version)

    @contextmanager
    def failures(self) -> Iterator[None]:
        try:
            with limits.memory_errors(self._url):
                yield
            if not self._contents.is_nested:
                devices.warn_if_nothing_moved(self.loader)
        except ArchiveError:
            raise
        except (NotInScriptError, OtherPythonError) as error:
            raise self._explain(error) from None
        except ImportError as error:
            raise self._explain(error) from error
        except Exception as error:
            if full := devices.out_of_memory(self._url, error):
                raise full from error
            raise RebuildError(
                f"{self._url}: an object could not be rebuilt: {printable(repr(error), 400)}."
                f"{self.loader.version_note()} Load it with the writer's versions of its "
                f"libraries, or {argument('select')} the parts that you need."
            ) from error
        finally:
            self._meter.close()
            if self._meter.failure:
                raise self._meter.failure from None


class Loading:
    """One pass over an archive's dumps, with one memo. It does not own `contents`."""

    def __init__(self, contents: Contents, options: LoadOptions) -> None:
        self.contents, self.options = contents, options
        self.building = Building(contents, options, owns_graph=True)
        self._count, self._broken = 0, False
        self._stream = contents.stream()
        self._begin_memo()

    def _begin_memo(self) -> None:
        self._parser = self.contents.parser(self._stream)
        trust, loader = self.building.trust, self.building.loader
        self._direct = DirectUnpickler(self._stream, trust, loader) if self._is_direct() else None

    def _is_direct(self) -> bool:
        options = self.options
        if not self.building.trust.everything or options.select is not None or options.placeholders:
            return False
        if (manifest := self.contents.manifest) is None:
            # Only our stand-ins can move a pickle's tensors.
            return options.device is None and self.contents.is_ordinary_pickle()
        return MAIN_CLASS not in manifest.content.names and not self.contents.other_python()

    def has_more(self) -> bool:
        self.contents.check_open()
        return self._broken or self.contents.has_more(self._stream, self._count)

    def load(self, *, last: bool = False, choose: Callable[[Any], Any] | None = None) -> Any:
        """Return the next dump's object.

        Args:
            last: Promises that no other dump will be asked for.
            choose: Takes the dump's root, and returns the node to build in its place.
        """
        if not self.has_more():
            raise self.contents.no_more_dumps(self._count)
        if self._broken:
            raise UsageError(
                f"{self.contents.url}: an earlier load failed. Open the archive again."
            )
        self._broken = True
        with self.building.failures():
            if self._count and self.contents.has_separate_memos:
                self._parser.close()
                self.building.begin_memo()
                self._begin_memo()
            obj = (
                self._load_direct(self._direct) if self._direct else self._load_graph(last, choose)
            )
        self._count, self._broken = self._count + 1, False
        return obj

    def close(self) -> None:
        self._parser.close()

    def _load_direct(self, unpickler: DirectUnpickler) -> Any:
        if manifest := self.contents.manifest:
            first = manifest.content.dumps[self._count - 1].views_end if self._count else 0
            self.building.loader.fetch(range(first, manifest.content.dumps[self._count].views_end))
        start = self._stream.tell()
        try:
            with gc_paused():
                return unpickler.load()
        except (RawDataAhead, UnicodeDecodeError):  # The second is a string of Python 2.
            if manifest:
                raise
        except (pickle.UnpicklingError, EOFError) as error:
            if isinstance(error, ArchiveError):
                raise
            raise self.contents.not_a_pickle(error) from error
        except (AttributeError, TypeError, ValueError):  # Only the graph can adapt old calls.
            if manifest or not unpickler.has_pandas:
                raise
        self._direct = None
        if self._count and not self.contents.has_separate_memos:
            self._stream.seek(0)
            for _ in range(self._count):  # This dump may refer to their objects.
                self.contents.parse(self._parser)
        self._stream.seek(start)
        return self._load_graph(False, None)

    def _load_graph(self, last: bool, choose: Callable[[Any], Any] | None) -> Any:
        building = self.building
        if last and not self._count and not choose and not self.options.placeholders:
            obj = sealed.load(self.contents, building.trust, building.loader)
            if obj is not sealed.NOT_LOADED:
                return obj
        dump = self.contents.parse(self._parser)
        if choose:
            building.order.add(dump.root)
            return building.build(choose(dump.root))
        if last and not self._count and not self._parser.has_symbols:
            return dump.root  # It names nothing, so its graph is the object itself.
        return building.build(dump.root, needs_of_dump(dump, building.trust))


def _load_nested(url: str, options: LoadOptions, data: Buffer) -> Any:
    with closing(open_nested(url, data)) as contents:
        try:
            with closing(Loading(contents, options)) as loading:
                return loading.load(last=True)
        except DamagedChunksError as error:  # Its chunks are not those of the outer archive.
            raise CorruptArchiveError(str(error)) from None
