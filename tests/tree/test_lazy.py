"""`Archive.lazy` reads any part of an array, and only the chunks that hold that part."""

import datetime
import fractions
import pickle
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import dask.array
import joblib
import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import archiver
from tests.helpers import MIB, bytes_read, forged_manifest
from tests.keys import ALICE, ALICE_PUB, BOB
from tests.processes import FORK_SERVER

Pair = namedtuple("Pair", "first second")


def lazy_of(path, select=None, **options):
    with archiver.open(path, **options) as archive:
        return archive.lazy(select)


@pytest.fixture
def saved(tmp_path):
    def save(obj, **options):
        archiver.dump(obj, tmp_path / "run", durable=False, **options)
        return tmp_path / "run"

    return save


def assert_same(found, expected):
    assert (type(found), found.shape) == (type(expected), expected.shape)
    if isinstance(found, torch.Tensor):
        assert found.dtype == expected.dtype
        assert torch.equal(found.to(torch.cdouble), expected.to(torch.cdouble))
    else:
        assert found.dtype == expected.dtype
        assert np.array_equal(found, expected)


@pytest.mark.quick
def test_containers_are_kept_and_no_store_is_read(saved):
    big, day = np.ones(MIB), datetime.date(2024, 1, 2)
    state = {
        "model": OrderedDict(w=torch.nn.Parameter(torch.ones(3, 2).bfloat16())),
        "net": torch.nn.Sequential(torch.nn.Linear(2, 2)),
        "rest": [big, (big, 5), Pair(big, "x"), {day: big}],
        "plain": {"share": fractions.Fraction(1, 3), "names": ["a"], "best": np.float32(2)},
        "others": [pa.table({"a": [1]}), np.array([None]), np.ma.array([1]), lambda: 1],
    }
    state["rest"].append(state)
    path = saved(state)

    with bytes_read() as total:
        tree = lazy_of(path)

    assert total[0] < 20_000
    weight, (array, pair, named, by_day, cycle) = tree["model"]["w"], tree["rest"]
    assert (type(tree["model"]), type(weight)) == (OrderedDict, archiver.LazyArray)
    assert (weight.shape, weight.ndim, weight.dtype, len(weight)) == ((3, 2), 2, torch.bfloat16, 3)
    assert repr(weight) == "<LazyArray torch bfloat16 [3, 2]>"
    assert (pair, named, by_day) == ((array, 5), (array, "x"), {day: array})
    assert cycle is tree
    assert tree["plain"] == state["plain"]
    assert list(tree["net"]) == ["0.weight", "0.bias"]
    assert {type(each).__name__ for each in tree["others"]} == {"Outline"}
    assert lazy_of(path, ("net", "0.bias")).read().tolist() == state["net"][0].bias.tolist()


NUMBERS = np.arange(6 * 5 * 7).reshape(6, 5, 7)
LAYOUTS = {
    "plain": NUMBERS,
    "transposed": NUMBERS.astype("f4").transpose(2, 0, 1),
    "backwards": np.stack([NUMBERS, -NUMBERS])[1, ::-1, :, ::-2],
    "big-endian": NUMBERS.astype(">i2"),
    "text": NUMBERS.astype("U3"),
    "records": NUMBERS.astype(np.dtype([("a", "u1"), ("b", ">f8")], align=True)),
    "broadcast": np.broadcast_to(NUMBERS[0], (3, 5, 7)),
    "windows": np.lib.stride_tricks.sliding_window_view(np.arange(9.0), 4),
    "scalar": np.array(2.5),
    "empty": np.ones((3, 0)),
    "tensor": torch.tensor(NUMBERS).bfloat16().permute(1, 2, 0),
    "conjugate": (torch.tensor(NUMBERS) * (1 + 2j)).conj(),
    "float8": torch.tensor(NUMBERS).to(torch.float8_e5m2),
    "uint16": torch.tensor(NUMBERS).to(torch.uint16),
    "blocks": dask.array.from_array(NUMBERS, chunks=(4, 2, 3)),
}


