"""Load one archive both sealed and through the inert graph, and compare what comes out."""

import argparse
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import pathlib
import pickle
import sys
import types
import uuid
import zoneinfo
from functools import cache
from unittest import mock

import numpy as np

import archiver
from archiver.pickling.load import sealed
from fuzz import forging, memory
from fuzz.mutations import opcodes_of
from tests.fidelity.exact import same


@dataclasses.dataclass
class Point:
    x: object = 0


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object = 0


class Link:
    def __repr__(self):
        return "Link"


Pair = collections.namedtuple("Pair", "a b")


class Colour(enum.Enum):
    RED, BLUE = 1, "blue"


@cache
def script_class():
    fields = [("x", int), ("tags", tuple, ((1,), 2))]
    cls = dataclasses.make_dataclass("SealedRecord", fields)
    cls.__module__ = "__main__"
    sys.modules["__main__"].SealedRecord = cls
    return cls


def trusted():
    return [Point, Frozen, Link, Colour, Pair, script_class()]


def values():
    """One of each thing that a sealed load builds."""
    locked = np.arange(3)
    locked.flags.writeable = False
    zones = dt.timezone(dt.timedelta(hours=1), "A"), zoneinfo.ZoneInfo("Europe/Paris")
    return [
        *(dt.date(2026, 1, 2), dt.time(3, fold=1), dt.timedelta(4), *zones, 1j, range(3)),
        *(dt.datetime(2026, 1, 2), dt.datetime(2026, 1, 2, tzinfo=zones[1]), uuid.UUID(int=5)),
        *(decimal.Decimal("1.50"), fractions.Fraction(1, 3), pathlib.Path("a/b")),
        *(np.float32(-0.0), np.int64(0), np.str_("a"), np.datetime64(1, "s"), np.ones(2), locked),
        *(collections.OrderedDict(a=1), collections.Counter("aab")),
        *(collections.defaultdict(list, a=[1]), collections.defaultdict()),
        *(argparse.Namespace(a=[1]), types.SimpleNamespace(b={2})),
        *(Point(1), Frozen((2,)), Link(), Colour.RED, Colour.BLUE, Pair(1, [2])),
    ]


def objects():
    link, shared, base, record = Link(), [1.5], np.arange(6), script_class()
    link.next, link.peers = link, {link}
    each = values()
    return [
        *(each[start : start + 3] for start in range(0, len(each), 3)),
        {"a": (shared, (shared, ())), (1, (2,)): frozenset("x"), "b": ["y" * 200, b"z" * 300]},
        [link, Point(link), {Colour.RED: 2**70, dt.date.min: None}],
        [base, base[1::2], *(np.full(2, n) for n in range(32))],
        [record(1), record(Point(np.ones(1)))],
    ]


def seeds():
    return [memory.unzipped(archiver.dumps(obj)) for obj in objects()]


def change(files, mutator, donor):
    """Keep to the opcodes that a sealed load takes. Any other would end it at once."""
    ours, theirs = ([raw for raw, _ in opcodes_of(forging.stream_of(f))] for f in (files, donor))
    if len(ours) < 2:
        return
    at, start = mutator.randrange(1, len(ours)), mutator.randrange(len(theirs))
    known = pickle.BINGET + bytes([mutator.randrange(max(min(ours[:at].count(b"\x94"), 256), 1))])
    value = mutator.choice([known, known, b"N", b"K\0", b"]", b")", b"}", b"}\x8c\1aK\1s"])
    use = mutator.choice([b"b", b"a", b"Ns", b"\x85\x94R", b"\x85\x94\x81", b"\x86\x94", b"R"])
    ours[at : at + 1] = mutator.choice(
        [
            [ours[at], value, use],
            [known, value, use, pickle.POP, ours[at]],
            [ours[at], pickle.POP, value],
            [known, known, value, b"\x86R0", ours[at]],
            [mutator.in_place(ours[at])],
            theirs[start : start + mutator.randrange(12)],
        ]
    )
    forging.write_stream(files, b"".join(ours))


def load(files, *, seals, **options):
    """Return the object or the error, and whether a sealed load gave it."""
    results, attempt = [], sealed.load

    def watched(*args):
        results.append(attempt(*args) if seals else sealed.NOT_LOADED)
        return results[-1]

    with mock.patch.multiple(sealed, load=watched, LEAST_STREAM_BYTES=0):
        try:
            with memory.opened(files) as archive:
                found = archive.load(**{"trusted": trusted(), **options})
        except archiver.ArchiveError as error:
            found = error
    return found, any(each is not sealed.NOT_LOADED for each in results)


def on_both_paths(files, **options):
    """Check that both give the same object or refusal. Return that, and whether it was sealed."""
    found, was_sealed = load(files, seals=True, **options)
    expected, _ = load(files, seals=False, **options)
    if isinstance(expected, archiver.ArchiveError):
        assert type(found) is type(expected), f"{found!r:.200}, but the graph gave {expected!r}"
    else:
        same(expected, found)
    return found, was_sealed


def use(files):
    found, _ = on_both_paths(files)
    if isinstance(found, archiver.ArchiveError):
        raise found
