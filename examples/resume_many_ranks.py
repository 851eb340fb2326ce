"""Train a language model with FSDP2, kill its ranks, and end with the weights of an unbroken run.

    python examples/resume_many_ranks.py                    # in a temporary folder
    python examples/resume_many_ranks.py s3://bucket/demo   # or under any path or URL

`train` is the part to copy. The rest does the work of torchrun, and of a scheduler that kills jobs.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import tempfile
import uuid
from collections.abc import Callable
from multiprocessing.connection import Connection
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import archiver
from archiver.checkpoints import Latest, PerRank

STEPS, SAVE_EVERY, CONTEXT, WIDTH = 15, 3, 32, 64
TEXT = torch.tensor(list(topics["specialnames"].encode()))  # A chapter of Python's manual.


class LanguageModel(nn.Module):
    """A small transformer that predicts the next byte. Its dropout uses the random state."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.tokens(text[:, :-1]) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, mask)
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), text[:, 1:])


def train(path: str, steps: int, on_step: Callable[[int], object] = lambda step: None) -> None:
    """Run this on every rank, after `init_process_group`."""
    torch.manual_seed(0)
    model, mesh = LanguageModel(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    generator = torch.manual_seed(1 + dist.get_rank())  # Each rank draws its own batches.
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    state["random"] = PerRank(generator)

    with archiver.Checkpoints(path, Latest(2), process_group=dist.group.WORLD) as checkpoints:
        done = checkpoints.restore_into(state) or 0
        for step in range(done + 1, steps + 1):
            starts = torch.randint(len(TEXT) - CONTEXT, (8, 1))
            loss = model(TEXT[starts + torch.arange(CONTEXT + 1)])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if step % SAVE_EVERY == 0:
                checkpoints.save(step, state, metrics={"loss": loss}, background=True)
            on_step(step)


def start_rank(rank: int, count: int, store: str, path: str, steps: int, pipe: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=count)
    train(path, steps, pipe.send if rank == 0 else lambda step: None)
    dist.destroy_process_group()


def run(path: str, count: int, steps: int, kill_at: int | None = None) -> None:
    """Train on `count` new processes. Send them SIGKILL when they reach the step `kill_at`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["archiver", "torch._dynamo", "torch.distributed.fsdp"])
    progress, pipe = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        shared = count, f"{folder}/store", path, steps, pipe
        ranks = [context.Process(target=start_rank, args=(r, *shared)) for r in range(count)]
        for process in ranks:
            process.start()
        pipe.close()
        first = last = progress.recv()
        while last < (kill_at or steps):
            last = progress.recv()
        for process in ranks if kill_at else ():
            process.kill()
        for process in ranks:
            process.join()
    if not kill_at and any(process.exitcode for process in ranks):
        sys.exit("a rank failed")
    print(f"{count} ranks ran steps {first} to {last}{', then got SIGKILL' if kill_at else ''}.")


def main(root: str) -> None:
    calm, rough = (f"{root}/{uuid.uuid4().hex[:8]}-{name}" for name in ("calm", "rough"))
    run(calm, 2, STEPS)
    for kill_at in (2 * SAVE_EVERY, 4 * SAVE_EVERY, None):  # Just as a background save has begun.
        run(rough, 2, STEPS, kill_at)

    # This process is no rank, and gets whole tensors.
    expected, found = (archiver.Checkpoints(path).load(STEPS)["model"] for path in (calm, rough))
    if not all(torch.equal(expected[name], found[name]) for name in expected):
        sys.exit("the weights differ")
    print("The weights are those of the run never killed.")

    # Three ranks share out the model and the optimizer anew. Only two random states were saved,
    # so each rank keeps its own, and warns of that.
    run(rough, 3, STEPS + SAVE_EVERY)
    print(f"Kept: {archiver.Checkpoints(rough).metrics()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("root", nargs="?", help="a folder or a URL to make the checkpoints under")
    with tempfile.TemporaryDirectory() as scratch:
        main((parser.parse_args().root or scratch).rstrip("/"))
