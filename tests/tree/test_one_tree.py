"""`ls`, `select=`, outlines and `export` agree on what is at a key."""

import collections
import copy
import datetime as dt
import enum
import io
import json
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import archiver
from archiver import foreign
from archiver.pickling.parse.parser import Parser
from tests.codecs.labelled.commands import run
from tests.fidelity.corpus import same
from tests.helpers import python
from tests.tree.test_select import Batch, Holder, Table

pytestmark = pytest.mark.quick


class Colour(enum.Enum):
    RED = 1


def network():
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    net[0].register_buffer("cache", torch.ones(2), persistent=False)
    net[0].register_buffer("unset", None)
    net.add_module("again", net[0])
    return net


def opened(obj):
    return archiver.open(io.BytesIO(archiver.dumps(obj)))


@pytest.mark.parametrize("save", [archiver.dump, torch.save])
@pytest.mark.parametrize("keys", [("0", "weight"), (0, "weight"), ("0.weight",)])
def test_a_modules_tensor_needs_no_trust_in_the_module(tmp_path, save, keys):
    net = network()
    save({"net": net}, tmp_path / "a.pt")
    same(net[0].weight, archiver.load(tmp_path / "a.pt", select=("net", *keys)))
    with pytest.raises(archiver.UntrustedError) as caught:
        archiver.load(tmp_path / "a.pt", select=("net", "0"))
    assert caught.value.names == ["torch.nn.modules.linear.Linear"]


def test_select_takes_every_key_that_ls_shows(tmp_path):
    noted = Table(size=1)
    noted.size, noted.unit = "the attribute", "m"
    dataset = xr.Dataset({"t": ("x", [1.0, 2.0], {"unit": "K"})}, {"x": [5, 6]}, {"site": "a"})
    state = {"net": network(), "held": Holder(inner=[Batch(1, Holder(a=np.ones(2)))])}
    archiver.dump({**state, "noted": noted, "dataset": dataset}, tmp_path / "a")
    (tree,) = json.loads(run("ls", tmp_path / "a", "--json", "--depth", 20))["dumps"]

    pending, count = [((), tree)], 0
    with archiver.open(tmp_path / "a") as archive:
        while pending:
            path, listed = pending.pop()
            outline = archive.outline()
            for key in path:
                outline = outline[key]
            assert (outline.place, outline.type) == (listed["place"], listed["type"])
            loaded, count = archive.load(select=path, trusted=True), count + 1
            assert type(loaded).__name__ == listed["type"].rpartition(".")[2]
            assert "value" not in listed or loaded == listed["value"]
            for member in listed.get("members", ()):
                key = member["key"] if "key" in member else f".{member['attribute']}"
                pending.append(((*path, int(key) if type(loaded) is list else key), member))
        assert count > 60
        assert archive.load(select=("noted", "size")) == 1
        assert archive.load(select=("noted", "unit")) == "m"
        same(dataset["t"].variable, archive.load(select=("dataset", "t")))


def test_a_key_that_needs_trust():
    with opened({Colour.RED: 1, "other": print}) as archive:
        assert archive.load(select=Colour.RED, trusted=[Colour]) == 1
        with pytest.raises(archiver.SelectionError):
            archive.load(select=Colour.RED)


@pytest.mark.parametrize("make", [dict, collections.OrderedDict, Table])
def test_a_dicts_outline_works_like_a_dict(make):
    day = dt.date(2020, 1, 1)
    with opened(make({0: "a", "b": 2, day: 3})) as archive:
        outline = archive.outline()
    assert len(outline) == 3 and list(outline)[:2] == [0, "b"]
    assert 0 in outline and "b" in outline and day in outline
    assert "a" not in outline and [] not in outline
    assert [outline[key].value for key in outline] == ["a", 2, 3]
    assert [outline[key].value for key in reversed(outline)] == [3, 2, "a"]


def test_other_outlines():
    outline = opened([[7, "x", [1]], {}, np.zeros((4, 2)), Holder(a=1), None]).outline()
    items, empty, array, holder, _ = outline
    assert [item.value for item in items] == [7, "x", None] and len(items) == 3
    assert 7 in items and 0 not in items
    assert [1] in items and (1, 2) in opened({(1, 2), 3}).outline()
    assert (len(empty), array.shape) == (0, (4, 2)) and "a" in holder and "b" not in holder
    assert all(outline)
    with pytest.raises(TypeError, match=r"\[3\] is a .*Holder, and only the outline of a dict"):
        len(holder)


