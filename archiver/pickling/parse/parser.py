"""Read a pickle stream into an inert graph.

The stream's opcodes never touch a real class or object, nothing is imported, and plain data still
comes out at the C unpickler's speed.
"""

from __future__ import annotations

import _compat_pickle
import copyreg
import io
import pickle
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any

from archiver import kinds
from archiver.codecs.core import table
from archiver.pickling.parse import old_names, python2, screening
from archiver.pickling.parse.graph import MAIN_CLASS, Call, Symbol
from archiver.pickling.parse.nesting import MEASURED, MEASURED_OPCODES, Nesting
from archiver.pickling.parse.tally import CLASS_BYTES, Tally, bytes_for, tally_of

CLASS_MAKERS = {"_make_skeleton_class", "_make_skeleton_enum", "_builtin_type", "getattr", "type"}
"""Functions that may return a class. NEWOBJ takes only a real type, so they return a Symbol."""
_BUILTIN_TYPE = "cloudpickle.cloudpickle._builtin_type"
_IDIOMS = {"builtins.getattr", "copyreg._reconstructor", "copyreg.__newobj__", _BUILTIN_TYPE}
"""Names that are needed only if their call is not one that `Parser` rewrites."""

_SLOW_OPCODE_BYTES = 64
"""The least that an opcode counts for in the slow unpickler, so that a refusal comes soon."""

RawReader = Callable[["Parser", Any], Call]
"""Reads the raw bytes that follow an object's state, and returns the call that they stand for."""


class RawDataAhead(Exception):
    """An unpickler that reads ahead has met a class with raw data, and must start again."""


def is_old_protocol(stream: IO[bytes]) -> bool:
    """Whether the next pickle may use Python 2's names."""
    start = stream.read(2)
    stream.seek(-len(start), io.SEEK_CUR)
    return start[:1] != b"\x80" or start < b"\x80\x03"


class _AwaitsRawData(Call):
    __slots__ = ()

    def __setstate__(self, state: Any) -> None:
        call = self.callee.read_raw(state)
        for field in Call.__slots__[1:]:  # In place: the stack and the memo hold this object.
            setattr(self, field, getattr(call, field))
        self.__class__ = Call  # type: ignore[assignment]


def _record_new(cls: Symbol, /, *args: Any, **kwargs: Any) -> Call:
    return Call(cls, args, kwargs)


def _refuse_state(state: Any) -> None:
    raise pickle.UnpicklingError("it sets the state of a class or a function")


def _await_raw_data(cls: Symbol, /, *args: Any) -> Call:
    return _AwaitsRawData(cls, args)


