"""Find the leaves of `like=`, and convert a saved value to the type and devices of its leaf."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from archiver.codecs.jax import shardings
from archiver.codecs.numpy.arrays import ON_HOST

_JAX_LEAVES = (jax.Array, jax.ShapeDtypeStruct)


class Slot:
    """Stands in a copy of `like` where one of its leaves was."""

    def __init__(self, like: Any) -> None:
        self.like = like


def is_empty(value: Any) -> bool:
    """Whether it is a tree without leaves. It gets a slot, so that nothing saved there is lost."""
    return value is None or (isinstance(value, dict | list | tuple) and not value)


def flatten(like: Any) -> tuple[list[Slot], Any]:
    """Return a slot for each leaf, and the definition of the tree."""
    leaves, definition = jax.tree_util.tree_flatten(like, is_leaf=is_empty)
    return [*map(Slot, leaves)], definition


def has_slot(value: Any) -> bool:
    try:
        return Slot in map(type, jax.tree_util.tree_leaves(value))
    except (ValueError, RecursionError):  # A static field may have a cycle, or keys with no order.
        return False


def is_array(value: Any) -> bool:
    return isinstance(value, (*_JAX_LEAVES, np.ndarray, np.generic))


def form_of(array: Any) -> tuple[tuple[int, ...], str]:
    """Return the shape, and the name of the dtype."""
    return tuple(array.shape), str(array.dtype)


def form_of_keys(data_shape: Sequence[Any], impl: str) -> tuple[tuple[int, ...], str]:
    data = jax.ShapeDtypeStruct(data_shape, np.uint32)
    return form_of(jax.eval_shape(partial(jax.random.wrap_key_data, impl=impl), data))


def placement_for(like: Any) -> Any:
    """Return an entry for `Loader.placements`, or None if the saved sharding is to be used."""
    if isinstance(like, _JAX_LEAVES):
        return shardings.placement_of(like)
    return ON_HOST if isinstance(like, np.ndarray) else None


def fitted(value: Any, like: Any) -> Any:
    """Return a saved array as the same sort of array as `like`, and on its devices."""
    if not is_array(value) or np.ma.isMaskedArray(value):
        return value
    is_jax = isinstance(value, jax.Array)
    if isinstance(like, np.ndarray):
        return value if isinstance(value, np.ndarray) and value.flags.writeable else np.array(value)
    if not isinstance(like, _JAX_LEAVES):
        return value
    placement = shardings.placement_of(like)
    if is_jax and placement in (None, shardings.placement_of(value)):
        return value
    if is_jax and shardings.is_key(value):
        return jax.device_put(value, placement and placement.sharding)
    weak = is_jax and value.weak_type
    return shardings.put(np.array(value), placement or shardings.Placement(), weak=weak)
