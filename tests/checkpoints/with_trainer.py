"""The tests that run a real Trainer. `test_trainer.py` runs them in a process of their own."""

import errno
import json
import multiprocessing
import os
import re
import signal
import threading
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments

import archiver
from archiver.checkpoints import Best, Latest
from archiver.checkpoints.transformers import ArchiverCallback
from archiver.storage.base import ColdStorageError
from tests.checkpoints.tiny_gpt import rows, tiny_gpt
from tests.helpers import MIB, ROOT
from tests.keys import BOB, BOB_PUB

BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
WORST = {**BEST, "metric_for_best_model": "first", "greater_is_better": True}
"""The first checkpoint stays the best one."""
KEEP = [Latest(1), Best(1, "eval_first", "max")]


class Stopped(Exception):
    pass


class Hook(TrainerCallback):
    def __init__(self, **hooks):
        for name, hook in hooks.items():
            setattr(
                self, name, lambda args, state, control, hook=hook, **_: hook(state.global_step)
            )


def stop_at(last):
    def stop(step):
        if step == last:
            raise Stopped

    return Hook(on_step_end=stop)


def trainer_of(callback, output, before=(), after=(), make=tiny_gpt, **options):
    options = {"max_steps": 8, "save_steps": 2, "save_total_limit": 1, **options}
    quiet = {"use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 2}
    trainer = Trainer(
        make(),
        TrainingArguments(str(output), learning_rate=0.01, **quiet, **options),
        train_dataset=rows(12),
        eval_dataset=rows(2),
        callbacks=[*before, callback, *after],
        compute_metrics=lambda _: {"first": -trainer.state.global_step, "note": "text"},
    )
    return trainer


def train(checkpoints, output, *, stop=None, after=(), **options):
    """Start or resume a run, and return the bytes of its weights."""
    callback = ArchiverCallback(checkpoints)
    trainer = trainer_of(callback, output, after=[*after, stop_at(stop)], **options)
    try:
        trainer.train(resume_from_checkpoint=callback.restore(output))
    except Stopped:
        return checkpoints.wait()
    return weights(trainer.model)


def weights(model):
    return b"".join(each.detach().numpy().tobytes() for each in model.parameters())


def contents(folder):
    return dict(archiver.Folder(f"file://{folder}"))


def damage(checkpoints, step):
    part = max(Path(checkpoints.path(step)).rglob("*.bin"), key=os.path.getsize)
    data = part.read_bytes()
    part.unlink()  # Other steps may have links to it.
    part.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def lora():
    options = {"lora_dropout": 0.1, "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(tiny_gpt(), peft.LoraConfig(target_modules=["c_attn"], **options))


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    warnings.filterwarnings("error", module="archiver|tests")


@pytest.mark.parametrize("make", [tiny_gpt, lora])
def test_a_new_machine_reaches_the_same_weights_and_finds_the_best_model(make):
    calm, rough = archiver.Checkpoints("calm"), archiver.Checkpoints("rough", KEEP)
    best = train(calm, "a", make=make, **WORST)
    train(rough, "b", make=make, stop=7, **WORST)
    assert rough.steps() == [2, 6]

    with mock.patch.dict(os.environ, NAME="other"):
        assert train(rough, "new $NAME", make=make, **WORST) == best
    name = "adapter_model.safetensors" if make is lora else "model.safetensors"
    assert rough.load(8)[name] == calm.load(8)[name] != calm.load(2)[name]
    assert rough.steps() == [2, 8] and os.listdir("new $NAME") == ["checkpoint-2"]
    assert rough.metrics()[8]["eval_loss"] == calm.metrics()[8]["eval_loss"]
    assert archiver.open(rough.path(8)).metadata["trainer"]["max_steps"] == 8


def test_an_upload_goes_on_beside_training_and_outlives_the_rotation():
    rotated, written = threading.Event(), {}

    def note(step):
        written[step] = contents(f"output/checkpoint-{step}")
        if step == 4:
            assert (
                not Path("output/checkpoint-2").exists()
                and not Path(first, "manifest.json").exists()
            )
            rotated.set()

    checkpoints = archiver.Checkpoints("run", progress=lambda *_: rotated.wait(60))
    first = checkpoints.path(2)
    train(checkpoints, "output", before=[Hook(on_save=note)], max_steps=4)
    assert {step: dict(checkpoints.load(step)) for step in checkpoints.steps()} == written
    assert os.listdir("output") == ["checkpoint-4"]


def test_a_file_that_has_not_changed_is_not_written_again_even_without_hard_links():
    def add(step):
        Path(f"output/checkpoint-{step}/tokenizer.json").write_bytes(bytes(range(256)) * 8192)

    def link(source, target, real=os.link, **options):
        if "_archiver-upload" in str(target):
            raise OSError(errno.EPERM, "no hard links")
        real(source, target, **options)

    with mock.patch("os.link", link):
        train(checkpoints := archiver.Checkpoints("run"), "output", before=[Hook(on_save=add)])
    parts = [part.stat() for part in Path(checkpoints.path(8)).rglob("*.bin")]
    assert [part.st_size for part in parts if part.st_nlink == 4 and part.st_size > MIB] == [
        2 * MIB
    ]


def test_restore_passes_over_damage_and_half_written_folders():
    checkpoints = archiver.Checkpoints("run")
    expected = train(checkpoints, "output", save_total_limit=None)
    whole, callback = contents("output/checkpoint-6"), ArchiverCallback(checkpoints)
    damage(checkpoints, 8)
    Path("output/checkpoint-6/optimizer.pt").write_text("half")
    Path("output/checkpoint-6/stray.bin").touch()
    for name in ("checkpoint-10", "_archiver-upload-dead", "_archiver-restore-dead"):
        Path("output", name).mkdir()

    with pytest.warns(UserWarning, match="step 8 is damaged"):
        assert callback.restore("output") == "output/checkpoint-6"
        assert contents("output/checkpoint-6") == whole
        assert train(checkpoints, "output", save_total_limit=None) == expected
    assert not list(Path("output").glob("_*"))

    for step in checkpoints.steps():
        damage(checkpoints, step)
    with pytest.raises(archiver.CorruptArchiveError, match="every checkpoint is damaged"):
        callback.restore("empty")
    assert not list(Path("empty").glob("*"))


def test_a_best_step_that_is_not_kept_gives_warnings():
    checkpoints = archiver.Checkpoints("run", Latest(1))
    with pytest.warns(UserWarning, match="Add Best.*'eval_first', mode='max'"):
        train(checkpoints, "output", stop=5, **WORST)

    def best_in(output):
        folder = Path(ArchiverCallback(checkpoints).restore(output))
        return json.loads((folder / "trainer_state.json").read_text())["best_model_checkpoint"]

    assert best_in("output") == "output/checkpoint-2"
    with pytest.warns(UserWarning, match="step 2 is the Trainer's best"):
        assert best_in("new") is None

    def load(step, real=checkpoints.load, **options):
        if step == 2:
            raise ColdStorageError("It is in Glacier.")
        return real(step, **options)

    with mock.patch.object(checkpoints, "load", load), pytest.warns(UserWarning, match="Glacier"):
        assert best_in("newer") is None
    with pytest.warns(UserWarning, match="starts from the beginning"):
        assert ArchiverCallback(archiver.Checkpoints("other")).restore("output") is None


def test_a_step_that_the_trainer_saves_twice_is_the_second_save():
    saves, rewritten = [], threading.Event()

    def note(step):
        saves.append(contents(f"output/checkpoint-{step}"))
        if len(saves) == 2:
            rewritten.set()

    def again(args, state, control, **_):
        control.should_save = True

    (twice := TrainerCallback()).on_epoch_end = again
    checkpoints = archiver.Checkpoints("run", progress=lambda *_: rewritten.wait(60))
    train(checkpoints, "output", before=[Hook(on_save=note), twice], max_steps=2)
    assert len(saves) == 2 and dict(checkpoints.load(2)) == saves[1]


def test_the_checkpoint_after_sigterm_is_saved():
    def terminate(step):
        if step == 2:  # The Trainer's handler starts a timer.
            with mock.patch("threading.Timer", lambda _, call: mock.Mock(start=call)):
                signal.raise_signal(signal.SIGTERM)

    checkpoints = archiver.Checkpoints("run")
    options = {"save_steps": 5, "enable_jit_checkpoint": True}
    train(checkpoints, "output", after=[Hook(on_step_end=terminate)], **options)
    assert checkpoints.steps() == [2]


@pytest.mark.parametrize("steps", [2, 4])
def test_a_failed_upload_is_raised(steps):
    checkpoints, block = archiver.Checkpoints("run"), lambda _: Path("run").touch()
    with pytest.raises(archiver.ArchiveError, match="run"):
        train(checkpoints, "output", after=[Hook(on_train_begin=block)], max_steps=steps)
    assert os.listdir("output") == [f"checkpoint-{steps}"]


def test_only_signed_steps_are_restored():
    archiver.Checkpoints("run").save(1, {})
    key = ROOT / "tests/release/samples/2.0/signer.pub"
    with pytest.raises(archiver.SignatureError):
        ArchiverCallback(archiver.Checkpoints("run"), signed_by=key).restore("output")


def test_encrypted_steps_are_restored_with_a_key():
    Path("files").mkdir()
    Path("files/trainer_state.json").write_text("{}")
    (run := archiver.Checkpoints("run", encrypt_to=BOB_PUB)).save(1, archiver.Folder("files"))
    with pytest.raises(archiver.DecryptionError):
        ArchiverCallback(run).restore("output")
    assert ArchiverCallback(run, decrypt_with=BOB).restore("output") == "output/checkpoint-1"
    assert ArchiverCallback(archiver.Checkpoints("run", decrypt_with=BOB)).restore("output")


def test_bad_input():
    with pytest.raises(archiver.UsageError, match="expected a Checkpoints"):
        ArchiverCallback("run")
    callback = ArchiverCallback(checkpoints := archiver.Checkpoints("run"))
    with pytest.raises(archiver.UsageError, match="folder on a disk"):
        callback.restore("s3://bucket/output")
    with (
        mock.patch.dict(os.environ, LOCAL_RANK="0", WORLD_SIZE="2"),
        pytest.raises(archiver.UsageError, match="TrainingArguments"),
    ):
        callback.restore("output")
    with pytest.warns(UserWarning, match="writes no checkpoints"):
        train(checkpoints, "output", save_strategy="no", max_steps=1)
    checkpoints.save(1, {"weights": [1]})
    with pytest.raises(archiver.UsageError, match="not a checkpoint of the Trainer"):
        callback.restore("output")


# Two processes


def on_two_ranks(function):
    def main(rank):
        names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
        os.environ.update({name: str(value) for name, value in names.items()})
        os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", ACCELERATE_USE_CPU="1")
        store, timeout = f"file://{os.getcwd()}/store", timedelta(seconds=60)
        dist.init_process_group("gloo", store, timeout, 2, rank)
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        try:
            function(rank)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        dist.barrier()

    ranks = [multiprocessing.get_context("fork").Process(target=main, args=[n]) for n in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0]


def test_two_processes_with_one_disk_or_with_two():
    def job(rank):
        expected = train(archiver.Checkpoints("calm"), "a")
        for name, output in (("shared", "disk"), ("apart", f"disk{rank}")):
            checkpoints = archiver.Checkpoints(name, Latest(1))
            train(checkpoints, f"{output}-old", stop=5)
            assert train(checkpoints, f"{output}-new") == expected
            assert {"rng_state_0.pth", "rng_state_1.pth"} <= set(checkpoints.load(8))

        def add_shard(step):
            Path(f"big{rank}/checkpoint-{step}/shard{rank}").write_bytes(bytes(17 * MIB))

        with pytest.raises(archiver.UsageError, match="disk that all machines share"):
            train(archiver.Checkpoints("big"), f"big{rank}", before=[Hook(on_save=add_shard)])
        block = Hook(on_train_begin=lambda _: Path("blocked").touch())
        with pytest.raises(archiver.ArchiveError, match="blocked"):
            train(archiver.Checkpoints("blocked"), "b", after=[block], max_steps=2)
        collective = archiver.Checkpoints("run", process_group=dist.group.WORLD)
        with pytest.raises(archiver.UsageError, match="without process_group"):
            ArchiverCallback(collective)
        dist.barrier()

    on_two_ranks(job)


def test_the_recipe_for_accelerate():
    page = (ROOT / "docs/guides/huggingface.md").read_text("utf-8")
    exec(re.search(r"```python\n(from accelerate.*?)```", page, re.DOTALL)[1], recipe := {})

    def loop(path, folder, last):
        accelerator, model = accelerate.Accelerator(cpu=True), tiny_gpt().train()
        torch.manual_seed(accelerator.process_index)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        with archiver.Checkpoints(path, Latest(1)) as checkpoints:
            done = recipe["restore"](accelerator, checkpoints, folder)
            for step in range(done + 1, last + 1):
                tokens = torch.randint(32, (2, 8))
                accelerator.backward(model(tokens, labels=tokens).loss)
                optimizer.step()
                optimizer.zero_grad()
                if step % 2 == 0:
                    recipe["save"](accelerator, checkpoints, step, folder)
        return done, weights(model)

    def job(rank):
        _, expected = loop("calm", "a", 6)
        loop("rough", "b", 5)
        assert loop("rough", "c", 6) == (4, expected)

    on_two_ranks(job)
