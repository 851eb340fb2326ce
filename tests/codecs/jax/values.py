"""JAX values for the tests, and what it means for two to be the same. It needs four devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


def mesh(shape=(2, 2), kind=AxisType.Auto, order=(0, 1, 2, 3)):
    devices = np.array(jax.devices())[list(order)].reshape(shape)
    return Mesh(devices, ("x", "y")[: len(shape)], axis_types=(kind,) * len(shape))


def sharded(array, *spec, on=None):
    return jax.device_put(array, NamedSharding(on or mesh(), PartitionSpec(*spec)))


def sample():
    """What `samples/1.1/jax.zip` holds. Like that file, it is never changed."""
    return {
        "plain": jnp.arange(6.0).reshape(2, 3),
        "bfloat16": jnp.arange(4, dtype=jnp.bfloat16),
        "weak": jnp.asarray(0.5),
        "key": jax.random.wrap_key_data(np.array([1, 2], "u4"), impl="threefry2x32"),
        "sharded": sharded(np.arange(8, dtype="i4").reshape(2, 4), "x", "y"),
        "committed": jax.device_put(np.ones(2, "f4"), jax.devices()[0]),
        "device": jax.devices()[0],
    }


def bits(array):
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array).tobytes()


def same(expected, found, *, placed=True):
    assert jax.tree.structure(expected) == jax.tree.structure(found)
    for (place, one), other in zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(found)):
        assert type(one) is type(other), place
        if not hasattr(one, "dtype"):
            assert one == other, place
            continue
        assert (one.shape, one.dtype, bits(one)) == (other.shape, other.dtype, bits(other)), place
        if isinstance(one, jax.Array):
            assert one.aval.weak_type == other.aval.weak_type, place
            if placed:
                assert (one.sharding, one.committed) == (other.sharding, other.committed), place
