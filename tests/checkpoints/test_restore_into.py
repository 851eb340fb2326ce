"""`restore_into` and `PerRank` on one process."""

import copy
import random
import warnings
from pathlib import Path
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import archiver
from archiver import MismatchError
from archiver.checkpoints import PerRank
from archiver.checkpoints.distributed import Reader, Writer
from tests.fidelity.corpus import same
from tests.helpers import MIB, python

pytestmark = pytest.mark.quick


@pytest.fixture
def checkpoints(tmp_path):
    return archiver.Checkpoints(tmp_path / "run", durable=False)


def training(seed, kind=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    return {"model": model, "optimizer": kind(model.parameters(), lr=0.1 + seed)}


def train(state):
    state["optimizer"].zero_grad()
    state["model"](torch.arange(6.0).reshape(2, 3)).exp().sum().backward()
    state["optimizer"].step()
    return {name: each.state_dict() for name, each in state.items()}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
@pytest.mark.parametrize("saved_as", ["dicts", "objects", "dcp"])
def test_a_new_model_and_optimizer_go_on_as_the_saved_ones(checkpoints, kind, saved_as):
    first, second = training(0, kind), training(1, kind)
    assert checkpoints.restore_into(second) is None
    dicts = train(first)
    if saved_as == "dcp":
        dcp.save(dicts, storage_writer=Writer(checkpoints.path(5)))
    else:
        checkpoints.save(5, dicts if saved_as == "dicts" else first)
    address = second["model"][0].weight.data_ptr()
    assert checkpoints.restore_into(second, trusted=saved_as == "objects" or ()) == 5
    assert second["model"][0].weight.data_ptr() == address
    expected, found = train(first), train(second)
    same(expected["model"], found["model"])
    same(expected["optimizer"]["state"], found["optimizer"]["state"])


def test_arrays_lists_and_generators_are_filled_and_the_rest_is_replaced(checkpoints):
    def make(n):
        return {
            "array": np.full((2, 3), n).T,
            "pair": (torch.full((2,), n), n),
            "history": list(range(n)),
            "late": torch.ones(n) if n > 1 else None,
            "own": PerRank({"array": np.full(1, n), "count": n}),
        }

    checkpoints.save(1, {**(saved := make(3)), "left out": lambda: "needs trust"})
    state = make(1)
    before = dict(state)
    assert checkpoints.restore_into(state) == 1
    assert all(state[key] is before[key] for key in ("array", "history", "own"))
    same(saved.pop("own").value, state.pop("own").value)
    same(saved, state)

    ours = {"a": random.Random(), "b": np.random.default_rng(), "c": torch.Generator()}
    theirs = {"a": random.Random(1), "b": np.random.default_rng(1), "c": torch.manual_seed(1)}
    checkpoints.save(2, {"nested": [PerRank({"c": theirs["c"]}), {"a": theirs["a"]}], **theirs})
    checkpoints.restore_into({"nested": [PerRank({"c": ours["c"]}), {"a": ours["a"]}]})
    checkpoints.restore_into({"b": ours["b"]})
    draws = [
        (each["a"].random(), each["b"].random(), torch.rand(1, generator=each["c"]).item())
        for each in (ours, theirs)
    ]
    assert draws[0] == draws[1]


def test_a_generator_is_set_or_else_refused(checkpoints):
    saved = {"own": PerRank(random.Random(1)), "raw": torch.get_rng_state(), "w": np.ones(1)}
    checkpoints.save(1, saved)
    checkpoints.restore_into({"own": (ours := random.Random())})
    assert ours.random() == random.Random(1).random()
    with pytest.raises(MismatchError, match=r"\['raw'\] was saved as torch.Tensor, not as Gen"):
        checkpoints.restore_into(state := {"raw": torch.Generator(), "w": np.zeros(1)})
    assert not state["w"].any()


def test_every_mismatch_is_named_and_nothing_changes(checkpoints):
    ones = {name: torch.ones(2) for name in ("fits", "shape", "extra", "meta")}
    checkpoints.save(1, {"model": {**ones, "kind": 1, "dtype": np.ones(2, complex)}, "step": 1})
    model = {name: torch.zeros(2) for name in ("fits", "missing", "kind")}
    model.update(shape=torch.zeros(3), dtype=np.zeros(2, int), meta=torch.zeros(2, device="meta"))
    state = {"model": model, "step": 0}
    with pytest.raises(MismatchError) as caught:
        checkpoints.restore_into(state)
    lines = str(caught.value).split("\n")[1:-1]
    assert [line.removeprefix("  ['model']") for line in lines] == [
        "['missing'] was not saved.",
        "['kind'] was saved as int, not as a dense array.",
        "['shape'] was saved with the shape [2], not [3].",
        "['dtype'] was saved as complex128, which cannot be cast to int64.",
        "['meta'] cannot be filled: it is on the meta device. Give it memory first, as to_empty() "
        "does.",
        "['extra'] was saved, and is not in the state.",
    ]
    assert not model["fits"].any() and state["step"] == 0

    part = {"fits": model["fits"], "missing": model["missing"]}
    assert checkpoints.restore_into(part, select="model", strict=False) == 1
    assert (part["fits"].tolist(), part["missing"].tolist()) == ([1, 1], [0, 0])
    for bad in ({}, 3, (torch.ones(1), 1)):
        with pytest.raises(archiver.ArgumentTypeError, match="cannot be filled"):
            checkpoints.restore_into(bad)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_each_way_to_fill_a_target_casts_and_warns_of_a_loss(checkpoints):
    saved, path = torch.nn.Linear(2, 2), checkpoints.path(1)
    dcp.save(saved.state_dict(), storage_writer=Writer(path))
    ways = (
        checkpoints.restore_into,
        lambda model: archiver.load_into(model, path),
        lambda model: dcp.load(model.state_dict(), storage_reader=Reader(path)),
    )
    for fill in ways:
        with pytest.warns(UserWarning, match="and 1 more from float32 to bfloat16") as caught:
            fill(model := torch.nn.Linear(2, 2, dtype=torch.bfloat16))
        assert torch.equal(model.weight, saved.weight.bfloat16())
        assert fill is ways[2] or [each.filename for each in caught] == [__file__]
    with pytest.warns(UserWarning, match=r"\['bias'\] from float32 to float16"):
        checkpoints.restore_into(state := {"bias": np.zeros(2, "f2")})
    assert state["bias"].tolist() == saved.bias.half().tolist()


def test_a_cast_warns_if_and_only_if_it_can_change_a_value(checkpoints):
    names = "bool uint8 int8 int16 int32 int64 float8_e4m3fn float8_e5m2 float16 bfloat16 float32"
    extremes = {}
    for dtype in (getattr(torch, name) for name in [*names.split(), "float64"]):
        if dtype.is_floating_point:
            values = [(info := torch.finfo(dtype)).min, 1 + info.eps, info.tiny]
        else:
            values = [1] * 3 if dtype is torch.bool else [(i := torch.iinfo(dtype)).min, i.max, 1]
        extremes[str(dtype)] = torch.tensor(values, dtype=dtype)
    checkpoints.save(1, extremes)
    for name, saved in extremes.items():
        for target in map(torch.empty_like, extremes.values()):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                checkpoints.restore_into({name: target})
            assert len(caught) == (target.tolist() != saved.tolist()), (name, target.dtype)


@pytest.mark.parametrize(
    ("saved", "dtype", "message"),
    [
        (np.array(["3000-01-01"], "M8[s]"), "M8[ns]", r"datetime64\[s\] to datetime64\[ns\]"),
        (np.array([2**40], ">m8[s]"), "m8[ns]", r"timedelta64\[s\] to timedelta64\[ns\]"),
        (np.ones(1, "i1,2i8"), "i2,2f8", r"\['f1'\] from int64 to float64\. "),
        (np.ones(1, [("a", [("b", "M8[D]")])]), [("a", [("b", "M8[ns]")])], r"\['a'\]\['b'\] from"),
    ],
)
def test_a_cast_of_times_or_of_a_field_warns_too(checkpoints, saved, dtype, message):
    checkpoints.save(1, {"x": saved})
    ways = checkpoints.restore_into, lambda state: archiver.load_into(state, checkpoints.path(1))
    for fill in ways:
        with pytest.warns(UserWarning, match=message):
            fill({"x": np.zeros(1, dtype)})
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            fill({"x": np.zeros(1, saved.dtype.newbyteorder())})


@pytest.mark.filterwarnings("ignore:Casting complex values")
def test_the_reader_warns_when_it_drops_imaginary_parts(tmp_path):
    dcp.save({"x": torch.tensor([1 + 2j])}, storage_writer=Writer(tmp_path / "a"))
    with pytest.warns(UserWarning, match="from complex64 to float32"):
        dcp.load({"x": torch.zeros(1)}, storage_reader=Reader(tmp_path / "a"))


def test_a_smaller_model_or_optimizer_is_refused(checkpoints):
    checkpoints.save(1, train(state := training(0)))
    smaller = state["model"][:1]
    with pytest.raises(MismatchError, match=r"\['1.weight'\] was saved, and is not in the state"):
        checkpoints.restore_into(smaller.state_dict(), select="model")
    with pytest.raises(MismatchError, match=r"saved with \[4\] parameters, not \[2\]"):
        checkpoints.restore_into({"optimizer": torch.optim.AdamW(smaller.parameters())})


def test_damage_to_a_dask_array_is_found_while_an_older_step_can_take_its_place(checkpoints):
    for step in (1, 2):
        checkpoints.save(step, {"lazy": da.full(MIB, step, dtype="u1")})
    part = max(Path(checkpoints.path(2)).rglob("*.bin"), key=lambda each: each.stat().st_size)
    part.write_bytes(b"?" + part.read_bytes()[1:])
    state = {"lazy": None}
    with pytest.warns(UserWarning, match="step 2 is damaged"):
        assert checkpoints.restore_into(state) == 1
    assert state["lazy"].sum().compute() == MIB


def test_a_step_can_be_named(checkpoints):
    for step in (1, 2):
        checkpoints.save(step, {"step": step})
    state = {"step": 0}
    assert checkpoints.restore_into(state, step=1) == state["step"] == 1
    with pytest.raises(archiver.ArchiveNotFoundError, match=r"no step 3. The nearest are \[1, 2\]"):
        checkpoints.restore_into(state, step=3)
    with pytest.raises(archiver.UsageError, match=r"Use restore\(like="):
        checkpoints.restore_into(state, like=state)
    with pytest.raises(archiver.UsageError, match=r"Use restore\(placeholders="):
        checkpoints.restore_into(state, placeholders=True)


def test_a_per_rank_that_would_come_back_as_a_dict_is_refused(checkpoints):
    for hidden in (SimpleNamespace(own=PerRank(1)), {0.5: PerRank(1)}, PerRank([PerRank(1)])):
        with pytest.raises(archiver.UnpicklableError, match="PerRank that is inside another"):
            checkpoints.save(1, {"own": PerRank(2), "hidden": hidden}, background=True)
    assert checkpoints.steps() == []


def test_per_rank_is_stored_as_plain_data(checkpoints):
    state = {"own": copy.deepcopy(PerRank([1])), "nested": (PerRank(2),)}
    state["cycle"] = state
    checkpoints.save(1, state)
    _, found = checkpoints.restore()
    assert (found["own"].value, found["nested"][0].value) == ([1], 2) and found["cycle"] is found
    assert checkpoints.load(select="own") == {"archiver.PerRank": [[1]]}
    assert archiver.load(checkpoints.path(1), select=("own", "archiver.PerRank", 0)) == [1]

    checkpoints.save(2, {"own": {"archiver.PerRank": [1, 2]}, "kind": dict})
    with pytest.warns(UserWarning, match=r"not saved by 1 rank, .* at \['own'\]") as caught:
        assert checkpoints.restore()[1]["own"].value is None
    assert caught[0].filename == __file__


def test_restore_into_needs_no_torch(tmp_path):
    code = f"""
import sys, archiver, numpy as np
checkpoints = archiver.Checkpoints({str(tmp_path)!r})
checkpoints.save(1, {{"a": np.ones(2)}})
checkpoints.restore_into(state := {{"a": np.zeros(2)}})
print(state["a"].tolist(), "torch" in sys.modules)
"""
    assert python(code).stdout == "[1.0, 1.0] False\n"
