"""Train distilgpt2, save everything, and go on in a new process with the very same losses.

python examples/checkpoint_gpt2.py
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import archiver

MODEL = "distilbert/distilgpt2"
STEPS = 3
TEXT = (
    "A checkpoint is only as good as the run that it lets you resume. It has to hold the weights, "
    "the optimizer's moments, the schedule and the state of the random generator, bit for bit."
)


class Training:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model.train()  # Dropout is on, so the losses depend on the random state.
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 2 * STEPS)
        self.tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids

    def step(self) -> float:
        start = int(torch.randint(self.tokens.shape[1] - 16, ()))
        batch = self.tokens[:, start : start + 16]
        loss = self.model(batch, labels=batch).loss
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad(set_to_none=False)
        return loss.item()


def train(path: str) -> None:
    torch.manual_seed(0)
    run = Training(AutoModelForCausalLM.from_pretrained(MODEL))
    print("before the checkpoint:", [run.step() for _ in range(STEPS)])

    state = {
        "model": run.model.state_dict(),
        "optimizer": run.optimizer.state_dict(),
        "scheduler": run.scheduler.state_dict(),
        "rng": torch.get_rng_state(),
    }
    start = time.perf_counter()
    archiver.dump(state, path, metadata={"step": STEPS})
    seconds = time.perf_counter() - start
    with archiver.open(path) as archive:
        print(f"saved {archive.outline().nbytes / 2**20:.0f} MiB in {seconds:.1f} s")

    losses = [run.step() for _ in range(STEPS)]
    output = subprocess.check_output([sys.executable, __file__, path], text=True)
    resumed = json.loads(output.splitlines()[-1])
    print("never stopped:        ", losses)
    print("resumed:              ", resumed["losses"])
    if resumed != {"losses": losses, "tied": True}:
        sys.exit(f"the resumed run differs: {resumed}")
    print("The losses are bit-identical, and the tied weights are still tied.")


def resume(path: str) -> None:
    state = archiver.load(path)  # Nothing is trusted: a checkpoint is data.
    weights = state["model"]
    tied = weights["lm_head.weight"].data_ptr() == weights["transformer.wte.weight"].data_ptr()

    run = Training(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL)))
    run.model.load_state_dict(weights)
    run.optimizer.load_state_dict(state["optimizer"])
    run.scheduler.load_state_dict(state["scheduler"])
    torch.set_rng_state(state["rng"])
    print(json.dumps({"losses": [run.step() for _ in range(STEPS)], "tied": tied}))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        resume(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as folder:
            train(f"{folder}/checkpoint")
