"""Kill a training run again and again, and end with the weights of a run that was never killed.

    python examples/resume_training.py                    # in a temporary folder
    python examples/resume_training.py s3://bucket/demo   # or under any path or URL

`train` is the part to copy. The rest simulates a scheduler that kills it.
"""

from __future__ import annotations

import argparse
import multiprocessing
import random
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Callable

import torch

import archiver
from archiver.checkpoints import Best, Latest

STEPS, SAVE_EVERY = 120, 4


def train(path: str, on_step: Callable[[int], object] = lambda step: None) -> None:
    stop = []
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.Linear(512, 1)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())

    with archiver.Checkpoints(path, keep=[Latest(3), Best(1, "loss")]) as checkpoints:
        step = 0
        if resumed := checkpoints.restore():
            step, state = resumed
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            torch.set_rng_state(state["rng"])

        while step < STEPS:
            inputs = torch.randn(32, 512)
            loss = (model(inputs) - inputs[:, :1]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1

            stopping = bool(stop)
            if stopping or step % SAVE_EVERY == 0:
                state = {
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "rng": torch.get_rng_state(),
                }
                checkpoints.save(step, state, metrics={"loss": loss}, background=True)
            on_step(step)
            if stopping:
                return  # Leaving the block waits for the save.


def run(path: str, steps_to_live: int, ending: signal.Signals | None) -> int:
    """Train in a new process, end it after about that many steps, and return the step reached."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "torch._dynamo"])
    steps, report = context.Pipe(duplex=False)
    process = context.Process(target=train, args=(path, report.send))
    process.start()
    report.close()
    reached = []
    try:
        while True:
            reached.append(steps.recv())
            if ending and len(reached) == steps_to_live:
                time.sleep(random.uniform(0, 0.02))
                process.kill() if ending == signal.SIGKILL else process.terminate()
    except EOFError:
        process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"the training process failed with status {process.exitcode}")
    return max(reached, default=STEPS)


def main(root: str) -> None:
    calm, rough = (f"{root}/{uuid.uuid4().hex[:8]}-{name}" for name in ("calm", "rough"))
    run(calm, STEPS, None)
    checkpoints = archiver.Checkpoints(rough)
    random.seed(0)
    for ending in [signal.SIGKILL] * 3 + [signal.SIGTERM] + [signal.SIGKILL] * 3:
        reached = run(rough, random.randint(4, 14), ending)
        saved = max(checkpoints.steps(), default=None)
        print(f"{ending.name} at step {reached}; the latest checkpoint is {saved}")
        if ending == signal.SIGTERM and saved != reached:
            sys.exit("SIGTERM lost a step")
    run(rough, STEPS, None)

    expected, found = (archiver.Checkpoints(path).load(STEPS)["model"] for path in (calm, rough))
    if not all(torch.equal(expected[name], found[name]) for name in expected):
        sys.exit("the weights differ")
    print(f"Kept: steps {checkpoints.steps()}. The weights are those of the run never killed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("root", nargs="?", help="a folder or a URL to make the checkpoints under")
    with tempfile.TemporaryDirectory() as scratch:
        main((parser.parse_args().root or scratch).rstrip("/"))
