"""Named tables: names, lifetimes, LMDB's traps, several processes, and kills."""

import itertools
import json
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tracemalloc
from contextlib import ExitStack
from unittest import mock

import pytest

import archiver
from archiver.storage.local import LocalStorage
from archiver.tables import Session
from archiver.tables.backends import environments, lmdb_writing
from archiver.tables.encoding import shipping
from archiver.tables.filesystem import roots
from tests.helpers import python, round_trip

FORK = multiprocessing.get_context("fork")


@pytest.fixture(params=["lmdb", "files"])
def root(request, tmp_path):
    """A root for each layout. The second is taken for a network file system."""
    with mock.patch.object(roots, "is_local_disk", lambda _: request.param == "lmdb"):
        yield tmp_path / "root"


def in_child(function, *args):
    child = FORK.Process(target=function, args=args)
    child.start()
    return child


def status(child):
    child.join()
    return child.exitcode


def files(root):
    return sorted(path for path in root.rglob("*") if path.is_file())


def test_a_named_table_outlives_its_session(root):
    with Session(root=root) as session:
        session.create_table("t", "ns", 3).put("a", 1)
        session.parallelize("xy").save_as("saved", "ns")
    with Session(root=root) as session:
        table = session.create_table("t", "ns", 7)
        assert (table.name, table.namespace, table.partitions) == ("t", "ns", 3)
        assert list(table) == [("a", 1)] and len(session.load("saved", "ns")) == 2
        with pytest.raises(RuntimeError, match="exists"):
            session.create_table("t", "ns", 3, error_if_exist=True)
        table.destroy()
        table.destroy()
        for call in (table.count, lambda: table.get("a"), lambda: session.load("t", "ns")):
            with pytest.raises(RuntimeError, match="no table 't' in the namespace 'ns'"):
                call()


def test_any_text_is_a_name_and_cleanup_takes_a_glob(root):
    names = ["a", "A", "..", "../up", "a/b", "a%2fb", "é *", "con", "b1", "b2"]
    with Session(root=root) as session:
        for name in names:
            session.create_table(name, "..", 1).put(0, name)
        session.cleanup("b?", "..")
        assert [session.load(name, "..").get(0) for name in names[:-2]] == names[:-2]
        assert len(os.listdir(root / "tables/%2e%2e")) == len(names) - 2
        session.cleanup("*", "..")
    assert files(root.parent) == []


def test_need_cleanup_makes_a_named_table_temporary(root):
    with Session(root=root) as session:
        table = session.create_table("dropped", "ns", 2, need_cleanup=True)
        again = session.load("dropped", "ns")
        del table
        again.put(1, 1)
        del again
        with pytest.raises(RuntimeError):
            session.load("dropped", "ns")
        held = session.parallelize("ab").save_as("held", "ns", need_cleanup=True)
        held.save_as("kept", "ns", need_cleanup=True).save_as("kept", "ns")
    assert os.listdir(root / "tables/ns") == ["kept"]


def test_save_as_replaces_a_table_under_its_handles_and_readers(root):
    with Session(root=root) as session, Session(root=root) as other:
        old = session.parallelize(range(9000)).save_as("t", "ns", 2)
        seen, pairs = other.load("t", "ns"), old.collect()
        assert seen.get(1) == 1
        session.parallelize("ab").save_as("t", "ns", 3).save_as("t", "ns")

        assert (seen.get(1), seen.partitions, len(old)) == ("b", 3, 2)
        assert len(list(pairs)) == 9000


def test_a_folder_may_be_removed_or_restored_under_a_handle(root):
    folder, copy = root / "tables/ns/t", root.parent / "copy"
    with Session(root=root) as session:
        table = session.parallelize("a").save_as("t", "ns")
        shutil.copytree(folder, copy)
        table.put(1, "lost")
        shutil.rmtree(folder)
        shutil.copytree(copy, folder)
        table.put(2, "kept")
        assert list(table) == [(0, "a"), (2, "kept")]

        shutil.rmtree(folder)
        assert len(session.create_table("t", "ns", 3)) == len(table) == 0


