"""Record which devices an array is on, and put a loaded array on them again."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from archiver.checks import require
from archiver.codecs.core.rules import expect


class Placement(NamedTuple):
    """Where an array goes. The default is JAX's default device."""

    sharding: Any = None
    committed: bool = True


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def name_of(device: Any) -> str:
    return f"{device.platform}:{device.id}"


def devices() -> dict[str, Any]:
    """Return this process's devices by name."""
    found = list(jax.local_devices())
    with suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        found += jax.local_devices(backend="cpu")
    return {name_of(device): device for device in found}


def describe(sharding: Any, committed: bool) -> dict[str, Any]:
    """Return the JSON for a sharding. It is empty for an array that JAX may put anywhere."""
    record: dict[str, Any]
    if isinstance(sharding, SingleDeviceSharding):
        (device,) = sharding.device_set
        if not committed and device == jax.local_devices()[0]:
            return {}
        record = {"devices": [name_of(device)], **({} if committed else {"committed": False})}
    elif isinstance(sharding, NamedSharding) and _has_plain_names(mesh := sharding.mesh):
        device, spec = mesh.devices.flat[0], sharding.spec
        axes = zip(mesh.axis_names, mesh.devices.shape, (each.name for each in mesh.axis_types))
        record = {"devices": [*map(name_of, mesh.devices.flat)], "mesh": [*axes]}
        record["spec"] = [*getattr(spec, "partitions", spec)]
        if reduced := getattr(spec, "reduced", None):
            record["reduced"] = sorted(reduced)
    else:
        return {"devices": []}
    if sharding.memory_kind != device.default_memory().kind:
        record["memory"] = sharding.memory_kind
    return record


def _has_plain_names(mesh: Any) -> bool:
    return all(type(name) is str for name in mesh.axis_names)


def saved_placement(record: Any, *, on_cpu: bool) -> Placement | None:
    """Return what `describe` recorded, or None if this process lacks the devices."""
    names = [expect(name, str) for name in expect(record, dict).get("devices", ())]
    if on_cpu and not (names and names[0].startswith("cpu:")):
        return Placement(SingleDeviceSharding(jax.local_devices(backend="cpu")[0]), False)
    if not record:
        return Placement()
    known = devices()
    if not names or not known.keys() >= {*names}:
        return None
    require(len({*names}) == len(names), "a sharding has a device twice")
    memory = expect(record.get("memory"), str, type(None))
    if "mesh" not in record:
        (name,) = names
        sharding = SingleDeviceSharding(known[name], memory_kind=memory)
        return Placement(sharding, bool(record.get("committed", True)))
    types = {"Auto": jax.sharding.AxisType.Auto, "Explicit": jax.sharding.AxisType.Explicit}
    axes = [(expect(a, str), expect(n, int), types[kind]) for a, n, kind in record["mesh"]]
    grid = np.array([known[name] for name in names]).reshape([size for _, size, _ in axes])
    mesh = Mesh(grid, tuple(a for a, _, _ in axes), axis_types=tuple(kind for *_, kind in axes))
    entries = (_names(e) if type(e) is list else expect(e, str, type(None)) for e in record["spec"])
    reduced = {"reduced": {*_names(record["reduced"])}} if "reduced" in record else {}
    return Placement(NamedSharding(mesh, PartitionSpec(*entries, **reduced), memory_kind=memory))


def _names(names: Any) -> tuple[str, ...]:
    return tuple(expect(name, str) for name in names)


def placement_of(like: Any) -> Placement | None:
    """Return where an array or a `ShapeDtypeStruct` is, or None if it names no devices."""
    sharding = like.sharding
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh):
        # `jax.eval_shape` gives only the axes. The devices are those of `jax.set_mesh`.
        mesh = jax.sharding.get_mesh() if hasattr(jax.sharding, "get_mesh") else None
        if mesh is None or mesh.empty or mesh.shape_tuple != sharding.mesh.shape_tuple:
            return None
        sharding = NamedSharding(mesh, sharding.spec)
    return None if sharding is None else Placement(sharding, getattr(like, "committed", True))


def placement_on(device: Any) -> Placement:
    """`device` is a device, a sharding, the name of a platform, or None for the default."""
    try:
        return Placement(jax.devices(device)[0] if isinstance(device, str) else device)
    except RuntimeError as error:
        raise ValueError(error) from None


def needs_x64(dtype: Any) -> bool:
    """Whether JAX, as it is configured, would cut this dtype down to 32 bits."""
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) != dtype


def put(data: Any, placement: Placement, *, weak: bool = False, key: str | None = None) -> Any:
    """Return a JAX array with exactly these values. It may use the memory of `data`."""
    sharding, committed = placement
    with ExitStack() as settings:
        if not committed and isinstance(sharding, SingleDeviceSharding):
            settings.enter_context(jax.default_device(*sharding.device_set))
            sharding = None
        if needs_x64(data.dtype):  # JAX 0.6 has this in another place.
            switches = jax if hasattr(jax, "enable_x64") else jax.experimental
            settings.enter_context(switches.enable_x64(True))
        if (weak or key) and hasattr(jax, "set_mesh"):
            # Under the caller's mesh, an operation would move its result, or refuse to run.
            settings.enter_context(jax.set_mesh(None))
        array = jax.device_put(data, sharding)
        if key:
            array = jax.random.wrap_key_data(array, impl=key)
        elif weak:
            convert = jax.lax.convert_element_type_p.bind
            array = convert(array, new_dtype=array.dtype, weak_type=True, sharding=None)
        # An operation may spell the same sharding in another way.
        return jax.device_put(array, sharding) if sharding and array.sharding != sharding else array
