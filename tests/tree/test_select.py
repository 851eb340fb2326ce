"""`select=` and `Archive.outline()`."""

import collections
import datetime as dt
import io
import pickle

import numpy as np
import pytest
import torch

import archiver
from tests.fidelity.corpus import same
from tests.helpers import MIB, bytes_read, python, round_trip

pytestmark = pytest.mark.quick

Batch = collections.namedtuple("Batch", "inputs labels")


class Table(dict):
    pass


class Rows(list):
    pass


class Triple(tuple):
    pass


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


STATE = {
    "model": collections.OrderedDict({"wte.weight": torch.ones(2, 3), "wpe.weight": torch.ones(1)}),
    "batch": Batch((1, 2), np.arange(3)),
    "subclasses": Table(rows=Rows([0, Triple((7, 8, [9]))])),
    "counts": collections.Counter("aab"),
    (1, 2): {None: "none", dt.date(2020, 1, 1): "day", np.int64(4): "four"},
    "holder": Holder(bias=np.zeros(4, "f4")),
    "code": lambda: 1,
}


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("model", STATE["model"]),
        (("model", "wte.weight"), torch.ones(2, 3)),
        (["batch", 1], np.arange(3)),
        (("batch", "inputs", -1), 2),
        (("subclasses", "rows", np.int64(1), 2), [9]),
        (("counts", "a"), 2),
        (((1, 2), None), "none"),
        (((1, 2), dt.date(2020, 1, 1)), "day"),
        (((1, 2), 4), "four"),
        (("holder", "bias"), np.zeros(4, "f4")),
        (("holder", ".bias"), np.zeros(4, "f4")),
    ],
)
def test_select_needs_no_trust_for_what_it_leaves_out(select, expected):
    same(expected, round_trip(STATE, select=select))


def test_select_needs_the_trust_of_what_it_takes():
    with pytest.raises(archiver.UntrustedError) as caught:
        round_trip(STATE, select="holder")
    assert caught.value.names == [f"{__name__}.Holder"]
    same(STATE["holder"], round_trip(STATE, select="holder", trusted=[Holder]))


def test_select_works_on_a_plain_pickle():
    assert archiver.loads(pickle.dumps([Holder(), Batch(1, [2])]), select=(1, 1)) == [2]


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (
            ("model", "wte.wieght"),
            r"\['model'\] has no key 'wte.wieght'. The nearest: 'wte.weight'",
        ),
        ("zzzzzz", "the object has no key 'zzzzzz'. It has 'model', 'batch'"),
        (("batch", 2), r"\['batch'\] has 2 items, and no item 2"),
        (("batch", "label"), "The nearest: 'labels'"),
        (("model", "wte.weight", 0), "is a torch.Tensor"),
        (("holder", "bais"), "Holder, and has no attribute 'bais'. The nearest: 'bias'"),
        (("holder", 0), "Holder, so it has no 0"),
        ([["a"]], r"no key \['a'\]"),
    ],
)
def test_an_unknown_key_names_the_nearest(select, message):
    with pytest.raises(archiver.ArchiveError, match=message) as caught:
        round_trip(STATE, select=select)
    assert isinstance(caught.value, KeyError)


def test_select_applies_to_each_dump_and_follows_the_memo(path):
    base = np.arange(3.0 * MIB)
    head, tail = base[: 2 * MIB], base[MIB:]
    with archiver.Pickler(path) as pickler:
        pickler.dump({"x": head, "other": tail})
        pickler.dump({"x": [head, tail]})
    with archiver.Unpickler(path, select="x") as unpickler:
        first, (again, second) = unpickler
    assert again is first
    assert np.array_equal(first, head)
    assert np.array_equal(second, tail)


