"""Kill a JAX training run twice, and end with the weights of a run that was never killed.

    python examples/resume_jax.py                    # in a temporary folder
    python examples/resume_jax.py s3://bucket/demo   # or under any path or URL

It trains a small transformer on the text of Python's manual, sharded over four CPU devices, and
needs flax and optax. `train` is the part to copy. The rest simulates a scheduler that kills it.
"""

from __future__ import annotations

import argparse
import multiprocessing
import signal
import sys
import tempfile
import uuid
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import archiver
from archiver.checkpoints import Best, Latest

STEPS, SAVE_EVERY, BATCH, LENGTH, WIDTH = 20, 4, 4, 16, 32
TEXT = np.frombuffer("".join(topics.values()).encode(), np.uint8)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(256, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        hidden = nn.relu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))
        x += nn.Dense(WIDTH)(nn.Dropout(0.1, deterministic=False)(hidden))
        return nn.Dense(256)(x)


class State(train_state.TrainState):
    key: jax.Array


MODEL, OPTIMIZER = Transformer(), optax.adamw(1e-2, mu_dtype=jnp.bfloat16)


def create() -> State:
    key = jax.random.key(0, impl="rbg")
    params = MODEL.init(key, jnp.zeros((1, LENGTH), jnp.uint8))
    return State.create(apply_fn=MODEL.apply, params=params, tx=OPTIMIZER, key=key)


def update(state: State, batch: jax.Array) -> tuple[State, jax.Array]:
    key, dropout = jax.random.split(state.key)

    def loss_of(params: dict) -> jax.Array:
        logits = state.apply_fn(params, batch[:, :-1], rngs={"dropout": dropout})
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients, key=key), loss


def train(path: str, on_step: Callable[[int], object] = lambda step: None) -> None:
    mesh = Mesh(jax.devices(), "model")

    def placed(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = PartitionSpec("model") if leaf.ndim == 2 else PartitionSpec()
        return leaf.update(sharding=NamedSharding(mesh, spec))

    like = jax.tree.map(placed, jax.eval_shape(create))  # This takes no memory.
    shardings = jax.tree.map(lambda leaf: leaf.sharding, like)
    run_step = jax.jit(update, donate_argnums=0, out_shardings=(shardings, None))

    with archiver.Checkpoints(path, keep=[Latest(2), Best(1, "loss")]) as checkpoints:
        resumed = checkpoints.restore(like=like)
        step, state = resumed or (0, jax.jit(create, out_shardings=shardings)())
        while step < STEPS:
            starts = np.random.default_rng(step).integers(len(TEXT) - LENGTH, size=(BATCH, 1))
            state, loss = run_step(state, TEXT[starts + np.arange(LENGTH + 1)].astype(np.int32))
            step += 1
            if step % SAVE_EVERY == 0:  # The next update may donate the state at once.
                checkpoints.save(step, state, metrics={"loss": loss}, background=True)
            on_step(step)


def job(path: str, cache: str, last_step: int | None) -> None:
    def die_at(last: int | None, step: int) -> None:
        if step == last:
            signal.raise_signal(signal.SIGKILL)

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_disable_most_optimizations", True)  # These three make it start faster.
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    train(path, partial(die_at, last_step))


def run(path: str, cache: str, killed_at: int | None = None) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["archiver.checkpoints", "flax.linen", "optax"])
    process = context.Process(target=job, args=(path, cache, killed_at))
    process.start()
    process.join()
    if process.exitcode != (-signal.SIGKILL if killed_at else 0):
        sys.exit(f"the training process ended with status {process.exitcode}")


def main(root: str, cache: str) -> None:
    calm, rough = (f"{root}/{uuid.uuid4().hex[:8]}-{name}" for name in ("calm", "rough"))
    run(calm, cache)
    checkpoints = archiver.Checkpoints(rough)
    for step in (8, 18):  # The first comes during a background save.
        run(rough, cache, killed_at=step)
        print(f"SIGKILL at step {step}; the latest checkpoint is {checkpoints.steps()[-1]}")
    run(rough, cache)

    like = jax.tree.map(
        lambda leaf: np.empty(leaf.shape, leaf.dtype), jax.eval_shape(create).params
    )
    expected, found = (
        jax.tree.leaves(archiver.Checkpoints(path).load(STEPS, select="params", like=like))
        for path in (calm, rough)
    )
    if any(one.tobytes() != other.tobytes() for one, other in zip(expected, found)):
        sys.exit("the weights differ")
    loss = checkpoints.metrics()[STEPS]["loss"]
    print(f"The loss is {loss:.2f}. The weights are those of the run never killed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("root", nargs="?", help="a folder or a URL to make the checkpoints under")
    with tempfile.TemporaryDirectory() as scratch:
        main((parser.parse_args().root or scratch).rstrip("/"), f"{scratch}/compiled")
