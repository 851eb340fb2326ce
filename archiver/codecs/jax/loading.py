"""Load JAX arrays. JAX is imported only when it is needed. Without it, they are NumPy arrays."""

from __future__ import annotations

import re
from typing import Any

from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, kind_rules
from archiver.codecs.numpy import arrays
from archiver.errors import RebuildError, printable


def _build_array(loader: Loader, number: Any, dtype: Any = None) -> Any:
    view, data = loader.view(number), arrays.build_array(loader, number, dtype)
    require(data.flags.c_contiguous and data.dtype.isnative, "not the layout of a JAX array")
    loader.release(view)
    try:
        from archiver.codecs.jax import shardings
    except ModuleNotFoundError as error:
        if error.name != "jax":
            raise
        loader.warn(
            "JAX is not installed, so JAX arrays were loaded as read-only NumPy arrays. Install "
            "object-archiver[jax] to get them as they were saved."
        )
        return data
    placement = loader.placements.get(number)
    if placement is arrays.ON_HOST:
        return data
    on_cpu = str(loader.device) == "cpu"
    placement = placement or shardings.saved_placement(view.get("sharding", {}), on_cpu=on_cpu)
    if placement is None:
        loader.warn(
            "this process lacks the saved devices or sharding of some JAX arrays, so they were "
            "loaded whole on the default device. Pass like= to choose their shardings."
        )
    if shardings.needs_x64(data.dtype):
        loader.warn(
            "some JAX arrays have 64 bits, and were loaded exactly. But JAX will compute with 32 "
            "bits, unless you call jax.config.update('jax_enable_x64', True)."
        )
    key, weak = expect(view.get("key"), str, type(None)), bool(view.get("weak"))
    return shardings.put(data, placement or shardings.Placement(), weak=weak, key=key)


def _build_device(loader: Loader, name: Any) -> Any:
    require(re.fullmatch(r"\w+:\d+", expect(name, str)), "not the name of a device")
    from archiver.codecs.jax import shardings

    if (device := shardings.devices().get(name)) is None:
        raise RebuildError(
            f"{loader.url}: the archive holds the JAX device {printable(name)}, which this process "
            "lacks. Pass like= with your own mesh, or select= the arrays."
        )
    return device


RULES = kind_rules(jax_array=_build_array, jax_device=_build_device)
