import copy
import dataclasses
import pickle
import sys
from unittest import mock

import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader

import archiver
from archiver.training import Batch, BatchReader
from tests.helpers import round_trip

pytestmark = pytest.mark.quick

TABLE = pa.table(
    {
        "price": [1.0, 2.0],
        "vector": pa.array([[3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        "clicks": [[[3, 4], [5]], [[6], [7, 8]]],
        "user": [10, 11],
        "tags": pa.array([{1: 0.5}, {2: 0.25, 3: 2}], pa.map_(pa.int64(), pa.float32())),
        "prices": [[0.5], []],
        "label": [0.0, 1.0],
        "weight": [2, 3],
        "id": pa.array(["a", "b"]).dictionary_encode(),
        "note": pa.array(["x", None], pa.string_view()),
    }
)
FEATURES = {
    **dict.fromkeys(["price", "vector", "clicks", "prices"]),
    **{name: {"group": "user"} for name in ("user", "tags")},
}
FLAT = {
    "price.values": [[1], [2]],
    "vector.values": [[3, 4], [5, 6]],
    "clicks.values": [3, 4, 5, 6, 7, 8],
    "clicks.key_lengths": [2, 1, 1, 2],
    "clicks.lengths": [2, 2],
    "user.values": [10, 11],
    "user.lengths": [1, 1],
    "user.weights": [1, 1],
    "tags.values": [1, 2, 3],
    "tags.lengths": [1, 2],
    "tags.weights": [0.5, 0.25, 2],
    "prices.values": [[0.5]],
    "prices.lengths": [1, 0],
    "label": [0, 1],
    "weight": [2, 3],
}
TENSORS = 12


@pytest.fixture
def reader(saved):
    roles = {"labels": ["label"], "sample_weights": ["weight"], "reserves": ["id", "note", "user"]}
    return BatchReader(saved(TABLE), 2, features=FEATURES, **roles)


@pytest.fixture
def batch(reader):
    return next(iter(reader))


def check(batch):
    assert {name: tensor.tolist() for name, tensor in batch.to_dict().items()} == FLAT
    assert [batch.reserves.get()] == TABLE.select(["id", "note", "user"]).to_batches()


def test_groups_are_concatenated_tensors(batch):
    check(batch)
    dense, user = batch.dense_features["__BASE__"], batch.sparse_features["user"]
    assert (dense.keys(), dense.length_per_key()) == (["price", "vector"], [1, 2])
    assert dense.values().tolist() == [[1, 3, 4], [2, 5, 6]]
    assert dense["vector"].tolist() == dense.to_dict()["vector"].tolist() == [[3, 4], [5, 6]]
    assert (user.keys(), user.values().tolist()) == (["user", "tags"], [10, 11, 1, 2, 3])
    assert (user.lengths().tolist(), user.offsets().tolist()) == ([1, 1, 1, 2], [0, 1, 2, 3, 5])
    assert user.stride() == 2 and user["tags"].offsets().tolist() == [0, 1, 3]
    clicks, bags = batch.sparse_features["__BASE__"], batch.sequence_mulval_lengths["__BASE__"]
    assert clicks.lengths().tolist() == [3, 3] and clicks.weights_or_none() is None
    assert clicks.weights().tolist() == [1] * 6
    assert (bags.values().tolist(), bags.lengths().tolist()) == ([2, 1, 1, 2], [2, 2])


def test_sparse_dtype_casts_ids_and_their_lengths_alone(batch):
    cast = {name for name, t in batch.to_dict(torch.int16).items() if t.dtype == torch.int16}
    sparse = {name for name in FLAT if name.startswith(("clicks.", "user.", "tags."))}
    assert cast == sparse - {"user.weights", "tags.weights"}
    assert batch.to_dict(torch.int16)["tags.weights"].tolist() == [0.5, 0.25, 2]


def test_an_empty_batch_and_the_tile_size(batch):
    assert (Batch().to_dict(), Batch().reserves.get(), batch.tile_size) == ({}, None, -1)
    tiled = dataclasses.replace(batch, tile_size=4)
    assert tiled.to("cpu").to_dict()["batch_size"].item() == round_trip(tiled).tile_size == 4
    assert round_trip(Batch()).reserves.get() is None


def test_every_tensor_is_moved_pinned_and_recorded(batch):
    moved = batch.to("meta", non_blocking=True)
    assert {name for name, tensor in moved.to_dict().items() if tensor.is_meta} == set(FLAT)
    assert moved.reserves.get() is batch.reserves.get()
    # These two need an accelerator, so torch's own methods are stood in for.
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta")):
        assert all(tensor.is_meta for tensor in batch.pin_memory().to_dict().values())
    with mock.patch.object(torch.Tensor, "record_stream") as record:
        batch.record_stream("stream")
        moved.record_stream("stream")
    assert record.call_args_list == [mock.call("stream")] * TENSORS
    check(batch)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_batch_and_its_reserves_cross_processes_in_shared_memory(reader):
    (batch,) = DataLoader(reader, batch_size=None, num_workers=1, multiprocessing_context="fork")
    check(batch)
    assert all(tensor.is_shared() for tensor in batch.to_dict().values())
    address = batch.reserves.get()["user"].buffers()[1].address
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if "/dev/shm/torch_" in line]
    assert any(int(start, 16) <= address < int(stop, 16) for start, stop in ranges)


def test_a_batch_is_archived_and_loads_with_no_trust(batch, path):
    archiver.dump({"batch": batch}, path)
    with archiver.open(path) as archive:
        assert archive.untrusted() == []
        assert "archiver.training.Batch" in repr(archive.outline())
        check(archive.load()["batch"])
    check(pickle.loads(pickle.dumps(batch)))
    check(copy.deepcopy(batch))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("_lengths", torch.tensor([1, 1, 1, 9])),
        ("_lengths", torch.tensor([3, -1, 1, 2])),
        ("_lengths", torch.tensor([2**62] * 3 + [2**62 + 5])),
        ("_lengths", torch.tensor([1.0, 1, 1, 2])),
        ("_lengths", torch.tensor([2, 1, 2])),
        ("_weights", torch.ones(2)),
        ("_values", [1] * 5),
        ("_counts", [1, 4]),
        ("_keys", ["user", "user"]),
    ],
)
def test_containers_that_contradict_themselves_do_not_load(name, value, batch):
    setattr(batch.sparse_features["user"], name, value)
    with pytest.raises(archiver.CorruptArchiveError):
        round_trip(batch)


def test_a_batch_with_more_in_it_needs_trust(batch):
    batch.step = 3
    with pytest.raises(archiver.UntrustedError):
        round_trip(batch)
    assert round_trip(batch, trusted=[Batch]).step == 3
