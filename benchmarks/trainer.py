"""How long the callback holds up the Hugging Face Trainer, against the Trainer's own save."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import archiver
from archiver.checkpoints import Latest
from archiver.checkpoints.transformers import ArchiverCallback
from benchmarks import harness
from benchmarks.harness import Row


class _Clock(transformers.TrainerCallback):
    """Notes the time around the Trainer's save. One stands before the callback, and one after."""

    def __init__(self, checkpoints: archiver.Checkpoints) -> None:
        self.checkpoints, self.starts, self.saves = checkpoints, [], []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.checkpoints.wait()  # A real run trains for much longer than an upload takes.
        self.starts.append(time.perf_counter())

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self.saves.append(time.perf_counter())


def callback(folder: Path, rounds: int) -> Iterator[Row]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    checkpoints = archiver.Checkpoints(folder / "steps", Latest(1))
    before, after = _Clock(checkpoints), _Clock(checkpoints)
    args = transformers.TrainingArguments(
        str(folder / "output"), max_steps=rounds, save_steps=1, save_total_limit=1, use_cpu=True
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=7)),
        args,
        train_dataset=[{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * rounds * 8,
        callbacks=[before, ArchiverCallback(checkpoints), after],
    )
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.train()
    own = statistics.median(end - start for start, end in zip(after.starts, before.saves))
    ours = statistics.median(end - start for start, end in zip(before.saves, after.saves))
    yield Row("GPT-2 with AdamW, 1 GiB", "time blocked", ours, "the Trainer's own save", own, 0.2)


if __name__ == "__main__":
    harness.main({"callback": callback}, "performance/huggingface.md", rounds=3)