class Parser:
    """Reads the dumps of one stream in turn."""

    in_python = False
    """Whether to use the slow unpickler. It alone can leave a string of Python 2 as bytes."""

    def __init__(
        self,
        file: IO[bytes],
        *,
        python2_names: bool = False,
        plain_url: str = "",
        raw_readers: Mapping[str, RawReader] | None = None,
    ) -> None:
        self.file, self.url = file, plain_url
        """The URL is set for a plain file only."""
        self._raw_readers = raw_readers or {}
        """By the names of the classes whose state is followed by bytes that are not opcodes."""
        self.names: set[str] = set()
        """All that the stream has named so far, also where nothing refers to the result."""
        self.persistent_ids: list[Any] = []
        self.has_symbols = False
        self._python2_names = python2_names
        self._symbols: dict[tuple[str, str], Symbol] = {}
        self._maybe_setters: list[tuple[weakref.ref[Call], Symbol | Call, Call, Any]] = []
        self._raw_states: list[Call] = []
        self.has_raw_data = False
        self.files_beside: set[str] = set()
        """The other files that the raw readers have used for this dump."""
        self._nesting = Nesting(on_slow=self._quick_to_hash)
        self.tally = tally_of(file)
        self._unpickler: Any = self._new_unpickler()

    def _new_unpickler(self, nested: IO[bytes] | None = None) -> Any:
        # The C unpickler takes a registered extension code from a cache of real objects.
        has_codes = copyreg._inverted_registry or copyreg._extension_cache  # type: ignore[attr-defined]
        # The slow one takes from the file only what it has used, and so stops at raw data.
        is_slow = has_codes or self.in_python or (self.has_raw_data and nested is None)
        unpickler = (_SlowUnpickler if is_slow else _FastUnpickler)(nested or self.file, self.tally)
        unpickler.measure = self._nesting.add
        unpickler.symbol, unpickler.supply = self._symbol, self.persistent_load
        return unpickler

    @property
    def checks_lengths(self) -> bool:
        """Whether a damaged length is noticed before memory is taken for it."""
        return type(self._unpickler) is _FastUnpickler

    def _quick_to_hash(self, value: Any) -> Any:
        """Put each inner tuple or frozenset in a call of its type, which is hashed by address."""

        def hidden(item: Any) -> Call:
            return Call(self._symbol("builtins", type(item).__name__), (item,))

        return type(value)(hidden(item) if type(item) in MEASURED else item for item in value)

    def persistent_load(self, reference: Any) -> Any:
        """Return the node for a persistent id of pickle's own kind, which foreign formats use."""
        raise pickle.UnpicklingError("it refers to data that the program which wrote it kept apart")

    def parse_nested(self, file: IO[bytes] | None = None) -> Any:
        """Read a pickle with a memo and a protocol of its own, by default from this file."""
        file, outer = file or self.file, self._python2_names
        self._python2_names = is_old_protocol(file)
        try:
            return self._new_unpickler(file).load()
        finally:
            self._python2_names = outer

    def _load(self) -> Any:
        start = self.file.tell()
        while True:
            self.files_beside.clear()
            try:
                return self._unpickler.load()
            except RawDataAhead:
                self.has_raw_data = True
                self._unpickler = self._new_unpickler()
            except UnicodeDecodeError:
                if self.in_python or not self._python2_names:
                    raise
                self.in_python, memo = True, self._unpickler.memo.copy()
                self._unpickler = self._new_unpickler()
                self._unpickler.memo = memo
            self.file.seek(start)
            self._maybe_setters.clear()

    def parse(self) -> Any:
        root = self._load()
        while self._raw_states:
            call = self._raw_states.pop()
            call.states = tuple(
                (setter, python2.with_raw_state(call.callee.name, state))
                for setter, state in call.states
            )
        # A reducer's state setter appears as `setter(obj, state)`, with its result thrown away.
        for result, setter, target, state in self._maybe_setters:
            if result() is None:
                target.add_state(setter, state)
        self._maybe_setters.clear()
        return root

    def close(self) -> None:
        """Free the memo now: symbols are classes, which only the cycle collector frees."""
        self._unpickler, self._nesting = None, Nesting()

    def kind(self, name: str) -> Symbol:
        """Return one of our kinds, for a foreign value that an archive would spell with it."""
        return self._symbol(kinds.__name__, name)

    def _symbol(self, module: str, name: str) -> Symbol:
        if self._python2_names:
            module, name = _compat_pickle.NAME_MAPPING.get(
                (module, name), (_compat_pickle.IMPORT_MAPPING.get(module, module), name)
            )
        module, name = old_names.present(module, name)
        if (module, name) not in self._symbols:
            dotted = f"{module}.{name}"
            symbol = self._new_symbol(module, dotted, None)
            if dotted in self._raw_readers:
                if not self.has_raw_data:
                    raise RawDataAhead
                symbol.__new__ = _await_raw_data  # type: ignore[assignment, method-assign]
                symbol.read_raw = staticmethod(partial(self._raw_readers[dotted], self))  # type: ignore[attr-defined]
            elif dotted not in _IDIOMS and not python2.is_type_helper(dotted):
                self.names.add(dotted)
            self._symbols[module, name] = symbol
        return self._symbols[module, name]

    def _new_symbol(self, module: str, name: str | None, definition: Call | None) -> Symbol:
        self.has_symbols = True
        self.tally.add(CLASS_BYTES)
        fields: dict[str, Any] = {"module": module, "name": name, "definition": definition}
        fields |= {"on_call": self.call, "in_plain_file": bool(self.url)}
        fields |= {"note_setter": self._note_setter}
        fields |= {"takes_id": bool((info := table.kind_info(name)) and info.view)}
        return Symbol(
            "Symbol", (), {**fields, "__new__": _record_new, "__setstate__": _refuse_state}
        )

    def call(self, callee: Symbol, args: tuple[Any, ...]) -> Any:
        if callee.takes_id:
            self.persistent_ids.append(args[0])
            return Call(callee, args)
        name = callee.name or ""
        if name == MAIN_CLASS:
            qualified_name, make, make_args = args
            if type(qualified_name) is not str or type(make_args) is not tuple:
                raise ValueError("a class of __main__ is malformed")
            self.names.add(name := f"__main__.{qualified_name}")
            return self._new_symbol("__main__", name, Call(make, make_args))
        if name == _BUILTIN_TYPE and args == ("SimpleNamespace",):
            return self._symbol("types", "SimpleNamespace")
        if name in _IDIOMS:
            if (rewritten := _rewrite_idiom(name, args)) is not None:
                return rewritten
            self.names.add(name)
        elif python2.is_type_helper(name):
            if builtin := python2.builtin_type(args):
                return self._symbol("builtins", builtin)
            self.names.add(name)
        call = Call(callee, args)
        if self._python2_names:
            call.args = python2.with_raw_arguments(name, args)
            if name in python2.RAW_STATES:
                self._raw_states.append(call)
        if name.rpartition(".")[2] in CLASS_MAKERS:
            return self._new_symbol("", None, call)
        if len(args) == 2:
            self._note_setter(call)
        return call

    def _note_setter(self, call: Call) -> None:
        """Remember a call of two arguments, which may be `setter(obj, state)`."""
        first, state = call.args
        target = first.definition if type(first) is Symbol else first
        if type(target) is Call:
            self._maybe_setters.append((weakref.ref(call), call.callee, target, state))


