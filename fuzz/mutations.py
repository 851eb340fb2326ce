"""Change bytes, JSON and pickle streams in ways that keep most of their form."""

import copy
import pickle
import pickletools
import struct
from contextlib import suppress
from random import Random

from archiver.codecs.core import table

EDGES = [0, 1, 2, 3, 7, 8, 64, 255, -1, -8, 2**16, 2**24, 2**31 - 1, 2**31, 2**40, 2**62, 2**63]
ODD_VALUES = [
    *(*EDGES, 2**70, -(2**63), 10**400, 1.0, 1e308, float("nan"), float("inf"), None, True, False),
    *("", "a", "../a", "\0", "\ud800", "|O", "<f8", "|V0", "<U1", "int8", "meta", "cuda:9"),
    *([], [0], [1], [-1], [[]], [2**31, 2**31], [0, 2**62], [[0, 1]], [[2**40, 2**40 + 8]], {}),
]
_NAMES = sorted(table.ALLOWED)
_BARE_OPCODES = [op.code.encode("latin-1") for op in pickletools.opcodes if op.arg is None]


def slots_of(root):
    """Return the container and the key of every value in some JSON."""
    slots, pending = [], [root]
    while pending:
        node = pending.pop()
        for key in node if type(node) is dict else range(len(node)):
            slots.append((node, key))
            pending += [node[key]] if type(node[key]) in (dict, list) else []
    return slots


class Mutator(Random):
    """`guided(data, most_bytes)` is libFuzzer's mutation, which knows what the code compared."""

    def __init__(self, seed, guided=None):
        super().__init__(seed)
        self._guided = guided

    def bytes(self, data):
        if self._guided and self.random() < 0.5:
            return self._guided(data, len(data) + 16)
        at, size = self.randrange(len(data) + 1), self.choice([1, 1, 1, 2, 4, 8])
        number = self.choice(EDGES) % 256**size
        new = self.choice([self.randbytes(size), number.to_bytes(size, "little"), b"9" * size, b""])
        return data[:at] + new + data[at + size :]

    def in_place(self, data, start=0, size=None):
        """Change some bytes of a range, and move none."""
        old = data[start:][:size]
        new = self.bytes(old)[: len(old)]
        return data[:start] + new + data[start + len(new) :]

    def json(self, root):
        if not (slots := slots_of(root)):
            return
        (node, key), (other, other_key) = self.choice(slots), self.choice(slots)
        old, how = node[key], self.random()
        if how < 0.08:
            del node[key]
        elif how < 0.16 and type(node) is list:
            node.insert(key, copy.deepcopy(old))
        elif how < 0.3:
            node[key] = copy.deepcopy(other[other_key])
        elif how < 0.7 and type(old) is int:
            node[key] = self.choice([old + 1, old - 1, old + 8, old * 2, -old, *EDGES[-6:]])
        elif how < 0.8 and type(old) is str:
            node[key] = self.bytes(old.encode("latin-1", "replace")).decode("latin-1")
        else:
            node[key] = copy.deepcopy(self.choice(ODD_VALUES))

    def stream(self, data, donor):
        """Change a pickle opcode by opcode. `donor` is another, from which to take some."""
        opcodes = opcodes_of(data)
        if not opcodes or self.random() < 0.1:
            return self.bytes(data)
        at, how = self.randrange(len(opcodes)), self.random()
        raw, value = opcodes[at]
        pieces = [piece for piece, _ in opcodes]
        if how < 0.6 and value is not None:
            pieces[at] = self._opcode_like(raw, value, [value for _, value in opcodes])
        elif how < 0.7:
            pieces[at] += pickle.POP + self._value()
        elif how < 0.8:
            given = [piece for piece, _ in opcodes_of(donor)]
            start = self.randrange(len(given) + 1)
            pieces[at : at + self.randrange(3)] = given[start : start + self.randrange(1, 30)]
        elif how < 0.9:
            ending = self.choice([b"b", b"a", b"\x85R", b"\x86", b"\x85\x81", b"Ns"])
            pieces[at] += self._value() + ending
        else:
            pieces[at] = self.choice([b"", raw * 2, self.choice(_BARE_OPCODES)])
        return b"".join(pieces)

    def _opcode_like(self, raw, value, neighbours):
        if raw[:1] in (pickle.BINGET, pickle.BINPUT):
            return raw[:1] + bytes([self.randrange(min(value + 8, 256))])
        if self.random() < 0.3:
            return self._value()
        if type(value) is int:
            return literal(self.choice([value + 1, value - 1, value * 2, *EDGES]))
        if type(value) is bytes:
            return literal(self.choice([self.bytes, self.in_place])(value))
        if type(value) is str and self.random() < 0.5:
            return literal(self.bytes(value.encode("latin-1", "replace")).decode("latin-1"))
        if type(value) is str and self.random() < 0.5:
            return literal(self.choice(list(table.KINDS)))
        return literal(self.choice(neighbours))

    def _value(self):
        how = self.random()
        if how < 0.25:
            module, _, name = self.choice(_NAMES).rpartition(".")
            return pickle.GLOBAL + f"{module}\n{name}\n".encode() + self.choice([b"", b")R"])
        if how < 0.5:
            return pickle.BINGET + bytes([self.randrange(self.choice([8, 40]))])
        value = self.choice(ODD_VALUES)
        return literal(tuple(value) if type(value) is list and how < 0.8 else value)


def literal(value):
    """Return opcodes that push plain data, and leave the memo alone."""
    if type(value) is str:
        value = value.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + struct.pack("<I", len(value)) + value
    if type(value) in (bytes, bytearray):
        return pickle.BINBYTES + struct.pack("<I", len(value)) + value
    if type(value) in (list, tuple, dict):
        items = [part for pair in value.items() for part in pair] if type(value) is dict else value
        end = {list: pickle.LIST, tuple: pickle.TUPLE, dict: pickle.DICT}[type(value)]
        return pickle.MARK + b"".join(map(literal, items)) + end
    return pickle.dumps(value, 2)[2:-1]


def opcodes_of(data):
    """Return each opcode's bytes and argument, without frames, and then whatever follows."""
    found = []
    with suppress(ValueError, MemoryError, OverflowError):
        found += ((start, value) for _, value, start in pickletools.genops(data))
    ends = [start for start, _ in found[1:]] + [len(data)]
    pieces = [(data[start:end], value) for (start, value), end in zip(found, ends)]
    return [piece for piece in pieces if piece[0][:1] != pickle.FRAME]
