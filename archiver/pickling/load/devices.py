"""The parts of `device=` that concern a whole load. torch is imported only if it is in use."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

from archiver.arguments import argument
from archiver.codecs.core.loader import Loader
from archiver.errors import ArchiveError, printable, shown

_DEVICE_ARGUMENT = {
    "_rebuild_wrapper_subclass": 6,
    "_rebuild_device_tensor_from_cpu_tensor": 2,
    "_rebuild_device_tensor_from_numpy": 2,
}
"""The functions of `torch._utils` that make a tensor on a device, and which argument names it."""


def placed(trusted: Any, loader: Loader) -> Any:
    """Return a trusted class or function. One that names a tensor's device obeys `device=`."""
    if loader.device is None or type(trusted) is not FunctionType:
        return trusted
    if trusted.__module__ != "torch._utils" or trusted.__name__ not in _DEVICE_ARGUMENT:
        return trusted
    from archiver.codecs.torch.values import target_device

    at = _DEVICE_ARGUMENT[trusted.__name__]

    def rebuild(*args: Any) -> Any:
        return trusted(*args[:at], target_device(str(args[at]), loader), *args[at + 1 :])

    return rebuild


def warn_if_nothing_moved(loader: Loader) -> None:
    """One device moves only what was on an accelerator. Warn if every tensor was on the CPU."""
    if loader.saved_on != {"cpu"} or isinstance(loader.device, dict):
        return
    import torch

    from archiver.codecs.torch.values import is_present

    try:
        device = torch.device(loader.device)
    except (RuntimeError, TypeError):
        name, is_here = "cuda", False
    else:
        if device.type == "cpu":
            return
        name, is_here = str(device), device.type == "meta" or is_present(device)
    lack = "" if is_here else f" Also, {shown(loader.device)} is not a device of this machine."
    loader.warn(
        f"device={shown(loader.device)} moved nothing, because the tensors were saved on the CPU. "
        f'To move those, pass device={{"cpu": "{name}"}}.{lack}'
    )


def out_of_memory(url: str, error: Exception) -> ArchiveError | None:
    """Return the error to raise, if `error` says that a device is full."""
    is_torch_s = isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ()))
    if not is_torch_s and not (type(error) is RuntimeError and "MPS backend out of" in str(error)):
        return None
    from archiver.codecs.torch.errors import DeviceMemoryError

    return DeviceMemoryError(
        f"{url}: the tensors do not fit on their device: {printable(error, 400).rstrip('.')}. "
        f'Pass device="cpu" to load them on the host, or {argument("select")} the parts that you '
        "need."
    )
