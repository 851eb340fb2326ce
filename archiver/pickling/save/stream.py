"""Walk an object with cloudpickle, and leave persistent ids in the stream in place of its bulk.

The ids do not come from `Pickler.persistent_id`. That hook is called for every int and string,
which makes a dump of small objects about three times slower. Instead a codec's reducer writes
`kind(id)`, and big bytes, which reach no reducer, are caught on their way out of the pickler.
"""

from __future__ import annotations

import copyreg
import io
import pickle
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import cloudpickle

from archiver import kinds
from archiver.codecs.core import registry, table
from archiver.codecs.core.registered import REGISTERED
from archiver.codecs.core.saver import Saver
from archiver.codecs.python import binary
from archiver.names import find_in_main, is_private, module_of, restore_names, use_public_name

_FRAME_HEADER_BYTES = 9
_SHORTEST_HEADER_BYTES = 5
_BULK_OPCODES = (
    (pickle.BINBYTES, 4, "bytes"),
    (pickle.BINBYTES8, 8, "bytes"),
    (pickle.BYTEARRAY8, 8, "bytearray"),
)


class StreamFile:
    """The file that the pickler writes to.

    CPython hands over a payload of 64 KiB or more in a write of its own, as the very object,
    after a write that ends with its opcode and length outside of any frame. Such a payload
    becomes a store. If a pickler did not do so, its bytes would merely stay in the stream.
    """

    def __init__(self, saver: Saver, names: set[str]) -> None:
        self.data = bytearray()
        self._saver, self._names = saver, names
        self._header = b""
        self._at_start = True

    def begin_dump(self) -> None:
        self._header, self._at_start = b"", True

    def write(self, data: Any) -> None:
        if self._header:
            self._write_payload(data)
            return
        start = 2 if self._at_start else 0  # PROTO and its argument precede the first frame.
        if data[start : start + 1] == pickle.FRAME:
            frame_start = start + _FRAME_HEADER_BYTES
            start = frame_start + int.from_bytes(data[start + 1 : frame_start], "little")
        if len(data) - start >= _SHORTEST_HEADER_BYTES:
            self._header = bytes(data[start:])
        self._at_start = False
        self.data += data

    def _write_payload(self, payload: Any) -> None:
        header, self._header = self._header, b""
        view = payload.raw() if type(payload) is pickle.PickleBuffer else memoryview(payload)
        for opcode, width, kind in _BULK_OPCODES if len(view) >= self._saver.min_bytes else ():
            if len(view) < 256**width and header.endswith(
                opcode + len(view).to_bytes(width, "little")
            ):
                number = binary.save(kind, view, self._saver).to_bytes(4, "little")
                # GLOBAL is not memoized, so the pickler's memo indices still hold.
                call = pickle.GLOBAL + f"{kinds.__name__}\n{kind}\n".encode()
                call += pickle.BININT + number + pickle.TUPLE1 + pickle.REDUCE
                self.data[-1 - width :] = call
                self._names.add(kinds.PREFIX + kind)
                return
        self.data += view


