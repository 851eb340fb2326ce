"""Opening runs no code."""

import collections
import copyreg
import fractions
import io
import os
import pickle
import sys

import cloudpickle
import numpy as np
import pytest
import torch

import archiver
from archiver import kinds
from archiver.codecs.core import rules, table
from tests.helpers import forge_stream, forged_manifest, round_trip

pytestmark = pytest.mark.quick

CALLS = []


def record(*args):
    CALLS.append(args)


class Reduces:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


class Model:
    class Part:
        pass


class Renamed:
    pass


@pytest.fixture(autouse=True)
def nothing_is_called():
    CALLS.clear()
    yield
    assert not CALLS


@pytest.mark.parametrize("save", [archiver.dumps, pickle.dumps, cloudpickle.dumps])
def test_all_missing_names_are_listed_before_anything_is_built(save):
    data = save([Reduces(record, (1,)), Model(), Model.Part(), os.getcwd, np.zeros(2)])
    names = [f"{__name__}.{name}" for name in ("Model", "Model.Part")]
    with pytest.raises(archiver.UntrustedError, match=r"posix\.getcwd.*trusted=") as caught:
        archiver.loads(data, trusted=[record])
    assert caught.value.names == ["posix.getcwd", *names]
    assert isinstance(caught.value, pickle.UnpicklingError)
    assert archiver.open(io.BytesIO(data)).untrusted() == [
        "posix.getcwd",
        *names,
        f"{__name__}.record",
    ]


def test_classes_functions_and_names_can_be_trusted():
    value = [Model(), Model.Part(), os.getcwd, np.sqrt]
    loaded = round_trip(value, trusted=iter([Model, f"{__name__}.Model.Part", os.getcwd, np.sqrt]))
    assert [*map(type, loaded[:2]), *loaded[2:]] == [Model, Model.Part, os.getcwd, np.sqrt]
    assert type(round_trip(Model(), trusted=Model)) is Model


@pytest.mark.parametrize("entry", ["tests.*", "*", "tests", 3])
def test_there_are_no_wildcards(entry):
    with pytest.raises(archiver.ArchiveError, match=r"wildcards|dotted name"):
        round_trip(Model(), trusted=[entry])


def test_code_by_value_needs_true_whatever_is_listed():
    with pytest.raises(archiver.UntrustedError, match=r"by value.*trusted=True") as caught:
        round_trip(lambda: 1)
    with pytest.raises(archiver.UntrustedError, match="trusted=True"):
        round_trip(lambda: 1, trusted=caught.value.names)


RECORD = b"c%s\nrecord\n" % __name__.encode()
SHORT = b"\x8c%c%s\x8c\x06record\x93" % (len(__name__), __name__.encode())


@pytest.mark.parametrize(
    "stream",
    [
        RECORD + b")R.",
        RECORD + b")R0N.",  # Its result is thrown away.
        b"\x80\x04" + SHORT + b")R.",
        b"(i%s\nrecord\n." % __name__.encode(),
        b"(" + RECORD + b"o.",
        b"\x80\x02" + RECORD + b")\x81.",
        b"ccollections\ndefaultdict\n(" + RECORD + b"tR.",
        b"cthis\ns\n.",
        b"\x80\x04\x8c\x0bcollections\x8c\x17OrderedDict.__getitem__\x93.",
        b"cbuiltins\ngetattr\n(cfractions\nFraction\nV__init__\ntR.",
        b"ccopyreg\n_reconstructor\n(" + RECORD + b"cbuiltins\nobject\nNtR.",
        b"cbuiltins\nlist\n(cbuiltins\ngetattr\ntR.",
    ],
)
def test_every_way_to_name_a_global_is_checked(stream, tmp_path):
    archiver.dump(None, tmp_path / "a")
    forge_stream(tmp_path / "a", stream)  # The manifest claims that the stream names nothing.
    for load in (lambda: archiver.loads(stream), lambda: archiver.load(tmp_path / "a")):
        with pytest.raises(archiver.UntrustedError):
            load()
    assert "this" not in sys.modules


