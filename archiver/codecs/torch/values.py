"""torch's small values: dtypes, layouts, devices, sizes and generators."""

from __future__ import annotations

import struct
from typing import Any

import torch
from torch.torch_version import TorchVersion

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core import table
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule, expect, kind_rules
from archiver.codecs.core.saver import Saver
from archiver.errors import RebuildError, UsageError, printable

_TWISTER_WORDS = 624
_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.qscheme, torch.memory_format)

NAMES = {
    value: str(value).removeprefix("torch.")
    for value in list(vars(torch).values())
    if type(value) in _CONSTANT_TYPES
}
_BY_NAME = {name: value for value, name in NAMES.items()}


def constant(name: Any, *types: type) -> Any:
    """Return the dtype, layout or the like that has this name."""
    if expect(name, str) not in _BY_NAME:
        raise LookupError(f"torch {torch.__version__} has no torch.{name}")
    return expect(_BY_NAME[name], *(types or _CONSTANT_TYPES))


def target_device(saved: Any, loader: Loader) -> torch.device:
    """Return where data that was on a device goes, given the caller's `device=`."""
    source = target = torch.device(expect(saved, str))
    if loader.device is not None:
        loader.saved_on.add(source.type)
    try:
        if isinstance(loader.device, dict):
            choices = {torch.device(old): torch.device(new) for old, new in loader.device.items()}
            target = choices.get(source, choices.get(torch.device(source.type), source))
        elif loader.device is not None and source.type != "cpu":
            target = torch.device(loader.device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(
            f"device={loader.device!r} is not a torch device, or a dict of them: {error}"
        ) from error
    if target.type not in ("cpu", "meta") and not is_present(target):
        raise RebuildError(
            f"{loader.url}: tensors that were saved on {printable(source)} would go to "
            f'{printable(target)}, which this machine lacks. Pass device="cpu" to load them.'
        )
    return target


def is_present(device: torch.device) -> bool:
    backend: Any = vars(torch).get(device.type)
    if not hasattr(backend, "is_available") or not backend.is_available():
        return False
    return (device.index or 0) < backend.device_count()


def _reduce_constant(value: Any, saver: Saver) -> Any:
    return kinds.torch_constant, (NAMES[value],)


def _reduce_generator(generator: torch.Generator, saver: Saver) -> Any:
    return kinds.torch_generator, (str(generator.device), generator.get_state())


def _generator(loader: Loader, saved: Any, state: Any) -> torch.Generator:
    device = target_device(saved, loader)
    if device.type != torch.device(saved).type:
        raise RebuildError(
            f"{loader.url}: a torch.Generator from {printable(saved)} cannot move to {device}. "
            "Select the parts that you need, or load it where that device is."
        )
    generator = torch.Generator(device).set_state(expect(state, torch.Tensor).contiguous())
    if device.type == "cpu":  # torch checks each counter, but not that they agree.
        left, position = struct.unpack("=8xi4xQ", bytes(generator.get_state()[:24].tolist()))
        require(left + position <= _TWISTER_WORDS + 1, "bad generator state")
    return generator


def _size(loader: Loader, sizes: Any) -> torch.Size:
    return torch.Size(expect(sizes, tuple, list))


def _device(loader: Loader, name: Any, *index: Any) -> torch.device:
    require(len(index) <= 1, "bad device")
    return torch.device(expect(name, str), *index)


def _layout(loader: Loader, name: Any) -> torch.layout:
    return constant(expect(name, str).removeprefix("torch."), torch.layout)


REDUCERS = {**dict.fromkeys(_CONSTANT_TYPES, _reduce_constant), torch.Generator: _reduce_generator}

RULES = {
    **kind_rules(torch_constant=lambda loader, name: constant(name), torch_generator=_generator),
    **{
        f"torch.{name}": Rule(value=_BY_NAME[name]) if name in _BY_NAME else Rule()
        for name in (table.TORCH_DTYPES + table.TORCH_QSCHEMES).split()
    },
    "torch.Size": Rule(_size, torch.Size),
    "torch.Tensor": Rule(value=torch.Tensor),
    "torch.device": Rule(_device, torch.device),
    "torch.nn.parameter.Parameter": Rule(value=torch.nn.Parameter),
    "torch.serialization._get_layout": Rule(_layout),
    "torch.torch_version.TorchVersion": Rule(lambda loader, text: TorchVersion(expect(text, str))),
}
