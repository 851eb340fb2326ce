"""Turn an inert graph into objects, in the order in which pickle would have made them.

Invariant: a name on the allow-list or in a profile is served by its rule alone, and a call's result
gets only the items and state that the rule permits. Everything else must be trusted.
"""

from __future__ import annotations

import sys
from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Generator, Iterable
from itertools import islice
from random import Random
from typing import Any

from archiver.checks import RESTORE, require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import NO_VALUE, Rule, set_attributes
from archiver.errors import ArchiveError, RefusedError, printable
from archiver.pickling.load import devices
from archiver.pickling.load.depth import Depth
from archiver.pickling.load.keys import Keys
from archiver.pickling.load.trust import Trust
from archiver.pickling.parse.graph import (
    CONTAINERS,
    IMMUTABLE,
    Call,
    Supplied,
    Symbol,
    is_flat,
)
from archiver.pickling.parse.tally import Tally
from archiver.pickling.profiles.review import Review

_UNBUILT: Any = object()
_LONG = 64
_STATE_PARTS = frozenset({dict, list, bytes, str})
_COPIES = CONTAINERS | {bytes, bytearray, array, deque, Counter, OrderedDict, Random}
"""Results that are large, or as large as an argument, which any number of calls can share."""

_Steps = Generator[Any, Any, Any]
"""Yields the nodes that it needs, and is sent their objects, so deep graphs need no recursion."""


