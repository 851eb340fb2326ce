"""What each page of the manual takes for granted. A function is named after its page.

It makes files in the current folder, and returns the names that the page's code finds defined.
The guides have no scenes.
"""

import datetime
import math
import os
import random
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import archiver
from tests.helpers import ROOT


def _model():
    torch.manual_seed(0)
    model = torch.nn.ModuleDict(
        {
            "wte": torch.nn.Embedding(8000, 256),
            "norm": torch.nn.RMSNorm(256, dtype=torch.bfloat16),
            "head": torch.nn.Linear(256, 8000, bias=False),
        }
    )
    model.head.weight = model.wte.weight
    # NumPy's generator gives the same numbers on every processor.
    weights = np.random.default_rng(0).normal(0, 0.02, (8000, 256))
    model.wte.weight.data = torch.from_numpy(weights).float()
    return model


def _scores():
    return pa.table({"task": ["lambada", "hellaswag", "piqa"], "accuracy": [0.31, 0.28, 0.6]})


def _state():
    return {"model": dict(_model().state_dict()), "scores": _scores(), "step": 100}


def _package(name, **members):
    sys.modules[name] = module = types.ModuleType(name)
    for member in members.values():
        member.__module__ = name
    vars(module).update(members)
    return module


def readme():
    return {"model": _model(), "table": _scores()}


def usage():
    class SavesItself:
        def save_pretrained(self, folder):
            Path(folder, "weights").write_text("1 2 3")

        @classmethod
        def from_pretrained(cls, folder):
            assert Path(folder, "weights").read_text() == "1 2 3"
            return cls()

    SavesItself.__qualname__ = "PreTrainedModel"
    _package("transformers", PreTrainedModel=SavesItself)
    return {
        "state": _state(),
        "first": [1],
        "second": np.eye(2),
        "labels": ["no", "yes"],
        **dict.fromkeys(("PreTrainedModel", "AutoModelForCausalLM"), SavesItself),
        "model": SavesItself(),
    }


def arrays():
    return {"model": _model(), "torch": torch}


def security():
    package = _package("mypackage", Config=type("Config", (), {}))
    archiver.dump({"weights": np.eye(2), "config": package.Config()}, "received")
    return {"archiver": archiver, "mypackage": package, "path": "received"}


placeholders = security


def profiles():
    import joblib
    from omegaconf import OmegaConf
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    rows, labels = np.eye(4), [0, 1, 0, 1]
    forest = RandomForestClassifier(3).fit(rows, labels)
    joblib.dump(forest, "model.joblib")
    joblib.dump(make_pipeline(FunctionTransformer(np.log1p), forest), "pipeline.joblib")
    torch.save({"hyper_parameters": OmegaConf.create({"home": "${oc.env:HOME}"})}, "last.ckpt")
    return {"rows": rows}


def storage():
    return {"archiver": archiver, "state": _state()}


def ranks():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    model = torch.nn.Linear(4, 1)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def graphlab():
    shutil.copytree(ROOT / "tests/foreign/graphlab/data/tc64_nested_shared", "old_archive")
    return {}


def _photos():
    rng, root = random.Random(0), Path("photos")
    names = [f"{kind}/{number}.jpg" for kind in ("cats", "dogs") for number in range(20)]
    for name in (*names, "upload.tmp"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(rng.randbytes(30_000))
    (root / "README.md").write_text("Photos of cats and dogs.\n")
    labels = pa.table({"file": names, "label": [name[:3] for name in names]})
    pq.write_table(labels, root / "labels.parquet")
    return {}


folders = cli = _photos


def _step():
    state = _state()
    state["losses"] = [round(4 / (1 + step / 50), 3) for step in range(100)]
    state["step"] = state.pop("step")
    archiver.dump(state, "step-100")
    return {"state": state}


exporting = cli_json = _step


def inspecting():
    state = _step()["state"]
    shutil.copytree("step-100", "flipped")
    part = max(Path("flipped").rglob("*.bin"), key=os.path.getsize)
    part.write_bytes(b"?" + part.read_bytes()[1:])

    state["model"]["norm.weight"][:3] += 0.125
    script = {"__name__": "__main__", "WARMUP": 100, "math": math}
    schedule = eval("lambda step: min(step / WARMUP, math.sqrt(WARMUP / step))", script)
    state.update(step=200, schedule=schedule)
    archiver.dump(state, "step-200.zip", metadata={"run": "baseline"}, compression="zstd")
    return {}


def managing():
    _photos()
    _step()
    then = datetime.datetime.now(datetime.timezone.utc) - datetime.timedelta(days=5, hours=1)
    (dead := Path(f"step-100/w-{then:%Y%m%dT%H%M%SZ}-{'0' * 20}")).mkdir()
    (dead / "0.bin").write_bytes(bytes(5_000_000))
    return {}


def importing():
    pq.write_to_dataset(pa.table({"id": [1, 2], "year": [2023, 2024]}), "orders", ["year"])
    Path("README.md").write_text("# Orders\n")

    sales = "Umsatz März\r\nTag;PLZ;Stadt;Betrag\r\n28.03.2024;01067;Dresden;1.234,50\r\n"
    Path("sales.csv").write_bytes(f"{sales}29.03.2024;50667;Köln;87,20\r\n".encode("cp1252"))
    Path("weights.csv").write_text("item;kg\nflour;1.250\n")
    return {}


def encryption():
    return {"state": _state()}


def signing():
    archiver.dump(_state(), "model.zip")
    return {}