def test_put_all_stores_nothing_if_it_raises(root):
    def failing():
        yield 0, "new"
        raise KeyError("mine")

    with Session(root=root) as session:
        for table in (session.parallelize(["old"]), session.parallelize(["old"]).save_as("t", "n")):
            for pairs in (failing(), [(0, "new"), ([], 1)], [(0, "new"), (1, failing())], [1]):
                with pytest.raises((KeyError, archiver.ArchiveError)):
                    table.put_all(pairs)
            assert list(table) == [(0, "old")]


def test_a_full_disk_in_the_middle_of_put_all_stores_nothing(session, space):
    table = session.parallelize(range(50)).save_as("t", space, 4)
    full = [None, None, OSError(28, "No space left on device"), *[None] * 9]
    with (
        mock.patch("archiver.storage.system.full_sync", side_effect=full),
        pytest.raises(archiver.ArchiveError, match="Free some space"),
    ):
        table.put_all((key, None) for key in range(99))
    assert list(table) == list(enumerate(range(50)))


def test_put_all_does_not_hold_the_values_that_it_replaces(session, space):
    table = session.create_table("t", space, 1)
    table.put_all((key, bytes(50_000)) for key in range(60))
    with (
        mock.patch.object(lmdb_writing, "_RECORD_BYTES", 100_000),
        mock.patch.object(lmdb_writing.os, "unlink", wraps=os.unlink) as unlink,
    ):
        unlink.side_effect = itertools.chain([KeyboardInterrupt], itertools.repeat(mock.DEFAULT))
        tracemalloc.start()
        try:
            with pytest.raises(KeyboardInterrupt):
                table.put_all((key, None) for key in range(60))
            assert tracemalloc.get_traced_memory()[1] < 1_500_000
        finally:
            tracemalloc.stop()
    assert list(table) == [(key, bytes(50_000)) for key in range(60)]


def test_a_table_grows_under_its_own_reader_and_another_process(tmp_path):
    big = os.urandom(environments.SMALLEST_MAP_BYTES)

    def grow():
        with Session(root=tmp_path) as session:
            session.load("t", "ns").put_all([("child", big * 2)])

    with Session(root=tmp_path) as session:
        table = session.parallelize(range(500)).save_as("t", "ns", 1)
        seen = []
        for key, value in table.collect():
            seen.append((key, value))
            if key == 0:
                table.put(499, big)
        assert seen == list(enumerate(range(500)))

        pairs = table.collect()
        wait, go = FORK.Pipe(duplex=False)
        child = in_child(lambda: (wait.recv(), grow()))
        assert table.get(0) == 0  # The map is open again, and small, when the child writes.
        go.send(None)
        assert status(child) == 0
        assert table.get("child") == big * 2 and dict(pairs)[499] == big


def test_a_killed_reader_does_not_make_the_table_grow_for_good(tmp_path):
    def read_and_die():
        wait.recv()
        pairs = table.collect()
        os.kill(os.getpid(), signal.SIGKILL)
        return pairs

    with (
        Session(root=tmp_path) as session,
        mock.patch.object(environments, "SMALLEST_MAP_BYTES", 1 << 20),
    ):
        table = session.create_table("t", "ns", 1)
        wait, go = FORK.Pipe(duplex=False)
        child = in_child(read_and_die)
        table.put(0, 0)
        go.send(None)
        assert status(child) == -signal.SIGKILL
        for _ in range(30):
            table.put(0, bytes(100_000))
    assert next(tmp_path.rglob("0.mdb")).stat().st_size <= 1 << 20