class Builder:
    """Keeps one memo, so that later dumps refer to the objects of earlier ones."""

    def __init__(self, trust: Trust, loader: Loader, tally: Tally, *, copies: bool) -> None:
        """With `copies`, no mutable part of the graph is handed out, so it can be built again."""
        self._trust, self._loader, self._tally = trust, loader, tally
        self._review = Review(loader) if trust.profiles else None
        # The next dump's opcodes could change a checked list or dict that is part of the graph.
        self._copies = copies or bool(trust.profiles)
        self._built: dict[int, Any] = {}
        self._rules: dict[Symbol, Rule | None] = {}
        self._roots: list[Any] = []  # Keeps the nodes alive, so that no id is used twice.
        self._path: list[Any] = []
        """The nodes that are being built, outermost first."""
        self._called_at: dict[int, tuple[int, list[Any]]] = {}
        """For each call that waits for arguments: its place in the path, and those to complete."""
        self._open: dict[int, tuple[Any, deque[Any]]] = {}
        """For each container that is being filled: the object, and what it still lacks."""
        self._depth = Depth(loader.url) if loader.restricted else None
        self._keys = Keys(loader.url) if loader.restricted else None
        self.invoke: Callable[[Any, list[Any], dict[str, Any] | None], Any] | None = None
        """Makes the calls of trusted code, if set. Its last argument is as in `Call.kwargs`."""

    def preset(self, node: Any, value: Any) -> None:
        """Use a value for a node, instead of building that node. The caller keeps it alive."""
        self._built[id(node)] = value

    def build(self, node: Any) -> Any:
        self._roots.append(node)
        built, waiting = self._built, []
        path = self._path = []
        self._called_at, self._open = {}, {}
        while True:
            kind = type(node)
            value = node if kind in IMMUTABLE else built.get(id(node), _UNBUILT)
            if value is _UNBUILT:
                if kind is bytearray or (kind in CONTAINERS and self._is_ready(node)):
                    value = built[id(node)] = kind(node) if self._copies else node
                    if len(node) > _LONG and self._depth:
                        self._depth.add_plain(value)
                elif kind is Call and (build := self._leaf_builder(node)):
                    value = built[id(node)] = self._checked(node, build, self._loader, *node.args)
                else:
                    waiting.append(self._steps(node))
                    path.append(node)
                    value = None
            while waiting:
                try:
                    node = waiting[-1].send(value)
                    break
                except StopIteration as done:
                    waiting.pop()
                    path.pop()
                    value = done.value
            else:
                if self._review:
                    self._review.settle(last=True)
                return value

    def _is_ready(self, container: Any) -> bool:
        """Whether a container needs no building: it holds only atoms, and containers of atoms."""
        is_dict = type(container) is dict
        if is_dict and not IMMUTABLE.issuperset(map(type, container)):
            return False
        for item in container.values() if is_dict else container:
            if type(item) not in IMMUTABLE:
                if self._copies or type(item) not in CONTAINERS or not is_flat(item):
                    return False
                if self._built.setdefault(id(item), item) is not item:
                    return False
        return True

    def _leaf_builder(self, node: Call) -> Callable[..., Any] | None:
        """Fast path for an allowed call with only atoms as arguments, and no state."""
        rule = self._rules.get(node.callee) if type(node.callee) is Symbol else None
        if rule is None or node.states or node.kwargs or node.items or node.pairs:
            return None
        return rule.build if IMMUTABLE.issuperset(map(type, node.args)) else None

    def _steps(self, node: Any) -> _Steps:
        kind = type(node)
        if kind is Call:
            return self._call(node)
        if kind is dict:
            return self._dict(node)
        if kind is list or kind is set:
            return self._mutable(node)
        if kind is tuple or kind is frozenset:
            return self._immutable(node)
        if kind is Symbol:
            return self._symbol(node)
        raise self._malformed(f"it holds a {kind.__name__}, which is not allowed there")

    def _begin(self, node: Any, items: Any) -> tuple[Any, deque[Any]]:
        """Start to fill a container, or go on where a cycle has interrupted that."""
        result, rest = self._open.get(id(node)) or (type(node)(), deque(items))
        self._built[id(node)], self._open[id(node)] = result, (result, rest)
        return result, rest

    def _dict(self, node: dict[Any, Any]) -> _Steps:
        result, rest = self._begin(node, node.items())
        while count := len(rest):
            key, value = rest[0]
            if type(value) in IMMUTABLE and type(key) in IMMUTABLE:
                result[key] = rest.popleft()[1]
                continue
            key = key if type(key) in IMMUTABLE else self._key((yield key), node)
            value = value if type(value) in IMMUTABLE else (yield value)
            if len(rest) == count:
                rest.popleft()
                result[key] = value
                if self._depth and id(result) in self._depth.held:
                    self._depth.put(result, (key, value))
        self._open.pop(id(node), None)
        return result

    def _mutable(self, node: list[Any] | set[Any]) -> _Steps:
        result, rest = self._begin(node, node)
        add = result.append if isinstance(result, list) else result.add
        while count := len(rest):
            item = rest[0] if type(rest[0]) in IMMUTABLE else (yield rest[0])
            if len(rest) == count:
                rest.popleft()
                add(self._key(item, node) if type(node) is set else item)
                if self._depth and id(result) in self._depth.held:
                    self._depth.put(result, (item,))
        self._open.pop(id(node), None)
        return result

    def _key(self, key: Any, container: Any) -> Any:
        if self._keys:
            self._keys.admit(key, container)
        return key

    def _complete_arguments(self, start: int, unfinished: list[Any]) -> _Steps:
        """A cycle has led back to a call. Fill the containers in its arguments before it is made.

        The cycle stays open at the first object on it that exists, or else at its last container.
        """
        containers = []
        for place in range(start + 1, len(self._path) - 1):
            node = self._path[place]
            if type(node) is Call and id(node) in self._built:
                break
            if type(node) in (dict, list, set):
                containers.append(node)
        else:
            if containers:
                self._open.pop(id(containers.pop()), None)
        unfinished += containers  # Shared, since the next item may lead back to the call again.
        while unfinished:
            if id(node := unfinished.pop()) in self._open:
                del self._built[id(node)]
                yield node

    def _immutable(self, node: Any) -> _Steps:
        items = []
        for item in node:
            items.append(item if type(item) in IMMUTABLE else (yield item))
        is_tuple = type(node) is tuple
        result = tuple(items) if is_tuple else frozenset(self._key(item, node) for item in items)
        if self._depth and type(result) is tuple:
            self._depth.add_tuple(result)
        elif self._keys:
            self._keys.note(result)
        # A cycle may have built this node while its items were being built.
        return self._built.setdefault(id(node), result)

    def _symbol(self, node: Symbol) -> _Steps:
        if node.name is None or (node.definition and not self._trust.has_class(node.name)):
            return (yield node.definition)  # Not memoized here: it may refer to itself.
        if rule := self._rule(node):
            if rule.value is NO_VALUE:
                raise self._malformed(f"it uses {node.name} as a value, but may only call it")
            value = rule.value
        else:
            self._trust.check([node.name], self._loader.url)
            value = devices.placed(self._trust.resolve(node.module, node.name), self._loader)
            if self._review:
                self._review.trust(value)
        self._built[id(node)] = value
        return value

    def _rule(self, callee: Any) -> Rule | None:
        if type(callee) is Supplied:
            return callee.rule
        if type(callee) is not Symbol or callee.name is None:
            return None
        if callee not in self._rules:
            rule = self._trust.rule(callee.name)
            if self._review and rule:
                rule = self._review.guarded(self._trust.renamed(callee.name), rule)
            elif self._review and (profile := self._trust.profile(callee.name)):
                rule = profile.rules.rule(self._trust.renamed(callee.name), self._review)
            self._rules[callee] = rule
        return self._rules[callee]

    def _before_trusted_code(self) -> None:
        """Trusted code may use the models and configs that it is given, so finish those now."""
        if self._review:
            self._review.settle()

    def _check_callee(self, callee: Any) -> None:
        """Refuse to call the result of a rule: it could be a real class from the allow-list."""
        while self._rule(callee) is None:
            if type(callee) is Symbol and callee.name is not None:
                return
            inner = callee.definition if type(callee) is Symbol else callee
            if type(inner) is not Call:
                break
            callee = inner.callee
        if self._loader.restricted:
            raise self._malformed("it calls a value that is not a class or a function")

    def _call(self, node: Call) -> _Steps:
        rule = self._rule(node.callee)
        if rule is None:
            self._check_callee(node.callee)
            callee = yield node.callee
        start, unfinished = self._called_at.get(id(node)) or (None, [])
        self._called_at[id(node)] = len(self._path) - 1, unfinished
        if start is not None:
            yield from self._complete_arguments(start, unfinished)
        args, is_leaf = [], True
        for arg in node.args:
            if type(arg) not in IMMUTABLE:
                arg, is_leaf = (yield arg), False
            args.append(arg)
        kwargs = (yield node.kwargs) if node.kwargs else {}
        self._called_at.pop(id(node), None)
        if id(node) in self._built:  # A cycle through the arguments has built it.
            return self._built[id(node)]
        if rule is not None:
            if self._keys and not is_leaf and isinstance(args[0], list | tuple | dict):
                for key in _keys_among(node.name, args[0]):
                    self._keys.admit(key, node)
            obj = self._checked(node, _create, rule, self._loader, node, args)
            if self._depth and not is_leaf:
                if obj is None or obj is args[0]:  # A setter, which a stream can call like this.
                    self._depth.add(args[0], args[1:])
                else:
                    self._depth.add(obj, args)
        else:
            if kwargs or not is_leaf:
                self._before_trusted_code()
            if self.invoke:
                obj = self.invoke(callee, args, None if node.kwargs is None else kwargs)
            elif node.kwargs is None:
                obj = callee(*args)
            else:
                obj = callee.__new__(callee, *args, **kwargs)
            if self._review:
                self._review.trust(obj)
        if self._keys and not is_leaf:
            self._keys.note(obj)
        self._built[id(node)] = obj
        if node.items or node.pairs or node.states:
            obj = yield from self._fill(node, rule, obj)
        return obj

    def _fill(self, node: Call, rule: Rule | None, obj: Any) -> _Steps:
        if node.items:
            items = yield node.items
            if rule is None:
                self._before_trusted_code()
            if hasattr(obj, "extend"):
                obj.extend(items)
            else:
                for item in items:
                    obj.append(item)
            if rule and self._depth:
                self._depth.put(obj, items)
        for key, value in node.pairs or ():
            key = key if type(key) in IMMUTABLE else self._key((yield key), node)
            value = value if type(value) in IMMUTABLE else (yield value)
            if rule is None:
                self._before_trusted_code()
            obj[key] = value
            if rule and self._depth and not (type(key) in IMMUTABLE and type(value) in IMMUTABLE):
                self._depth.put(obj, (key, value))
        for setter, state in node.states:
            state = yield state
            if setter is None and rule is None:
                self._before_trusted_code()
                _set_state(obj, state)
            elif setter is None:
                self._tally.add(_copied_bytes(state))
                obj = self._checked(node, _apply_state, rule, self._loader, obj, state)
                self._built[id(node)] = obj
                if self._depth and rule and rule.set_state is set_attributes:
                    self._depth.add_attributes(obj, state)
                elif self._depth:
                    self._depth.add(obj, state if type(state) is tuple else [state])
            elif setter_rule := self._rule(setter):
                call = Call(setter, ())
                self._checked(call, _create, setter_rule, self._loader, call, [obj, state])
                if self._depth:
                    self._depth.add(obj, [state])
            else:
                self._check_callee(setter)
                function = yield setter
                self._before_trusted_code()
                function(obj, state)
        return obj

    def _checked(self, node: Call, function: Callable[..., Any], *args: Any) -> Any:
        try:
            result = function(*args)
        except (ArchiveError, ImportError, MemoryError):
            raise
        except Exception as error:
            name = node.name or "an array"
            raise self._malformed(f"the check of {name} refuses it ({error})") from error
        if type(result) in _COPIES and not getattr(node.callee, "takes_id", False):
            self._tally.add(sys.getsizeof(result))
        return result

    def _malformed(self, cause: str) -> RefusedError:
        remedy = (
            "If you trust the writer, pass trusted=True." if self._loader.restricted else RESTORE
        )
        return RefusedError(
            f"{self._loader.url}: the pickle stream cannot be loaded as data: "
            f"{printable(cause, 400)}.{self._loader.version_note()} {remedy}"
        )