def test_a_cached_extension_code_is_checked_too():
    copyreg.add_extension(__name__, "record", 240)
    try:
        data = pickle.dumps(Reduces(record, ()), 2)
        assert pickle.loads(pickle.dumps(record, 2)) is record  # Fills pickle's cache.
        with pytest.raises(archiver.UntrustedError):
            archiver.loads(data)
        assert round_trip([record, np.arange(2)], trusted=[record])[0] is record
    finally:
        copyreg.remove_extension(__name__, "record", 240)


@pytest.mark.parametrize("trusted", [(), [Model]])
@pytest.mark.parametrize("cls", [fractions.Fraction, collections.Counter, Model])
def test_a_stream_cannot_change_a_class(cls, trusted):
    stream = b"c%s\n%s\n(N}Vmark\nI1\nstb." % (cls.__module__.encode(), cls.__name__.encode())
    with pytest.raises(archiver.ArchiveError):
        archiver.loads(stream, trusted=trusted)
    assert not hasattr(cls, "mark")


def array_with_state(*state):
    make, args, _ = np.zeros(0).__reduce__()
    return Reduces(make, args, state)


def disguised_pointers():
    """A dtype that holds an object, with flags that say it does not."""
    state = (3, "|", None, ("a",), {"a": (np.dtype("O"), 0)}, 8, 1, 0)
    return Reduces(np.dtype, ("V8", False, True), state)


def generator_with_position(position):
    make, args, (state, seeds) = np.random.MT19937(0).__reduce__()
    state["state"]["pos"] = position
    return Reduces(make, args, (state, seeds))


def tensor_with(**changes):
    make, args = torch.zeros(4).__reduce_ex__(2)
    names = "storage", "offset", "shape", "strides", "requires_grad", "hooks"
    return Reduces(make, tuple({**dict(zip(names, args)), **changes}.values()))


def sparse_with(columns):
    parts = torch.tensor([0, 2]), torch.tensor(columns), torch.ones(2), (1, 3)
    return Reduces(torch._utils._rebuild_sparse_tensor, (torch.sparse_csr, parts))


def mask_that_is_another_array():
    """Setting a masked array's state frees its mask's data, which a view would then outlive."""
    victim, masked = np.ones(1000), Reduces()
    swap = Reduces(kinds.numpy_attributes, (masked, {"_mask": victim}))
    state = (1, (1,), np.dtype("u1"), False, b"x", b"\0", swap)
    masked.reduced = (np.ma.core._mareconstruct, (np.ma.MaskedArray, np.ndarray, (0,), "b"), state)
    return masked


def generator_past_its_state():
    state = torch.Generator().get_state()
    state[8:12].view(torch.int32)[0] = state[16:24].view(torch.int64)[0] = 624
    return Reduces(kinds.torch_generator, ("cpu", state))


FIELD_OUTSIDE = (3, "|", None, ("a",), {"a": (np.dtype("f8"), 1 << 20)}, 8, 1, 16)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Reduces(np.ndarray, ((1,), "O", b"A" * 8)),
        lambda: array_with_state(1, (1,), disguised_pointers(), False, b"A" * 8),
        lambda: array_with_state(1, (9,), np.dtype("O"), False, [1]),
        lambda: array_with_state(1, (9,), np.dtype("f8"), False, b"short"),
        lambda: Reduces(np.dtype, ("V8", False, True), FIELD_OUTSIDE),
        lambda: Reduces(np.float64(1).__reduce__()[0], (np.dtype("O"), b"A" * 8)),
        lambda: generator_with_position(-(10**6)),
        lambda: tensor_with(shape=(5,)),
        lambda: tensor_with(offset=1),
        lambda: tensor_with(strides=(-1,)),
        lambda: Reduces(*torch.zeros(4).__reduce_ex__(2), (torch.zeros(1), 0, (9,), (1,))),
        lambda: sparse_with([0, 3]),
        lambda: sparse_with([99, 0]),
        mask_that_is_another_array,
        lambda: Reduces(kinds.method, (np.ndarray, 10**12)),
        generator_past_its_state,
        lambda: Reduces(set, (range(10**12),)),
        lambda: Reduces(bytearray, (10**12,)),
        lambda: Reduces(fractions.Fraction, ("1e999999999",)),
        lambda: Reduces(type, ("Made", (), {})),
        lambda: Reduces(fractions.Fraction, (1, 2), None, None, iter([(1, 2)])),
    ],
)
def test_allowed_names_refuse_what_is_not_data(make):
    with pytest.raises(archiver.CorruptArchiveError, match="cannot be loaded as data"):
        archiver.loads(pickle.dumps(make()))


