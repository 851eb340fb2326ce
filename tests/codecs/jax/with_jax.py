"""The tests that import JAX. `test_jax.py` runs them in a process of their own, on four devices."""

import collections
import dataclasses
import random
import subprocess
import threading
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import archiver
from archiver.codecs.jax import saving
from tests.codecs.jax.values import bits, mesh, same, sample, sharded
from tests.helpers import ROOT, forged_manifest, python, records, round_trip

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DTYPES = """bool int4 uint4 int8 uint16 int32 float16 bfloat16 float32 complex64 float8_e4m3fn
    float8_e5m2 float4_e2m1fn"""


def noise(shape, dtype="float32", seed=0):
    """Return random bits, so floats have NaNs with payloads."""
    dtype = jnp.dtype(dtype)
    high = {"bool": 2, "int4": 16, "uint4": 16, "float4_e2m1fn": 16}.get(dtype.name, 256)
    size = int(np.prod(shape)) * dtype.itemsize
    return (
        np.random.default_rng(seed).integers(high, size=size, dtype="u1").view(dtype).reshape(shape)
    )


def abstract(tree):
    def form(leaf):
        is_array = isinstance(leaf, jax.Array)
        return (
            jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
            if is_array
            else leaf
        )

    return jax.tree.map(form, tree)


# Arrays


@pytest.mark.parametrize("trusted", [(), True])
def test_every_dtype_is_exact(trusted):
    shapes = (), (0, 3), (5, 3)
    arrays = [jax.device_put(noise(shape, name)) for name in DTYPES.split() for shape in shapes]
    same(arrays, round_trip(arrays, trusted=trusted))


def test_weak_types_and_keys():
    keys = [jax.random.key(1), jax.random.key(2, impl="rbg"), jax.random.PRNGKey(3)]
    many = jax.random.split(keys[0], 4)
    weak = [jnp.asarray(1), jnp.asarray(0.5), sharded(jnp.full(4, 2.0), "x")]
    assert all(each.weak_type for each in weak)
    values = [*keys, many, sharded(many, "x"), sharded(keys[0]), *weak]
    same(values, round_trip(values))
    with jax.set_mesh(mesh((4,), AxisType.Explicit)):
        loaded = round_trip(values)
    same(values, loaded)


def test_the_sample_of_the_release():
    same(sample(), archiver.load(ROOT / "tests/release/samples/1.1/jax.zip"))


def test_shardings_come_back():
    grid, third = noise((8, 4)), jax.devices()[2]
    with jax.default_device(third):
        uncommitted = jnp.asarray(grid)
    values = [
        *(sharded(grid, *spec) for spec in [(), ("x",), (None, "y"), ("y", "x"), (("x", "y"),)]),
        sharded(grid, "x", on=mesh((4,), order=(3, 1, 0, 2))),
        sharded(grid, "x", "y", on=mesh(kind=AxisType.Explicit)),
        sharded(grid[:0], None, "x"),
        jax.device_put(grid, third),
        jax.device_put(grid, NamedSharding(mesh(), PartitionSpec("x"), memory_kind="pinned_host")),
        uncommitted,
    ]
    same(values, round_trip(values))
    layout = {"mesh": mesh(), "sharding": values[1].sharding}
    assert round_trip(layout, trusted=True) == layout


def test_any_sharding_is_stored_in_row_major_order():
    rng = np.random.default_rng(0)
    for seed in range(60):
        shape = 4 * rng.integers(1, 4, rng.integers(1, 4))
        spec = [*rng.permutation(["x", "y", None, None])][: len(shape)]
        data = noise(shape, rng.choice(["int8", "bfloat16", "complex64"]), seed)
        with mock.patch.object(saving, "CHUNK_BYTES", 64 * int(rng.integers(1, 5))):
            saved = archiver.dumps(array := sharded(data, *spec))
        same(array, archiver.loads(saved))
        assert bits(archiver.loads(saved, like=data)) == data.tobytes()


def test_an_array_is_stored_once_and_stays_one_object(path):
    array = sharded(noise((1000, 1100)))
    archiver.dump([array, array], path)
    with archiver.open(path) as archive:
        assert [store.nbytes for store in records(archive)] == [array.nbytes]
    for options in ({}, {"mmap": True}, {"trusted": True}, {"like": [array, array]}):
        first, second = archiver.load(path, **options)
        assert first is second
        same(array, first)


