"""Kill a Hugging Face Trainer twice, and end with the weights of a run that was never killed.

    python examples/resume_trainer.py                    # in a temporary folder
    python examples/resume_trainer.py s3://bucket/demo   # or under any path or URL

It trains a small GPT-2 on the text of Python's manual, and needs transformers and accelerate.
`train` is the part to copy. The rest acts as a scheduler, which kills the job and starts it again
with an empty disk, as on a new machine.
"""

from __future__ import annotations

import argparse
import multiprocessing
import signal
import sys
import tempfile
import uuid
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import archiver
from archiver.checkpoints import Best, Latest

STEPS, LENGTH = 30, 32


def train(path: str, output_dir: str, killed_at: int | None) -> None:
    import torch
    import transformers

    from archiver.checkpoints.transformers import ArchiverCallback

    class Killer(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step == killed_at:
                signal.raise_signal(signal.SIGKILL)

    torch.set_num_threads(1)
    transformers.set_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = torch.tensor(list("".join(topics.values()).encode()[: 128 * LENGTH]))
    rows = [{"input_ids": row, "labels": row} for row in text.reshape(-1, LENGTH)]
    config = transformers.GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=4)
    args = transformers.TrainingArguments(
        output_dir,
        max_steps=STEPS,
        learning_rate=3e-3,
        eval_strategy="steps",
        eval_steps=5,
        save_steps=5,
        save_total_limit=1,
        load_best_model_at_end=True,
        use_cpu=True,
        disable_tqdm=True,
    )

    callback = ArchiverCallback(archiver.Checkpoints(path, keep=[Latest(2), Best(1, "eval_loss")]))
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        args,
        train_dataset=rows[8:],
        eval_dataset=rows[:8],
        callbacks=[callback, Killer()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=callback.restore(args.output_dir))
    trainer.save_model()


def run(path: str, killed_at: int | None = None) -> bytes:
    """Train in a new process and a new folder. Return the final weights, if it gets that far."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2"]
    )
    with tempfile.TemporaryDirectory() as disk:
        process = context.Process(target=train, args=(path, disk, killed_at))
        process.start()
        process.join()
        if process.exitcode != (-signal.SIGKILL if killed_at else 0):
            sys.exit(f"the training process ended with status {process.exitcode}")
        return b"" if killed_at else Path(disk, "model.safetensors").read_bytes()


def main(root: str) -> None:
    calm, rough = (f"{root}/{uuid.uuid4().hex[:8]}-{name}" for name in ("calm", "rough"))
    expected, checkpoints = run(calm), archiver.Checkpoints(rough)
    for step in (11, 24):  # The first is likely to come during an upload.
        run(rough, killed_at=step)
        print(f"SIGKILL at step {step}; the latest checkpoint is {checkpoints.steps()[-1]}")
    if run(rough) != expected:
        sys.exit("the weights differ")
    loss = checkpoints.metrics()[STEPS]["eval_loss"]
    print(f"The loss is {loss:.2f}. The weights are those of the run never killed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("root", nargs="?", help="a folder or a URL to make the checkpoints under")
    with tempfile.TemporaryDirectory() as scratch:
        main((parser.parse_args().root or scratch).rstrip("/"))
