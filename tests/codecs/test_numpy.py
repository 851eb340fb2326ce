import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

import archiver
from archiver.codecs.core import table
from tests.fidelity.corpus import same
from tests.helpers import round_trip

NESTED = np.dtype([("a", "u1"), ("b", [("c", ">f4"), ("d", "O")], (2,))], align=True)

DTYPES = [
    *map(np.dtype, "?bhilqBHILQefdgFDGO"),
    *map(np.dtype, ["S0", "U3", "V5", ">c8", "M8", "m8[3ns]", "(2,3)f4"]),
    NESTED,
    np.dtype([]),
    np.dtype([(("Title", "x"), "f4")]),
    np.dtype((np.record, [("x", "f4")])),
    np.dtype(("i4", [("low", "i2"), ("high", "i2")])),
    np.dtype("f4", metadata={"unit": ("m", 1)}),
    np.dtypes.StringDType(),
    np.dtypes.StringDType(na_object=np.nan, coerce=False),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("save", [archiver.dumps, pickle.dumps], ids=["archive", "pickle"])
def test_dtypes_and_their_arrays_load_with_no_trust(dtype, save):
    values = [dtype, np.zeros((2, 3), dtype), np.zeros((), dtype), np.zeros((0, 2), dtype)]
    expected = values if save is archiver.dumps else pickle.loads(save(values))
    loaded = archiver.loads(save(values))
    same(expected, loaded)
    assert loaded[0].type is expected[0].type


@settings(max_examples=100)
@given(
    arrays.arrays(arrays.nested_dtypes(max_leaves=4), arrays.array_shapes(min_dims=0, min_side=0))
)
def test_any_array(array):
    same(array, round_trip(array))
    same(pickle.loads(pickle.dumps(array)), archiver.loads(pickle.dumps(array)))


@pytest.mark.parametrize(
    "scalar",
    [
        *(np.str_(text) for text in ("", "a\0")),
        *(np.bytes_(data) for data in (b"", b"a\0")),
        *(np.void(data) for data in (b"", b"a\0")),
        np.longlong(3),
        np.longdouble(1) / 3,
        np.timedelta64("NaT", "ms"),
        np.zeros(1, NESTED)[0],
        np.rec.fromarrays([[1], [2.0]], names="a,b")[0],
    ],
    ids=repr,
)
def test_scalars(scalar):
    loaded = round_trip(scalar)
    assert (type(loaded), loaded.dtype, repr(loaded)) == (type(scalar), scalar.dtype, repr(scalar))


@pytest.mark.parametrize("trusted", [(), [ml_dtypes.bfloat16], True])
def test_the_types_of_ml_dtypes_need_no_trust(trusted):
    for name in table.ML_DTYPES.split():
        dtype = np.dtype(cls := getattr(ml_dtypes, name))
        array = np.arange(9 * dtype.itemsize, dtype="u1").view(dtype)[::2]
        for value in (array, array[1], array.view(dtype.newbyteorder()), array.view([("a", cls)])):
            loaded = round_trip(value, trusted=trusted)
            assert (type(loaded), loaded.dtype) == (type(value), value.dtype)
            assert loaded.tobytes() == value.tobytes()


def test_a_third_partys_dtype_needs_only_its_own_name(monkeypatch):
    monkeypatch.delitem(table.ALLOWED, "ml_dtypes.uint4")
    array = np.arange(9).astype(ml_dtypes.uint4)[::2]
    with pytest.raises(archiver.UntrustedError) as caught:
        round_trip(array)
    assert caught.value.names == ["ml_dtypes.uint4"]
    same(array, round_trip(array, trusted=[ml_dtypes.uint4]))


def test_an_array_that_owned_its_data_can_be_resized():
    array = round_trip(np.arange(6.0).reshape(2, 3))
    array.resize(8, refcheck=False)
    assert array.tolist() == [0, 1, 2, 3, 4, 5, 0, 0]


class Labelled(np.ndarray):
    __slots__ = ("__dict__", "unit")


def test_a_subclass_keeps_attributes_that_pickle_would_drop():
    base = np.arange(4.0)
    array = base.view(Labelled)
    array.unit, array.me = "m", array
    loaded, loaded_base = round_trip([array, base], trusted=[Labelled])
    assert (type(loaded), loaded.unit) == (Labelled, "m")
    assert loaded.me is loaded
    assert np.shares_memory(loaded, loaded_base)


def special_arrays():
    records = np.ma.array([(1, 2.0)] * 2, [("a", "i4"), ("b", "f8")], mask=[(0, 1)] * 2)
    return [
        np.ma.array([1, 2], hard_mask=True),
        np.ma.array([[1.0, 2.0]], mask=[[0, 1]], fill_value=7).T,
        np.ma.masked,
        records,
        np.char.array(["a", "bc"]),
        np.arange(4.0).reshape(2, 2).view(np.matrix),
        np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
    ]


def test_numpys_own_subclasses():
    same(special_arrays(), round_trip(special_arrays()))
    assert round_trip(np.ma.array([1])).mask is np.ma.nomask


@pytest.mark.parametrize("protocol", range(6))
def test_plain_pickles_of_arrays(protocol):
    cycle = np.empty(1, object)
    cycle[0] = cycle
    data = pickle.dumps([*special_arrays(), np.float32(2), np.str_("é"), np.int64, cycle], protocol)
    same(pickle.loads(data), archiver.loads(data))


@pytest.mark.parametrize("save", [archiver.dumps, pickle.dumps], ids=["archive", "pickle"])
@pytest.mark.parametrize("name", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64", None])
def test_generators_go_on_where_they_were(name, save):
    bits = getattr(np.random, name)(7) if name else 7
    generators = [np.random.default_rng(bits), np.random.RandomState(bits)]
    for generator in generators:
        generator.standard_normal(3)  # Leaves a spare Gaussian in the legacy generator.
    loaded = archiver.loads(save(generators))
    for before, after in zip(generators, loaded):
        same(before.standard_normal(700), after.standard_normal(700))


def test_one_masked_record():
    record = np.ma.array(np.ones(2, "i4,f8"), mask=[(0, 1), (1, 0)])[0]
    assert round_trip(record, trusted=[np.ma.mvoid]).tolist() == (1, None)
