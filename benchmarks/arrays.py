"""Fill a model in place, and read a few rows of a large array."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

import archiver
import archiver.codecs.torch.modules  # Loads are timed after their imports.
import archiver.pickling.formats.detection
import archiver.pickling.formats.safetensors_files
import archiver.tree.filling
import archiver.tree.lazy
from benchmarks import harness
from benchmarks.harness import GIB, MIB, Row, fresh, medians, peak_growth_mib, timed
from tests.helpers import bytes_read

GPT2 = "openai-community/gpt2"
Load = Callable[[Any], object]


def _layers() -> Any:
    return torch.nn.ParameterList(torch.full((GIB // 32 // 4,), n / 7) for n in range(32))


def _save(make: Callable[[], Any], folder: Path) -> None:
    model = make()
    archiver.dump(model.state_dict(), folder / "ours", durable=False)
    safetensors.torch.save_model(model, str(folder / "theirs"))
    os.sync()


def _measured(measure: Callable[..., float], make: Callable[[], Any], load: Load) -> float:
    return measure(partial(load, make()))


def _in_place(
    label: str, saved: Callable[[], Any], target: Callable[[], Any], folder: Path, rounds: int
) -> Iterator[Row]:
    fresh(_save, saved, folder)
    loads: dict[str, Load] = {
        "ours": partial(archiver.load_into, path=folder / "ours"),
        "their file": partial(archiver.load_into, path=folder / "theirs"),
        "peer": partial(safetensors.torch.load_model, filename=folder / "theirs"),
    }
    runs = {name: partial(fresh, _measured, timed, target, load) for name, load in loads.items()}
    t, peer = medians(runs, rounds), "safetensors' `load_model`"
    yield Row(label, "`load_into`", t["ours"], peer, t["peer"], 1)
    yield Row(label, "`load_into`, from the safetensors file", t["their file"], peer, t["peer"])
    extra = fresh(_measured, peak_growth_mib, target, loads["ours"])
    yield Row(label, "`load_into`, memory beyond the model", extra, target=128, unit="MiB")


def gpt2(folder: Path, rounds: int) -> Iterator[Row]:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config.from_pretrained(GPT2)

    def zeroed() -> Any:
        with torch.device("meta"):
            model: Any = GPT2LMHeadModel(config)
        model.to_empty(device="cpu").tie_weights()
        for tensor in model.state_dict().values():
            tensor.zero_()
        return model

    return _in_place("gpt2", partial(GPT2LMHeadModel.from_pretrained, GPT2), zeroed, folder, rounds)


def rows(folder: Path, rounds: int) -> Iterator[Row]:
    def mib_read(start: int) -> float:
        with archiver.open(folder / "table") as archive:
            table = archive.lazy()
        with bytes_read() as total:
            table[start : start + 10]
        return total[0] / MIB

    width = 1024
    fresh(lambda: archiver.dump(np.ones((GIB // width // 4, width), "f4"), folder / "table"))
    row = partial(Row, "10 adjacent rows of a 1 GiB array", unit="MiB")
    yield row("bytes read, if they lie in one chunk", fresh(mib_read, 100), target=16)
    boundary = 8 * MIB // width // 4
    yield row("bytes read, if they lie in two chunks", fresh(mib_read, boundary - 5), target=16)


PARTS = {
    "into-tensors": partial(_in_place, "1 GiB in 32 tensors", _layers, _layers),
    "into-gpt2": gpt2,
    "rows": rows,
}

if __name__ == "__main__":
    harness.main(PARTS, "performance/arrays.md")