@st.composite
def indices(draw, shape):
    if not shape or not all(shape) or draw(st.booleans()):
        return draw(basic_indices(shape, allow_newaxis=True))
    axis = draw(st.integers(0, len(shape) - 1))
    rows = draw(st.lists(st.integers(-shape[axis], shape[axis] - 1), max_size=6))
    return (*(draw(st.slices(count)) for count in shape[:axis]), rows)


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_index_gives_what_the_array_gives(saved, name):
    array = LAYOUTS[name]
    lazy = lazy_of(saved(array))
    array = array.compute() if name == "blocks" else array
    places = np.arange(np.prod(array.shape, dtype=int)).reshape(array.shape)

    @settings(max_examples=30)
    @given(indices(tuple(array.shape)))
    def check(index):
        if isinstance(array, np.ndarray):
            assert_same(lazy[index], array[index])
        else:  # torch itself has no negative steps.
            expected = array.to(torch.cdouble).flatten()[torch.tensor(places[index].copy())]
            found = lazy[index]
            assert found.dtype == array.dtype
            assert_same(found.to(torch.cdouble), expected)

    check()
    assert_same(lazy.read(), array)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_only_the_chunks_that_hold_a_part_are_read(saved, compression):
    table = np.random.default_rng(0).integers(0, 2**31, (8000, 1001), "i4")
    state = {"rows": table, "columns": table.copy().T, "swapped": table.astype(">i4")}
    tree = lazy_of(saved(state, compression=compression))

    for key, index, chunks in [
        ("rows", np.s_[10:20], 1),
        ("rows", np.s_[2100:2090:-3], 2),
        ("rows", [7999, 3, 3], 2),
        ("columns", np.s_[::2, 5000], 1),
        ("swapped", np.s_[-1, ...], 1),
        ("columns", np.s_[[5, 1], ::-7], 4),
    ]:
        with bytes_read() as total:
            assert_same(tree[key][index], state[key][index])
        assert 0 < total[0] <= chunks * 8 * MIB


def test_reading_casts_and_converts(saved):
    tree = lazy_of(saved([np.arange(3, dtype=">i4"), torch.arange(3), torch.ones(2).bfloat16()]))
    array, tensor, brain = tree

    assert_same(array.read(np.float32), np.arange(3, dtype="f4"))
    assert_same(tensor.read(torch.half, "cpu"), torch.arange(3).half())
    assert tensor.read(device="meta").is_meta
    assert_same(np.asarray(tensor), np.arange(3))
    assert_same(np.asarray(brain, np.float32), np.ones(2, "f4"))
    assert [int(each) for each in tensor] == [0, 1, 2]
    assert tensor[torch.tensor([True, False, True])].tolist() == [0, 2]
    assert array[np.int8(-1)] == tensor[torch.tensor(2)] == 2


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda a: a[3], IndexError, "3 items on axis 0, and no item 3"),
        (lambda a: a[0, [-5]], IndexError, "no item -5"),
        (lambda a: a[2**70], IndexError, "no item"),
        (lambda a: a[0, 0, 0], IndexError, "too many parts"),
        (lambda a: a[[0], [1]], TypeError, "several lists"),
        (lambda a: a[1.5], TypeError, "cannot be indexed by 1.5"),
        (lambda a: a[True], TypeError, "cannot be indexed"),
        (lambda a: a[[True]], TypeError, "cannot be indexed"),
        (lambda a: a[::0], ValueError, "cannot be indexed"),
        (lambda a: a.read("nonsense"), TypeError, "not a dtype of torch"),
        (lambda a: a.read(device="nowhere"), ValueError, "device='nowhere'"),
        (archiver.dumps, archiver.UnpicklableError, "cannot save"),
        (np.asarray, TypeError, "NumPy lacks"),
    ],
)
def test_a_wrong_use_is_explained(saved, use, error, words):
    lazy = lazy_of(saved({"w": torch.ones(3, 4).bfloat16()}), "w")

    with pytest.raises(error, match=words) as caught:
        use(lazy)

    assert isinstance(caught.value, archiver.ArchiveError)