def _rewrite_idiom(name: str, args: tuple[Any, ...]) -> Any:
    """Return the node that a call of one of `_IDIOMS` amounts to, or None if it is unusual."""
    first, *rest = args
    if type(first) is not Symbol:
        return None
    if name == "copyreg.__newobj__":
        return Call(first, tuple(rest), {})
    if name == "copyreg._reconstructor":
        base, state = rest
        is_plain = type(base) is Symbol and base.name == "builtins.object" and state is None
        return first.__new__(first) if is_plain else None  # type: ignore[call-overload]
    return first if first.name == "zoneinfo.ZoneInfo" and rest == ["_unpickle"] else None


class _Inert:
    symbol: Callable[[str, str], Symbol]
    supply: Callable[[Any], Any]
    measure: Callable[[Any], Any]

    def find_class(self, module: str, name: str) -> Symbol:
        return self.symbol(module, name)


class _FastUnpickler(_Inert, pickle.Unpickler):
    _announced = False

    def __init__(self, file: IO[bytes], tally: Tally) -> None:
        super().__init__(screening.screened(file, tally))

    def persistent_load(self, reference: Any) -> Any:
        if self._announced:
            self._announced = False
        elif type(reference) in MEASURED:
            is_flat = MEASURED.isdisjoint(map(type, reference))
            return reference if is_flat else self.measure(reference)
        elif reference is screening.ANNOUNCEMENT:
            self._announced = True
            return None
        return self.supply(reference)


def _measured(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_and_measure(unpickler: Any) -> None:
        load(unpickler)
        unpickler.stack[-1] = unpickler.measure(unpickler.stack[-1])

    return load_and_measure


def _counted(tally: Tally, code: int, load: Callable[[Any], None]) -> Callable[[Any], None]:
    size = max(bytes_for(bytes([code])), _SLOW_OPCODE_BYTES)

    def count_and_load(unpickler: Any) -> None:
        tally.add(size)
        load(unpickler)

    return count_and_load


class _SlowUnpickler(_Inert, pickle._Unpickler):
    def __init__(self, file: IO[bytes], tally: Tally) -> None:
        super().__init__(file)
        if tally.share:
            counted = {code: _counted(tally, code, load) for code, load in self.dispatch.items()}
            vars(self)["dispatch"] = counted

    def persistent_load(self, reference: Any) -> Any:
        return self.supply(reference)

    def get_extension(self, code: int) -> None:
        self.append(self.symbol(*copyreg._inverted_registry[code]))  # type: ignore[attr-defined]

    def _decode_string(self, value: bytes) -> str | bytes:
        return python2.text_or_bytes(value)

    def _load_bytearray8(self) -> None:
        """pickle's own takes the memory before it knows that the bytes are there."""
        read = self.read  # type: ignore[attr-defined]
        self.append(bytearray(read(int.from_bytes(read(8), "little"))))  # type: ignore[attr-defined]

    dispatch = {
        **pickle._Unpickler.dispatch,
        **{code: _measured(pickle._Unpickler.dispatch[code]) for code in MEASURED_OPCODES},
        pickle.BYTEARRAY8[0]: _load_bytearray8,
    }
