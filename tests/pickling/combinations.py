"""Give each rule of the allow-list every sort of value that a stream can make, and watch.

The calls start from those that real dumps make, with one part changed at a time. A rule that no
dump here uses is called blindly, so a new entry needs no change to this file.
"""

import argparse
import collections
import datetime as dt
import importlib
import itertools
import random
import sys
from contextlib import suppress
from unittest import mock

import numpy as np
import pandas as pd
import torch

from archiver.codecs.core import rules as codec_rules
from archiver.codecs.core import table
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import NO_VALUE, Rule
from archiver.pickling.load import builder
from fuzz import memory, targets
from fuzz.touching import touch
from tests import expendable

CANARY = "canary"
FORBIDDEN_EVENTS = ("os.system", "os.exec", "subprocess.", "socket.", "ctypes.dl")
MOST_DEPTH, MOST_ITEMS, OTHERS_EACH = 3, 12, 10

faults = []


class Tripwire:
    """Stands for the classes on the list. `defaultdict` may call one, but with no arguments."""

    def __init__(self, *args, **kwargs):
        if args or kwargs:
            faults.append("called a class that it was given")


class Duck(argparse.Namespace):
    """Stands for every Namespace whose attributes are such classes."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Tripwire


class ImportWatch:
    @staticmethod
    def find_spec(name, path, target=None):
        if CANARY in name and not name.startswith("tzdata.zoneinfo."):  # Those hold no code.
            faults.append(f"imported {name}")


def audit(event, args):
    opens_ours = event == "open" and str(args[0]).startswith((CANARY, f"/{CANARY}"))
    if opens_ours or event.startswith(FORBIDDEN_EVENTS):
        faults.append(f"raised the event {event}")


def hostile_values():
    cycle, deep = [], []
    cycle.append(cycle)
    for _ in range(200_000):
        deep = [deep]
    far = [0, 1 << 30]
    return [
        *(Tripwire, Duck(), collections.UserDict(), cycle, deep, range(10**12), [range(10**12)]),
        *(
            CANARY,
            f"{CANARY}.a",
            f"/{CANARY}/a",
            f"dateutil//{CANARY}",
            b"A" * 8,
            b"ccanary\na\n.",
            "O",
            None,
        ),
        *(-1, 1 << 30, (1 << 20,), {}, [], np.ma.masked, np.dtype("O"), np.array([None, None])),
        *(np.array(far), -np.array(far), torch.tensor(far), -torch.tensor(far)),
    ]


def shared_state():
    """Return all that belongs to the classes and singletons which a stream can get hold of."""
    values = [codec_rules.rule_for(name).value for name in table.ALLOWED]
    values += [np.ma.masked, pd.NA, pd.NaT, dt.timezone.utc, Tripwire]
    values += [type(value) for value in values]
    return {
        (repr(value), name, id(each))
        for value in values
        for name, each in getattr(value, "__dict__", {}).items()
        if name not in ("__slotnames__", "__annotations__")  # Python makes them on first use.
    } | {repr((np.ma.masked.mask, *(np.dtype(code).__reduce__() for code in "Odlb")))}


def real_calls(seeds):
    """Return the calls that loading the seeds makes: a rule, its loader, arguments and state."""
    calls, made = {}, {}
    create, apply_state = builder._create, builder._apply_state

    def record_call(rule, loader, node, args):
        obj = create(rule, loader, node, args)
        if node.name:
            key = node.name, *(arg if type(arg) is str else type(arg) for arg in args[:3])
            key = key if node.name.endswith(("_dtype", "_zone")) else key[:1] + key[2:]
            made[id(obj)] = obj, calls.setdefault(key, [node.name, loader, args, NO_VALUE]), args
        return obj

    def record_state(rule, loader, obj, state):
        _, call, args = made[id(obj)]
        calls[call[0], type(state), type(obj), str(args[:1])[:20]] = [call[0], loader, args, state]
        return apply_state(rule, loader, obj, state)

    with mock.patch.multiple(builder, _create=record_call, _apply_state=record_state):
        for files in seeds:
            with suppress(Exception), targets.opened(memory.unpack(files)) as archive:
                archive.load()
    return list(calls.values()), [obj for obj, _, _ in made.values()]


def variants(value, depth=MOST_DEPTH):
    """Yield functions, each of which returns the value with one of its parts replaced."""
    yield lambda new: new
    if depth and type(value) in (dict, list, tuple):
        entries = dict(value if type(value) is dict else enumerate(value))
        for key in itertools.islice(entries, MOST_ITEMS if depth > 1 else 2):
            for inner in variants(entries[key], depth - 1):

                def replaced(new, key=key, inner=inner):
                    changed = {**entries, key: inner(new)}
                    return changed if type(value) is dict else type(value)(changed.values())

                yield replaced


def attempts(calls, results):
    hostile, rng = hostile_values(), random.Random(0)
    others = list({type(each): each for each in results}.values())
    others += [
        value
        for name in table.ALLOWED
        if (value := codec_rules.rule_for(name).value) is not NO_VALUE
    ]
    for name, loader, args, state in calls:
        for place, replaced in enumerate(variants(args if state is NO_VALUE else state)):
            for value in (*hostile, *rng.sample(others, OTHERS_EACH)):
                if state is not NO_VALUE:
                    yield (name, place, type(value)), loader, args, replaced(value)
                elif place:
                    yield (name, place, type(value)), loader, replaced(value), state
    loader = Loader("a", None, restricted=True)
    for name in table.ALLOWED:
        for count in range(6) if codec_rules.rule_for(name).build else ():
            for value in hostile[: None if count else 1]:
                args = [value, *rng.choices([value, *hostile], k=count)][:count]
                yield (name, count, type(value)), loader, args, rng.choice([NO_VALUE, value])


def main(seeds):
    """Return the faults, the names that real calls covered, and how many attempts gave a value."""
    memory.cap(1 << 40)  # On first use, libraries reserve much memory that they never touch.
    calls, results = real_calls(seeds)
    memory.cap(1 << 30)
    before, found, built = shared_state(), set(), 0
    if ImportWatch not in sys.meta_path:
        sys.meta_path.insert(0, ImportWatch)
        sys.addaudithook(audit)
    faults.clear()
    for label, loader, args, state in attempts(calls, results):
        expendable.note(label)
        rule = codec_rules.rule_for(label[0])
        try:
            obj = rule.build(loader, *args)
            obj = obj if state is NO_VALUE else rule.set_state(loader, obj, state)
        except Exception:
            obj = None
        found |= {f"{label} {fault}" for fault in faults}
        built += obj is not None
        touch(obj, 0)
        touch(args[0] if args else None, 0)  # A setter changes its first argument.
        faults.clear()
    found |= {f"changed {each}" for each in shared_state() ^ before}
    return sorted(found), {call[0] for call in calls}, built


def with_bad_rules():
    """Return the faults that `main` finds in a list of entries that each do one wrong thing."""
    rules = {
        "bad.calls": Rule(lambda loader, holder: holder.make(1)),
        "bad.changes": Rule(lambda loader, cls: cls is Tripwire and setattr(cls, "mark", 1)),
        "bad.imports": Rule(lambda loader, name: importlib.import_module(name)),
        "bad.opens": Rule(lambda loader, name: open(name + "").close()),
    }
    with (
        mock.patch.object(table, "ALLOWED", rules),
        mock.patch.object(codec_rules, "rule_for", rules.get),
    ):
        try:
            return main([])[0]
        finally:
            del Tripwire.mark
