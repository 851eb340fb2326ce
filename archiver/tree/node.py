"""`Node`: one value of a saved object, described without building it or importing its library.

`select`, outlines, `scan` and the commands all walk an object through this class.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, cast

from archiver.arguments import argument
from archiver.checks import RESTORE, malformed
from archiver.codecs.arrays import strided
from archiver.codecs.core import table
from archiver.container.format.records import Chunk, Store
from archiver.container.read.reader import DamagedChunksError, Read
from archiver.container.read.store_source import StoreSource
from archiver.errors import (
    AlteredError,
    ArchiveError,
    CorruptArchiveError,
    printable,
    translates_errors,
)
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.loading import Building
from archiver.pickling.load.options import LoadOptions
from archiver.pickling.load.trust import Trusted
from archiver.pickling.parse import plain_views
from archiver.pickling.parse.graph import ATOMS, Call, SuppliedView, persistent_id, reachable
from archiver.storage.base import Source
from archiver.tree import labelled, members, short_texts
from archiver.tree.members import Items, Member
from archiver.tree.work import NODE_STEPS, Work

_MOST_WRAPPERS = 8
_MOST_PLACES_SHOWN = 10
_LONGEST_PLACE, _LONGEST_UNSHARED_PLACE = 4000, 100


class Node:
    """Nodes are made on demand, so a cycle in the object is an endless path here."""

    def __init__(
        self, raw: Any, contents: Contents, trusted: Trusted = (), place: str = ""
    ) -> None:
        self.raw = raw
        """The value's node in the inert graph."""
        self.contents, self.trusted = contents, trusted
        self._start, self._end = place, ""
        """The two parts of `place`. Nodes share the first, so a deep walk takes little memory."""
        self.indexes: dict[Hashable, Any] = {}
        """The lookup tables of values and stores by id, and other caches. A tree shares them."""
        self.work: Work | None = None
        """Counts the steps of the walk that this node belongs to, if it is part of one."""

    def __reduce__(self) -> Any:
        return Node, (self.raw, self.contents, self.trusted, self.place)  # The ids would be stale.

    @property
    def place(self) -> str:
        """The way here from the root, such as `['model'].bias`."""
        return self._start + self._end

    def at(self, raw: Any, label: str = "") -> Node:
        """Return the node for another value of the same graph."""
        start, end = self._start, self._end + label
        if len(end) > _LONGEST_UNSHARED_PLACE:
            start, end = start + end, ""
            if len(start) > _LONGEST_PLACE:
                start = f"{start[: _LONGEST_PLACE // 4]}...{start[-_LONGEST_PLACE // 4 :]}"
        node = Node(raw, self.contents, self.trusted, start)
        node._end, node.indexes, node.work = end, self.indexes, self.work
        return node

    def walked(self, work: Work | None = None) -> Node:
        """Return this node as the start of a walk, which is refused if it takes too many steps."""
        node = self.at(self.raw)
        node.work = work or self.work or Work(self.contents)
        return node

    def spend(self, steps: int) -> None:
        if self.work:
            self.work.spend(steps)

    @property
    def where(self) -> str:
        """The start of a message about this value."""
        is_root = not self.place or self.place.endswith(": ")
        return f"{self.contents.url}: {self.place}{'the object' * is_root}"

    # What it is

    @property
    def view(self) -> SuppliedView:
        """The value's own view, which is empty if it has no bulk data."""
        return self._view(self.raw)

    def _view(self, raw: Any) -> SuppliedView:
        if (manifest := self.contents.manifest) is None:
            return plain_views.view_of(raw) if type(raw) is Call else {}
        number, views = persistent_id(raw), manifest.content.views
        is_known = type(number) is int and 0 <= number < len(views)
        return cast(SuppliedView, views[number]) if is_known else {}

    @cached_property
    def _data(self) -> Any:
        """The graph node of the array inside a Parameter, a masked array or the like."""
        raw = members.boxed(self.raw) or self.raw
        for _ in range(_MOST_WRAPPERS):
            info = table.kind_info(raw.name) if type(raw) is Call else None
            if info is None or info.inner is None or info.inner >= len(raw.args):
                break
            raw = raw.args[info.inner]
        return raw

    @cached_property
    def _data_view(self) -> SuppliedView:
        return self._view(self._data)

    @property
    def type(self) -> str:
        return str(self.view.get("type") or members.type_name(self.raw))

    @property
    def dtype(self) -> str | None:
        dtype = self._data_view.get("dtype")
        return None if dtype is None else members.ml_dtype(self._data) or _numpy_name(str(dtype))

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        shape = self._data_view.get("shape")
        return tuple(shape) if type(shape) is list else None

    @property
    def columns(self) -> list[tuple[str, str]] | None:
        columns = self._data_view.get("columns")
        with malformed(self.contents.url, "a view"):
            return None if columns is None else [(str(name), str(kind)) for name, kind in columns]

    @cached_property
    def nbytes(self) -> int:
        """The size of the bulk data in this value, with shared memory counted once."""
        if type(self.raw) in ATOMS:
            return len(self.raw) if type(self.raw) in (bytes, bytearray) else 0
        if (known := self.indexes.get(key := ("nbytes", id(self.raw)))) is None:
            known = self.indexes[key] = self._nbytes(), self.raw
        return known[0]

    def _reachable(self) -> Iterator[Any]:
        return reachable(self.raw, spend=self.work.skim if self.work else None)

    def _nbytes(self) -> int:
        if (manifest := self.contents.manifest) is None:
            return plain_views.nbytes_of(self._reachable())
        if not manifest.stores:
            return 0
        covered: dict[int, float] = {}
        with malformed(self.contents.url, "a view"):
            for view in map(self._view, self._reachable()):
                if "store" in view:
                    is_array = "itemsize" in view
                    size = math.prod(view["shape"]) * view["itemsize"] if is_array else math.inf
                    covered[view["store"]] = covered.get(view["store"], 0) + size
            return int(sum(min(size, manifest.stores[n].nbytes) for n, size in covered.items()))

    def identity(self) -> Hashable:
        """Return a value that is equal for two names of one object, and for tied tensors."""
        view = self._data_view
        memory = view.get("store", id(view["source"]) if "source" in view else None)
        if memory is None or "strides" not in view:
            return id(self.raw)
        fields = ("dtype", "shape", "strides", "offset", "conj", "neg")
        return repr([self.type, memory, *map(view.get, fields)])

    # What it holds

    @property
    def is_mapping(self) -> bool:
        return members.entries_of(self.raw) is not None

    @property
    def is_sequence(self) -> bool:
        return not self.is_mapping and members.items_of(self.raw) is not None

    def items(self) -> list[Member]:
        """Return a mapping's entries, or a sequence's items by index."""
        entries = members.entries_of(self.raw)
        pairs = enumerate(members.items_of(self.raw) or ()) if entries is None else entries
        found = [Member(key, raw) for key, raw in pairs]
        self.spend(len(found))
        return found

    def attributes(self) -> list[Member]:
        """Return its saved state. A torch module's tensors and submodules come first."""
        state = [Member(name, raw, True) for name, raw in members.state_of(self.raw)]
        if held := members.boxed(self.raw):
            state.append(Member("value", held, True))
        return [*(members.module_members(self.raw) or ()), *state]

    def listing(self, *, private: bool = True) -> list[Member] | Items:
        """Like `members`, for a caller who may need only their count or the first few."""
        is_plain = type(self.raw) in (list, tuple)
        return Items(self.raw) if is_plain else self.members(private=private)

    def members(self, *, private: bool = True) -> list[Member]:
        """Return the items and attributes that a listing shows.

        Without `private`, the settings of modules and state dicts are left out.
        """
        if labelled.is_labelled(self.raw):
            pairs = labelled.members(self.raw)
            return [Member(key, raw, True) for key, raw in pairs if private or key != "encoding"]
        if self.shape is not None or self.columns is not None:
            return []
        found, fields = self.items(), members.fields_of(self.raw)
        if fields and len(fields) == len(found) and all(type(name) is str for name in fields):
            found = [Member(name, item.raw, True) for name, item in zip(fields, found)]
        of_module = members.module_members(self.raw)
        is_module = of_module is not None
        hides = not private and (is_module or self.is_mapping)
        found += of_module or ()
        for name, raw in members.state_of(self.raw):
            self.spend(4)  # Describing a value goes through its state several times.
            is_detail = name.startswith("_") or (is_module and type(raw) in ATOMS)
            if not (is_module and name in members.MODULE_GROUPS) and not (hides and is_detail):
                found.append(Member(name, raw, True))
        return found

    def child(self, member: Member) -> Node:
        self.spend(NODE_STEPS + (len(member.key) >> 4 if type(member.key) is str else 0))
        label = f".{printable(member.key)}" if member.is_attribute else f"[{self.key_text(member)}]"
        return self.at(member.raw, label)

    def key_text(self, member: Member) -> str:
        """Return a member's key as Python would print it."""
        if type(member.key) is int and member.key.bit_length() < 64:
            return str(member.key)
        key = self.at(member.key)
        return key.short_text() or f"{printable(key.type)}(...)"

    def places_of(self, stores: Collection[int]) -> list[str]:
        """Return the place of each value under this one that holds one of the stores."""
        found, seen, pending = [], set(), [self.walked()]
        while pending:
            node = pending.pop()
            if type(node.raw) in ATOMS or id(node.raw) in seen:
                continue
            seen.add(id(node.raw))
            inner = node.members()
            pending += [node.child(m) for m in reversed(inner) if type(m.raw) not in ATOMS]
            views = [node._data_view] if inner else map(self._view, node._reachable())
            if any(view.get("store") in stores for view in views):
                found.append(f"{self.place}the object" if node.raw is self.raw else node.place)
        return found

    # Its data

    def store(self) -> Store | None:
        number, manifest = self.view.get("store"), self.contents.manifest
        return None if manifest is None or number is None else manifest.stores[number]

    def source(self) -> Source | None:
        """Return the bytes of its store. Each read of them is verified."""
        if (store := self.store()) is None:
            return self.view.get("source") if self.contents.manifest is None else None
        if id(store) not in self.indexes:  # Any number of arrays may share one store.
            with malformed(self.contents.url, "a store's record"):
                buffer, read = strided.buffer_of(store), partial(_read, self.contents)
                self.indexes[id(store)] = StoreSource(buffer.places(), buffer.size, read)
        return self.indexes[id(store)]

    def read(self, reads: Sequence[Read]) -> None:
        _read(self.contents, reads)

    def build(self) -> Any:
        """Return the object itself, if `trusted` allows that. Tensors go to the CPU."""
        options = LoadOptions(trusted=self.trusted, device="cpu")
        with naming_damage(self.contents):
            return Building(self.contents, options).build(self.raw)

    def short_text(self) -> str | None:
        """Return the `repr` of a small value, if that needs nothing but the standard library."""
        return short_texts.text_of(self.raw, self.build)


