"""torch cases."""

import random

import numpy as np
import torch
import torch._dynamo  # Optimizers import this on first use; pay for it once, before forking.
from torch import nn

from tests.fidelity.corpus import MIB, ROWS, Corpus, floats, ints, odd_floats
from tests.fidelity.exact import same

CASES = Corpus()
case = CASES.add


def tensor(*shape, seed=0):
    """Seeded float32 values in memory that torch owns."""
    return torch.tensor(floats(*(shape or (2 * ROWS,)), seed=seed), dtype=torch.float32)


def every_pattern(dtype):
    """Random bytes seen as `dtype`, so NaN payloads and subnormals all occur."""
    return torch.tensor(ints(256, 8 * ROWS), dtype=torch.uint8).view(dtype)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(300, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 2))


def train_step(model, optimizer):
    model(tensor(8, 300)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def same_next_step(original, restored):
    for run in (original, restored):
        train_step(run["model"], run["optimizer"])
    same(original["model"].state_dict(), restored["model"].state_dict(), "after one more step")


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(1000, 80)
        self.head = nn.Linear(80, 1000, bias=False)
        self.head.weight = self.embed.weight


class Tagged(torch.Tensor):
    pass


@case()
def torch_float_bits():
    return torch.tensor(odd_floats("f4", 2 * ROWS))


@case()
def torch_bfloat16():
    return every_pattern(torch.bfloat16)


@case()
def torch_float8():
    return [every_pattern(torch.float8_e4m3fn), every_pattern(torch.float8_e5m2)]


@case()
def torch_complex_and_bool():
    return [every_pattern(torch.complex64), tensor(8 * ROWS) > 0]


@case()
def torch_conj_and_neg_bits():
    return [
        torch.complex(tensor(), tensor(seed=1)).conj(),
        torch.complex(tensor(), tensor(seed=2)).conj().imag,
    ]


@case()
def torch_channels_last():
    return tensor(4, 16, 40, 40).contiguous(memory_format=torch.channels_last)


@case(max_bytes=MIB)
def torch_expanded():
    return tensor().expand(16, -1)


@case()
def torch_views_share_storage():
    fused = tensor(900, 300)
    query, key, value = fused.chunk(3)
    return {"key": key, "query": query, "value_t": value.T, "fused": fused}


@case(max_bytes=MIB)
def torch_small_slice_of_big():
    return tensor(16, 2 * ROWS)[3]


@case()
def torch_tied_state_dict():
    return TiedModel().state_dict()


@case(data_only=False)
def torch_tied_module():
    return TiedModel()


@case()
def torch_sparse_coo_uncoalesced():
    indices = torch.tensor(ints(100, 2 * ROWS)).reshape(2, -1)
    return torch.sparse_coo_tensor(indices, tensor(ROWS), (100, 100), check_invariants=True)


@case()
def torch_sparse_csr():
    return tensor(400, 400).relu().to_sparse_csr()


@case()
def torch_quantized():
    return torch.quantize_per_tensor(tensor(600, 600), 0.03, 5, torch.qint8)


@case()
def torch_nested_jagged():
    return torch.nested.nested_tensor([tensor(n, 128) for n in (300, 1, 400)], layout=torch.jagged)


@case()
def torch_parameter_and_requires_grad():
    return [nn.Parameter(tensor()), nn.Parameter(tensor(), False), tensor().requires_grad_()]


@case()
def torch_tensor_attributes():
    plain, parameter = tensor(), nn.Parameter(tensor(seed=1))
    plain.origin = {"shard": 3}
    parameter.no_weight_decay = True
    return [plain, parameter]


@case(data_only=False)
def torch_subclass():
    tagged = tensor().as_subclass(Tagged)
    tagged.tag = "teacher"
    return tagged


@case(max_bytes=MIB)
def torch_meta():
    return torch.empty(50_000, 50_000, dtype=torch.bfloat16, device="meta").T


@case()
def torch_tiny_and_empty():
    return [torch.tensor(3), torch.empty(0, 4), torch.Size([2, 3]), torch.half, torch.device("cpu")]


@case()
def torch_state_dict_metadata():
    return network().state_dict()


@case()
def torch_training_checkpoint():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    train_step(model, optimizer)
    scheduler.step()
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "torch_rng": torch.get_rng_state(),
        "numpy_rng": np.random.RandomState(1).get_state(),
        "python_rng": random.Random(1).getstate(),
        "best_loss": np.float64(0.25),
    }


@case(data_only=False, then=same_next_step)
def torch_module_with_bound_optimizer():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    train_step(model, optimizer)
    return {"optimizer": optimizer, "model": model}
