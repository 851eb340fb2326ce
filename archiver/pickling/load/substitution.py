"""Decide which nodes of an inert graph become placeholders, and build the rest around them.

Invariant: no trusted code gets an object from which a placeholder can be reached. So a call that
leads to a placeholder, by any path, becomes one too, unless it makes a plain container.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import cloudpickle

from archiver import kinds
from archiver.checks import malformed
from archiver.codecs.core import table
from archiver.codecs.core.loader import Loader
from archiver.errors import ArchiveError, UnsupportedVersionError, UntrustedError
from archiver.pickling.load.builder import Builder
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.failures import OtherPythonError
from archiver.pickling.load.placeholder import Placeholder
from archiver.pickling.load.trust import Trust, is_by_value
from archiver.pickling.parse import python2
from archiver.pickling.parse.graph import (
    ATOMS,
    NAMED_TUPLE,
    Call,
    Symbol,
    persistent_id,
    references,
)

_CONTAINERS = {
    "argparse.Namespace",
    "types.SimpleNamespace",
    *(f"builtins.{name}" for name in ("dict", "frozenset", "list", "set", "slice", "tuple")),
    *(f"collections.{name}" for name in ("ChainMap", "Counter", "OrderedDict", "defaultdict")),
    *(f"collections.{name}" for name in ("UserDict", "UserList", "deque")),
}
"""The calls that only keep what they are given."""
_SHARES_SLOTS = f"{kinds.PREFIX}numpy_objects"
_ARRAYS = [f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core")]
_FILLED_LATER = {
    _SHARES_SLOTS,
    *_ARRAYS,
    *(kinds.PREFIX + name for name in ("numpy_unfilled", "pandas_frame", "pandas_series")),
    *(kinds.PREFIX + name for name in ("torch_parameter", "torch_tensor")),
}
"""The calls that only keep what is in the lists and dicts of their state."""
_TENSOR_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_CLASS_PLACES = {"copyreg._reconstructor": 0, _TENSOR_SUBCLASS: 1, **dict.fromkeys(_ARRAYS, 0)}

Explain = Callable[[Exception], ArchiveError]
"""`failures.explained`, for one file."""


class _Cause:
    """Why a node leads to a placeholder. It holds no part of the graph, which may be large."""

    __slots__ = ("below", "failures")

    def __init__(self, failures: Iterable[str | Exception] = ()) -> None:
        self.failures = list(failures)
        """The node's own: each is a name that is not trusted, or an error."""
        self.below: list[_Cause] = []


