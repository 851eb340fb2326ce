"""What the model in `test_model` cannot see: errors, spills, files, frames and FATE's names."""

import operator
import os
import pickle
import random
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import archiver
from archiver.tables import Session
from archiver.tables.encoding import blocks, columns, grids
from archiver.tables.execution import shuffle, workers
from tests.helpers import python


@pytest.fixture(scope="module")
def numbers(session):
    return session.parallelize(range(1000), 4)


def files(root):
    return sorted(root.glob("temporary/*/*"))


class Fussy(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}")
        self.detail, self.lock = detail, threading.Lock()


def fail_at(value):
    if value == 700:
        raise Fussy(7, detail="why")
    return value


FAILING = {
    "map": lambda t: t.map(lambda k, v: (k, fail_at(v))),
    "flat_map": lambda t: t.flat_map(lambda k, v: [(k, fail_at(v))]),
    "map_values": lambda t: t.map_values(fail_at),
    "filter": lambda t: t.filter(lambda k, v: fail_at(v)),
    "join": lambda t: t.join(t, lambda a, b: fail_at(a)),
    "union": lambda t: t.union(t, lambda a, b: fail_at(a)),
    "reduce": lambda t: t.reduce(lambda a, b: fail_at(b)),
    "map_partitions": lambda t: t.map_partitions(lambda ps: ((k, fail_at(v)) for k, v in ps)),
    "apply_partitions": lambda t: t.apply_partitions(lambda ps: [fail_at(v) for _, v in ps]),
    "reducer": lambda t: t.map_reduce_partitions(
        lambda pairs: (pair for pair in pairs for _ in "ab"), lambda a, b: fail_at(a)
    ),
}


@pytest.mark.parametrize("name", FAILING)
def test_an_exception_arrives_as_itself_with_its_traceback_and_key(numbers, home, name):
    before = files(home)
    with pytest.raises(Fussy) as caught:
        FAILING[name](numbers)
    text = "".join(traceback.format_exception(caught.value))
    assert (str(caught.value), caught.value.detail) == ("code 7", "why")
    assert "in fail_at" in text and "at the key 700" in text
    assert set(files(home)) <= set(before)


def test_stop_iteration_in_a_function_does_not_drop_rows(numbers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        numbers.map_values(lambda value: next(iter([1] * (value != 700))))


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda t: t.take(0), ValueError, "n must be"),
        (lambda t: t.get([1]), TypeError, r"\[1\] cannot be a key"),
        (lambda t: t.map(lambda k, v: (float("nan"), v)), TypeError, "nan cannot be a key"),
        (lambda t: t.map(lambda k, v: v), TypeError, r"expected a \(key, value\) pair"),
        (lambda t: t.map_partitions(lambda pairs: 5), TypeError, "use apply_partitions"),
        (lambda t: t.flat_map(lambda k, v: None), TypeError, "returned None. To drop a row"),
        (lambda t: t.map_values(3), TypeError, "func must be a function"),
        (lambda t: t.join({}, max), TypeError, "other must be a Table"),
        (lambda t: t.map_values(lambda v: t.get(v)), pickle.PicklingError, "join to combine two"),
        (lambda t: t.put(5, threading.Lock()), pickle.PicklingError, "key 5"),
        (lambda t: t.map_values(lambda v: v != 9 or threading.Lock()), pickle.PicklingError, "y 9"),
        (lambda t: t.sample(1.5), ValueError, "fraction"),
        (lambda t: t.save_as("", "space"), ValueError, "name must be"),
        (lambda t: t.save_as("name", "space", partition=0), ValueError, "partitions"),
    ],
)
def test_bad_input_gets_a_clear_error(numbers, call, error, words):
    with pytest.raises(error, match=words) as caught:
        call(numbers)
    assert isinstance(caught.value, archiver.ArchiveError)


def test_a_dead_worker_is_an_error_and_the_session_goes_on(numbers, home):
    before = files(home)
    with pytest.raises(RuntimeError, match="a worker process died"):
        numbers.map(lambda k, v: os._exit(1) if k == 700 else (k, v))
    assert set(files(home)) <= set(before)
    assert numbers.reduce(operator.add) == 499_500


