"""The sealed load: the C unpickler builds everyday objects directly, with no inert graph.

Invariant: an attempt runs no code of the caller's, and changes nothing but its own new objects. So
it can be thrown away at the first unusual thing, and the graph then loads the stream or refuses
it. `docs/security.md` has the whole argument.
"""

from __future__ import annotations

import collections
import copyreg
import io
import pickle
import sys
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from archiver import kinds
from archiver.codecs.core import rules, table
from archiver.codecs.core.loader import Loader
from archiver.pickling.load import stand_ins
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.stand_ins import StandIns
from archiver.pickling.load.trust import Trust
from archiver.pickling.parse import python2
from archiver.pickling.parse.graph import CONTAINERS, IMMUTABLE, MAIN_CLASS, NAMED_TUPLE
from archiver.pickling.parse.parser import CLASS_MAKERS
from archiver.pickling.parse.recording import Irregular, Notes, Recording, irregular

NOT_LOADED: Any = object()
LEAST_STREAM_BYTES = 8 << 10
"""A shorter stream is as quick through the graph."""

VALUES = frozenset(
    {f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")}
    | {"builtins.complex", "builtins.range", "decimal.Decimal", "fractions.Fraction"}
    | {f"{kinds.PREFIX}numpy_scalar", f"{kinds.PREFIX}path"}
)
"""Their rules take no container, and make a value that no opcode but BUILD can change."""
_HOLDERS = frozenset({"argparse.Namespace", "collections.OrderedDict", "types.SimpleNamespace"})
_FACTORIES = {f"builtins.{cls.__name__}": cls for cls in (dict, float, int, list, set, str)}
_DATA = IMMUTABLE | CONTAINERS
_MOST_DEFAULT_DICTS = 16
"""CPython frees these by recursion, so a long chain of them must not even be made."""
_MOST_SKIPPED_CALLS = 5_000
_MOST_BULK_PER_STREAM_BYTE = 512
"""Bounds the reading that is wasted if a name outside a class's definition is not trusted."""


def load(contents: Contents, trust: Trust, loader: Loader) -> Any:
    """Return an archive's first dump, or `NOT_LOADED` if it must go through the graph."""
    manifest = contents.manifest
    if manifest is None or trust.profiles or loader.stream_size < LEAST_STREAM_BYTES:
        return NOT_LOADED
    if copyreg._inverted_registry:  # type: ignore[attr-defined]
        return NOT_LOADED  # pickle would keep a stand-in in its cache of extension codes.
    if any(store.kind != "numpy" for store in manifest.stores):
        return NOT_LOADED
    has_definitions = MAIN_CLASS in manifest.content.names
    bulk = sum(store.nbytes for store in manifest.stores) if has_definitions else 0
    if bulk > _MOST_BULK_PER_STREAM_BYTE * loader.stream_size:
        return NOT_LOADED
    stream = contents.stream().read()  # This refuses a stream that makes too many objects.
    attempt = _Attempt(trust, loader, range(manifest.content.dumps[0].views_end), has_definitions)
    try:
        if attempt.may_succeed(manifest.content.names) and not contents.names_in_stores(
            attempt.ids
        ):
            return attempt.load(stream)
    except Exception:  # The graph will find the same fault, and report it.
        pass
    finally:
        attempt.close()
    return NOT_LOADED


class _Unpickler(pickle.Unpickler):
    find_class: Any


class _Attempt:
    def __init__(self, trust: Trust, loader: Loader, ids: range, has_definitions: bool) -> None:
        self._trust, self._loader, self.ids = trust, loader, ids
        self._has_definitions, self._met_definition = has_definitions, False
        self._stand_ins = StandIns()
        self._by_name: dict[tuple[str, str], type] = {}
        self._factories: dict[int, type] = {}
        self._named_tuples: dict[int, Any] = {}
        self._fields: dict[type, tuple[str, ...]] = {}
        self._notes = Notes() if loader.restricted else None
        self._blanks: dict[int, tuple[type, list[Any]]] = {}
        """By the id of a trusted class's stand-in: the class, and the stand-in's instances."""
        self._setters: dict[type, Callable[[Any, Any], Any]] = {}
        self._uuids: list[uuid.UUID] = []
        self._counters: list[collections.Counter[Any]] = []
        self._counts: list[Any] = []
        self._locked: list[Any] = []
        """Arrays are read-only until the stream ends, so that SETITEM cannot write to them."""
        self._last_id = -1
        self._default_dicts = self._skipped_calls = 0
        self._skippers: dict[str, type] = {}
        self._nothing: Any = None
        """The result of each call that is skipped."""

    def may_succeed(self, names: Any) -> bool:
        """Look at the manifest's names. They only save a vain attempt, and are not relied on."""
        if not self._has_definitions:
            names = sorted(names, key=table.ALLOWED.__contains__)  # A rule may import its library.
            return all(self._find(*name.rpartition(".")[::2]) for name in names)
        scripts = (name for name in names if name.startswith("__main__."))
        return any(self._find(*name.split(".", 1)) for name in scripts)

    def load(self, stream: bytes) -> Any:
        if self._notes:
            unpickler = _Unpickler(io.BufferedReader(Recording(stream)))
            unpickler.persistent_load = self._notes.taker()  # type: ignore[method-assign]
        else:
            unpickler = _Unpickler(io.BytesIO(stream))
        unpickler.find_class = self._find_class
        root = unpickler.load()
        del unpickler
        others = self._fill_blanks(self._notes) if self._notes else ()
        for cls, blanks in self._blanks.values():
            for blank in blanks:
                stand_ins.set_class(blank, cls)
        for obj, state in others:
            self._setters[type(obj)](obj, state)
        self._fill_counters()
        if self._has_definitions is not self._met_definition:
            raise Irregular
        if not all(hasattr(each, "int") for each in self._uuids):
            raise Irregular
        self._by_name, self._skippers, self._nothing = {}, {}, None
        if not self._stand_ins.are_unused():
            raise Irregular
        return root

    def close(self) -> None:
        """Unlock the arrays, and drop every reference to the objects."""
        self._stand_ins.close()
        for array in self._locked:
            array.setflags(True)
        vars(self).clear()

    # Names

    def _find_class(self, module: str, name: str) -> type:
        return self._find(module, name) or self._skipping(f"{module}.{name}")

    def _find(self, module: str, name: str) -> type | None:
        """Return the stand-in that builds what a name means, if there can be one."""
        if (module, name) not in self._by_name:
            dotted = f"{module}.{name}"
            renamed = self._trust.renamed(dotted)
            if dotted in table.ALLOWED or renamed in table.ALLOWED:
                found = self._allowed(dotted) if renamed == dotted else irregular()
            else:
                found = self._trusted(self._trust.imported(module, dotted))
            if found is None:
                return None
            self._by_name[module, name] = found
        return self._by_name[module, name]

    def _allowed(self, name: str) -> type | None:
        add, rule_for = self._stand_ins.add, cast(Any, rules.rule_for)
        if name in VALUES:
            return add(partial(rule_for(name).build, self._loader))
        if name in _HOLDERS:
            return self._holder(rule_for(name))
        if name in _FACTORIES:
            self._factories[id(stand_in := add())] = _FACTORIES[name]
            return stand_in
        if name == "uuid.UUID":
            self._setters[uuid.UUID] = partial(self._set_uuid, rule_for(name))
            return add(new=self._new_uuid)
        if name == f"{kinds.PREFIX}numpy_array":
            return add(partial(self._array, rule_for(name).build))
        if name == f"{kinds.PREFIX}zoneinfo":
            return add(partial(self._zone, rule_for(name).build))
        calls: dict[str, Callable[..., Any]] = {
            MAIN_CLASS: self._main_class,
            NAMED_TUPLE: self._named_tuple,
            "collections.Counter": self._counter,
            "collections.defaultdict": self._default_dict,
        }
        return add(calls[name]) if name in calls else None

    def _trusted(self, cls: Any) -> type | None:
        if stand_ins.is_plain_enum(cls):
            members = cls._value2member_map_
            return self._stand_ins.add(lambda value: members[rules.expect(value, int, str)])
        if stand_ins.is_plain_named_tuple(cls):
            self._named_tuples[id(stand_in := self._stand_ins.add())] = cls
            return stand_in
        if not stand_ins.is_plain_class(cls):
            return None
        stand_in, blanks = self._stand_ins.add_with_blanks(stand_ins.hashes_by_identity(cls))
        self._blanks[id(stand_in)] = cls, blanks
        return stand_in

    # The allow-list's values that need more than their rule

    def _holder(self, rule: Any) -> type:
        self._setters[rule.value] = partial(rule.set_state, self._loader)
        make = partial(rule.build, self._loader)
        return self._stand_ins.add(lambda: make(), lambda _: make())

    def _array(self, build: Any, number: Any) -> Any:
        if type(number) is not int or number <= self._last_id:
            raise Irregular
        if self._last_id < 0:
            self._loader.fetch(self.ids)
        self._last_id = number
        array = build(self._loader, number)
        if array.flags.writeable:
            self._locked.append(array)
            array.setflags(False)
        return array

    def _zone(self, build: Any, key: Any, is_cached: Any) -> Any:
        return build(self._loader, key, rules.expect(is_cached, bool, int))

    def _named_tuple(self, stand_in: Any, fields: Any, *items: Any) -> Any:
        """Neither these arguments nor the result are measured, so no item may hold other keys."""
        cls = self._named_tuples[id(stand_in)]
        if fields is not self._fields.get(cls, NOT_LOADED):
            if not {str}.issuperset(map(type, rules.expect(fields, tuple))):
                raise Irregular  # Comparing an array takes time for each item that it declares.
            if fields != cls._fields:
                raise Irregular
            self._fields[cls] = fields
        if len(items) != len(fields):
            raise Irregular
        for item in items:
            if isinstance(item, (tuple, frozenset)):
                raise Irregular
        return tuple.__new__(cls, items)

    def _default_dict(self, *factory: Any) -> Any:
        self._default_dicts += 1
        if self._default_dicts > _MOST_DEFAULT_DICTS:
            raise Irregular
        return collections.defaultdict(self._factories[id(*factory)] if factory else None)

    def _counter(self, counts: Any) -> Any:
        self._counts.append(rules.expect(counts, dict))
        self._counters.append(collections.Counter())
        return self._counters[-1]

    def _fill_counters(self) -> None:
        if any(self._counters) or not stand_ins.are_unshared(self._counts):
            raise Irregular
        for counter, counts in zip(self._counters, self._counts):
            if not IMMUTABLE.issuperset(map(type, counts.values())):
                raise Irregular
            counter.update(counts)

    def _new_uuid(self, stand_in: type) -> uuid.UUID:
        """Without its number it cannot be hashed, so it is in no set when it gets one."""
        self._uuids.append(blank := object.__new__(uuid.UUID))
        return blank

    def _set_uuid(self, rule: Any, blank: uuid.UUID, state: Any) -> None:
        rules.expect(state.get("is_safe"), int, type(None))  # Its rule would compare any object.
        made = rule.set_state(self._loader, blank, state)
        object.__setattr__(blank, "int", made.int)
        object.__setattr__(blank, "is_safe", made.is_safe)

    # States

    def _fill_blanks(self, notes: Notes) -> list[tuple[Any, Any]]:
        """Give the trusted classes' instances their states. Return the other objects and states."""
        objects, states = notes.finish()
        if (nothing := self._nothing) is not None:
            states = [state for obj, state in zip(objects, states) if obj is not nothing]
            objects = [obj for obj in objects if obj is not nothing]
        if not ({dict}.issuperset(map(type, states)) and stand_ins.are_unshared(states)):
            raise Irregular
        blanks, intern, others = self._blanks, sys.intern, {}
        for obj, state in zip(objects, states):
            if id(type(obj)) in blanks:
                if attributes := obj.__dict__:
                    raise Irregular
                for name in state:
                    attributes[intern(name)] = state[name]
            elif type(obj) in self._setters and id(obj) not in others:
                others[id(obj)] = obj, state
            else:
                raise Irregular
        return [*others.values()]

    # The definitions of a script's classes, which are skipped where the classes are known

    def _main_class(self, name: Any, make: Any, arguments: Any) -> type:
        self._count_skipped(name, make, rules.expect(arguments, tuple))
        self._met_definition = True
        name = rules.expect(name, str)
        found = self._trust.has_class(f"__main__.{name}") and self._find("__main__", name)
        return found or self._skipping("")

    def _skipping(self, name: str) -> type:
        """Return a stand-in that takes what an inert symbol takes, and keeps none of it."""
        if not self._has_definitions or name.startswith("copyreg.") or python2.is_type_helper(name):
            raise Irregular
        if self._nothing is None:
            ignoring = dict.fromkeys(("__setstate__", "__setitem__", "append", "extend"), _ignore)
            calling = staticmethod(partial(self._skip_call, ""))
            self._nothing = object.__new__(self._stand_ins.add(__call__=calling, **ignoring))
        if name not in self._skippers:
            self._count_skipped()
            call = partial(self._skip_call, name)
            self._skippers[name] = self._stand_ins.add(call, lambda _, *args: self._skip(*args))
        return self._skippers[name]

    def _skip_call(self, name: str, *arguments: Any) -> Any:
        makes_class = name.rpartition(".")[2] in CLASS_MAKERS
        if not arguments and (makes_class or name.startswith(kinds.PREFIX)):
            raise Irregular
        if len(arguments) == 2:  # It may set the state of an object that is not skipped.
            first = arguments[0]
            if not (type(first) in _DATA or first is self._nothing or isinstance(first, type)):
                raise Irregular
        nothing = self._skip(*arguments)
        return self._skipping("") if makes_class else nothing

    def _skip(self, *arguments: Any) -> Any:
        self._count_skipped(*arguments)
        return self._nothing

    def _count_skipped(self, *arguments: Any) -> None:
        self._skipped_calls += 1
        if self._skipped_calls > _MOST_SKIPPED_CALLS:
            raise Irregular
        if self._notes:
            self._notes.check_arguments(arguments)


def _ignore(*arguments: Any) -> None:
    pass