def _create(rule: Rule, loader: Loader, node: Call, args: list[Any]) -> Any:
    if rule.build is None or node.kwargs:
        raise ValueError("it may not be called")
    require(rule.items or not node.items, "it takes no items")
    require(rule.pairs or not node.pairs, "it takes no entries")
    if len(node.states) > 1:  # What one state has made may be checked and used before the next.
        require(sum(setter is None for setter, _ in node.states) < 2, "its state is set twice")
    return rule.build(loader, *args)


def _keys_among(name: str | None, items: Any) -> Iterable[Any]:
    """Return what a call may hash, of the items in its first argument."""
    if name in ("builtins.dict", "collections.OrderedDict") and not isinstance(items, dict):
        return [key for pair in items if isinstance(pair, Iterable) for key in islice(pair, 1)]
    is_sequence = name in ("builtins.tuple", "builtins.list", "collections.deque")
    return () if is_sequence or IMMUTABLE.issuperset(map(type, items)) else items


def _copied_bytes(state: Any) -> int:
    """Return the size of what a rule copies out of a state: attributes, or an array's items."""
    size = 0
    for part in state[:8] if type(state) is tuple else (state,):
        if type(part) in _STATE_PARTS:
            size += part.__sizeof__()
    return size


def _apply_state(rule: Rule, loader: Loader, obj: Any, state: Any) -> Any:
    if rule.set_state is None:
        raise ValueError("it takes no state")
    return rule.set_state(loader, obj, state)


def _set_state(obj: Any, state: Any) -> None:
    """Do what pickle's BUILD does."""
    if (setter := getattr(obj, "__setstate__", None)) is not None:
        setter(state)
        return
    attributes, slots = state if type(state) is tuple and len(state) == 2 else (state, None)
    for name, value in (attributes or {}).items():
        obj.__dict__[sys.intern(name) if type(name) is str else name] = value
    for name, value in (slots or {}).items():
        setattr(obj, name, value)
