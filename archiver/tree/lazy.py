"""`Archive.lazy`: the containers of a saved object, with a `LazyArray` in place of each array."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import suppress
from functools import cached_property
from typing import Any

from archiver.container.read.detached import Detacher
from archiver.container.read.store_source import StoreSource
from archiver.errors import RefusedError, UntrustedError, printable
from archiver.pickling.formats.raw_data import RawData
from archiver.pickling.load.loading import Building
from archiver.pickling.load.options import LoadOptions
from archiver.pickling.parse.graph import ATOMS, IMMUTABLE, Call, Supplied, Symbol, references
from archiver.storage.base import Source
from archiver.storage.fileobj import MemorySource
from archiver.tree import arrays, selection
from archiver.tree.lazy_array import LazyArray, Origin
from archiver.tree.members import Member
from archiver.tree.node import Node
from archiver.tree.outline import Outline
from archiver.tree.transfer import threads_for


def lazy_tree(root: Node, select: Any) -> Any:
    node = selection.select(root, select)
    try:
        return _Tree(node).value(node)
    except RecursionError:
        raise RefusedError(
            f"{printable(node.where, 400)} holds arrays that are nested too deeply to be listed. "
            "Select a part of it, or load it."
        ) from None


class _Tree:
    def __init__(self, top: Node) -> None:
        self._contents = top.contents
        self._building = Building(top.contents, LoadOptions(device="cpu"))
        self._made: dict[int, Any] = {}
        self._sources: dict[Source, Source | None] = {}
        self._threads = threads_for(top.contents)
        self._unbuilt = self._not_plain(top)

    def _not_plain(self, top: Node) -> set[int]:
        """Return the ids of the values that hold an array, bulk data or an untrusted name."""
        holders: dict[int, list[int]] = {id(top.raw): []}
        found, pending = [], [top.raw]
        while pending:
            raw = pending.pop()
            if type(raw) is Symbol:
                if raw.name is None or self._building.trust.missing([raw.name]):
                    found.append(id(raw))
            elif type(raw) is Call and (type(raw.callee) is Supplied or top.at(raw).view):
                found.append(id(raw))
            else:
                for inner in references(raw):
                    if type(inner) not in ATOMS:
                        if id(inner) not in holders:
                            pending.append(inner)
                        holders.setdefault(id(inner), []).append(id(raw))
        marked: set[int] = set()
        while found:
            if (number := found.pop()) not in marked:
                marked.add(number)
                found += holders[number]
        return marked

    def value(self, node: Node) -> Any:
        if (number := id(node.raw)) not in self._unbuilt:
            return self._building.build(node.raw)
        if number not in self._made:
            value = self._made_of(node)
            self._made.setdefault(number, value)  # A cycle may have made a tuple meanwhile.
        return self._made[number]

    def _made_of(self, node: Node) -> Any:
        raw = node.raw
        if (array := self._array(node)) is not None:
            return array
        result: Any
        if node.is_mapping:
            is_ordered = type(raw) is Call and raw.name == "collections.OrderedDict"
            result = self._made[id(raw)] = OrderedDict() if is_ordered else {}
            self._check_keys(entries := node.items())
            for member in entries:
                is_plain = id(member.key) not in self._unbuilt
                key = self._key(member.key) if is_plain else selection.ObjectKey(node, member)
                result[key] = self.value(node.child(member))
        elif type(raw) is list or (node.is_sequence and type(raw) is Call and raw.items):
            result = self._made[id(raw)] = []
            for member in node.items():
                result.append(self.value(node.child(member)))
        elif node.is_sequence and not node.view:
            result = tuple([self.value(node.child(member)) for member in node.items()])
        elif (tensors := arrays.state_dict_of(node)) is not None:
            result = self._made[id(raw)] = {}
            for name, tensor in tensors.items():
                result[name] = self.value(tensor)
        else:
            result = Outline(node)
        return result

    def _check_keys(self, entries: list[Member]) -> None:
        """Build the keys as those of one dict, which refuses any that are too slow to hash."""
        keys = [key for key, *_ in entries if type(key) not in IMMUTABLE]
        if plain := [key for key in keys if id(key) not in self._unbuilt]:
            with self._building.failures():
                self._building.build(dict.fromkeys(plain))

    def _key(self, raw: Any) -> Any:
        return raw if type(raw) in IMMUTABLE else self._building.build(raw)

    def _array(self, node: Node) -> LazyArray | None:
        saved = None
        if type(node.raw) is Call:
            with suppress(UntrustedError):
                saved = arrays.dense_of(node)
        if saved is None:
            return None
        source = saved.tiled.source
        if source not in self._sources:
            self._sources[source] = self._detached(source)
        detached = self._sources[source]
        origin = Origin(node.where, self._threads, None if detached else self._contents)
        is_jax = arrays.unwrapped(node).type.startswith("jax.")
        library = "torch" if saved.is_tensor else "jax" if is_jax else "numpy"
        return LazyArray(saved.with_source(detached or source), library, origin)

    @cached_property
    def _detacher(self) -> Detacher | None:
        reader = self._contents.require_reader("be read")
        location = reader.container.location
        return None if location is None else Detacher(reader, location)

    def _detached(self, source: Source) -> Source | None:
        if isinstance(source, StoreSource):
            detacher = self._detacher
            return source.through(detacher.reader(source.chunks).read) if detacher else None
        if isinstance(source, RawData):
            return source.detached(self._contents.files)
        return source if isinstance(source, MemorySource) else None
