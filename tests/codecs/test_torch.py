import pickle

import pytest
import torch
from torch import nn

import archiver
from archiver.codecs.torch import memory
from tests.fidelity.corpus import same
from tests.helpers import MIB, forged_manifest, round_trip

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::UserWarning")]

DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
QUANTIZED = [dtype for dtype in DTYPES if str(dtype).startswith("torch.q")]


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype not in QUANTIZED], ids=str)
def test_every_dtype(dtype):
    raw = torch.arange(256, dtype=torch.uint8) % (2 if dtype is torch.bool else 251)
    views = raw.view(dtype), raw.clone().view(dtype)[::2]
    loaded_dtype, whole, every_other = round_trip((dtype, *views))
    assert loaded_dtype is whole.dtype is every_other.dtype is dtype
    assert torch.equal(whole.view(torch.uint8), raw)
    assert torch.equal(
        every_other.view(torch.uint8), raw.reshape(-1, dtype.itemsize)[::2].flatten()
    )


def quantized(dtype):
    values = torch.arange(35.0).reshape(5, 7) / 9
    scales = torch.linspace(0.1, 1, 7)
    if dtype in (torch.quint4x2, torch.quint2x4):
        by_channel = torch.quantize_per_channel(values, scales, torch.zeros(7), 1, dtype)
        return [torch.quantize_per_tensor(values, 0.5, 1, dtype), by_channel]
    whole = torch.quantize_per_tensor(values, 0.1, 3, dtype)
    by_channel = torch.quantize_per_channel(values, scales, torch.arange(7), 1, dtype)
    return [whole, by_channel, whole.clone().t(), whole.clone()[1:3, ::2]]


@pytest.mark.parametrize("dtype", QUANTIZED, ids=str)
def test_quantized(dtype):
    for tensor in quantized(dtype):
        loaded = round_trip(tensor)
        assert (loaded.dtype, loaded.qscheme()) == (dtype, tensor.qscheme())
        assert torch.equal(loaded.int_repr(), tensor.int_repr())
        assert torch.equal(loaded.dequantize(), tensor.dequantize())


def sparse_tensors():
    dense = torch.arange(48.0).reshape(6, 8) % 5
    return [
        *(dense.to_sparse(layout=layout) for layout in (torch.sparse_csr, torch.sparse_csc)),
        *(
            dense.to_sparse(layout=each, blocksize=2)
            for each in (torch.sparse_bsr, torch.sparse_bsc)
        ),
        dense.to_sparse(),
        dense.to_sparse(1),
        torch.zeros(3, 3).to_sparse_csr(),
        torch.ones(2, 3, 3).to_sparse_csr(),
    ]


def test_other_layouts():
    tensors = [
        *sparse_tensors(),
        torch.sparse_csr_tensor([0, 2], [2, 0], [1.0, 2.0], (1, 3)),  # Unsorted, as from SciPy.
        torch.eye(3).to_sparse().requires_grad_(),
        nn.Parameter(torch.eye(3).to_sparse()),
        torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)]),
        torch.nested.nested_tensor(
            [torch.ones(2), torch.ones(1)], layout=torch.jagged, requires_grad=True
        ),
        nn.Parameter(torch.empty(3, 4, device="meta")),
    ]
    same(tensors, round_trip(tensors))
    assert torch.equal(round_trip(torch.eye(3).to_mkldnn()).to_dense(), torch.eye(3))


class Tagged(nn.Parameter):
    pass


class Stateful(torch.Tensor):
    def __getstate__(self):
        return {"twice": self.number * 2}

    def __setstate__(self, state):
        self.number = state["twice"] // 2


def test_subclasses_gradients_and_cycles():
    tagged, stateful = Tagged(torch.ones(2)), torch.ones(2).as_subclass(Stateful)
    tagged.me, tagged.grad, stateful.number = tagged, torch.full((2,), 3.0), 21
    loss = (tagged * 2).sum()
    tagged, stateful, loss = round_trip([tagged, stateful, loss], trusted=[Tagged, Stateful])
    assert (type(tagged), tagged.requires_grad, tagged.grad.tolist()) == (Tagged, True, [3, 3])
    assert tagged.me is tagged
    assert (type(stateful), vars(stateful)) == (Stateful, {"number": 21})
    assert (loss.item(), loss.requires_grad, loss.grad_fn) == (4, True, None)


def test_modules_with_lazy_and_quantized_layers():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)))
    state, lazy = round_trip(model.state_dict()), round_trip(nn.LazyLinear(2), trusted=True)
    other = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)))
    other.load_state_dict(state)
    assert torch.equal(other(torch.ones(1, 4)), model(torch.ones(1, 4)))
    assert lazy(torch.ones(5)).shape == (2,)


def test_small_values():
    generator = torch.Generator().manual_seed(3)
    values = [
        generator,
        torch.strided,
        torch.channels_last,
        torch.per_tensor_affine,
        torch.__version__,
    ]
    loaded = round_trip([*values, torch.device("cuda:1"), torch.arange(3).untyped_storage()])
    assert loaded[1:-1] == [*values[1:], torch.device("cuda:1")]
    assert loaded[-1].tolist() == torch.arange(3).untyped_storage().tolist()
    assert torch.equal(torch.rand(3, generator=loaded[0]), torch.rand(3, generator=generator))


def test_a_loaded_tensor_is_as_free_as_any_whatever_the_default_device():
    with torch.device("meta"):
        tensor = round_trip(torch.ones(4, device="cpu"))
    assert tensor.resize_(100)[:4].tolist() == [1] * 4
    assert tensor.share_memory_().is_shared()


