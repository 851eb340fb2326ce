"""`Node`: a node of an outline that can also reach its data."""

from __future__ import annotations

import re
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from archiver import kinds
from archiver.checks import malformed, require
from archiver.codecs.core import registry, table
from archiver.container.format.records import Store
from archiver.errors import SelectionError, printable, shown
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.loading import Loading, LoadOptions
from archiver.pickling.load.trust import Trusted
from archiver.pickling.parse import plain_views
from archiver.pickling.parse.graph import ATOMS, Call, reachable
from archiver.tree import containers as selection
from archiver.tree import labelled, short_texts
from archiver.tree.outline import Outline

if TYPE_CHECKING:
    import pyarrow as pa


_MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
_WRAPPERS = {
    *(kinds.PREFIX + name for name in ("numpy_subclass", "torch_parameter", "torch_subclass")),
    *(labelled.ARRAY, labelled.VARIABLE, labelled.LABELS),
}


class Member(NamedTuple):
    key: Any
    """An index, an attribute's name, or the node of a dict's key."""
    node: Any
    is_attribute: bool = False


class Node(Outline):
    def __init__(self, node: Any, contents: Contents, trusted: Trusted = ()) -> None:
        super().__init__(node, contents.manifest, contents.url)
        self.contents, self.trusted = contents, trusted

    @property
    def node(self) -> Any:
        return self._node

    @property
    def where(self) -> str:
        """The start of a message about this value."""
        return f"{self._url}: {self.place or 'the object'}"

    def at(self, node: Any, label: str = "") -> Node:
        value = Node(node, self.contents, self.trusted)
        value.place = self.place + label
        return value

    def own_view(self) -> Mapping[str, Any]:
        return self._view(self._node)

    def store(self) -> Store | None:
        number = self.own_view().get("store")
        if self._manifest is None or number is None:
            return None
        with malformed(self._url, "a view"):
            require(type(number) is int and number >= 0, "bad store number")
            return self._manifest.stores[number]

    def identity(self) -> Hashable:
        """Is equal for two names of one object, and for tensors that are tied."""
        view = self._data_view
        memory = view.get("store", id(view["source"]) if "source" in view else None)
        if memory is None or "strides" not in view:
            return id(self._node)
        fields = ("dtype", "shape", "strides", "offset", "conj", "neg")
        return repr([self.type, memory, *map(view.get, fields)])

    # The tree

    @cached_property
    def is_module(self) -> bool:
        """Whether it has the state of a `torch.nn.Module`."""
        return {name for name, _ in self._state()}.issuperset(_MODULE_MEMBERS)

    @property
    def is_mapping(self) -> bool:
        return selection.entries_of(self._node) is not None

    @property
    def is_sequence(self) -> bool:
        return not self.is_mapping and selection.items_of(self._node) is not None

    def members(self, *, private: bool = True) -> list[Member]:
        """Return what it holds. A torch module's tensors and layers come as its attributes.

        Without `private`, the settings of modules and state dicts are left out.
        """
        if labelled.is_labelled(self._node):
            pairs = labelled.members(self._node)
            return [Member(key, node, True) for key, node in pairs if private or key != "encoding"]
        if self.shape is not None or self.columns is not None:
            return []
        if (entries := selection.entries_of(self._node)) is not None:
            found = [Member(key, node) for key, node in entries]
        else:
            items, fields = selection.items_of(self._node) or (), selection.fields_of(self._node)
            is_named = len(fields) == len(items) and all(type(name) is str for name in fields)
            found = [
                Member(key, node, is_named)
                for key, node in zip(fields if is_named else range(len(items)), items)
            ]
        hides = not private and (self.is_module or self.is_mapping)
        covered = _MODULE_MEMBERS if self.is_module else ()
        found += self.module_members()
        for name, node in self._state():
            is_detail = name.startswith("_") or (self.is_module and type(node) in ATOMS)
            if name not in covered and not (hides and is_detail):
                found.append(Member(name, node, True))
        return found

    def module_members(self) -> list[Member]:
        """Return a torch module's parameters, buffers and layers."""
        state = dict(self._state()) if self.is_module else {}
        groups = (selection.entries_of(state.get(name)) or () for name in _MODULE_MEMBERS)
        pairs = (pair for group in groups for pair in group)
        return [
            Member(key, node, True) for key, node in pairs if type(key) is str and node is not None
        ]

    def child(self, member: Member) -> Node:
        label = f".{printable(member.key)}" if member.is_attribute else f"[{self.key_text(member)}]"
        return self.at(member.node, label)

    def key_text(self, member: Member) -> str:
        """Return a member's key as Python would print it."""
        key = self.at(member.key)
        return key.short_text() or f"{printable(key.type)}(...)"

    def find(self, keys: Iterable[str]) -> Node:
        """Follow keys as a person types them: with no quotes, and numbers and names alike."""
        value = self
        for key in keys:
            value = value._holder_of(key)
            value = value.child(value._member(key))
        return value

    def _holder_of(self, key: str) -> Node:
        """A Dataset's variables are found by their names alone, as in xarray."""
        members = dict(labelled.members(self._node))
        for name in labelled.VARIABLES:
            if key not in members and type(members.get(name)) is dict and key in members[name]:
                return self.child(Member(name, members[name], True))
        return self

    def select_of(self, keys: Iterable[str]) -> tuple[Any, ...]:
        """Return what `select=` takes for keys as a person types them."""
        value, found = self, []
        for key in keys:
            member = value._member(key)
            value = value.child(member)
            found.append(member.key)
        return tuple(found)

    def _member(self, wanted: str) -> Member:
        members = self.members()
        for member in members:
            if type(member.key) is str and member.key == wanted:
                return member
        if self.is_sequence and wanted.removeprefix("-").isdecimal():
            count = len(selection.items_of(self._node) or ())
            if -count <= int(wanted) < count:
                return members[int(wanted) % count]
            raise SelectionError(f"{self.where} has {count} items. Use an index below that.")
        names = [m.key if type(m.key) is str else self.key_text(m) for m in members]
        for member, name in zip(members, names):
            if wanted == name or (member.is_attribute and wanted == f".{name}"):
                return member
        remedy = selection.nearest(wanted, names) if names else "Leave that key out."
        raise SelectionError(
            f"{self.where} ({printable(self.type)}) has no key {shown(wanted)}. {remedy}"
        )

    # The data

    def build(self) -> Any:
        """Return the object itself, under the trust rules. Tensors go to the CPU."""
        options = LoadOptions(trusted=self.trusted, select=(), device="cpu")
        with closing(Loading(self.contents, options)) as loading:
            return loading.build(self._node)

    def short_text(self) -> str | None:
        """Return the `repr` of a small value, if that takes nothing but the standard library."""
        return short_texts.text_of(self._node, self.build)

    def unwrapped(self) -> Node:
        """Return the plain array inside a Parameter or another subclass, or else this value."""
        value = self
        for _ in range(2):  # A DataArray holds a Variable.
            name = value.node.name if type(value.node) is Call else None
            if name in _WRAPPERS and (info := table.kind_info(name)):
                with malformed(self._url, "the stream"):
                    value = self.at(value.node.args[info.inner or 0])
        return value

    @property
    def requires_grad(self) -> bool:
        """For a tensor, in an archive or as torch pickles it."""
        if type(node := self._node) is not Call:
            return False
        if node.name in plain_views.TENSORS or node.name in plain_views.PARAMETERS:
            place = 4 if node.name in plain_views.TENSORS else 1
            return any(arg is True for arg in node.args[place : place + 1])
        states = (state for _, state in node.states if type(state) is dict)
        is_ours = (node.name or "").startswith(f"{kinds.PREFIX}torch_")
        return is_ours and any(state.get("requires_grad") is True for state in states)

    @property
    def needs_pandas(self) -> bool:
        """Whether it is a frame whose rows `table` would not give whole, or as what they mean."""
        if (store := self.store()) is None:  # As pandas itself pickles it.
            is_frame = re.fullmatch(r"pandas\.([\w.]+\.)?(DataFrame|Series)", self.type)
            return bool(is_frame) and not self.own_view()
        if store.kind != "frame" or self.own_view().get("library") != "pandas":
            return False
        calls = (node for node in reachable(self._node) if type(node) is Call)
        dtypes = [node.args[:1] for node in calls if node.name == f"{kinds.PREFIX}pandas_dtype"]
        return bool(store.meta.get("objects")) or ("period",) in dtypes

    def table(self, first: int | None = None) -> pa.RecordBatchReader | None:
        """Return the rows of a frame, a table or a column, whichever library saved it."""
        if self._manifest is None and (batches := self.own_view().get("batches")):
            return batches(first)
        if (store := self.store()) is None or store.kind not in ("frame", *table.ROW_READERS):
            return None
        from archiver.tree.scanning import scan_node

        with warnings.catch_warnings():
            if self.needs_pandas:  # Whoever asks has said what is left out.
                warnings.simplefilter("ignore")
            return scan_node(
                self.contents, self._node, self.where, None, slice(first), self.trusted
            )

    def keyed_rows(self) -> Iterator[tuple[Any, Node]] | None:
        """Return the keys of a `Table` in order, each with its value."""
        if (store := self.store()) is None or store.kind not in table.ROW_READERS:
            return None
        rows = registry.row_reader(store.kind)(self.contents, store).inert()
        return ((key, Node(node, contents)) for key, (node, contents) in rows)


def dumps_of(contents: Contents, trusted: Trusted = ()) -> Iterator[Node]:
    """Yield each dump. From the second on, places begin with the dump's number."""
    for number, (root, _) in enumerate(contents.graphs()):
        yield Node(root, contents, trusted).at(root, f"dump {number}: " if number else "")


def find(contents: Contents, keys: Iterable[str], dump: int = 0, trusted: Trusted = ()) -> Node:
    count = 0
    for count, root in enumerate(dumps_of(contents, trusted), 1):
        if count > dump:
            return root.find(keys)
    raise SelectionError(
        f"{contents.url}: there is no dump {dump}: it holds {count}, counted from 0."
    )