def test_a_pickle_inside_a_tensors_storage_is_not_run():
    inner = pickle.dumps(Reduces(record, ()))
    with pytest.raises(archiver.CorruptArchiveError):
        archiver.loads(pickle.dumps(Reduces(torch.storage._load_from_bytes, (inner * 5,))))


def test_every_allowed_name_has_a_rule():
    for name in table.ALLOWED:
        assert rules.rule_for(name) is not None


@pytest.mark.parametrize("everything", [False, True])
def test_rename_comes_before_the_trust_check(everything):
    stream = b"\x80\x02cgone.away\nOld\n)\x81}Va\nI1\nsb."
    for new in (f"{__name__}.Renamed", Renamed):
        options = {
            "rename": {"gone.away.Old": new},
            "trusted": everything or [f"{__name__}.Renamed"],
        }
        loaded = archiver.loads(stream, **options)
        assert (type(loaded), vars(loaded)) == (Renamed, {"a": 1})
    with pytest.raises(archiver.UntrustedError, match="Renamed"):
        archiver.loads(stream, rename={"gone.away.Old": Renamed}, trusted=["gone.away.Old"])


@pytest.mark.parametrize("trusted", [True, ["gone.Thing", "sklearn.Gone", "builtins.divmod"]])
def test_a_failed_import_or_rebuild_names_both_versions(tmp_path, trusted):
    import sklearn

    archiver.dump(None, path := tmp_path / "a")
    with forged_manifest(path) as manifest:
        packages = {"gone": ["gone-dist", "4.2"], "sklearn": ["scikit-learn", "0.9"]}
        manifest["content"]["packages"] = packages
    versions = rf"scikit-learn 0\.9 \(here: {sklearn.__version__}\)"
    for stream, message in [
        (b"cgone\nThing\n.", r"Install the package gone-dist \(the writer had 4\.2\)"),
        (b"csklearn\nGone\n.", f"sklearn has no Gone.*{versions}.*rename="),
        (b"\x80\x03cbuiltins\ndivmod\n(I1\nI0\ntR.", f"ZeroDivisionError.*{versions}"),
    ]:
        forge_stream(path, stream)
        with pytest.raises(archiver.ArchiveError, match=message):
            archiver.load(path, trusted=trusted)


def test_an_attribute_that_libraries_obey_needs_trust():
    value = Reduces(collections.OrderedDict, (), {"__array_interface__": {"data": (8, 0)}})
    with pytest.raises(archiver.UntrustedError, match="__array_interface__"):
        round_trip(value)
    assert "__array_interface__" in vars(round_trip(value, trusted=True))


def test_a_reducer_may_return_plain_data():
    values = [Reduces(dict, ({"a": 1},)), Reduces(list, ((1,),)), Reduces(str, ("text",))]
    assert round_trip(values) == [{"a": 1}, [1], "text"]


class Factory:
    @classmethod
    def make(cls):
        return cls

    def name(self):
        return "made"


def test_methods_go_by_name():
    assert round_trip(Factory().name, trusted=[Factory, Factory.name])() == "made"
    assert round_trip(Factory.make, trusted=[Factory, getattr])() is Factory


@pytest.mark.parametrize("trusted", [(), True])
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_plain_file_of_several_pickles(protocol, trusted):
    first, second, separate, shared = ["first"], ["second"], io.BytesIO(), io.BytesIO()
    pickler, values = pickle.Pickler(shared, protocol), [[first, first], [second, second, first]]
    for value in values:
        pickle.dump(value, separate, protocol)
        pickler.dump(value)
    for file in (separate, shared):
        with archiver.Unpickler(io.BytesIO(file.getvalue()), trusted=trusted) as unpickler:
            assert list(unpickler) == values
