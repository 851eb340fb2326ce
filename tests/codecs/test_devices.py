"""Devices that this machine lacks, played on the CPU."""

import pickle
import threading
import warnings

import pytest
import safetensors.torch
import torch

import archiver
from archiver import foreign
from archiver.codecs.torch import memory, targets
from tests.helpers import MIB, python, round_trip


@pytest.mark.parametrize("trusted", [(), True])
@pytest.mark.parametrize(
    "full",
    [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("MPS backend out of memory")],
    ids=["cuda", "mps"],
)
def test_a_device_that_is_full(full, trusted, monkeypatch):
    def allocate(*arguments):
        raise full

    monkeypatch.setattr(memory, "_open_on_device", allocate)
    with pytest.raises(torch.OutOfMemoryError, match='device="cpu"') as caught:
        round_trip(torch.ones(3), device={"cpu": "cpu:0"}, trusted=trusted)
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, archiver.OutOfMemoryError) and isinstance(error, archiver.RebuildError)


def test_only_the_callers_thread_touches_mps(path, monkeypatch):
    def spied(function):
        return lambda *arguments: threads.append(threading.get_ident()) or function(*arguments)

    def writer(saved, target, real=targets.writer):
        found = real(saved, target)
        return found._replace(put=spied(found.put), raw=None)

    threads, loaded = [], {}
    monkeypatch.setattr(memory, "SINGLE_THREADED", {"cpu"})
    monkeypatch.setattr(memory, "HostMemory", memory.DeviceMemory)
    monkeypatch.setattr(memory, "host_buffer", spied(memory.host_buffer))
    monkeypatch.setattr(targets, "writer", writer)
    state = {"large": torch.arange(2.5 * MIB), "strided": torch.rand(1024, 1024)[:, ::2]}
    state |= {str(n): torch.rand(MIB // 8) for n in range(4)}
    empty = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    checkpoints = archiver.Checkpoints(path.parent / "run", durable=False)
    for work in (
        lambda: archiver.dump(state, path, durable=False),
        lambda: checkpoints.save(1, state, background=True) and checkpoints.wait(),
        lambda: loaded.update(archiver.load(path, device={"cpu": "cpu:0"})),
        lambda: archiver.load_into(empty, path),
    ):
        threads.clear()
        work()
        assert set(threads) == {threading.get_ident()}
    checkpoints.close()
    assert all(torch.equal(each[name], state[name]) for name in state for each in (empty, loaded))


class Wrapper(torch.Tensor):
    """It pickles itself as it would on a GPU."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)

    def __reduce_ex__(self, protocol):
        outer, (rebuild, cls, args, state) = super().__reduce_ex__(protocol)
        args = tuple(torch.device("cuda:0") if type(a) is torch.device else a for a in args)
        return outer, (rebuild, cls, args, state)


@pytest.mark.parametrize("save", [archiver.dump, torch.save], ids=["archive", "torch.save"])
def test_a_wrapper_moves_with_its_inner_tensor(save, tmp_path):
    save({"w": Wrapper(torch.ones(2))}, file := tmp_path / "a")
    with archiver.open(file) as archive:
        names = archive.untrusted()
    for trusted in (True, names):
        found = archiver.load(file, device="cpu", trusted=trusted)["w"]
        assert (type(found), found.device.type, found.inner.tolist()) == (Wrapper, "cpu", [1, 1])


def test_a_device_that_moves_nothing_gives_a_warning(tmp_path):
    state = {"w": torch.ones(2)}
    archiver.dump(state, tmp_path / "a")
    torch.save(state, tmp_path / "b.pt")
    safetensors.torch.save_file(state, tmp_path / "c.safetensors")
    for file in tmp_path.iterdir():
        for trusted in ((), True):
            with pytest.warns(UserWarning, match='{"cpu": "meta"}.$'):
                assert archiver.load(file, device="meta", trusted=trusted)["w"].is_cpu
        for device in ("cuda:100", "nonsense"):
            with pytest.warns(UserWarning, match='{"cpu": "cuda.* is not a device of this machine'):
                archiver.load(file, device=device)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert archiver.load(file, device="cpu")["w"].is_cpu
            assert archiver.load(file, device={"cpu": "meta"})["w"].is_meta


def test_tensors_without_storage_are_copied_to_the_host():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    weight = torch.nn.Parameter(torch.arange(3.0).to("lazy") * 2)
    loaded = round_trip([weight, weight, torch.empty(0, 2, device="lazy")])

    assert loaded[0] is loaded[1] and type(loaded[0]) is torch.nn.Parameter
    assert loaded[0].requires_grad and loaded[0].tolist() == [0, 2, 4]
    assert loaded[2].is_cpu and loaded[2].shape == (0, 2)


def test_safetensors_of_four_bits(tmp_path):
    pairs = torch.arange(12, dtype=torch.uint8).view(3, 4)
    safetensors.torch.save_file({"w": pairs.view(torch.float4_e2m1fn_x2)}, theirs := tmp_path / "a")
    foreign.write(archiver.load(theirs), ours := tmp_path / "b.safetensors")
    for found in (archiver.load(theirs), foreign.read(ours), safetensors.torch.load_file(ours)):
        assert found["w"].dtype is torch.float4_e2m1fn_x2
        assert torch.equal(found["w"].view(torch.uint8), pairs)

    theirs.write_bytes(theirs.read_bytes().replace(b"[3,8]", b"[8,3]"))
    with pytest.raises(archiver.UnsupportedVersionError, match="not even"):
        archiver.load(theirs)
    with pytest.raises(archiver.UsageError, match="cannot hold"):
        foreign.write({"w": pairs[0, 0].view(torch.float4_e2m1fn_x2)}, tmp_path / "c.safetensors")


def test_chararray_is_looked_up_only_for_a_file_that_holds_one():
    """NumPy 2.5 warns at that look-up. Here it is an error, whichever NumPy is installed."""
    script = """
        import pickle, numpy as np, archiver
        text = pickle.dumps(np.char.array(["a"]))
        kept, char = np.char.chararray, np.char
        np.char = None
        for data in (archiver.dumps(np.arange(3)), pickle.dumps(np.arange(3))):
            assert archiver.loads(data).tolist() == [0, 1, 2]
        np.char = char
        assert type(archiver.loads(text)) is kept
    """
    assert python(script).returncode == 0
