"""Compare two archives on their inert graphs. Data is read only where the digests differ."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import closing
from itertools import zip_longest
from typing import Any

from archiver.checks import malformed
from archiver.container.format.records import CHUNK_BYTES
from archiver.inspection import tables, tree
from archiver.inspection.finding import folder_at
from archiver.inspection.likeness import plainly_same, same_atom, text_steps
from archiver.pickling.load.contents import Contents
from archiver.pickling.parse.graph import (
    ATOMS,
    Call,
    Supplied,
    Symbol,
    persistent_id,
    references,
)
from archiver.runtime.progress import Meter, Progress
from archiver.tree.arrays import (
    Total,
    array_of,
    check_walk,
    grid_of,
    inner_archive,
    requires_grad,
    unwrapped,
)
from archiver.tree.frames import keyed_rows, table_of
from archiver.tree.members import Member
from archiver.tree.node import Node, dumps_of
from archiver.tree.work import Work

Change = dict[str, Any]
"""Has "change" (added, removed or changed) and "place", and "old" and "new" where they exist."""

_RANDOM_ARGUMENTS = {"_make_skeleton_class": 4, "_make_skeleton_enum": 5}
"""Where cloudpickle puts an id that is new in each process."""
_KEY_DEPTH = 6
_SHORT = 8
_ABSENT: Any = object()


def differences(old: Contents, new: Contents, progress: Progress = False) -> list[Change]:
    with closing(Meter(progress, "Comparing")) as meter:
        comparison = _Comparison(meter, Work(old, new))
        metadata = (Node(each.metadata, each) for each in (old, new))
        comparison.add(*(value.at(value.raw, "metadata") for value in metadata))
        if old.manifest is None or _fingerprint(old) != _fingerprint(new):
            for before, after in list(zip_longest(dumps_of(old), dumps_of(new))):
                comparison.add(before, after)
        return comparison.changes


def _fingerprint(contents: Contents) -> Any:
    if (manifest := contents.manifest) is None:
        return None
    return repr(manifest.content.views), [
        _digests(store) for store in (manifest.stream, *manifest.stores)
    ]


def _digests(store: Any) -> Any:
    return store and (store.kind, repr(store.meta), [chunk[:2] for chunk in store.chunks])


def _change(old: Node | None, new: Node | None, **details: Any) -> Change:
    sides = {name: tree.describe(each) for name, each in (("old", old), ("new", new)) if each}
    kind = "changed" if old and new else "removed" if old else "added"
    places = [side.pop("place") for side in sides.values()]
    return {"change": kind, "place": places[0], **sides, **details}


class _Comparison:
    def __init__(self, meter: Meter, work: Work) -> None:
        self.changes: list[Change] = []
        self._meter, self._work = meter, work
        self._total = Total()
        self._met: set[tuple[int, int]] = set()
        """Pairs of nodes whose differences, if they have any, are dealt with."""
        self._same_classes: set[tuple[int, int]] = set()

    def add(self, old: Node | None, new: Node | None) -> None:
        old, new = (each and each.walked(self._work) for each in (old, new))
        pending = [iter([(old, new)])]  # Generators, so that depth costs no stack.
        while pending:
            if (pair := next(pending[-1], None)) is None:
                pending.pop()
            else:
                pending.append(self._compare(*pair))

    def _compare(self, old: Node | None, new: Node | None) -> Iterator[Any]:
        if old and new and type(old.raw) is type(new.raw) in (list, tuple):
            if self._meet(old.raw, new.raw):
                yield from self._paired_items(old, new)
            return
        if old and new and (type(old.raw) in ATOMS or type(new.raw) in ATOMS):
            if not same_atom(old.raw, new.raw):
                self.changes.append(_change(old, new))
            return
        if old is None or new is None or old.type != new.type:
            self.changes.append(_change(old, new))
            return
        if not self._meet(old.raw, new.raw):
            return
        if (before := folder_at(old)) and (after := folder_at(new)):
            self.changes += before.changes(after, self._meter)
            return
        count = len(self.changes)
        if old.shape is not None or old.columns is not None:
            if (details := self._data(old, new)) is not None:
                self.changes.append(_change(old, new, **details))
            elif requires_grad(old) != requires_grad(new):
                self.changes.append(_change(old, new, requires_grad=requires_grad(new)))
            elif not (old.contents.manifest and new.contents.manifest) and _has_data(old, new):
                return  # Each format has its own way to spell the rest.
        yield from self._paired_members(old, new)
        if len(self.changes) == count and not self._same(old, new):
            self.changes.append(_change(old, new))

    def _paired_items(self, old: Node, new: Node) -> Iterator[tuple[Node | None, Node | None]]:
        for index, (a, b) in enumerate(zip_longest(old.raw, new.raw, fillvalue=_ABSENT)):
            if a is _ABSENT:
                yield None, new.child(Member(index, b))
            elif b is _ABSENT:
                yield old.child(Member(index, a)), None
            elif not self._is_settled(a, b):
                yield old.child(Member(index, a)), new.child(Member(index, b))

    def _paired_members(self, old: Node, new: Node) -> Iterator[tuple[Node | None, Node | None]]:
        before, after = _by_key(old.members(), self._work), _by_key(new.members(), self._work)
        for key, member in before.items():
            if (other := after.get(key)) is None:
                yield old.child(member), None
            elif not self._is_settled(member.raw, other.raw):
                yield old.child(member), new.child(other)
        yield from ((None, new.child(each)) for key, each in after.items() if key not in before)

    def _is_settled(self, a: Any, b: Any) -> bool:
        """Whether a pair needs no closer look, because it was met before or is plainly the same."""
        if type(a) not in ATOMS and (id(a), id(b)) in self._met:
            self._work.skim(3)
            return True
        is_same = plainly_same(a, b, self._work, self._same_classes)
        if is_same and type(a) not in ATOMS and _length(a) > _SHORT:
            self._meet(a, b)
        return is_same

    def _meet(self, a: Any, b: Any) -> bool:
        """Return whether a pair is new."""
        count = len(self._met)
        self._met.add((id(a), id(b)))
        return len(self._met) > count

    def _data(self, old: Node, new: Node) -> dict[str, Any] | None:
        """Return how the data of two arrays or tables differ, or None."""
        if (old.shape, old.columns) != (new.shape, new.columns):
            return {}
        if _same_digests(old, new):
            return None
        if (old_rows := keyed_rows(old)) and (new_rows := keyed_rows(new)):
            return self._keyed_rows(old_rows, new_rows)
        old, new = unwrapped(old), unwrapped(new)
        if (before := table_of(old)) is not None and (after := table_of(new)) is not None:
            if before.schema.names != after.schema.names:
                return {}
            with malformed(f"{old.contents.url} or {new.contents.url}", "a view"):
                columns = tables.changed_columns(tables.checked(before, old.where), after)
            if columns:
                return {"columns": columns}
            are_ours = old.contents.manifest and new.contents.manifest
            is_same = not are_ours or before.schema.equals(after.schema, check_metadata=True)
            return None if is_same else {}
        a, b = array_of(old), array_of(new)
        if (a is None or b is None) and (grid_of(old) or grid_of(new)):
            return None if _same_blocks(old, new) else {}
        if a is None or b is None:
            return None if old.dtype == new.dtype else {}
        from archiver.inspection import numbers

        if a.dtype_name != b.dtype_name:
            return {}
        for array, node in ((a, old), (b, new)):
            check_walk(array, node.contents.url)
        self._total.add(a, b)
        self._total.check(f"{old.where}: comparing this would read")
        return numbers.compare(a, b, self._meter)

    def _keyed_rows(self, old: Iterator[Any], new: Iterator[Any]) -> dict[str, Any] | None:
        details = None
        for (key, a), (other_key, b) in zip(old, new):
            if key != other_key:
                return {"columns": ["key"]}
            if details is None and not self._same_row(a, b):
                details = {"columns": ["value"]}
        return details

    def _same_row(self, old: Node, new: Node) -> bool:
        """Each value has a count of its own, since the rows are not part of the stream."""
        if type(old.raw) in ATOMS and same_atom(old.raw, new.raw):
            return True
        work = Work(old.contents, new.contents)
        if plainly_same(old.raw, new.raw, work):
            return True
        comparison = _Comparison(self._meter, work)
        comparison.add(old, new)
        return not comparison.changes

    def _same(self, old: Node, new: Node) -> bool:
        """Whether two values are made in the same way, apart from pairs that have been met."""
        pending = [(old.raw, new.raw)]
        seen: set[tuple[int, int]] = set()
        classes = []
        while pending:
            a, b = pending.pop()
            self._work.spend(1 + _length(a))
            if type(a) is not type(b):
                return False
            if type(a) in ATOMS:
                if not same_atom(a, b):
                    return False
                continue
            is_root = a is old.raw and not seen
            if (pair := (id(a), id(b))) in seen or (pair in self._met and not is_root):
                continue
            if type(a) is Symbol:
                if pair in self._same_classes:
                    continue
                classes += [pair] * (a.definition is not None)
            seen.add(pair)
            if _is_opaque(old.at(a)) or _is_opaque(new.at(b)):
                both = old.at(a), new.at(b)
                if both[0].type != both[1].type or both[0].build() != both[1].build():
                    return False
                continue
            is_foreign = type(a) is Call and type(a.callee) is Supplied
            if is_foreign and not _same_bytes(old.at(a), new.at(b)):
                return False
            if persistent_id(a) is not None and not self._same_bulk(old, new, a, b):
                return False
            parts = _parts(a, self._work), _parts(b, self._work)
            if len(parts[0]) != len(parts[1]):
                return False
            pending += zip(*parts)
        self._same_classes.update(classes)
        return True

    def _same_bulk(self, old: Node, new: Node, a: Any, b: Any) -> bool:
        before, after = old.at(a), new.at(b)
        if _same_digests(before, after):
            return True
        if _settings(before) != _settings(after):
            return False
        if before.shape is None and before.columns is None:
            if "rests" in before.view:  # A dask bag or scalar. Its settings have its digest.
                return True
            return _meta(before) == _meta(after) and _same_bytes(before, after)
        if (array_of(before) or grid_of(before) or keyed_rows(before) or table_of(before)) is None:
            return not any(store and store.chunks for store in (before.store(), after.store()))
        was_compared = before.identity() == old.identity()
        return was_compared or self._data(before, after) is None


def _has_data(old: Node, new: Node) -> bool:
    """Whether `_data` compares all that there is to two values."""
    return "batches" in old.view or "batches" in new.view or bool(array_of(old))


def _is_opaque(value: Node) -> bool:
    """Whether a foreign file keeps a value as neither an array nor a table."""
    is_foreign = type(value.raw) is Call and type(value.raw.callee) is Supplied
    return is_foreign and "shape" not in value.view


def _settings(value: Node) -> str:
    layout = ("store", "offset", "strides", "conj", "neg")
    return repr([item for item in value.view.items() if item[0] not in layout])


def _meta(value: Node) -> Any:
    return (store := value.store()) and store.meta


def _same_digests(old: Node, new: Node) -> bool:
    old, new = unwrapped(old), unwrapped(new)
    if not (old.contents.manifest and new.contents.manifest):
        return False
    views = [repr({**each.view, "store": None}) for each in (old, new)]
    return views[0] == views[1] and _digests(old.store()) == _digests(new.store())


def _same_bytes(old: Node, new: Node) -> bool:
    """Digests cannot settle it between archives with different algorithms."""
    a, b = old.source(), new.source()
    if a is None or b is None or a.size() != b.size():
        return False
    spans = (
        (start, min(CHUNK_BYTES, a.size() - start)) for start in range(0, a.size(), CHUNK_BYTES)
    )
    return all(a.read(*span) == b.read(*span) for span in spans)


def _same_blocks(old: Node, new: Node) -> bool:
    """Compare dask arrays that have nested blocks, whose bytes differ from dump to dump."""
    a, b = grid_of(old), grid_of(new)
    if a is None or b is None or a.sizes != b.sizes or old.dtype != new.dtype:
        return False
    for before, after in zip(a.blocks, b.blocks):
        if not (before.nested and after.nested):
            if [chunk[:2] for chunk in before.chunks] != [chunk[:2] for chunk in after.chunks]:
                return False
            continue
        with closing(inner_archive(old, before)) as x, closing(inner_archive(new, after)) as y:
            if differences(x, y):
                return False
    return True


def _length(node: Any) -> int:
    """Return the steps that a quick look at a node takes, beyond the first."""
    return len(node) if type(node) in (list, tuple, dict) else text_steps(node)


def _by_key(members: list[Member], work: Work) -> dict[Hashable, Member]:
    found: dict[Hashable, Member] = {}
    repeats: dict[Hashable, int] = {}
    for member in members:  # Keys that are objects may look alike from here.
        key = member.is_attribute, _spelling(member.key, work)
        repeats[key] = repeats.get(key, 0) + 1
        found[key, repeats[key]] = member
    return found


def _spelling(node: Any, work: Work, depth: int = _KEY_DEPTH) -> str:
    """Return text that is equal for equal keys."""
    work.spend(2 + (len(node) >> 4 if type(node) in (str, bytes) else 0))
    if type(node) in ATOMS:
        return hex(node) if type(node) is int else repr(node)
    parts = _parts(node, work, depth - 1) if depth > 0 else []
    inner = [_spelling(part, work, depth - 1) for part in parts]
    return f"{type(node).__name__}({','.join(inner)})"


def _parts(node: Any, work: Work, depth: int = _KEY_DEPTH) -> list[Any]:
    """Return all that defines a node, in an order that does not depend on hashing."""
    if type(node) is Symbol:
        return [node.name, node.definition]
    if type(node) is dict:
        keys = sorted(node, key=lambda key: _spelling(key, work, depth))
        return [part for key in keys for part in (key, node[key])]
    if type(node) in (set, frozenset):
        return sorted(node, key=lambda member: _spelling(member, work, depth))
    if type(node) is not Call:
        return list(references(node))
    args = list(node.args)
    skipped = _RANDOM_ARGUMENTS.get((node.name or "").rpartition(".")[2])
    skipped = 0 if persistent_id(node) is not None else skipped
    if skipped is not None:
        del args[skipped : skipped + 1]
    sizes = [len(args), len(node.items or ()), len(node.pairs or ())]
    extras = [part for pair in (*(node.pairs or ()), *node.states) for part in pair]
    callee = node.callee if type(node.callee) in (Symbol, Call) else None
    return [callee, *sizes, *args, node.kwargs, *(node.items or ()), *extras]
