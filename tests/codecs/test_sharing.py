"""Views share memory again, and an archive holds no byte that its views leave out."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import archiver
from archiver.codecs.arrays import strided
from archiver.codecs.torch import memory
from tests.fidelity.corpus import same
from tests.helpers import MIB, round_trip

SHAPE = (6, 5, 8)


@st.composite
def recipes(draw, steps):
    """A way to cut a view out of an array of SHAPE, for NumPy or for torch."""
    cuts = []
    for size in SHAPE:
        low = draw(st.integers(0, size - 1))
        high, step = draw(st.integers(low + 1, size)), draw(st.sampled_from(steps))
        reverse = slice(high - 1, low - 1 if low else None, step)
        cuts.append(slice(low, high, step) if step > 0 else reverse)
    return (
        tuple(cuts),
        draw(st.permutations(range(3))),
        draw(st.sampled_from([None, "bcast", "win"])),
    )


def numpy_view(base, recipe):
    cuts, order, extra = recipe
    view = base[cuts].transpose(order)
    if extra == "win":
        return np.lib.stride_tricks.sliding_window_view(view, min(2, view.shape[2]), axis=2)
    return np.broadcast_to(view, (3, *view.shape)) if extra else view


def torch_view(base, recipe):
    cuts, order, extra = recipe
    view = base[cuts].permute(order)
    if extra == "win":
        return view.unfold(2, min(2, view.shape[2]), 1)
    return view.expand(3, *view.shape) if extra else view


def marked():
    """Each item's eight bytes can be searched for."""
    return (np.arange(np.prod(SHAPE)) + 0x5EC2E7_000000_0100).reshape(SHAPE)


def check(views, chunk_bytes):
    with pytest.MonkeyPatch.context() as patch:  # So that small arrays meet every boundary.
        patch.setattr(strided, "CHUNK_BYTES", chunk_bytes)
        patch.setattr(strided, "_HOLE_BYTES", chunk_bytes)
        data = archiver.dumps(views)
    same(views, archiver.loads(data))
    for index, view in enumerate(views):
        assert archiver.loads(data, select=index).tolist() == view.tolist()
    shown = {item for view in views for item in view.reshape(-1).tolist()}
    for item in set(marked().ravel().tolist()) - shown:
        assert item.to_bytes(8, "little") not in data


CHUNK_SIZES = st.sampled_from([64, 192, MIB])


@settings(max_examples=150)
@given(st.lists(recipes([1, 1, 2, 3, -1, -2]), min_size=1, max_size=4), CHUNK_SIZES)
def test_any_numpy_views(cuts, chunk_bytes):
    base = marked()
    check([numpy_view(base, recipe) for recipe in cuts], chunk_bytes)


@settings(max_examples=150)
@given(st.lists(recipes([1, 1, 2, 3]), min_size=1, max_size=4), CHUNK_SIZES, st.booleans())
def test_any_torch_views(cuts, chunk_bytes, as_on_a_device):
    base = torch.tensor(marked())
    with pytest.MonkeyPatch.context() as patch:
        if as_on_a_device:  # The staging that a GPU gets works on any device.
            patch.setattr(memory, "HostMemory", memory.DeviceMemory)
        check([torch_view(base, recipe) for recipe in cuts], chunk_bytes)


@settings(max_examples=60)
@given(st.lists(recipes([1, 2, -1]), min_size=1, max_size=3))
def test_any_views_of_an_object_array(cuts):
    base = np.array([f"item {n}." for n in range(240)], object).reshape(SHAPE)
    views = [numpy_view(base, recipe) for recipe in cuts]
    data = archiver.dumps(views)
    same(views, archiver.loads(data))
    left_out = set(base.flat) - {item for view in views for item in view.flat}
    assert not [item for item in left_out if item.encode() in data]


def test_far_ends_of_a_storage_keep_their_distance_without_the_bytes_between():
    base = torch.ones(50 * MIB)
    data = archiver.dumps([base[:10], base[-10:]])
    assert len(data) < 4000
    head, tail = archiver.loads(data)
    assert tail.storage_offset() - head.storage_offset() == 50 * MIB - 10
    assert head.as_strided((12,), (1,)).tolist() == [1] * 10 + [0] * 2


def test_views_of_different_types_share_again():
    raw, tensor = np.arange(64, dtype="u1"), torch.arange(64, dtype=torch.uint8)
    views = [raw[3:40], raw[8:32].view("f8"), tensor[3:40], tensor[8:32].view(torch.float64)]
    same(views, round_trip(views))


@pytest.mark.parametrize("skew", range(1, 8))
def test_views_of_memory_that_is_not_aligned(skew):
    """So lie the tied weights of a model that was mapped from a safetensors file."""
    raw = bytearray(range(200))
    tensor = torch.frombuffer(raw, dtype=torch.float64, offset=skew, count=20)
    array = np.frombuffer(raw, "f8", 20, skew)
    views = [tensor, tensor.detach(), tensor[3:], tensor.view(torch.uint8)[5:9], array, array[2:]]
    for some in (views[:4], views[2:4], views[4:], [views[4], np.frombuffer(raw, "f4")]):
        same(some, round_trip(some))


def test_many_columns_of_one_matrix_are_saved_apart():
    matrix = np.random.default_rng(0).random((100, 3000))
    columns = [matrix[:, index] for index in range(0, 3000, 5)]
    data = archiver.dumps(columns)
    assert len(data) < matrix.nbytes / 3
    assert np.array_equal(archiver.loads(data), columns)


def test_fields_that_a_view_left_out_are_not_saved():
    people = np.array([(1, b"SECRET", 2.0)] * 9, [("id", "i4"), ("pin", "S6"), ("score", "f8")])
    public = people[["id", "score"]]
    for value in (public, public[::2], public[0]):
        data = archiver.dumps(value)
        assert b"SECRET" not in data
        same(value, archiver.loads(data))
