"""Whatever a small file declares or repeats, each command ends soon, with a result or a limit."""

import gzip
import os
import pickle
import random
import resource
import shutil
import signal
import zipfile
from base64 import b64decode, b64encode
from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zstandard

import archiver
from archiver import foreign, kinds, limits
from archiver.inspection import sizes, tables
from archiver.tables import Session
from archiver.tables.backends import environments
from fuzz import commands, memory
from tests import expendable
from tests.helpers import forge_stream, forged_manifest
from tests.pickling.test_trust import Reduces

LIMIT = "which is archiver's limit"
EXPORTS = ("npz", "safetensors", "pt", "zarr", "csv", "parquet")


def outcome(*arguments):
    """Return a command's output or its refusal. The process dies after 10 seconds of CPU."""
    expendable.note(arguments)
    memory.cap(1 << 40)  # On first use, Arrow reserves much memory that it never touches.
    pa.array([1]).cast(pa.string())
    memory.cap(1 << 30)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 28, resource.RLIM_INFINITY))
    output = f"{arguments[1]}.out"
    signal.setitimer(signal.ITIMER_PROF, 10)
    try:
        commands.run(*arguments, output=output)
    except archiver.ArchiveError as error:
        return str(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    with open(output) as file:
        return file.read(10_000)


def command(*arguments):
    return expendable.run(outcome, *arguments)


def with_fewer_steps(*arguments):
    """The whole allowance takes seconds, so this starts from a smaller one."""
    usual, limits.WALK_STEPS = limits.WALK_STEPS, limits.WALK_STEPS._replace(most=10_000)
    try:
        return outcome(*arguments)
    finally:
        limits.WALK_STEPS = usual


def quickly(*arguments):
    return expendable.run(with_fewer_steps, *arguments)


def doubled(leaf, link=lambda inner: [inner, inner]):
    for _ in range(60):
        leaf = link(leaf)
    return leaf


def saved(obj, path):
    archiver.dump(obj, path, durable=False)
    return path


def tangle():
    lists = [[] for _ in range(20)]
    for each in lists:
        each += lists
    return lists[0]


def broadcast(inner):
    array = np.empty(1, object)
    array[0] = inner
    return np.broadcast_to(array, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda leaf: doubled(leaf),
        lambda leaf: doubled(leaf, lambda inner: (inner, inner)),
        lambda leaf: doubled(leaf, lambda inner: OrderedDict(a=inner, b=inner)),
        lambda leaf: doubled(leaf, broadcast),
        lambda leaf: doubled(np.full(2, leaf)),
        lambda leaf: [tangle(), leaf],
        lambda leaf: [str(leaf) * 50_000] * 500,
    ],
)
def test_values_that_repeat_their_parts(make, tmp_path):
    a, b = (saved(make(leaf), tmp_path / f"{leaf}.zip") for leaf in (1, 2))
    assert LIMIT not in command("ls", a)
    assert LIMIT not in command("show", a, "--json")
    assert quickly("diff", a, b)


def test_an_export_of_a_doubling_list(tmp_path):
    path = saved(doubled(np.ones(1)), tmp_path / "a.zip")
    for suffix in ("npz", "safetensors", "zarr"):
        assert LIMIT in quickly("export", path, "-o", tmp_path / f"out.{suffix}")
    assert not command("export", path, "-o", tmp_path / "out.pt")  # It keeps what is shared.
    assert [file.name for file in tmp_path.glob("out.*")] == ["out.pt"]


def test_cells_that_repeat_their_parts_or_hold_themselves(tmp_path):
    for number, cell in enumerate([doubled(1), tangle()]):
        path = saved(pd.DataFrame({"a": pd.Series([None, cell])}), tmp_path / f"{number}.zip")
        assert LIMIT in command("show", path)
        for suffix in ("csv", "parquet"):
            assert LIMIT in command("export", path, "-o", tmp_path / f"out.{suffix}")