@pytest.mark.parametrize("size", [4096, MIB])
def test_one_of_64_tensors_reads_only_its_own_bytes(path, size):
    archiver.dump({index: torch.full((size // 4,), 1.0 * index) for index in range(64)}, path)
    with bytes_read() as overhead:
        archiver.open(path).outline()
    with bytes_read() as total:
        assert archiver.load(path, select=7).unique().tolist() == [7]
    assert size <= total[0] - overhead[0] <= 1.2 * size
    assert overhead[0] < 100_000


def test_one_view_of_a_shared_storage_reads_only_its_chunks(path):
    flat = torch.arange(10.0 * MIB)
    archiver.dump(list(flat.chunk(5)), path)
    with bytes_read() as total:
        assert torch.equal(archiver.load(path, select=3), flat.chunk(5)[3])
    assert total[0] < 9 * MIB


def test_outline(path):
    tied = torch.nn.Parameter(torch.zeros(256, 4, dtype=torch.bfloat16))
    archiver.dump({**STATE, "tied": [tied, tied.detach().T], "step": 7}, path)
    outline = archiver.open(path).outline()

    weight = outline["model"]["wte.weight"]
    assert (weight.type, weight.dtype, weight.shape) == ("torch.Tensor", "float32", (2, 3))
    assert (weight.nbytes, weight.place) == (24, "['model']['wte.weight']")
    assert list(outline["model"].children) == ["wte.weight", "wpe.weight"]
    assert outline["holder"].attributes["bias"].dtype == "float32"
    assert (outline["step"].value, outline["code"].type) == (7, "function")
    assert str(outline["tied"]).splitlines() == [
        "list 2.0 KiB",
        "  0: torch.nn.Parameter bfloat16 [256, 4] 2.0 KiB",
        "  1: torch.Tensor bfloat16 [4, 256] 2.0 KiB",
    ]


def test_an_outline_imports_nothing_and_reads_no_store(tmp_path):
    archiver.dump(STATE, tmp_path / "a")
    for part in tmp_path.rglob("*.bin"):
        part.unlink()
    script = """
        import sys, archiver
        with archiver.open(sys.argv[1]) as archive:
            print(archive.outline(), archive.untrusted())
        assert not {"torch", "numpy", "tests"} & set(sys.modules)
    """
    assert "'wte.weight': torch.Tensor float32 [2, 3] 24 B" in python(script, tmp_path / "a").stdout


class Tagged(tuple):
    def __new__(cls, tag, *items):
        return super().__new__(cls, items)

    def __getnewargs__(self):
        return "tag", *self


class NotedBatch(Batch):
    pass


def test_a_constructors_arguments_are_not_taken_for_items():
    with pytest.raises(archiver.ArchiveError, match="Load this value whole"):
        round_trip(Tagged("tag", 1, 2), select=0)
    noted = NotedBatch(1, 2)
    noted.note = "kept"
    assert round_trip([torch.Size([4, 5]), noted], select=(0, 1)) == 5
    assert round_trip(noted, select="labels") == 2
    for trusted in (True, [NotedBatch]):
        same(noted, round_trip(noted, trusted=trusted))


def test_a_tuple_that_is_a_key_gets_a_hint():
    with pytest.raises(archiver.ArchiveError, match=r"select=\(\(1, 2\),\)"):
        round_trip(STATE, select=(1, 2))


class Named:
    def __init__(self, name):
        self.name = name

    def __hash__(self):
        return hash(self.name)


@pytest.mark.parametrize("trusted", [True, [Named]])
@pytest.mark.parametrize("group", [set, dict.fromkeys])
def test_a_cycle_that_is_entered_at_an_object_hashed_by_an_attribute(group, trusted):
    first, second, file = Named("first"), Named("second"), io.BytesIO()
    first.group = second.group = group([first, second])
    with archiver.Pickler(file) as pickler:
        pickler.dump({"group": first.group, "code": lambda: 1, "one": 1, "members": [second]})
        pickler.dump({"one": second})

    (member,) = archiver.loads(file.getvalue(), select="members", trusted=trusted)
    with archiver.Unpickler(io.BytesIO(file.getvalue()), select="one", trusted=trusted) as later:
        _, again = later

    for loaded in (member, again):
        assert loaded in loaded.group
        assert sorted(each.name for each in loaded.group) == ["first", "second"]


def test_a_missing_key_beside_one_that_cannot_be_hashed():
    stream = b"ccollections\nOrderedDict\n)R]K\x01sVnear\nK\x02s."
    with pytest.raises(KeyError, match="The nearest: 'near'"):
        archiver.loads(stream, select="nearer")


@pytest.mark.parametrize("wrapping", [b"", pickle.TUPLE1])
def test_an_outline_with_a_key_that_cannot_be_hashed(wrapping):
    key = pickle.BYTEARRAY8 + (1).to_bytes(8, "little") + b"a" + wrapping
    stream = b"ccollections\nOrderedDict\n)R" + key + b"K\x01s."
    children = archiver.open(io.BytesIO(stream)).outline().children
    assert [child.value for child in children.values()] == [1]