def test_it_reads_after_close_until_the_archive_is_replaced(place):
    place.dump({"w": np.arange(100)})
    with place.open() as archive:
        lazy = pickle.loads(pickle.dumps(archive.lazy("w")))

    assert lazy[5:7].tolist() == [5, 6]
    place.dump({"w": -np.arange(100)})
    with pytest.raises(archiver.ArchiveChangedError):
        lazy[5:7]


def test_threads_and_data_loader_workers_share_it(saved):
    table = torch.arange(400).reshape(100, 4)
    lazy = lazy_of(saved(table))

    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.stack(list(pool.map(lazy.__getitem__, range(100)))), table)
    for context in ("fork", FORK_SERVER):
        loader = torch.utils.data.DataLoader(
            lazy, 25, num_workers=2, multiprocessing_context=context
        )
        assert torch.equal(torch.cat(list(loader)), table)


def test_damage_is_found_in_the_chunk_that_has_it(saved):
    path = saved({"w": np.ones((3, MIB))}, sign_with=ALICE)
    unsigned, signed = lazy_of(path, "w"), lazy_of(path, "w", signed_by=ALICE_PUB)
    with max(path.rglob("*.bin"), key=lambda file: file.stat().st_size).open("r+b") as part:
        part.seek(9 * MIB)
        part.write(b"?")

    assert unsigned[0].all() and signed[2].all()
    with pytest.raises(archiver.CorruptArchiveError, match=r"\['w'\].*damaged"):
        unsigned[1, 0]
    with pytest.raises(archiver.SignatureError):
        pickle.loads(pickle.dumps(signed))[1, 0]
    saved({"w": np.zeros((3, MIB))}, sign_with=BOB)
    with pytest.raises(archiver.ArchiveChangedError):
        signed[0]


@pytest.mark.parametrize(
    ("forgery", "error"),
    [
        ({"shape": [2**40], "strides": [0]}, archiver.RefusedError),
        ({"shape": [5]}, archiver.CorruptArchiveError),
        ({"offset": -8}, archiver.CorruptArchiveError),
    ],
)
def test_a_forged_view_is_refused(saved, forgery, error):
    with forged_manifest(path := saved(np.ones(4))) as manifest:
        manifest["content"]["views"][0] |= forgery

    with pytest.raises(error):
        lazy_of(path)[:]


OTHER_FORMATS = {
    "torch": torch.save,
    "old torch": lambda obj, path: torch.save(obj, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
    "joblib": lambda obj, path: joblib.dump({"w": obj["w"].numpy()}, path),
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_other_formats_are_read_in_part_until_they_are_replaced(tmp_path, name):
    table, path = torch.rand(1000, 500), tmp_path / "file"
    OTHER_FORMATS[name]({"w": table}, path)
    lazy = pickle.loads(pickle.dumps(lazy_of(path, "w")))

    with bytes_read() as total:
        assert lazy[[9, 7], ::-1].tolist() == table[[9, 7]].flip(1).tolist()

    assert total[0] < 100_000
    assert lazy.read().tolist() == table.tolist()
    OTHER_FORMATS[name]({"w": -table}, path)
    with pytest.raises(archiver.ArchiveChangedError):
        lazy[0]


def test_a_plain_pickle_and_an_open_file_work_too(tmp_path):
    (path := tmp_path / "plain").write_bytes(pickle.dumps([np.eye(3)]))
    assert pickle.loads(pickle.dumps(lazy_of(path, 0)))[1].tolist() == [0, 1, 0]

    path.write_bytes(archiver.dumps(np.eye(3)))
    with path.open("rb") as file, archiver.open(file) as archive:
        lazy = archive.lazy()
        assert lazy[1].tolist() == [0, 1, 0]
        with pytest.raises(archiver.UsageError, match="cannot be pickled"):
            pickle.dumps(lazy)
    with pytest.raises(archiver.UsageError, match="has been closed"):
        lazy[1]


def test_a_dump_of_a_lazy_array_says_to_read_it(saved):
    with pytest.raises(archiver.UnpicklableError, match=r"LazyArray at \['w'\].*read\(\)"):
        archiver.dumps(lazy_of(saved({"w": np.eye(3)})))
