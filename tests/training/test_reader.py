import itertools
import json
import pickle
import shutil
import threading

import numpy as np
import pyarrow as pa
import pytest
import torch.distributed as dist
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import archiver
from archiver.codecs.frames import tiling
from archiver.errors import UsageError
from archiver.training import BatchReader, slice_rows
from tests.checkpoints.ranks import on_ranks
from tests.helpers import bytes_read

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork", "ignore:.*worker processes in total", "ignore:.*set_vital"
)
PARTITION_BYTES = 5000 * 8
"""Of one column. The manifest is smaller."""
FORKED = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork"}


def table(start, stop):
    return pa.table({"n": np.arange(start, stop)})


def rows(batches):
    return [batch.labels["n"].tolist() for batch in batches]


def flat(batches):
    return [row for batch in rows(batches) for row in batch]


def numbers(paths, batch_size=4, **options):
    return BatchReader(paths, batch_size, labels=["n"], **options)


@pytest.fixture
def chain(saved, monkeypatch):
    """The numbers below 49, in three tables of two archives, and partitions of ten rows."""
    monkeypatch.setattr(tiling, "PARTITION_ROWS", 10)
    return [
        saved({"a": table(0, 23), "none": table(0, 0), "b": [table(23, 30)]}),
        saved(table(30, 49)),
    ]


def test_batches_run_on_through_partitions_tables_and_archives(chain, monkeypatch):
    assert rows(numbers(chain)) == [list(range(n, min(n + 4, 49))) for n in range(0, 49, 4)]
    assert flat(numbers(chain[0], select="b")) == list(range(23, 30))
    assert rows(numbers(chain[0], select="none")) == []
    monkeypatch.chdir(chain[1].parent)
    reader = numbers(chain[1].name, 100)
    monkeypatch.chdir("/")
    assert rows(reader) == [list(range(30, 49))]


def test_several_dumps_and_a_table_that_is_named_twice(path):
    first, cycle = table(0, 2), []
    cycle += [cycle, first, first, pa.array([9])]
    with archiver.Pickler(path) as pickler:
        pickler.dump(cycle)
        pickler.dump(table(2, 4))
    assert rows(numbers(path)) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("even", [True, False])
def test_ranks_share_the_rows(chain, seed, even, monkeypatch):
    reader, ranks = numbers(chain, seed=seed, even=even), []
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        ranks.append(list(reader))
        slices = slice_rows([23, 0, 7, 19], rank, 3, 4, even=even)
        own = [first + n for first, each in zip([0, 23, 23, 30], slices) for n in range(*each)]
        assert (flat(ranks[-1]) == own) == (seed is None)
    assert list(map(len, ranks)) == ([4, 4, 4] if even else [5, 4, 4])
    seen = flat(itertools.chain(*ranks))
    assert len(seen) == len(set(seen)) == (48 if even else 49)


