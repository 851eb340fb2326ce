"""Walk an object with cloudpickle, and leave persistent ids in the stream in place of its bulk.

The ids do not come from `Pickler.persistent_id`. That hook is called for every int and string,
which makes a dump of small objects about three times slower. Instead a codec's reducer writes
`kind(id)`, and big bytes, which reach no reducer, are caught on their way out of the pickler.
"""

from __future__ import annotations

import pickle
from typing import Any

from archiver import kinds
from archiver.codecs.core import registry
from archiver.codecs.core.registered import REGISTERED
from archiver.codecs.core.saver import Saver
from archiver.codecs.python import binary
from archiver.names import is_in_main, restore_names
from archiver.pickling.save.classes import is_definition
from archiver.pickling.save.reducers import Reduce, ReducingPickler
from archiver.pickling.save.trial import Verdicts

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


class StreamPickler(ReducingPickler):
    def __init__(self, saver: Saver, protocol: int) -> None:
        self.names: set[str] = set()
        """Every dotted name that the stream uses."""
        self.modules: set[str] = set()
        """The modules behind those names, and behind the objects that codecs took."""
        self.file = StreamFile(saver, self.names)
        self._verdicts = Verdicts(protocol)
        super().__init__(self.file, protocol, self._verdicts.reductions)
        self._saver = saver
        self._in_codec: Any = None
        self._failed: Any = None

    def dump(self, obj: Any) -> None:
        self.file.begin_dump()
        try:
            pickle.Pickler.dump(self, obj)  # Not cloudpickle's, which hides a RecursionError.
        finally:
            self._failed = self._in_codec
            self._reductions.clear()
            restore_names(self)

    def forget(self) -> None:
        """Drop every reference to the dumped objects, without waiting for the collector."""
        self.clear_memo()
        restore_names(self)
        self._reducers.clear()
        self._verdicts.clear()
        self._reductions.clear()
        self._in_codec = self._failed = None

    def reduce_again(self, obj: Any) -> Any:
        """Like `reducer_override` after a failure, but no registered `save=` runs again."""
        if REGISTERED.keys().isdisjoint(type(obj).__mro__):
            return self.reducer_override(obj)
        if obj is self._failed:
            raise TypeError
        return tuple, ()

    def _by_codec(self, cls: type, codec: registry.Reducer, fallback: Reduce) -> Reduce:
        self.modules.update(str(base.__module__) for base in cls.__mro__)
        saver = self._saver

        def by_codec(obj: Any) -> Any:
            self._in_codec = obj
            reduced = codec(obj, saver)
            self._in_codec = None
            return fallback(obj) if reduced is NotImplemented else reduced

        return by_codec

    def _can_define(self, definition: Any) -> bool:
        return self._verdicts.can_define(definition)

    def _note_name(self, module: str, name: str) -> None:
        self.modules.add(module)
        self.names.add(f"{module}.{name}")

    def _reduce_definition(self, obj: Any) -> Any:
        reduced = super()._reduce_definition(obj)
        if is_definition(reduced):
            self.modules.add(str(obj.__module__))
            if is_in_main(obj):
                self.names.add(f"__main__.{obj.__qualname__}")
                return (kinds.main_class, (obj.__qualname__, *reduced[:2]), *reduced[2:])
        return reduced
