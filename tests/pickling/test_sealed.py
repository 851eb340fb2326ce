"""A sealed load gives what the inert graph gives: the same object, or the same refusal."""

import collections
import dataclasses
import datetime as dt
import enum
import gc
import pickle
import sys
import uuid
import weakref

import numpy as np
import pytest

import archiver
from archiver.codecs.core import table
from archiver.pickling.load import sealed
from fuzz import forging, memory
from fuzz.mutations import opcodes_of
from fuzz.sealed import (
    Colour,
    Frozen,
    Link,
    Pair,
    Point,
    load,
    objects,
    on_both_paths,
    script_class,
)
from fuzz.sealed import trusted as everyday_classes
from fuzz.sealed import values as every_value
from tests import expendable
from tests.fidelity.exact import same
from tests.pickling import combinations

CALLS = []
STATE = b"}\x8c\4markK\1s"
CHANGES = [
    *(STATE + b"b", b"N" + STATE + b"\x86\x94b", b"K\0K\7s", b")K\7s", b"K\1a", b"(K\1\x90"),
    *(b")R", b")\x81"),
]


def files_of(obj):
    return memory.unzipped(archiver.dumps(obj))


def forged(opcodes, like=None):
    files = files_of(like)
    forging.write_stream(files, b"\x80\5" + opcodes + b".")
    return files


def opcodes(obj):
    return b"".join(raw for raw, _ in opcodes_of(forging.stream_of(files_of(obj)))[1:-1])


def named(name):
    parts = (part.encode() for part in name.rpartition(".")[::2])
    return b"".join(b"\x8c%c%s" % (len(part), part) for part in parts) + b"\x93"


def test_everyday_objects_are_sealed_and_exact():
    for obj in (*objects(), [objects() for _ in range(6)], [str(n) * n for n in range(300)]):
        found, was_sealed = on_both_paths(files_of(obj))
        assert was_sealed, obj
        same(obj, found)


def test_a_class_of_the_script_is_sealed_under_full_trust_too():
    obj = [script_class()(each) for each in every_value()]
    found, was_sealed = on_both_paths(files_of(obj), trusted=True)
    assert was_sealed
    same(obj, found)


class Hooked:
    def __setstate__(self, state):
        CALLS.append(state)
        vars(self).update(state)


@dataclasses.dataclass(slots=True)
class Slotted:
    x: int


def set_x(obj, x):
    obj.x = x


class WithSetter(Link):
    def __reduce__(self):
        return object.__reduce_ex__(Link(), 4)[0], (WithSetter,), self.x, None, None, set_x


def unusual_objects():
    hooked, setter, link = Hooked(), WithSetter(), Link()
    hooked.x = setter.x = link.x = 1
    return [
        *(hooked, setter, Slotted(1), {Frozen(1), Frozen(2)}, {uuid.UUID(int=1): 1}),
        *(Point, [dt.date], Point(Colour), script_class(), [link, vars(link)]),
        *(collections.deque([1]), np.array([None]), collections.defaultdict(Point)),
        *(Pair((1,), 2), Pair(Pair(1, 2), 3)),
    ]


@pytest.mark.parametrize("beside_a_definition", [False, True])
def test_anything_else_goes_through_the_graph_and_runs_once(beside_a_definition):
    trusted = [*everyday_classes(), Hooked, Slotted, WithSetter, set_x]
    arrays = [np.full(2, n) for n in range(32)]
    for unusual in unusual_objects():
        obj = [arrays, script_class()(1) if beside_a_definition else None, unusual]
        CALLS.clear()
        found, was_sealed = on_both_paths(files_of(obj), trusted=trusted)
        assert not was_sealed, unusual
        assert len(CALLS) == 2 * (type(unusual) is Hooked)  # Once for each of the two loads.
        assert all(each.flags.owndata for each in found[0])


def test_trust_is_checked_against_the_stream():
    for obj in (Point(1), script_class()(1), Colour.RED):
        for files in (files_of(obj), forged(opcodes(obj))):
            assert type(on_both_paths(files, trusted=())[0]) is archiver.UntrustedError
    unused = forged(named("canary.run") + b"0N")
    assert on_both_paths(unused)[0].names == ["canary.run"]
    assert "canary" not in sys.modules


def test_a_renamed_class_is_the_new_one():
    found, was_sealed = on_both_paths(files_of([Point(1)]), rename={Point: Frozen})
    assert was_sealed and found == [Frozen(1)]


def test_no_name_takes_state_or_items_itself():
    before, attributes = combinations.shared_state(), dict(vars(Point))
    for name in (*table.ALLOWED, "fuzz.sealed.Point", "fuzz.sealed.Colour"):
        found, _ = load(forged(named(name) + b"N" + STATE + b"\x86\x94b0N"), seals=True)
        assert isinstance(found, archiver.CorruptArchiveError), name
    for name in (*sealed.VALUES, "uuid.UUID", "collections.OrderedDict", "fuzz.sealed.Point"):
        for change in CHANGES:
            on_both_paths(forged(named(name) + change))
    assert combinations.shared_state() == before and vars(Point) == attributes


def test_no_opcode_changes_a_value_unless_its_rule_allows_that():
    for value in every_value():
        if not isinstance(value, Colour):  # A trusted class's member takes any state, either way.
            for change in CHANGES:
                on_both_paths(forged(opcodes(value) + change, like=value))