def test_a_seed_shuffles_partitions_and_rows_anew_for_each_epoch(chain):
    reader, orders = numbers(chain, seed=0), []
    for epoch in (0, 1, 2, 3, 0):
        reader.set_epoch(epoch)
        orders.append(flat(reader))
        assert sorted(orders[-1]) == list(range(49))
    assert len({*map(tuple, orders)}) == 4 and orders[0] == orders[4] == flat(
        numbers(chain, seed=0)
    )
    assert len({min(order[:3]) // 10 for order in orders}) > 1
    assert flat(numbers(chain, seed=-1)) != orders[0]
    # Saved states count on this order.
    assert orders[0][:6] == [20, 21, 22, 25, 29, 24]


def test_only_a_workers_own_rows_and_columns_are_read(saved, monkeypatch):
    monkeypatch.setattr(tiling, "PARTITION_ROWS", 5000)
    path = saved(pa.table({name: np.arange(80_000) for name in "abn"}))
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "1")
    for seed in (None, 1):
        reader = numbers(path, 5000, features=[], seed=seed)
        with bytes_read() as total:
            assert len(flat(reader)) == 20_000
        assert total[0] // PARTITION_BYTES == 4
        reader.load_state_dict({**reader.state_dict(), "batches": 3})
        with bytes_read() as total:
            assert len(flat(reader)) == 5000
        assert total[0] // PARTITION_BYTES == 1


def test_one_partition_is_read_ahead_and_a_dropped_iterator_ends_its_thread(saved, monkeypatch):
    monkeypatch.setattr(tiling, "PARTITION_ROWS", 5000)
    batches = iter(numbers(saved(table(0, 40_000))))
    before = set(threading.enumerate())
    with bytes_read() as total:
        next(batches)
        del batches
    assert total[0] // PARTITION_BYTES == 2 and set(threading.enumerate()) <= before


@pytest.mark.parametrize("seed", [None, 3])
def test_a_state_resumes_after_any_batch(chain, seed):
    reader = numbers(chain, seed=seed)
    reader.set_epoch(2)
    states = [reader.state_dict()]
    whole = rows(batch for batch in reader if not states.append(reader.state_dict()))
    for done, state in enumerate(states):
        resumed = numbers(chain, seed=seed)
        resumed.load_state_dict(json.loads(json.dumps(state)))
        if done % 2:
            resumed.set_epoch(2)
        assert resumed.state_dict() == state
        assert rows(resumed) == whole[done:]
        assert rows(resumed) == whole
    for each in (reader, resumed):
        each.load_state_dict(states[3])
        each.set_epoch(3)
    assert len(flat(resumed)) == 49 and rows(reader) == rows(resumed)


def test_a_state_is_used_once_though_each_epoch_has_a_new_worker(chain):
    reader = numbers(chain)
    next(iter(reader))
    reader.load_state_dict(reader.state_dict())
    loader = DataLoader(reader, **{**FORKED, "num_workers": 1})
    assert [flat(loader), flat(loader)] == [list(range(4, 49)), list(range(49))]


def test_a_state_that_does_not_fit_is_refused(chain, monkeypatch):
    reader = numbers(chain)
    next(iter(reader))
    state = reader.state_dict()
    for name, value in {"batch_size": 5, "seed": 1, "even": False}.items():
        with pytest.raises(UsageError, match=f"has {name}={value}"):
            numbers(chain, **{name: value}).load_state_dict(state)
    for wrong in (None, {}, {**state, "version": 2}, {**state, "batches": -1}):
        with pytest.raises(UsageError):
            reader.load_state_dict(wrong)
    with pytest.raises(archiver.ArchiveChangedError, match="other tables"):
        numbers(chain[::-1]).load_state_dict(state)
    reader.load_state_dict(state)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(UsageError, match="with 1 workers over all ranks, and there are 2"):
        iter(reader)


@pytest.mark.parametrize(
    "options",
    [{"batch_size": None}, FORKED, {**FORKED, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent workers"],
)
def test_torchdatas_loader_resumes_within_an_epoch_and_after_one(chain, options):
    def loader_in(epoch, state=None):
        loader = StatefulDataLoader(numbers(chain, seed=1), **options)
        loader.load_state_dict(archiver.loads(archiver.dumps(state or {})))
        loader.dataset.set_epoch(epoch)
        return loader

    loader, states = loader_in(1), []
    first = rows(batch for batch in loader if not states.append(loader.state_dict()))
    ended = loader.state_dict()
    loader.dataset.set_epoch(2)
    second = rows(loader)
    assert first != second and len(first) == len(second)

    resumed = loader_in(1, states[4])
    assert rows(resumed) == first[5:]
    resumed.dataset.set_epoch(2)
    assert rows(resumed) == second == rows(loader_in(2, ended))


class TwoEpochs(IterableDataset):
    def __init__(self, reader):
        self.reader = reader

    def __iter__(self):
        for epoch in (1, 2):
            self.reader.set_epoch(epoch)
            yield from self.reader


def test_an_epoch_that_a_worker_sets_is_its_own(chain):
    reader = numbers(chain, seed=1, even=False)
    before = rows(reader)
    assert sorted(flat(DataLoader(TwoEpochs(reader), **FORKED))) == sorted([*range(49)] * 2)
    assert rows(reader) == before


def test_a_parent_does_not_pretend_to_know_its_workers_positions(chain):
    reader = numbers(chain)
    assert len(flat(DataLoader(reader, **FORKED))) == 48
    with pytest.raises(UsageError, match="StatefulDataLoader"):
        reader.state_dict()


def test_forked_workers_on_every_back_end_that_the_parent_has_used(place):
    place.dump(table(0, 20_000))
    reader = numbers(place.url, 5000, storage_options=place.options)
    assert flat(reader) == sorted(flat(DataLoader(reader, **FORKED))) == list(range(20_000))


def read_in_rank(rank, paths):
    # A spawned worker is in no process group, and gets the reader as a pickle.
    context = "spawn" if rank else "fork"
    options = {**FORKED, "num_workers": 1, "multiprocessing_context": context}
    reader = numbers(paths, seed=1)
    reader.set_epoch(4)
    batches = rows(DataLoader(reader, **options))
    assert batches == rows(reader)
    dist.barrier()
    return batches


def test_ranks_with_forked_and_spawned_workers(chain):
    first, second = on_ranks(2, read_in_rank, chain).values()
    assert len(first) == len(second) == 6
    assert len({row for batch in first + second for row in batch}) == 48


def test_the_reader_stays_bound_to_the_archive_that_it_opened(path):
    archiver.dump(table(0, 8), path)
    reader = pickle.loads(pickle.dumps(numbers(path)))
    archiver.copy(path, path.with_name("copy.zip"), compression="zstd")
    archiver.copy(path.with_name("copy.zip"), path)
    assert len(flat(reader)) == 8
    archiver.dump(table(1, 9), path)
    with pytest.raises(archiver.ArchiveChangedError, match="new BatchReader"):
        list(reader)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(archiver.ArchiveChangedError):
        list(reader)


def test_an_overwrite_or_damage_in_the_middle_of_an_epoch(chain):
    batches = iter(numbers(chain[0]))
    next(batches)
    archiver.dump(table(0, 49), chain[0])
    with pytest.raises(archiver.ArchiveChangedError):
        list(batches)
    (part,) = chain[0].glob("*/*.bin")
    part.write_bytes(part.read_bytes()[::-1])
    with pytest.raises(archiver.CorruptArchiveError, match="digest"):
        list(numbers(chain[0]))


def test_signed_by(path):
    key = Ed25519PrivateKey.generate()
    archiver.dump(table(0, 8), path, sign_with=key)
    reader = pickle.loads(pickle.dumps(numbers(path, signed_by=key.public_key())))
    assert len(flat(reader)) == 8
    archiver.dump(table(0, 8), path)
    with pytest.raises(archiver.ArchiveChangedError):
        list(reader)
    with pytest.raises(archiver.SignatureError):
        numbers(path, signed_by=key.public_key())


def test_tables_chain_though_their_lists_differ_in_nullability(saved):
    def lists(values, nullable, name):
        inner = pa.list_(pa.field(name, pa.int64(), nullable))
        field = pa.field("x", pa.list_(pa.field(name, inner, nullable)), nullable)
        return saved(pa.table({"x": values}, pa.schema([field])))

    paths = [lists([[[1]]], False, "element"), lists([[[2, None]], None], True, "item")]
    for order in (1, -1):
        (batch,) = BatchReader(paths[::order], 3, features=["x"], reserves=["x"])
        assert batch.to_dict()["x.values"].tolist() == [1, 2][::order]
        expected = [[[[1]]], [[[2, None]], None]][::order]
        assert batch.reserves.get()["x"].to_pylist() == expected[0] + expected[1]


def test_reserves_of_awkward_types_are_shuffled_and_joined(saved):
    def part(first):
        names = pa.array(map(str, range(first, first + 100)))
        codes = pa.DictionaryArray.from_arrays(np.arange(100, dtype="i1"), names)
        view = names.cast(pa.string_view())
        return pa.table({"n": range(first, first + 100), "code": codes, "view": view})

    path = saved([part(0), part(100)])
    (batch,) = numbers(path, 200, reserves=["code", "view"], seed=0)
    expected = list(map(str, flat([batch])))
    assert batch.reserves.get().to_pydict() == {"code": expected, "view": expected}


def test_a_reserve_of_views_holds_only_its_own_text(saved):
    text = pa.array([f"{n:100}" for n in range(1000)], pa.string_view())
    batch = next(iter(BatchReader(saved(pa.table({"x": text})), 2, reserves=["x"])))
    assert batch.reserves.get()["x"] == text[:2]
    assert batch.reserves.get().get_total_buffer_size() < 1000


def test_reserved_dictionaries_that_hold_a_null_are_joined(saved):
    path = saved([pa.table({"x": pa.array([x, None]).dictionary_encode("encode")}) for x in "ab"])
    (batch,) = BatchReader(path, 4, reserves=["x"])
    assert batch.reserves.get()["x"].to_pylist() == ["a", None, "b", None]


def test_a_reserve_is_not_rounded_to_fit_another_table(saved):
    path = saved([pa.table({"id": [value]}) for value in (0.5, 2**60 + 1)])
    with pytest.raises(UsageError, match="'id' cannot be cast to its type"):
        list(BatchReader(path, 2, reserves=["id"]))


def test_more_archives_than_stay_open(saved):
    paths = [saved(table(n, n + 1)) for n in range(20)]
    assert sorted(flat(numbers(paths * 2, seed=0))) == sorted([*range(20)] * 2)


def test_what_cannot_be_read_is_refused_at_once(saved, chain):
    ints, text, floats = (saved(pa.table({"x": [value]})) for value in (1, "a", 0.5))
    for paths, options, message in [
        ([], {}, "paths is empty"),
        (b"bytes", {}, "Pass a path"),
        (saved({"x": 1}), {}, "is not a pandas, Arrow or polars table"),
        ([ints, floats], {}, "differs from the first table's"),
        ([ints, text], {"reserves": ["x"]}, "a different type"),
        (saved(pa.table([[1], [2]], ["x", "x"])), {}, "several columns named 'x'"),
        (ints, {"batch_size": 0}, "batch_size must be"),
        (ints, {"seed": 0.5}, "seed must be"),
    ]:
        with pytest.raises(UsageError, match=message):
            BatchReader(paths, **{"batch_size": 1, **options})
    with pytest.raises(archiver.ArchiveNotFoundError):
        BatchReader(ints / "absent", 1)
