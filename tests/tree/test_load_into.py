"""`load_into` fills modules and dicts in place, from archives and from other libraries' files."""

import copy
import io
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import archiver
from tests.helpers import MIB, bytes_read, forged_manifest
from tests.keys import ALICE, ALICE_PUB, BOB_PUB


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 4)
        self.norm = nn.BatchNorm1d(4)
        self.rnn = nn.LSTM(4, 4)
        self.head = nn.Linear(4, 11)
        self.head.weight = self.embed.weight
        self.norm.num_batches_tracked += seed

    def forward(self, tokens):
        return self.head(self.rnn(self.norm(self.embed(tokens)))[0])


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


SAVERS = {
    "directory": lambda model, path: archiver.dump(model.state_dict(), path),
    "compressed.zip": lambda model, path: archiver.dump(
        model.state_dict(), path, compression="zstd"
    ),
    "whole module": archiver.dump,
    "torch.pt": lambda model, path: torch.save(model.state_dict(), path),
    "old.pt": lambda model, path: torch.save(
        model.state_dict(), path, _use_new_zipfile_serialization=False
    ),
    "tied.safetensors": lambda model, path: safetensors.torch.save_model(model, str(path)),
}


@pytest.fixture(params=SAVERS)
def saved(request, tmp_path):
    SAVERS[request.param](Net(1), tmp_path / request.param)
    return tmp_path / request.param


def dumped(obj, tmp_path):
    archiver.dump(obj, tmp_path / "run", durable=False)
    return tmp_path / "run"


@pytest.mark.quick
def test_a_module_keeps_its_own_memory(saved):
    model = Net(2)
    addresses = [each.data_ptr() for each in model.parameters()]

    assert archiver.load_into(model, saved) == ([], [])

    assert_same(model, Net(1))
    assert [each.data_ptr() for each in model.parameters()] == addresses


def test_a_module_on_meta_is_materialised_and_stays_tied(saved):
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("error")
        model = Net().half().double()
        model.head.bias.requires_grad = False
        model.head.bias.note = "kept"
        archiver.load_into(model, saved)

    assert_same(model, Net(1).double())
    assert model.head.weight is model.embed.weight
    assert (model.head.bias.requires_grad, model.head.bias.note) == (False, "kept")
    tokens = torch.arange(5)
    assert torch.equal(model(tokens), Net(1).double()(tokens))
    model(tokens).sum().backward()
    assert model.rnn.weight_hh_l0.grad.abs().sum() > 0


def test_views_of_one_meta_storage_share_the_new_memory(tmp_path):
    with torch.device("meta"):
        model = nn.Linear(3, 2, bias=False)
        model.flipped = nn.Parameter(model.weight.data.t())
        model.register_buffer("cache", torch.ones(2), persistent=False)
    weight = torch.rand(2, 3)

    with pytest.warns(UserWarning, match="'cache' stayed on the meta device"):
        archiver.load_into(model, dumped({"weight": weight}, tmp_path))

    assert torch.equal(model.flipped, weight.t())
    assert model.flipped.data_ptr() == model.weight.data_ptr()


def test_every_mismatch_is_listed_and_nothing_is_written(tmp_path):
    state = Net(1).state_dict()
    del state["head.bias"], state["norm.bias"]
    state |= {"extra": torch.ones(1), "rnn.bias_hh_l0": torch.ones(3), "rnn.bias_ih_l0": "text"}
    model = Net(2)

    with pytest.raises(archiver.MismatchError, match="Nothing was written") as caught:
        archiver.load_into(model, dumped(state, tmp_path))

    for word in ("head.bias", "norm.bias", "extra", "bias_hh_l0", "[3]", "[16]", "bias_ih_l0"):
        assert word in str(caught.value)
    assert_same(model, Net(2))


def test_mismatches_under_a_hook_are_listed_before_any_write(tmp_path):
    state = Net(1).state_dict()
    del state["norm.bias"]
    state["norm.weight"] = torch.ones(5)
    model = Net(2)

    with pytest.raises(RuntimeError, match=r"(?s)norm\.bias.*norm\.weight"):
        archiver.load_into(model, dumped(state, tmp_path))

    assert_same(model, Net(2))


def test_without_strict_the_keys_are_returned_as_torch_returns_them(tmp_path):
    state = Net(1).state_dict()
    del state["head.bias"]
    state["rnn.other"] = Net  # It is not loaded, so it needs no trust.
    model, peer = Net(2), Net(2)

    found = archiver.load_into(model, dumped({"m": state}, tmp_path), select="m", strict=False)

    assert found == peer.load_state_dict(state, strict=False)
    assert (found.missing_keys, found.unexpected_keys) == (["head.bias"], ["rnn.other"])
    assert_same(model, peer)