class Substitution:
    """Works with one builder, through all the dumps that share its memo."""

    def __init__(
        self, contents: Contents, trust: Trust, loader: Loader, builder: Builder, explain: Explain
    ) -> None:
        self._contents, self._trust, self._loader = contents, trust, loader
        self._builder, self._explain = builder, explain
        self._failures: dict[str, str | Exception | None] = {}
        self._done: dict[int, tuple[Any, _Cause | None]] = {}
        """The nodes of earlier builds. A later dump can change them, but not their objects."""
        self._slots: dict[Any, list[Any]] = defaultdict(list)
        """For each store of object arrays, a node that stands for the memory which they share."""

    def build(self, root: Any, earlier: Iterable[Any]) -> Any:
        """Return a node's object. `earlier` is what `Order.before` says of it."""
        causes = self._causes(root)
        stand_ins: dict[int, tuple[Any, Placeholder]] = {}
        wanted = {id(each): each for each in self._walk(root, partial(self._parts, causes))}
        for key, node in wanted.items():
            if key in causes and key not in self._done and not self._is_kept(node, causes):
                why = partial(_error, causes[key], self._trust, self._loader.url, self._explain)
                stand_ins[key] = node, Placeholder(_name(node), why)
        ids = (persistent_id(each) for key, each in wanted.items() if key not in stand_ins)
        self._loader.fetch(number for number in ids if number is not None)
        for node in (*wanted.values(), *self._slots.values()):
            self._done[id(node)] = node, causes.get(id(node))
        for node, placeholder in stand_ins.values():
            self._builder.preset(node, placeholder)
        # What leads to no placeholder goes first, so that its cycles are entered as pickle would.
        tops = self._walk(root, lambda node: self._parts(causes, node) * (id(node) in causes))
        first = [
            node
            for node in chain(*earlier, tops)
            if id(node) in wanted and id(node) not in causes and type(node) is not Symbol
        ]
        # One build makes them all, because a profile checks its objects when a build ends.
        self._builder.build([*first, root])
        for node, placeholder in stand_ins.values():
            if not _is_code(node):
                _fill(placeholder, _unwrapped(node, causes), self._builder.build)
        return self._builder.build(root)

    def _walk(self, root: Any, parts: Callable[[Any], list[Any]]) -> Iterator[Any]:
        """Yield each node once, in pickle's order."""
        seen, pending = set(), [root]
        while pending:
            if type(node := pending.pop()) not in ATOMS and id(node) not in seen:
                seen.add(id(node))
                yield node
                pending += reversed(parts(node))

    def _references(self, node: Any) -> list[Any]:
        if id(node) in self._done or (type(node) is Symbol and self._is_by_name(node)):
            return []
        return [each for each in references(node) if type(each) not in ATOMS]

    def _parts(self, causes: dict[int, _Cause], node: Any) -> list[Any]:
        """Return what is built for a node. Nothing is, of code that becomes a placeholder."""
        return [] if id(node) in causes and _is_code(node) else self._references(node)

    def _is_by_name(self, node: Symbol) -> bool:
        return node.name is not None and (not node.definition or self._trust.has_class(node.name))

    def _causes(self, root: Any) -> dict[int, _Cause]:
        """Return the cause for each node that cannot be built, or leads to such a node."""
        causes: dict[int, _Cause] = {}
        holders: dict[int, list[int]] = defaultdict(list)

        def parts(node: Any) -> list[Any]:
            found = self._references(node)
            if type(node) is Call and node.name == _SHARES_SLOTS:
                found.append(self._slots_of(node))
                holders[id(node)].append(id(found[-1]))
            for part in found:
                holders[id(part)].append(id(node))
            return found

        for node in self._walk(root, parts):
            if id(node) in self._done:
                if cause := self._done[id(node)][1]:
                    causes[id(node)] = cause
            elif failures := [each for each in self._own_failures(node) if each]:
                causes[id(node)] = _Cause(failures)
        pending = list(causes)
        while pending:
            for holder in holders.get(key := pending.pop(), ()):
                if holder not in causes:
                    causes[holder] = _Cause()
                    pending.append(holder)
                causes[holder].below.append(causes[key])
        return causes

    def _slots_of(self, node: Call) -> list[Any]:
        with malformed(self._loader.url, "a store's record"):
            return self._slots[self._loader.view(node.args[0])["store"]]

    def _own_failures(self, node: Any) -> Iterator[str | Exception | None]:
        if type(node) is Symbol and node.name is not None:
            if self._is_by_name(node):
                yield self._failure(node.name, [node.module])
            elif self._trust.missing([node.name]):
                yield node.name
        elif type(node) is Call:
            if _is_code_object(node) and not self._trust.missing([node.callee.definition.name]):
                here = cloudpickle.cloudpickle._code_reduce(_name.__code__)[1]
                # A plain pickle does not say which Python wrote it, but its arguments may.
                if (version := self._contents.other_python()) or len(node.args) != len(here):
                    yield OtherPythonError(version)
            elif (number := persistent_id(node)) is not None:
                yield from map(self._failure_in_store, self._contents.names_in_stores([number]))

    def _failure_in_store(self, name: str) -> str | Exception | None:
        """A manifest does not say where a module's name ends, nor what is defined by value."""
        if self._trust.missing([name]):
            return name
        if name.endswith("._make_function") and (version := self._contents.other_python()):
            return OtherPythonError(version)
        if name.startswith("__main__.") and self._trust.everything:
            return None
        steps = name.split(".")
        return self._failure(name, [".".join(steps[:end]) for end in range(1, len(steps))][::-1])

    def _failure(self, name: str, modules: list[str]) -> str | Exception | None:
        """Return why a name cannot be used. Only a name that is trusted gets imported."""
        if name not in self._failures:
            self._failures[name] = self._find(name, modules)
        return self._failures[name]

    def _find(self, name: str, modules: list[str]) -> str | Exception | None:
        if python2.is_old_pickler(name):
            return OtherPythonError(None)
        failure: Exception | None = None
        for module in modules:
            try:  # Asking a profile imports its library, which may be missing.
                if not name.startswith(kinds.PREFIX) and self._trust.missing([name]):
                    return name
                self._trust.check([name], self._loader.url)
                if self._trust.rule(name) is None and self._trust.profile(name) is None:
                    self._trust.resolve(module, name)
                return None
            except (ImportError, UnsupportedVersionError, UntrustedError) as error:
                failure = failure or _without_frames(error)
        return failure

    def _is_kept(self, node: Any, causes: dict[int, _Cause]) -> bool:
        """Whether a node that leads to a placeholder is built all the same."""
        if type(node) is Symbol:
            return node.name is None  # It is whatever its definition becomes.
        if type(node) is not Call:
            return True
        name = self._trust.renamed(node.name or "")
        setters = [setter for setter, _ in node.states if setter is not None]
        if any(id(each) in causes for each in (node.callee, *setters)):
            return False
        if not all(table.kind_info(getattr(setter, "name", None)) for setter in setters):
            return False
        if name not in _FILLED_LATER:
            return name in _CONTAINERS and not setters
        if node.name == _SHARES_SLOTS and id(self._slots_of(node)) in self._done:
            return False  # Trusted code may already hold another view of that memory.
        for arg in node.args:
            if id(arg) in causes or (type(arg) is Symbol and arg.name not in table.ALLOWED):
                return False
        parts = [part for _, state in node.states for part in _values(state)]
        return all(type(part) in (list, dict) for part in parts if id(part) in causes)