def test_64_bits_are_never_cut():
    with jax.enable_x64(True):
        saved = archiver.dumps(array := jnp.asarray(noise(3, "float64")))
        same(array, archiver.loads(saved))
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        same(array, archiver.loads(saved))


def test_missing_devices_give_a_warning_and_like_gives_none(tmp_path):
    archiver.dump(array := sharded(noise((4, 4)), "x"), tmp_path)
    with forged_manifest(tmp_path) as manifest:
        manifest["content"]["views"][0]["sharding"]["devices"][3] = "cpu:7"
    with pytest.warns(UserWarning, match="default device"):
        same(array, archiver.load(tmp_path), placed=False)
    same(array, archiver.load(tmp_path, like=abstract(array)))


@pytest.mark.parametrize(
    "change",
    [
        {"key": "os.system"},
        {"key": "rbg"},
        {"sharding": [1]},
        {"sharding": {"devices": ["cpu:0", "cpu:0"]}},
        {"sharding": {"devices": ["cpu:0"], "mesh": [["x", 2**60, "Auto"]], "spec": []}},
        {"sharding": {"devices": ["cpu:0"], "memory": "none"}},
        {"shape": [2**40], "strides": [0]},
    ],
)
def test_a_forged_view_is_refused(change, tmp_path):
    archiver.dump(jax.device_put(noise(4)), tmp_path, durable=False)
    with forged_manifest(tmp_path) as manifest:
        manifest["content"]["views"][0].update(change)
    with pytest.raises(archiver.CorruptArchiveError):
        archiver.load(tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_only_an_archive_error_comes_out_of_a_changed_view(tmp_path):
    def places(record):
        for key, value in record.items() if type(record) is dict else enumerate(record):
            yield record, key
            yield from places(value) if type(value) in (dict, list) else ()

    rng, state, refused = random.Random(0), sample(), 0
    values = [None, True, -1, 0, 3, 2**62, "", "x", "cpu:1", "<f8", "rbg", [], [[]], ["y", "y"], {}]
    for number in range(200):
        archiver.dump(state, tmp_path, durable=False)
        with forged_manifest(tmp_path) as manifest:
            record, key = rng.choice([*places(rng.choice(manifest["content"]["views"]))])
            record[key] = rng.choice(values)
        try:
            archiver.load(tmp_path, like=state if number % 2 else None)
        except archiver.ArchiveError:
            refused += 1
    assert 0 < refused < 200


def test_an_array_without_values_is_refused_with_its_place():
    (deleted := jax.device_put(noise(2))).delete()
    with pytest.raises(archiver.UnpicklableError, match=r"\['w'\].*donated"):
        archiver.dumps({"w": deleted})
    with pytest.raises(archiver.UnpicklableError, match=r"\['w'\].*traced"):
        jax.eval_shape(lambda w: archiver.dumps({"w": w}), 1.0)


def test_a_background_save_is_safe_against_donation(tmp_path):
    def make():
        return [
            jax.device_put(noise((512, 600), "int32")) + 0,
            sharded(noise((8, 8), "int32"), None, "x") + 0,
        ]

    state, go = make(), threading.Event()
    update = jax.jit(lambda state: [each + 1 for each in state], donate_argnums=0)
    with archiver.Checkpoints(tmp_path, progress=lambda *_: go.wait(60)) as checkpoints:
        saved = checkpoints.save(1, state, background=True)
        jax.block_until_ready(update(state))
        assert all(each.is_deleted() for each in state) and not saved.done()
        go.set()
        same(make(), loaded := checkpoints.load(mmap=True))
    same(update(make()), update(loaded))
    same(make(), checkpoints.load())


def test_restore_into_replaces_the_arrays_of_a_dict(tmp_path):
    checkpoints, saved = archiver.Checkpoints(tmp_path), {"w": sharded(noise(4), "x")}
    checkpoints.save(1, saved)
    state = {"w": sharded(noise(4, seed=1), "x")}
    assert checkpoints.restore_into(state) == 1
    same(saved, state)


# like=


def train_state(seed, dtype=jnp.float32):
    model = nn.Dense(4, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, None)))
    params = jax.eval_shape(model.init, jax.random.key(0), np.ones((1, 2), "f4"))
    chain = optax.chain(
        optax.clip(1), optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(1, 0, 9))
    )
    tx = optax.MultiSteps(optax.masked(chain, lambda p: jax.tree.map(lambda a: a.ndim > 1, p)), 2)
    state = jax.eval_shape(
        lambda p: TrainState.create(apply_fn=model.apply, params=p, tx=tx), params
    )
    return jax.tree.map(lambda leaf: jax.device_put(noise(leaf.shape, leaf.dtype, seed)), state)