def test_cells_that_arrow_has_no_type_for(tmp_path):
    columns = {"a": pd.Series(["\ud800"], dtype=object), "b": pd.arrays.SparseArray([1.5])}
    shown = command("show", saved(pd.DataFrame(columns), tmp_path / "a.zip"))
    assert "\\ud800" in shown and "1.5" in shown
    sparse = saved(pd.DataFrame({"b": columns["b"]}), tmp_path / "b.zip")
    assert "cannot be written" in command("export", sparse, "-o", tmp_path / "out.parquet")


def test_a_frame_s_view_whose_value_is_no_frame(tmp_path):
    path = saved(pd.DataFrame({"a": [{}]}), tmp_path / "a")
    with forged_manifest(path) as manifest:
        manifest["content"]["views"][0]["library"] = "dask"
    assert "malformed" in command("show", path)


def test_an_array_that_a_stream_has_given_items(tmp_path):
    (tmp_path / "a").write_bytes(pickle.dumps(np.ones(3), 2)[:-1] + b"K\7a.")
    assert "7" in command("show", tmp_path / "a", "0")


def test_a_time_zone_that_is_not_text(tmp_path):
    path = saved(
        pa.table({"a": pa.array([[1]], pa.list_(pa.timestamp("s", "UTC")))}), tmp_path / "a"
    )
    with forged_manifest(path) as manifest:
        meta = manifest["content"]["stores"][0]["meta"]
        meta["schema"] = b64encode(b64decode(meta["schema"]).replace(b"UTC", b"U\xb8C")).decode()
    assert "malformed" in command("show", path)


def test_cells_that_take_no_bytes(tmp_path):
    lists = pa.LargeListArray.from_arrays(
        [0, 1 << 40], pa.NullArray.from_buffers(pa.null(), 1 << 40, [None])
    )
    path = saved(pa.table({"a": lists}), tmp_path / "a.zip")
    assert LIMIT in command("show", path)
    assert LIMIT in command("export", path, "-o", tmp_path / "out.parquet")


@pytest.mark.parametrize("kind", ["dictionary", "runs", "lists", "objects"])
def test_rows_that_repeat_a_long_text(kind, tmp_path):
    rows, text = 10_000, pa.array(["a" * 10**6])
    zeros = np.zeros(rows, "i4")
    column = {
        "dictionary": lambda: pa.DictionaryArray.from_arrays(zeros, text),
        "runs": lambda: pa.RunEndEncodedArray.from_arrays([rows], text),
        "lists": lambda: pa.ListArray.from_arrays(
            [0, rows], pa.DictionaryArray.from_arrays(zeros, text)
        ),
        "objects": lambda: pd.Categorical.from_codes(zeros, ["a" * 10**6, 1]),
    }[kind]()
    path = saved((pd.DataFrame if kind == "objects" else pa.table)({"a": column}), tmp_path / "a")
    refusal = command("export", path, "-o", tmp_path / "out.csv")
    assert "would take at least 10,000,0" in refusal and LIMIT in refusal
    assert kind != "lists" or LIMIT in command("show", path)


def test_a_table_that_the_disk_has_no_room_for(tmp_path, monkeypatch):
    labels = pd.Categorical.from_codes(np.arange(3000) % 2, ["a" * 999, "b" * 999])
    path = saved(pd.DataFrame({"label": labels, "n": range(3000)}), tmp_path / "a")
    monkeypatch.setattr(tables, "_SLICE_BYTES", 100_000)
    commands.run("export", path, "-o", tmp_path / "whole.csv")
    assert pd.read_csv(tmp_path / "whole.csv")["label"].tolist() == list(labels)
    usage = namedtuple("usage", "total used free")(10**9, 10**9 - 5, 5)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(archiver.ArchiveError, match="3,003,000 bytes, and the disk has 5"):
        commands.run("export", path, "-o", tmp_path / "out.csv")