def _without_frames(error: Exception) -> Exception:
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error


def _values(state: Any) -> Iterable[Any]:
    return state.values() if type(state) is dict else state if type(state) is tuple else (state,)


def _is_code_object(node: Call) -> bool:
    maker = node.callee.definition if type(node.callee) is Symbol else None
    return maker is not None and _is_code(maker) and maker.args == ("CodeType",)


def _is_code(node: Any) -> bool:
    """Whether a node is a class, a function or bytecode, rather than an object that has parts."""
    if type(node) is not Call:
        return type(node) is Symbol and node.name is not None
    name = node.name or ""
    if is_by_value(name) or python2.is_old_pickler(name):
        return True
    maker = node.callee.definition if type(node.callee) is Symbol else None
    return maker is not None and (maker.name or "").endswith("._builtin_type")


def _class_place(node: Call) -> int | None:
    """Return which argument is the class, for a call that makes instances of many classes."""
    info = table.kind_info(node.name)
    place = info.cls if info else _CLASS_PLACES.get(node.name or "")
    has_class = place is not None and place < len(node.args) and type(node.args[place]) is Symbol
    return place if has_class else None


def _name(node: Any) -> str:
    for _ in range(8):  # A stream may call the result of a call, without end.
        if type(node) is Symbol:
            if node.name is not None:
                return node.name
            node = node.definition
        elif type(node) is not Call:
            break
        elif _is_code(node):
            return _name_of_code(node)
        elif (place := _class_place(node)) is not None:
            node = node.args[place]
        elif (info := table.kind_info(node.name)) and info.type_name:
            return info.type_name
        else:
            node = node.callee
    return "object"


def _name_of_code(node: Call) -> str:
    """cloudpickle puts a class's names in its arguments, and a function's in its state."""
    states = [part for _, state in node.states if type(state) is tuple for part in state]
    names = {"__module__": "", "__qualname__": next(filter(_is_text, node.args), "code")}
    for part in (*states, *node.args):
        for key in names if type(part) is dict else ():
            names[key] = part[key] if _is_text(part.get(key)) else names[key]
    return ".".join(filter(None, names.values()))


def _is_text(value: Any) -> bool:
    return type(value) is str


def _unwrapped(node: Call, causes: dict[int, _Cause]) -> Call:
    """torch pickles a subclass with the recipe for its tensor. Show that tensor instead."""
    if node.name != _TENSOR_SUBCLASS or len(node.args) != 4:
        return node
    make, cls, args, state = node.args
    if type(args) is not tuple or id(make) in causes or id(args) in causes:
        return node
    shown = Call(node.callee, (Call(make, args), cls))
    shown.states = ((None, state),)
    return shown


def _fill(placeholder: Placeholder, node: Call, build: Callable[[Any], Any]) -> None:
    place = _class_place(node)
    args = [build(arg) for number, arg in enumerate(node.args) if number != place]
    placeholder.state = build(node.states[-1][1]) if node.states else None
    if node.name == NAMED_TUPLE and place is not None:
        with suppress(TypeError, IndexError):
            placeholder.state = {**dict(zip(args.pop(0), args)), **placeholder.attributes}
    placeholder.args, placeholder.kwargs = tuple(args), build(node.kwargs or {})
    placeholder.list_items = [build(item) for item in node.items or ()]
    placeholder.dict_items = {build(key): build(value) for key, value in node.pairs or ()}


def _error(cause: _Cause, trust: Trust, url: str, explain: Explain) -> ArchiveError:
    """Return the error for all that a placeholder lacks. One that trust cannot cure comes first."""
    seen, pending, names = {cause}, [cause], []
    while pending:
        cause = pending.pop()
        for failure in cause.failures:
            if not isinstance(failure, str):
                return explain(failure)
            names.append(failure)
        pending += (below := [each for each in cause.below if each not in seen])
        seen.update(below)
    try:
        trust.check(names, url)
    except ArchiveError as error:
        return error
    raise AssertionError("a placeholder has no cause")
