"""Every operator against a plain dict, in a seeded random order, on each engine."""

import random
from datetime import date
from fractions import Fraction
from functools import partial
from unittest import mock

import numpy as np
import pytest

import archiver
from archiver.tables import Session
from archiver.tables.encoding import blocks, keys

ODD_KEYS = [None, 1.0, np.int64(2), True, 0.5, Fraction(1, 3), 2**70, b"b", date(2020, 1, 1), ()]
ODD_KEYS += [(1, "a"), (1.0, None), "", "a\0", "L" * 600, "L" * 600 + "a", "L" * 600 + "b"]


def in_order(model):
    return [(keys.canonical(key), model[key]) for key in sorted(model, key=keys.encode)]


class Machine:
    """Each rule does one thing to a table and to its model, and may add a new pair of them."""

    def __init__(self, session, seed):
        self.session, self.random, self.space = session, random.Random(seed), f"model-{seed}"
        self.tables = []
        self.rule_parallelize(None, None)
        self.rule_create_table(None, None)

    def key(self):
        number = self.random.randrange(40)
        return self.random.choice([number, f"k{number}", self.random.choice(ODD_KEYS)])

    def pairs(self):
        make_key = self.random.choice([self.key, partial(self.random.randrange, 60)])
        count = self.random.choice([0, 3, 50, 90])
        if self.random.random() < 0.5:  # Rows of one shape take the paths for columns.
            spell = self.random.choice([int, "k{}".format])
            shape = self.random.choice([lambda n: (n, "é" * (n % 3)), lambda n: {"a": n / 2}])
            numbers = [self.random.randrange(-9, 60) for _ in range(count)]
            return [(spell(number), shape(at)) for at, number in enumerate(numbers)]
        return [(make_key(), self.value()) for _ in range(count)]

    def value(self):
        number = self.random.randrange(100)
        return self.random.choice([number, number, None, (number, "x"), [number], Fraction(number)])

    def count(self):
        return self.random.choice([1, 2, 3, 5])

    def add(self, table, model):
        self.check(table, model)
        self.tables.append((table, model))
        if len(self.tables) > 6:
            self.tables.pop(self.random.randrange(6))

    def check(self, table, model):
        assert list(table.collect()) == in_order(model)
        assert len(table) == len(model)
        for key in [self.key(), *self.random.sample(list(model), min(len(model), 2))]:
            assert table.get(key, "absent") == model.get(key, "absent")
            assert (key in table) == (key in model)

    def run(self, rounds):
        rules = [getattr(self, name) for name in dir(self) if name.startswith("rule_")]
        for _ in range(rounds):
            for rule in self.random.sample(rules, len(rules)):
                table, model = max(self.random.sample(self.tables, 2), key=lambda t: len(t[1]))
                rule(table, model)
                self.check(table, model)

    def partitioned(self, table, model):
        parts = [[] for _ in range(table.partitions)]
        for key, value in in_order(model):
            parts[keys.partition_of(keys.encode(key), len(parts))].append((key, value))
        return parts

    def rule_parallelize(self, table, model):
        pairs = self.pairs()
        self.add(self.session.parallelize(iter(pairs), self.count(), True), dict(pairs))
        self.add(self.session.parallelize(pairs, self.count()), dict(enumerate(pairs)))

    def rule_create_table(self, table, model):
        pairs, name = self.pairs(), f"made-{self.random.random()}"
        made = self.session.create_table(name, self.space, self.count(), need_cleanup=True)
        made.put_all(pairs)
        self.add(made, dict(pairs))

    def rule_save_as(self, table, model):
        name = f"saved-{self.random.random()}"
        table.save_as(name, self.space, self.count())
        self.add(self.session.load(name, self.space), dict(model))

    def rule_put(self, table, model):
        for _ in range(3):
            key, value = self.key(), self.value()
            table.put(key, value)
            model[key] = value

    def rule_put_all(self, table, model):
        table.put_all(pairs := self.pairs())
        model.update(pairs)

    def rule_delete(self, table, model):
        for key in [self.key(), *self.random.sample(list(model), min(len(model), 2))]:
            assert table.delete(key) == model.pop(key, None)

    def rule_take(self, table, model):
        assert table.take(4) == in_order(model)[:4]

    def rule_map(self, table, model):
        def func(key, value):
            return len(repr(value)) % 4, key

        self.add(table.map(func), dict(func(*pair) for pair in in_order(model)))

    def rule_flat_map(self, table, model):
        def func(key, value):
            yield from [(key, 0), (key, value), (len(repr(value)), key)][: len(repr(value))]

        expected = dict(new for pair in in_order(model) for new in func(*pair))
        self.add(table.flat_map(func), expected)

    def rule_map_values(self, table, model):
        self.add(table.map_values(lambda v: [v]), {k: [v] for k, v in model.items()})

    def rule_filter(self, table, model):
        expected = {k: v for k, v in model.items() if isinstance(k, str) or not v}
        self.add(table.filter(lambda k, v: isinstance(k, str) or not v), expected)

    def rule_map_partitions(self, table, model):
        def func(pairs):
            return [((number,), value) for number, (_, value) in enumerate(pairs)]

        expected = dict(pair for part in self.partitioned(table, model) for pair in func(part))
        self.add(table.map_partitions(func, preserves_partitioning=True), expected)

    def rule_map_partitions_with_index(self, table, model):
        parts = enumerate(self.partitioned(table, model))
        expected = {key: index for index, part in parts for key, _ in part}
        made = table.map_partitions_with_index(lambda i, pairs: ((k, i) for k, _ in pairs), True)
        self.add(made, expected)

    def rule_apply_partitions_and_glom(self, table, model):
        parts = [part for part in self.partitioned(table, model) if part]
        counted = table.apply_partitions(lambda pairs: sum(1 for _ in pairs))
        self.check(counted, {part[-1][0]: len(part) for part in parts})
        self.check(table.glom(), {part[-1][0]: part for part in parts})

    def rule_map_reduce_partitions(self, table, model):
        def mapper(pairs):
            return ((type(value).__name__, (key,)) for key, value in pairs)

        expected = {}
        for part in self.partitioned(table, model):
            for key, value in mapper(part):
                expected[key] = expected.get(key, ()) + value
        self.check(table.map_reduce_partitions(mapper, lambda a, b: a + b), expected)

    def rule_reduce(self, table, model):
        def func(a, b):
            return {
                "all": [x for v in (a, b) for x in (v.get("all", [v]) if type(v) is dict else [v])]
            }

        values = [value for part in self.partitioned(table, model) for _, value in part]
        expected = {"all": values} if len(values) > 1 else values[0] if values else None
        assert table.reduce(func) == expected

    def rule_join(self, table, model):
        other, theirs = self.random.choice(self.tables)
        expected = {k: (v, theirs[k]) for k, v in model.items() if k in theirs}
        self.add(table.join(other, lambda a, b: (a, b)), expected)

    def rule_union(self, table, model):
        other, theirs = self.random.choice(self.tables)
        self.check(table.union(other), theirs | model)
        shared = {k: (v, theirs[k]) for k, v in model.items() if k in theirs}
        self.add(table.union(other, lambda a, b: (a, b)), theirs | model | shared)

    def rule_subtract_by_key(self, table, model):
        other, theirs = self.random.choice(self.tables)
        self.add(table.subtract_by_key(other), {k: v for k, v in model.items() if k not in theirs})

    def rule_sample(self, table, model):
        drawn = dict(table.sample(0.6, seed=3))
        self.add(table.sample(0.6, seed=3), {key: model[key] for key in drawn})

    def rule_dump_and_load(self, table, model):
        self.add(archiver.loads(archiver.dumps(table)), dict(model))


@pytest.mark.parametrize("seed", range(3))
def test_the_local_engine_agrees_with_a_dict(session, seed):
    with mock.patch.object(blocks, "BATCH_ROWS", 4):  # So that rows cross blocks' edges.
        Machine(session, seed).run(rounds=3)


def test_a_cluster_on_a_shared_folder_agrees_with_a_dict(client, tmp_path):
    with Session(root=tmp_path, client=client) as session:
        with mock.patch.object(blocks, "BATCH_ROWS", 4):
            Machine(session, 10).run(rounds=2)
        session.cleanup("*", "model-10")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