class Custom(nn.Linear):
    _version = 7

    def __init__(self):
        super().__init__(3, 2)
        self.notes, self.calls = {"scale": torch.rand(2)}, []

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state
        self.calls.append(("extra", self.weight.sum().item()))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.kept = state.pop(f"{prefix}kept")
        self.wrapped = nn.Parameter(state.pop(f"{prefix}wrapped"))
        state[f"{prefix}wrapped"] = self.wrapped
        state[f"{prefix}weight"] = state.pop(f"{prefix}transposed").t() * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self.calls.append((metadata["version"], self.bias.tolist()))


def hooked():
    def rename(module, state, *rest):
        state["1.weight"] = state.pop("old.weight")

    def excuse(module, keys):
        keys.missing_keys.remove("1.bias")
        module[0].calls.append(("after", module[1].weight.tolist()))

    torch.manual_seed(0)
    model = nn.Sequential(Custom(), nn.Linear(2, 2))
    model.register_load_state_dict_pre_hook(rename)
    model.register_load_state_dict_post_hook(excuse)
    return model


def test_hooks_and_extra_state_see_what_load_state_dict_shows_them(tmp_path):
    state = OrderedDict(
        {
            "0.transposed": torch.rand(3, 2),
            "0.bias": torch.rand(2),
            "0.kept": torch.rand(4),
            "0.wrapped": torch.rand(5),
            "0._extra_state": {"scale": torch.rand(2), "name": "x"},
            "old.weight": torch.rand(2, 2),
        }
    )
    state._metadata = {"0": {"version": 6}}
    model, peer = hooked(), hooked()

    archiver.load_into(model, dumped(state, tmp_path))

    peer.load_state_dict(state)
    assert model[0].calls == peer[0].calls
    assert len(model[0].calls) == 3
    torch.testing.assert_close([*model.parameters()], [*peer.parameters()], rtol=0, atol=0)
    assert torch.equal(model[0].kept, state["0.kept"])
    assert torch.equal(model[0].notes["scale"], state["0._extra_state"]["scale"])


def test_torchs_own_hooks_work(tmp_path):
    with pytest.warns(FutureWarning):
        old = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2)), nn.Linear(2, 5))
    old.append(nn.BatchNorm1d(5))
    state = dict(old.state_dict())
    del state["2.num_batches_tracked"]
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), nn.LazyLinear(5))
    model.append(nn.BatchNorm1d(5, device="meta"))

    archiver.load_into(model, dumped(state, tmp_path))

    batch = torch.rand(4, 3)
    torch.testing.assert_close(model(batch), old(batch))
    assert model[2].num_batches_tracked == 1


@pytest.mark.filterwarnings("ignore:.*a cast can lose")
def test_nested_dicts_of_either_library_are_filled_and_cast(tmp_path):
    numbers = np.arange(12, dtype=">f8").reshape(3, 4)
    state = {
        "a": {"flipped": numbers[::-1].T, "half": torch.tensor(numbers.tolist()).bfloat16()},
        "list": [torch.tensor([1 + 2j]).conj(), np.array(["ab", "c"]), torch.eye(2).to_sparse()],
        "objects": np.array([None, "x"]),
        "net": Net(1).state_dict(),
        "step": 7,
    }
    wide = torch.zeros(4, 6, dtype=torch.int16)
    target = {
        "a": {"flipped": wide[:, ::2], "half": np.zeros((3, 4), np.float32, "F")},
        "list": (np.zeros(1, complex), np.zeros(2, "U5"), torch.ones(2, 2, requires_grad=True)),
        "objects": np.empty(2, object),
        "net": Net(2),
        "step": 0,
    }

    archiver.load_into(target, dumped(state, tmp_path))

    assert wide[:, ::2].tolist() == numbers[::-1].T.tolist()
    assert not wide[:, 1::2].any()
    assert target["a"]["half"].tolist() == numbers.tolist()
    assert [each.tolist() for each in target["list"]] == [[1 - 2j], ["ab", "c"], [[1, 0], [0, 1]]]
    assert (target["objects"].tolist(), target["step"]) == ([None, "x"], 7)
    assert_same(target["net"], Net(1))


@pytest.mark.filterwarnings("ignore:.*a cast can lose")
def test_dotted_keys_fill_nested_dicts(tmp_path):
    path = tmp_path / "flat.safetensors"
    safetensors.torch.save_file({"a.b": torch.ones(2), "a.c.0": torch.full([1], 2)}, path)
    target = {"a": {"b": np.zeros(2), "c": [torch.zeros(1)]}}

    archiver.load_into(target, path)

    assert (target["a"]["b"].tolist(), target["a"]["c"][0].tolist()) == ([1, 1], [2])