def test_a_tensor_whose_storage_was_freed_is_refused():
    tensor = torch.ones(MIB)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(archiver.UnpicklableError, match=r"\['shard'\].*freed"):
        archiver.dumps({"shard": tensor})


@pytest.mark.parametrize("protocol", [2, 5])
def test_plain_pickles_of_tensors(protocol):
    noted, parameter = torch.ones(2), nn.Parameter(torch.ones(2))
    noted.note = parameter.note = "kept"
    values = [
        *(torch.arange(6).to(dtype).reshape(2, 3).T for dtype in (torch.bfloat16, torch.int64)),
        *(noted, parameter, nn.BatchNorm1d(2).state_dict(), torch.empty(0, 3)),
        *(torch.ones(2, dtype=torch.cfloat).conj(), torch.empty(2, device="meta")),
        *(*sparse_tensors(), *quantized(torch.qint8)[:2]),
        *(torch.float16, torch.Size([1]), torch.device("cpu")),
    ]
    data = pickle.dumps(values, protocol)
    same(pickle.loads(data), archiver.loads(data))


@pytest.fixture
def from_a_gpu(tmp_path):
    """An archive whose "weight" says that it was on a device which no machine has."""
    state = {"weight": torch.arange(3.0 * MIB), "rng": torch.get_rng_state()}
    archiver.dump(state, tmp_path / "a")
    with forged_manifest(tmp_path / "a") as manifest:
        manifest["content"]["stores"][0]["meta"]["device"] = "cuda:100"
    return tmp_path / "a", state


def test_a_missing_device_names_the_remedy(from_a_gpu):
    path, state = from_a_gpu
    with pytest.raises(archiver.ArchiveError, match=r'cuda:100.*device="cpu"'):
        archiver.load(path)
    for device in ("cpu", torch.device("cpu"), {"cuda:100": "cpu"}, {"cuda": "cpu"}):
        same(state, archiver.load(path, device=device))
    with pytest.raises(archiver.ArchiveError, match="not a torch device"):
        archiver.load(path, device="gpu")


def test_device_moves_only_what_was_on_an_accelerator(from_a_gpu):
    path, _ = from_a_gpu
    assert [t.device.type for t in archiver.load(path, device="meta").values()] == ["meta", "cpu"]
    moved = archiver.load(path, device={"cuda:100": "cpu", "cpu": "meta"})
    assert [t.device.type for t in moved.values()] == ["cpu", "meta"]


def test_a_load_onto_a_device_is_staged_in_pieces(from_a_gpu, monkeypatch):
    path, state = from_a_gpu
    sizes, real = [], memory.host_buffer
    monkeypatch.setattr(memory, "host_buffer", lambda n, d: sizes.append(n) or real(n, d))
    # "cpu:0" is not "cpu" to torch, so it takes the path of any other device.
    same(state, archiver.load(path, device="cpu:0"))
    assert sorted(sizes) == [4 * MIB, 8 * MIB]


if torch.cuda.is_available():

    def test_cuda_tensors(path):
        base = torch.randn(3000, 3000, device="cuda")
        state = [base, base.T, base.clone()[::2, 5:], base[:0], torch.get_rng_state()]
        archiver.dump(state, path)
        loaded = archiver.load(path)
        assert [t.device for t in loaded] == [t.device for t in state]
        assert all(map(torch.equal, loaded, state))
        assert loaded[0].data_ptr() == loaded[1].data_ptr()
        assert torch.equal(archiver.load(path, device="cpu")[2], state[2].cpu())


class Changes:
    def __init__(self, change):
        self.change = change

    def __reduce__(self):
        self.change()
        return int, ()


def test_a_tensor_that_is_given_other_data_during_the_walk():
    tensor = torch.ones(3 * MIB)
    swapped, _ = round_trip([tensor, Changes(lambda: setattr(tensor, "data", tensor.half()))])
    same(torch.ones(3 * MIB), swapped)
    with pytest.raises(archiver.UnpicklableError):
        archiver.dumps([tensor, Changes(lambda: tensor.untyped_storage().resize_(0))])


def test_gradients_of_another_dtype_or_shape():
    mixed, stale = nn.Parameter(torch.ones(2).bfloat16()), nn.Parameter(torch.ones(2))
    mixed.grad_dtype = torch.float32
    (mixed.sum() + stale.sum()).backward()
    stale.data = torch.ones(3)
    with pytest.warns(UserWarning, match="no longer fits"):
        mixed, stale = round_trip([mixed, stale])
    assert (mixed.grad_dtype, mixed.grad.dtype, stale.grad) == (torch.float32, torch.float32, None)


def test_sparse_tensors_that_break_torchs_rules():
    repeated = torch.sparse_csr_tensor([0, 3], [0, 0, 0], [1.0, 2, 3], (1, 1))
    same(repeated, round_trip(repeated))
    unsorted = torch.sparse_coo_tensor([[1, 0]], [1.0, 2], (2,), is_coalesced=True)
    with pytest.raises(archiver.ArchiveError, match="trusted=True"):
        round_trip(unsorted)
    same(unsorted, round_trip(unsorted, trusted=True))


def test_a_wrapper_subclass_loads_with_its_names_trusted():
    tensor = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    names = [type(tensor), torch._utils._rebuild_wrapper_subclass]
    assert round_trip(tensor, trusted=names).get_mask().tolist() == [True, False]
