"""Save and restore a JAX state, against orbax."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import archiver
from benchmarks import harness
from benchmarks.harness import Row, fresh, medians, timed

SHAPE, COUNT = (2048, 2048), 64


def _like() -> dict[str, Any]:
    """Half of the arrays are split by rows over the devices, and half by columns."""
    mesh, specs = Mesh(jax.devices(), "x"), (PartitionSpec("x"), PartitionSpec(None, "x"))
    return {
        f"layer{n}": jax.ShapeDtypeStruct(SHAPE, "float32", sharding=NamedSharding(mesh, spec))
        for n, spec in enumerate(specs * (COUNT // 2))
    }


def _orbax() -> Any:
    """orbax compresses by default, which is slower."""
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))


def _saves(folder: Path, rounds: int) -> dict[str, float]:
    noise = np.random.default_rng(0).standard_normal(SHAPE, "float32")
    state = {
        name: jax.device_put(noise + n, like.sharding)
        for n, (name, like) in enumerate(_like().items())
    }
    jax.block_until_ready(state)
    peer = _orbax()

    def theirs(path: Path) -> None:
        peer.save(path, state)
        for file in (*harness.files_of(path), path, path.parent):
            harness.fsync(file)

    def plain(path: Path) -> None:
        with path.open("wb") as file:
            file.writelines([noise.data] * COUNT)
        harness.fsync(path)

    def save(name: str, saver: Any) -> float:
        harness.remove(folder / name)
        os.sync()
        return timed(partial(saver, folder / name))

    savers = {"ours": partial(archiver.dump, state), "orbax": theirs, "plain": plain}
    return medians({name: partial(save, name, each) for name, each in savers.items()}, rounds)


def _restore(name: str, path: Path) -> float:
    like = _like()
    if name == "ours":
        return timed(lambda: jax.block_until_ready(archiver.load(path, like=like)))
    peer, places = _orbax(), ocp.checkpoint_utils.construct_restore_args(like)
    return timed(lambda: jax.block_until_ready(peer.restore(path, like, restore_args=places)))


def _on(devices: int, function: Any, *args: Any) -> Any:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    logging.disable(logging.WARNING)
    return function(*args)


def against_orbax(devices: int, label: str, folder: Path, rounds: int) -> Iterator[Row]:
    row, call = partial(Row, f"1 GiB on {label}"), partial(fresh, _on, devices)
    t = call(_saves, folder, rounds)
    yield row("durable save", t["ours"], "orbax", t["orbax"], 0.7)
    yield row("durable save", t["ours"], "a plain write and sync", t.pop("plain"))
    t = medians({name: partial(call, _restore, name, folder / name) for name in t}, rounds)
    yield row("restore", t["ours"], "orbax", t["orbax"], 0.7)


if __name__ == "__main__":
    parts = {
        "one-device": partial(against_orbax, 1, "one device"),
        "four-devices": partial(against_orbax, 4, "four devices"),
    }
    harness.main(parts, "performance/jax.md", rounds=3)