def test_targets_that_cannot_be_written_are_all_refused(tmp_path):
    state = dict.fromkeys(("fine", "frozen", "broadcast", "text"), np.ones(3))
    state |= {"real": np.ones(3, complex), "empty": torch.ones(3, device="meta")}
    target = {"fine": np.zeros(3), "frozen": np.frombuffer(bytes(24)), "real": torch.zeros(3)}
    target |= {"broadcast": torch.zeros(1).expand(3), "text": np.zeros(3, "U1")}
    target |= {"empty": torch.zeros(3), "masked": np.zeros(3), "number": np.zeros(())}
    state |= {"masked": np.ma.array([1, 2, 3], mask=[0, 1, 0]), "number": np.float64(1)}
    path = dumped(state, tmp_path)

    with pytest.raises(archiver.MismatchError) as caught:
        archiver.load_into(target, path)

    assert [key for key in target if repr(key) not in str(caught.value)] == ["fine"]
    assert not target["fine"].any()
    with pytest.raises(archiver.ArgumentTypeError, match="'fine' is a SGD"):
        archiver.load_into({"fine": torch.optim.SGD([torch.zeros(1)])}, path)
    with pytest.raises(archiver.UsageError, match="device='nowhere'"):
        archiver.load_into(torch.zeros(3), path, select="fine", device="nowhere")


