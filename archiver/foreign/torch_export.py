"""Write the zip of `torch.save`, with only what `torch.load(weights_only=True)` accepts.

torch is not used, because `torch.save` needs every tensor in memory. The pickle is assembled from
opcodes, since a pickler could name torch's functions only by importing them.
"""

from __future__ import annotations

import operator
import pickle
import struct
import zipfile
from collections.abc import Hashable, Iterable
from typing import IO, Any

import numpy as np

from archiver.codecs.core import table
from archiver.codecs.numpy.unloaded import Unloaded
from archiver.errors import UsageError, printable, shown
from archiver.foreign.arrays.safetensors_files import write_items
from archiver.foreign.flattening import dense_array, flat_arrays
from archiver.foreign.in_memory import MAX_DEPTH, cycle_error
from archiver.foreign.notes import counted, note
from archiver.pickling.parse.graph import ATOMS
from archiver.runtime.progress import Meter
from archiver.tree.members import fields_of, module_members
from archiver.tree.node import Node

_FOLDER = "archive"
_ALIGNMENT = 64
"""`torch.load(mmap=True)` maps the tensors in place, so they must be aligned."""
_LOCAL_HEADER_BYTES, _ZIP64_BYTES, _PADDING_ID = 30, 20, b"FB"
_STORAGES = {dtype: name for name, dtype in table.TORCH_STORAGES.items() if "Untyped" not in name}
_DTYPES = {name for name in table.TORCH_DTYPES.split() if not name.startswith("q")}
_FIRST_MEMO = 8
_SHORT = 64
"""Longer text and bytes are written once, however often they occur."""


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _call(module: str, name: str, *args: bytes) -> bytes:
    return _name(module, name) + _tuple(args) + pickle.REDUCE


def _filled(mapping: bytes, pairs: Iterable[bytes]) -> bytes:
    return mapping + pickle.MARK + b"".join(pairs) + pickle.SETITEMS


def _atom(value: Any) -> bytes:
    """Return the opcodes of a plain value. They use memo entries below `_FIRST_MEMO`."""
    if type(value) is bytes:  # For empty bytes, pickle would call a name that torch refuses.
        return _call("_codecs", "encode", _atom(value.decode("latin-1")), _atom("latin1"))
    if type(value) is bytearray:
        return _call("builtins", "bytearray", _atom(bytes(value)))
    return pickle.dumps(value, 2)[2:-1]


class TorchFile:
    """Checks the object and makes its pickle at once. `write` then streams the tensors."""

    def __init__(self, root: Node) -> None:
        self.arrays: list[Unloaded] = []
        self._memo: dict[Hashable, bytes] = {}
        self._held: list[Any] = []  # Keeps the values alive, so that their ids are not reused.
        self._pickle = pickle.PROTO + b"\2" + self._value(root, 0) + pickle.STOP

    def write(self, file: IO[bytes], meter: Meter) -> None:
        with zipfile.ZipFile(file, "w") as archive:

            def member(name: str) -> IO[bytes]:
                info = zipfile.ZipInfo(f"{_FOLDER}/{name}")
                start = file.tell() + _LOCAL_HEADER_BYTES + len(info.filename) + _ZIP64_BYTES + 4
                padding = -start % _ALIGNMENT
                info.extra = _PADDING_ID + struct.pack("<H", padding) + b"Z" * padding
                return archive.open(info, "w", force_zip64=True)

            records = {"data.pkl": self._pickle, "byteorder": b"little", "version": b"3\n"}
            for name, data in records.items():
                with member(name) as record:
                    record.write(data)
            for number, array in enumerate(self.arrays):
                with member(f"data/{number}") as record:
                    write_items(array, record, meter)
        if count := sum(not array.is_tensor for array in self.arrays):
            note(file.name, f"{counted(count, 'NumPy array')} became tensors.")

    def _value(self, node: Node, depth: int) -> bytes:
        if type(node.raw) in ATOMS and operator.length_hint(node.raw) < _SHORT:
            return self._plain(node.raw, node)
        if (known := self._memo.get(node.identity())) is not None:
            return pickle.LONG_BINGET + known
        if depth > MAX_DEPTH:
            raise cycle_error(printable(node.where))
        code = self._compound(node, depth + 1)
        self._held.append(node.raw)
        number = self._memo[node.identity()] = struct.pack("<I", _FIRST_MEMO + len(self._held))
        return code + pickle.LONG_BINPUT + number

    def _compound(self, node: Node, depth: int) -> bytes:
        kind = node.type.rpartition(".")[2]
        if node.type in ("numpy.generic", "complex", "str", "bytes", "bytearray"):
            return self._plain(node.build(), node)
        if (array := dense_array(node)) is not None:
            return self._tensor(array, node)
        if module_members(node.raw) is not None:
            pairs = (_atom(key) + self._value(leaf, depth) for key, leaf, _ in flat_arrays(node))
            return _filled(_call("collections", "OrderedDict"), pairs)
        if node.is_mapping:
            empty = _call("collections", kind) if kind == "OrderedDict" else pickle.EMPTY_DICT
            pairs = (
                self._value(node.at(item.key), depth) + self._value(node.child(item), depth)
                for item in node.items()
            )
            code = _filled(empty, pairs)
            return _call("collections", kind, code) if kind == "Counter" else code
        if node.is_sequence and (kind in ("list", "tuple", "Size") or fields_of(node.raw)):
            items = [self._value(node.child(item), depth) for item in node.items()]
            if kind == "list":
                return pickle.EMPTY_LIST + pickle.MARK + b"".join(items) + pickle.APPENDS
            return _tuple(items)
        raise _refusal(node)

    def _plain(self, value: Any, node: Node) -> bytes:
        if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
            value = value.item()
        is_huge = type(value) is int and value.bit_length() >= 255 * 8  # torch lacks that opcode.
        if is_huge or type(value) not in (*ATOMS, complex):
            raise _refusal(node)
        return _atom(value)

    def _tensor(self, array: Unloaded, node: Node) -> bytes:
        if (dtype := array.dtype_name) not in _DTYPES:
            raise UsageError(
                f"{node.where} has the dtype {shown(dtype)}, which a .pt file of dense tensors "
                "cannot hold. Use .npz, or export a part without it."
            )
        key, name = _atom(str(len(self.arrays))), _STORAGES.get(dtype)
        self.arrays.append(array)
        # Newer dtypes have no class of storage. They are bytes, and the call names the dtype.
        kind = _name("torch", name) if name else _name("torch.storage", "UntypedStorage")
        count = array.nbytes // array.itemsize if name else array.nbytes
        storage = (
            _tuple([_atom("storage"), kind, key, _atom("cpu"), _atom(count)]) + pickle.BINPERSID
        )
        packed = Unloaded.packed(array.source, array.dtype, array.shape)
        strides = (_atom(step // array.itemsize) for step in packed.strides)
        args = [storage, _atom(0), _tuple(map(_atom, array.shape)), _tuple(strides), _atom(False)]
        args += [_call("collections", "OrderedDict"), *([] if name else [_name("torch", dtype)])]
        return _call("torch._utils", f"_rebuild_tensor_v{2 if name else 3}", *args)


def _refusal(node: Node) -> UsageError:
    return UsageError(
        f"{node.where} is a {printable(node.type)}, and .pt holds only dense tensors, numbers and "
        "text, in dicts, lists and tuples. Export a part that has nothing else."
    )