def test_a_failure_ends_the_tasks_that_run_and_those_that_wait(tmp_path, caplog):
    def work(index, pairs):
        time.sleep(500) if index else 1 / index

    with (
        Session(max_workers=1, root=tmp_path) as session,
        mock.patch.object(workers, "_GRACE_SECONDS", 0),
        pytest.raises(ZeroDivisionError),
    ):
        session.parallelize(range(50), 16).map_partitions_with_index(work)
    assert caplog.text == ""


def test_kill_ends_a_running_operator_and_removes_the_files(tmp_path):
    session, started = Session(max_workers=1, root=tmp_path), tmp_path / "started"
    table = session.parallelize([1])
    with ThreadPoolExecutor() as threads:
        running = threads.submit(table.map_values, lambda _: (started.touch(), time.sleep(500)))
        while not started.exists() and not running.done():
            time.sleep(0.01)
        session.kill()
        with pytest.raises(RuntimeError, match="killed"):
            running.result()
    assert os.listdir(tmp_path / "temporary") == []
    with pytest.raises(RuntimeError, match="session has stopped"):
        table.count()
    assert "stopped" in repr(table)


def test_lambdas_and_classes_work_in_a_script_with_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import archiver, dataclasses\n"
        "from archiver.tables import Session\n"
        "print('started')\n"
        "@dataclasses.dataclass\n"
        "class Point:\n"
        "    x: int\n"
        "table = Session(max_workers=1).parallelize([1, 2]).map_values(lambda v: Point(v))\n"
        "print(archiver.loads(archiver.dumps(table), trusted=[Point]).get(1) == Point(2))\n"
    )
    done = python(script)
    assert (done.stdout, done.stderr) == ("started\nTrue\n", "")


def test_reading_values_leaves_their_class_as_it_is(session, space):
    class Counted:
        reads = 0

        def scaled(self):
            return factor

    factor = 1
    table = session.parallelize([Counted(), Counted()], 1)
    named = table.save_as("t", space)
    factor = Counted.reads = 5
    for each in (table, named, table.map_values(lambda value: value)):
        values = [each.get(0), each.take(1)[0][1], each.reduce(lambda a, b: a), each.delete(1)]
        assert {(type(value), value.scaled()) for value in values} == {(Counted, 5)}
    assert Counted.reads == 5
    assert table.map_values(lambda _: Counted().scaled()).get(0) == 5


def test_a_temporary_table_goes_when_it_is_dropped_but_not_under_a_reader(tmp_path):
    with Session("mine", root=tmp_path) as session:
        table = session.parallelize(range(10_000), 2)
        assert repr(table) == f"<Table '{table.name}' in 'mine': 10,000 rows in 2 partitions>"
        assert session.load(table.name, "mine").get(3) == 3
        pairs = table.collect()
        del table
        assert sum(value for _, value in pairs) == 49_995_000
        assert files(tmp_path) == []

        kept = session.parallelize("abc")
        session.cleanup("*", "mine")
        assert files(tmp_path) == []
        with pytest.raises(RuntimeError, match="destroyed"):
            kept.get(0)


@pytest.mark.parametrize("wrap", [list, lambda items: (1, [items]), np.array])
def test_rows_never_share_an_object(session, wrap):
    def grow(value):
        inner = value[1] if type(value) is tuple else value
        inner += [1]
        return repr(inner)

    table = session.parallelize([wrap([0])] * 20, 1)
    assert len({value for _, value in table.map_values(grow)}) == 1
    assert grow(table.get(0)) == grow(table.get(0))


def test_a_value_keeps_its_own_aliasing_and_types(session):
    inner = {"a": 1}
    values = [(inner, inner), (True, 1), (2**63, -0.0), ("\0", "\ud800"), {1: 2}, (), b"x"]
    for value in values:
        assert repr(session.parallelize([value]).get(0)) == repr(value)
    first, second = session.parallelize(values[:1]).get(0)
    assert first is second