def test_where_targets_overlap_the_last_one_wins(tmp_path):
    state = {name: np.full(MIB, number, np.int32) for number, name in enumerate("cba")}
    memory = np.full(2 * MIB, -1, np.int32)
    target = {"a": memory[:MIB], "b": torch.from_numpy(memory)[MIB // 2 :][:MIB], "c": memory[::2]}
    expected = memory.copy()
    expected[:MIB], expected[MIB // 2 :][:MIB], expected[::2] = 2, 1, 0

    archiver.load_into(target, dumped(state, tmp_path))

    assert np.array_equal(memory, expected)


def test_fields_beside_the_target_are_left_alone(tmp_path):
    ones, zeros = (make(3, [("a", "i4"), ("b", "i4"), ("c", "i4")]) for make in (np.ones, np.zeros))

    archiver.load_into(ones[["a", "c"]], dumped(zeros[["a", "c"]], tmp_path))

    assert ones.tolist() == [(0, 1, 0)] * 3


def test_autograd_notices_and_inference_tensors_can_be_filled(tmp_path):
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    with torch.inference_mode():
        frozen = torch.zeros(2, dtype=torch.float64)

    archiver.load_into([weight, frozen], dumped([torch.full([2], 3.0)] * 2, tmp_path))

    assert weight.tolist() == frozen.tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def flip_byte(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_damaged_chunk_never_reaches_the_target(tmp_path, dtype):
    path = dumped({"weight": torch.ones(3, 2 * MIB)}, tmp_path)
    flip_byte(max(path.rglob("*"), key=lambda file: file.stat().st_size), 9 * MIB)
    model = nn.Module()
    model.weight = nn.Parameter(torch.zeros(3, 2 * MIB, dtype=dtype))

    with pytest.raises(archiver.CorruptArchiveError, match=r"\['weight'\].*partly filled"):
        archiver.load_into(model, path)

    assert not model.weight[1].any()
    model.register_load_state_dict_post_hook(lambda module, keys: print(module.weight.sum()))
    with pytest.raises(archiver.CorruptArchiveError, match="partly filled"):
        archiver.load_into(model, path)
    archiver.load_into(model, path, verify=False)
    assert (model.weight != 1).sum() == 1


@pytest.mark.parametrize("count", [1000, 3 * MIB])
def test_damage_in_a_torch_file_never_reaches_the_target(tmp_path, count):
    torch.save({"w": torch.ones(count)}, path := tmp_path / "model.pt")
    flip_byte(path, path.read_bytes().index(b"\0\0\x80\x3f" * 8))
    target = {"w": torch.zeros(count)}

    with pytest.raises(archiver.CorruptArchiveError, match="fails its checksum"):
        archiver.load_into(target, path)

    assert not target["w"].any()


def test_only_what_the_target_needs_is_read_and_only_once(tmp_path):
    flat = torch.rand(MIB)
    state = {"a": flat[:10], "b": flat[5:], "tied": flat[5:], "other": torch.ones(MIB)}
    target = {key: torch.zeros_like(state[key]) for key in ("a", "b", "tied")}
    path, seen = dumped(state, tmp_path), []

    with bytes_read() as total:
        archiver.load_into(target, path, strict=False, progress=lambda *at: seen.append(at))

    assert all(torch.equal(target[key], state[key]) for key in target)
    assert 4 * MIB <= total[0] < 5 * MIB
    assert seen[-1] == (4 * MIB, 4 * MIB)


def test_a_hook_cannot_be_handed_far_more_than_is_stored(tmp_path):
    path = dumped({"weight": torch.ones(2, 2), "huge": torch.ones(1)}, tmp_path)
    with forged_manifest(path) as manifest:
        manifest["content"]["views"][1] |= {"shape": [2**40], "strides": [0]}
    model = nn.Linear(2, 2, bias=False)
    assert archiver.load_into(copy.deepcopy(model), path, strict=False) == ([], ["huge"])
    model.register_load_state_dict_pre_hook(lambda module, state, *rest: state["huge"].sum())

    with pytest.raises(archiver.RefusedError, match="repeats its stored items"):
        archiver.load_into(model, path, strict=False)


def test_a_saved_module_that_holds_itself_is_refused(tmp_path):
    model = nn.Linear(2, 2)
    model.me = model

    with pytest.raises(archiver.RefusedError, match="holds itself"):
        archiver.load_into(nn.Linear(2, 2), dumped(model, tmp_path))


@st.composite
def tensors_of(draw, shape):
    """Draw a tensor with any dtype, order of axes and steps. Also return the one that it views."""
    order, step = draw(st.permutations(range(len(shape)))), draw(st.integers(1, 2))
    dtype = draw(st.sampled_from([torch.bool, torch.int8, torch.bfloat16, torch.float64]))
    whole = (torch.rand([shape[axis] * step for axis in order]) * 9).to(dtype)
    part = whole[(*[slice(None, None, step)] * len(shape), ...)]
    return part.permute([order.index(axis) for axis in range(len(shape))]), whole


@pytest.mark.filterwarnings("ignore:.*a cast can lose")
@settings(max_examples=60)
@given(st.data(), st.lists(st.integers(0, 4), max_size=3), st.sampled_from([None, "zstd"]))
def test_any_layout_and_dtype_is_filled_as_torch_would_copy_it(data, shape, compression):
    (source, _), (target, memory) = data.draw(tensors_of(shape)), data.draw(tensors_of(shape))
    expected = memory.clone()
    expected.as_strided(target.shape, target.stride()).copy_(source)

    archiver.load_into(target, io.BytesIO(archiver.dumps(source, compression=compression)))

    assert torch.equal(memory, expected)


def test_a_signed_model_is_filled_from_every_back_end(place):
    place.dump(Net(1).state_dict(), sign_with=ALICE)
    model = Net(2)

    with pytest.raises(archiver.SignatureError):
        archiver.load_into(model, place.url, signed_by=BOB_PUB)
    with pytest.raises(archiver.UsageError, match="verify=False"):
        archiver.load_into(model, place.url, signed_by=ALICE_PUB, verify=False)
    assert_same(model, Net(2))
    archiver.load_into(model, place.url, signed_by=ALICE_PUB)

    assert_same(model, Net(1))


def test_torchs_setting_to_swap_parameters_is_followed(tmp_path):
    path, model = dumped(Net(1).state_dict(), tmp_path), Net(2)
    del model.rnn  # torch cannot swap the parameters of an LSTM.
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        archiver.load_into(model, path, strict=False)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)

    assert torch.equal(model.head.weight, Net(1).head.weight)


@pytest.mark.filterwarnings("ignore:.*(quantized|[Ss]parse)")
def test_an_array_that_is_loaded_whole_loses_nothing_in_a_cast(tmp_path):
    pairs = {
        "objects": (np.array(["long", None]), np.zeros(2, "U1")),
        "masked": (np.ma.array(["long", "text"]), np.ma.zeros(2, "U1")),
        "complex": (torch.tensor([1j, 0]).to_sparse(), torch.zeros(2)),
        "quantized": (torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), torch.zeros(2)),
        "dense": (torch.ones(2), torch.zeros(2).to_sparse()),
    }
    fitting = {
        "wider": (np.ma.array(["a", "b"]), np.ma.zeros(2, "U4")),
        "anything": (np.ones(2), np.zeros(2, object)),
        "sparse": (torch.ones(2).to_sparse(), torch.zeros(2, dtype=torch.float64)),
    }
    state, target = ({k: v[side] for k, v in (pairs | fitting).items()} for side in (0, 1))
    path = dumped(state, tmp_path)

    with pytest.raises(archiver.MismatchError, match="Nothing was written") as caught:
        archiver.load_into(target, path)

    assert [key for key in target if repr(key) in str(caught.value)] == list(pairs)
    archiver.load_into({key: target[key] for key in fitting}, path, strict=False)
    assert [target[key].tolist() for key in fitting] == [["a", "b"], [1, 1], [1, 1]]