def test_flax_and_optax_need_no_trust(tmp_path):
    state, like = train_state(0), train_state(1)
    checkpoints = archiver.Checkpoints(tmp_path)
    checkpoints.save(3, {"state": state})
    with pytest.raises(archiver.UntrustedError):
        checkpoints.load()

    step, loaded = checkpoints.restore(like={"state": like})
    assert step == 3 and loaded["state"].tx is like.tx
    same(jax.tree.leaves(state), jax.tree.leaves(loaded))
    with archiver.open(checkpoints.path(3)) as archive:
        for _ in range(2):
            part = archive.load(select=("state", "opt_state"), like=abstract(like.opt_state))
            same(state.opt_state, part, placed=False)


def test_nnx_states_and_modules():
    def make(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model, like = make(0), nnx.eval_shape(lambda: make(1))
    same(nnx.state(model), round_trip(nnx.state(model), like=nnx.state(like)), placed=False)
    same(nnx.state(model), nnx.state(round_trip(model, like=make(1))))
    kernel = round_trip(nnx.state(model), select=("layers", 0, "kernel", "value"))
    same(model.layers[0].kernel[...], kernel)


def test_like_chooses_the_sharding_and_the_sort_of_array():
    data, key = noise((4, 4), "bfloat16"), jax.random.split(jax.random.key(0), 4)
    saved = archiver.dumps([sharded(data, "x"), data, sharded(data, "y"), key, 7, "text"])
    line = mesh((4,))
    wanted = [
        sharded(data, None, "x", on=line),
        sharded(data, "y"),
        data,
        sharded(key, "x"),
        7,
        "text",
    ]
    same(wanted, archiver.loads(saved, like=wanted))
    same(wanted, archiver.loads(saved, like=[*abstract(wanted[:4]), 0, ""]))

    bare = jax.ShapeDtypeStruct(data.shape, data.dtype)
    same(sharded(data, "x"), archiver.loads(saved, select=0, like=bare))


def test_tied_arrays_follow_each_leaf_of_like():
    array = jax.device_put(data := noise((4, 4)))
    wanted = [data, sharded(data, "x"), sharded(data, None, "y"), array]
    same(wanted, round_trip([array] * 4, like=wanted))


def test_fields_are_matched_by_name():
    old, new = collections.namedtuple("State", "a b"), collections.namedtuple("State", "b a")
    assert round_trip(old(a=1, b=2), like=new(0, 0)) == new(a=1, b=2)
    assert round_trip({"b": 2, "a": 1}, like=new(0, 0)) == new(a=1, b=2)


def test_an_ellipsis_takes_whatever_was_saved():
    state = {"w": jnp.asarray(1.0), "history": [1, {"a": None}]}
    same(state, round_trip(state, like={"w": state["w"], "history": ...}))


@pytest.mark.parametrize("dtype", ["U2", "S2", ">i4", "i4,f4"])
def test_a_dtype_that_the_manifest_has_as_a_code_is_compared(dtype):
    saved = np.ones(2, dtype)
    same(saved, round_trip(saved, like=np.zeros(2, dtype)))
    with pytest.raises(archiver.MismatchError, match="like has float64"):
        round_trip(saved, like=np.zeros(2))


def test_every_difference_is_listed():
    one = jax.device_put(noise(2))
    saved = {"shape": one, "dtype": one, "extra": one, "none": one, "list": [one, one], "n": "a"}
    like = {"shape": noise(3), "dtype": noise(2, "int32"), "new": one, "none": None, "list": [one]}
    with pytest.raises(archiver.MismatchError) as caught:
        round_trip(saved, like={**like, "n": one})
    assert sorted(str(caught.value).splitlines()[1:-1]) == [
        "  ['dtype']: saved float32 [2], but like has int32 [2]",
        "  ['extra']: saved, but not in like",
        "  ['list'][1]: saved, but not in like",
        "  ['n']: saved 'a', but like has float32 [2]",
        "  ['new']: in like, but not saved",
        "  ['none']: saved float32 [2], but like has None",
        "  ['shape']: saved float32 [2], but like has float32 [3]",
    ]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    weight: object
    scale: int = dataclasses.field(metadata={"static": True})


def test_a_static_field_that_differs_gives_a_warning():
    assert round_trip(Scaled(1, 2), like=Scaled(0, 2)) == Scaled(1, 2)
    with pytest.warns(UserWarning, match=r"\.scale: saved 2, like has 3"):
        assert round_trip(Scaled(1, 2), like=Scaled(0, 3)) == Scaled(1, 3)


def test_like_gives_no_trust_to_a_leaf():
    with pytest.raises(archiver.UntrustedError):
        round_trip({"a": subprocess.Popen}, like={"a": 0})


def test_like_applies_to_each_dump(path):
    with archiver.Pickler(path) as pickler:
        for number in range(2):
            pickler.dump(Scaled(jnp.asarray(number), 2))
    with archiver.Unpickler(path, like=Scaled(jnp.asarray(9), 2)) as unpickler:
        assert [each.weight.item() for each in unpickler] == [0, 1]


def test_a_lazy_array_gives_jax_arrays(path):
    table = sharded(noise((4, 6), "bfloat16"), None, "x")
    archiver.dump({"table": table, "count": jnp.arange(3), "key": jax.random.key(1)}, path)
    with archiver.open(path) as archive:
        lazy = archive.lazy()

    rows, whole = lazy["table"][[3, 0], ::-2], lazy["table"].read(device=table.sharding)
    assert isinstance(rows, jax.Array) and bits(rows) == bits(np.asarray(table)[[3, 0], ::-2])
    assert (whole.sharding, bits(whole)) == (table.sharding, bits(table))
    assert isinstance(lazy["count"][2], jax.Array) and lazy["key"].read().tolist() == [0, 1]
    assert lazy["count"].read(jnp.float16, jax.devices()[1]).device == jax.devices()[1]
    assert lazy["count"].read(np.int64, "cpu").dtype == np.int64
    for device in ("nowhere", 3):
        with pytest.raises(archiver.UsageError, match="device="):
            lazy["count"].read(device=device)
    archiver.load_into({"table": (target := np.zeros((4, 6), table.dtype))}, path, strict=False)
    assert bits(target) == bits(table)


# Other processes


def test_the_arrays_can_be_read_without_jax(tmp_path):
    weights = {"w": sharded(noise((4, 6)), None, "x"), "half": jax.device_put(noise(3, "bfloat16"))}
    archiver.dump(weights, tmp_path / "weights")
    archiver.dump(train_state(0), tmp_path / "state")
    script = """
        import sys
        sys.modules.update(dict.fromkeys(["jax", "jaxlib", "flax", "optax", "ml_dtypes"]))
        import archiver, archiver.cli, pytest

        with pytest.warns(UserWarning, match="JAX is not installed"):
            print(archiver.load("weights", select="w").tobytes().hex())
        print("row", archiver.open("weights").lazy()["w"][2].tobytes().hex())
        print(archiver.open("state").lazy("params")["params"]["kernel"])
        with pytest.raises(archiver.MissingLibraryError, match=r"object-archiver\\[jax\\]"):
            archiver.load("weights", like={})
        for words in ("ls weights", "ls state", "export weights -o out.safetensors"):
            sys.argv[1:] = words.split()
            with pytest.raises(SystemExit, match="0"):
                archiver.cli.main()
    """
    output = python(script, cwd=tmp_path).stdout
    assert bits(weights["w"]).hex() in output
    assert f"row {bits(weights['w'][2]).hex()}" in output and "float32 [2, 4]>" in output
    assert "jax.Array" in output and "bfloat16" in output and "kernel" in output
    exported = (tmp_path / "out.safetensors").read_bytes()
    assert b'"BF16"' in exported and all(bits(each) in exported for each in weights.values())


def test_an_array_of_several_hosts_is_refused_unless_it_is_replicated():
    split, whole = sharded(noise(4), "x"), sharded(noise(4))
    with mock.patch.object(type(split), "is_fully_addressable", False):
        with pytest.raises(archiver.UnpicklableError, match=r"\['w'\].*not fully addressable"):
            archiver.dumps({"w": split})
        saved = archiver.dumps(whole)
    same(whole, archiver.loads(saved))