def test_an_open_archive_parses_its_stream_once():
    state = collections.OrderedDict((f"w{n}", np.full(2, n)) for n in range(50))
    with (
        opened(state) as archive,
        mock.patch.object(Parser, "parse", autospec=True, side_effect=Parser.parse) as parse,
        ThreadPoolExecutor(4) as threads,
    ):
        loaded = threads.map(lambda key: archive.load(select=key), state)
        same(list(state.values()), list(loaded))
        assert list(archive.outline()) == list(state) and archive.untrusted() == []
        assert parse.call_count == 1
    with pytest.raises(archiver.UsageError, match="has been closed"):
        archive.load(select="w0")


def spoil(value, seen):
    """Empty every mutable part of a value."""
    if id(value) not in seen:
        seen[id(value)] = value
        held = vars(value) if isinstance(value, Holder) else value
        if isinstance(held, dict | list | tuple):
            for each in list(held.values() if isinstance(held, dict) else held):
                spoil(each, seen)
        if hasattr(held, "clear"):
            held.clear()


VALUES = st.recursive(
    st.integers() | st.binary(max_size=2).map(bytearray) | st.sets(st.integers(), max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | inner.map(lambda each: [each, each])
        | st.dictionaries(st.sampled_from("ab"), inner)
        | inner.map(lambda each: Holder(held=each))
    ),
    max_leaves=8,
)


@given(VALUES)
def test_each_selection_is_a_new_object(value):
    for file in (archiver.dumps({"value": value}), pickle.dumps({"value": value}, 5)):
        with archiver.open(io.BytesIO(file)) as archive:
            for _ in range(2):
                loaded = archive.load(select="value", trusted=[Holder])
                same(value, loaded)
                spoil(
                    [loaded, archive.load(trusted=[Holder]), archive.outline()["value"].value], {}
                )


@pytest.mark.parametrize("source", ["archive", "torch.save", "memory"])
def test_export_of_a_module_writes_its_state_dict(tmp_path, source):
    net, output = network(), tmp_path / "net.safetensors"
    if source == "memory":
        foreign.write(net, output)
    else:
        (archiver.dump if source == "archive" else torch.save)(net, tmp_path / "a.pt")
        run("export", tmp_path / "a.pt", "-o", output)
    fresh = network()
    fresh.load_state_dict(safetensors.torch.load_file(output))
    assert all(map(torch.equal, fresh.state_dict().values(), net.state_dict().values()))


def test_an_outline_of_plain_data_can_be_copied_and_pickled():
    outline = opened({"a": {"b": [1, 2]}}).outline()["a"]
    for twin in (copy.deepcopy(outline), pickle.loads(pickle.dumps(outline))):
        assert (twin["b"][1].value, twin["b"].place) == (2, "['a']['b']")


def test_a_mistyped_key_imports_no_library(tmp_path):
    archiver.dump({np.int64(1): 2}, tmp_path / "a")
    script = """
        import sys, archiver
        outline = archiver.open(sys.argv[1]).outline()
        assert "x" not in outline and "numpy" not in sys.modules
        assert outline[1].value == 2
    """
    python(script, tmp_path / "a")


def test_keys_that_share_a_part_are_built_with_one_copy_of_it():
    shared = frozenset([dt.date(1, 1, 1), *range(5000)])
    with opened({(n, shared): n for n in range(200)}) as archive:
        tracemalloc.start()
        try:
            assert archive.load(select=[(7, shared)]) == 7
            assert tracemalloc.get_traced_memory()[1] < 20 << 20
        finally:
            tracemalloc.stop()


def test_a_later_dump_does_not_change_what_is_selected_from_the_first():
    stream = b"\x80\x04}\x94\x8c\x01aK\x01s.\x80\x04h\x00\x8c\x01aK\x02s."
    with archiver.open(io.BytesIO(stream)) as archive:
        assert archive.untrusted() == [] and archive.load(select="a") == 1


def test_threads_that_select_from_one_torch_file_each_check_its_checksum(tmp_path):
    torch.save({"w": torch.zeros(6 << 20)}, path := tmp_path / "a.pt")
    with open(path, "r+b") as file:
        file.seek(1 << 20)
        file.write(b"\1")

    def select(_):
        with pytest.raises(archiver.CorruptArchiveError, match="fails its checksum"):
            archive.load(select="w")

    with archiver.open(path) as archive, ThreadPoolExecutor(2) as threads:
        list(threads.map(select, range(20)))