def _read(contents: Contents, reads: Sequence[Read]) -> None:
    with naming_damage(contents):
        contents.require_reader("be read").read(reads)


def dumps_of(contents: Contents, trusted: Trusted = ()) -> Iterator[Node]:
    """Yield the root of each dump. From the second on, places begin with the dump's number."""
    contents.is_trusted |= trusted is True
    for number, dump in enumerate(contents.dumps()):
        yield Node(dump.root, contents, trusted, f"dump {number}: " if number else "")


def first_dump(contents: Contents, trusted: Trusted = ()) -> Node:
    contents.is_trusted |= trusted is True
    if (dump := contents.first_dump()) is None:
        raise contents.no_more_dumps(0)
    return Node(dump.root, contents, trusted)


@translates_errors
def naming_damage(contents: Contents) -> Iterator[None]:
    """Make an error about damaged chunks say which values they belong to."""
    try:
        yield
    except DamagedChunksError as error:
        raise damage_error(contents, [error.cause], error.chunks) from None


def damage_error(
    contents: Contents, causes: Collection[str], chunks: Collection[Chunk]
) -> CorruptArchiveError:
    assert contents.reader is not None
    damaged, places, listed = set(chunks), list[str](), contents.reader.manifest.stores
    stores = {n for n, store in enumerate(listed) if not damaged.isdisjoint(store.chunks)}
    with suppress(ArchiveError):  # The stream may be damaged too, or encrypted.
        for root in dumps_of(contents) if stores else ():
            places += root.places_of(stores)
    text = f"{contents.url}: {_some(list(dict.fromkeys(causes)), '; ')}."
    if contents.signed_by:
        text += " That is not what was signed."
    if places:
        text += f" That affects {_some(places, ', ')}; you can still {argument('select')} the "
        text += "other parts, which `archiver verify` lists."
    return (AlteredError if contents.signed_by else CorruptArchiveError)(f"{text} {RESTORE}")


def _some(texts: list[str], separator: str) -> str:
    more = len(texts) - _MOST_PLACES_SHOWN
    return separator.join(texts[:_MOST_PLACES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _numpy_name(code: str) -> str:
    """Spell "<f4" as "float32", without NumPy. Other codes stay as they are."""
    names = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
    if code[:1] in ("<", "|") and code[1:2] in names and code[2:] in ("1", "2", "4", "8", "16"):
        return f"{names[code[1]]}{int(code[2:]) * 8}"
    code = {"|b1": "bool", "|O": "object"}.get(code, code)
    return code.replace("<M8", "datetime64").replace("<m8", "timedelta64")
