import argparse
import array
import collections
import datetime as dt
import io
import pathlib
import pickle
import random
import types
import uuid
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import cloudpickle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import archiver
from tests.fidelity.corpus import same
from tests.helpers import round_trip


def standard_values():
    ordered = collections.OrderedDict(b=1, a=[2])
    ordered._metadata = {"version": 1}
    return [
        dt.datetime(2021, 10, 31, 2, 30, tzinfo=ZoneInfo("Europe/Berlin")),
        dt.time(1, 2, tzinfo=dt.timezone(dt.timedelta(hours=1), "CET")),
        *(dt.date.max, dt.timezone.utc, ZoneInfo.no_cache("UTC"), -dt.timedelta.resolution),
        *(Decimal("-sNaN12"), Fraction(-1, 3), 1 - 2j, uuid.UUID(int=2**100)),
        *(pathlib.Path("/a/b c"), pathlib.Path(), pathlib.PureWindowsPath(r"C:\a")),
        *(ordered, collections.Counter("aab"), collections.deque([1, [2]], 3)),
        *(collections.defaultdict(cls, a=1) for cls in (None, int, list, collections.Counter)),
        *(collections.ChainMap({1: 2}, {}), collections.UserDict(a=1), collections.UserList([1])),
        collections.UserString("text"),
        *(argparse.Namespace(rate=0.1), types.SimpleNamespace(a=[1]), random.Random(5)),
        *(array.array("d", [1.5]), bytearray(b"\xff"), b"\xff", b"", {1}, frozenset({(1,)})),
        *(range(3), slice(1, "a"), ..., NotImplemented, type(None), float),
    ]


@pytest.mark.parametrize("protocol", [None, *range(6)])
def test_standard_data_loads_with_no_trust(protocol):
    values = standard_values()
    same(
        values,
        archiver.loads(
            pickle.dumps(values, protocol) if protocol is not None else archiver.dumps(values)
        ),
    )


def test_standard_data_from_cloudpickle_loads_with_no_trust():
    same(standard_values(), archiver.loads(cloudpickle.dumps(standard_values())))


@pytest.mark.parametrize("trusted", [(), True])
@pytest.mark.parametrize("module", ["pathlib", "pathlib._local"])
def test_a_path_from_another_system_loads_as_a_pure_path(module, trusted):
    data = b"c%s\nWindowsPath\n(VC:\\u005c\nVdata\ntR." % module.encode()
    loaded = archiver.loads(data, trusted=trusted)
    assert (type(loaded), str(loaded)) == (pathlib.PureWindowsPath, "C:\\data")


SIZES = st.sampled_from([0, 3, 65_530, 65_535, 65_536, 70_000])
# Headers of big payloads, as data, must not be taken for the real thing.
DECOYS = st.sampled_from([b"", b"B\x00\x00\x01\x00", b"\x96\x70\x11\x01\0\0\0\0\0", b"\x95"])
BLOBS = st.builds(
    lambda size, end, make: make(b"\x95" * (size - len(end)) + end),
    SIZES,
    DECOYS,
    st.sampled_from([bytes, bytearray, lambda data: data.decode("latin-1").replace("\x95", "B")]),
)


@settings(max_examples=150)
@given(st.lists(st.lists(BLOBS | st.none(), max_size=4) | BLOBS, min_size=1, max_size=3))
def test_any_mix_of_big_and_small_bytes(objects):
    with archiver.Pickler(file := io.BytesIO()) as pickler:
        for obj in objects:
            pickler.dump(obj)
    with archiver.Unpickler(io.BytesIO(file.getvalue())) as unpickler:
        same(objects, list(unpickler))
    blobs = {id(b): b for obj in objects for b in (obj if type(obj) is list else [obj])}.values()
    big = [type(b).__name__ for b in blobs if isinstance(b, bytes | bytearray) and len(b) >= 65_536]
    assert [store.kind for store in archiver.open(io.BytesIO(file.getvalue())).stores] == big


def test_a_buffer_that_an_object_lends_to_pickle_becomes_a_store():
    data = archiver.dumps([pickle.PickleBuffer(bytes(70_000)), array.array("q", range(9000))])
    assert len(archiver.open(io.BytesIO(data)).stores) == 2
    assert archiver.loads(data) == [bytes(70_000), array.array("q", range(9000))]


@st.composite
def graphs(draw):
    """Containers that refer to one another at will, with cycles through tuples too."""
    makers = [list, dict, collections.OrderedDict, collections.deque, types.SimpleNamespace]
    nodes = [make() for make in draw(st.lists(st.sampled_from(makers), min_size=1, max_size=6))]
    pick = st.integers(0, len(nodes) - 1)
    for key, (a, b, wrap) in enumerate(draw(st.lists(st.tuples(pick, pick, st.booleans())))):
        value = (nodes[b], Fraction(key)) if wrap else nodes[b]
        if isinstance(nodes[a], list | collections.deque):
            nodes[a].append(value)
        else:
            (nodes[a] if isinstance(nodes[a], dict) else vars(nodes[a]))[f"k{key}"] = value
    return [nodes[index] for index in draw(st.lists(pick, min_size=1))], tuple(nodes)


@settings(max_examples=150)
@given(graphs())
def test_any_graph_keeps_its_identities(graph):
    same(graph, round_trip(graph))
    same(graph[0][0], round_trip(graph, select=(0, 0)))