def test_a_file_as_large_as_its_map_stays_so_and_an_empty_one_is_damaged(tmp_path):
    with Session(root=tmp_path) as session:
        table = session.parallelize("a").save_as("t", "ns", 1)
        (file,) = tmp_path.rglob("0.mdb")
        environment = environments.environment(str(file))
        for _ in range(3):
            assert len(table) == 1
            os.truncate(file, environment.handle.info()["map_size"])  # As Windows does.
            environment.close()
        assert file.stat().st_size == environments.SMALLEST_MAP_BYTES

        os.truncate(file, 0)
        with pytest.raises(RuntimeError, match=r"damaged.*0\.mdb is empty"):
            len(table)


def test_a_forked_child_uses_the_handle_that_it_inherits(session, space):
    table = session.parallelize(range(300)).save_as("t", space, 2)
    pairs = table.collect()
    next(pairs)
    assert status(in_child(lambda: [table.put(key, -table.get(key)) for key in range(40)])) == 0
    assert [value for _, value in pairs] == list(range(1, 300))
    assert table.get(39) == -39


def test_a_child_process_that_never_stops_its_session_ends_and_cleans_up(tmp_path):
    def work():
        assert Session(None, 1, root=tmp_path).parallelize([1]).map_values(str).get(0) == "1"

    assert status(in_child(work)) == 0
    assert files(tmp_path) == []


def test_more_partitions_than_stay_open(session, space):
    with mock.patch.object(environments, "_MOST_OPEN", 3):
        table = session.parallelize(range(99)).save_as("t", space, 8)
        assert [table.get(key) for key in range(99)] == list(range(99))
        assert len(environments._open) < 8 and len(list(table)) == 99


def test_more_partitions_than_descriptors(tmp_path):
    def work():
        environments._MOST_OPEN = 3
        limit = len(os.listdir("/dev/fd")) + 40
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        with Session(root=tmp_path) as session, mock.patch("os.sysconf", return_value=40):
            table = session.parallelize(range(99)).save_as("t", "ns", 20)
            assert list(table) == list(enumerate(range(99))) == list(round_trip(table))

    assert status(in_child(work)) == 0


def test_several_processes_write_at_once(root):
    def write(number):
        with Session(root=root) as session:
            table = session.create_table("t", "ns", 3)
            for step in range(6):
                table.put((number, step), step)
                table.put_all(dict.fromkeys(range(9), (number, step)))

    assert list(map(status, [in_child(write, number) for number in range(3)])) == [0] * 3
    with Session(root=root) as session:
        rows = dict(session.load("t", "ns"))
    assert len(rows) == 9 + 18 and len({rows[key] for key in range(9)}) == 1


@pytest.mark.parametrize("root", ["files"], indirect=True)
@pytest.mark.parametrize("unlucky", range(5))
def test_a_listing_that_falls_between_two_records_does_not_lose_the_table(root, unlucky):
    calls, entries = itertools.count(), LocalStorage.entries

    def racing(storage, folder):
        found, misses = entries(storage, folder), next(calls) == unlucky
        return {name: size for name, size in found.items() if not (misses and "table-" in name)}

    with Session(root=root) as session:
        session.create_table("t", "ns", 1).put(1, "a")
        with mock.patch.object(LocalStorage, "entries", racing):
            table = session.load("t", "ns")
            table.put(2, "b")
        assert dict(table) == {1: "a", 2: "b"}


def die_at(step):
    """Kill this process just before that one of its steps on the disk."""
    steps, stack = itertools.count(), ExitStack()
    calls = [(os, name) for name in ("fsync", "replace", "rename", "link", "unlink")]
    for owner, name in [*calls, (environments.Environment, "write"), (LocalStorage, "create")]:

        def counted(*args, real=getattr(owner, name), **options):  # noqa: B008
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **options)

        stack.enter_context(mock.patch.object(owner, name, counted))
    return stack


OLD, NEW = dict.fromkeys(range(20), "old"), dict.fromkeys(range(10, 30), "new")