@pytest.mark.parametrize("make", [lambda: None, lambda: SimpleNamespace(a=1, b=[0.5])])
def test_looking_at_many_equal_values_that_are_compressed(make, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    for path, last in (a, 1), (b, 2):
        archiver.dump(
            [*(make() for _ in range(20_000)), np.ones(1), last], path, compression="zstd"
        )
    assert LIMIT not in quickly("ls", a)
    assert "[20001]" in quickly("diff", a, b)


def test_many_owners_of_one_large_value(tmp_path):
    shared = [[] for _ in range(3000)]
    path = saved([np.ones(1), *([shared] for _ in range(3000))], tmp_path / "a.zip")
    assert LIMIT not in command("ls", path)
    assert LIMIT in quickly("ls", path, "--all")


def test_keys_that_are_wide_at_each_level(tmp_path):
    key = 1
    for _ in range(4):
        key = frozenset((key, number) for number in range(60))
    a, b = (saved({key: leaf}, tmp_path / f"{leaf}.zip") for leaf in (1, 2))
    assert LIMIT in quickly("diff", a, b)


@pytest.mark.parametrize("start", [b"", b"U\1\xff0"], ids=["fast", "slow"])
def test_a_key_that_doubles(start, tmp_path):
    key = b"N" + b"2\x86" * 60
    uses = [b"}%bNs", b"(%b\x91", b"\x8f(%b\x90", b"cbuiltins\nset\n]%ba\x85R"]
    uses += [b"ccollections\nOrderedDict\n)R%bNs", b"cbuiltins\ndict\n]%bN\x86a\x85R"]
    for use in uses:
        (tmp_path / "a").write_bytes(start + use % key + b".")
        assert LIMIT not in command("ls", tmp_path / "a")
        with pytest.raises(archiver.RefusedError, match=r"hashing or comparing.*limit"):
            expendable.run(load, tmp_path / "a")


def equal_frozensets(between=b""):
    """Opcodes that leave two frozensets on the stack, each made of its own copies of the parts."""
    opcodes, index = b"", 0
    for start in (b"", between):
        opcodes += start + b"(N\x91\x94"
        for _ in range(60):
            below = b"j" + index.to_bytes(4, "little")
            opcodes += b"0(%bK\0\x86\x94%bK\1\x86\x94\x91\x94" % (below, below)
            index += 3
        index += 1
    return opcodes


def refusal(path, how):
    memory.cap(1 << 30)
    signal.setitimer(signal.ITIMER_PROF, 10)
    try:
        return len(archiver.open(path).lazy() if how == "lazy" else archiver.load(path, select=how))
    except archiver.ArchiveError as error:
        return str(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@pytest.mark.parametrize(
    "body",
    [
        b"(%b\x91\x94" % equal_frozensets(),
        b"\x8f(%b\x90" % equal_frozensets(),
        b"cbuiltins\nset\n(%bl\x85R" % equal_frozensets(),
        b"}(%bNu" % equal_frozensets(between=b"N"),
    ],
    ids=["frozenset", "set", "call", "dict"],
)
def test_equal_frozensets_that_repeat_their_parts(body, tmp_path):
    stream = b"\x80\4" + b"N0" * 5000 + body + b"."  # Long enough for a sealed load.
    (tmp_path / "plain").write_bytes(stream)
    forge_stream(saved(None, tmp_path / "archive"), stream)
    for path in tmp_path / "plain", tmp_path / "archive":
        assert "hashing or comparing" in expendable.run(refusal, path, None)
        assert LIMIT not in command("ls", path)


def test_frozensets_that_repeat_their_parts_load_if_none_are_compared():
    def link(inner):
        return frozenset({(inner, 0), (inner, 1)})

    for value in archiver.loads(archiver.dumps([doubled(1, link), doubled(1, link)])):
        for _ in range(60):
            (value, first), (other, second) = value
            assert value is other and first + second == 1
        assert value == 1


def test_a_key_that_doubles_is_not_hashed_to_find_another(tmp_path):
    key = b"N" + b"2\x86" * 60
    array = pickle.dumps(np.ones(1), 2)[2:-1]
    (tmp_path / "a").write_bytes(b"\x80\2}%b%bs." % (key, array))
    for how in (1.5, "lazy"):
        assert "hashing or comparing" in expendable.run(refusal, tmp_path / "a", how)


@pytest.mark.parametrize("part", ["formats", "titles"])
def test_a_dtype_that_doubles(part, tmp_path):
    struct = (
        b"carchiver.kinds\nnumpy_dtype\n(Vnames\n]Va\naVb\naVformats\n]%baVoffsets\n]K\0aK\0a"
        b"Vtitles\n]%baNaVitemsize\nK\1Valigned\n\x89Vbase\ncnumpy\nvoid\nd\x85Rq\x000"
    )
    body = b"Vu1\nq\x000" + struct % (b"h\0ah\0", b"N") * 60
    if part == "titles":
        body = struct % (b"Vu1\naVu1\n", b"N" + b"2\x86" * 60)
    (tmp_path / "a").write_bytes(b"\x80\4" + body + b"}h\0Ns.")
    assert "fields, which is archiver's limit" in expendable.run(refusal, tmp_path / "a", None)


@pytest.mark.parametrize("state", [b"Nb", b"h\0h\1N\x86R0"], ids=["build", "setter"])
def test_an_object_that_gets_state_after_state(state, tmp_path):
    (tmp_path / "a").write_bytes(b"cx\ny\nq\0)Rq\1" + state * 1000 + b".")
    assert "more than 100 times" in command("ls", tmp_path / "a")


def test_a_listing_does_no_arithmetic_on_huge_numbers(tmp_path):
    numbers = (pickle.dumps(random.Random(n).getrandbits(10**7), 2)[2:-1] for n in (1, 2))
    (tmp_path / "a").write_bytes(b"cfractions\nFraction\n%b%b\x86R." % (*numbers,))
    assert "fractions.Fraction" in command("ls", tmp_path / "a")


def wide_lists():
    seed = 1
    for _ in range(8):
        seed = [seed] * 100
    return seed


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "make", [lambda: np.matrix([[1, 2]]), lambda: np.broadcast_to(1, 1 << 40), wide_lists]
)
def test_a_seed_that_numpy_would_flatten_without_end(make, tmp_path):
    path = saved(Reduces(kinds.numpy_seed_sequence, (make(), (), 4, 0)), tmp_path / "a")
    assert "not made of numbers" in expendable.run(refusal, path, None)


def test_doubling_tuples_load_with_their_sharing():
    value = archiver.loads(archiver.dumps(doubled(1, lambda inner: (inner, inner))))
    for _ in range(60):
        assert type(value) is tuple and value[0] is value[1]
        value = value[0]
    assert value == 1


@pytest.mark.parametrize(
    "change",
    [{"shape": [2**40]}, {"shape": [2**40], "strides": [0]}, {"shape": [2], "strides": [2**39]}],
)
def test_a_view_that_declares_more_than_its_store_has(change, tmp_path):
    for fill in (1, 2):
        array = np.full(1 << 10, fill, "u1")
        with forged_manifest(saved({"a": array}, tmp_path / f"{fill}")) as manifest:
            manifest["content"]["stores"][0]["meta"]["extents"] = [[0, 1 << 10], [2**40, 2**40]]
            manifest["content"]["views"][0].update(change)
    assert LIMIT in command("show", tmp_path / "1", "a")
    assert LIMIT in command("diff", tmp_path / "1", tmp_path / "2")
    for suffix in EXPORTS[:4]:
        refusal = command("export", tmp_path / "1", "-o", tmp_path / f"out.{suffix}")
        assert LIMIT in refusal
        assert "strides" in change or "would write 1,099,511,627,776 bytes" in refusal


@pytest.mark.parametrize("dump", [saved, lambda obj, path: path.write_bytes(pickle.dumps(obj))])
def test_an_export_of_one_array_under_many_names(dump, tmp_path):
    dump([np.ones(1 << 20, "u1")] * 2000, path := tmp_path / "a.zip")
    assert "would write 2,097,152,000 bytes" in command("export", path, "-o", tmp_path / "o.npz")


def test_an_export_that_the_disk_has_no_room_for(tmp_path, monkeypatch):
    usage = namedtuple("usage", "total used free")(10**9, 10**9 - 5, 5)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(archiver.ArchiveError, match="take 2,097,152 bytes, and the disk has 5"):
        foreign.write(np.ones(1 << 21, "u1"), tmp_path / "new" / "a.npy")
    assert not list(tmp_path.iterdir())


def load(path, max_objects=None):
    return len(archiver.load(path, max_objects=max_objects))


def test_a_small_file_of_many_objects(tmp_path):
    (tmp_path / "a").write_bytes(zstandard.compress(b"\x80\x04](" + b"]" * (60 << 20) + b"e."))
    assert "objects, which is archiver's limit" in command("ls", tmp_path / "a")


MANY = 400_000
BOMBS = {
    "sets": b"(" + b"\x8f" * MANY + b"l.",
    "references": b"(" + b"N" * 4 * MANY + b"l.",
    "calls": b"cbuiltins\nobject\nq\0(" + b"h\0)R" * MANY + b"l.",
    "classes": b"cbuiltins\ntype\nq\0(" + b"h\0N\x85R" * (MANY // 20) + b"l.",
    "slow unpickler": b"(U\1\xff" + b"]" * MANY + b"l.",
    "dumps": b"N." * MANY,
    "second dump": b"N.(" + b"]" * MANY + b"l.",
}


@pytest.mark.parametrize("name", BOMBS)
def test_each_way_to_make_objects_counts(name, tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(zstandard.compress(BOMBS[name]))
    monkeypatch.setenv("ARCHIVER_MAX_OBJECTS", "1000")
    with pytest.raises(archiver.RefusedError, match="max_objects="):
        commands.run("ls", tmp_path / "a")


def test_copies_of_one_list_count(tmp_path):
    copies = b"cbuiltins\nlist\nq\0(" + b"N" * 50_000 + b"l\x85q\1(" + b"h\0h\1R" * 10_000 + b"l."
    (tmp_path / "a").write_bytes(copies)
    with pytest.raises(archiver.RefusedError, match="objects, which is archiver's limit"):
        expendable.run(load, tmp_path / "a", 1_000_000)


@pytest.mark.parametrize(
    "call",
    [b"decimal Decimal", b"archiver.kinds path PurePath", b"archiver.kinds numpy_scalar <U1"],
)
def test_copies_of_one_long_text_count(call, tmp_path):
    """The opcodes are those that a sealed load accepts."""
    module, name, *first = (b"\x8c%c%b" % (len(word), word) for word in call.split())
    text = b"X" + (50_000).to_bytes(4, "little") + b"1" * 50_000
    start = b"\x80\4%b%b\x93\x94(%bt\x94(" % (module, name, b"".join([*first, text]))
    forge_stream(path := saved(None, tmp_path / "a"), start + b"h\0h\1R" * 3000 + b"t\x94.")
    with pytest.raises(archiver.RefusedError, match="objects, which is archiver's limit"):
        archiver.load(path, max_objects=1_000_000)


def test_a_caller_raises_the_limit_for_any_kind_of_file(monkeypatch):
    value = [[] for _ in range(MANY)]
    stream = pickle.dumps(value)
    packed = [zstandard.compress(stream), archiver.dumps(value, compression="zstd")]
    packed.append(gzip.compress(archiver.dumps(value)))
    packed.append(memory.zipped({"a/data.pkl": stream, "a/version": b"3"}, zipfile.ZIP_DEFLATED))
    monkeypatch.setenv("ARCHIVER_MAX_OBJECTS", "1000")
    for data in packed:
        with pytest.raises(archiver.RefusedError, match="max_objects="):
            archiver.loads(data)
        assert len(archiver.loads(data, max_objects=2 * MANY)) == MANY
    assert len(archiver.loads(packed[0], trusted=True)) == MANY
    with pytest.raises(archiver.UsageError, match="max_objects"):
        archiver.loads(stream, max_objects=0)


@pytest.mark.parametrize(
    "read",
    [
        lambda run, **limit: archiver.open(run.path(1), **limit).load(),
        lambda run, **limit: archiver.Unpickler(run.path(1), **limit).load(),
        lambda run, **limit: archiver.load_into({"step": 0}, run.path(1), strict=False, **limit),
        lambda run, **limit: run.restore(**limit),
        lambda run, **limit: run.restore_into({"step": 0}, **limit),
    ],
    ids=["open", "Unpickler", "load_into", "restore", "restore_into"],
)
def test_every_way_to_load_takes_the_limit(read, tmp_path, monkeypatch):
    run = archiver.Checkpoints(tmp_path, compression="zstd")
    run.save(1, {"step": 1, "lists": [[] for _ in range(MANY)]})
    monkeypatch.setenv("ARCHIVER_MAX_OBJECTS", "1000")
    with pytest.raises(archiver.CorruptArchiveError, match="max_objects="):
        read(run)
    assert read(run, max_objects=2 * MANY)


def test_text_is_not_taken_for_opcodes():
    value = ["R" * 90 + str(number % 10) for number in range(20_000)]
    assert archiver.loads(zstandard.compress(pickle.dumps(value)), max_objects=30_000) == value


def read_cut_tables(root):
    with Session(root=root, max_workers=1) as session:
        table = session.create_table("t", "ns", 1)
        table.put_all([*((key, "v" * 100) for key in range(500)), (500, "v" * 50_000)])
        (file,) = root.rglob("0.mdb")
        whole, refusals = file.read_bytes(), []
        for size in (100, 4096, 8192, len(whole) // 2 & -4096, len(whole) - 4096, len(whole) - 1):
            expendable.note(size)
            environments.environment(str(file)).close()
            file.write_bytes(whole[:size])
            try:
                refusals.append(len(list(session.load("t", "ns").collect())))
            except archiver.CorruptArchiveError as error:
                refusals.append(isinstance(error, archiver.TableError) and "damaged" in str(error))
    return refusals


def test_a_named_table_that_is_cut_short(tmp_path):
    assert expendable.run(read_cut_tables, tmp_path) == [True] * 6


def test_a_table_whose_last_pages_were_never_written_opens(tmp_path):
    with Session(root=tmp_path, max_workers=1) as session:
        table = session.create_table("t", "ns", 1)
        table.put(1, "a")
        (file,) = tmp_path.rglob("0.mdb")
        environment = environments.environment(str(file))

        def add_and_remove(transaction):
            transaction.put(b"k", bytes(100_000))
            transaction.delete(b"k")

        for number in range(3):
            table.put(1, str(number))
        environment.write(add_and_remove)
        assert os.path.getsize(file) < (environment.handle.info()["last_pgno"] + 1) * 4096
        environment.close()
        assert list(table.collect()) == [(1, "2")]


def size_as_text(value):
    if isinstance(value, dict | list):
        return 1 + sum(map(size_as_text, value.values() if isinstance(value, dict) else value))
    return 1 + len(value) if isinstance(value, str) else 1


def test_the_size_of_each_row_in_any_nesting_of_types():
    choose = random.Random(0)

    def column(rows, depth):
        if not depth:
            kind = choose.choice([pa.string(), pa.large_string(), pa.string_view()])
            return pa.array(["a" * choose.randrange(30) for _ in range(rows)], kind)
        inner = column(2 * rows + 3, depth - 1).slice(3)
        picks = pa.array([choose.randrange(rows) for _ in range(rows + 1)], pa.int32())
        return choose.choice(
            [
                lambda: pa.DictionaryArray.from_arrays(picks[1:], inner),
                lambda: pa.RunEndEncodedArray.from_arrays([1, rows + 1], inner[:2]).slice(1),
                lambda: pa.StructArray.from_arrays([inner[:rows], inner[rows:]], ["a", "b"]),
                lambda: pa.FixedSizeListArray.from_arrays(inner, 2),
                lambda: pa.ListArray.from_arrays(picks.sort(), inner),
                lambda: pa.ListViewArray.from_arrays(picks[:-1], picks.sort()[:-1], inner),
            ]
        )()

    for _ in range(100):
        made = column(4, choose.randrange(4)).slice(1)
        assert [*sizes.row_sizes(made, text=True)] == [*map(size_as_text, made.to_pylist())]
