"""The profile loads OmegaConf's configs, and resolves nothing while it does."""

import copyreg
import dataclasses
import enum
import operator
import pickle
import typing
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import DictConfig, OmegaConf

import archiver
from tests.helpers import round_trip
from tests.pickling.test_trust import Reduces

PROFILE = archiver.profiles.omegaconf
SETTINGS = {
    "model": {"_target_": "torch.nn.Linear", "sizes": [3, {"last": "${lr}"}], "shape": (1, 2)},
    "lr": 0.1,
    "folder": Path("runs"),
    "raw": b"\0",
    "missing": "???",
    "escaped": "\\???",
    "nothing": None,
}


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Schema:
    mode: Mode = Mode.FAST
    size: int | str = 3
    rate: float | None = None
    grid: list[list[int]] = dataclasses.field(default_factory=lambda: [[1]])
    named: dict[str, typing.Any] = dataclasses.field(default_factory=dict)
    choice: typing.Literal["a", "b"] = "a"


@pytest.fixture
def resolved():
    calls = []
    OmegaConf.register_resolver("note", lambda: calls.append(1) or "x")
    yield calls
    OmegaConf.clear_resolver("note")


@pytest.mark.quick
@pytest.mark.parametrize("dumps", [archiver.dumps, pickle.dumps])
def test_a_config_loads_with_its_flags_and_interpolations(dumps):
    config = OmegaConf.create(SETTINGS)
    OmegaConf.set_struct(config, True)
    loaded = archiver.loads(dumps(config), trusted=[PROFILE])
    assert OmegaConf.to_container(loaded) == OmegaConf.to_container(config)
    loaded.lr = 0.5
    assert loaded.model.sizes[1].last == 0.5 and OmegaConf.is_struct(loaded)


def test_a_lightning_checkpoint_loads(tmp_path):
    config = OmegaConf.create(SETTINGS)
    saved = {"state_dict": {"w": torch.ones(2)}, "hyper_parameters": config}
    torch.save(saved | {"hparams_type": DictConfig}, tmp_path / "last.ckpt")
    with pytest.raises(archiver.UntrustedError, match=r"profiles\.omegaconf\] covers all"):
        archiver.load(tmp_path / "last.ckpt")
    loaded = archiver.load(tmp_path / "last.ckpt", trusted=[PROFILE])
    assert loaded["hparams_type"] is DictConfig and loaded["hyper_parameters"].lr == 0.1
    part = archiver.load(tmp_path / "last.ckpt", trusted=[PROFILE], select="hyper_parameters")
    assert part.model.sizes[1].last == 0.1


@pytest.mark.parametrize("dumps", [archiver.dumps, pickle.dumps])
def test_a_structured_config_needs_its_own_classes_trusted(dumps):
    data = dumps(OmegaConf.structured(Schema))
    with pytest.raises(archiver.UntrustedError) as caught:
        archiver.loads(data, trusted=[PROFILE])
    assert caught.value.names == [f"{__name__}.Mode", f"{__name__}.Schema"]
    assert OmegaConf.to_object(archiver.loads(data, trusted=[PROFILE, Mode, Schema])) == Schema()


def test_loading_resolves_nothing(resolved):
    loaded = round_trip(OmegaConf.create({"a": "${note:}", "b": ["${note:}"]}), trusted=[PROFILE])
    assert not resolved
    assert loaded.a == "x" and resolved


def test_a_stream_cannot_make_a_rule_read_a_config(resolved):
    first, second = (OmegaConf.create(["${note:}", 1]) for _ in range(2))
    for hostile in (Reduces(dict, ([first],)), Reduces(set, ([first, second],))):
        with pytest.raises(archiver.ArchiveError):
            round_trip(hostile, trusted=[PROFILE])
    assert not resolved


def changed(obj, **changes):
    state = obj.__getstate__() if hasattr(obj, "_parent") else vars(obj)
    return Reduces(copyreg._reconstructor, (type(obj), object, None), state | changes)


EMPTY = OmegaConf.create({})


@pytest.mark.parametrize(
    ("hostile", "complaint"),
    [
        (changed(EMPTY, _get_node=dict), "unknown attribute"),
        (changed(EMPTY, _content={"a": 1}), "not a node"),
        (changed(EMPTY, _parent={}), "not a container"),
        (changed(EMPTY, _metadata=None), "expected ContainerMetadata"),
        (changed(EMPTY._metadata, element_type="open('x')"), "not a type hint"),
        (changed(EMPTY._metadata, object_type=np.ndarray), "not a type hint"),
        (Reduces(operator.getitem, ([1], 0)), "not a type hint"),
        (Reduces(operator.getitem, (typing.Optional, "open('x')")), "not a type hint"),
    ],
)
def test_a_bent_config_is_refused(hostile, complaint):
    with pytest.raises(archiver.RefusedError, match=complaint):
        archiver.loads(pickle.dumps(hostile), trusted=[PROFILE])


def test_a_loop_of_parents_is_refused():
    config = OmegaConf.create({"a": {}})
    vars(config)["_parent"] = config.a
    with pytest.raises(archiver.RefusedError, match="its own ancestor"):
        round_trip(config, trusted=[PROFILE])