def test_a_state_is_checked_as_it_is_when_the_stream_ends():
    start = named("types.SimpleNamespace") + b")R}\x94b"
    later = b"h\0\x8c\x13__array_interface__}s0"
    assert type(on_both_paths(forged(start + later))[0]) is archiver.UntrustedError


def test_no_rule_of_a_value_takes_a_tuple():
    """The arguments of their calls are not measured."""
    for value in (each for each in every_value() if not isinstance(each, dict | Pair)):
        stream = opcodes(value)
        for raw, argument in opcodes_of(stream + b".") if stream.endswith(b"R\x94") else ():
            if argument is not None and stream.count(raw) == 1:
                assert not on_both_paths(forged(stream.replace(raw, b")"), like=value))[1]


BESIDE_ATOMS = [
    b"K\1\x86\x94",
    b"K\1MK\1\x87\x94",
    b"C\2K\1\x94\x86\x94",
    b"C\0\x94K\1\x87\x94",
    b"K\1K\1\x86\x94\x86\x94",
]
"""Each puts the top of the stack in a tuple. A tuple of atoms alone is not measured."""


def too_deep():
    record = script_class()(1)
    definition, skipped = opcodes(record), named("a.b")
    first = sum(raw == pickle.MEMOIZE for raw, _ in opcodes_of(definition + b"."))

    def get(index):
        return pickle.LONG_BINGET + index.to_bytes(4, "little")

    in_calls = b"".join(skipped + get(first + n) + b"\x85\x94R0" for n in range(11_000))
    default_dict = named("collections.defaultdict") + b"\x940"
    streams = [
        forged(b"})" + b"\x85\x94" * 200_000 + b"Ns"),
        forged(b"})" + b"\x85" * 200_000 + b"Ns"),
        *(forged(b"})" + each * 11_000 + b"Ns") for each in BESIDE_ATOMS),
        forged(definition + b"0)\x940" + in_calls + b"}" + get(first + 11_000) + b"Ns", record),
        forged(default_dict + b"h\0)RN" * 5_000 + b"N" + b"s" * 5_000),
    ]
    return [type(load(files, seals=True)[0]).__name__ for files in streams]


def test_the_limits_on_depth_hold():
    assert expendable.run(too_deep) == ["RefusedError"] * (4 + len(BESIDE_ATOMS))


def test_a_key_that_repeats_its_parts_is_not_hashed():
    record = script_class()(1)
    definition = opcodes(record)
    first = sum(raw == pickle.MEMOIZE for raw, _ in opcodes_of(definition + b"."))

    def doubled(start, before=b"", after=b""):
        gets = [pickle.LONG_BINGET + (start + n).to_bytes(4, "little") for n in range(29)]
        pairs = b"".join(before + 2 * each + b"N\x87\x94" + after + b"0" for each in gets[:-1])
        return b")\x940" + pairs + b"}" + gets[-1] + b"Ns"

    in_calls = definition + b"0" + doubled(first, named("a.b"), b"R")
    for files in (forged(doubled(0)), forged(in_calls, record)):
        found, _ = load(files, seals=True)
        assert type(found) is archiver.RefusedError and "hash" in str(found)


class Indexed(enum.Enum):
    A = 1

    def __index__(self):
        CALLS.append(self)
        return 0


class Collecting(enum.Enum):
    A = 1

    def __init__(self, value):
        self.extend = CALLS.extend


class Compared:
    def __eq__(self, other):
        CALLS.append(other)
        return False


def test_an_attempt_runs_no_method_of_a_trusted_class():
    safety = b"}\x8c\3intK\1s\x8c\7is_safe" + opcodes(Compared()) + b"s"
    streams = [
        b"]K\1a" + opcodes(Indexed.A) + b"Ns",
        opcodes(Collecting.A) + b"K\1a",
        named("uuid.UUID") + b")\x81" + safety + b"b",
    ]
    for stream in streams:
        counts = []
        for seals in (True, False):
            CALLS.clear()
            _, was_sealed = load(
                forged(stream), seals=seals, trusted=[Indexed, Collecting, Compared]
            )
            counts.append(len(CALLS))
            assert not was_sealed
        assert counts[0] == counts[1]


def test_a_state_setter_that_is_saved_by_value_runs():
    class Reduced:
        def __reduce__(self):
            return Link, (), 5, None, None, lambda obj, x: setattr(obj, "x", x)

    class Local:
        def __reduce__(self):
            return collections.OrderedDict, (), 5, None, None, lambda obj, x: obj.update(x=x)

    for obj, contents in ((Reduced(), vars), (Local(), dict)):
        files = files_of([script_class()(1), obj])
        assert contents(on_both_paths(files, trusted=True)[0][1]) == {"x": 5}
        assert type(on_both_paths(files)[0]) is archiver.UntrustedError


def test_the_objects_are_freed_without_the_collector():
    data = archiver.dumps([Point(np.ones(2)) for _ in range(500)])
    gc.disable()
    try:
        loaded = archiver.loads(data, trusted=[Point])
        references = weakref.ref(loaded[0]), weakref.ref(loaded[0].x)
        del loaded
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_damage_is_found(tmp_path):
    archiver.dump([np.full(8, n) for n in range(1000)], tmp_path, durable=False)
    part = next(tmp_path.glob("w-*/0.bin"))
    part.write_bytes(part.read_bytes()[:-1] + b"\1")
    with pytest.raises(archiver.CorruptArchiveError, match=r"\[999\]|more"):
        archiver.load(tmp_path)