@pytest.mark.parametrize("how", ["put_all", "save_as"])
def test_a_kill_at_any_step_leaves_the_old_table_or_the_new(root, how):
    def write(step):
        session = Session(root=root)
        table, new = session.load("t", "ns"), session.parallelize(NEW, 3, True)
        with die_at(step):
            table.put_all(NEW) if how == "put_all" else new.save_as("t", "ns")

    outcomes, wanted = [], OLD | NEW if how == "put_all" else NEW
    with Session(root=root) as session:
        table = session.parallelize(OLD, 2, True).save_as("t", "ns")
        for step in itertools.count():
            code = status(in_child(write, step))
            rows = {key: table.get(key) for key in range(30) if key in table}
            assert rows in (OLD, wanted) and dict(table) == rows
            outcomes.append(rows == wanted)
            if code == 0:
                break
            assert code == -signal.SIGKILL
            if rows != OLD:
                session.parallelize(OLD, 2, True).save_as("t", "ns")
    assert outcomes == sorted(outcomes) and outcomes[-2] and outcomes.count(False) > 3
    with Session(root=root) as session:
        session.cleanup("*", "ns")
    assert files(root) == []


def test_the_next_session_sweeps_a_killed_ones_tables_and_no_others(root):
    def die():
        session = Session(root=root)
        held = session.parallelize("ab")
        also = held.save_as("temporary", "ns", need_cleanup=True)
        also.save_as("kept", "ns")
        os.kill(os.getpid(), signal.SIGKILL)

    with Session(root=root) as living:
        mine = living.parallelize("xyz")
        assert status(in_child(die)) == -signal.SIGKILL
        assert len({file.parent for file in root.glob("temporary/*/*")}) == 2
        Session(root=root).stop()
        assert len(list(root.glob("temporary/*/*"))) == 1 and mine.get(2) == "z"
        assert os.listdir(root / "tables/ns") == ["kept"]


def test_a_later_format_is_refused_by_name(root):
    with Session(root=root) as session:
        session.create_table("t", "ns", 1)
    (record,) = root.glob("tables/ns/t/table*.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 2}))
    with Session(root=root) as session:
        with pytest.raises(archiver.UnsupportedVersionError, match="format is of version 2"):
            session.load("t", "ns")
        with pytest.raises(archiver.UnsupportedVersionError):
            session.parallelize("a").save_as("t", "ns")


def test_a_later_run_reads_values_as_instances_of_its_own_classes(tmp_path):
    script = """
        import dataclasses, enum, sys
        from archiver.tables import Session

        Point, Colour = dataclasses.make_dataclass("Point", "x"), enum.Enum("Colour", "RED")
        Point.__module__ = __name__

        with Session(max_workers=1, root=sys.argv[1]) as session:
            table = session.create_table("t", "ns", 1)
            if not len(table):
                table.put(0, (Point(1), Colour.RED))
            print(table.get(0) == table.filter(lambda k, v: True).get(0) == (Point(1), Colour.RED))
    """
    assert [python(script, tmp_path).stdout for _ in range(2)] == ["True\n"] * 2


def test_bytecode_of_another_python_is_refused_and_a_class_of_the_script_needs_none(
    root, monkeypatch
):
    row = type("Row", (), {"__module__": "__main__", "twice": lambda self: 2})
    monkeypatch.setattr(sys.modules["__main__"], "Row", row, raising=False)
    with Session(root=root) as session:
        with mock.patch.object(shipping, "_PYTHON", b"3.1"):
            session.create_table("rows", "ns", 1).put("row", row())
            session.create_table("code", "ns", 1).put("code", [lambda: 1])
        rows, code = session.load("rows", "ns"), session.load("code", "ns")

        assert [type(value) for _, value in rows] == [row]
        monkeypatch.delattr(sys.modules["__main__"], "Row")
        for read in (lambda: code.get("code"), lambda: list(code), lambda: list(rows)):
            with pytest.raises(archiver.UnsupportedVersionError, match=r"Python 3\.1, and this is"):
                read()