class StreamPickler(cloudpickle.Pickler):
    def __init__(self, saver: Saver, protocol: int) -> None:
        self.names: set[str] = set()
        """Every dotted name that the stream uses."""
        self.modules: set[str] = set()
        """The modules behind those names, and behind the objects that codecs took."""
        self.file = StreamFile(saver, self.names)
        super().__init__(self.file, protocol)
        self._saver = saver
        self._in_codec: Any = None
        self._failed: Any = None
        self._reducers: dict[type, Callable[[Any], Any]] = {}

    def dump(self, obj: Any) -> None:
        self.file.begin_dump()
        try:
            pickle.Pickler.dump(self, obj)  # Not cloudpickle's, which hides a RecursionError.
        finally:
            self._failed = self._in_codec
            restore_names(self)

    def forget(self) -> None:
        """Drop every reference to the dumped objects, without waiting for the collector."""
        self.clear_memo()
        restore_names(self)
        self._reducers.clear()
        self._in_codec = self._failed = None

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        reducer = self._reducers.get(cls)
        if reducer is None:
            reducer = self._reducers[cls] = self._choose_reducer(cls)
        return reducer(obj)

    def reduce_again(self, obj: Any) -> Any:
        """Like `reducer_override` after a failure, but no registered `save=` runs again."""
        if REGISTERED.keys().isdisjoint(type(obj).__mro__):
            return self.reducer_override(obj)
        if obj is self._failed:
            raise TypeError
        return tuple, ()

    def _choose_reducer(self, cls: type) -> Callable[[Any], Any]:
        if issubclass(cls, type) or cls is types.FunctionType:
            return self._reduce_definition
        if cls is types.MethodType:
            return _reduce_method
        if cls is io.TextIOWrapper:
            return _reduce_text_file
        fallback = partial(self._reduce_ordinary, self.dispatch_table.get(cls))
        package = str(cls.__module__).partition(".")[0]
        codec = registry.reducer(cls)
        names_itself = codec is None and cls.__reduce__ is object.__reduce__
        if names_itself and is_private(module_of(cls), cls.__qualname__):
            return _refuse_our_own
        if codec is None or (
            cls in copyreg.dispatch_table and package not in table.REDUCER_MODULES
        ):
            return fallback
        self.modules.update(str(base.__module__) for base in cls.__mro__)
        saver = self._saver

        def by_codec(obj: Any) -> Any:
            self._in_codec = obj
            reduced = codec(obj, saver)
            self._in_codec = None
            return fallback(obj) if reduced is NotImplemented else reduced

        return by_codec

    def _reduce_ordinary(self, registered: Callable[[Any], Any] | None, obj: Any) -> Any:
        reduced = registered(obj) if registered else obj.__reduce_ex__(self.proto)
        if isinstance(reduced, str):
            self._record(obj, reduced)
        return reduced

    def _reduce_definition(self, obj: Any) -> Any:
        # cloudpickle takes SimpleNamespace for one of the interpreter's types that have no name.
        reduced = NotImplemented if obj is types.SimpleNamespace else super().reducer_override(obj)
        if reduced is NotImplemented:
            use_public_name(obj, self)
            self._record(obj, obj.__qualname__)
        elif isinstance(obj, type):
            self.modules.add(str(obj.__module__))
            _drop_private_slots(obj, reduced)
            if obj.__module__ == "__main__" and find_in_main(obj.__qualname__) is obj:
                self.names.add(f"__main__.{obj.__qualname__}")
                return (kinds.main_class, (obj.__qualname__, *reduced[:2]), *reduced[2:])
        return reduced

    def _record(self, obj: Any, name: str) -> None:
        module = pickle.whichmodule(obj, name)  # type: ignore[attr-defined]
        if is_private(module, name):
            _refuse_our_own(obj)
        self.modules.add(module)
        self.names.add(f"{module}.{name}")


def _drop_private_slots(cls: type, reduced: tuple[Any, ...]) -> None:
    """cloudpickle leaves out a class's slots by their names, and so misses a mangled `__name`.

    The stream would look that one up in the rebuilt class, which has no slots.
    """
    members = reduced[2][0] if len(reduced) > 2 and reduced[2] else {}
    for name, member in list(members.items()):
        if type(member) is types.MemberDescriptorType and member.__objclass__ is cls:
            del members[name]


def _reduce_method(method: Any) -> Any:
    owner, name = method.__self__, getattr(method.__func__, "__name__", "")
    if isinstance(owner, type) and getattr(owner, name, None) == method:
        by_name = cloudpickle.cloudpickle._should_pickle_by_reference(owner)
        if by_name:  # The function of a classmethod has no name of its own to go by.
            return getattr, (owner, name)
    return kinds.method, (method.__func__, owner)


def _refuse_our_own(obj: Any) -> NoReturn:
    """Such an object may also hold credentials, or a signing key."""
    raise TypeError("it is a working part of archiver, which a later release may not have")


def _reduce_text_file(file: Any) -> Any:
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name):
            return getattr, (sys, name)
    # cloudpickle would quietly turn it into a StringIO.
    raise TypeError("an open file cannot be saved")