@pytest.mark.parametrize("key", [int, "k{}".format, lambda n: (n % 7, str(n))])
@pytest.mark.parametrize("value", [lambda n: (n, "x" * (n % 5)), lambda n: n if n < 900 else [n]])
def test_shuffles_that_spill_and_merge_in_passes(session, key, value):
    draw = random.Random(0).randrange
    pairs = [(key(draw(800)), value(n)) for n in range(1500)]
    with (
        mock.patch.object(workers.LocalWorkers, "run", lambda _, specs: workers.run_here(specs)),
        mock.patch.multiple(shuffle, SPILL_BYTES=4000, MOST_RUNS=8),
        mock.patch.multiple(grids, _MERGED_BYTES=1000, BATCH_ROWS=16),
        mock.patch.object(blocks, "BATCH_ROWS", 16),
        mock.patch("archiver.tables.encoding.values.BATCH_ROWS", 50),
        mock.patch.object(shuffle, "joined", wraps=shuffle.joined) as joined,
    ):
        table = session.parallelize(iter(pairs), 2, include_key=True)
        assert len(joined.call_args.args[0]) > 8
        model = sorted(dict(pairs).items())
        assert list(table) == model

        def rekey(k, v):
            return key(sum(repr(k).encode()) % 50), v

        assert dict(table.map(rekey)) == dict(rekey(*pair) for pair in model)
        counts = table.map_reduce_partitions(
            lambda pairs: ((key(n), 1) for _ in pairs for n in range(5)), operator.add
        )
        assert dict(counts) == {key(n): len(model) for n in range(5)}


def test_a_filter_may_drop_block_after_block(session):
    with (
        mock.patch.object(workers.LocalWorkers, "run", lambda _, specs: workers.run_here(specs)),
        mock.patch.object(blocks, "BATCH_BYTES", 32),
    ):
        table = session.parallelize(map(bytes, range(100, 130)), 1)
        assert list(table.filter(lambda key, _: key == 29)) == [(29, bytes(129))]


def test_damaged_columns_are_refused_or_give_every_row():
    data = columns.encode([{"a": (n, 0.5, True), "b": "é" * n} for n in range(3)])
    draw, passed = random.Random(0), 0
    for _ in range(3000):
        damaged, at = bytearray(data), draw.randrange(len(data))
        damaged[at : at + draw.randrange(3)] = draw.choice([b"", b"\0", b"\xff", b"s", b"t", b"d"])
        try:
            columns.check(bytes(damaged), 3)
        except ValueError:
            continue
        passed += 1
        assert len(columns.decode(bytes(damaged), 3)) == 3
    assert 0 < passed < 3000


def test_sample_is_repeatable_and_independent_between_partitions(session):
    table = session.parallelize(range(4000), 2)
    places = table.map_partitions_with_index(
        lambda index, pairs: ((key, (index, at)) for at, (key, _) in enumerate(pairs))
    )
    drawn = {value for _, value in places.sample(0.25, seed=1)}
    assert drawn == {value for _, value in places.sample(0.25, seed=1)}
    assert drawn != {value for _, value in places.sample(0.25)}
    assert 900 < len(drawn) < 1100
    assert 80 < sum((1, at) in drawn for index, at in drawn if index == 0) < 170


def test_code_for_fate_runs(numbers):
    doubled = numbers.mapValues(func=lambda v: 2 * v).flatMap(func=lambda k, v: [(k, v)])
    same = doubled.mapPartitions(func=iter).mapPartitionsWithIndex(func=lambda i, pairs: pairs)
    sums = same.mapReducePartitions(lambda pairs: ((k % 2, v) for k, v in pairs), operator.add)
    assert dict(sums) == {0: 499_000, 1: 500_000}
    assert numbers.subtractByKey(sums).applyPartitions(func=lambda ps: len([*ps])).reduce(
        func=operator.add
    ) == len(range(2, 1000))


@pytest.mark.parametrize("convert", [pd.DataFrame.copy, pa.Table.from_pandas])
def test_frames_go_in_and_come_out(session, convert):
    frame = pd.DataFrame({"id": [2, 1], "name": ["b", "a"], "big": [2**60 + 1, 0]})
    table = session.from_frame(convert(frame), "id")

    assert table.get(2) == {"name": "b", "big": 2**60 + 1}
    assert table.to_pandas().equals(frame.set_index("id").sort_index())
    assert session.from_frame(convert(frame), ["id", "name"]).take(1) == [((1, "a"), {"big": 0})]
    with pytest.raises(KeyError, match="no column 'ib'"):
        session.from_frame(convert(frame), "ib")


def test_to_pandas_keeps_other_values_in_one_column(session):
    rows = {(1, 2): 2**60 + 1, None: None}
    assert session.parallelize(rows, 1, True).to_pandas()["value"].to_dict() == rows
    assert session.parallelize([]).to_pandas().shape == (0, 1)
